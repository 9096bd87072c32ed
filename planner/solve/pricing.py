"""The linear relaxation of the arc flow, solved by generating its paths one at a time."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from planner.schedule.topology import Floats
from planner.solve.backends import GrowingProgram, has_ortools
from planner.solve.relaxation import Distances, Prices, Relaxation

PENALTY = 20.0
"""The cost of breaking a row, in units of the objective's scale. It caps the prices; the bound is valid for any."""
CLOSE = 5e-4
"""The relative distance to the relaxation's optimum at which more rounds are not worth their time."""


class Column(NamedTuple):
    """A path as a column of the master program. It may use devices more than once."""

    fill_s: float
    steady_s: float
    tail_s: float
    """The largest of its arcs."""
    rows: Floats
    """The column's entries, in the order of the prices."""


class Priced(NamedTuple):
    """The best prices that column generation found, with their shortest paths and the columns to start from next."""

    prices: Prices
    distances: Distances
    columns: list[Column]
    mean_s: tuple[float, float]
    """The steady and tail terms as the relaxation counts them."""
    peak_s: tuple[float, float]
    """The same as its paths really have them. The difference is what splitting the box can gain."""


def improve(
    relaxation: Relaxation, prices: Prices, columns: list[Column], cutoff_s: float, rounds: int, deadline: float
) -> Priced:
    """Raise the bound, from these prices and known paths, until it meets the cutoff or stops rising."""
    box, best = relaxation.box, relaxation.price(prices)
    mean_s = peak_s = (box.least_steady_s, box.least_tail_s)
    if best.bound_s >= cutoff_s or not has_ortools():
        return Priced(prices, best, [], mean_s, peak_s)
    columns = [c for c in columns if c.steady_s <= box.most_steady_s and c.tail_s <= box.most_tail_s]
    columns.append(_column(relaxation, best))
    newest = columns[-1]
    scale_s = cutoff_s if np.isfinite(cutoff_s) else newest.fill_s + newest.steady_s + newest.tail_s
    master = _Master(relaxation, scale_s or 1.0)
    for column in columns:
        master.add(column)
    caution, weights = 0.8, np.ones(len(columns)) / len(columns)
    for _ in range(rounds):
        solution = master.solve()
        if solution is None:
            break
        value_s, duals, weights, mean_s = solution
        if value_s - best.bound_s <= CLOSE * abs(value_s) or time.monotonic() > deadline:
            break
        # The duals of a master with few paths swing widely, so they only nudge the best prices so far.
        trial = Prices(*(caution * old + (1 - caution) * new for old, new in zip(prices, duals, strict=True)))
        distances = relaxation.price(trial)
        columns.append(_column(relaxation, distances))
        master.add(columns[-1])
        if distances.bound_s > best.bound_s:
            prices, best, caution = trial, distances, max(caution - 0.1, 0.0)
        else:
            caution += (0.97 - caution) * 0.3
        if best.bound_s >= cutoff_s:
            break
    peaks = np.maximum([(c.steady_s, c.tail_s) for c in columns[: len(weights)]], mean_s)
    steady_s, tail_s = weights @ peaks
    return Priced(prices, best, columns[-8 * len(newest.rows) :], mean_s, (steady_s, tail_s))


def _column(relaxation: Relaxation, distances: Distances) -> Column:
    path, links_s = relaxation.shortest(distances)
    arcs = relaxation.arcs.take(np.array(path[::-1]))
    uses, pools = relaxation.graph.uses[arcs.group], relaxation.pool_parts[path].sum(axis=0)
    rows = np.concatenate([uses.sum(axis=0), arcs.steady_s @ uses, arcs.tail_s @ uses, pools, [len(path)]])
    return Column(arcs.fill_s.sum() + links_s, arcs.steady_s.max(), arcs.tail_s.max(), rows)


class _Master:
    """Mixes of the known paths that keep to the rows on average."""

    def __init__(self, relaxation: Relaxation, scale_s: float) -> None:
        problem, box = relaxation.graph.problem, relaxation.box
        self._counts, self._scale_s = problem.classes.counts, scale_s
        classes, pools, stages = len(self._counts), len(relaxation.graph.pool_caps), problem.options.stages
        self._splits = np.cumsum([classes, classes, classes, pools])
        self._units = np.concatenate([np.ones(classes), np.full(2 * classes, scale_s), np.ones(pools + 1)])
        upper = np.concatenate([self._counts, np.zeros(2 * classes), np.ones(pools), [stages or np.inf, 1]])
        lower = np.concatenate([np.full(len(upper) - 2, -np.inf), [stages or -np.inf, 1]])
        if problem.options.use_all_devices:
            lower[:classes] = self._counts
        self._signed, self._free = np.isinf(lower[:-1]), np.isinf(upper[:-1])
        self._program = GrowingProgram(lower, upper)
        for block, least_s in ((1, box.least_steady_s), (2, box.least_tail_s)):
            entries = np.zeros(len(upper))
            entries[block * classes : (block + 1) * classes] = -self._counts
            self._program.add(1.0, entries, least_s / scale_s)
        self._fixed = 2
        for row in (*range(classes), *range(3 * classes, len(upper) - 1)):
            for sign in (-1,) if self._signed[row] else (-1, 1):
                self._program.add(PENALTY, sign * (np.arange(len(upper)) == row).astype(float))
                self._fixed += 1

    def add(self, column: Column) -> None:
        self._program.add(column.fill_s / self._scale_s, np.append(column.rows / self._units, 1))

    def solve(self) -> tuple[float, Prices, Floats, tuple[float, float]] | None:
        solution = self._program.solve()
        if solution is None:
            return None
        value, values, duals = solution
        prices = -duals[:-1] * self._scale_s / self._units
        prices = np.where(self._signed, np.maximum(prices, 0), prices) * ~self._free
        unit, steady, tail, pool, stage = np.split(prices, self._splits)
        steady, tail = (weights / max(weights @ self._counts, 1) for weights in (steady, tail))
        mean_s = (values[0] * self._scale_s, values[1] * self._scale_s)
        return value * self._scale_s, Prices(unit, steady, tail, pool, stage), values[self._fixed :], mean_s
