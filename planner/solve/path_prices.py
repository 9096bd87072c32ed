"""The linear relaxation of a `PathProgram`, which tells the stages that cannot be in a better plan.

With a price on each row but those of the flow, what remains is a shortest path. At any prices that leave no continuous
variable a negative cost, no plan is shorter than the shortest path through any of its stages.
"""

from __future__ import annotations

import time

import numpy as np

from planner.schedule.topology import Floats, Ints
from planner.solve.backends import GrowingProgram, has_ortools
from planner.solve.program import STEP, PathProgram

WORKING_SET, PASSES, ROUNDS = 12_000, 3, 40
"""Prices are sought on so many stages, which are chosen anew in each pass."""
PENALTY, CLOSE = 20.0, 1e-3


class PricedPaths:
    """Shortest paths over some of a program's stages."""

    def __init__(self, program: PathProgram, stages: Ints) -> None:
        self._program, self._stages, self._sort = program, stages, program.sort[stages]
        self._start, self._end = program.stages.start[stages], program.stages.end[stages]
        place = np.full(program.columns, -1)
        place[stages], place[len(program.sort) :] = np.arange(len(stages)), len(stages) + np.arange(len(program.cut))
        self._entries = program.entries.among(place)
        self._shape = program.layers + 1, program.layers + 1, program.devices + 1
        self._cells = np.ravel_multi_index((self._end, self._start, self._sort), self._shape)

    def price(self, prices: Floats) -> float:
        """Find the shortest paths from the first cut, and return the lower bound."""
        program, entries, sums = self._program, self._entries, np.cumsum(np.append(0, prices))
        values = (sums[entries.high] - sums[entries.low]) * entries.value
        self._costs = np.bincount(entries.column, values, len(self._stages) + len(program.cut))
        self._arcs = np.full(self._shape, np.inf)
        np.minimum.at(self._arcs.ravel(), self._cells, self._costs[: len(self._stages)])
        self._links = np.full((self._shape[0], self._shape[2], self._shape[2]), np.inf)
        self._links[program.cut, program.source, program.target] = self._costs[len(self._stages) :]
        self._starting, self._ending = _walk(self._arcs, self._links)
        self._offset = -float(prices @ program.limits)
        return float(self._ending[-1].min()) + self._offset

    def through(self) -> Floats:
        """At the latest prices, a lower bound on the plans with each stage."""
        onward = _walk(self._arcs[::-1, ::-1].swapaxes(0, 1), self._links[::-1].swapaxes(1, 2))[0][::-1]
        ways = self._starting[self._start, self._sort] + onward[self._end, self._sort]
        return ways + self._costs[: len(self._stages)] + self._offset

    def shortest(self) -> Floats:
        """The sum of the shortest path's columns."""
        program, used = self._program, np.zeros(len(self._costs), dtype=bool)
        cut, sort = program.layers, self._ending[-1].argmin()
        while cut:
            start = int((self._starting[:, sort] + self._arcs[cut, :, sort]).argmin())
            alike = np.flatnonzero(self._cells == np.ravel_multi_index((cut, start, sort), self._shape))
            used[alike[self._costs[alike].argmin()]] = True
            cut, target, sort = start, sort, (self._ending[start] + self._links[start, :, sort]).argmin()
            used[len(self._stages) :] |= (program.cut == cut) & (program.source == sort) & (program.target == target)
        _, low, high, value = self._entries.among(used - 1)
        rows = len(program.limits) + 1
        return np.cumsum(np.bincount(low, value, rows) - np.bincount(high, value, rows))[:-1]


def _walk(arcs: Floats, links: Floats) -> tuple[Floats, Floats]:
    """`[cut, sort]`: the distance to a stage that starts there, and past one that ends there."""
    starting, ending = np.full((2, *links.shape[:2]), np.inf)
    starting[0] = 0
    for cut in range(1, len(links)):
        ending[cut] = (starting[:cut] + arcs[cut, :cut]).min(axis=0)
        starting[cut] = (ending[cut, :, None] + links[cut]).min(axis=0)
    return starting, ending


def least_steps_s(program: PathProgram, enough: int, deadline: float) -> Floats:
    """For each stage, a step that no plan with it gets below. Prices improve until `enough` stages are left."""
    speeds = np.array([program.problem.speed(name, program.microbatch_size) for name in program.problem.devices])
    prices, least = np.zeros(len(program.limits)), program.stages.own_s / program.scale_s
    prices[program.loads : program.loads + len(speeds)] = speeds / speeds.sum()
    master, limit, settled = None, min(program.cutoff_s / program.scale_s, 1e30), False
    for number in range(PASSES + 1):
        alive = np.flatnonzero(least <= limit)
        (paths := PricedPaths(program, alive)).price(prices)
        least[alive] = np.maximum(least[alive], through := paths.through())
        last = settled or number >= PASSES - 2 * (len(alive) > 15 * WORKING_SET)
        if last or (least <= limit).sum() <= enough or time.monotonic() > deadline or not has_ortools():
            break
        master = master or _master(program)
        paths = PricedPaths(program, alive[np.argsort(through, kind="stable")[:WORKING_SET]])
        best, caution = paths.price(prices), 0.7
        for _ in range(ROUNDS):
            if best <= limit:
                master.add(0, np.append(paths.shortest(), 1))
            if best > limit or (solution := master.solve()) is None or solution[0] - best <= CLOSE:
                settled = len(alive) <= WORKING_SET
                break
            # The duals of a master with few paths swing widely, so they only nudge the best prices so far.
            trial = caution * prices + (1 - caution) * np.maximum(-solution[2][:-1], 0)
            if (bound := paths.price(trial)) > best:
                prices, best, caution = trial, bound, max(caution - 0.1, 0)
            else:
                caution += (0.95 - caution) * 0.2
    return least * program.scale_s


def _master(program: PathProgram) -> GrowingProgram:
    """Mixes of paths that keep to the rows on average."""
    rows = len(program.limits)
    master = GrowingProgram(np.append(np.full(rows, -np.inf), 1), np.append(program.limits, 1))
    matrix = np.zeros((program.variables, rows + 1))
    for row, terms in enumerate(program.continuous):
        matrix[list(terms), row] = list(terms.values())
    for variable, entries in enumerate(matrix):
        master.add(variable == STEP, entries)
    master.add(PENALTY, np.append([-(not terms) for terms in program.continuous], 0))
    return master
