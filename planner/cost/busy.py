"""For how long each device and each link works in a step, read off a timeline."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal, NamedTuple

from planner.spec.plan import Plan
from planner.spec.timeline import Timeline

Spans = list[tuple[float, float]]
"""Sorted stretches of time that do not overlap."""

COMPUTE = ("forward", "backward", "weight", "optimizer")


class Resource(NamedTuple):
    """A device, the links among some devices, or the user's loop. A plan alone may also be limited by memory or
    by its bubble."""

    kind: Literal["device", "link", "driver", "memory", "bubble"]
    devices: tuple[str, ...] = ()


def busy_s(plan: Plan, timeline: Timeline) -> dict[Resource, float]:
    """The time for which each device computes, and each link carries something in its busier direction."""
    busy: dict[Resource, float] = defaultdict(float)
    for device, spans in spans_by_device(timeline, COMPUTE).items():
        busy[Resource("device", (device,))] = length(spans)
    position = {name: index for index, name in enumerate(plan.devices)}
    for (source, target), spans in transfer_spans(timeline).items():
        if source in position and target in position and source != target:
            part = Resource("link", tuple(sorted((source, target), key=position.__getitem__)))
            busy[part] = max(busy[part], length(spans))
    syncing = spans_by_device(timeline, ("sync",))
    alone = {stage.devices[0] for stage in plan.stages if len(stage.devices) == 1}
    tied = tuple(name for name in plan.devices if name in alone and name in syncing)
    for group in (tied, *(stage.devices for stage in plan.stages)):
        if len(group) > 1:
            # The member that syncs for the shortest time is the one that did not also wait for the others.
            busy[Resource("link", group)] += min(length(syncing.get(name, [])) for name in group)
    return {part: seconds for part, seconds in busy.items() if seconds > 0}


def spans_by_device(timeline: Timeline, kinds: tuple[str, ...]) -> dict[str, Spans]:
    """The stretches of time that each device spends on events of these kinds."""
    spans = defaultdict(list)
    for event in timeline.events:
        if event.kind in kinds:
            spans[event.device].append((event.start_s, event.end_s))
    return {device: merged(found) for device, found in spans.items()}


def transfer_spans(timeline: Timeline) -> dict[tuple[str, str | None], Spans]:
    """When something is on its way, for each direction of each link."""
    spans = defaultdict(list)
    for event in timeline.events:
        if event.kind == "transfer":
            spans[event.device, event.peer].append((event.start_s, event.end_s))
    return {pair: merged(found) for pair, found in spans.items()}


def length(spans: Spans) -> float:
    """The total time of the spans."""
    return sum(end - start for start, end in spans)


def merged(spans: Spans) -> Spans:
    """Sort spans, and join those that overlap or touch."""
    merged: Spans = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif end > start:
            merged.append((start, end))
    return merged
