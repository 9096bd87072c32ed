"""Micro-batches that hold several calls, in the simulator and the solver."""

import pytest

from planner import solve
from planner.cost.simulate import rescore, simulate
from tests.cost.plans import written
from tests.solve.cases import even_cluster, even_profile


def timed_merged(factor, calls=16, **fields):
    """A profile of single rows, of which two together take `factor` times as long as one."""
    profile = even_profile(4, 1, calls_per_step=calls, **{"calls_alike": True} | fields)
    [one] = profile["timings"]
    times = {name: [seconds * factor for seconds in one[name]] for name in ("forward_s", "backward_s")}
    return profile | {"timings": [one, one | times | {"microbatch_size": 2}]}


def test_the_calls_that_are_left_over_make_a_smaller_microbatch():
    plan = rescore(written(timed_merged(1.5, calls=5), even_cluster(), ("a", 4), microbatch_size=2))
    assert plan.predicted.microbatches == 3 and "3 micro-batches of 2 from 5 calls" in str(plan)
    assert [e.end_s - e.start_s for e in simulate(plan).events if e.kind == "forward"] == [6, 6, 4]


@pytest.mark.parametrize(
    ("factor", "fields", "size"),
    [(1.5, {}, 2), (1.99, {}, 1), (1.5, {"reads_loss": True}, 1), (1.5, {"calls_alike": False}, 1)],
)
def test_calls_are_merged_only_if_they_wait_are_alike_and_gain_more_than_the_bubble(factor, fields, size):
    plan = solve(timed_merged(factor, **fields), even_cluster(), stages=2, max_replicas=1)
    assert (plan.microbatch_size, plan.predicted.microbatches) == (size, 16 // size)
    assert plan.solver.bound_s <= plan.predicted.step_s == simulate(plan).step_s
