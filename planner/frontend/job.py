"""One model's life on a cluster: each call, each step, and the way home."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from planner.capture import tree
from planner.capture.capture import capture, reason_not_to_compare
from planner.capture.check import weights_of
from planner.capture.export import Call, call_of
from planner.driver.calls import Invocation, Ledger, draw_seed
from planner.driver.command_queue import Commands
from planner.driver.drift import Drift
from planner.driver.driver import Outcome, Pieces, Work
from planner.driver.interrupts import uninterrupted
from planner.driver.recovery import Engine, MicrobatchSizeChanged
from planner.errors import ConfigError, InfeasibleError, WorkerError, warn
from planner.frontend.budget import Fit, fit, has_room_for_state
from planner.frontend.optimizers.adoption import Adopted, find_optimizers, planned_for, state_ratio
from planner.frontend.optimizers.state import RemoteState
from planner.frontend.optimizers.stepping import StepOn, Stepper
from planner.frontend.planning import choose_plan, measure_subject, subject_of
from planner.frontend.saving import Saver
from planner.frontend.tensors.handles import Handle, NotKept
from planner.frontend.tensors.weights import Weights, refuse_foreign_tensors
from planner.frontend.variant_cache import Variants
from planner.frontend.variants import Variant
from planner.profiling.timing import Progress
from planner.program.batch import Batch, Values
from planner.program.optimizers import Changes, Description, find_class, is_separable
from planner.program.torch_internals import unhandled
from planner.schedule.actions import Mode
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan

_MAX_FITS = 1024
_REPEATABLE_ELEMENTS = 2**18
_COPIES_AT_HOME = 4
"""Weights, gradients and the optimizer's two moments."""


@dataclass(frozen=True)
class Settings:
    plan: Plan | None
    keep_outputs: bool
    refresh: bool
    progress: Progress | None
    step_on: StepOn


class Job:
    def __init__(self, model: nn.Module, optimizer: Any, engine: Engine, settings: Settings) -> None:
        self.model, self.engine, self._settings = model, engine, settings
        self.forward = model.forward
        self.capturing = False
        self.steps = 0
        self.recorder = engine.recorder
        self._trains = optimizer is not None
        """Known from an optimizer or a backward. Until then, calls do no more than inference needs."""
        self._may_train = True
        """False once a plan for training was found not to fit, in a job that may never need one."""
        self.weights = Weights(engine, self.tell, self._weights_changed)
        self._ledger = Ledger(self, self.weights.flush)
        self.saver = Saver(model, self.weights, engine)
        self.adopted = Adopted(model, [] if optimizer is None else find_optimizers(optimizer), self._adopt)
        self._variants = Variants(engine.retire, self.tell)
        self._planned: Variant | None = None
        self._numbers = itertools.count()
        self._fits: dict[Any, Fit] = {}
        self._fits_plan: Plan | None = None
        self._told: set[str] = set()
        self._drift = Drift()
        self._calls: list[bool] = []
        """For each call of this step, whether it was like the one that was profiled."""
        self._stepped = optimizer is not None

    def _adopt(self, optimizer: Optimizer) -> Stepper:
        self.saver.resume(optimizer)
        return Stepper(optimizer, self, RemoteState(self.weights, self.engine), self._settings.step_on)

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            call = call_of(self.model, self.forward, args, kwargs, lambda t: t.clone() if isinstance(t, Handle) else t)
            variant, symbols, values = self._variant(call)
            self.weights.flush()
            if self._looks_like_training(variant) and not self._planned_for_training and self._settings.plan is None:
                self._try_to_plan_for_training(variant)
            mode: Mode = "inference"
            # A call whose buffers are too large to keep cannot run again when its backward turns up.
            if variant.differentiable and (self._trains or (variant.whole.stateful and self._planned_for_training)):
                mode = "loss" if variant.whole.loss and not variant.habits.guess_failed else "outputs"
            keep = mode == "inference" or self._settings.keep_outputs or not self._trains
            unwanted = frozenset() if keep else variant.unwanted(symbols)
            if (mode != "inference" or variant.whole.updates) and self.engine.journal.due(self._snapshot_s()):
                self.snapshot()
            self.recorder.call_begins()
            outputs = self._invoke(variant, symbols, values, mode, unwanted)
            for index, name in enumerate(variant.whole.outputs):
                if name in unwanted:
                    value = variant.trace.values[name]
                    outputs[index] = NotKept.of(
                        variant.output_names[index], value.size(symbols), value.dtype, variant.ends.device
                    )
            return tree.unflatten(variant.trace.output_shape, outputs)

    def _invoke(
        self, variant: Variant, symbols: dict[str, int], values: Values, mode: Mode, unwanted: frozenset[str]
    ) -> list[Any]:
        seed = draw_seed(variant.whole)
        while True:
            way = self._fit(variant, symbols, mode, unwanted)
            self._calls = [*self._calls[-1:], way.as_planned]
            with contextlib.suppress(MicrobatchSizeChanged):
                return Invocation(
                    self._ledger,
                    variant.number,
                    variant.ends,
                    Batch(variant.whole, values, symbols, way.parts),
                    mode=way.mode,
                    seed=seed,
                    trainable=variant.trainable,
                    buffers=self._buffers_for_a_repeat(variant) if variant.differentiable else None,
                    unwanted=unwanted,
                    recompute=way.recompute,
                    half=variant.half,
                    habits=variant.habits,
                    refit=None if self._trains or mode != "inference" else partial(self._refit, variant, symbols, way),
                ).outputs()

    def _refit(self, variant: Variant, symbols: dict[str, int], way: Fit) -> tuple[list[int], bool]:
        """Fit a call that ran as inference for its backward, under a plan for training."""
        if not self._planned_for_training:
            self._plan_for_training(variant)
        self._trains = True
        assert self.engine.plan is not None
        size = None if variant.splits_freely else way.parts[0]
        unwanted, accumulating = variant.unwanted(symbols), bool(self.weights.with_grad)
        again = fit(self.engine.plan, variant, symbols, "loss", unwanted, accumulating=accumulating, only_size=size)
        return way.parts if size else again.parts, again.recompute

    def _buffers_for_a_repeat(self, variant: Variant) -> dict[str, torch.Tensor] | None:
        """Those that the call will change and that its outputs depend on, unless they are too large to keep."""
        stage = variant.whole.stages[0]
        keys = [stage.weights[name] for name in stage.once] if variant.whole.stateful else []
        if sum(self.weights.tensors[key].numel() for key in keys) > _REPEATABLE_ELEMENTS:
            return None
        return {key: entry["weight"] for key, entry in self.engine.read(keys, ["weight"]).items()}

    def _variant(self, call: Call) -> tuple[Variant, dict[str, int], Values]:
        if found := self._variants.find(call, self.weights.buffer):
            return found
        self._release_replaced()
        if self.engine.plan is None and self._trains and not torch.is_grad_enabled():
            with torch.enable_grad():  # The plan is for training all the same.
                self._plan(self._capture(call))
        variant = self._capture(call)
        if self.engine.plan is None:
            self._plan(variant)
        self._ship(variant)
        if variant.differentiable and self._planned is not None and not self._planned.differentiable:
            self._planned = variant
        self._variants.add(variant)
        self.recorder.restart()
        values = variant.ends.start(call.tensors, variant.captured.symbols, self.weights.buffer)
        assert values is not None, "a capture holds for its own call"
        return variant, variant.captured.symbols, values

    def _capture(self, call: Call) -> Variant:
        tensors = weights_of(self.model)
        refuse_foreign_tensors(tensors, self.weights)
        skip = reason_not_to_compare(tensors.values())
        # Only the user can accept that a batch is never split, so the solver's own choice does not count.
        size = self.engine.options.microbatch_size
        self.capturing = True
        try:
            with self.weights.at_home(values=skip is None):
                captured = capture(call, microbatch_size=size, skip=skip)
                return Variant(next(self._numbers), call, captured, tensors.__getitem__)
        finally:
            self.capturing = False

    @property
    def _planned_for_training(self) -> bool:
        return self.engine.plan is not None and (self._trains or self.engine.plan.profile.mode != "inference")

    def _looks_like_training(self, variant: Variant) -> bool:
        return self._may_train and self.model.training and variant.differentiable

    def _plan(self, variant: Variant) -> None:
        plan, options = self._settings.plan, self.engine.options
        commands = self.engine.connect(plan.devices if plan else None)
        try:
            if plan is None and not self._trains and self._looks_like_training(variant):
                try:
                    plan = self._solve(commands, variant, options, trains=True)
                except InfeasibleError:
                    self._may_train = False
            self.engine.start(commands, plan or self._solve(commands, variant, options, trains=self._trains))
        except BaseException:
            self.engine.disconnect()
            raise
        self._planned = variant

    def _solve(
        self, commands: Commands, variant: Variant, options: Options, *, trains: bool, refresh: bool = False
    ) -> Plan:
        settings, tensors, snapshot = self._settings, weights_of(self.model), self.engine.journal.snapshot
        read: Callable[[str], torch.Tensor] = (
            (lambda key: snapshot.entry(key)["weight"]) if snapshot else tensors.__getitem__
        )
        known = [optimizer for optimizer, _ in self.adopted]
        stepping = planned_for(known, settings.step_on) if trains else None
        subject = subject_of(self.model, stepping, variant, read, keep_outputs=settings.keep_outputs)
        profile = measure_subject(
            subject, commands, options.microbatch_size, refresh=refresh or settings.refresh, progress=settings.progress
        )
        cluster, options = commands.session.cluster, options.model_copy(update={"exclude": ()})
        try:
            return choose_plan(subject, profile, cluster, options)
        except InfeasibleError:
            if known or not trains:
                raise
        # The optimizer was a guess. The real one may have no state, and can step on the driver if it has.
        return choose_plan(subject, profile.model_copy(update={"optimizer_state_ratio": 0}), cluster, options)

    def _move(self, variant: Variant, cluster: Cluster, options: Options, *, trains: bool, refresh: bool) -> None:
        self.snapshot()
        solve = partial(self._solve, variant=variant, options=options, trains=trains, refresh=refresh)
        self.engine.move(cluster, options, solve)
        self._planned = variant
        self.recorder.restart()

    def _plan_for_training(self, variant: Variant) -> None:
        with torch.enable_grad():
            self._move(variant, self.engine.cluster, self.engine.options, trains=True, refresh=False)

    def _try_to_plan_for_training(self, variant: Variant) -> None:
        try:
            self._plan_for_training(variant)
        except InfeasibleError:
            self._may_train = False

    def replan(self, cluster: Cluster | None, options: dict[str, Any]) -> None:
        if self._planned is None:
            raise ConfigError("There is no plan to change yet. Call the model first.")
        merged = Options.of(**self.engine.options.model_dump() | options)
        trains = self._planned_for_training
        self._move(self._planned, cluster or self.engine.cluster, merged, trains=trains, refresh=True)

    def _ship(self, variant: Variant) -> None:
        tensors = weights_of(self.model)
        new = [key for key in variant.keys if key not in self.weights.tensors]
        if new or self.engine.journal.snapshot is None:
            self.snapshot()  # Workers are filled from a snapshot, so there is one from the start.
        with uninterrupted():
            self.engine.load(variant.number, variant, new)
            self.weights.adopt({key: tensors[key] for key in new})

    def _fit(self, variant: Variant, symbols: dict[str, int], mode: Mode, unwanted: frozenset[str]) -> Fit:
        plan = self.engine.plan
        assert plan is not None
        if self._fits_plan is not plan or len(self._fits) > _MAX_FITS:
            self._fits, self._fits_plan = {}, plan
        accumulating = bool(self.weights.with_grad)
        known = variant.number, tuple(symbols.values()), mode, accumulating
        if known not in self._fits:
            self._fits[known] = way = fit(plan, variant, symbols, mode, unwanted, accumulating=accumulating)
            notes = [*variant.captured.notes, *variant.captured.exceptions * (len(way.parts) > 1), way.note]
            for note in filter(None, notes):
                self.tell(note)
        return self._fits[known]

    def _snapshot_s(self) -> float:
        """The least time in which the links could bring all weights and optimizer state here."""
        assert self.engine.plan is not None
        profile = self.engine.plan.profile
        rates = [
            link.bandwidth_bytes_per_s for link in profile.links if link.target is None and link.bandwidth_bytes_per_s
        ]
        nbytes = sum(layer.parameter_bytes for layer in profile.layers) * (1 + profile.optimizer_state_ratio)
        return nbytes / min(rates) if rates else 0

    def snapshot(self) -> None:
        self._ledger.latest = None  # A snapshot has no pending gradients, so a call that waits must run again.
        extra = {"step": self.steps}
        self.weights.flush()
        self.engine.snapshot(lambda folder: self.saver.save(folder, self.adopted, self.steps, extra, strict=False))

    def _weights_changed(self, parameters: bool = True) -> None:
        self._ledger.weights_version += parameters
        self._ledger.buffers_version += 1

    def run(self, work: Work) -> Outcome:
        updates = self._variants.numbered(work["program"]).whole.updates
        with self.weights.changing(weights=updates):
            outcome: Outcome = self.engine.change("run", work, lasting=work["mode"] != "inference" or bool(updates))
        if not self._stepped:
            self.recorder.step_ends(self.engine.change("report", lasting=False), self.engine.session)
            if not self._trains:
                self._look_for_drift()
        return outcome

    def backward(self, program: int, gradients: Pieces) -> Outcome:
        return self.engine.change("backward", program, gradients)

    def commit(self, scale: float, keys: Collection[str]) -> None:
        with unhandled():  # Some may have been frozen since.
            keys = [key for key in keys if self.weights.tensors[key].requires_grad]
        self._trains = True
        with uninterrupted(), self.weights.changing(grads=keys):
            self.engine.change("commit", scale, keys)
            self.weights.with_grad.update(keys)

    def has_room_for(self, optimizer: Optimizer) -> bool:
        """Whether the workers can hold an optimizer's state."""
        assert self.engine.plan is not None
        return optimizer in self.adopted.given or has_room_for_state(self.engine.plan, state_ratio(optimizer))

    def prepare_step(self, optimizer: Optimizer, keys: Collection[str]) -> None:
        """Make the workers ready for this optimizer's state and step."""
        for other, stepper in self.adopted:
            if other is not optimizer:
                stepper.state.follow(other)
                stepper.state.recall(keys)

    def step_on_workers(self, description: Description, own: Changes) -> Changes:
        """Have all workers take a step, or none. Returns what it wrote to the optimizer's settings."""
        if not self.engine.journal.replays and not is_separable(find_class(description)):
            self.snapshot()  # It may raise on some workers, and there is no log to go back by.
        with self.weights.changing(weights=[key for group in description["groups"] for key in group["params"]]):
            self._ledger.latest = None
            reports, changes = self.engine.change("step", description, own)
            self._weights_changed()
            self._step_ends(reports)
        return changes

    def step_on_driver_begins(self) -> None:
        """From here on, an optimizer may write to the parameters that it was given."""
        self._ledger.latest = None
        self._weights_changed()

    def step_on_driver_ends(self) -> None:
        """Count a step whose weights the next call will send."""
        if self._calls:
            self._step_ends(self.engine.change("report", lasting=False))

    def _step_ends(self, reports: dict[str, Any]) -> None:
        self._stepped = True
        self.steps += bool(self._calls)  # Several optimizers share one step.
        self.recorder.step_ends(reports, self.engine.session)
        self._look_for_drift()

    def _look_for_drift(self) -> None:
        calls, self._calls = self._calls, []
        if calls and self.engine.plan is not None:
            for message in self._drift.look(self.engine.plan, self.recorder.timeline, as_planned=calls == [True]):
                warn(message)

    def _release_replaced(self) -> None:
        """Bring home what the model no longer has under that name."""
        tensors = weights_of(self.model)
        replaced = [key for key, tensor in self.weights.tensors.items() if tensors.get(key) is not tensor]
        if replaced:
            self.weights.flush()
            entries = dict(self.engine.stream(replaced))
            with uninterrupted():
                self.engine.change("forget", replaced)
                self._release(entries)
                self._variants.keep(0)
            self.snapshot()
            self.engine.keys.difference_update(replaced)

    def _release(self, entries: dict[str, Any]) -> None:
        with uninterrupted():
            for _, stepper in self.adopted:
                for key, entry in entries.items():
                    stepper.state.receive(key, entry["state"])
                stepper.state.forget(entries)
            for key, entry in entries.items():
                self.weights.release(key, entry)

    def save(self, folder: Path, extra: dict[str, Any] | None) -> None:
        self._release_replaced()
        self.saver.save(folder, self.adopted, self.steps, extra, strict=True)

    def _flush_for_closing(self) -> None:
        self.weights.flush(all_of_them=False)
        self.engine.flush_edits()

    def close(self) -> None:
        """If the workers are lost for good, the model gets the values of the last snapshot."""
        keys, engine = list(self.weights.tensors), self.engine
        failed_before = engine.failure is not None
        try:
            if keys and not failed_before:
                try:
                    self._flush_for_closing()
                except ConfigError:  # A full disk must not keep the weights from coming home.
                    engine.journal.replays = False
                    self._flush_for_closing()
                nbytes = sum(tensor.numel() * tensor.element_size() for tensor in self.weights.tensors.values())
                if _COPIES_AT_HOME * nbytes < psutil.virtual_memory().available:
                    self._release(dict(engine.stream(keys)))
                else:  # Mapped from a file, the model need not fit.
                    self.snapshot()
        except WorkerError:
            if engine.failure is None:
                raise
        if (snapshot := engine.journal.snapshot) and self.weights.tensors:
            self.weights.take_from_driver()
            self._release({key: snapshot.entry(key) for key in self.weights.tensors})
            if engine.failure is not None:
                with contextlib.suppress(ConfigError):
                    self.saver.load_optimizers(snapshot, self.adopted)
        self._weights_changed()
        self.adopted.close()
        engine.close()
        if engine.failure is not None and not failed_before:
            raise engine.failure
