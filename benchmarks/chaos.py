"""Strikes seeded faults into short training runs on three workers. Each run must end with the undisturbed weights.

python -m benchmarks.chaos [--faults 300] [--first-seed 0] [--timeout 2]
"""

import argparse
import faulthandler
import itertools
import statistics
import sys

import torch

from tests.support.chaos import KINDS, PHASES, Arena
from tests.support.workers import own_workers

HANG_S = 180


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=2, help="the option of `parallelize`, in seconds")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = [(kind, phase) for phase, kind in itertools.product(PHASES, KINDS)]
    outcomes, failures = {kind: [] for kind in KINDS}, 0
    with own_workers(3) as (_, workers):
        arena = Arena(workers, options.timeout)
        for seed in range(options.first_seed, options.first_seed + options.faults):
            kind, phase = cases[seed % len(cases)]
            faulthandler.dump_traceback_later(HANG_S, exit=True)
            try:
                outcomes[kind].append(outcome := arena.trial(kind, phase, seed))
            except Exception as error:
                failures, outcome = failures + 1, f"FAILED: {error!r}"
            print(f"seed {seed}, {kind} in {phase}: {outcome}", file=sys.stderr, flush=True)
    print("| Fault | Runs with the undisturbed weights | Noticed, s: median, worst | Resumed, s: median, worst |")
    print("|---|---|---|---|")
    for kind, own in outcomes.items():
        times = [each.notice_s for each in own if each.notice_s], [each.resume_s for each in own]
        cells = (f"{statistics.median(each):.1f}, {max(each):.1f} |" if each else "|" for each in times)
        print(f"| {kind} | {len(own)} |", *cells)
    print(f"\n{failures} of {options.faults} runs failed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
