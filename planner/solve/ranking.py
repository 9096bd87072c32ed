"""The simulator's turn: it sets each candidate's warm-up and deferral, nudges its cuts, and picks the plan."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from planner.cost.layout import Layout
from planner.cost.memory import least_recomputation
from planner.cost.ranges import split_batch
from planner.cost.step import SimulatedStep
from planner.errors import ConfigError
from planner.solve.baselines import actions
from planner.solve.branch import GAP, Candidate
from planner.solve.deferral import deferring, mirrored
from planner.solve.problem import Problem
from planner.solve.warmup import deepened

WORTH_IT = 0.02
"""The simulated gain for which a proved optimum is given up. Predictions are not finer than this."""
WORTH_MEMORY = 0.005
"""The gain for which more micro-batches are held in flight."""
ACTIONS_PER_DEVICE, MOST_ACTIONS, ACTIONS_PER_LAYOUT = 8_000, 160_000, 120
"""The effort is counted in simulated actions and not in seconds, so that the same input gives the same plan."""


class Scored(NamedTuple):
    """A layout with its simulated step time."""

    step_s: float
    layout: Layout


def usual(layout: Layout) -> Layout:
    """The layout with 1F1B's own warm-up, and no deferral."""
    stages = tuple(stage.model_copy(update={"warmup": None, "defer": None}) for stage in layout.stages)
    return replace(layout, stages=stages)


class Ranking:
    """Simulates and improves layouts, within a budget of simulated actions and a deadline."""

    def __init__(self, problem: Problem, deadline: float) -> None:
        self.problem, self.deadline = problem, deadline
        self.effort = min(ACTIONS_PER_DEVICE * max(len(problem.devices), 4), MOST_ACTIONS)
        self.longest_s = 0.0
        """The time that the longest simulation took."""
        self._usable: dict[Layout, bool] = {}
        self._known: dict[Layout, float] = {}
        self._busiest_s: dict[Layout, float] = {}
        self._fastest: tuple[Layout, SimulatedStep] | None = None
        self._tuned: dict[Layout, Scored] = {}

    @property
    def spent(self) -> bool:
        """Whether the budget or the time has run out."""
        return self.effort <= 0 or self.late

    @property
    def late(self) -> bool:
        """Whether two more simulations could pass the deadline."""
        return time.monotonic() + 2 * self.longest_s > self.deadline

    def choose(self, candidates: Sequence[Candidate], plain: Sequence[Scored], others: Sequence[Scored]) -> Scored:
        """Take the best by the objective unless another is clearly faster, or one of the `plain` is faster at all."""
        reserve = self.effort / 3
        tuned = [self.tune(candidates[0].layout)]
        for candidate in candidates[1:]:
            if self.effort > reserve and not self.spent and candidate.value_s < min(t.step_s for t in tuned) * 1.15:
                tuned.append(self.tune(candidate.layout))
        ties = sum(candidate.value_s <= candidates[0].value_s * (1 + GAP) for candidate in candidates)
        best = min(tuned[:ties], key=lambda scored: (float(f"{scored.step_s:.9g}"), len(scored.layout.devices)))
        if self.problem.options.objective == "bottleneck":
            return best
        best, rivals = self.lightened(best), [*tuned, *plain, *others]
        rivals += [self.lightened(scored) for scored in rivals if not self.late]
        rival = self._nudge(min(rivals, key=lambda scored: scored.step_s))
        if self.problem.defers and len(rival.layout.stages) > 1:
            trials = [self.tune(layout) for layout in self._alternatives(usual(rival.layout)) if not self.spent]
            rival = min([rival, *map(self._nudge, trials)], key=lambda scored: scored.step_s)
        if rival.step_s < best.step_s * (1 - WORTH_IT) or any(other.step_s < best.step_s for other in plain):
            return rival
        return best

    def _alternatives(self, layout: Layout) -> list[Layout]:
        """Deferring shortens the bubble, so a larger micro-batch or the opposite order may pay after all."""
        larger = [size for size in self.problem.sizes if size > layout.microbatch_size][:1]
        orders = [layout, *filter(None, [mirrored(self.problem, layout)])]
        sizes = [layout.microbatch_size, *larger]
        return [replace(order, microbatch_size=size) for order in orders for size in sizes]

    def score(self, layout: Layout) -> Scored:
        """Simulate a layout. The time is infinite if it does not fit or is not allowed."""
        if layout not in self._usable:
            self.effort -= ACTIONS_PER_LAYOUT
            self._usable[layout] = self.problem.allows(layout) and self.problem.fits(layout)
        return Scored(self.simulate(layout) if self._usable[layout] else math.inf, layout)

    def simulate(self, layout: Layout) -> float:
        """Return the simulated step time, whether or not the layout fits; infinite if its devices cannot connect."""
        if layout not in self._known:
            self.effort -= actions(self.problem, layout)
            began = time.monotonic()
            try:
                step = SimulatedStep(self.problem.setting, layout)
            except ConfigError:
                # A moved cut can bring a tied weight to a device that cannot reach its other holders.
                return math.inf
            self.longest_s = max(self.longest_s, time.monotonic() - began)
            self._known[layout], self._busiest_s[layout] = step.step_s, max(step.busy_s.values())
            if self._fastest is None or step.step_s < self._fastest[1].step_s:
                self._fastest = layout, step
        return self._known[layout]

    def step(self, layout: Layout) -> SimulatedStep:
        """Return the layout's whole simulation. Only that of the fastest layout is kept; others are played again."""
        if self._fastest and self._fastest[0] == layout:
            return self._fastest[1]
        return SimulatedStep(self.problem.setting, layout)

    def tune(self, layout: Layout) -> Scored:
        """Deepen the warm-up where that hides transfers, or go over to GPipe; and defer where that fills the bubble."""
        if layout not in self._tuned:
            best = self.score(layout)
            if any(stage.warmup for stage in layout.stages):
                if best.step_s == math.inf or not self.spent:
                    other = self.tune(usual(layout))
                    best = other if other.step_s <= best.step_s else best
            elif self.problem.windowed and len(layout.stages) > 1 and best.step_s < math.inf:
                best = self._deepen(best)
            if len(layout.stages) > 1 and best.step_s < math.inf and self.problem.defers:
                best = self._defer(best)
            self._tuned[layout] = best
        return self._tuned[layout]

    def _deepen(self, best: Scored) -> Scored:
        setting, layout = self.problem.setting, best.layout
        period_s = self._busiest_s[layout] / split_batch(setting.profile, layout.microbatch_size)[0]
        for spare in (0, 1, 3):
            before_s = best.step_s
            trials = map(self.score, deepened(setting, layout, period_s, spare))
            scored = next((trial for trial in trials if trial.step_s < math.inf), best)
            if scored.step_s < best.step_s * (1 - WORTH_MEMORY):
                best = scored
            if self.spent or (spare and best.step_s == before_s):
                break
        if self.problem.options.schedule is None and not self.spent:
            scored = self.score(replace(layout, schedule="gpipe"))
            if scored.step_s < best.step_s * (1 - WORTH_MEMORY):
                return scored
        return best

    def _defer(self, best: Scored) -> Scored:
        for layouts in deferring(self.problem.setting, best.layout):
            # Each list ends with those that need less memory.
            trials = (self.score(layout) for layout in layouts if not self.spent)
            scored = next((trial for trial in trials if trial.step_s < math.inf), best)
            if scored.step_s < best.step_s * (1 - WORTH_MEMORY):
                best = scored
        return best

    def lightened(self, best: Scored) -> Scored:
        """Have only as many layers of each stage recompute as its memory demands."""
        if len(self.problem.recomputes) == 1 or best.step_s == math.inf:
            return best
        scored = self.score(least_recomputation(self.problem.setting, best.layout))
        return scored if scored.step_s <= best.step_s else best

    def uncompressed(self, best: Scored) -> Scored:
        """Take compression off each cut where it saves too little time."""
        enough_s = best.step_s * (1 + WORTH_IT)
        for index, stage in enumerate(best.layout.stages):
            if stage.compress and not self.late:
                stages = list(best.layout.stages)
                stages[index] = stage.model_copy(update={"compress": None})
                scored = self.score(replace(best.layout, stages=tuple(stages)))
                best = scored if scored.step_s <= enough_s else best
        return best

    def _nudge(self, best: Scored) -> Scored:
        """Move one cut at a time while that helps. The formula does not see which waits a schedule hides."""
        cuts = self.problem.cuts.tolist()
        distance = max(len(cuts) // (8 * len(best.layout.stages)), 1)
        while distance and not self.spent:
            before_s = best.step_s
            for index in range(1, len(best.layout.stages)):
                for shift in (-distance, distance):
                    stages = list(best.layout.stages)
                    (start, cut), end = stages[index - 1].layers, stages[index].layers[1]
                    at = (cuts.index(cut) if cut in cuts else 0) + shift
                    if 0 < at < len(cuts) and start < cuts[at] < end and not self.spent:
                        stages[index - 1] = stages[index - 1].model_copy(update={"layers": (start, cuts[at])})
                        stages[index] = stages[index].model_copy(update={"layers": (cuts[at], end)})
                        scored = self.score(replace(best.layout, stages=tuple(stages)))
                        if scored.step_s < best.step_s * (1 - GAP):
                            best = scored
            if best.step_s == before_s:
                distance //= 2
        return best
