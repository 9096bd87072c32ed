"""The gap between plan and bound on public and generated problems, against an earlier release and without the ILP.

Usage: python -m benchmarks.solver_gaps DATA --release CHECKOUT [--problems 20] [--seed 0]

DATA holds the folders `profiles` and `clusters`. Today's simulator judges the release's plans too. Without the ILP, its
solver is never called, while the pruning still gives a bound. HiGHS, through SciPy, solves each written
program, which PuLP reads. Time limits count processor seconds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pulp
from scipy import optimize, sparse

from benchmarks.solver_problems import generated, public
from planner import ConfigError, simulate, solve
from planner.solve import proof

EARLIER = """
import json, sys, time, planner
time.monotonic = time.process_time
profile, cluster, options = json.load(sys.stdin)
print(planner.solve(profile, cluster, **options).to_json())
"""


def release_s(checkout, problem):
    run = {"input": json.dumps(problem), "capture_output": True, "text": True, "timeout": 600, "check": True}
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    result = subprocess.run([sys.executable, "-B", "-c", EARLIER], cwd=checkout, env=environment, **run)
    return simulate(json.loads(result.stdout)).step_s


def optimum_s(path):
    """The optimum of an MPS file, or NaN if HiGHS does not prove one in 30 s."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        variables, program = pulp.LpProblem.fromMPS(str(path))
        rows, place = list(program.constraints.values()), {name: at for at, name in enumerate(variables)}
    entries = [(value, at, place[v.name]) for at, row in enumerate(rows) for v, value in row.items()]
    values, *places = zip(*entries, strict=True)
    limits = np.array([(-np.inf if row.sense < 0 else -row.constant, -row.constant) for row in rows]).T
    result = optimize.milp(
        [program.objective.get(variable, 0) for variable in variables.values()],
        integrality=[variable.cat == pulp.LpInteger for variable in variables.values()],
        bounds=optimize.Bounds(0, [variable.upBound or np.inf for variable in variables.values()]),
        constraints=optimize.LinearConstraint(sparse.csr_matrix((values, places), (len(rows), len(place))), *limits),
        options={"time_limit": 30, "mip_rel_gap": 1e-6},
    )
    return result.fun if result.success else float("nan")


def measure(problem, checkout, path):
    """The gap, the seconds, and as differences: plan against release, plan and bound without ILP, and HiGHS."""
    profile, cluster, options = problem
    try:
        plan, other_s = solve(profile, cluster, write_model=path, **options), optimum_s(path)
    except ConfigError:  # The problem is too large for an integer program.
        plan, other_s = solve(profile, cluster, **options), float("nan")
    with mock.patch.object(proof.Proof, "_solve", lambda _, size: setattr(size, "stuck", True)):
        without = solve(profile, cluster, **options)
    step_s, result = plan.predicted.step_s, plan.solver
    ratios = step_s / release_s(checkout, problem), without.predicted.step_s / step_s
    ratios += without.solver.bound_s / result.bound_s, other_s / result.bound_s
    return result.gap, result.seconds, *(ratio - 1 for ratio in ratios)


def main(problems, checkout):
    print(
        "| Problem | Layers | Gap | Seconds | Against release | Plan, no ILP | Bound, no ILP | HiGHS |\n"
        + "|---" * 8
        + "|"
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, problem in problems:
            rows.append(row := measure(problem, checkout, Path(folder) / "plan.mps"))
            cells = [f"{row[0]:.1%}", f"{row[1]:.1f}", *(f"{value:+.1%}" for value in row[2:5]), f"{row[5]:+.0e}"]
            print(f"| {name} | {len(problem[0]['layers'])} | {' | '.join(cells)} |", flush=True)
    gaps, seconds, release, plans, bounds, other = np.array(rows).T
    print(
        f"\nGap: {statistics.median(gaps):.1%} at the median, {gaps.max():.1%} at worst. {seconds.max():.1f} s at most."
    )
    print(f"Against the release: {release.mean():+.1%} on average, {release.max():+.1%} at worst; ", end="")
    print(f"{(release > 0.01).sum()} over 1% slower, and {(release < -0.01).sum()} over 1% faster.")
    print(f"Without the ILP: {(plans > 1e-3).sum()} plans are worse, by up to {plans.max():.1%}, and ", end="")
    print(f"{(bounds < -1e-3).sum()} bounds, by up to {-bounds.min():.1%}.")
    print(f"HiGHS finds the bound within 1e-5 in {(abs(other) <= 1e-5).sum()} of {len(rows)} problems.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--release", type=Path, required=True)
    parser.add_argument("--problems", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-public", action="store_true")
    given = parser.parse_args()
    time.monotonic = time.process_time
    seeds = range(given.seed, given.seed + given.problems)
    made = [(f"seed {seed}, {len((each := generated(seed))[1]['devices'])} devices", each) for seed in seeds]
    main([*([] if given.no_public else public(given.data)), *made], given.release)
