"""Plans in which a device runs several stages."""

import random

import pytest

from planner import InfeasibleError, simulate, solve
from planner.cost.memory import memory_excess
from planner.solve import proof
from tests.solve.cases import MB, even_cluster, even_profile, random_case


def folding_case(seed, layers, devices):
    rng = random.Random(seed)
    profile, cluster = random_case(seed, layers=layers, devices=devices, extras=seed % 4 > 0)
    profile |= {"batch_size": rng.choice([1, 3, 8]), "calls_per_step": rng.choice([1, 4])}
    if profile.get("mode") == "inference":
        profile["mode"] = "loss"
    for timing in profile["timings"]:
        timing["call_s"] = rng.choice([0, 0.05])
    return profile, cluster


def order(plan):
    return "".join(name for stage in plan.stages for name in stage.devices)


def tied(layers=8, batch_size=8, **fields):
    """Summing the weight that the first and last layer share takes 50 s."""
    shared = [{"name": "w", "bytes": 50 * MB, "layers": [0, layers - 1]}]
    layer = {"parameter_bytes": 50 * MB, "output_bytes_per_sample": MB // 10}
    return even_profile(layers, batch_size, layer=layer, shared_weights=shared, **fields)


def test_a_tied_embedding_and_head_go_to_one_device():
    plan = solve(tied(), even_cluster())
    assert order(plan) == "aba" and not any(event.kind == "sync" for event in simulate(plan).events)
    chain = solve(tied(), even_cluster(), stages_per_device=1)
    assert order(chain) == "ab" and chain.predicted.step_s > plan.predicted.step_s + 40


def test_a_model_that_fits_only_with_its_tied_weight_held_once():
    profile, cluster = tied(4), even_cluster(memory="410MB")
    assert order(solve(profile, cluster)) == "aba"
    with pytest.raises(InfeasibleError, match="drop the option stages_per_device"):
        solve(profile, cluster, stages_per_device=1)


@pytest.mark.parametrize(
    ("options", "orders"),
    [
        ({"stages": 2}, ["ab"]),
        ({"stages": 3}, ["aba"]),
        ({"stages": 4}, ["abba", "abab"]),
        ({"stages": 5}, ["ababa"]),
        ({"pin": {0: "b", 3: "a", 7: "b"}}, ["bab"]),
    ],
)
def test_options_that_ask_for_a_fold(options, orders):
    plan = solve(tied(), even_cluster(), **options)
    assert order(plan) in orders
    assert 0 < plan.solver.bound_s <= plan.solver.value_s


def test_stages_that_the_devices_can_take_one_each_get_one_each():
    assert len(solve(tied(), even_cluster(3), stages=3, max_replicas=1).devices) == 3
    assert order(solve(tied(), even_cluster(3), stages=3, stages_per_device=2)) == "aba"


def test_it_folds_where_that_halves_the_bubble():
    plan = solve(even_profile(8, 4, layer={"parameter_bytes": 100 * MB}), even_cluster())
    assert order(plan) in ("aba", "abab") and plan.predicted.step_s <= 4 * 12 + 6


def test_a_cluster_too_large_for_the_program_is_folded_too(monkeypatch):
    monkeypatch.setattr(proof, "MOST_DEVICES", 2)
    plan = solve(tied(12), even_cluster(3))
    assert plan.stages[0].devices == plan.stages[-1].devices and len(plan.devices) == 3
    assert plan.solver.status == "ranked" and plan.solver.bound_s == pytest.approx(12 * 8, rel=1e-5)


def test_the_option_calls_per_step_goes_into_the_plan():
    plan = solve(tied(batch_size=1), even_cluster(), calls_per_step=8)
    assert (plan.profile.calls_per_step, plan.predicted.microbatches) == (8, 8)
    assert plan.predicted.step_s == solve(tied(), even_cluster()).predicted.step_s


def test_a_loop_that_reads_each_loss_gets_a_short_way_through_the_pipeline():
    """Every link adds to the time that the loop waits, so further devices cost more than they give."""
    cluster, options = even_cluster(4, latency="4s"), {"calls_per_step": 32, "max_replicas": 1}
    eager, reading = (solve(even_profile(8, 1, reads_loss=reads), cluster, **options) for reads in (False, True))
    assert (len(eager.devices), len(reading.devices)) == (4, 2)
    held = eager.model_copy(update={"profile": reading.profile})
    assert reading.predicted.step_s < 0.8 * simulate(held).step_s
    forced = solve(reading.profile, cluster, stages=4)
    assert "each call waits for the loss" in forced.explanation.limit.text


def test_calls_that_return_outputs_get_the_windows_to_overlap():
    plan = solve(even_profile(8, 1, mode="outputs"), even_cluster(), calls_per_step=8, stages=2)
    assert plan.stages[0].warmup == 2 and plan.predicted.step_s == 9 * 12


@pytest.mark.parametrize("seed", range(74, 82))
def test_a_plan_for_any_loop_fits_and_comes_out_the_same_again(seed):
    profile, cluster = folding_case(seed, 7, 3)
    profile |= {"reads_loss": seed % 2 == 0, "batch_size": 3, "calls_per_step": 3}
    for timing in profile["timings"]:
        timing["weight_s"] = [seconds / 2 for seconds in timing["backward_s"]]
    plan = solve(profile, cluster)
    assert not memory_excess(plan) and simulate(plan).step_s == plan.predicted.step_s
    assert all(b.reason or b.step_s >= plan.predicted.step_s for b in plan.explanation.baselines)
    assert solve(plan.profile, plan.cluster, **plan.options.model_dump()).stages == plan.stages
