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
from planner.schedule.topology import Floats, Ints
from planner.solve.backends import Model, Solution, Variable, solve_model
from planner.solve.path_prices import least_steps_s
from planner.solve.problem import Problem
from planner.solve.program import PathProgram
from planner.solve.tuning import BEHIND, CLOSE, Tuner

MOST_DEVICES, MOST_TEAMS, MOST_STAGES, LARGE = 16, 255, 6_000_000, 150_000
KERNEL, WRITTEN = 250, 1500
"""The most stages that the solver gets, and the most that are written, at each micro-batch size."""
COLUMNS, NODES, FEW_COLUMNS = 120, 20, 150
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

    program: PathProgram
    least_s: Floats
    """For each stage, a bound on the plans with it."""
    open_s: float
    """No plan that has not been simulated is below this."""
    bound_s: float | None = None
    """The same for all plans, once the program has been solved without cuts."""
    stuck: bool = False
    exact: bool = False

    def lowest(self, count: int) -> Ints:
        """The stages with the lowest bounds."""
        order = np.argsort(self.least_s, kind="stable")[:count]
        return order[self.least_s[order] <= min(self.program.cutoff_s, 1e29)]

    def written(self) -> tuple[Model, Solution]:
        """The program, or its relaxation if the solver has not finished it. Stages left out cost their lowest bound."""
        program, options = self.program, self.program.problem.options
        chosen = self.lowest(int(WRITTEN * program.problem.patience))
        others_s = np.delete(self.least_s, chosen).min(initial=program.cutoff_s)
        model = program.model(program.with_links(chosen), min(others_s / program.scale_s, 1e3))
        solved = partial(solve_model, backend=options.solver, seconds=max(options.time_limit / 4, 5), nodes=10**5)
        if self.exact and (found := solved(model)).finished:
            return model, found
        return (model := Model([Variable(cost, False) for cost, _ in model.variables], model.rows)), solved(model)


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
        for microbatch_size in sorted(problem.sizes, key=problem.fluid_s):
            # A large program takes seconds to build, so there is none for a size that cannot lower the bound.
            large = [size.open_s for size in sizes if len(size.least_s) > LARGE]
            sizes += filter(None, [self._open(microbatch_size, min(large, default=math.inf))])
        unopened_s = [part.bound_s for part in self.parts]
        self._left = COLUMNS * len(problem.devices) * problem.patience
        while True:
            hopeful = [s for s in sizes if s.open_s < self._wanted_s and (self._left > 0 or s.bound_s is None)]
            hopeful = [size for size in hopeful if not size.stuck]
            if not hopeful or tuner.late:
                break
            self._solve(min(hopeful, key=lambda size: size.open_s))
        self.parts += (Part(min(s.bound_s or s.open_s, s.program.cutoff_s), s) for s in sizes)
        self.finished = min([s.open_s for s in sizes] + unopened_s) >= self._wanted_s

    @property
    def _wanted_s(self) -> float:
        return self._tuner.best.step_s * (1 - CLOSE)

    def _open(self, microbatch_size: int, enough_s: float) -> _Size | None:
        cutoff_s, fluid_s = self._tuner.best.step_s * (1 + MARGIN), self._problem.fluid_s(microbatch_size)
        deadline = self._tuner.deadline if cutoff_s < math.inf else math.inf
        if fluid_s < min(cutoff_s, enough_s):
            with suppress(TimeoutError):
                program = PathProgram(self._problem, microbatch_size, cutoff_s, deadline)
                least_s = least_steps_s(program, KERNEL // 2, deadline)
                return _Size(program, least_s, least_s.min(initial=math.inf))
        self.parts.append(Part(fluid_s))
        return None

    def _solve(self, size: _Size) -> None:
        """Solve once, and simulate what the solver finds. With too many stages, it gets those near the best plans."""
        program, tuner, problem, best = size.program, self._tuner, self._problem, self._tuner.best
        limit_s = min(best.step_s if size.bound_s is None else self._wanted_s, 1e29)
        # A model of a real size is worth a second, where the devices are few enough for the solver to get anywhere.
        effort = problem.patience * (WRITTEN / KERNEL if program.layers >= 10 and program.devices <= 3 else 1)
        most, chosen = int(KERNEL * effort), np.flatnonzero(size.least_s <= limit_s)
        if not (whole := len(chosen) <= most):
            leaders = [each.layout for each in tuner.leaders()[:4] if each.step_s < best.step_s * BEHIND]
            near = [at for layout in leaders for at in program.near(layout, 1) if size.least_s[at] <= limit_s]
            chosen = np.array(list(dict.fromkeys(near))[:most], dtype=np.int64) if leaders else size.lowest(8 * most)
        model = program.model(columns := program.with_links(chosen), min(limit_s / program.scale_s, 1e3))
        if size.bound_s is not None or not whole:
            self._cut(program, columns, model)
        seconds = max((tuner.deadline - time.monotonic()) / 2, 0.1)
        few = len(columns) <= FEW_COLUMNS * (1 + effort) / 2 or best.step_s == math.inf
        found = solve_model(model, problem.options.solver, seconds, int(NODES * effort * (5 if few else 1)))
        self._left -= len(columns) + 10
        if whole:
            size.open_s = max(size.open_s, limit_s if found.bound > 999 else found.bound * program.scale_s * (1 + 1e-9))
            size.bound_s, size.exact = size.bound_s or size.open_s, size.exact if size.bound_s else found.finished
        paths = (columns[np.array(values[: len(columns)]) > 0.5] for values in found.solutions)
        for layout in filter(None, (program.layout(path) for path in paths if len(path))):
            self._improve(layout)
        # A solver that cannot finish is asked again only while its plans are better.
        size.stuck = not (whole and found.finished) and (tuner.best is best or self._left <= 0)

    def _cut(self, program: PathProgram, columns: Ints, model: Model) -> None:
        """Charge each plan its simulated step. None of those is below the limit, so that rules the plan out."""
        for layout in self._tuner.seen:
            if len(at := np.flatnonzero(np.isin(columns, program.near(layout)))) >= len(layout.stages):
                model.require(dict.fromkeys(at.tolist(), 1), upper=len(layout.stages) - 1)  # (12)


def whole_model(parts: list[Part]) -> tuple[Model, float]:
    """One program for all parts, in seconds, and its optimum. A binary variable picks a part."""
    whole, picks, optima_s = Model(), [], []
    for bound_s, size in parts:
        model, found = size.written() if size else (Model(), None)
        if not (size and found and found.finished):
            picks.append(whole.variable(min(bound_s, 1e9), binary=True))
            optima_s.append(bound_s)
            continue
        picks.append(whole.variable(0, binary=True))
        optima_s.append(found.bound * size.program.scale_s)
        whole.variables += (Variable(cost * size.program.scale_s, binary) for cost, binary in model.variables)
        for terms, lower, upper in model.rows:
            moved = {picks[-1] + 1 + key: value for key, value in terms.items()}
            whole.require(moved | {picks[-1]: -upper}, 0 if lower == upper else -math.inf, 0)
    whole.require(dict.fromkeys(picks, 1), 1, 1)
    return whole, min(optima_s)
