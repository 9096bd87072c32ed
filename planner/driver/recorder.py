"""Counts steps, and turns the workers' reports of one into a Timeline."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from planner.driver.drift import Drift
from planner.driver.session import Session
from planner.errors import ConfigError, warn
from planner.protocol.job_messages import WorkerReport
from planner.spec.plan import Plan
from planner.spec.timeline import Event, Timeline

Reports = Callable[[], Mapping[str, WorkerReport] | None]
"""Waits for the workers' reports. It gives None if they were lost."""


class _Record(NamedTuple):
    reports: Reports
    plan: Plan
    offsets_s: dict[str, float]
    zero_s: float
    step_s: float
    driver_s: float


class Recorder:
    """Times the steps. Each lasts from the end of the one before, so that the loop's own time is part of it."""

    def __init__(self, running: Callable[[], tuple[Plan, Session]]) -> None:
        self._running, self.drift = running, Drift()
        self.on_step: Callable[[], None] = lambda: None
        self.steps = 0
        self.has_optimizer = False
        """Whether the job has an optimizer. Until it has, each call is recorded as a step."""
        self.calls: list[bool] = []
        """For the last calls of this step, whether each was like the one that was profiled."""
        self._began_s: float | None = None
        self._first_call_s: float | None = None
        self._waited_s = 0.0
        self._last: deque[_Record] = deque(maxlen=2)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block's time as the pipeline's, not the loop's. These may nest."""
        start_s, waited_s = time.perf_counter(), self._waited_s
        try:
            yield
        finally:
            self._waited_s = waited_s + time.perf_counter() - start_s

    def restart(self) -> None:
        """Begin the step anew: what went before, such as a capture, is no part of it."""
        self._began_s, self._first_call_s, self._waited_s = None, None, 0.0

    def call_begins(self, *, as_planned: bool) -> None:
        """Note a call of the model."""
        if self._began_s is None and self._first_call_s is None:
            self._waited_s = 0.0
        self._first_call_s = self._first_call_s or time.perf_counter()
        self.calls = [*self.calls[-self._running()[0].profile.calls_per_step :], as_planned]

    def end_call(self, reports: Reports, *, trains: bool) -> None:
        """Record a call as a step. One that `trains` is still part of the step that an optimizer may take."""
        self._record(reports)
        if not trains:
            self._look_for_drift()

    def end_step(self, reports: Reports) -> None:
        """Record an optimizer's step. Several optimizers in a row share one."""
        self.has_optimizer = True
        self.steps += bool(self.calls)
        self._record(reports)
        self.on_step()
        self._look_for_drift()

    def _record(self, reports: Reports) -> None:
        now_s = time.perf_counter()
        if self._first_call_s is not None:
            step_s = now_s - (self._began_s or self._first_call_s)
            plan, session = self._running()
            offsets = {device: session.clock_offset_s(device) for device in plan.devices}
            self._last.append(
                _Record(reports, plan, offsets, self._first_call_s, step_s, max(step_s - self._waited_s, 0))
            )
        self._began_s, self._first_call_s, self._waited_s = now_s, None, 0.0

    def _look_for_drift(self) -> None:
        calls, self.calls = self.calls, []
        if calls and self.drift.due(plan := self._running()[0]) and self.timed_plan is plan:
            as_planned = calls == [True] * plan.profile.calls_per_step
            for message in self.drift.look(plan, self.timeline, as_planned=as_planned):
                warn(message)

    def amend(self, old: Plan, new: Plan) -> None:
        """Count the steps under a plan as those of one that differs only in its profile."""
        if (old.stages, old.microbatch_size) == (new.stages, new.microbatch_size):
            self._last = deque((each._replace(plan=new) if each.plan is old else each for each in self._last), 2)

    def _latest(self) -> _Record | None:
        return next((record for record in reversed(self._last.copy()) if record.reports() is not None), None)

    @property
    def timed_plan(self) -> Plan | None:
        """The plan under which the step of `timeline` ran."""
        return record.plan if (record := self._latest()) else None

    def timeline(self) -> Timeline:
        """The last step, on the driver's clock from its first call."""
        if (record := self._latest()) is None:
            raise ConfigError("No step has been taken yet. Call `timeline()` after `optimizer.step()`.")
        _, _, offsets, zero_s, step_s, driver_s = record
        reports, events = record.reports() or {}, []
        for device, report in reports.items():
            for kind, stage, microbatch, start_s, end_s in report.events:
                times = {"start_s": start_s - offsets[device] - zero_s, "end_s": end_s - offsets[device] - zero_s}
                events.append(Event(device=device, kind=kind, stage=stage, microbatch=microbatch, **times))
            for sender, microbatch, sent_s, arrived_s in report.transfers:
                start_s, end_s = sent_s - offsets[sender] - zero_s, arrived_s - offsets[device] - zero_s
                times = {"start_s": min(start_s, end_s), "end_s": end_s}
                events.append(Event(device=sender, kind="transfer", peer=device, microbatch=microbatch, **times))
        return Timeline(
            source="measured",
            step_s=step_s,
            driver_s=driver_s,
            events=tuple(sorted((event for event in events if event.start_s >= 0), key=lambda event: event.start_s)),
            memory_bytes={device: max(report.memory_bytes, 0) for device, report in reports.items()},
        )
