"""Tells watchers how a job is doing: in a file on this machine, and through the beats to its workers."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from planner.cost.busy import Resource, busy_s
from planner.driver.joining import own_name
from planner.driver.recorder import Recorder
from planner.driver.session import Session
from planner.protocol.timeouts import start_thread
from planner.spec.files import replacing
from planner.spec.plan import Plan
from planner.spec.status import DeviceStatus, LinkStatus, Status
from planner.spec.timeline import Timeline

logger = logging.getLogger(__name__)

PUBLISH_EVERY_S = 2.0
_TRAFFIC_SAMPLES = 4

Ends = tuple[str | None, str]


class Publisher:
    """Works in a thread of its own, and asks the workers nothing."""

    def __init__(
        self, path: Path, series: str, recorder: Recorder, running: Callable[[], tuple[Plan, Session]]
    ) -> None:
        """`running` is a method of the job, which this does not keep alive."""
        self._path, self._series = path, series
        self._recorder, self._running = weakref.ref(recorder), weakref.WeakMethod(running)
        self._traffic: deque[tuple[Session, float, dict[Ends, int]]] = deque(maxlen=_TRAFFIC_SAMPLES)
        self._stopped, self._writing = threading.Event(), threading.Lock()
        start_thread("publish", self._keep_publishing)

    def stop(self) -> None:
        """Publish no more. The file is not written once this returns."""
        with self._writing:
            self._stopped.set()

    def _keep_publishing(self) -> None:
        while not self._stopped.wait(PUBLISH_EVERY_S) and self._running():
            try:
                self._publish()
            except Exception:  # The job changes under this thread, and must not suffer for being watched.
                logger.debug("No status was published.", exc_info=True)

    def _publish(self) -> None:
        running, recorder = self._running(), self._recorder()
        assert running and recorder
        plan, session = running()
        timeline = recorder.timeline() if recorder.timed_plan is plan else None
        busy = busy_s(plan, timeline) | {Resource("driver"): timeline.driver_s or 0} if timeline else {}
        loads = {part: min(seconds / timeline.step_s, 1) for part, seconds in busy.items()} if timeline else {}
        links = (
            LinkStatus(ends=ends, bytes_per_s=rate, load=_link_load(loads, ends), relayed=_relayed(session, ends))
            for ends, rate in self._rates(session).items()
        )
        status = Status(
            series=self._series,
            name=plan.profile.name,
            driver=own_name(),
            moving=session.closed,
            steps=recorder.steps,
            step_s=timeline.step_s if timeline else None,
            predicted_s=plan.predicted.step_s,
            bottleneck=_bottleneck(loads),
            devices=tuple(_device(plan, name, loads, timeline) for name in plan.devices),
            links=tuple(link for link in links if link.bytes_per_s or link.load),
        )
        session.status = text = status.model_dump_json()
        with self._writing:
            if not self._stopped.is_set() and self._path.parent.is_dir():
                with replacing(self._path, durable=False) as scratch:
                    scratch.write_text(text, encoding="utf-8")

    def _rates(self, session: Session) -> dict[Ends, float]:
        if self._traffic and self._traffic[0][0] is not session:
            self._traffic.clear()
        self._traffic.append((session, now_s := time.monotonic(), now := session.traffic()))
        _, then_s, then = self._traffic[0]
        return {ends: (nbytes - then.get(ends, 0)) / (now_s - then_s or 1) for ends, nbytes in now.items()}


def _relayed(session: Session, ends: Ends) -> bool:
    return ends[0] is not None and session.relayed(ends[0], ends[1])


def _link_load(loads: Mapping[Resource, float], ends: Ends) -> float | None:
    return max(
        (load for part, load in loads.items() if part.kind == "link" and {*ends} <= {*part.devices}), default=None
    )


def _device(plan: Plan, name: str, loads: Mapping[Resource, float], timeline: Timeline | None) -> DeviceStatus:
    layers = plan.profile.layers
    own = {index: stage.layers for index, stage in enumerate(plan.stages) if name in stage.devices}
    return DeviceStatus(
        name=name,
        stages={index: (layers[start].name, layers[end - 1].name) for index, (start, end) in own.items()},
        load=loads.get(Resource("device", (name,))),
        memory_bytes=timeline.memory_bytes.get(name) if timeline else None,
        offered_bytes=plan.predicted.offered_bytes.get(name),
    )


def _bottleneck(loads: Mapping[Resource, float]) -> str | None:
    if not loads:
        return None
    part, names = (busiest := max(loads, key=loads.__getitem__)), " and ".join(busiest.devices)
    subject = {"device": names, "link": f"the link between {names}"}.get(part.kind, "the driver")
    return f"{subject}, busy for {loads[part]:.0%} of the step"
