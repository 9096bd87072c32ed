"""The local search over devices, their order and the cuts: first by the estimate, then in the simulator."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from planner.cost.layout import Layout
from planner.schedule.topology import Ints, spanning_order
from planner.solve.estimate import Estimate, Sketches
from planner.solve.problem import Problem
from planner.solve.tuning import BEHIND, CLOSE, Tuner, bare

MOST_DEVICES = 16
"""Beyond this, only the cuts of given plans are moved."""
CAUTIONS, NEIGHBOURS = (0.0, 0.3, 0.7, 1.0), 40
HEAT = 0.01
"""How much worse a neighbour may be that a climber moves to at first, to get past local optima."""


class LocalSearch:
    """Moves layers between stages, and adds, drops and swaps devices. Its random numbers have a fixed seed."""

    def __init__(self, problem: Problem, known: Sequence[Layout] = ()) -> None:
        """The teams are the lone devices, and those of the `known` layouts."""
        self._problem, self._random = problem, np.random.default_rng(0)
        self._known = [bare(problem, layout) for layout in known]
        self.few = len(problem.devices) <= MOST_DEVICES
        self._slots = min(len(problem.devices) * problem.stack, len(problem.profile.layers)) * self.few + 1
        lone: list[tuple[str, ...]] = [(name,) for name in problem.devices if self.few]
        self._teams = list(dict.fromkeys([*lone, *(s.devices for each in self._known for s in each.stages)]))
        self._estimate = Estimate(problem, self._teams)

    def _sketches(self, layouts: Sequence[Layout]) -> Sketches:
        teams = list(dict.fromkeys([*self._teams, *(stage.devices for layout in layouts for stage in layout.stages)]))
        if teams != self._teams:
            self._teams, self._estimate = teams, Estimate(self._problem, teams)
        self._slots = max(self._slots, *(len(layout.stages) for layout in layouts))
        order, lengths = np.zeros((2, len(layouts), self._slots), dtype=np.int64)
        for row, layout in enumerate(layouts):
            for at, stage in enumerate(layout.stages):
                order[row, at], lengths[row, at] = teams.index(stage.devices), len(range(*stage.layers))
        return Sketches(np.array([self._problem.sizes.index(each.microbatch_size) for each in layouts]), order, lengths)

    def _layout(self, plans: Sketches, row: int) -> Layout | None:
        size, teams, lengths = (column[row] for column in plans)
        names = [self._teams[team] for team in teams[lengths > 0]]
        return self._problem.layout(names, [0, *lengths[lengths > 0].cumsum().tolist()], self._problem.sizes[size])

    def _balanced(self, plans: Sketches) -> Ints:
        """Lengths that give each team work by its speed, which its stages share as before."""
        size, teams, lengths = plans
        times = self._estimate.table[..., :2].sum(axis=3)
        done = times[0, 0] + np.arange(times.shape[2]) * (1e-12 + 1e-6 * times[0, 0, -1])
        work = np.diff(done[lengths.cumsum(axis=1)], axis=1, prepend=0)
        whole = ((teams[:, :, None] == teams[:, None]) * work[:, None]).sum(axis=2)
        parts = (work / np.maximum(whole, 1e-30) / (times[size[:, None], teams, -1] + 1e-30)).cumsum(axis=1)
        ends = np.interp(parts / parts[:, -1:] * done[-1], done, np.arange(len(done))).round().astype(np.int64)
        return np.diff(ends, axis=1, prepend=0)

    def _moved(self, plans: Sketches, reshaping: float, rigid: np.ndarray | bool = False) -> Sketches:
        """A random neighbour of each plan. So large a part of them get other devices, or another order or size.

        A `rigid` plan keeps its shape: its devices only swap all their stages.
        """
        (size, teams, lengths), random = (column.copy() for column in plans), self._random
        every, stages = np.arange(len(size)), (lengths > 0).sum(axis=1)
        (one, giver), _ = ends = random.integers(stages, size=(2, 2, len(size)))
        # A move between distant stages shifts every cut between them, so most go to a neighbour.
        beside = (ends[0] + random.choice([-1, 1], ends[0].shape)) % stages
        other, taker = np.where(random.random(beside.shape) < 0.7, beside, ends[1])
        kind = np.where(random.random(len(size)) < reshaping, random.integers(1, 8 - 5 * rigid, len(size)), 0)
        team, old = random.integers(len(self._teams), size=len(size)), teams[every, one]
        places = np.tile(np.arange(teams.shape[1], dtype=float), (len(size), 1))
        amount = np.where(random.random(len(size)) < 0.6, 1, random.integers(1, lengths[every, one] + 1))
        swapped = np.where(teams == old[:, None], team[:, None], np.where(teams == team[:, None], old[:, None], teams))
        teams = np.where((kind <= 2)[:, None] & (kind > 0)[:, None], swapped, teams)
        teams[every, one] = np.where(kind == 3, team, teams[every, one])
        added = (kind == 4) & (lengths[:, -1] == 0)
        other[added], teams[added, -1] = teams.shape[1] - 1, team[added]
        places[added, -1] = random.integers(stages + 1)[added] - 0.5
        places[every, one] = np.where(kind == 5, other + random.choice([-0.5, 0.5], len(size)), places[every, one])
        size = np.where(kind == 7, random.integers(len(self._problem.sizes), size=len(size)), size)
        amount = np.where(kind == 6, lengths[every, one], amount * ((kind == 0) | added))
        lengths[every, one] -= amount
        lengths[every, other] += amount
        # A second small move gets past plans in which two devices are the busiest.
        amount = (random.random(len(size)) < 0.4) & (lengths[every, giver] > 1)
        lengths[every, giver] -= amount
        lengths[every, taker] += amount
        plans = self._tidied(Sketches(size, teams, lengths), places)
        anew = (kind > 0) & (kind < 7) & (random.random(len(size)) < 0.6)
        return self._tidied(plans._replace(lengths=np.where(anew[:, None], self._balanced(plans), plans.lengths)))

    def _tidied(self, plans: Sketches, places: np.ndarray | int = 0) -> Sketches:
        """Sort the stages by their places, join those of one team in a row, and put the empty ones last."""
        size, teams, lengths = plans
        for joining in (not self._problem.repeats, False):
            order = np.arange(len(size))[:, None], np.argsort(places + (lengths == 0) * 1e6, axis=1, kind="stable")
            teams, lengths, places = teams[order], lengths[order], 0
            if not joining:
                break
            ends, joined = lengths.cumsum(axis=1), (teams[:, :-1] == teams[:, 1:]) & (lengths[:, 1:] > 0)
            ends[:, :-1][joined] = 0
            lengths = np.diff(np.maximum.accumulate(ends, axis=1), axis=1, prepend=0)
        return Sketches(size, teams * (lengths > 0), lengths)

    def _starts(self) -> Sketches:
        """The known plans, and chains, Vs, loops and rounds: by speed and by links, each way, and as the known ones."""
        problem, layers = self._problem, len(self._problem.profile.layers)
        fastest = np.argsort([-problem.speed(n, problem.sizes[0]) for n in problem.devices], kind="stable").tolist()
        shapes = [pinned] if (pinned := [*map(problem.devices.index, problem.pinned_order)]) else []
        nearest = [fastest[at] for at in spanning_order(self._estimate.links[np.ix_(fastest, fastest)][..., 1])[0]]
        orders = [fastest, fastest[::-1], nearest, nearest[::-1]]
        orders += ([*map(problem.devices.index, layout.devices)] for layout in self._known[:1])
        for order in orders:
            shapes += [order, *([order + order[-2::-1], order + order[:1], order * problem.stack] * problem.folds)]
        shapes = [list(shape) for shape in dict.fromkeys(tuple(s[: problem.options.stages or layers]) for s in shapes)]
        teams, lengths = np.zeros((2, len(shapes), self._slots), dtype=np.int64)
        for row, shape in enumerate(shapes):
            teams[row, : len(shape)] = shape
            lengths[row, : len(shape)] = np.diff(np.linspace(0, layers, len(shape) + 1).round())
        size, rows = np.divmod(np.arange(len(problem.sizes) * len(shapes)), len(shapes))
        plans = Sketches(size, teams[rows], lengths[rows])
        if not (problem.options.stages or pinned):
            plans = plans._replace(lengths=self._balanced(plans))
        parts = [self._tidied(plans), *([self._sketches(self._known[:4])] if self._known else [])]
        return Sketches(*map(np.concatenate, zip(*parts, strict=True)))

    def guesses(self, tuner: Tuner) -> list[Layout]:
        """Plans that the estimate finds good, the best first. The worse climbers of each family drop out."""
        if not self.few:
            return []
        problem, plans = self._problem, (starts := self._starts())
        caution, plans = np.repeat(CAUTIONS, len(plans.size)), plans.take(np.tile(range(len(plans.size)), 4))
        scores = self._estimate(plans, caution)
        rounds = int(np.clip(len(problem.devices) * len(problem.profile.layers) ** 0.5 / 3, 4, 24))
        for part, most in ((0.5, 6), (1, 3), (max(2, rounds - 19), 2)):
            back = np.take_along_axis(plans.teams, (plans.lengths > 0).sum(axis=1, keepdims=True) - [1, 2], axis=1)
            shape = (back == plans.teams[:, :2]).cumprod(axis=1).sum(axis=1)  # Vs, loops and the rest.
            # The estimate flatters all folds but Vs, so the most cautious climbers have those, and keep their shapes.
            family = np.where(caution < 1, caution + shape, np.where(shape == 2, 3 + plans.teams[:, 0] % 4, -1))
            ranks = [np.flatnonzero(family == each) for each in sorted(set(family) - {-1})]
            keep = np.concatenate([rows[np.argsort(scores[rows], kind="stable")[:most]] for rows in ranks])
            plans, caution, scores = plans.take(keep), caution[keep], scores[keep]
            for heat in np.linspace(HEAT, -HEAT / 4, 0 if tuner.late else math.ceil(part * rounds)).clip(0):
                rows = np.repeat(np.arange(len(scores)), each := min(NEIGHBOURS, 6 * rounds) * 3 // (2 * most) + 3)
                moved = self._moved(plans.take(rows), 0.5, caution[rows] == 1)
                guessed = self._estimate(moved, caution[rows])
                best = guessed.reshape(-1, each).argmin(axis=1) + np.arange(len(scores)) * each
                taken = guessed[best] < scores * (1 + heat)
                for column, new in zip((*plans, scores), (*moved, guessed), strict=True):
                    column[taken] = new[best[taken]]
        # The estimate can mislead the climbers, so the best starts with the most stages stay in the running.
        even = np.lexsort((self._estimate(starts, CAUTIONS[1]), -(starts.lengths > 0).sum(axis=1)))[: rounds // 6 + 2]
        order = np.argsort(self._estimate(plans, CAUTIONS[1]), kind="stable")
        found = [self._layout(plans, row) for row in (*np.lexsort((scores, caution < 1))[:4], *order)]
        return list(dict.fromkeys(filter(None, [*found[:6], *(self._layout(starts, row) for row in even), *found])))

    def climb(self, tuner: Tuner, until: float, stages: float = math.inf) -> None:
        """Simulate promising neighbours of the best plans with at most so many stages, up to a total effort."""
        spent: set[Layout] = set()
        while tuner.effort < until and not tuner.late:
            leaders = [s for s in tuner.leaders() if len(s.layout.stages) <= stages][:4]
            leaders = [s for s in leaders if s.step_s < tuner.best.step_s * BEHIND and tuner.tries(s.layout) > 1]
            if not (start := next((s for s in leaders if bare(self._problem, s.layout) not in spent), None)):
                return
            spent.add(key := bare(self._problem, start.layout))
            own = self._sketches([key])
            moved = self._moved(own.take(np.zeros(min(NEIGHBOURS * len(key.stages), 400), dtype=int)), 0.3 * self.few)
            moved = moved.take(np.unique(np.column_stack(moved), axis=0, return_index=True)[1])
            hopeful, guessed = self._estimate(moved, 0.0), self._estimate(moved, CAUTIONS[1])
            ratio = self._estimate(own, 0.0)[0] / start.step_s
            wanted_s = tuner.best.step_s * max(ratio, 1) * 1.02
            # The further off the estimate is here, the less its order counts.
            guessed *= 1 + abs(1 - ratio) * self._random.random(len(guessed))
            step_s, tries = start.step_s, 3 * len(key.stages) + 2
            for row in np.argsort(guessed, kind="stable"):
                if not tries or tuner.effort > until or tuner.late:
                    break
                if hopeful[row] < wanted_s and (layout := self._layout(moved, row)) and layout not in tuner.seen:
                    tries -= 1
                    if tuner.like(layout, start.layout).step_s < step_s * (1 - CLOSE / 10):
                        break
