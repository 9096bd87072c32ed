"""Decides when a job is planned and for what, and how each call fits the plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from planner.capture.call import weights_of
from planner.driver.command_queue import CommandQueue
from planner.driver.entries import Recomputation
from planner.driver.reconnecting import is_fault
from planner.driver.replanning import relaxed
from planner.driver.session import Session
from planner.driver.sharing import Solve, solve_plainly
from planner.errors import ConfigError, InfeasibleError, WorkerError
from planner.frontend.budget import Fit, Stages
from planner.frontend.growing import Growth, Need
from planner.frontend.guarded_graph import GuardedGraph
from planner.frontend.integrations.accumulation import loop_of_trainer
from planner.frontend.job import JobState
from planner.frontend.optimizers.adoption import Adopted, planned_for
from planner.frontend.solving import measure_target, target_of
from planner.program.batch import Values
from planner.program.nested import map_tensors
from planner.schedule.actions import Mode
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

_MAX_FITS = 1024
_ATTEMPTS = 3
"""At a new plan for one call, if workers fail meanwhile."""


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
        """Whether the user has asked for another plan than the first, or a call has needed one."""
        self._guarded: GuardedGraph | None = None
        self._grown: tuple[GuardedGraph, Values, dict[str, int]] | None = None
        """The call that is measured in the place of that capture's own, since it outgrew a plan."""
        self._outgrown: Need | None = None
        """The last call without gradients that did."""
        self._largest_bytes = 0.0
        self._floor: Stages | None = None
        """What the last training call recomputed."""
        self._fits: dict[Any, Fit | InfeasibleError] = {}
        self._refusals: dict[Any, InfeasibleError] = {}
        self._fits_plan: Plan | None = None
        self._driver.share.name, self._driver.take_snapshot = type(job.model).__name__, snapshot

    @property
    def for_training(self) -> bool:
        """Whether the job has a plan that it may train under."""
        return self._driver.plan is not None and (self.trains or self._driver.plan.profile.mode != "inference")

    def _looks_like_training(self, guarded: GuardedGraph) -> bool:
        return not self.trains and self._may_train and self._job.model.training and guarded.differentiable

    def _guesses_training(self, guarded: GuardedGraph, session: Session) -> bool:
        """Beside other models, one that no optimizer has is taken for a teacher, until its first backward."""
        if self._looks_like_training(guarded) and self._driver.share.has_company(session):
            self._may_train = any(self._adopted) or bool(self._adopted.others())
        return self._looks_like_training(guarded)

    def plan(self, guarded: GuardedGraph) -> None:
        """Take note of a new capture. For the first, call the workers and make the plan."""
        if self._driver.plan is None:
            plan = self._job.options.plan
            with self._job.display.phase("Calling the workers"):
                queue = self._driver.connect(plan.devices if plan else None)
            try:
                if plan is None:
                    self._driver.start_solved(queue, partial(self._solve_first, guarded))
                else:
                    self._driver.share.keep(queue.session, plan)
                    self._driver.start(queue, plan)
            except BaseException:
                self._driver.disconnect()
                self._driver.share.release()
                raise
        if self._guarded is None or (guarded.differentiable and not self._guarded.differentiable):
            self._guarded = guarded

    def _solve_first(self, guarded: GuardedGraph, queue: CommandQueue, options: Options) -> Plan:
        if self._guesses_training(guarded, queue.session):
            try:
                return self._solve(queue, guarded, options, trains=True)
            except InfeasibleError:
                self._may_train = False
        return self._solve(queue, guarded, options, trains=self.trains)

    def notice_training(self, guarded: GuardedGraph) -> None:
        """Exchange a plan for inference for one for training, if this call looks like that and one fits."""
        if not self.for_training and self._guesses_training(guarded, self._driver.session):
            try:
                self._move(guarded, self._driver.cluster, self._driver.options, trains=True)
            except InfeasibleError:
                self._may_train = False

    def replan(self, cluster: Cluster | None, options: dict[str, Any]) -> None:
        """Measure and solve again, at the user's wish."""
        if self._guarded is None:
            raise ConfigError("There is no plan to change yet. Call the model first.")
        merged = Options.of(**self._driver.options.model_dump() | options)
        self._move(self._guarded, cluster or self._driver.cluster, merged, trains=self.for_training, refresh=True)
        self.replanned = True

    def solve_again(self, queue: CommandQueue, options: Options) -> Plan:
        """Measure what is not cached, and solve, for workers of which some are new."""
        assert self._guarded is not None
        with torch.enable_grad():
            return self._solve(queue, self._guarded, options, trains=self.for_training)

    def plan_anew(self, guarded: GuardedGraph) -> None:
        """Exchange the plan for one that is made for this capture."""
        self._move(guarded, self._driver.cluster, self._driver.options, trains=self.for_training)

    def _move(
        self, guarded: GuardedGraph, cluster: Cluster, options: Options, *, trains: bool, refresh: bool = False
    ) -> None:
        self._snapshot()
        with torch.enable_grad():
            solve = partial(self._solve, guarded=guarded, options=options, trains=trains, refresh=refresh)
            self._driver.move(cluster, options, solve)
        self._job.display.show(self._driver.plan)
        self._guarded = guarded

    def _solve(
        self,
        queue: CommandQueue,
        guarded: GuardedGraph,
        options: Options,
        *,
        trains: bool,
        refresh: bool = False,
        growth: Growth | None = None,
    ) -> Plan:
        model, given, snapshot = self._job.model, self._job.options, self._driver.journal.snapshot
        read: Any = (lambda key: snapshot.entry(key)["weight"]) if snapshot else weights_of(model).__getitem__
        known = [optimizer for optimizer, _ in self._adopted]
        stepping = planned_for(known, given.step_on) if trains else None
        target = target_of(model, stepping, guarded, read, keep_outputs=given.keep_outputs, compiled=given.compile)
        if self._grown and self._grown[0] is guarded:
            unwanted = guarded.unwanted(self._grown[2]) if trains and not given.keep_outputs else frozenset()
            target = replace(target.at(*self._grown[1:]), unwanted=unwanted)
        choose: Solve = solve_plainly
        if growth:
            unwanted = (growth.need.unwanted or frozenset()) if growth.measured else target.unwanted
            target, choose = replace(target, unwanted=unwanted, short_of_memory=True), partial(growth.solve, choose)
        session, share, refresh = queue.session, self._driver.share, refresh or given.refresh

        def measure() -> Profile:
            with self._job.display.phase("Profiling") as bar:
                progress = given.progress or bar
                found = measure_target(target, queue, options, refresh=refresh, progress=progress)
            return found.model_copy(update=self._loop() if trains and given.overlap and guarded.may_overlap else {})

        def solve(profile: Profile) -> Plan:
            asked = options.model_copy(update={"exclude": ()})
            with self._job.display.phase("Solving"):
                return share.solve(session, profile, session.cluster, asked, choose)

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
        self,
        guarded: GuardedGraph,
        symbols: dict[str, int],
        mode: Mode,
        unwanted: frozenset[str],
        size: int | None = None,
    ) -> Fit:
        """How a call runs within the plan's memory. `size` fixes that of its micro-batches."""
        way = self._fit(need := Need(guarded, symbols, mode, unwanted, size))
        if isinstance(way, InfeasibleError):
            raise InfeasibleError(f"{way}{self._driver.share.company()}")
        notes = [*guarded.captured.notes, way.note]
        for note in filter(None, notes):
            self._job.tell(note)
        if mode != "inference":
            self._floor = way.stages
            if way.computed_bytes > self._largest_bytes:
                largest = Growth(need, False, (), self._job.weights.has_gradients, None)
                self._largest_bytes, self._driver.share.for_largest_call = way.computed_bytes, largest.preferred
        return way

    def _fit(self, need: Need) -> Fit | InfeasibleError:
        plan, accumulating = self._driver.share.budget(), self._job.weights.has_gradients
        if self._fits_plan is not plan or len(self._fits) > _MAX_FITS:
            self._fits, self._refusals, self._fits_plan, self._floor = {}, {}, plan, None
        need, floor = need._replace(unwanted=need.left_out(plan.profile)), None
        if need.mode != "inference":
            # A stage empties before it recomputes in another way, so the calls that overlap only ever add to that.
            floor = self._floor if self._driver.overlap.unsettled and len(plan.stages) > 1 else None
            floor = floor or (plan.stages if self._job.options.plan or self._driver.options.recompute else None)
        if (known := (*self._key(need), floor)) not in self._fits:
            try:
                self._fits[known] = need.fit(plan, accumulating=accumulating, floor=floor)
            except InfeasibleError as error:
                self._fits[known] = error.with_traceback(None)
        return self._fits[known]

    def _key(self, need: Need) -> tuple[Any, ...]:
        return need.guarded.number, tuple(need.symbols.values()), *need[2:], self._job.weights.has_gradients

    def holds(self, need: Need) -> bool:
        """Whether the plan has room for a call."""
        return isinstance(self._fit(need), Fit)

    def make_room(self, need: Need, values: Values | None = None) -> None:
        """Plan the whole cluster again, unless the plan holds this call. With its `values`, it can be measured."""
        if isinstance(shortfall := self._fit(need), Fit):
            return
        if self._key(need) not in self._refusals:
            try:
                return self._grow(need, values)
            except InfeasibleError as error:
                self._refusals[self._key(need)] = error.with_traceback(None)
        advice = " Gradients from earlier calls are part of that, unless you call `zero_grad()` before the model."
        advice *= self._job.weights.has_gradients
        reason = self._refusals[self._key(need)]
        raise InfeasibleError(f"{shortfall}{advice} It was not run, since no other plan holds it either. {reason}")

    def _grow(self, need: Need, values: Values | None) -> None:
        driver, guarded, trains, before = self._driver, self._guarded, self.for_training, self._grown
        assert guarded is not None
        # A cache that is on the workers cannot be measured with, and a part of the model does not stand for the whole.
        whole = set(guarded.keys) <= set(need.guarded.keys) and not need.guarded.staying
        measured = values is not None and whole and trains == (need.mode != "inference")
        if measured:
            guarded = need.guarded
            self._grown = guarded, map_tensors(lambda tensor: tensor.detach().clone(), values), need.symbols
        try:
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    self._move_for(need, guarded, measured=measured)
                    break
                except WorkerError as error:
                    if not (attempts_left and is_fault(error)):
                        raise
                    driver.ask(lambda _: None)  # This recovers, and so finds out who is left.
        except BaseException:
            self._grown = before
            raise
        self._largest_bytes = 0.0  # Another form computes other values.
        self._guarded, self.replanned = guarded, self.replanned or self._job.options.plan is not None
        self._outgrown = need if need.mode == "inference" and not measured else self._outgrown
        assert driver.plan is not None
        self._job.display.show(driver.plan)
        self._job.tell("A call outgrew the plan, so the cluster was planned again for it, with room to grow.")

    def _move_for(self, need: Need, guarded: GuardedGraph, *, measured: bool) -> None:
        self._snapshot()
        driver, claim = self._driver, self._driver.share.claim
        assert claim is not None
        options, present = driver.options, set(claim.demand.places)
        if lost := [d.name for d in driver.cluster.devices if d.name not in {*present, *options.exclude}]:
            options = relaxed(options, claim.plan, driver.cluster.without(*lost))[1]
            options = options.model_copy(update={"kept_size": None})
        if driver.updates_buffers and not guarded.whole.updates:  # The profile cannot tell which layers do.
            options = options.model_copy(update={"max_replicas": 1})
        size = need.size if need.mode != "inference" else None
        others = [self._outgrown] if self._outgrown else []
        growth = Growth(need, measured, others, self._job.weights.has_gradients, size)
        solve = partial(self._solve, guarded=guarded, options=options, trains=self.for_training, growth=growth)
        with torch.enable_grad():
            driver.move(driver.cluster, driver.options, solve, present)

    def refit(
        self, guarded: GuardedGraph, symbols: dict[str, int], values: Values, way: Fit
    ) -> tuple[list[int], Recomputation | None]:
        """The micro-batches for the backward of a call that ran as inference, and what they recompute."""
        if not self.for_training:
            self._move(guarded, self._driver.cluster, self._driver.options, trains=True)
        if not self.trains:
            self.on_first_backward()
        self.trains = True
        size, unwanted = None if guarded.splits_freely else way.parts[0], guarded.unwanted(symbols)
        self.make_room(Need(guarded, symbols, "loss", unwanted, size), values)
        again = self.fit(guarded, symbols, "loss", unwanted, size)
        return way.parts if size else again.parts, again.recompute
