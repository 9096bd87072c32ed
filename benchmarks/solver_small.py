"""The solver against brute force over simulated plans, on small seeded problems.

Usage: python -m benchmarks.solver_small [--problems 200] [--seed 0]

The exit status is 1 if brute force beats a bound, or a plan by more than 1%, or finds a plan where the solver has none.
"""

import argparse
import math
import statistics
import sys
import time
from collections import Counter
from unittest import mock

from planner import InfeasibleError, solve
from planner.solve import proof
from tests.solve.cases import make_problem
from tests.solve.random_plans import fastest_s, small_problem


def without_ilp(result, profile, cluster, options):
    """By how much the plan is slower, and the bound lower, if the integer program's solver is never called."""
    with mock.patch.object(proof.Proof, "_solve", lambda _, size: setattr(size, "stuck", True)):
        try:
            other = solve(profile, cluster, **options).solver
        except InfeasibleError:
            return math.inf, 0
    return other.value_s / result.value_s - 1, 1 - other.bound_s / result.bound_s


def main(seeds):
    results, behind, losses, faults = [], [], [], 0
    for seed in seeds:
        profile, cluster, options = small_problem(seed)
        try:
            problem, began = make_problem(profile, cluster, **options), time.process_time()
        except InfeasibleError:  # The options ask for more stages than there is room for.
            continue
        try:
            result = solve(profile, cluster, **options).solver
        except InfeasibleError:
            if fastest_s(problem) < math.inf:
                faults += 1
                print(f"Seed {seed}: the solver finds no plan, and brute force does.")
            continue
        results.append((result, time.process_time() - began))
        losses.append(without_ilp(result, profile, cluster, options))
        best_s = fastest_s(problem, result.value_s)
        behind.append(result.value_s / best_s - 1)
        if best_s < result.bound_s * (1 - 1e-5) or behind[-1] > 0.01:
            faults += 1
            print(f"Seed {seed} {options}: plan {result.value_s:.4g}, best {best_s:.4g}, bound {result.bound_s:.4g}")
    gaps, seconds = [result.gap for result, _ in results], [seconds for _, seconds in results]
    print(f"{len(seeds)} problems, {len(results)} with a plan, {faults} listed above.")
    print(f"The plan is behind brute force by {max(behind):.2%} at worst.")
    print(f"Gap: {statistics.median(gaps):.1%} at the median, {max(gaps):.1%} at worst.")
    print(f"Processor seconds: {statistics.median(seconds):.3f} at the median, {max(seconds):.2f} at most.")
    print(f"Status: {dict(Counter(result.status for result, _ in results))}")
    for name, parts in zip(("plans", "bounds"), zip(*losses, strict=True), strict=True):
        print(f"Without the ILP, {sum(part > 1e-3 for part in parts)} {name} are worse, by up to {max(parts):.1%}.")
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.exit(bool(main(range(arguments.seed, arguments.seed + arguments.problems))))
