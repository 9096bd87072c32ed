import random
from collections import Counter
from dataclasses import replace

import pytest

from planner.errors import ConfigError
from planner.schedule.actions import Action, Kind
from planner.schedule.orders import deal, in_flight, order_stages, shares_of, windows
from planner.schedule.rule import StageQueue, next_action
from planner.schedule.validate import show, validate
from planner.spec.plan import PlannedStage


def chain(*groups, **fields):
    return [PlannedStage(devices=tuple(group), layers=(at, at + 1), **fields) for at, group in enumerate(groups)]


def test_one_forward_one_backward():
    assert show(order_stages(chain("a", "b", "c"), "1f1b", 4, "loss")).splitlines() == [
        "a  F0 F1 F2 B0 F3 B1 B2 B3",
        "b  F0 F1 B0 F2 B1 F3 B2 B3",
        "c  F0 B0 F1 B1 F2 B2 F3 B3",
    ]


@pytest.mark.parametrize(
    ("schedule", "mode", "order"),
    [("gpipe", "loss", "F0 F1 B0 B1"), ("1f1b", "outputs", "F0 F1 B0 B1"), ("1f1b", "inference", "F0 F1")],
)
def test_forwards_first(schedule, mode, order):
    assert show(order_stages(chain("a", "b"), schedule, 2, mode)) == f"a  {order}\nb  {order}"


def test_any_pipeline_runs_to_its_end_within_its_memory():
    rng = random.Random(0)
    for _ in range(300):
        stages = []
        for at in range(rng.randint(1, 5)):
            devices = tuple(f"{at}.{replica}" for replica in range(rng.randint(1, 4)))
            shares = rng.choice([None, tuple(rng.uniform(0.05, 1) for _ in devices)])
            warmup = rng.choice([None, rng.randint(1, 9)])
            defer = rng.choice([None, rng.randint(0, 5)])
            stages.append(PlannedStage(devices=devices, layers=(at, at + 1), shares=shares, warmup=warmup, defer=defer))
        count, mode = rng.randint(1, 20), rng.choice(["loss", "loss", "outputs"])
        schedule = order_stages(stages, "1f1b", count, mode)
        order = validate(schedule)
        assert all(len(set(todo)) == len(todo) for todo in order.values())
        for stage, window in zip(stages, windows(stages, "1f1b", count, mode), strict=True):
            predicted = in_flight(deal(shares_of(stage), count), len(stage.devices), [window])[0]
            for name, most in zip(stage.devices, predicted, strict=True):
                held = [0]
                for action in order[name]:
                    held.append(held[-1] + (action.kind is Kind.FORWARD) - (action.kind is Kind.BACKWARD))
                assert max(held) <= most == schedule.windows[name, stages.index(stage)]
                assert (held[-1], held.count(0) > 1) == (0, most > 0)


def test_weight_gradients_follow_so_many_backwards_later():
    assert show(order_stages(chain("a", defer=1), "1f1b", 3, "loss")) == "a  F0 B0 F1 B1 W0 F2 B2 W1 W2"
    assert show(order_stages(chain("a", defer=1), "1f1b", 2, "inference")) == "a  F0 F1"


def test_a_device_with_two_stages_merges_their_orders():
    assert show(order_stages(chain("a", "b", "a"), "1f1b", 3, "loss")).splitlines() == [
        "a  0F0 0F1 2F0 0F2 2B0 2F1 0B0 2B1 2F2 0B1 2B2 0B2",
        "b  1F0 1F1 1B0 1F2 1B1 1B2",
    ]


def test_calls_that_return_outputs_hold_one_call_unless_warmed_up():
    assert windows(chain("a", "b"), "gpipe", 12, "outputs", calls=4) == [3, 3]
    assert windows(chain("a", "b", warmup=5), "gpipe", 12, "outputs", calls=4) == [5, 5]


def test_replicas_share_by_speed():
    assert Counter(deal((3, 1), 8)) == {0: 6, 1: 2}
    assert deal((10, 1), 2) == [0, 0]
    assert validate(order_stages(chain("abc"), "1f1b", 1, "loss"))["c"] == []


@pytest.mark.parametrize(
    ("mode", "windows", "message"),
    [
        ("loss", (1, 0), "deadlocks: a waits at F1, b waits at F0"),
        ("outputs", (1, 2), "deadlocks: a waits at F1, b waits at F1"),
        ("outputs", (2, 1), "deadlocks: a waits at B0, b waits at F1"),
    ],
)
def test_windows_that_deadlock_are_refused(mode, windows, message):
    schedule = order_stages(chain("a", "b"), "1f1b", 2, mode)
    with pytest.raises(ConfigError, match=message):
        validate(replace(schedule, windows=dict(zip(schedule.windows, windows, strict=True))))


def test_the_rule_takes_overdue_weight_gradients_then_forwards_then_backwards_and_then_fills():
    queue, chosen = StageQueue(window=2, defer=1), []
    queue.held = 1
    queue.forwards.append(Action(0, Kind.FORWARD, 3))
    queue.backwards.append(Action(0, Kind.BACKWARD, 2))
    queue.weights += [Action(0, Kind.WEIGHT, 0), Action(0, Kind.WEIGHT, 1)]
    for taken in (queue.weights, queue.forwards, queue.backwards):
        chosen.append(str(next_action([queue], lambda _: True, fills=True)))
        taken.popleft()
    assert chosen == ["W0", "F3", "B2"]
    assert [str(next_action([queue], lambda _: True, fills=fills)) for fills in (True, False)] == ["W1", "None"]
