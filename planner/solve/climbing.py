"""A local search in the simulator, for plans that the formula sees only roughly.

Those are folded plans, and all plans for a loop that waits for each call. Their time depends on how the work of
several stages interlocks, so each is tried with all the slack that fits: deep windows and long deferral. The winner
then gives back the slack that it does not need.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import stage_windows
from planner.cost.ranges import split_batch
from planner.solve.branch import GAP
from planner.solve.problem import Problem
from planner.solve.ranking import WORTH_MEMORY, Ranking, Scored, usual

STARTS = 4
"""Layouts, each with another order of devices, whose cuts are moved."""
BEHIND = 1.15
"""A layout this much slower than the best is not worth moving."""


class Slack(NamedTuple):
    """What the stages may hold, so that their devices have something to do."""

    depth: float
    """The windows, as a multiple of 1F1B's."""
    lag: int | None
    """The deferral of every stage."""


class Climb:
    """Finds the fastest layout near some given ones, within an effort of its own."""

    def __init__(self, problem: Problem, deadline: float) -> None:
        self._problem, self._ranking = problem, Ranking(problem, deadline)
        # Only the simulator knows of waiting for calls, so such a loop gets more of it.
        self._ranking.effort = self._ranking.effort * (3 if problem.gated else 2) // 4
        self._loosened: dict[Layout, tuple[Scored, Slack]] = {}

    def fastest(self, layouts: Iterable[Layout]) -> Scored | None:
        """The fastest that is found, or the first of `layouts` if that is as good. None if none of them can run."""
        ranking, reserve = self._ranking, self._ranking.effort * 2 / 3
        starts: dict[object, Layout] = {}
        for layout in dict.fromkeys(map(usual, layouts)):
            if starts and (ranking.effort < reserve or ranking.late):
                break
            key = layout.microbatch_size, tuple(stage.devices for stage in layout.stages)
            if self._step_s(layout) < (self._step_s(starts[key]) if key in starts else math.inf):
                starts[key] = layout
        if not starts:
            return None
        first = best = next(layout for layout in self._loosened if self._step_s(layout) < math.inf)
        for layout in sorted(starts.values(), key=self._step_s)[:STARTS]:
            if self._step_s(layout) < self._step_s(best) * BEHIND:
                best = min(best, self._climb(layout), key=self._step_s)
        return self._tightened(best if self._step_s(best) < self._step_s(first) * (1 - WORTH_MEMORY) else first)

    def _slacks(self, layout: Layout) -> list[Slack]:
        """The slacks to try, from the most to none."""
        count = len(layout.stages)
        slacks = [Slack(3, 4 * count), Slack(2, count), Slack(1.5, 2), Slack(1.5, 1), Slack(1, 1), Slack(1, 0)]
        if not self._problem.defers:
            slacks = [slack._replace(lag=None) for slack in slacks]
        return list(dict.fromkeys([*slacks, Slack(1, None), Slack(0, None)]))

    def _with(self, layout: Layout, slack: Slack) -> Layout:
        profile = self._problem.profile
        count, _ = split_batch(profile, layout.microbatch_size)
        depths = list(itertools.accumulate(len(stage.devices) for stage in reversed(layout.stages)))[::-1]
        least = stage_windows(self._problem.setting, layout)
        call = count // profile.calls - 1 if profile.mode == "outputs" else 0
        lag = slack.lag and min(slack.lag, count - 1)
        stages = []
        for stage, depth, window in zip(layout.stages, depths, least, strict=True):
            wanted = min(call + int(slack.depth * depth), count)
            if slack.depth == 1 and profile.mode == "loss":
                wanted = window
            stages.append(stage.model_copy(update={"warmup": wanted if wanted > window else None, "defer": lag}))
        return replace(layout, stages=tuple(stages))

    def _step_s(self, layout: Layout) -> float:
        """The simulated time with the most slack that fits."""
        if layout not in self._loosened:
            tried = ((self._ranking.score(self._with(layout, slack)), slack) for slack in self._slacks(layout))
            never = Scored(math.inf, layout), Slack(0, None)
            self._loosened[layout] = next((pair for pair in tried if pair[0].step_s < math.inf), never)
        return self._loosened[layout][0].step_s

    def _climb(self, best: Layout) -> Layout:
        distance = max(len(self._problem.cuts) // 8, 1)
        while distance and not self._ranking.spent:
            before = best
            for first, last, shift in _moves(len(best.stages), distance):
                moved = self._moved(best, first, last, shift)
                enough_s = self._step_s(best) * (1 - GAP)
                if moved and not self._ranking.spent and self._busiest_s(moved) < enough_s:
                    best = moved if self._step_s(moved) < enough_s else best
            if best is before:
                distance = distance - 1 if distance < 4 else distance // 2
        return best

    def _moved(self, layout: Layout, first: int, last: int, shift: int) -> Layout | None:
        """Shift the starts of a run of stages, which hands work from the stage at its one end to that at the other."""
        cuts = self._problem.cuts
        places = np.searchsorted(cuts, [*(stage.layers[0] for stage in layout.stages), cuts[-1]])
        places[first : last + 1] += shift
        if (np.diff(places) <= 0).any():
            return None
        spans = zip(layout.stages, itertools.pairwise(cuts[places].tolist()), strict=True)
        return replace(layout, stages=tuple(stage.model_copy(update={"layers": span}) for stage, span in spans))

    def _busiest_s(self, layout: Layout) -> float:
        """A time below which no step of the layout can be, found far sooner than by simulating."""
        setting = self._problem.setting
        _, size = split_batch(setting.profile, layout.microbatch_size)
        whole = setting.profile.calls * (setting.profile.batch_size // size)
        until_s: dict[str, float] = {}
        reached_s = 0.0
        for stage in layout.stages:
            if len(stage.devices) == 1:
                name = stage.devices[0]
                table = setting.tables.work(setting.machines[name].kind, size)
                forward_s, backward_s = table[:2, slice(*stage.layers)].sum(axis=1) + table[6, 0]
                until_s[name] = until_s.get(name, reached_s) + (forward_s + backward_s) * whole
                reached_s += forward_s
        return max(until_s.values(), default=0.0)

    def _tightened(self, layout: Layout) -> Scored:
        """The layout with the least slack that keeps its time."""
        (best, slack), ranking = self._loosened[layout], self._ranking
        slacks = self._slacks(layout)[::-1]
        lesser = slacks[: slacks.index(slack)]
        enough_s = best.step_s * (1 + WORTH_MEMORY)
        for field in ("lag", "depth"):
            for value in dict.fromkeys(getattr(other, field) for other in lesser):
                trial = slack._replace(**{field: value})
                if not ranking.late and (scored := ranking.score(self._with(layout, trial))).step_s <= enough_s:
                    best, slack = scored, trial
                    break
        if not ranking.late:
            best = min(ranking.score(self._trimmed(best.layout)), best, key=lambda scored: scored.step_s)
        if len(lesser) < len(slacks) - 1 or not self._problem.defers:
            # Where memory is short, some stages may have room that others lack; and slow links need more depth.
            tuned = Ranking(self._problem, ranking.deadline).tune(layout)
            return tuned if tuned.step_s < best.step_s * (1 - WORTH_MEMORY) else best
        return best

    def _trimmed(self, layout: Layout) -> Layout:
        """Lower each stage's warm-up and deferral to what the simulated step makes use of."""
        step, least = self._ranking.step(layout), stage_windows(self._problem.setting, usual(layout))
        stages = []
        for stage, held, owed, window in zip(layout.stages, step.most_held, step.most_owed, least, strict=True):
            warmup = stage.warmup if len(stage.devices) > 1 else held if held > window else None
            stages.append(stage.model_copy(update={"warmup": warmup, "defer": stage.defer and min(stage.defer, owed)}))
        return replace(layout, stages=tuple(stages))


def _moves(stages: int, distance: int) -> Iterator[tuple[int, int, int]]:
    """The first and last of the cuts to shift, and by how much. Single cuts come first."""
    for length in range(stages - 1):
        for first, shift in itertools.product(range(1, stages - length), (-distance, distance)):
            yield first, first + length, shift
