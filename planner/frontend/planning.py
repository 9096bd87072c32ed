"""Fits each call into the plan, and tells the driver's `Replanner` when the calls need another."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from planner.capture.call import weights_of
from planner.driver.command_queue import CommandQueue
from planner.driver.entries import Recomputation
from planner.driver.replanning.events import FirstCall, NewWorkload, Outgrown, UserRequest, Workload
from planner.driver.replanning.room import Room
from planner.errors import ConfigError, InfeasibleError
from planner.frontend.budget import Fit, Need, Stages
from planner.frontend.guarded_graph import GuardedGraph
from planner.frontend.integrations.accumulation import loop_of_trainer
from planner.frontend.job import JobState
from planner.frontend.optimizers.adoption import planned_for
from planner.frontend.saving import parameter_layout
from planner.frontend.solving import measure_target, target_of
from planner.program.batch import Values
from planner.program.nested import map_tensors
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

_MAX_FITS = 1024


class ModelWorkload(Workload, Protocol):
    """The calls of a model that a plan is made for."""

    @property
    def differentiable(self) -> bool: ...
    @property
    def keys(self) -> list[str]: ...
    def pressed(self, unwanted: frozenset[str] | None) -> Workload:
        """The workload as it is measured when a call has outgrown the plan."""


@dataclass(frozen=True)
class CapturedWorkload:
    """A capture of the model, as the `Workload` that plans are made for."""

    planner: Planner
    guarded: GuardedGraph
    trains: bool = False
    """Whether to plan for training, even if the present plan is not for that."""
    example: tuple[Values, dict[str, int]] | None = None
    """A call that is measured in the place of the capture's own, since it outgrew a plan."""
    short_of_memory: bool = False
    """Whether a call has just outgrown the plan."""
    unwanted: frozenset[str] | None = None
    """The results that that call does without, if it is the example."""

    @property
    def differentiable(self) -> bool:
        return self.guarded.differentiable

    @property
    def keys(self) -> list[str]:
        return self.guarded.keys

    def pressed(self, unwanted: frozenset[str] | None) -> CapturedWorkload:
        """The workload as it is measured when a call, which does without these results, has outgrown the plan."""
        return replace(self, short_of_memory=True, unwanted=unwanted)

    def adapted(self, options: Options, profile: Profile) -> Options:
        """The user's options, all of which hold."""
        return options

    @torch.enable_grad()
    def measure(self, queue: CommandQueue, options: Options, *, refresh: bool) -> list[Profile]:
        """Profile the call. While the optimizer is a guess, a second profile is for one without state."""
        job, guarded, trains = self.planner.job, self.guarded, self.trains or self.planner.for_training
        given, known = job.options, [optimizer for optimizer, _ in job.optimizers]
        snapshot = job.driver.last_snapshot
        read: Any = (lambda key: snapshot.entry(key)["weight"]) if snapshot else weights_of(job.model).__getitem__
        stepping = planned_for(known, given.step_on) if trains else None
        target = target_of(job.model, stepping, guarded, read, keep_outputs=given.keep_outputs)
        if self.example:
            unwanted = guarded.unwanted(self.example[1]) if trains and not given.keep_outputs else frozenset()
            target = replace(target.at(*self.example), unwanted=unwanted)
        unwanted = target.unwanted if self.unwanted is None else self.unwanted
        merges = given.overlap and guarded.may_overlap and options.microbatch_size is None
        target = replace(target, unwanted=unwanted, short_of_memory=self.short_of_memory, merges=merges)
        with job.display.phase("Profiling") as bar:
            refresh, progress = refresh or given.refresh, given.progress or bar
            profile = measure_target(target, queue, options, refresh=refresh, progress=progress)
        if trains and given.overlap and guarded.may_overlap:
            profile = profile.model_copy(update=job.driver.replanner.measured_loop() or loop_of_trainer())
            profile = profile.model_copy(update={"calls_alike": profile.calls_alike and profile.times_merged_calls})
        # The real optimizer may have no state, and can step on the driver if it has.
        return [profile] if known or not trains else [profile, profile.model_copy(update={"optimizer_state_ratio": 0})]


class Planner:
    """Knows what one model's calls need of a plan."""

    def __init__(self, job: JobState, *, trains: bool) -> None:
        self.job, self._driver, self._replanner = job, job.driver, job.driver.replanner
        self.trains = trains
        """Known from an optimizer or a backward. Until then, calls do no more than inference needs."""
        self._may_train = job.options.plan is None
        """Whether to plan for training before that is known. Not once it was found not to fit."""
        self._workload: ModelWorkload | None = None
        self._outgrown: list[Need] = []
        """The last call without gradients that outgrew a plan."""
        self._largest_bytes = 0.0
        self._floor: Stages | None = None
        """What the last training call recomputed."""
        self._fits: dict[Any, Fit | InfeasibleError] = {}
        self._refusals: dict[Any, InfeasibleError] = {}
        self._fits_plan: Plan | None = None
        self._layout: object = None
        """The parameters that the workload has."""

    @property
    def workload(self) -> ModelWorkload | None:
        """What the plan was made for."""
        return self._workload

    @property
    def outdated(self) -> bool:
        """Whether parameters were added, removed or resized since the plan was made."""
        return self._layout is not None and self._layout != parameter_layout(self.job.model)

    @property
    def for_training(self) -> bool:
        """Whether the job has a plan that it may train under."""
        return self._driver.plan is not None and (self.trains or self._driver.plan.profile.mode != "inference")

    def _looks_like_training(self, guarded: GuardedGraph) -> bool:
        return not self.trains and self._may_train and self.job.model.training and guarded.differentiable

    def _has_optimizer(self) -> bool:
        """Beside other models, one that no optimizer has is taken for a teacher, until its first backward."""
        return any(self.job.optimizers) or bool(self.job.optimizers.others())

    def plan(self, guarded: GuardedGraph) -> None:
        """Take note of a new capture. For the first, call the workers and make the plan."""
        workload = CapturedWorkload(self, guarded, self.trains)
        if self._driver.plan is None:
            guess = replace(workload, trains=True) if self._looks_like_training(guarded) else None
            guess_if_shared = guess is not None and self._has_optimizer()
            self._driver.start(FirstCall(self.job.options.plan or workload, guess, guess_if_shared))
            self._may_train &= not guess or self.for_training
            self._layout = parameter_layout(self.job.model)
        if self._workload is None or (guarded.differentiable and not self._workload.differentiable):
            self._workload = workload

    def plan_anew(self, guarded: GuardedGraph, *, trains: bool = False) -> None:
        """Exchange the plan for one that is made for this capture, and for training if it `trains`."""
        same = self._workload if isinstance(self._workload, CapturedWorkload) else None
        workload = CapturedWorkload(self, guarded, trains, same.example if same and same.guarded is guarded else None)
        if outdated := self.outdated:
            self._outgrown, self._largest_bytes, self._replanner.largest_call = [], 0.0, None
        if not (outdated and self._given_plan_holds(guarded)):
            self._replanner.on(NewWorkload(workload))
            self._replanner.given = None if outdated else self._replanner.given
        self._workload, self._layout = workload, parameter_layout(self.job.model)

    def plan_for(self, workload: ModelWorkload) -> None:
        """Have a plan for a model's pieces. The first is the user's, if there is one."""
        if self._driver.plan is None:
            self._driver.start(FirstCall(self.job.options.plan or workload))
        else:
            self._replanner.largest_call = None
            self._replanner.on(NewWorkload(workload))
            self._replanner.given = None
        self._workload, self._layout = workload, parameter_layout(self.job.model)
        self._outgrown, self._largest_bytes = [], 0.0

    def _given_plan_holds(self, guarded: GuardedGraph) -> bool:
        """Whether the user has given a plan, and a changed model still fits into that."""
        if self._replanner.given is None or self._replanner.given.profile.form.split:
            return False
        return self.holds(Need(guarded, guarded.captured.symbols, self._replanner.given.profile.mode, None))

    def notice_training(self, guarded: GuardedGraph) -> None:
        """Exchange a plan for inference for one for training, if this call looks like that and one fits."""
        if not self.for_training and self._looks_like_training(guarded):
            if not self._replanner.neighbours() or self._has_optimizer():
                with contextlib.suppress(InfeasibleError):
                    self.plan_anew(guarded, trains=True)
            self._may_train = self.for_training

    def replan(self, cluster: Cluster | None, options: dict[str, Any]) -> None:
        """Measure and solve again, at the user's wish."""
        if self._workload is None:
            raise ConfigError("There is no plan to change yet. Call the model first.")
        if self.outdated:
            raise ConfigError("The model's parameters have changed since its last call. Call the model first.")
        merged = Options.of(**self._driver.options.model_dump() | options)
        self._replanner.on(UserRequest(self._workload, cluster, merged))

    def call_begins(self, *, trains: bool) -> None:
        """Let the job move, if that is due, before a call is fitted."""
        assert self._workload is not None
        self._replanner.call_begins(self._workload, trains=trains)

    def look_for_devices(self) -> None:
        """Do that for a call in pieces, whose steps tell nothing of the profile's times."""
        assert self._workload is not None
        self._replanner.look_for_devices(self._workload)

    def fit(self, need: Need, values: Values) -> Fit:
        """How a call with these values runs within the plan's memory. If it cannot, the job moves to another plan."""
        self.make_room(need, values)
        way = self._fit(need)
        if isinstance(way, InfeasibleError):
            others = self._replanner.neighbours()
            raise InfeasibleError(f"{way} The memory is shared: {others}." if others else str(way))
        for note in filter(None, [*need.guarded.captured.notes, way.note]):
            self.job.tell(note)
        if need.mode != "inference":
            self._floor = way.stages
            if way.computed_bytes > self._largest_bytes:
                self._largest_bytes = way.computed_bytes
                self._replanner.largest_call = Room(need, self.job.weights.has_gradients, required=False)
        return way

    def _fit(self, need: Need) -> Fit | InfeasibleError:
        plan, accumulating = self._replanner.budget(), self.job.weights.has_gradients
        if self._fits_plan is not plan or len(self._fits) > _MAX_FITS:
            self._fits, self._refusals, self._fits_plan, self._floor = {}, {}, plan, None
        need, floor = need._replace(unwanted=need.left_out(plan.profile)), None
        if need.mode != "inference":
            # A stage empties before it recomputes in another way, so the calls that overlap only ever add to that.
            floor = self._floor if self._driver.accumulating and len(plan.stages) > 1 else None
            floor = floor or (plan.stages if self.job.options.plan or self._driver.options.recompute else None)
        if (known := (*self._key(need), floor)) not in self._fits:
            try:
                self._fits[known] = need.fit(plan, accumulating=accumulating, floor=floor)
            except InfeasibleError as error:
                self._fits[known] = error.with_traceback(None)
        return self._fits[known]

    def _key(self, need: Need) -> tuple[Any, ...]:
        return need.guarded.number, tuple(need.symbols.values()), *need[2:], self.job.weights.has_gradients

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
        advice *= self.job.weights.has_gradients
        reason = self._refusals[self._key(need)]
        raise InfeasibleError(f"{shortfall}{advice} It was not run, since no other plan holds it either. {reason}")

    def _grow(self, need: Need, values: Values | None) -> None:
        workload, trains = self._workload, need.mode != "inference"
        assert workload is not None
        # A cache that is on the workers cannot be measured with, and a part of the model does not stand for the whole.
        whole = set(workload.keys) <= set(need.guarded.keys) and not need.guarded.resident_results
        if measured := values is not None and whole and trains == self.for_training:
            example = map_tensors(lambda tensor: tensor.detach().clone(), values), need.symbols
            workload = CapturedWorkload(self, need.guarded, example=example)
        size = need.size if trains else None
        room = Room(need, self.job.weights.has_gradients, True, measured, self._outgrown, size)
        pressed = workload.pressed((need.unwanted or frozenset()) if measured else None)
        hides_updates = isinstance(workload, CapturedWorkload) and not workload.guarded.whole.updates
        self._replanner.on(Outgrown(pressed, room, hides_updates))
        self._workload, self._largest_bytes = workload, 0.0  # Another form computes other values.
        self._outgrown = self._outgrown if trains or measured else [need]
        self.job.tell("A call outgrew the plan, so the cluster was planned again for it, with room to grow.")

    def refit(
        self, guarded: GuardedGraph, symbols: dict[str, int], values: Values, way: Fit
    ) -> tuple[list[int], Recomputation | None]:
        """The micro-batches for the backward of a call that ran as inference, and what they recompute."""
        if not self.for_training:
            self.plan_anew(guarded, trains=True)
        if not self.trains:
            self.job.checkpointer.note_training()
        self.trains = True
        size, unwanted = None if guarded.splits_freely else way.parts[0], guarded.unwanted(symbols)
        again = self.fit(Need(guarded, symbols, "loss", unwanted, size), values)
        return way.parts if size else again.parts, again.recompute
