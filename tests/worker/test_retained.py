import pytest
import torch

import planner
from planner.driver.replanning.events import UserRequest
from tests.support.parity import assert_same, hand_plan


@pytest.mark.parametrize(("offloaded", "again"), [({}, []), ({"w0": 0.5}, ["bias", "weight"])])
def test_a_device_keeps_its_weights_for_the_next_plan_unless_that_offloads(
    offloaded, again, cluster, sent, monkeypatch
):
    model, x, machines = torch.nn.Linear(4, 4), torch.ones(2, 4), cluster(1)
    expected = model(x).detach()
    first, second = (hand_plan(model, (x,), machines, [["w0"]], offloaded=each) for each in ({}, offloaded))
    monkeypatch.setattr(UserRequest, "plan", lambda *_: second)
    with planner.parallelize(model, cluster=machines, plan=first) as pipe:
        model(x)
        sent.clear()
        pipe.replan()
        assert_same(model(x).detach(), expected, 1e-6)
        assert sorted(sent) == again
