"""Corrects a plan by what its first steps show, and exchanges it for a better one when that pays.

The first step tells how many calls overlap, and whether the loop reads their losses. The next four tell the times, as
do four more whenever a device's speed has changed for good.
"""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from planner.cost.correction import corrected, lengthened, predicted_anew, slowdowns
from planner.errors import PlannerError
from planner.frontend.job import JobState
from planner.spec.plan import Plan
from planner.spec.profile import Profile
from planner.spec.timeline import Timeline

logger = logging.getLogger(__name__)

_TIMED_STEPS = 4
_LEAST_GAIN = 0.03
_LIKELY_GAIN = 0.3
"""Solving is put off until such a gain would pay for a move."""
_STEPS_TO_COME = 100
"""Or as many as have been taken, if those are more."""
_MAX_MOVES = 3
_TIME_LIMIT_S = 10.0


@dataclass
class _Step:
    """What the loop did between two steps of the optimizer."""

    calls: int = 0
    together: int = 1
    """The most calls that overlapped."""
    run: int = 0
    gaps_s: list[float] = field(default_factory=list)
    """From each reading of a loss to the next call."""
    began_s: float = 0.0


def pays(now_s: float, better_s: float, steps: float, setup_s: float) -> bool:
    """Whether a shorter step is worth a move, in a job that has taken so many steps."""
    gain_s = now_s - better_s
    return gain_s > _LEAST_GAIN * now_s and gain_s * max(_STEPS_TO_COME, steps) > setup_s


def _placement(plan: Plan) -> object:
    """What decides where each weight is."""
    shares = {name: each.share for name, each in plan.profile.offloaded.items()}
    return plan.profile.form, shares, [(stage.devices, stage.layers) for stage in plan.stages]


class Tuner:
    """Watches the steps under each plan that the solver made."""

    def __init__(self, job: JobState, snapshot: Callable[[], None]) -> None:
        self._job, self._driver, self._snapshot = job, job.driver, snapshot
        self._plan: Plan | None = None
        self._step, self._steps, self._moves = _Step(), 0, 0
        self._seen: list[tuple[_Step, Timeline | None]] = []
        self._unsolved = False
        """Whether the profile has changed since the solver last saw it."""
        self._better: Plan | None = None
        self._rest_s = 0.0
        """By how much the measured step is longer than the simulated one."""

    def call_begins(self, *, trains: bool) -> None:
        """Note a call, and before the first of a step, act on the last."""
        driver = self._driver
        if self._job.options.plan is not None or driver.plan is None or driver.plan.profile.mode == "inference":
            return
        if driver.recorder.steps != self._steps:
            step, self._step, self._steps = self._step, _Step(), driver.recorder.steps
            if driver.plan is not self._plan:
                self._plan, self._seen, self._unsolved, self._better = driver.plan, [], False, None
            drift = driver.recorder.drift
            if drift.changed:
                self._seen, self._moves, drift.changed = self._seen[:1], 0, False
            drift.adapts = not driver.share.company()
            if step.calls and len(self._seen) <= _TIMED_STEPS:
                self._learn(step)
            self._improve()
        step, overlap, now_s = self._step, driver.overlap, time.perf_counter()
        step.calls += 1
        if trains:
            step.run = step.run + 1 if overlap.unsettled else 1
            step.together = max(step.together, step.run)
            step.gaps_s += [now_s - overlap.waited_at_s] * (step.run > 1 and overlap.waited_at_s > step.began_s)
            step.began_s = now_s

    def _learn(self, step: _Step) -> None:
        plan, recorder = self._plan, self._driver.recorder
        assert plan is not None
        whole = self._seen and step.calls == plan.profile.calls_per_step and recorder.timed_plan is plan
        self._seen.append((step, recorder.timeline() if whole else None))
        if 1 < len(self._seen) <= _TIMED_STEPS:
            return
        usual = sorted((each for each, _ in self._seen), key=lambda each: each.together)[len(self._seen) // 2]
        reads = 2 * len(usual.gaps_s) >= usual.together
        loop = {
            "calls_per_step": plan.options.calls_per_step or usual.together,
            "reads_loss": reads,
            "driver_s_per_call": statistics.median(usual.gaps_s) if reads else 0,
        }
        timed = [timeline for _, timeline in self._seen if timeline]
        if not timed and (loop["calls_per_step"], reads) == (plan.profile.calls_per_step, plan.profile.reads_loss):
            return
        factors = slowdowns(plan, timed) if timed else {}

        def correct(profile: Profile) -> Profile:
            return corrected(plan, profile, factors).model_copy(update=loop)

        amended = predicted_anew(plan, correct(plan.profile))
        if timed:  # The rest is what no profile has: the loop's own time, snapshots, and noise that makes stages wait.
            self._rest_s = statistics.median(timeline.step_s for timeline in timed) - amended.predicted.step_s
        self._take(lengthened(amended, self._rest_s), correct)
        self._unsolved, self._better = True, None

    def _take(self, plan: Plan, correct: Callable[[Profile], Profile] = lambda profile: profile) -> None:
        self._driver.share.exchange(plan, correct)
        self._driver.amend(plan)
        self._plan = plan

    def _improve(self) -> None:
        driver, plan, claim = self._driver, self._plan, self._driver.share.claim
        if plan is None or not (claim and claim.solve) or self._moves >= _MAX_MOVES or driver.share.company():
            return
        now_s = plan.predicted.step_s
        if self._unsolved and pays(now_s, (1 - _LIKELY_GAIN) * now_s, self._steps, driver.setup_s):
            self._unsolved, options = False, claim.demand.options
            changes = {"time_limit": min(options.time_limit, _TIME_LIMIT_S)}
            try:
                solved = claim.solve(plan.profile, claim.demand.cluster, options.model_copy(update=changes))
                self._better = lengthened(solved.model_copy(update={"options": plan.options}), self._rest_s)
            except PlannerError as error:
                logger.info("no plan for the corrected profile: %s", error)
        if (better := self._better) is None or better.predicted.step_s >= now_s:
            return
        if _placement(better) == _placement(plan):
            self._better = None
            self._take(better)
        elif pays(now_s, better.predicted.step_s, self._steps, driver.setup_s):
            self._better, self._moves = None, self._moves + 1
            self._move(plan, better)

    def _move(self, plan: Plan, better: Plan) -> None:
        driver = self._driver
        self._snapshot()
        try:
            with self._job.display.phase("Moving to a better plan"):
                driver.move(driver.cluster, driver.options, lambda _: driver.share.exchange(better), better.devices)
        except BaseException as error:
            driver.share.exchange(plan)
            if not isinstance(error, PlannerError):
                raise
            self._job.tell(f"A better plan could not be started, so the job goes on under the old one. {error}")
        else:
            self._job.display.show(better)
