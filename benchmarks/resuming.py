"""Stops seeded scripts under `planner launch --checkpoint`, and runs each again. It must end as an undisturbed run
does, or be refused with every file as it was.

python -m benchmarks.resuming [--scripts 200] [--first-seed 0] [--checkout FOLDER]
"""

import argparse
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from tests.support.stopped_scripts import SIGNALS, trial
from tests.support.workers import ROOT, cluster_of, own_workers, revive


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--checkout", type=Path, help="run the planner in this folder, with workers of its own")
    options = parser.parse_args()
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    endings, began_s = Counter(), time.monotonic()
    with own_workers(0 if options.checkout else 2) as (_, workers):
        for seed in range(options.first_seed, options.first_seed + options.scripts):
            revive(workers)
            with tempfile.TemporaryDirectory(prefix="planner-resuming-") as scratch:
                try:
                    cluster = cluster_of(workers) if workers else None
                    outcome = trial(seed, scratch, cluster, (options.checkout or ROOT).absolute())
                    ending = outcome.ending
                except Exception as error:
                    outcome, ending = f"FAILED: {error}", "failed"
            endings[SIGNALS[seed % len(SIGNALS)], ending] += 1
            print(f"seed {seed}: {outcome}", file=sys.stderr, flush=True)
    print("| Stopped by | Ended as undisturbed | Refused, with no file changed | Failed |\n|---|---|---|---|")
    for stop in SIGNALS:
        print(f"| {stop.name} |", *(f"{endings[stop, ending]} |" for ending in ("resumed", "refused", "failed")))
    print(f"\n{(time.monotonic() - began_s) / options.scripts:.0f} s for each script.")
    return any(endings[stop, "failed"] for stop in SIGNALS)


if __name__ == "__main__":
    sys.exit(main())
