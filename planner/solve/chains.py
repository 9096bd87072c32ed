"""The search of chains, by the formula.

Each *look* prices the paths whose steady terms keep to a limit, and then lets the labelling find plans among them.
Wider looks prove a plan the best. Where that is out of reach, a bisection on the limit finds better ones.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from planner.cost.layout import Layout
from planner.cost.objective import layout_value
from planner.solve.graph import StageGraph
from planner.solve.labels import Labelling, Plans
from planner.solve.pricing import improve
from planner.solve.problem import Problem
from planner.solve.relaxation import Limits, Links, Relaxation

GAP = 1e-6
"""Plans that are better by less than this are not looked for."""
NEAR = 1.1
"""The first look at each size also keeps plans this much worse than the best, for the simulator to rank."""
FIRST_WIDTH, WIDTH, WIDENINGS = 200, 600, 4
TRIES, PART, PRECISION = 7, 1 / 3, 0.005
"""The bisection's looks; where in the bracket it looks, as the answer is mostly low; and its precision in steps."""
CANDIDATES, KEPT, WORTH_IT = 16, 3, 0.02
"""The plans kept of a look, and of one of the bisection's; and the part of a step that is worth further looks."""


class Search:
    """The best chains so far, and a lower bound on the formula's value of all."""

    def __init__(self, problem: Problem, seeds: Iterable[Layout] = ()) -> None:
        """`seeds` are layouts that fit and keep to the options."""
        self.problem, self.candidates = problem, dict[Layout, float]()
        """Layouts that fit, with their values, the best first. Each size and order of devices has one."""
        self._keep(seeds)
        self._bounds_s = {size: problem.fluid_s(size) for size in problem.sizes if problem.chains}
        self._graphs: dict[int, StageGraph] = {}
        self._tail_s = 0.0
        """The tail term of the best plan that the labelling has found."""

    @property
    def best_s(self) -> float:
        """The value of the best plan."""
        return min(self.candidates.values(), default=np.inf)

    @property
    def finished(self) -> bool:
        """Whether no chain is better than the best that is known."""
        return all(bound_s >= self.best_s * (1 - GAP) for bound_s in self._bounds_s.values())

    @property
    def bound_s(self) -> float:
        """No chain has a lower value."""
        return self.best_s if self.finished else min(self._bounds_s.values())

    def run(self, deadline: float, *, prove: bool = True, any_plan: bool = False) -> None:
        """Look at each size, and then ever more widely until time is up or the best plan is proved.

        Without `prove`, wider looks are only for a first plan. With `any_plan`, that ends the search at once.
        """
        problem, bounds_s = self.problem, self._bounds_s
        for size in sorted(bounds_s, key=bounds_s.__getitem__):
            if bounds_s[size] < self.best_s * NEAR and not (any_plan and self.candidates):
                # However short the time limit, each size gets one quick look until there is a plan to return.
                until = deadline if self.candidates else np.inf
                with suppress(TimeoutError):
                    self._graphs[size] = StageGraph(problem, size, self.best_s * NEAR, until)
                    self._look(size, self.best_s * NEAR, FIRST_WIDTH, until, priced=False)
        for width in (WIDTH << 2 * times for times in range(WIDENINGS + 1)):
            for size in sorted(self._graphs, key=bounds_s.__getitem__):
                if time.monotonic() > deadline or ((any_plan or not prove) and self.candidates):
                    return
                if bounds_s[size] < (cutoff_s := self.best_s * (1 - GAP)):
                    # A partial plan has a column for each class.
                    self._look(size, cutoff_s, max(width * 16 // max(len(problem.classes.counts), 16), 1), deadline)

    def _look(self, size: int, cutoff_s: float, width: int, deadline: float, *, priced: bool = True) -> None:
        if not len((graph := self._graphs[size]).arcs.start):
            self._bounds_s[size] = np.inf
            return
        paths = Relaxation(graph, Links(graph), Limits())
        prices = np.zeros(len(paths.supply))
        distances = improve(paths, prices, cutoff_s, deadline) if priced else paths.price(prices)
        self._record(graph, (labelling := Labelling(paths, distances, cutoff_s, width)).run(deadline))
        self._bounds_s[size] = max(self._bounds_s[size], min(max(distances.bound_s, labelling.dropped_s), cutoff_s))

    def _record(self, graph: StageGraph, plans: Plans) -> None:
        orders = {tuple(graph.arcs.group[list(path)]): (value_s, path) for value_s, path in reversed(plans)}
        if plans and plans[0][0] < self.best_s:
            self._tail_s = graph.arcs.tail_s[list(plans[0][1])].max()
        self._keep(graph.layout(path) for _, path in sorted(orders.values())[:CANDIDATES])

    def _keep(self, layouts: Iterable[Layout]) -> None:
        setting, objective, orders = self.problem.setting, self.problem.options.objective, dict[object, Layout]()
        values_s = self.candidates | {layout: layout_value(setting, layout, objective) for layout in layouts}
        for layout in sorted(values_s, key=values_s.__getitem__):
            orders.setdefault((layout.microbatch_size, *(stage.devices for stage in layout.stages)), layout)
        self.candidates = {layout: values_s[layout] for layout in orders.values()}

    def shorten(self, deadline: float) -> None:
        """Bisect on the steady term, at each size that may have a better plan."""
        for size in sorted(self._graphs, key=self._bounds_s.__getitem__):
            if self._bounds_s[size] < self.best_s * (1 - GAP):
                for paths, plans in self._bisect(self._graphs[size], self.best_s * (1 + WORTH_IT), deadline):
                    self._record(paths.graph, plans)

    def warmed(self, step_s: float, deadline: float) -> list[Layout]:
        """Plans that have the memory to hide their transfers, if the best candidate's simulated step shows the need."""
        problem, found, best = self.problem, dict[Layout, float](), next(iter(self.candidates), Layout((), 1))
        if not problem.windowed or problem.gated or len(best.stages) < 2 or step_s <= self.best_s * (1 + WORTH_IT):
            return []
        narrowed = problem.with_groups_of([*self.candidates][:CANDIDATES])
        with suppress(TimeoutError):
            graph = StageGraph(narrowed, best.microbatch_size, step_s, deadline, periodic=True)
            for paths, plans in self._bisect(graph, step_s, deadline):
                found |= {paths.target.warmed(graph, path): value_s for value_s, path in plans if paths.target}
                if plans[0][0] < self.best_s * (1 + WORTH_IT / 2):
                    break
        return sorted(found, key=found.__getitem__)[:KEPT]

    def _bisect(self, graph: StageGraph, cutoff_s: float, deadline: float) -> Iterator[tuple[Relaxation, Plans]]:
        """Plans below the cutoff that keep to ever lower limits on the steady term."""
        least_s, work, speed = self.problem.least_work(graph.microbatch_size)
        low_s, high_s = work.sum() / speed * graph.periods, cutoff_s - least_s.sum()
        links, prices = Links(graph), np.zeros(graph.uses.shape[1] + 1)
        for _ in range(TRIES if graph.periods > 0 and len(graph.arcs.start) else 0):
            if not PRECISION * cutoff_s < high_s - low_s < np.inf or time.monotonic() > deadline:
                return
            limit_s = low_s + (high_s - low_s) * PART
            # The mean of long tails guides the labelling badly, so a limit near the best plan's tail is tried too.
            for tail_s in [self._tail_s * (1 + WORTH_IT)] * bool(self._tail_s > WORTH_IT * limit_s) + [np.inf]:
                paths = Relaxation(graph, links, Limits(limit_s, tail_s))
                distances = improve(paths, prices, cutoff_s, deadline)
                prices = distances.prices if distances.bound_s < cutoff_s else prices
                if plans := Labelling(paths, distances, cutoff_s, WIDTH).run(deadline):
                    high_s = limit_s
                    yield paths, plans[:KEPT]
            low_s = limit_s if limit_s < high_s else low_s
