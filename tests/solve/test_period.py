"""Plans that keep to a period really reach it, within their memory."""

import math
import random

import numpy as np
import pytest

from planner.cost.step import SimulatedStep
from planner.solve.graph import StageGraph
from planner.solve.labels import Labelling
from planner.solve.period import TargetPeriod
from planner.solve.pricing import improve
from planner.solve.relaxation import Limits, Links, Relaxation
from planner.solve.search import solve
from tests.solve.cases import MB, even_cluster, even_profile, fits, make_problem


def test_idle_time_on_either_side_covers_a_round_trip():
    target = TargetPeriod(steady_s=100, periods=10)
    extra, left_s = target.cover(np.array([-1, 2, 3, 12, 13]), np.full(5, 2.0))
    assert extra.tolist() == [0, 0, 1, 1, 2]
    assert left_s.tolist() == [2, 0, 2, 0, 2]


@pytest.mark.parametrize("seed", range(6))
def test_the_simulator_keeps_to_the_period(seed):
    rng = random.Random(seed)
    profile = even_profile(12, 48, speeds={"quick": 1.5, "slow": 1})
    for layer in profile["layers"]:
        layer.update(saved_bytes_per_sample=rng.randint(5, 20) * MB, output_bytes_per_sample=rng.randint(1, 4) * MB)
    cluster = even_cluster(5, bandwidth="4MB/s", latency=f"{rng.choice([0.1, 2, 6])}s", memory="300MB")
    for device in cluster["devices"]:
        device["kind"] = rng.choice(["quick", "slow"])
    problem = make_problem(profile, cluster, max_replicas=1)
    graph, target = StageGraph(problem, 1, math.inf, math.inf, periodic=True), TargetPeriod(47 * 10.0, 47)
    paths = Relaxation(graph, Links(graph), Limits(target.steady_s))
    distances = improve(paths, np.zeros(len(paths.supply)), math.inf, math.inf)
    plans = Labelling(paths, distances, math.inf, 100).run(math.inf)
    assert plans
    for _, path in plans:
        layout = target.warmed(graph, path)
        trips_s = sum(graph.link_s[0, -1] + graph.link_byte_s[0, -1] * graph.crossing_bytes[graph.arcs.end[list(path)]])
        promised_s = graph.arcs.fill_s[list(path)].sum() + trips_s + target.steady_s
        # The condition is exact for 1F1B's fixed order. A device that takes whatever is ready can lose a little on it.
        assert SimulatedStep(problem.setting, layout).step_s <= promised_s * 1.06
    assert fits(problem, target.warmed(graph, min(plans)[1]))


def test_scarce_micro_batches_go_to_the_slow_link_alone():
    """Each stage has room for one more than usual. Hiding every link would need seven more."""
    profile = even_profile(8, 64, layer={"saved_bytes_per_sample": 100 * MB})
    cluster = even_cluster(8, latency="0s")
    for depth, device in enumerate(cluster["devices"], 1):
        device["memory"] = f"{100 * (depth + 1) + 10}MB"
    cluster["links"] = [{"between": [one, other], "latency": "1.4s"} for one in "abcd" for other in "efgh"]
    plan = solve(profile, cluster, max_replicas=1)
    assert plan.predicted.step_s <= plan.solver.bound_s * 1.001
