"""The runs here are simulated on a slowed cluster, so that the true cause and the true gain are known."""

import pytest

from planner import ConfigError
from planner.cost.busy import Resource
from planner.cost.simulate import simulate
from planner.report.calibration import DRIVER
from planner.report.diagnosis import diagnose
from planner.report.scenario import Scenario
from planner.report.suggestions import suggest
from planner.solve.search import solve
from tests.support.plans import toy_cluster, toy_profile


@pytest.fixture(scope="module")
def plan():
    return solve(toy_profile(), toy_cluster(), stages=3, microbatch_size=1)


def run(plan, devices=None, links=None, loading_s=0):
    slowed = Scenario.of(plan.profile, plan.cluster).with_slowdowns(devices or {}).with_link_slowdowns(links or {})
    step = simulate(slowed.holding(plan))
    return step.model_copy(update={"source": "measured", "step_s": step.step_s + loading_s, "driver_s": loading_s})


@pytest.mark.parametrize("cause", ["device", "link", "driver"])
def test_a_slowed_part_is_named_and_the_first_gain_is_real(plan, cause):
    ends = plan.devices[1:]
    part, measured = {
        "device": (Resource("device", ("b",)), run(plan, devices={"b": 3})),
        "link": (Resource("link", ends), run(plan, links={frozenset(ends): 50})),
        "driver": (DRIVER, run(plan, loading_s=0.4)),
    }[cause]
    diagnosis = diagnose(plan, measured)
    assert diagnosis.drifted == (part,)
    assert diagnosis.bottleneck == part
    assert diagnosis.calibration.unexplained == pytest.approx(1, abs=0.03)
    assert suggest(diagnosis, 1)[0].gain == pytest.approx(measured.step_s / plan.predicted.step_s, rel=0.03)


def test_a_slow_link_between_replicas_is_named():
    plan = solve(toy_profile(), toy_cluster("ab", "10Gbit/s"), stages=1, use_all_devices=True)
    diagnosis = diagnose(plan, run(plan, links={frozenset("ab"): 20}))
    assert (diagnosis.bottleneck.kind, set(diagnosis.bottleneck.devices)) == ("link", {"a", "b"})


def test_a_run_as_planned_blames_nothing(plan):
    diagnosis = diagnose(plan, run(plan))
    assert diagnosis.drifted == ()
    assert diagnosis.bottleneck.kind == "device"


def test_the_gain_of_a_faster_link_is_that_of_solving_on_it():
    plan = solve(toy_profile(), toy_cluster("ab", "10Mbit/s"))
    first = suggest(diagnose(plan), 2)[0]
    by_link = next(s for s in suggest(diagnose(plan), 2) if "to 100 Mbit/s" in s.text)
    assert by_link.step_s == pytest.approx(solve(toy_profile(), toy_cluster("ab", "100Mbit/s")).predicted.step_s)
    assert first.gain >= by_link.gain > 1


def test_a_run_of_another_plan_is_refused(plan):
    with pytest.raises(ConfigError, match="the plan uses"):
        diagnose(solve(toy_profile(), toy_cluster("xy")), run(plan))


def test_a_copy_has_the_links_of_its_original():
    scenario = Scenario.of(toy_profile(), toy_cluster()).with_link_slowdowns({frozenset("ab"): 10, frozenset("ac"): 5})
    network = scenario.with_copy("a").network
    assert network.lookup("a+1", "b") == network.lookup("a", "b")
    assert network.lookup("a+1", "a") == network.lookup("a", "c")
