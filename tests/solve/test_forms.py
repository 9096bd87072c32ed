"""The choice among a model's forms, what is offloaded, and the remedies where nothing fits."""

import pytest

import planner
from planner.cost.memory import memory_excess, offloaded_bytes
from planner.cost.simulate import rescore
from planner.spec.profile import Backing, GraphRewrite, MeasuredDevice
from tests.support.plans import toy_cluster, toy_profile

MB = 10**6


def frozen(profile, disk_bytes_per_s=None, disk_bytes=10**12):
    layers = tuple(layer.model_copy(update={"frozen_bytes": layer.parameter_bytes}) for layer in profile.layers)
    backing = disk_bytes_per_s and Backing(
        disk_bytes=disk_bytes, disk_bytes_per_s=disk_bytes_per_s, host_bytes=0, host_bytes_per_s=1e13, one_pool=True
    )
    devices = tuple(MeasuredDevice(name=name, kind="fast", backing=backing) for name in "ab")
    return profile.model_copy(update={"layers": layers, "devices": devices})


def chunked(time_factor):
    plain = toy_profile()
    heavy = plain.model_copy(
        update={
            "layers": (*plain.layers[:-1], plain.layers[-1].model_copy(update={"saved_bytes_per_sample": 1000 * MB}))
        }
    )
    return heavy.with_forms_of(
        [
            plain.retimed(lambda ts: [t.slowed(time_factor) for t in ts]).model_copy(
                update={"form": GraphRewrite(chunk_loss=True)}
            )
        ]
    )


@pytest.mark.parametrize(
    ("memory", "time_factor", "asked", "chunks"),
    [("40GB", 1.1, None, False), ("40GB", 0.8, None, True), ("900MB", 1.1, None, True), ("40GB", 1.1, True, True)],
)
def test_another_form_is_taken_if_it_is_needed_faster_or_asked_for(memory, time_factor, asked, chunks):
    plan = planner.solve(chunked(time_factor), toy_cluster("ab", memory=memory), chunk_loss=asked)
    assert (plan.profile.form.chunk_loss, plan.profile.other_forms[0].form.chunk_loss) == (chunks, not chunks)
    assert rescore(planner.Plan.load(plan.model_dump(mode="json"))).solver == plan.solver


def test_a_form_that_is_forbidden_is_named_as_the_remedy():
    with pytest.raises(planner.InfeasibleError, match="drop the option chunk_loss"):
        planner.solve(chunked(1), toy_cluster("ab", memory="900MB"), chunk_loss=False)


def test_a_device_offloads_little_more_than_it_must():
    plan = planner.solve(frozen(toy_profile(), 1e9), toy_cluster("a", memory="200MB"))
    assert not memory_excess(plan)
    assert 100 * MB < offloaded_bytes(plan)["a"] < 160 * MB


@pytest.mark.parametrize(("disk_bytes_per_s", "devices"), [(1e12, 1), (1e7, 2)])
def test_offloading_is_traded_against_a_device_behind_a_slow_link(disk_bytes_per_s, devices):
    cluster = toy_cluster("ab", "5Mbit/s", memory="200MB")
    plan = planner.solve(frozen(toy_profile(), disk_bytes_per_s), cluster, max_replicas=1)
    assert (len(plan.devices), bool(plan.profile.offloaded)) == (devices, devices == 1)


def test_no_more_is_offloaded_than_the_disk_holds():
    with pytest.raises(planner.InfeasibleError):
        planner.solve(frozen(toy_profile(), 1e9, disk_bytes=50 * MB), toy_cluster("a", memory="200MB"))


def test_the_remedies_are_those_that_would_fit():
    with pytest.raises(planner.InfeasibleError) as caught:
        planner.solve(frozen(toy_profile()), toy_cluster("a", memory="243MB"))
    for remedy in ("quantize the frozen weights to half", "inputs half as long", "one more device like a", "give a "):
        assert remedy in str(caught.value)
    with pytest.raises(planner.InfeasibleError, match="to a quarter") as caught:
        planner.solve(frozen(toy_profile()), toy_cluster("a", memory="100MB"))
    assert "as long" not in str(caught.value)
    assert "more device" not in str(caught.value)
