"""The solver never gives BatchNorm less than the whole batch, unless it is asked to."""

import pytest

from planner import InfeasibleError, Profile, solve
from tests.support.plans import toy_cluster, toy_profile


def profile(statistics="whole"):
    toy = toy_profile()
    timings = [timing.model_copy(update={"microbatch_size": 4}).slowed(4) for timing in toy.timings]
    layers = [layer.model_copy(update={"replicable": False}) for layer in toy.layers]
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
