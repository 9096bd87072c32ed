"""Finds the windows, deferral and recomputation with which given devices and cuts simulate fastest."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import (
    layout_excess,
    least_recomputation,
    stage_windows,
    thrifty,
    with_recomputed,
    with_windows,
)
from planner.cost.ranges import split_batch
from planner.cost.step import SimulatedStep
from planner.errors import ConfigError
from planner.schedule.topology import Floats
from planner.solve.baselines import actions
from planner.solve.problem import Problem

CLOSE, BEHIND = 0.003, 1.1
"""A gain that is not worth a search, a stage, memory or rounding; and how far behind a plan is still worth tuning."""
ACTIONS_PER_LAYOUT = 100
"""Effort is counted in simulated actions and not in seconds, so that the same input gives the same plan."""
PARTS = (1, 0.7, 0.5, 0.35, 0.25, 0.17, 0.1, 0.05, 0.02, 0)
"""The parts of its slack that a device may have memory for."""

Levels = Counter[tuple[str, ...]]


class Scored(NamedTuple):
    """A layout with its simulated step time."""

    step_s: float
    layout: Layout


class Slack(NamedTuple):
    """What the stages hold, so that their devices have something to do."""

    need: float | None
    """The windows for which layers recompute, as a multiple of what the round trips need. None stands for 1F1B's."""
    reach: float
    """How far memory to spare deepens them. At 1, a stage's forwards fill its first round trip."""
    lag: int | None
    """The most that a stage defers."""
    depth: float = 0
    """In place of `reach`, how far they deepen as a multiple of 1F1B's."""


def bare(problem: Problem, layout: Layout) -> Layout:
    """The layout's devices and cuts alone."""
    teams = [tuple(sorted(stage.devices, key=problem.devices.index)) for stage in layout.stages]
    return problem.layout(teams, [0, *(stage.layers[1] for stage in layout.stages)], layout.microbatch_size) or layout


class Tuner:
    """Simulates layouts, and keeps every result."""

    def __init__(self, problem: Problem, deadline: float) -> None:
        self.problem, self.deadline = problem, deadline
        self.effort, self.longest_s = 0, 0.0
        """The actions played so far, and the time that the longest simulation took."""
        self.best = Scored(math.inf, Layout((), 1))
        self.seen: dict[Layout, Scored] = {}
        """The fastest way found to run each bare layout."""
        self._scores: dict[Layout, float] = {}
        self._known: dict[Layout, float] = {}
        self._short: dict[Layout, set[tuple[str, ...]]] = {}
        self._fastest: tuple[Layout, SimulatedStep] | None = None
        self._loose: set[Layout] = set()
        self._tuned: set[Layout] = set()

    @property
    def late(self) -> bool:
        """Whether there is a plan, and two more simulations could pass the deadline."""
        return self.best.step_s < math.inf and time.monotonic() + 2 * self.longest_s > self.deadline

    def tries(self, layout: Layout) -> int:
        """How many variants of a layout are worth their time. A very long step has none."""
        return 60_000 // actions(self.problem, layout)

    def leaders(self) -> list[Scored]:
        """The best plan for each size and order of devices, the fastest first."""
        orders: dict[object, Scored] = {}
        for scored in sorted(self.seen.values(), key=lambda scored: scored.step_s):
            orders.setdefault((scored.layout.microbatch_size, *(s.devices for s in scored.layout.stages)), scored)
        return [scored for scored in orders.values() if scored.step_s < math.inf]

    def simulate(self, layout: Layout) -> float:
        """Return the simulated step time, whether or not the layout fits; infinite if its devices cannot connect."""
        if layout not in self._known:
            self.effort += actions(self.problem, layout) + ACTIONS_PER_LAYOUT
            began = time.monotonic()
            try:
                step = SimulatedStep(self.problem.setting, layout)
            except ConfigError:
                return math.inf
            self.longest_s, self._known[layout] = max(self.longest_s, time.monotonic() - began), step.step_s
            if self._fastest is None or step.step_s < self._fastest[1].step_s:
                self._fastest = layout, step
        return self._known[layout]

    def step(self, layout: Layout) -> SimulatedStep:
        """Return the layout's whole simulation. Only that of the fastest layout is kept; others are played again."""
        if self._fastest and self._fastest[0] == layout:
            return self._fastest[1]
        return SimulatedStep(self.problem.setting, layout)

    def score(self, layout: Layout, key: Layout | None = None) -> Scored:
        """Simulate a layout as it is. The time is infinite if it does not fit or is not allowed."""
        problem = self.problem
        if layout not in self._scores:
            usable = problem.allows(layout) and not problem.obstacle(layout) and not self._lacking(layout)
            scored = Scored(self.simulate(layout) if usable else math.inf, layout)
            self._scores[layout], key = scored.step_s, key or bare(problem, layout)
            self.seen[key] = min(self.seen.get(key, scored), scored, key=lambda each: each.step_s)
            self.best = min(self.best, scored, key=lambda each: each.step_s)
        return Scored(self._scores[layout], layout)

    def quick(self, layout: Layout) -> Scored:
        """Simulate a bare layout with the likeliest slacks; if that takes recomputation, also with less."""
        self.seen.setdefault(layout, Scored(math.inf, layout))
        if layout not in self._loose and not self.problem.obstacle(layout):
            self._loose.add(layout)
            lag = 4 * len(layout.stages)
            slacks = [Slack(None, 0, lag, 1.5), Slack(1.25, 0, lag)] * layout.folded
            for slack in [*slacks, Slack(1, 1, lag), Slack(0, 1, lag)]:
                if loose := self.loosened(layout, slack):
                    self.score(loose, layout)
                plain = loose and slack.need == 1 and not any(stage.recompute for stage in loose.stages)
                if plain or self.late or (loose and actions(self.problem, layout) > 60_000):
                    break
        return self.seen[layout]

    def like(self, layout: Layout, other: Layout) -> Scored:
        """Simulate a bare layout with another's settings, if it has as many stages and they fit; else as `quick`."""
        if len(layout.stages) == len(other.stages):
            pairs = zip(layout.stages, other.stages, strict=True)
            stages = tuple(own.model_copy(update={"warmup": its.warmup, "defer": its.defer}) for own, its in pairs)
            if fitted := self._fitted(replace(layout, stages=stages)):
                self.score(fitted, layout)
                if not any(stage.recompute for stage in fitted.stages):
                    return self.seen[layout]
        return self.quick(layout)

    def tune(self, layout: Layout) -> Scored:
        """Try a layout as it is, and with each of the usual slacks."""
        key, count = bare(self.problem, layout), len(layout.stages)
        self.score(layout, key)
        if self.quick(key).step_s < math.inf and key not in self._tuned:
            self._tuned.add(key)
            slacks: list[tuple] = [(None, 0, None), (None, 0, 1), (None, 0.3, count), (1.5, 1, count), (1, 1, 0)]
            slacks += [(1, 0.3, 2), (None, 1, None), (None, 0, count, 2), (0.7, 1, 0), (3, 0, 0), (None, 0, 2, 1.5)]
            deep = [(None, 0, 4 * count, 3), (None, 0, 4 * count)] * key.folded
            for slack in [*deep, *slacks, (None, 0, 0)][: self.tries(key)]:
                if not self.late and (loose := self.loosened(key, Slack(*slack))):
                    self.score(loose, key)
            if self.problem.options.schedule is None and count > 1 and self.tries(key) > 1 and not self.late:
                self.score(replace(key, schedule="gpipe"), key)
        return self.seen[key]

    def loosened(self, layout: Layout, slack: Slack) -> Layout | None:
        """The bare layout with as much of that slack as fits."""
        problem, count = self.problem, split_batch(self.problem.profile, layout.microbatch_size)[0]
        if len(layout.stages) == 1 and not problem.gated:
            return self._fitted(layout)
        base = top = stage_windows(problem.setting, layout)
        if problem.schedule == "1f1b" or problem.profile.mode == "outputs":
            needs, fills = self._needs(layout)
            least = 1 if problem.windowed else base[-1]
            if slack.need is not None:
                base = [min(math.ceil(slack.need * need - 0.05) + least - 1, count) for need in needs]
                base = list(accumulate((max(size, least) for size in reversed(base)), max))[::-1]
            depths = np.cumsum([len(stage.devices) for stage in layout.stages][::-1])[::-1] * slack.depth
            deep = (min(math.ceil(size) + least - 1, count) for size in slack.reach * fills + depths)
            top = list(map(max, base, deep))
            top = list(accumulate(reversed(top), max))[::-1]
        if (fitted := self._fitted(with_windows(problem.setting, layout, base))) is None:
            return None
        lag = min(slack.lag, count - 1) if slack.lag is not None and problem.defers else None

        def grown(levels: Levels) -> Layout:
            parts = [PARTS[levels[stage.devices]] for stage in fitted.stages]
            sizes = (low + int(part * (high - low)) for low, high, part in zip(base, top, parts, strict=True))
            lags = [None if lag is None or not part else int(part * lag + 0.5) for part in parts]
            stages = tuple(s.model_copy(update={"defer": own}) for s, own in zip(fitted.stages, lags, strict=True))
            return with_windows(problem.setting, replace(fitted, stages=stages), list(accumulate(sizes, min)))

        return self._thriftiest(grown, Counter({stage.devices: len(PARTS) - 1 for stage in layout.stages}))

    def _needs(self, layout: Layout) -> tuple[Floats, Floats]:
        """The windows that cover each stage's round trip at the pipeline's pace, and at that of its own forwards."""
        setting, net = self.problem.setting, self.problem.setting.network
        size, ranges = split_batch(setting.profile, layout.microbatch_size)[1], setting.ranges(layout)
        loads_s: dict[tuple[str, ...], float] = dict.fromkeys((stage.devices for stage in layout.stages), 1e-12)
        ways_s, forwards_s, links_s = [], [], []
        for at, stage in enumerate(layout.stages):
            works = [ranges.work(setting.machines[name].kind, size) for name in stage.devices]
            times_s = [max(work.forward_s[at] + work.backward_s[at], 1e-12) for work in works]
            loads_s[stage.devices] += (each_s := 1 / sum(1 / seconds for seconds in times_s))
            ways_s.append(max(times_s))
            forwards_s.append(each_s / 3)
        period_s = max(loads_s.values())
        for (one, other), nbytes in zip(pairwise(layout.stages), setting.sent_bytes(layout), strict=True):
            pair = net.index[one.devices[-1]], net.index[other.devices[-1]]
            wire_s = nbytes * size * net.byte_s[pair]
            links_s.append(float(np.nan_to_num(2 * (net.latency_s[pair] + wire_s), posinf=0)))
            period_s = max(period_s, wire_s / len(one.devices) / len(other.devices))
        trips_s = np.cumsum(np.add(ways_s, [*links_s, 0])[::-1])[::-1]
        return trips_s / period_s, (trips_s - ways_s) / forwards_s + [len(stage.devices) for stage in layout.stages]

    def _fitted(self, layout: Layout) -> Layout | None:
        """The layout with no more layers recomputing than its memory demands. A device's earlier stages go first."""
        most: Levels = Counter()
        for stage in layout.stages:
            most[stage.devices] += len(range(*stage.layers)) * (len(self.problem.recomputes) > 1)

        def recomputing(levels: Levels) -> Layout:
            left, stages = levels.copy(), []
            for stage in layout.stages:
                layers = min(left[stage.devices], length := len(range(*stage.layers)))
                left[stage.devices] -= layers
                changes = {"recompute": layers > 0, "recomputed_layers": layers % length or None}
                stages.append(stage.model_copy(update=changes) if most[stage.devices] else stage)
            return replace(layout, stages=tuple(stages))

        fitted = self._thriftiest(recomputing, most)
        # Of the devices that overfill a pool, not all need to recompute.
        return least_recomputation(self.problem.setting, fitted) if fitted and self.problem.pools and +most else fitted

    def _thriftiest(self, build: Callable[[Levels], Layout], most: Levels) -> Layout | None:
        """Bisect for all teams at once on the lowest level at which each fits."""
        fails: Levels = Counter()
        if not (short := self._lacking(layout := build(fails))):
            return layout
        fits = Counter({team: most[team] for team in short})
        while any(fits[team] - fails[team] > 1 for team in fits):
            levels = Counter({team: (fails[team] + fits[team] + 1) // 2 for team in fits})
            short = self._lacking(build(levels))
            for team, level in levels.items():
                (fails if team in short else fits)[team] = level
        while short := self._lacking(layout := build(fits)):
            # A device may be short through another's deep window, or through their common pool.
            raised = [team for team in short if fits[team] < most[team]]
            if not (raised := raised or [team for team in most if fits[team] < most[team]]):
                return None
            fits.update({team: max((most[team] - fits[team]) // 3, 1) for team in raised})
        return layout

    def _lacking(self, layout: Layout) -> set[tuple[str, ...]]:
        """The teams that have too little memory."""
        if layout not in self._short:
            self.effort += 8 * sum(len(stage.devices) for stage in layout.stages)
            over, machines = layout_excess(self.problem.setting, layout), self.problem.setting.machines
            names = {n for n in layout.devices if over.keys() & {n, machines[n].pool, f"the host of {n}"}}
            self._short[layout] = {stage.devices for stage in layout.stages if names.intersection(stage.devices)}
        return self._short[layout]

    def polish(self, best: Scored, until: float) -> None:
        """Change one stage's settings at a time while that helps, up to a total effort."""
        key, before = bare(self.problem, best.layout), None
        while best is not before:
            before = best
            for index in range(len(key.stages)):
                for changed in self._changes(best.layout, index):
                    if self.effort > until or self.late:
                        return
                    scored = self.score(changed or best.layout, key)
                    best = scored if scored.step_s < best.step_s * (1 - 1e-9) else best

    def _changes(self, layout: Layout, index: int) -> Iterator[Layout | None]:
        problem, stage = self.problem, layout.stages[index]
        optional = len(problem.recomputes) > 1
        for layers in {0, len(stage.recomputed) - 1} if optional and stage.recompute else ():
            # Another stage of the device, or of its pool, may recompute more cheaply.
            yield least_recomputation(problem.setting, with_recomputed(thrifty(layout), index, layers))
        sizes, count = stage_windows(problem.setting, layout), split_batch(problem.profile, layout.microbatch_size)[0]
        for size in (*(sizes[index] + steps * max(sizes[index] // 4, 1) for steps in (1, -1, 2, -2)), count):
            if 0 < size <= count and (len(sizes) > 1 or problem.gated):
                moved = [*sizes[:index], size, *(min(own, size) for own in sizes[index + 1 :])]
                yield (fitted := self._fitted(other := with_windows(problem.setting, layout, moved)))
                if optional and fitted and fitted.stages[index].recompute:
                    yield least_recomputation(problem.setting, with_recomputed(thrifty(other), index, 0))
        if problem.defers and not index:
            stages = tuple(each.model_copy(update={"defer": each.defer or 0}) for each in layout.stages)
            yield self._fitted(replace(layout, stages=stages))
        lags = [None, 0, 1, min(2 * (stage.defer or 0) + 2, count)] if problem.defers else []
        changes: list[dict[str, object]] = [{"defer": lag} for lag in lags if lag != stage.defer]
        if len(stage.devices) > 1 and problem.row_shares(layout.microbatch_size) == 1:
            kinds = [problem.setting.machines[name].kind for name in stage.devices]
            times_s = [problem.layer_s(kind, layout.microbatch_size)[slice(*stage.layers)].sum() for kind in kinds]
            changes += [{"shares": None}, {"shares": tuple(float(f"{1 / max(s, 1e-9):.4g}") for s in times_s)}]
            changes += [{"devices": stage.devices[::-1], "shares": stage.shares and stage.shares[::-1]}]
        yield from (self._fitted(layout.changed(index, **change)) for change in changes)

    def chosen(self, ceiling_s: float = math.inf) -> Scored:
        """Of the plans as good as the best, and not above the ceiling, that with the fewest stages and least slack."""
        setting, enough_s = self.problem.setting, max(min(self.best.step_s * (1 + CLOSE), ceiling_s), self.best.step_s)

        def plainness(layout: Layout) -> tuple[float, ...]:
            slack = sum((s.warmup or 0) + (s.defer or 0) + (s.defer is not None) for s in layout.stages)
            return len(layout.stages), len(layout.devices), layout.schedule != self.problem.schedule, slack

        def plainest() -> Layout:
            return min((layout for layout, step_s in self._scores.items() if step_s <= enough_s), key=plainness)

        self.tune(plainest())
        if plainness(layout := plainest())[-1] and self.tries(layout) and not self.late:
            step, sizes = self.step(layout), stage_windows(setting, layout)
            held = np.where([len(stage.devices) > 1 for stage in layout.stages], sizes, step.most_held).tolist()
            owed = zip(layout.stages, step.most_owed, strict=True)
            stages = tuple(s.model_copy(update={"defer": s.defer and min(s.defer, most)}) for s, most in owed)
            self.score(with_windows(setting, replace(layout, stages=stages), list(accumulate(held[::-1], max))[::-1]))
        scored = self.score(self.problem.in_order(layout := plainest()))
        return self.uncompressed(scored if scored.step_s <= enough_s else self.score(layout))

    def uncompressed(self, best: Scored) -> Scored:
        """Take compression off each cut where it saves too little time."""
        enough_s = best.step_s * (1 + CLOSE)
        for index, stage in enumerate(best.layout.stages):
            if stage.compress and not self.late:
                scored = self.score(best.layout.changed(index, compress=None))
                best = scored if scored.step_s <= enough_s else best
        return best
