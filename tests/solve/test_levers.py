"""Deferral and compression, in the simulator and in the solver."""

import pytest

from planner import ConfigError, simulate, solve
from planner.cost.memory import memory_excess
from tests.cost.plans import written
from tests.solve.cases import MB, even_cluster, even_profile


def separable(layers=8, batch_size=8, **fields):
    """Forward, backward and the weights' gradients take 1 s each."""
    profile = even_profile(layers, batch_size, **fields)
    profile["timings"][0]["weight_s"] = [1.0] * layers
    return profile


@pytest.mark.parametrize("devices", [2, 4])
def test_deferring_leaves_only_the_bubble_of_the_first_forward(devices):
    problem = separable(devices, 16), even_cluster(devices)
    plan, plain = (solve(*problem, max_replicas=1, defer=defer) for defer in (True, False))
    assert (plan.predicted.step_s, plain.predicted.step_s) == (3 * 16 + devices - 1, 3 * (16 + devices - 1))
    assert all(stage.defer is None for stage in plain.stages)
    assert simulate(plan).step_s == plan.predicted.step_s


@pytest.mark.parametrize("megabytes", [9, 11, 14, 30])
def test_deferring_keeps_to_the_memory(megabytes):
    profile = separable(4, 16, layer={"deferred_bytes_per_sample": 2 * MB})
    plan = solve(profile, even_cluster(4, memory=megabytes * MB), max_replicas=1, recompute=False)
    assert memory_excess(plan) == {}
    assert 51 <= plan.predicted.step_s < 57


def test_what_waits_takes_memory():
    def megabytes(batch_size, defer):
        profile = separable(2, batch_size, layer={"deferred_bytes_per_sample": 3 * MB})
        plan = written(profile, even_cluster(), ("a", 1), ("b", 2, {"defer": defer}))
        return simulate(plan).memory_bytes["b"] / MB - 4

    assert [megabytes(8, defer) for defer in (None, 0, 2)] == [1, 3, 9]
    assert megabytes(2, 5) == 6


def test_a_call_costs_the_same_however_many_layers_it_has():
    profile = even_profile(4, 1)
    profile["timings"][0]["call_s"] = 0.25
    assert simulate(written(profile, even_cluster(), ("a", 4))).step_s == 12.5
    assert simulate(written(profile, even_cluster(), ("a", 1), ("b", 4))).step_s == 13


@pytest.mark.parametrize(("how", "seconds"), [(None, 8), ("bf16", 5), ("int8", 3.546875)])
def test_only_floats_shrink(how, seconds):
    layer = {"output_bytes_per_sample": 8 * MB, "output_floats_per_sample": 1.5 * MB}
    profile = even_profile(2, 1, layer=layer | {"output_exact_bytes_per_sample": 2 * MB})
    assert simulate(written(profile, even_cluster(), ("a", 1, {"compress": how}), ("b", 2))).step_s == 6 + 2 * seconds


def test_compression_is_used_only_when_allowed_and_where_it_saves_time():
    profile = even_profile(6, 32, layer={"output_bytes_per_sample": 20 * MB})
    cluster = even_cluster(3) | {"links": [{"between": ["a", "b"], "bandwidth": "1GB/s"}]}
    exact, lossy = (solve(profile, cluster, max_replicas=1, compress=how) for how in (None, "int8"))
    assert (sorted(exact.devices), {stage.compress for stage in exact.stages}) == (["a", "b"], {None})
    cuts = zip(lossy.stages, lossy.devices[1:], strict=False)
    assert {"c" in (*stage.devices, after): stage.compress for stage, after in cuts} == {True: "int8", False: None}
    assert lossy.solver.bound_s <= lossy.predicted.step_s < 0.8 * exact.predicted.step_s
    with pytest.raises(ConfigError, match="Give 'bf16' or 'int8'"):
        solve(profile, cluster, compress="fp8")


def test_a_steps_only_backward_frees_activations_as_it_makes_gradients():
    def megabytes(batch_size, **stage):
        plan = written(separable(8, batch_size), even_cluster(), ("a", 8, stage))
        return simulate(plan).memory_bytes["a"] / MB

    # Each layer has 1 MB of weights, of activations and of gradients, and 2 MB of state.
    assert [megabytes(2), megabytes(1, defer=0), megabytes(1)] == [40, 40, 24 + 10]


def test_a_quota_stretches_the_processor_time_of_a_transfer():
    def step_s(share):
        profile = even_profile(2, 1)
        profile["devices"] = [{"name": "b", "kind": profile["timings"][0]["kind"], "cpu_share": share}]
        profile["links"] = [{"source": "a", "target": "b", "bandwidth_bytes_per_s": MB, "cpu_s_per_message": 1}]
        return simulate(written(profile, even_cluster(), ("a", 1), ("b", 2))).step_s

    # At a quarter, b ends last: it waits 1 s, receives for 4, computes for 3 and sends for 4.
    assert (step_s(1), step_s(0.25)) == (8, 12)


def test_a_processor_that_is_busy_with_messages_is_a_limit_of_the_link():
    links = [{"source": "a", "target": "b", "bandwidth_bytes_per_s": MB, "cpu_s_per_message": 3}]
    limit = solve(even_profile(2, 16, links=links), even_cluster(), stages=2).explanation.limit
    assert (limit.kind, limit.text.startswith("Sending and receiving takes")) == ("link", True)
