"""The solver never gives BatchNorm less than the whole batch, unless it is asked to."""

import pytest

from planner import InfeasibleError, Profile, solve
from planner.cost.simulate import rescore
from planner.driver.replanning.survivors import reassigned
from tests.solve.cases import make_problem, random_case
from tests.solve.random_plans import fastest_s
from tests.support.plans import toy_cluster, toy_profile


def profile(statistics="whole"):
    toy = toy_profile()
    timings = [timing.model_copy(update={"microbatch_size": 4}).slowed(4) for timing in toy.timings]
    layers = [
        layer.model_copy(update={"replicable": False, "batch_norms": 2, "statistics_bytes": 1000})
        for layer in toy.layers
    ]
    fields = {"batch_statistics": statistics, "layers": tuple(layers), "timings": (*toy.timings, *timings)}
    return Profile.load(toy.model_copy(update=fields).model_dump())


def test_only_the_users_size_allows_microbatches():
    assert solve(profile(None), toy_cluster()).microbatch_size < 16
    assert solve(profile(), toy_cluster()).microbatch_size == 16
    assert solve(profile(), toy_cluster(), kept_size=4).microbatch_size == 16
    assert solve(profile(), toy_cluster(), microbatch_size=4, kept_size=2).microbatch_size == 4


def test_a_size_that_a_job_keeps_is_not_stored_as_the_users():
    plan = solve(profile(None), toy_cluster(), kept_size=4)
    assert (plan.microbatch_size, plan.options.microbatch_size, plan.options.kept_size) == (4, None, None)


def test_where_nothing_else_fits_the_error_offers_microbatches():
    cluster = toy_cluster(memory="425MB")
    with pytest.raises(InfeasibleError, match=r"would fit: set microbatch_size=4, with which BatchNorm sees one micro"):
        solve(profile(), cluster, recompute=False)
    assert solve(profile(), cluster, recompute=False, microbatch_size=4).microbatch_size == 4


def cluster(latency, names="ac", **fields):
    devices = [{"name": name, "kind": "slow" if name == "b" else "fast", "memory": "4GiB"} | fields for name in names]
    return {"devices": devices, "default_link": {"bandwidth": "100Gbit/s", "latency": latency}}


def test_replicas_share_the_rows_where_their_sums_cost_less_than_they_gain():
    near, far = (solve(profile("summed"), cluster(latency)) for latency in ("0.1ms", "20ms"))
    assert (near.row_shares, near.microbatch_size, far.row_shares, far.microbatch_size) == (2, 8, 1, 16)
    assert solve(profile("whole"), cluster("0.1ms")).row_shares == 1
    assert solve(profile("summed"), cluster("0.1ms"), microbatch_size=8).row_shares == 1


def test_each_sum_waits_for_the_link_and_for_the_slowest_replica():
    plan = solve(profile("summed"), cluster("1ms", "ab"), stages=1, use_all_devices=True)
    slowest_s, sums_s = 12 * 8 * 3 * 0.004, 2 * 24 * 0.001
    assert plan.predicted.busy_s == pytest.approx(dict.fromkeys("ab", slowest_s + sums_s), rel=1e-3)
    assert rescore(plan).solver.value_s == pytest.approx(plan.predicted.step_s, rel=0.02)


def test_every_stage_has_the_replicas_and_keeps_as_many_as_the_others_after_a_loss():
    plan = solve(profile("summed"), cluster("0.1ms", "acde"), stages=2)
    assert [len(stage.devices) for stage in plan.stages] == [2, 2]
    left = reassigned(plan, ["a", "c", "d"])
    assert ([len(stage.devices) for stage in left.stages], left.microbatch_size) == ([1, 1], 16)


@pytest.mark.parametrize("seed", range(6))
def test_the_bound_holds_with_replicas_that_sum(seed):
    measured, machines = random_case(seed, layers=4)
    measured = Profile.load(measured)
    norm = {"replicable": False, "batch_norms": 1, "statistics_bytes": 100}
    layers = tuple(layer.model_copy(update=norm if at % 2 else {}) for at, layer in enumerate(measured.layers))
    measured = measured.model_copy(update={"batch_statistics": "summed", "layers": layers})
    problem = make_problem(measured, machines, stages_per_device=1)
    if fastest_s(problem) == float("inf"):
        with pytest.raises(InfeasibleError):
            solve(measured, machines, stages_per_device=1)
        return
    plan = solve(measured, machines, stages_per_device=1)
    assert plan.solver.bound_s <= fastest_s(problem, plan.predicted.step_s) * (1 + 1e-9) >= 0.99 * plan.predicted.step_s
    assert plan.microbatch_size * plan.row_shares >= measured.batch_size
