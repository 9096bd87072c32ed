"""A step as a row of work for each device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from planner.report.markup import Content, picture, tag, text
from planner.report.pipeline_chart import WIDTH
from planner.spec.timeline import Event, Timeline
from planner.spec.units import format_seconds

KINDS = {
    "forward": "Forward",
    "backward": "Backward",
    "weight": "Weight gradients",
    "optimizer": "Optimizer",
    "transfer": "Sending",
    "sync": "Gradient sync",
    "driver": "Your loop",
}
_LEFT, _RIGHT = 120, 24


def timeline_chart(timeline: Timeline, devices: Sequence[str], span_s: float) -> Element:
    """Draw a row of events for each device. `span_s` fills the width, so that two charts can share a scale."""
    pitch = 34 if len(devices) <= 6 else 20
    thick, bottom = pitch * 0.62, len(devices) * pitch
    scale = (WIDTH - _LEFT - _RIGHT) / (span_s or 1)
    shapes: list[Content] = []
    tick_s = _tick_s(span_s or 1)
    for index in range(int(span_s / tick_s) + 1):
        x = _LEFT + index * tick_s * scale
        label = f"{index * tick_s:g} s" if span_s >= 1 else f"{index * tick_s * 1e3:g} ms"
        shapes += [tag("line", "grid", x1=x, x2=x, y1=0, y2=bottom), text("muted middle", label, x, bottom + 15)]
    if timeline.driver_s:
        hint = tag("title", "", f"{KINDS['driver']}: {format_seconds(timeline.driver_s)}")
        x, width = _LEFT + (timeline.step_s - timeline.driver_s) * scale, timeline.driver_s * scale
        shapes.append(tag("rect", "fill faint driver", hint, x=x, y=0, width=width, height=bottom))
    rows = defaultdict(list)
    for event in timeline.events:
        rows[event.device].append(event)
    for row, device in enumerate(devices):
        top = row * pitch + 2
        shapes.append(text("end", device, _LEFT - 10, top + thick / 2 + 4, 15))
        for event in _visible(rows[device], scale):
            width = (event.end_s - event.start_s) * scale
            beside = event.kind in ("transfer", "sync")
            hint = tag("title", "", f"{event.label}: {format_seconds(event.end_s - event.start_s)}")
            x, y = _LEFT + event.start_s * scale, top + (thick + 1) * beside
            drawn = max(0.5, width - 0.6 * (width > 2.5))
            shapes.append(
                tag("rect", f"fill {event.kind}", hint, x=x, y=y, width=drawn, height=pitch * 0.17 if beside else thick)
            )
            if not beside and event.microbatch is not None and width > 15:
                shapes.append(text("number middle", str(event.microbatch), x + width / 2, top + thick / 2 + 3.5))
    end = _LEFT + timeline.step_s * scale
    shapes.append(tag("line", "finish", x1=end, x2=end, y1=0, y2=bottom))
    return picture(f"The {timeline.source} step", WIDTH, bottom + 22, shapes)


def _visible(events: list[Event], scale: float) -> list[Event]:
    """Leave out what would be drawn over the same pixel, so that thousands of micro-batches make a small page."""
    kept, last_s = [], dict.fromkeys(KINDS, -math.inf)
    for event in sorted(events, key=lambda event: event.start_s):
        if (event.end_s - last_s[event.kind]) * scale >= 1.5:
            kept.append(event)
            last_s[event.kind] = event.end_s
    return kept


def _tick_s(span_s: float) -> float:
    power = 10.0 ** math.floor(math.log10(span_s / 8))
    return next(power * multiple for multiple in (1, 2, 5, 10) if span_s / (power * multiple) <= 10)
