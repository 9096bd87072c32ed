import warnings

import pytest

import planner
from planner.cost.simulate import simulate
from planner.driver import drift
from planner.report.scenario import Scenario
from tests.cost.plans import written
from tests.solve.cases import MB, even_cluster, even_profile
from tests.support import tiny
from tests.support.parity import sgd

PLAN = written(even_profile(batch_size=32, layer={"output_bytes_per_sample": MB}), even_cluster(), ("a", 4), ("b", 8))


@pytest.fixture(autouse=True)
def _look_at_every_step(monkeypatch):
    monkeypatch.setattr(drift, "LOOK_EVERY_S", 0)


def step(link=1, **devices):
    scenario = Scenario.of(PLAN.profile, PLAN.cluster).with_slowdowns(devices)
    return simulate(scenario.with_link_slowdowns({frozenset("ab"): link}).holding(PLAN))


def told(steps, as_planned=True):
    watch = drift.Drift()
    return [message for each in steps for message in watch.look(PLAN, lambda each=each: each, as_planned=as_planned)]


@pytest.mark.parametrize(
    ("slow", "words"), [({"b": 2}, "the device b has taken 2.0 times"), ({"link": 30}, "the link between a and b")]
)
def test_a_lasting_slowdown_is_named_once(slow, words):
    [message] = told([step(**slow)] * 3 * drift.LOOKS)
    assert words in message
    assert "pipe.replan()" in message


def test_what_passes_or_holds_nothing_up_is_not_told():
    assert told([*[step(b=2)] * (drift.LOOKS - 1), step()] * 3) == []
    assert told([step(link=4)] * drift.LOOKS) == told([step(a=1.2)] * drift.LOOKS) == []


def test_more_work_than_was_planned_is_no_drift():
    assert told([step(a=3, b=3, link=3)] * drift.LOOKS, as_planned=False) == []
    [message] = told([step(a=6, b=3, link=3)] * drift.LOOKS, as_planned=False)
    assert "the device a has taken 2.0 times" in message


def test_a_running_job_is_warned_and_replanning_measures_again(cluster):
    plan = tiny.language_plan(cluster(1), [["w0"]])
    hopeful = plan.profile.model_copy(update={"timings": (plan.profile.timings[0].slowed(1e-4),)})
    model = tiny.language()
    optimizer = sgd(model.parameters())
    with planner.parallelize(model, optimizer, cluster(1), plan=plan.model_copy(update={"profile": hopeful})) as pipe:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tiny.train(model, optimizer, range(2 * drift.LOOKS))
        assert ["the device w0 has taken" in str(warning.message) for warning in caught] == [True]
        assert pipe.replan().predicted.step_s > 100 * simulate(plan.model_copy(update={"profile": hopeful})).step_s
