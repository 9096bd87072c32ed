"""Solves the integer programs: for the bound, and then again and again for plans that the simulator has not seen."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.solve.backends import Model, Solution, Variable, solve_model
from planner.solve.prefixes import least_steps_s
from planner.solve.problem import Problem
from planner.solve.program import PathProgram
from planner.solve.stage_bounds import StageBounds, StageTerms
from planner.solve.tuning import BEHIND, CLOSE, Tuner

MOST_DEVICES, MOST_TEAMS, MOST_STAGES = 16, 255, 6_000_000
KERNEL, WRITTEN = 250, 1500
"""The most stages that the solver gets, and the most that are written, at each micro-batch size."""
COLUMNS, NODES, FEW_COLUMNS = 300, 20, 150
"""Effort is counted in the columns solved, for each device, and in nodes,
 and not in seconds, so that the same input gives the same plan."""
MARGIN = 2e-6
"""What a solver's tolerances can add to a bound."""


class Part(NamedTuple):
    """Some plans: none is below `bound_s`. `size` has the program that shows it; without one, their work does."""

    bound_s: float
    size: _Size | None = None


@dataclass
class _Size:
    """The state of the search at one micro-batch size."""

    bounds: StageBounds
    stages: StageTerms
    """Their `own_s` has what the pruning has proved."""
    seen_s: float
    """The limit of the pruning. Stages that are in no plan below it all have this bound, or a higher one."""
    open_s: float
    """No plan that has not been simulated is below this."""
    bound_s: float | None = None
    """The same for all plans, once the program has been solved without cuts."""
    stuck: bool = False
    exact: bool = False

    def lowest(self, count: float, limit_s: float) -> tuple[PathProgram, float]:
        """The program over so many stages with the lowest bounds below a limit, and the bound on all other plans."""
        least_s = self.stages.own_s
        order = np.argsort(least_s, kind="stable")[: int(min(count, (least_s < limit_s).sum()))]
        others_s = float(np.delete(least_s, order).min(initial=self.bounds.cutoff_s))
        return PathProgram(self.bounds, self.stages.take(order)), others_s

    def written(self) -> tuple[Model, Solution, float]:
        """The program, or its relaxation if the solver has not finished it; its solution; and its unit of time."""
        problem = self.bounds.problem
        program, others_s = self.lowest(WRITTEN * problem.patience, self.seen_s)
        model, seconds = program.model(others_s), max(problem.options.time_limit / 4, 5)
        solved = partial(solve_model, backend=problem.options.solver, seconds=seconds, nodes=10**5)
        if not (self.exact and (found := solved(model)).finished):
            found = solved(model := Model([Variable(cost, False) for cost, _ in model.variables], model.rows))
        return model, found, program.scale_s


def has_program(problem: Problem) -> bool:
    """Whether the problem is small enough for the integer program."""
    devices, layers = len(problem.devices), len(problem.profile.layers)
    if problem.options.objective != "step" or devices > MOST_DEVICES or len(problem.cuts) <= layers:
        return False
    teams = sum(math.comb(devices, size) for size in range(1, problem.largest + 1))
    return teams <= MOST_TEAMS and teams * len(problem.ranges.start) <= MOST_STAGES


class Proof:
    """The bound on all plans, and whether every plan that could beat the best has been simulated."""

    def __init__(self, problem: Problem, tuner: Tuner, improve: Callable[[Layout], None]) -> None:
        """`improve` simulates a choice of the solver's, and plans near it."""
        self._problem, self._tuner, self._improve = problem, tuner, improve
        self.parts: list[Part] = []
        sizes: list[_Size] = []
        usual = tuner.best.layout.microbatch_size
        for microbatch_size in sorted(problem.sizes, key=lambda size: (size != usual, problem.fluid_s(size))):
            # Once the pruning has given up at some limit, no other size needs a higher one.
            enough_s = min((size.seen_s for size in sizes), default=math.inf)
            sizes += filter(None, [self._open(microbatch_size, enough_s)])
        unopened_s = [part.bound_s for part in self.parts]
        self._left = COLUMNS * len(problem.devices) * problem.patience
        while True:
            hopeful = [s for s in sizes if s.open_s < self._wanted_s and (self._left > 0 or s.bound_s is None)]
            hopeful = [size for size in hopeful if not size.stuck]
            if not hopeful or tuner.late:
                break
            self._solve(min(hopeful, key=lambda size: size.open_s))
        self.parts += (Part(min(s.bound_s or s.open_s, s.bounds.cutoff_s), s) for s in sizes)
        self.finished = min([s.open_s for s in sizes] + unopened_s) >= self._wanted_s

    @property
    def _wanted_s(self) -> float:
        return self._tuner.best.step_s * (1 - CLOSE)

    def _open(self, microbatch_size: int, enough_s: float) -> _Size | None:
        best_s, fluid_s = self._tuner.best.step_s, self._problem.fluid_s(microbatch_size)
        cutoff_s = min(enough_s, best_s * (1 + MARGIN)) if best_s < math.inf else math.inf
        deadline = self._tuner.deadline if cutoff_s < math.inf else math.inf
        if fluid_s < cutoff_s:
            with suppress(TimeoutError):
                stages = (bounds := StageBounds(self._problem, microbatch_size, cutoff_s)).stages(deadline)
                least_s, seen_s = least_steps_s(bounds, stages, deadline)
                open_s = float(least_s.min(initial=cutoff_s))
                return _Size(bounds, stages._replace(own_s=least_s), float(seen_s), open_s)
        self.parts.append(Part(fluid_s))
        return None

    def _solve(self, size: _Size) -> None:
        """Solve once, and simulate what the solver finds. With too many stages, it gets those with the lowest bounds
        first, and then those near the best plans."""
        bounds, tuner, problem, best = size.bounds, self._tuner, self._problem, self._tuner.best
        first, blind = size.bound_s is None, best.step_s == math.inf
        limit_s = min(best.step_s if first else self._wanted_s, 1e29)
        # A model of a real size is worth a second, where the devices are few enough for the solver to get anywhere.
        effort = problem.patience * (WRITTEN / KERNEL if bounds.layers >= 10 and len(problem.devices) <= 3 else 1)
        most = KERNEL * effort * (8 if blind else 1)
        program, others_s = size.lowest(most, limit_s if blind else min(limit_s, size.seen_s))
        if not ((whole := others_s >= limit_s) or first or blind):
            leaders = [each.layout for each in tuner.leaders()[:4] if each.step_s < best.step_s * BEHIND]
            near = (at for layout in leaders for at in bounds.near(size.stages, problem.in_order(layout), 1))
            chosen = [at for at in dict.fromkeys(near) if size.stages.own_s[at] < limit_s][: int(most)]
            program, others_s = PathProgram(bounds, size.stages.take(np.array(chosen, dtype=np.int64))), limit_s
        found, columns = Solution([], math.inf, True), len(program.sort) + len(program.cut)
        if columns:
            model = program.model(min(others_s, limit_s))
            if not first:
                self._cut(program, model, whole)
            seconds = max((tuner.deadline - time.monotonic()) / 2, 0.1)
            few = columns <= FEW_COLUMNS * (1 + effort) / 2 or blind
            found = solve_model(model, problem.options.solver, seconds, int(NODES * effort * (5 if few else 1)))
            self._left -= columns + 10
        if whole or first:
            proved_s = math.inf if found.bound > 999 else found.bound * program.scale_s * (1 + 1e-9)
            size.open_s = max(size.open_s, min(proved_s, others_s, limit_s))
            size.bound_s, size.exact = (size.open_s, found.finished) if first else (size.bound_s, size.exact)
        for layout in filter(None, map(program.layout, found.solutions)):
            self._improve(layout)
        # A solver that cannot finish is asked again only while its plans are better.
        size.stuck = not (first or (whole and found.finished)) and (tuner.best is best or self._left <= 0)

    def _cut(self, program: PathProgram, model: Model, whole: bool) -> None:
        """Charge each plan its simulated step. None of those is below the limit, so that rules the plan out."""
        for layout in list(self._tuner.seen):
            if len(at := program.bounds.near(program.stages, self._problem.in_order(layout))) >= len(layout.stages):
                model.require(dict.fromkeys(at.tolist(), 1), upper=len(layout.stages) - 1)  # (12)
                if whole:  # The local search has tried some with only one setting.
                    self._improve(layout)


def whole_model(parts: list[Part]) -> tuple[Model, float]:
    """One program for all parts, in seconds, and its optimum. A binary variable picks a part."""
    whole, picks, optima_s = Model(), [], []
    for bound_s, size in parts:
        model, found, scale_s = size.written() if size else (Model(), None, 0)
        if not (found and found.finished):
            picks.append(whole.variable(min(bound_s, 1e9), binary=True))
            optima_s.append(bound_s)
            continue
        picks.append(whole.variable(0, binary=True))
        optima_s.append(found.bound * scale_s)
        whole.variables += (Variable(cost * scale_s, binary) for cost, binary in model.variables)
        for terms, lower, upper in model.rows:
            moved = {picks[-1] + 1 + key: value for key, value in terms.items()}
            whole.require(moved | {picks[-1]: -upper}, 0 if lower == upper else -math.inf, 0)
    whole.require(dict.fromkeys(picks, 1), 1, 1)
    return whole, min(optima_s)
