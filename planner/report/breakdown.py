"""Where each device's step goes, and how busy each link is, read off a timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from planner.cost.busy import COMPUTE, Spans, length, merged, spans_by_device, transfer_spans
from planner.spec.timeline import Timeline


@dataclass(frozen=True)
class Breakdown:
    """The parts of one device's step. They add up to the step."""

    compute_s: float
    link_s: float
    stage_s: float
    sync_s: float
    driver_s: float


def breakdown(timeline: Timeline, devices: Iterable[str]) -> dict[str, Breakdown]:
    """Divide each device's step into computing and the reasons for waiting.

    An idle device waits for a link while a tensor travels to it, or from it to a device that is idle too.
    """
    computing = spans_by_device(timeline, COMPUTE)
    syncing = spans_by_device(timeline, ("sync",))
    carrying: dict[str | None, Spans] = defaultdict(list)
    for (source, target), spans in transfer_spans(timeline).items():
        carrying[target] += spans
        carrying[source] += _minus(spans, computing.get(target or "", []))
    # Until the first device starts, all wait for the driver's inputs.
    feeding_s = timeline.driver_s + max(0.0, min((event.start_s for event in timeline.events), default=0))
    parts = {}
    for device in devices:
        compute = computing.get(device, [])
        sync = _minus(syncing.get(device, []), compute)
        link = _minus(merged(carrying[device]), merged(compute + sync))
        rest_s = max(0.0, timeline.step_s - length(compute) - length(sync) - length(link))
        driver_s = min(rest_s, feeding_s) if len(computing) > 1 else rest_s
        parts[device] = Breakdown(length(compute), length(link), rest_s - driver_s, length(sync), driver_s)
    return parts


def _minus(spans: Spans, holes: Spans) -> Spans:
    left, index = [], 0
    for start, end in spans:
        while index < len(holes) and holes[index][0] < end:
            hole_start, hole_end = holes[index]
            if hole_start > start:
                left.append((start, hole_start))
            start = max(start, hole_end)
            if hole_end > end:
                break
            index += 1
        if start < end:
            left.append((start, end))
    return left
