"""What is refused at once."""

import pytest

import planner
from tests.support.plans import toy_cluster, toy_profile


def test_a_step_of_too_many_micro_batches():
    plan = planner.solve(toy_profile(), toy_cluster("ab"))
    huge = toy_profile().model_copy(update={"batch_size": 10**9})
    with pytest.raises(planner.ConfigError, match=r"1,000,000,000 rows.*the limit is"):
        planner.solve(huge, toy_cluster("ab"))
    with pytest.raises(planner.ConfigError, match="the limit is"):
        planner.simulate(plan.model_copy(update={"profile": huge}))


def test_a_pin_that_could_be_a_name_or_an_index():
    profile = toy_profile()
    layers = tuple(layer.model_copy(update={"name": f"{20 * at}.0"}) for at, layer in enumerate(profile.layers))
    profile = profile.model_copy(update={"layers": layers})
    with pytest.raises(planner.ConfigError, match=r"index, even as text.*'20\.'"):
        planner.solve(profile, toy_cluster("ab"), pin={"20": "b"})
    stages = planner.solve(profile, toy_cluster("ab"), pin={"20.": "b"}).stages
    assert [stage.devices for stage in stages if stage.layers[0] <= 1 < stage.layers[1]] == [("b",)]
    with pytest.raises(planner.ConfigError, match="by their names, not by numbers"):
        planner.solve(profile, toy_cluster("ab"), pin={0: "2"})
