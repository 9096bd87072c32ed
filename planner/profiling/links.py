"""Latency, bandwidth and processor cost of every link of a session."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from planner.driver.session import Session
from planner.profiling.timing import Progress
from planner.protocol import probes
from planner.protocol.link_messages import AnswerProbe, Echo, ProbePeer
from planner.spec.profile import MeasuredLink


def measure_links(session: Session, progress: Progress | None = None) -> tuple[MeasuredLink, ...]:
    """Measure each direction between any two of the workers and the driver.

    They are measured one at a time, since any two may share a cable or a processor.
    """
    directions = list(itertools.permutations([None, *session.workers], 2))
    links, known = [], dict[Hashable, dict[str, float]]()
    for done, (source, target) in enumerate(directions):
        if progress is not None:
            progress("Measuring links", done, len(directions))
        if (route := _route(session, source, target)) not in known:
            known[route] = _figures(session, source, target)
        relayed = source is not None and target is not None and session.relayed(source, target)
        links.append(MeasuredLink(source=source, target=target, relayed=relayed or None, **known[route]))
    if progress is not None:
        progress("Measuring links", len(directions), len(directions))
    return tuple(links)


def _route(session: Session, source: str | None, target: str | None) -> Hashable:
    """Equal for directions that are the same: those over gRPC between processes that this driver has started."""
    ends = [name for name in (source, target) if name is not None]
    direct = (source, target) in session.backends or (target, source) in session.backends
    if direct or not all(session.workers[name].local for name in ends):
        return source, target
    return source is None, target is None, len(ends) == 2 and session.relayed(*ends)


def _figures(session: Session, source: str | None, target: str | None) -> dict[str, float]:
    if source is None or target is None:
        return _with_driver(session, source or target or "", outward=source is None)
    return dict(session.gather({target: AnswerProbe(source), source: ProbePeer(target)})[source])


def _with_driver(session: Session, device: str, *, outward: bool) -> dict[str, float]:
    loads = probes.Loads()

    def exchange(size: int) -> float:
        body = Echo(loads(size if outward else 0), 0 if outward else size)
        return float(session.gather({device: body})[device][0])

    figures = probes.measure(exchange)
    session.post(device, Echo(None, None))
    return figures
