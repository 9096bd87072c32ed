"""Decides when a job is planned and for what, and how each call fits the plan."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from planner.capture.call import weights_of
from planner.driver.command_queue import CommandQueue
from planner.driver.session import Session
from planner.errors import ConfigError, InfeasibleError
from planner.frontend.budget import Fit, fit
from planner.frontend.integrations.accumulation import loop_of_trainer
from planner.frontend.job import JobState
from planner.frontend.optimizers.adoption import Adopted, planned_for
from planner.frontend.solving import ample_sizes, choose_plan, measure_subject, subject_of
from planner.frontend.variants import Variant
from planner.schedule.actions import Mode
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

_MAX_FITS = 1024


class Planner:
    """Makes the first plan, and each later one that no fault calls for."""

    def __init__(self, job: JobState, adopted: Adopted, snapshot: Callable[[], None], *, trains: bool) -> None:
        self._job, self._driver, self._adopted, self._snapshot = job, job.driver, adopted, snapshot
        self.trains = trains
        """Known from an optimizer or a backward. Until then, calls do no more than inference needs."""
        self._may_train = job.options.plan is None
        """Whether to plan for training before that is known. Not once it was found not to fit."""
        self.on_first_backward: Callable[[], None] = lambda: None
        """Called if that is how it becomes known that the job trains."""
        self.replanned = False
        """Whether the user has asked for another plan than the first."""
        self._variant: Variant | None = None
        self._fits: dict[Any, Fit] = {}
        self._fits_plan: Plan | None = None
        self._driver.share.name, self._driver.take_snapshot = type(job.model).__name__, snapshot

    @property
    def for_training(self) -> bool:
        """Whether the job has a plan that it may train under."""
        return self._driver.plan is not None and (self.trains or self._driver.plan.profile.mode != "inference")

    def _looks_like_training(self, variant: Variant) -> bool:
        return not self.trains and self._may_train and self._job.model.training and variant.differentiable

    def _guesses_training(self, variant: Variant, session: Session) -> bool:
        """Beside other models, one that no optimizer has is taken for a teacher, until its first backward."""
        if self._looks_like_training(variant) and self._driver.share.has_company(session):
            self._may_train = any(self._adopted) or bool(self._adopted.others())
        return self._looks_like_training(variant)

    def plan(self, variant: Variant) -> None:
        """Take note of a new capture. For the first, call the workers and make the plan."""
        if self._driver.plan is None:
            plan, options = self._job.options.plan, self._driver.options
            with self._job.display.phase("Calling the workers"):
                queue = self._driver.connect(plan.devices if plan else None)
            try:
                if plan is not None:
                    self._driver.share.keep(queue.session, plan)
                elif self._guesses_training(variant, queue.session):
                    try:
                        plan = self._solve(queue, variant, options, trains=True)
                    except InfeasibleError:
                        self._may_train = False
                self._driver.start(queue, plan or self._solve(queue, variant, options, trains=self.trains))
            except BaseException:
                self._driver.disconnect()
                self._driver.share.release()
                raise
        if self._variant is None or (variant.differentiable and not self._variant.differentiable):
            self._variant = variant

    def notice_training(self, variant: Variant) -> None:
        """Exchange a plan for inference for one for training, if this call looks like that and one fits."""
        if not self.for_training and self._guesses_training(variant, self._driver.session):
            try:
                self._move(variant, self._driver.cluster, self._driver.options, trains=True)
            except InfeasibleError:
                self._may_train = False

    def replan(self, cluster: Cluster | None, options: dict[str, Any]) -> None:
        """Measure and solve again, at the user's wish."""
        if self._variant is None:
            raise ConfigError("There is no plan to change yet. Call the model first.")
        merged = Options.of(**self._driver.options.model_dump() | options)
        self._move(self._variant, cluster or self._driver.cluster, merged, trains=self.for_training, refresh=True)
        self.replanned = True

    def solve_again(self, queue: CommandQueue, options: Options) -> Plan:
        """Measure what is not cached, and solve, for workers of which some are new."""
        assert self._variant is not None
        with torch.enable_grad():
            return self._solve(queue, self._variant, options, trains=self.for_training)

    def plan_anew(self, variant: Variant) -> None:
        """Exchange the plan for one that is made for this capture."""
        self._move(variant, self._driver.cluster, self._driver.options, trains=self.for_training)

    def _move(
        self, variant: Variant, cluster: Cluster, options: Options, *, trains: bool, refresh: bool = False
    ) -> None:
        self._snapshot()
        with torch.enable_grad():
            solve = partial(self._solve, variant=variant, options=options, trains=trains, refresh=refresh)
            self._driver.move(cluster, options, solve)
        self._job.display.show(self._driver.plan)
        self._variant = variant

    def _solve(
        self, queue: CommandQueue, variant: Variant, options: Options, *, trains: bool, refresh: bool = False
    ) -> Plan:
        model, given, snapshot = self._job.model, self._job.options, self._driver.journal.snapshot
        read: Any = (lambda key: snapshot.entry(key)["weight"]) if snapshot else weights_of(model).__getitem__
        known = [optimizer for optimizer, _ in self._adopted]
        stepping = planned_for(known, given.step_on) if trains else None
        subject = subject_of(model, stepping, variant, read, keep_outputs=given.keep_outputs, compiled=given.compile)
        session, share, refresh = queue.session, self._driver.share, refresh or given.refresh

        def measure() -> Profile:
            with self._job.display.phase("Profiling") as bar:
                progress = given.progress or bar
                found = measure_subject(subject, queue, options, refresh=refresh, progress=progress)
            return found.model_copy(update=self._loop() if trains and given.overlap and variant.may_overlap else {})

        def solve(profile: Profile) -> Plan:
            asked = options.model_copy(update={"exclude": ()})
            with self._job.display.phase("Solving"):
                return share.solve(session, profile, session.cluster, asked, partial(choose_plan, ample_sizes(subject)))

        def solve_for_any_optimizer(profile: Profile) -> Plan:
            try:
                return solve(profile)
            except InfeasibleError:
                if known or not trains:
                    raise
            # The optimizer was a guess. The real one may have no state, and can step on the driver if it has.
            return solve(profile.model_copy(update={"optimizer_state_ratio": 0}))

        profile = measure()
        try:
            return solve_for_any_optimizer(profile)
        except InfeasibleError:
            # Other models may have left a layer too little memory even to be measured.
            if not (any(timing.unfit for timing in profile.timings) and share.clear_workers(session)):
                raise
        return solve_for_any_optimizer(measure())

    def _loop(self) -> dict[str, Any]:
        """What is known of the loop: from its steps so far, or else from its trainer."""
        if (plan := self._driver.plan) is not None and self._driver.recorder.steps:
            return plan.profile.model_dump(include={"calls_per_step", "reads_loss", "driver_s_per_call"})
        return loop_of_trainer()

    def fit(
        self, variant: Variant, symbols: dict[str, int], mode: Mode, unwanted: frozenset[str], size: int | None = None
    ) -> Fit:
        """How a call runs within the plan's memory. `size` fixes that of its micro-batches."""
        plan, accumulating = self._driver.share.budget(), self._job.weights.has_gradients
        if self._fits_plan is not plan or len(self._fits) > _MAX_FITS:
            self._fits, self._fits_plan = {}, plan
        known = variant.number, tuple(symbols.values()), mode, unwanted, accumulating, size
        if known not in self._fits:
            try:
                way = fit(plan, variant, symbols, mode, unwanted, accumulating=accumulating, only_size=size)
            except InfeasibleError as error:
                raise InfeasibleError(f"{error}{self._driver.share.company()}") from None
            self._fits[known] = way
            notes = [*variant.captured.notes, *variant.captured.exceptions * (len(way.parts) > 1), way.note]
            for note in filter(None, notes):
                self._job.tell(note)
        return self._fits[known]

    def refit(self, variant: Variant, symbols: dict[str, int], way: Fit) -> tuple[list[int], bool]:
        """The micro-batches for the backward of a call that ran as inference, and whether they recompute."""
        if not self.for_training:
            self._move(variant, self._driver.cluster, self._driver.options, trains=True)
        if not self.trains:
            self.on_first_backward()
        self.trains = True
        size = None if variant.splits_freely else way.parts[0]
        again = self.fit(variant, symbols, "loss", variant.unwanted(symbols), size)
        return way.parts if size else again.parts, again.recompute
