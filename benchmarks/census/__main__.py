"""Trains a tiny instance of each language model and classifier in transformers, plainly and on two stages.

python -m benchmarks.census [PATTERN ...] [--results FILE] [--again OUTCOME ...] [--every N] [--limit SECONDS]
    [--jobs N]

Each result is added to the file as it comes, and a model that is already there is not tried again. At the end, the
whole file is printed as Markdown. The exit status is 1 if a model in it is wrong.
"""

import argparse
import collections
import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.census import results
from benchmarks.census.models import every_model
from planner.protocol.credentials import Credentials
from tests.support.workers import ROOT, Worker, cluster_of, revive

_WALL_FACTOR = 6
"""The limit is on processor time. A trial that only waits is ended after so many times that."""
_CACHES = {"SYMPY_CACHE_SIZE": "100000", "TORCH_FAKE_TENSOR_DISPATCH_CACHE": "0"}
"""Models share their arithmetic on sizes, while one of two layers repeats too few operators to repay torch's cache."""


class Trials:
    """The process that runs the trials. After a crash or a trial that takes too long, the next gets a new one."""

    def __init__(self, workers):
        self._workers, self._process = workers, None

    def run(self, name, limit_s):
        revive(self._workers)
        if self._process is None:
            cluster = json.dumps(cluster_of(self._workers) if self._workers else None)
            command = [sys.executable, "-m", "benchmarks.census.trial", cluster]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT
            )
        started_s, deadline = self._cpu_s(), time.monotonic() + _WALL_FACTOR * limit_s
        print(name, file=self._process.stdin, flush=True)
        cause = f"It took over {limit_s:g} s."
        while self._cpu_s() - started_s < limit_s and time.monotonic() < deadline:
            if select.select([self._process.stdout], [], [], 1)[0]:
                if line := self._process.stdout.readline():
                    return json.loads(line)
                cause = "Its process crashed."
                break
        self.close()
        return {"outcome": results.REFUSED, "cause": cause}

    def _cpu_s(self):
        return sum(psutil.Process(self._process.pid).cpu_times()[:2])

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate(timeout=30)
            self._process = None


def next_of(waiting):
    with contextlib.suppress(IndexError):
        return waiting.popleft()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="regular expressions, of which a class's name must contain one")
    parser.add_argument("--results", type=Path, default=Path("census.jsonl"))
    parser.add_argument("--again", nargs="+", default=[], choices=results.OUTCOMES, help="try these outcomes again")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth model")
    parser.add_argument("--limit", type=float, default=120, help="the driver's processor time for one model")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to try at a time, each on its own workers")
    parser.add_argument("--plain", action="store_true", help="only see which models train plainly")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The workers would outlive a plain exit.
    tasks, known = every_model(), results.read(options.results)
    names = [name for name in tasks if re.search("|".join(options.patterns), name)][:: options.every]
    names = [name for name in names if name not in known or known[name]["outcome"] in options.again]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ |= {"HF_HUB_OFFLINE": "1", "PLANNER_CACHE_DIR": folder, **_CACHES}
        Credentials.generate().save(key := Path(folder) / "cluster.key")
        waiting, lock = collections.deque(names), threading.Lock()

        def work(trials):
            while name := next_of(waiting):
                result = {"name": name, "task": tasks[name], **trials.run(name, options.limit)}
                with lock:
                    results.append(options.results, result)
                    print(f"{name}: {result['outcome']}. {result.get('cause', '')}", file=sys.stderr)

        pool, jobs = stack.enter_context(ThreadPoolExecutor(options.jobs)), []
        for _ in range(options.jobs):
            workers = [] if options.plain else [Worker(key, options=("--cache-limit", "0")) for _ in range(2)]
            for worker in workers:
                stack.callback(worker.kill)
            jobs.append(pool.submit(work, stack.enter_context(contextlib.closing(Trials(workers)))))
        stack.callback(waiting.clear)
        for job in jobs:
            job.result()
    known = results.read(options.results)
    print(results.tables(known))
    return any(result["outcome"] == results.WRONG for result in known.values())


if __name__ == "__main__":
    sys.exit(main())
