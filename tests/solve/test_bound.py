"""The integer program's value for any plan is at most that plan's simulated step."""

import math
import random
from unittest import mock

import pytest

from planner import InfeasibleError
from planner.solve import prefixes
from planner.solve.backends import solve_model
from planner.solve.prefixes import least_steps_s
from planner.solve.program import PathProgram
from planner.solve.stage_bounds import StageBounds
from planner.spec.profile import Offloaded
from tests.solve.cases import MB, make_problem
from tests.solve.random_plans import orders, random_layout, small_problem, step_s


def check(seed, plans):
    """Hold random plans against the program whose cutoff is their own step. Return each value over that step."""
    rng = random.Random(seed)
    profile, cluster, options = small_problem(seed, rng.choice([3, 6, 20]), rng.randint(2, 4), (1, 3, 8, 13))
    for device in cluster["devices"]:
        device["memory"] *= max(len(profile["layers"]) // 5, 1) * rng.choice([1, 1, 10])
    if rng.random() < 0.15:
        offloaded = Offloaded(
            share=0.5, state_ratio=2, host_bytes_per_s=50 * MB, activation_bytes=rng.choice([0, 10**10])
        )
        profile["offloaded"] = {"a": offloaded.model_dump()}
    if rng.random() < 0.3:
        profile["shared_weights"] = [{"name": "tied", "bytes": MB, "layers": [0, len(profile["layers"]) - 1]}]
    try:
        problem = make_problem(profile, cluster, **options)
    except InfeasibleError:
        return []
    counts = range(1, min(len(profile["layers"]), 7 - len(problem.devices)) + 1)
    every_order, ratios = list(filter(None, (list(orders(problem, count)) for count in counts))), []
    for layout in filter(None, (random_layout(problem, rng, every_order) for _ in range(20 * plans))):
        if len(ratios) < plans and (simulated_s := step_s(problem, layout)) < math.inf:
            bounds = StageBounds(problem, layout.microbatch_size, simulated_s * (1 + 1e-6))
            stages = bounds.stages(math.inf)
            own = bounds.near(stages, problem.in_order(layout))
            value = solve_model(PathProgram(bounds, stages.take(own)).model(), "ortools", 60, 1000).bound
            assert value <= 1 + 1e-6, layout
            assert problem.fluid_s(layout.microbatch_size) <= simulated_s * (1 + 1e-9), layout
            alone_s = least_steps_s(bounds, stages.take(own), math.inf)[0]
            assert alone_s.min() <= simulated_s * (1 + 1e-7), layout
            if not ratios:
                with mock.patch.object(prefixes, "WIDTH", rng.choice([3, 100, 3000])):
                    least_s = least_steps_s(bounds, stages, math.inf)[0]
                for start in (stage.layers[0] for stage in layout.stages):
                    assert least_s[own[stages.start[own] == start]].min() <= simulated_s * (1 + 1e-7), layout
            ratios.append(value)
    return ratios


@pytest.mark.parametrize("seeds", [range(start, start + 10) for start in range(0, 40, 10)], ids=str)
def test_no_plan_simulates_faster_than_the_program_values_it(seeds):
    ratios = [ratio for seed in seeds for ratio in check(seed, 3)]
    assert len(ratios) >= 15 and sorted(ratios)[len(ratios) // 2] > 0.85
