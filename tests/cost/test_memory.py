import pytest

from planner.cost.memory import memory_excess
from planner.errors import ConfigError
from tests.cost.plans import written
from tests.solve.cases import MB, even_cluster, even_profile
from tests.support.plans import plan_memory

STAGES = ("a", 2), ("b", 4), ("c", 6)


def megabytes(plan, *others):
    return [nbytes / MB for nbytes in plan_memory(plan, *others).values()]


def test_weights_gradients_state_and_what_is_in_flight():
    plan = written(even_profile(6), even_cluster(3), *STAGES)
    assert megabytes(plan) == [8 + 6, 8 + 4, 8 + 2]
    assert megabytes(plan, None, 4) == [8 + 16, 8 + 16, 8 + 8]
    assert megabytes(plan, plan.profile.model_copy(update={"mode": "outputs"})) == [8 + 16] * 3
    assert megabytes(plan, plan.profile.model_copy(update={"mode": "inference"})) == [2] * 3


def recomputing(saved, *, offloaded={}, **fields):  # noqa: B006
    """The megabytes of four layers in the middle of a chain, with 8 micro-batches in flight, besides 16 of weights."""
    layer = {"saved_bytes_per_sample": saved * MB, "output_bytes_per_sample": MB}
    stages = ("a", 1), ("b", 5, {"recompute": True, **fields}), ("c", 6)
    plan = written(even_profile(6, layer=layer, offloaded=offloaded), even_cluster(3), *stages, schedule="gpipe")
    return megabytes(plan)[1] - 16, plan


def test_recomputing_keeps_the_layers_inputs_or_only_the_stages_if_that_is_less():
    messages = 2
    assert recomputing(50)[0] == 8 * 4 + (50 + 1) + messages
    assert recomputing(5)[0] == 8 * 1 + (4 * 5 + 1) + messages
    assert recomputing(50, recomputed_layers=3)[0] == 8 * (3 + 1 + 50 + 1) + messages


def test_the_inputs_of_recomputed_layers_may_rest_on_the_host():
    def host(room):
        return {"b": {"share": 0, "state_ratio": 2, "host_bytes_per_s": 1e9, "activation_bytes": room * MB}}

    needed, plan = recomputing(50, offloaded=host(32))
    assert (needed, memory_excess(plan)) == (1 + 50 + 1 + 2, {})
    assert memory_excess(recomputing(50, offloaded=host(31))[1]) == {"the host of b": (32 * MB, 31 * MB)}


def test_each_kind_of_device_saves_its_own_bytes():
    profile = even_profile(2, speeds={"new": 1, "old": 1}, layer={"saved_bytes_per_sample": 9 * MB})
    profile["timings"][0]["saved_bytes_per_sample"] = [2 * MB] * 2
    needs = [megabytes(written(profile, even_cluster(1, kind=kind), ("a", 2))) for kind in ("new", "old")]
    assert needs == [[8 + 4], [8 + 18]]


def test_frozen_shared_and_temporary_bytes():
    assert megabytes(written(even_profile(2, layer={"frozen_bytes": MB}), even_cluster(), ("a", 2))) == [2 + 2]
    profile = even_profile(2, shared_weights=[{"name": "w", "bytes": MB, "layers": [0, 1]}])
    profile["timings"][0]["temporary_bytes"] = [3 * MB, 5 * MB]
    assert megabytes(written(profile, even_cluster(), ("a", 2))) == [4 + 2 + 5]
    assert megabytes(written(profile, even_cluster(), ("a", 1), ("b", 2))) == [4 + 2 + 2 + 3, 4 + 2 + 1 + 5]


def test_caps_free_memory_and_pools():
    measured = [{"name": name, "kind": "cpu", "free_memory_bytes": 20 * MB, "memory_pool": "ram"} for name in "bc"]
    plan = written(even_profile(6, devices=measured), even_cluster(3, memory="13MB"), *STAGES)
    assert memory_excess(plan) == {"a": (14 * MB, 13 * MB), "ram": (22 * MB, 20 * MB)}
    assert memory_excess(written(even_profile(6), even_cluster(3), *STAGES)) == {}


@pytest.mark.parametrize("device", [{}, {"kind": "z"}])
def test_a_device_of_no_known_kind(device):
    with pytest.raises(ConfigError, match="one of: x, y"):
        plan_memory(written(even_profile(speeds={"x": 1, "y": 2}), even_cluster(**device), ("a", 8)))
