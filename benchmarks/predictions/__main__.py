"""Compares predicted with measured step time and peak memory, on the test bed, which needs root. Prints Markdown.

python -m benchmarks.predictions [WORKLOAD:BED:WAY,WAY ...] [--record FOLDER]
"""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.beds import hosts_of
from benchmarks.speed.race import record
from planner import Plan
from planner.report.calibration import calibrate
from planner.spec.timeline import Timeline
from tests.support.testbed import Testbed

CASES = [
    "gpt:equal:free,capped,replicas",
    "gpt:uneven:free,recompute",
    "gpt:four:free",
    "gpt:wan:free,1f1b",
    "cnn:equal:free,1f1b,capped",
    "cnn:uneven:free,replicas",
    "cnn:four:free",
    "cnn:wan:free",
    "albert:equal:free,1f1b",
    "albert:uneven:free",
    "albert:four:free",
    "albert:wan:free,capped",
]


def run(case):
    workload, bed_name, ways = case.split(":")
    with Testbed(hosts_of(bed_name)) as bed:
        cluster = bed.start_workers(options=("--allow-import", "benchmarks"))
        command = [sys.executable, "-m", "benchmarks.predictions.driver", workload, cluster, *ways.split(",")]
        lines = bed.run("a", command, timeout_s=900, env={"PLANNER_CACHE_DIR": str(bed.folder)}).splitlines()
    return {(workload, bed_name, way): json.loads(line) for way, line in zip(ways.split(","), lines, strict=True)}


def shape(plan):
    stages = " → ".join("+".join(stage["devices"]) for stage in plan["stages"])
    return f"{stages}, size {plan['microbatch_size']}"


def at_true_speeds_s(facts):
    """The prediction, had each device computed as fast in the profile as it did in the step. This takes the machine's
    changes of speed out, and with them any error of the layers' timings: what is left is that of the simulator."""
    fit = calibrate(Plan.load(facts["plan"]), Timeline.load(facts["timeline"]))
    devices = {part: factor for part, factor in fit.slowdowns.items() if part.kind == "device"}
    return replace(fit, slowdowns=devices).simulate().step_s


def summary(name, errors):
    sizes = [abs(error) for error in errors]
    return f"{name}: median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}, bias {statistics.mean(errors):+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--record", type=Path, help="write each plan and measured step here, for `planner report`")
    options = parser.parse_args()
    columns = ["Case", "Plan", "Predicted", "Measured", "Error", "At the devices' true speeds", "Error of each peak"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    times, rest, peaks, over = [], [], [], 0
    for case in options.cases:
        for name, facts in run(case).items():
            predicted, step_s = facts["plan"]["predicted"], facts["step_s"]
            times.append(predicted["step_s"] / step_s - 1)
            rest.append(at_true_speeds_s(facts) / step_s - 1)
            own = [nbytes / facts["memory_bytes"][device] - 1 for device, nbytes in predicted["memory_bytes"].items()]
            peaks += own
            over += any(facts["memory_bytes"][device] > cap for device, cap in predicted["offered_bytes"].items())
            cells = [" ".join(name), shape(facts["plan"]), f"{predicted['step_s']:.2f}", f"{step_s:.2f}"]
            cells += [f"{times[-1]:+.1%}", f"{rest[-1]:+.1%}", " ".join(f"{error:+.0%}" for error in own)]
            print(f"| {' | '.join(cells)} |", flush=True)
            if options.record:
                record(options.record / "-".join(name), facts)
    print(f"\n{len(times)} plans, {over} over a cap. {summary('Step time', times)}. {summary('Peak memory', peaks)}.")
    print(summary("Step time at the devices' true speeds", rest))


if __name__ == "__main__":
    main()
