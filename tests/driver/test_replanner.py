"""A reason to plan again is one class, and one rule says whether it pays."""

from dataclasses import dataclass

import pytest

import planner
from planner.driver.replanning.events import ReplanEvent
from planner.frontend.pipeline import job_of
from tests.support import tiny
from tests.support.parity import adamw, assert_same


@dataclass
class Offer(ReplanEvent):
    """Another plan, which is said to shorten the step by so much."""

    offered: planner.Plan | None
    shorter_s: float
    setback = "The offer came to nothing."

    def gain_s(self, job):
        return self.shorter_s

    def plan(self, job, queue):
        if self.offered is None:
            raise planner.InfeasibleError("It has no plan.")
        return job.exchange(self.offered)


def test_a_new_event_moves_the_job_if_it_pays_and_a_setback_loses_nothing(cluster, chain_plan):
    plain, model = tiny.language(), tiny.language()
    optimizer, other = adamw(model.parameters()), tiny.language_plan(cluster(), [["w2"], ["w0"]])
    plan = chain_plan.model_copy(update={"predicted": chain_plan.predicted.model_copy(update={"step_s": 10.0})})
    with planner.parallelize(model, optimizer, cluster(), plan=plan) as pipe:
        tiny.train(model, optimizer, [0])
        driver = job_of(pipe).driver
        driver.setup_s = 1
        assert not driver.replanner.on(Offer(other, 0.29))  # Under 3% of the step.
        driver.setup_s = 100
        assert not driver.replanner.on(Offer(other, 0.99))  # Not repaid in 100 steps.
        with pytest.warns(planner.PlannerWarning, match="came to nothing. It has no plan"):
            driver.replanner.on(Offer(None, 1.01))
        tiny.train(model, optimizer, [1])
        assert pipe.plan.stages == plan.stages
        assert driver.replanner.on(Offer(other, 1.01))
        tiny.train(model, optimizer, [2])
        assert {event.device for event in pipe.timeline().events} == {"w0", "w2"}
    tiny.train(plain, adamw(plain.parameters()), range(3))
    assert_same(model.state_dict(), plain.state_dict())
