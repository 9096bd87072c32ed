"""The order of forwards and backwards on each device.

Every stage follows one pattern, set by its window: the number of micro-batches that it has in flight.

    window 3   F0 F1 F2 B0 F3 B1 B2 B3
    window 2   F0 F1 B0 F2 B1 F3 B2 B3
    window 1   F0 B0 F1 B1 F2 B2 F3 B3

GPipe is the window that holds all micro-batches. Windows that never grow along the pipeline cannot deadlock, and a
replica runs its own part of the stage's order, which only removes waits.

A stage that defers sends its inputs' gradients first, and computes its weights' so many backwards later. The last of
those run while the stages before it finish, which would be idle time.

    window 1, defer 1   F0 B0 F1 B1 W0 F2 B2 W1 F3 B3 W2 W3
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from planner.errors import ConfigError
from planner.schedule.actions import Action, Kind, Mode, Schedule
from planner.spec.plan import Plan, PlannedStage


def build_schedule(plan: Plan, microbatches: int, mode: Mode) -> Schedule:
    """The schedule of a plan for one call."""
    return order_stages(plan.stages, plan.schedule, microbatches, mode)


def order_stages(stages: Sequence[PlannedStage], schedule: str, microbatches: int, mode: Mode) -> Schedule:
    """Deal the micro-batches to each stage's devices, and order their actions by `1f1b` or `gpipe`."""
    if microbatches < 1:
        raise ConfigError(f"A schedule cannot have {microbatches} micro-batches. Pass a batch with at least one row.")
    actions: dict[str, list[Action]] = {name: [] for stage in stages for name in stage.devices}
    owners = []
    for at, (stage, window) in enumerate(zip(stages, windows(stages, schedule, microbatches, mode), strict=True)):
        owner = tuple(stage.devices[replica] for replica in deal(shares_of(stage), microbatches))
        owners.append(owner)
        for index in range(microbatches + window):
            if index >= window and mode != "inference":
                actions[owner[index - window]].append(Action(at, Kind.BACKWARD, index - window))
            if index < microbatches:
                actions[owner[index]].append(Action(at, Kind.FORWARD, index))
        if stage.defer is not None:
            actions |= {name: _deferring(actions[name], stage.defer) for name in stage.devices}
    return Schedule({name: tuple(todo) for name, todo in actions.items()}, tuple(owners))


def _deferring(todo: list[Action], lag: int) -> list[Action]:
    result: list[Action] = []
    owed: deque[Action] = deque()
    for action in todo:
        result.append(action)
        if action.kind is Kind.BACKWARD:
            owed.append(action._replace(kind=Kind.WEIGHT))
            if len(owed) > lag:
                result.append(owed.popleft())
    return [*result, *owed]


def windows(stages: Sequence[PlannedStage], schedule: str, microbatches: int, mode: Mode) -> list[int]:
    """How many micro-batches each stage has in flight."""
    if schedule == "gpipe" or mode != "loss":
        return [microbatches] * len(stages)
    result: list[int] = []
    depth = 0
    for stage in reversed(stages):
        depth += len(stage.devices)
        window = max(stage.warmup or depth, result[-1]) if result else stage.warmup or 1
        result.append(min(window, microbatches))
    return result[::-1]


def shares_of(stage: PlannedStage) -> tuple[float, ...]:
    """The replicas' relative shares of the micro-batches."""
    return stage.shares or (1.0,) * len(stage.devices)


def deal(shares: Sequence[float], microbatches: int) -> list[int]:
    """The replica of each micro-batch. At speeds equal to the shares, no other counts finish sooner."""
    if min(shares) == max(shares):
        return [index % len(shares) for index in range(microbatches)]
    counts = [0] * len(shares)
    finishes = [(1 / share, replica) for replica, share in enumerate(shares)]
    heapq.heapify(finishes)
    for _ in range(microbatches):
        replica = finishes[0][1]
        counts[replica] += 1
        heapq.heapreplace(finishes, ((counts[replica] + 1) / shares[replica], replica))
    # Turns are spread evenly over the step, so that a slow replica holds up the next stage as little as it can.
    turns = [((turn + 0.5) / count, replica) for replica, count in enumerate(counts) for turn in range(count)]
    return [replica for _, replica in sorted(turns)]


def in_flight(dealt: Sequence[int], replicas: int, sizes: Sequence[int]) -> NDArray[np.int64]:
    """`[size, replica]`: the most micro-batches that a replica holds under a window of each of these sizes."""
    window = np.asarray(sizes)[:, None]
    counts = np.bincount(dealt, minlength=replicas)
    if replicas == 1 or window.min() >= len(dealt):
        return np.minimum(window, counts)
    position = np.argsort(dealt, kind="stable")
    owner = np.asarray(dealt)[position]
    held = np.tile(np.minimum(counts, 1), (len(window), 1))
    for apart in range(1, min(counts.max(), window.max())):
        same = owner[apart:] == owner[:-apart]
        closest = np.full(replicas, np.inf)
        np.minimum.at(closest, owner[apart:][same], (position[apart:] - position[:-apart])[same])
        held += closest < window
    return held
