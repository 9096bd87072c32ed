"""Prices near the best ones, which keep a narrow dynamic program out of dead ends.

At the best prices, a partial plan pays nothing for leaving more devices of one speed than the other layers can put to
use, or too few. At a slightly lower or higher price for those devices it does, and the highest of its bounds counts.
"""

from __future__ import annotations

import time

import numpy as np

from planner.schedule.topology import Floats, Ints
from planner.solve.relaxation import Distances, Prices, Relaxation

MOST_SPEEDS = 4
PARTS = (0.03, 0.15)
"""The fractions by which a price is moved."""

Cells = tuple[Ints, ...]


class PerturbedPrices:
    """Shortest paths at several prices near the best ones, kept as differences from those at the best."""

    def __init__(self, relaxation: Relaxation, prices: Prices, distances: Distances, deadline: float) -> None:
        classes, size = relaxation.graph.problem.classes, np.abs(prices.unit)
        dearest = sorted((classes.speeds == speed for speed in np.unique(classes.speeds)), key=lambda s: -size[s].max())
        steps = [alike * part * (size + 0.1 * size.max()) for alike in dearest[:MOST_SPEEDS] for part in PARTS]
        changes = [change for step in steps for change in (step, -np.minimum(step, size)) if change.any()]
        self._counts, self._unit = classes.counts, np.zeros((len(classes.counts), len(changes)))
        self._ending = np.zeros((*distances.ending.shape, len(changes)), dtype=np.float32)
        self._before = np.zeros((*distances.before.shape, len(changes)), dtype=np.float32)
        for at, change in enumerate(changes):
            if time.monotonic() > deadline:
                break
            self._unit[:, at], other = change, relaxation.price(prices._replace(unit=prices.unit + change))
            np.subtract(other.ending, distances.ending, out=self._ending[..., at], where=np.isfinite(other.ending))
            np.subtract(other.before, distances.before, out=self._before[..., at], where=np.isfinite(other.before))

    def ending_s(self, cells: Cells, used: Ints) -> Floats:
        """What to add to the bounds of partial plans that have `used` these units, at these cells of `ending`."""
        return self._rise_s(self._ending[cells], used)

    def before_s(self, cells: Cells, used: Ints) -> Floats:
        """The same as `ending_s`, at cells of `before`."""
        return self._rise_s(self._before[cells], used)

    def _rise_s(self, distances_s: np.ndarray, used: Ints) -> Floats:
        return (distances_s - (self._counts - used) @ self._unit).max(axis=1, initial=0)
