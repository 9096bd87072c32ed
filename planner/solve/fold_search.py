"""The search among plans in which a device runs two stages: each shape, at each micro-batch size."""

from __future__ import annotations

import heapq
import math
import time
from contextlib import suppress

from planner.cost.layout import Layout
from planner.solve.branch import GAP, NEAR, Candidate, Found
from planner.solve.fold_bounds import FoldBounds
from planner.solve.fold_costs import FoldCosts
from planner.solve.fold_labels import FoldLabelling
from planner.solve.folds import FEW_DEVICES, Orders, allowed_folds
from planner.solve.problem import Problem

MOST_DEVICES = 8
"""Up to this, every choice and order of devices is searched."""
MOST_IN_ORDER = 16
"""Up to this, one given order is."""
FIRST_WIDTH, MOST_WIDTH, BISECTIONS = 2000, 2_000_000, 4
EFFORT, CHEAP = 300_000_000, 10_000_000
"""Effort is counted in array elements and not in seconds, so that the same input gives the same plan."""


class FoldSearch:
    """Takes a first look at each shape that could win, and then widens that with the lowest bound."""

    def __init__(self, problem: Problem, below_s: float = math.inf, like: Layout | None = None) -> None:
        """Plans need to be near `below_s` to be of interest. On a large cluster they keep to the order of `like`."""
        self.problem, self.best_s, self.effort = problem, below_s, EFFORT
        every = problem.folds and len(problem.devices) <= MOST_DEVICES and problem.classes.widths.max() == 1
        queues: list[list[str]] = []
        if every:
            queues = [[name for (name,) in units] for units in problem.classes.units]
        elif problem.folds:
            order = like.devices if like else sorted(problem.devices, key=lambda name: -problem.speed(name, 1))
            queues = [list(order)] if len(order) <= MOST_IN_ORDER else []
        self._orders = Orders(queues)
        self._folds = allowed_folds(problem, len(self._orders.names))
        self.complete = every and bool(self._folds)
        """Whether it has shapes to search, and its bound holds for every choice of devices."""
        self._found: dict[Layout, float] = {}

    def run(self, deadline: float, *, prove: bool = True, any_plan: bool = False) -> Found:
        """Search until the best plan is proved, or effort or time run out; with `any_plan`, until one is known.

        The look for a first plan is not cut short, except where `any_plan` has had such a look among the chains.
        """
        sizes = [size for size in self.problem.sizes if self.problem.row_shares(size) == 1]
        costs = [FoldCosts(self.problem, self._orders, size) for size in sizes if self._folds]
        shapes = [FoldBounds(each, fold) for each in costs for fold in self._folds]
        queue = sorted((False, bounds.root_s(), at, FIRST_WIDTH) for at, bounds in enumerate(shapes))
        abandoned_s, hurried = math.inf, any_plan and self.problem.chains
        with suppress(TimeoutError):
            while queue and self.effort > 0 and not (any_plan and self._found):
                seen, bound_s, at, width = queue[0]
                if seen and not prove and self.best_s < math.inf:
                    break
                until = deadline if seen or self.best_s < math.inf or hurried else math.inf
                bound_s = self._visit(shapes[at], bound_s, width, until, seen=seen)
                heapq.heappop(queue)
                if width >= MOST_WIDTH:
                    abandoned_s = min(abandoned_s, bound_s)
                elif bound_s < self.best_s * (1 - GAP):
                    heapq.heappush(queue, (True, bound_s, at, width * 8))
        open_s = min([abandoned_s, *(entry[1] for entry in queue)])
        finished = open_s >= self.best_s * (1 - GAP)
        ranked = sorted((Candidate(*pair[::-1]) for pair in self._found.items()), key=lambda plan: plan.value_s)
        return Found(ranked, self.best_s if finished else open_s, finished)

    def _visit(self, bounds: FoldBounds, bound_s: float, width: int, deadline: float, *, seen: bool) -> float:
        """Look for plans of one shape, and return a bound on those that were not met."""
        # While that is cheap, the first looks also keep worse plans, for the simulator to rank.
        near = not seen and (not self._found or EFFORT - self.effort < CHEAP)
        cutoff_s = self.best_s * (NEAR if near else 1 - GAP)
        if bound_s >= cutoff_s:
            return math.inf
        if time.monotonic() > deadline:
            raise TimeoutError
        spent, dropped_s = bounds.effort, math.inf
        if bounds.restrict(cutoff_s):
            dropped_s = self._label(bounds, bounds.limit_s, cutoff_s, width, deadline)
        if not seen and dropped_s < self.best_s:
            # Under the tightest limit that can be kept, few labels survive, and those are the best.
            bounds.sharpen(BISECTIONS)
            if bounds.root_s() < self.best_s:
                self._label(bounds, bounds.tightest_s(), cutoff_s, 4 * width, deadline)
        self.effort -= bounds.effort - spent
        return max(bound_s, bounds.root_s(), dropped_s)

    def _label(self, bounds: FoldBounds, limit_s: float, cutoff_s: float, width: int, deadline: float) -> float:
        """Record what a labelling finds, and return the lowest bound that it had no room for."""
        labelling = FoldLabelling(bounds, limit_s, cutoff_s, width, deadline)
        self.effort -= labelling.effort
        for value_s, layout in labelling.plans():
            # Sums in another order can differ in their last bit.
            if self.problem.fits(layout):
                self._found[layout], self.best_s = value_s, min(self.best_s, value_s)
        return labelling.dropped_s

    def shapes(self) -> str:
        """Say in words which shapes the search goes through."""
        if self.problem.options.stages or len(self.problem.devices) <= FEW_DEVICES:
            return "go out and return through the first devices in reverse (as a-b-c-b-a or a-b-c-a)"
        return "form a V (as a-b-c-b-a) or a loop (as a-b-c-a)"
