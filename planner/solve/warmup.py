"""Deeper warm-ups, which let stages compute while micro-batches are on slow links."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from planner.cost.layout import Layout, Setting
from planner.cost.memory import layout_memory
from planner.cost.ranges import split_batch
from planner.schedule.orders import windows

NEGLIGIBLE = 0.005
"""A round trip below this part of the period gets no micro-batch to hide it."""


def deepened(setting: Setting, layout: Layout, period_s: float, spare: int) -> Iterator[Layout]:
    """Layouts with enough in flight to hide each link, and `spare` more; then with less, for lack of memory.

    A link needs one further micro-batch for each period, the time between two micro-batches, of its round trip.
    """
    count, _ = split_batch(setting.profile, layout.microbatch_size)
    usual = windows(layout.stages, "1f1b", count, "loss")
    periods = [trip_s / period_s if period_s else 0 for trip_s in _round_trips(setting, layout)]
    needs = [min(need + spare, count) if need > NEGLIGIBLE else 0 for need in periods]
    wanted = _allot(needs, usual, [count] * len(usual), count)
    deep = with_windows(layout, wanted, usual)
    yield deep
    low, high = layout_memory(setting, layout), layout_memory(setting, deep)
    room = {name: _room(setting, name, low, high) for name in low}
    for caution in (1, 0.75, 0.4):
        most = [
            least + int((top - least) * min(caution * min(room[name] for name in stage.devices), 1))
            for stage, least, top in zip(layout.stages, usual, wanted, strict=True)
        ]
        yield with_windows(layout, _allot(needs, usual, most, count), usual)


def _round_trips(setting: Setting, layout: Layout) -> Iterator[float]:
    net, (_, size) = setting.network, split_batch(setting.profile, layout.microbatch_size)
    for (earlier, later), sent_bytes in zip(pairwise(layout.stages), setting.sent_bytes(layout), strict=True):
        one, other = ([net.index[name] for name in stage.devices] for stage in (earlier, later))
        nbytes = sent_bytes * size
        ways = (np.ix_(one, other), np.ix_(other, one))
        yield sum(float((net.latency_s[way] + nbytes * net.byte_s[way]).max()) for way in ways)


def _allot(needs: Sequence[float], usual: Sequence[int], most: Sequence[int], count: int) -> list[int]:
    """Serve the neediest link first. What a link gets, every stage before it must hold."""
    room = np.subtract(most, usual)
    # A stage with room for all micro-batches limits nothing.
    room[np.equal(most, count)] = sum(map(math.ceil, needs))
    given = [0] * len(usual)
    queue = [(-need, -link) for link, need in enumerate(needs) if need > 0]
    heapq.heapify(queue)
    while queue:
        lack, place = heapq.heappop(queue)
        if room[: 1 - place].min() > 0:
            room[: 1 - place] -= 1
            given[-place] += 1
            if lack + 1 < 0:
                heapq.heappush(queue, (lack + 1, place))
    extras = list(accumulate(reversed(given)))[::-1]
    return [min(least + extra, top) for least, extra, top in zip(usual, extras, most, strict=True)]


def _room(setting: Setting, name: str, low: dict[str, int], high: dict[str, int]) -> float:
    """The part of the way from the low memory to the high that the device and its pool have room for."""
    machine = setting.machines[name]
    room = (machine.memory_bytes - low[name]) / max(high[name] - low[name], 1)
    if machine.pool is not None:
        pool = [other for other in low if setting.machines[other].pool == machine.pool]
        least, most = (sum(memory[other] for other in pool) for memory in (low, high))
        room = min(room, (machine.pool_bytes - least) / max(most - least, 1))
    return room


def with_windows(layout: Layout, sizes: Sequence[int], usual: Sequence[int]) -> Layout:
    """Set each stage's warm-up to its size, where that is above the usual one."""
    stages = zip(layout.stages, sizes, usual, strict=True)
    changed = (stage.model_copy(update={"warmup": size if size > least else None}) for stage, size, least in stages)
    return replace(layout, stages=tuple(changed))
