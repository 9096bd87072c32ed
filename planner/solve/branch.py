"""The search of chains: branch and bound over the micro-batch size and over boxes of the formula's two maxima.

The region with the lowest bound comes next. Pricing raises its bound and removes arcs, the dynamic program looks for
plans in it, and whatever those two leave open is split.
"""

from __future__ import annotations

import heapq
import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.objective import layout_value
from planner.schedule.topology import Ints
from planner.solve.graph import Path, StageGraph
from planner.solve.labels import run_labelling
from planner.solve.pricing import Column, Priced, improve
from planner.solve.problem import Problem
from planner.solve.relaxation import Box, Links, Prices, Relaxation

GAP = 1e-6
"""Plans that are better by less than this are not looked for."""
NEAR = 1.1
"""The first look at each size also keeps plans this much worse than the best, for the simulator to rank."""
FIRST_WIDTH, WIDTH, MOST_WIDTH = 200, 2000, 128_000
ROUNDS = 40
NARROW = 0.15
MANY_GROUPS = 100
WORTH_SPLITTING = 0.002
"""The part of the objective that the relaxation must hide in a box."""


class Candidate(NamedTuple):
    """A layout that fits, with its value by the formula."""

    value_s: float
    layout: Layout


class Found(NamedTuple):
    """The best plans so far, a lower bound on all plans, and whether the two have met."""

    candidates: list[Candidate]
    """The best first."""
    bound_s: float
    finished: bool


@dataclass(frozen=True)
class Subproblem:
    """A node of the branch and bound: one micro-batch size, one box, and the arcs that are left in it."""

    bound_s: float
    graph: StageGraph
    links: Links
    arcs: Ints
    prices: Prices
    width: int
    box: Box = field(default_factory=Box)
    columns: list[Column] = field(default_factory=list)


class Search:
    """A branch and bound over chains, by the formula."""

    def __init__(self, problem: Problem, seeds: Iterable[Layout] = (), *, below_s: float = np.inf) -> None:
        """`seeds` are layouts that fit and keep to the options."""
        self.problem, self.deadline = problem, np.inf
        self.seeds = [Candidate(layout_value(problem.setting, one, problem.options.objective), one) for one in seeds]
        self.best_s = min([below_s, *(seed.value_s for seed in self.seeds)])
        self.unopened = sorted((problem.fluid_s(size), size) for size in problem.sizes if problem.chains)
        self.paths: dict[tuple[int, Path], float] = {}
        self.graphs: dict[int, StageGraph] = {}
        self.queue: list[tuple[float, int, Subproblem]] = []
        self.abandoned_s = np.inf
        """The lowest bound of the regions that were given up."""
        self._serial = itertools.count()

    @property
    def cutoff_s(self) -> float:
        """The value that a plan must be below to count as better."""
        return self.best_s * (1 - GAP)

    def run(self, deadline: float, *, visits: float = np.inf, any_plan: bool = False) -> Found:
        """Search on until the best plan is proved, or time or `visits` run out; with `any_plan`, until one is known."""
        self.deadline = deadline
        if self.unopened and len(self.problem.groups[0]) > MANY_GROUPS and self.problem.largest > 1 and not any_plan:
            self._start_without_replicas()
        while self.unopened and not (any_plan and self.best_s < np.inf):
            bound_s, size = self.unopened.pop(0)
            if bound_s < self.best_s * NEAR:
                self._open(size, bound_s)
        while self.queue and self.queue[0][0] < self.cutoff_s and time.monotonic() < deadline and visits > 0:
            if self.best_s < np.inf and any_plan:
                break
            self._visit(heapq.heappop(self.queue)[2])
            visits -= 1
        open_s = min([self.abandoned_s, *(entry[0] for entry in self.queue), *(entry[0] for entry in self.unopened)])
        finished = bool(open_s >= self.cutoff_s)
        return Found(self._candidates(), float(self.best_s if finished else open_s), finished)

    def _start_without_replicas(self) -> None:
        """A good plan, known early, keeps most arcs of the many groups out of the graph."""
        if time.monotonic() < self.deadline and not self.problem.options.use_all_devices:
            search = Search(self.problem.narrowed(1), below_s=self.best_s)
            self.seeds += search.run(self.deadline, visits=0).candidates[:4]
            self.best_s = search.best_s

    def _open(self, microbatch_size: int, bound_s: float) -> None:
        # However short the time limit, each size gets one quick look until there is a plan to return.
        deadline = self.deadline if self.best_s < np.inf else np.inf
        cutoff_s = self.best_s * NEAR
        try:
            graph = self.graphs[microbatch_size] = StageGraph(self.problem, microbatch_size, cutoff_s, deadline)
        except TimeoutError:
            self.abandoned_s = min(self.abandoned_s, bound_s)
            return
        if not len(graph.arcs.start):
            return
        links, prices = Links(graph), Prices.by_speed(graph)
        relaxation = Relaxation(graph, links, Box(), np.arange(len(graph.arcs.start)))
        distances = relaxation.price(prices)
        if distances.bound_s < cutoff_s:
            plans, dropped_s = run_labelling(relaxation, prices, distances, cutoff_s, FIRST_WIDTH, deadline)
            self._record(graph, plans)
            arcs = relaxation.survivors(distances, self.cutoff_s)
            # A partial plan has a column for each class.
            width = max(WIDTH * 16 // max(len(self.problem.classes.counts), 16), 1)
            self._push(Subproblem(max(bound_s, distances.bound_s, dropped_s), graph, links, arcs, prices, width))

    def _visit(self, region: Subproblem) -> None:
        graph, links, box = region.graph, region.links, region.box
        if np.isfinite(self.best_s):
            box = box._replace(most_steady_s=min(box.most_steady_s, self.cutoff_s - box.least_tail_s))
        relaxation = Relaxation(graph, links, box, region.arcs)
        priced = improve(relaxation, region.prices, region.columns, self.cutoff_s, ROUNDS, self.deadline)
        bound_s = max(region.bound_s, priced.distances.bound_s)
        if bound_s >= self.cutoff_s:
            return
        plans, dropped_s = run_labelling(
            relaxation, priced.prices, priced.distances, self.cutoff_s, region.width, self.deadline
        )
        self._record(graph, plans)
        arcs = relaxation.survivors(priced.distances, self.cutoff_s)
        region = replace(
            region, bound_s=max(bound_s, dropped_s), arcs=arcs, prices=priced.prices, columns=priced.columns
        )
        if region.bound_s >= self.cutoff_s:
            return
        if halves := self._split(region, priced):
            for half in halves:
                self._push(replace(region, box=half))
        elif region.width < MOST_WIDTH:
            self._push(replace(region, width=region.width * 4))
        else:
            self.abandoned_s = min(self.abandoned_s, region.bound_s)

    def _split(self, region: Subproblem, priced: Priced) -> list[Box]:
        hidden_s = np.subtract(priced.peak_s, priced.mean_s)
        if hidden_s.max() <= WORTH_SPLITTING * min(self.best_s, abs(region.bound_s)):
            return []
        # The best plans are mostly just above the relaxation, and only a narrow box guides the dynamic program well.
        box, at_s = region.box, priced.mean_s + np.minimum(hidden_s / 2, NARROW * region.bound_s or np.inf)
        if hidden_s[0] >= hidden_s[1]:
            return [box._replace(most_steady_s=at_s[0]), box._replace(least_steady_s=at_s[0])]
        return [box._replace(most_tail_s=at_s[1]), box._replace(least_tail_s=at_s[1])]

    def _push(self, region: Subproblem) -> None:
        if region.bound_s < self.cutoff_s and len(region.arcs):
            heapq.heappush(self.queue, (region.bound_s, next(self._serial), region))

    def _record(self, graph: StageGraph, plans: list[tuple[float, Path]]) -> None:
        for value_s, path in plans:
            self.paths[graph.microbatch_size, path] = value_s
            self.best_s = min(self.best_s, value_s)

    def _candidates(self) -> list[Candidate]:
        """The best plan for each size and order of groups."""
        best: dict[tuple[int, ...], tuple[float, int, Path]] = {}
        for (size, path), value_s in sorted(self.paths.items(), key=lambda item: item[1]):
            best.setdefault((size, *self.graphs[size].arcs.group[list(path)].tolist()), (value_s, size, path))
        ranked = list(best.values())
        leaders = {size: (value_s, size, path) for value_s, size, path in reversed(ranked)}
        chosen = dict.fromkeys([*ranked[:16], *leaders.values()])
        found = [Candidate(value_s, self.graphs[size].layout(path)) for value_s, size, path in chosen]
        return sorted([*self.seeds, *found], key=lambda candidate: candidate.value_s)
