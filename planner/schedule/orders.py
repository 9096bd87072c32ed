"""From a plan to a schedule: the owner of each micro-batch, and the window of each stage.

Every stage follows one pattern, set by its window: the number of micro-batches that it has in flight.

    window 3   F0 F1 F2 B0 F3 B1 B2 B3
    window 2   F0 F1 B0 F2 B1 F3 B2 B3
    window 1   F0 B0 F1 B1 F2 B2 F3 B3

GPipe is the window that holds all micro-batches. A replica runs its own part of the stage's order.

A stage that defers sends its inputs' gradients first, and computes its weights' so many backwards later. The last of
those run while the stages before it finish, which would be idle time.

    window 1, defer 1   F0 B0 F1 B1 W0 F2 B2 W1 F3 B3 W2 W3
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from planner.compat import zip_strict
from planner.errors import ConfigError
from planner.schedule.actions import Mode, Schedule
from planner.spec.plan import Plan, PlannedStage


def build_schedule(plan: Plan, microbatches: int, mode: Mode, calls: int = 1) -> Schedule:
    """The schedule of a plan for the micro-batches of a step. `calls` divide them equally, as `outputs` must know."""
    return order_stages(plan.stages, plan.schedule, microbatches, mode, calls)


def order_stages(
    stages: Sequence[PlannedStage], schedule: str, microbatches: int, mode: Mode, calls: int = 1
) -> Schedule:
    """Deal the micro-batches to each stage's devices, and give each the window of `1f1b` or `gpipe`."""
    if microbatches < 1:
        raise ConfigError(f"A schedule cannot have {microbatches} micro-batches. Pass a batch with at least one row.")
    owners: list[tuple[str, ...]] = []
    held: dict[tuple[str, int], int] = {}
    for at, (stage, size) in enumerate(zip_strict(stages, windows(stages, schedule, microbatches, mode, calls))):
        dealt = deal(shares_of(stage), microbatches)
        owners.append(tuple(stage.devices[replica] for replica in dealt))
        most = in_flight(dealt, len(stage.devices), [size])[0].tolist()
        held.update({(device, at): own for device, own in zip_strict(stage.devices, most)})
    together = -(-microbatches // calls) if mode == "outputs" else 1
    return Schedule(tuple(owners), held, tuple(stage.defer for stage in stages), mode != "inference", together)


def windows(stages: Sequence[PlannedStage], schedule: str, microbatches: int, mode: Mode, calls: int = 1) -> list[int]:
    """How many micro-batches each stage has in flight. A call that returns outputs needs all its own at once."""
    if mode == "inference" or (schedule == "gpipe" and mode == "loss"):
        return [microbatches] * len(stages)
    result: list[int] = []
    least, depth = -(-microbatches // calls) if mode == "outputs" else 1, 0
    for stage in reversed(stages):
        depth += len(stage.devices)
        least = max(stage.warmup or (depth if result and mode == "loss" else 1), least)
        result.append(min(least, microbatches))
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
        spans = np.full(len(owner) + 1, np.inf)
        same = np.flatnonzero(owner[apart:] == owner[:-apart])
        spans[same] = position[same + apart] - position[same]
        held += (np.minimum.reduceat(spans, counts.cumsum() - counts) < window) & (counts > 0)
    return held
