"""Corrects a plan's profile by what its first steps show.

The first step tells how many calls overlap, and whether the loop reads their losses. The next four tell the times, as
do four more whenever a device's speed has changed for good.
"""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from planner.cost.correction import corrected, lengthened, predicted_anew, slowdowns
from planner.driver.replanning.events import ProfileCorrected, same_placement
from planner.spec.plan import Plan
from planner.spec.timeline import Timeline

if TYPE_CHECKING:
    from planner.driver.replanning.replanner import Replanner

_TIMED_STEPS = 4
_MAX_MOVES = 3
_ALIKE = 0.9
"""The share of a step's calls that must be like the one before, for a plan to count on merging them."""


@dataclass
class _LoopStep:
    """What the loop did between two steps of the optimizer."""

    calls: int = 0
    together: int = 1
    """The most calls that overlapped."""
    run: int = 0
    alike: int = 0
    """How many calls were like the one before them."""
    gaps_s: list[float] = field(default_factory=list)
    """From each reading of a loss to the next call."""
    began_s: float = 0.0


class StepMonitor:
    """Watches the steps under each plan that the solver made, and raises `ProfileCorrected`."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._step, self._steps, self._moves = _LoopStep(), 0, 0
        self._seen: list[tuple[_LoopStep, Timeline | None]] = []
        self._event: ProfileCorrected | None = None
        """The event that is raised before each step, until the job has lasted long enough for it to pay."""
        self._overhead_s = 0.0

    def call_begins(self, job: Replanner, *, trains: bool) -> None:
        """Note a call, and before the first of a step, act on the last."""
        if job.driver.recorder.steps != self._steps:
            self._end_step(job)
        step, calls, now_s = self._step, job.driver.calls, time.perf_counter()
        step.calls += 1
        if trains:
            step.run = step.run + 1 if calls.accumulating else 1
            step.together = max(step.together, step.run)
            step.gaps_s += [now_s - calls.waited_at_s] * (step.run > 1 and calls.waited_at_s > step.began_s)
            step.began_s = now_s

    def _end_step(self, job: Replanner) -> None:
        step, self._step, self._steps = self._step, _LoopStep(), job.driver.recorder.steps
        step.alike, job.driver.calls.alike = job.driver.calls.alike, 0
        if job.claim.plan is not self._plan:
            self._plan, self._seen, self._event = job.claim.plan, [], None
        drift = job.driver.recorder.drift
        if drift.changed:
            self._seen, self._moves, drift.changed = self._seen[:1], 0, False
        drift.adapts = alone = not job.neighbours()
        if step.calls and len(self._seen) <= _TIMED_STEPS:
            self._learn(job, step)
        if self._event and alone and self._moves < _MAX_MOVES and job.on(self._event):
            self._event = None
            if same_placement(job.claim.plan, self._plan):
                self._plan = job.claim.plan
            else:
                self._moves += 1

    def _learn(self, job: Replanner, step: _LoopStep) -> None:
        plan, recorder = job.claim.plan, job.driver.recorder
        whole = self._seen and step.calls == plan.profile.calls_per_step and recorder.timed_plan is plan
        self._seen.append((step, recorder.timeline() if whole else None))
        if 1 < len(self._seen) <= _TIMED_STEPS:
            return
        usual = sorted((each for each, _ in self._seen), key=lambda each: each.together)[len(self._seen) // 2]
        reads = 2 * len(usual.gaps_s) >= usual.together
        loop = {
            "calls_per_step": plan.options.calls_per_step or usual.together,
            "reads_loss": reads,
            "calls_alike": plan.profile.times_merged_calls and 0 < _ALIKE * (usual.together - 1) <= usual.alike,
            "driver_s_per_call": statistics.median(usual.gaps_s) if reads else 0,
        }
        timed = [timeline for _, timeline in self._seen if timeline]
        if not timed and all(loop[name] == getattr(plan.profile, name) for name in loop.keys() - {"driver_s_per_call"}):
            return
        factors = slowdowns(plan, timed) if timed else {}
        own, alone = (
            corrected(plan, profile, factors).model_copy(update=loop)
            for profile in (plan.profile, job.claim.demand.profile)
        )
        amended = predicted_anew(plan, own)
        if timed:  # The rest is what no profile has: the loop's own time, snapshots, and noise that makes stages wait.
            self._overhead_s = statistics.median(timeline.step_s for timeline in timed) - amended.predicted.step_s
        self._plan, self._event = lengthened(amended, self._overhead_s), ProfileCorrected(self._overhead_s)
        job.amend(self._plan, alone)
