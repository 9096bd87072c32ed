"""The tests that need a GPU, in several pytest processes side by side."""

import os
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

from benchmarks.gpu.__main__ import REHEARSAL_PATIENCE
from benchmarks.gpu.bench import check
from tests.support.workers import ROOT

MOST_SHARDS, CORES_OF_A_SHARD, BYTES_OF_A_SHARD = 4, 4, 3 * 2**30
"""Each shard starts three workers, and each of those takes a CUDA context."""
DEADLINE_S = 200


def start(bench, index, count):
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env |= {} if bench.all_cards is None else {"CUDA_VISIBLE_DEVICES": bench.all_cards}
    env["PLANNER_TEST_DEVICE"] = "cuda:0"
    report = bench.scratch / f"shard-{index}.xml"
    command = [sys.executable, "-m", "pytest", "tests/test_cuda.py", "-q", "--tb=short", f"--junitxml={report}"]
    command += ["-p", "no:cacheprovider", "-p", "benchmarks.gpu.shard", "--shard", str(index), str(count)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=ROOT, env=env), report


def outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


@check(deadline_s=DEADLINE_S)
def cuda_tests(bench):
    count = max(1, min(MOST_SHARDS, os.cpu_count() // CORES_OF_A_SHARD, bench.free_bytes() // BYTES_OF_A_SHARD))
    shards = [start(bench, index, count) for index in range(count)]
    statuses = [process.wait(DEADLINE_S * (REHEARSAL_PATIENCE if bench.rehearsal else 1)) for process, _ in shards]
    cases = [case for _, report in shards if report.exists() for case in ElementTree.parse(report).iter("testcase")]
    counts = Counter(map(outcome, cases))
    bench.report(dict(counts))
    failed = [case.get("name") for case in cases if outcome(case) == "failed"]
    assert not failed, f"these failed: {', '.join(failed)}"
    assert cases and not any(statuses), f"pytest ended with {statuses} after {len(cases)} tests"
    assert counts["passed"], "every test was skipped"
