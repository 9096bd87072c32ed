"""Turns the workers' reports of a step into a Timeline."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from planner.driver.session import Session
from planner.errors import ConfigError
from planner.spec.timeline import Event, Timeline


class Recorder:
    """A step lasts from the end of the one before, so that the loop's own time is part of it."""

    def __init__(self) -> None:
        self._began_s: float | None = None
        self._first_call_s: float | None = None
        self._waited_s = 0.0
        self._last: tuple[Mapping[str, Any], dict[str, float], float, float, float] | None = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time that is the pipeline's, not the loop's. These may nest."""
        start_s, waited_s = time.perf_counter(), self._waited_s
        try:
            yield
        finally:
            self._waited_s = waited_s + time.perf_counter() - start_s

    def restart(self) -> None:
        """What went before, such as a capture, is no part of a step."""
        self._began_s, self._first_call_s, self._waited_s = None, None, 0.0

    def call_begins(self) -> None:
        if self._began_s is None and self._first_call_s is None:
            self._waited_s = 0.0
        self._first_call_s = self._first_call_s or time.perf_counter()

    def step_ends(self, reports: Mapping[str, Any], session: Session) -> None:
        now_s = time.perf_counter()
        if self._first_call_s is not None:
            step_s = now_s - (self._began_s or self._first_call_s)
            offsets = {device: session.clock_offset_s(device) for device in reports}
            self._last = reports, offsets, self._first_call_s, step_s, max(step_s - self._waited_s, 0)
        self._began_s, self._first_call_s, self._waited_s = now_s, None, 0.0

    def timeline(self) -> Timeline:
        if self._last is None:
            raise ConfigError("No step has been taken yet. Call `timeline()` after `optimizer.step()`.")
        reports, offsets, zero_s, step_s, driver_s = self._last
        events = []
        for device, report in reports.items():
            for kind, microbatch, start_s, end_s in report["events"]:
                start_s, end_s = (moment - offsets[device] - zero_s for moment in (start_s, end_s))
                events.append(Event(device=device, kind=kind, microbatch=microbatch, start_s=start_s, end_s=end_s))
            for sender, tag, sent_s, arrived_s in report["transfers"]:
                if tag[0] in ("forward", "backward") and sender in offsets:
                    start_s, end_s = sent_s - offsets[sender] - zero_s, arrived_s - offsets[device] - zero_s
                    times = {"start_s": min(start_s, end_s), "end_s": end_s}
                    events.append(Event(device=sender, kind="transfer", peer=device, microbatch=tag[2], **times))
        return Timeline(
            source="measured",
            step_s=step_s,
            driver_s=driver_s,
            events=tuple(sorted((event for event in events if event.start_s >= 0), key=lambda event: event.start_s)),
            memory_bytes={device: max(report["memory_bytes"], 0) for device, report in reports.items()},
        )
