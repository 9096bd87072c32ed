"""Steps of several calls, and devices with several stages, in the simulator and the memory model."""

import itertools
import random
from collections import Counter

import pytest

from planner.cost.layout import Layout, Setting
from planner.cost.objective import layout_value
from planner.cost.simulate import rescore, simulate
from planner.schedule.actions import Kind
from planner.schedule.orders import build_schedule
from planner.schedule.validate import validate
from tests.cost.plans import written
from tests.solve.cases import MB, even_cluster, even_profile, random_case

CHAIN, V = (("a", 2), ("b", 4)), (("a", 1), ("b", 3), ("a", 4))
TIED = [{"name": "w", "bytes": MB, "layers": [0, 3]}]


def step_s(stages, batch_size=1, microbatch_size=1, **fields):
    profile = even_profile(4, batch_size, **fields)
    return simulate(written(profile, even_cluster(), *stages, microbatch_size=microbatch_size)).step_s


def test_calls_are_one_stream_of_microbatches_that_never_span_them():
    assert step_s(CHAIN, calls_per_step=8) == step_s(CHAIN, 8) == 9 * 6
    plan = rescore(written(even_profile(4, 3, calls_per_step=2), even_cluster(), ("a", 4), microbatch_size=2))
    assert plan.predicted.microbatches == 4
    assert [e.end_s - e.start_s for e in simulate(plan).events if e.kind == "forward"] == [8, 4, 8, 4]
    assert step_s(CHAIN, calls_per_step=8, mode="inference") == 4


def test_gradients_are_summed_once_in_a_step():
    assert step_s(CHAIN, calls_per_step=8, shared_weights=TIED) == 9 * 6 + 1


def test_a_loop_that_reads_each_loss_waits_for_the_forward_alone():
    assert step_s(CHAIN, calls_per_step=8, reads_loss=True) == 9 * 6
    # The forwards' 4 s and the loop's 9 s set the pace, and hide the backwards.
    assert step_s(CHAIN, calls_per_step=8, reads_loss=True, driver_s_per_call=9) == 8 * 13
    assert step_s(CHAIN, calls_per_step=8, driver_s_per_call=9) == 9 * 6


def test_calls_that_return_outputs_overlap_as_far_as_the_windows_allow():
    assert step_s(CHAIN, calls_per_step=8, mode="outputs") == 8 * 12
    assert step_s((("a", 2, {"warmup": 2}), ("b", 4)), calls_per_step=8, mode="outputs") == 9 * 6


def test_deferred_work_fills_idle_time_layer_by_layer():
    profile = even_profile(4, 1, calls_per_step=4, reads_loss=True, driver_s_per_call=5.5)
    profile["timings"][0]["weight_s"] = [1.0] * 4
    events = simulate(written(profile, even_cluster(), ("a", 4, {"defer": 9}))).events
    expected = [("forward", 4), ("backward", 8), ("weight", 10), ("forward", 14), ("backward", 18), ("weight", 20)]
    assert [(event.kind, event.end_s) for event in events[:6]] == expected
    assert events[-1].end_s == 48
    profile["devices"] = [{"name": "a", "kind": "cpu", "fills_idle_time": False}]
    assert simulate(written(profile, even_cluster(), ("a", 4, {"defer": 9}))).step_s == 3 * 9.5 + 8 + 16


def test_the_optimizer_of_a_later_stage_overlaps_the_next_step():
    def with_optimizer_s(*times):
        profile = even_profile(4, 1)
        profile["timings"][0]["optimizer_s"] = times
        return simulate(written(profile, even_cluster(), *CHAIN)).step_s

    assert [with_optimizer_s(1, 0, 0, last) for last in (0, 3, 5)] == [13, 13, 15]


def test_a_v_holds_a_tied_weight_once_and_sums_nothing():
    profile = even_profile(4, 8, shared_weights=TIED)
    profile["timings"][0] |= {"optimizer_s": [0.5] * 4, "temporary_bytes": [3 * MB, 0, 0, 5 * MB]}
    plan = written(profile, even_cluster(), *V)
    timeline = simulate(plan)
    assert plan.devices == ("a", "b")
    assert not any(event.kind == "sync" for event in timeline.events)
    assert {event.stage for event in timeline.events if event.device == "a" and event.kind == "forward"} == {0, 2}
    # One weight with its gradient and state, three and one micro-batches in flight, and the larger temporary.
    assert timeline.memory_bytes["a"] == (4 + 3 + 1 + 5) * MB
    assert rescore(plan).predicted.busy_s["a"] == 8 * 6 + 0.5


def test_the_formula_knows_that_a_v_fills_sooner():
    def value_s(batch_size, stages):
        plan = written(even_profile(4, batch_size), even_cluster(), *stages)
        return layout_value(Setting(plan.profile, plan.cluster), Layout.of(plan), "step")

    interleaved = [(name, end) for end, name in enumerate("abab", 1)]
    assert value_s(1, V) == step_s(V) == 12
    assert value_s(8, interleaved) == 8 * 6 + 3 < value_s(8, CHAIN)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_does_all_its_work_within_its_windows(seed):
    rng = random.Random(seed)
    profile, cluster = random_case(seed, layers=7, extras=True)
    profile |= {"links": [], "calls_per_step": rng.randint(1, 3), "reads_loss": rng.random() < 0.5}
    for timing in profile["timings"]:
        timing |= {"unfit": [], "weight_s": [seconds / 2 for seconds in timing["backward_s"]]}
    stages = [
        (rng.choice("abc"), end, {"warmup": rng.choice([None, 1, 9]), "defer": rng.choice([None, 0, 3])})
        for end in [*sorted(rng.sample(range(1, 7), rng.randint(3, 6))), 7]
    ]
    plan = rescore(written(profile, cluster, *stages, microbatch_size=2, schedule=rng.choice(["1f1b", "gpipe"])))
    schedule = build_schedule(plan, plan.predicted.microbatches, plan.profile.mode, plan.profile.calls)
    events = [event for event in simulate(plan).events if event.stage is not None]
    for name, todo in validate(schedule).items():
        own = [event for event in events if event.device == name]
        assert all(one.end_s <= other.start_s + 1e-6 for one, other in itertools.pairwise(own))
        played = [(e.stage, Kind(e.kind), e.microbatch) for e in own]
        assert set(played) == set(todo)
        assert all(count == 1 for action, count in Counter(played).items() if action[1] is not Kind.WEIGHT)
        for stage in {action.stage for action in todo} if plan.profile.mode != "inference" else ():
            most = max(most_held(played, stage), most_held(todo, stage))
            assert most <= schedule.windows[name, stage] == plan.predicted.stages[stage].in_flight


def most_held(actions, stage):
    changes = ((kind is Kind.FORWARD) - (kind is Kind.BACKWARD) for at, kind, _ in actions if at == stage)
    return max(itertools.accumulate(changes))
