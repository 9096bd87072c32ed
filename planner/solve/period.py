"""The micro-batches that 1F1B must hold in flight to finish one in every period.

A run of stages has one micro-batch in flight for each of its devices, and each must get through the run and back
before the next may enter. So the time that those stages are idle in a period must cover the round trips of the links
between them. Where it does not, a link gets further micro-batches, each of which covers one more period.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import with_windows
from planner.schedule.orders import windows
from planner.schedule.topology import Floats, Ints
from planner.solve.graph import Path, StageGraph

USUAL_IDLE = 0.1
"""The part of a period that stages not yet chosen are expected to have to spare for a link."""


class TargetPeriod(NamedTuple):
    """The time in which the pipeline is to finish each micro-batch."""

    steady_s: float
    """The steady term that no stage may exceed."""
    periods: float
    """How many periods that is."""

    @property
    def period_s(self) -> float:
        return self.steady_s / self.periods

    def idle_s(self, steady_s: Floats, replicas: Ints, gaps: Floats) -> Floats:
        """A stage's idle time in a period; negative where a replica that gets one micro-batch in `gaps` is too slow."""
        return (replicas * self.steady_s - gaps * steady_s) / self.periods

    def cover(self, owed_s: Floats, idle_s: Floats) -> tuple[Ints, Floats]:
        """A stage's further micro-batches, and the idle time that it has left for the link before it.

        `owed_s` is the round trip to the next stage, less the idle time which that one had left.
        """
        extra = self._periods_in(owed_s - idle_s)
        return extra, idle_s - np.maximum(owed_s - extra * self.period_s, 0)

    def expected(self, owed_s: Floats) -> Ints:
        """Estimate the further micro-batches of a stage whose idle time is not known yet."""
        return self._periods_in(owed_s - USUAL_IDLE * self.period_s)

    def warmed(self, graph: StageGraph, path: Path) -> Layout:
        """The layout of a path, with the warm-ups that keep it to this period."""
        layout, arcs, count = graph.layout(path), graph.arcs.take(np.array(path)), graph.formula.count
        idle_s = self.idle_s(arcs.steady_s, graph.widths[arcs.group], graph.gaps[arcs.group])
        pairs = arcs.group[:-1], arcs.group[1:]
        trips_s = np.append(graph.link_s[pairs] + graph.crossing_bytes[arcs.end[:-1]] * graph.link_byte_s[pairs], 0)
        extras, left_s = np.zeros(len(path), dtype=np.int64), np.zeros(())
        for at in reversed(range(len(path))):
            extra, left_s = self.cover(trips_s[at] - left_s, idle_s[at])
            extras[: at + 1] += extra
        extras[-1] = 0
        sizes = np.minimum(windows(layout.stages, "1f1b", count, "loss") + extras, min(count, graph.reach))
        return with_windows(graph.problem.setting, layout, sizes.tolist())

    def _periods_in(self, seconds: Floats) -> Ints:
        return np.ceil(np.clip(seconds / self.period_s, 0, self.periods)).astype(np.int64)
