"""Runs generated training loops on three workers, and compares each with plain PyTorch in float64 after every action.

python -m benchmarks.loops [--loops 3000] [--seed 0] [--keep-going] [--planner DIR]

A loop is an action that starts it and three more, each a burst of up to five operations; see `tests.support.loops`.
Opening a pipeline and capturing cost more than a whole loop, so runs of 1 to 70 loops share a pipeline. Each loop gets
new weights and optimizers, and the output says how many had a new pipeline too. A loop that is drawn again counts once.

The first failure is shrunk, printed, and ends the program. The exit status is 1 if any loop failed.
With PLANNER_TEST_DEVICE=cuda:0, the models and batches are on that card.
"""

import argparse
import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

from tests.support.workers import ROOT, Worker, cluster_of, revive

PROGRESS_S = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loops", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep-going", action="store_true", help="neither shrink nor stop, and group the failures")
    parser.add_argument("--planner", type=Path, default=ROOT, help="the checkout whose driver and workers run")
    options = parser.parse_args()
    if not (options.planner / "planner" / "__init__.py").is_file():
        parser.error(f"{options.planner} holds no package `planner`. Give the root of a checkout.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The workers would outlive a plain exit.
    with started(options.planner.resolve()) as arena:
        return 1 if explore(arena, options) else 0


@contextlib.contextmanager
def started(checkout):
    """An arena whose driver and workers take `planner` from `checkout`, and `tests` from here."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "planner").symlink_to(checkout / "planner")
        sys.path.insert(0, folder)
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)  # A worker looks in its working directory first.
        os.environ["PLANNER_CACHE_DIR"] = str(Path(folder, "cache"))
        env = {"PYTHONPATH": os.pathsep.join(filter(None, [folder, str(ROOT), os.environ.get("PYTHONPATH")]))}
        key = Path(folder, "cluster.key")
        subprocess.run([sys.executable, "-m", "planner", "keygen", "-o", key], check=True, capture_output=True)
        workers = [Worker(key, env=None if checkout == ROOT else env) for _ in range(3)]
        for worker in workers:
            stack.callback(worker.kill)
        revive(workers)

        import torch

        import planner
        from tests.support.loops.state import Arena

        torch.set_num_threads(1)
        torch.optim.SGD([torch.zeros(1)]).step()  # It imports much, which collections then need not walk.
        gc.freeze()
        print(f"Testing {Path(planner.__file__).resolve().parent}", flush=True)
        yield Arena(cluster_of(workers), folder, workers)


def explore(arena, options):
    """Run the loops and print what they found. Returns the number that failed."""
    from tests.support.loops.machine import Failure, Tally, search
    from tests.support.loops.registry import OPERATIONS

    tally, failures = Tally(), defaultdict(list)
    begun = printed = time.monotonic()

    def progress():
        nonlocal printed
        if time.monotonic() - printed > PROGRESS_S:
            printed = time.monotonic()
            line = f"{len(tally.loops)} loops, {tally.failed_loops} failures, {printed - begun:.0f} s"
            print(line, file=sys.stderr, flush=True)

    def note(failure):
        print(failure, file=sys.stderr, flush=True)
        failures[failure.silent, failure.kind].append(failure)

    try:
        on_failure = note if options.keep_going else None
        search(arena, options.seed, options.loops, tally, on_failure=on_failure, progress=progress, scale=3)
    except Failure:
        traceback.print_exc()
        return 1
    seconds = time.monotonic() - begun
    print("| Operation | Times run |\n|---|---|")
    for name in OPERATIONS:
        print(f"| {name} | {tally.operations[name]} |")
    print(
        f"\n{len(tally.loops)} loops, {tally.fresh_loops} of them on a new pipeline, with {tally.actions} actions and "
        f"{tally.operations.total()} operations, in {seconds:.0f} s. {tally.failed_loops} failed.",
        flush=True,
    )
    for key in sorted(failures, reverse=True):
        show(arena, failures[key])
    return tally.failed_loops


def show(arena, alike):
    """Print the shortest of some failures, without the earlier loops of its run if it fails without them too."""
    from tests.support.loops.machine import Failure, listing, replay

    failure = min(alike, key=lambda own: (len(own.loops), sum(map(len, own.loops[-1]))))
    if len(failure.loops) > 1:
        try:
            replay(arena, failure.loops[-1])
        except Failure as alone:
            failure = alone if alone.kind == failure.kind else failure
    print(f"\n{'SILENT' if failure.silent else 'RAISED'}, {len(alike)} times: {failure.kind}")
    print(f"{failure.detail}\n{listing(failure.loops)}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
