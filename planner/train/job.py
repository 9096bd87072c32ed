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

from planner.capture import tree
from planner.capture.capture import capture, reason_not_to_compare
from planner.capture.check import weights_of
from planner.capture.export import Call, call_of
from planner.errors import ConfigError, WorkerError, warn
from planner.profiling.timing import Progress
from planner.program.batch import Batch, Values
from planner.runtime.commands import Commands
from planner.runtime.driver import Outcome, Pieces, Work
from planner.runtime.invocation import Invocation, Ledger, draw_seed
from planner.runtime.optimizers import Description
from planner.schedule.actions import Mode
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.train.budget import Fit, fit
from planner.train.drift import Drift
from planner.train.engine import Engine, MicrobatchSizeChanged
from planner.train.handles import Handle, NotKept, unhandled
from planner.train.planning import choose_plan, measure_subject, subject_of
from planner.train.recall import Variants
from planner.train.saving import Saver
from planner.train.stepping import Stepper
from planner.train.variants import Variant
from planner.train.weights import Weights, refuse_foreign_tensors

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


class Job:
    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None, engine: Engine, settings: Settings
    ) -> None:
        self.model, self.optimizer, self.engine, self._settings = model, optimizer, engine, settings
        self.forward = model.forward
        self.capturing = False
        self.steps = 0
        self.recorder = engine.recorder
        self._ledger = Ledger(self, can_train=optimizer is not None)
        self.weights = Weights(engine, self.tell, self._weights_changed)
        self._stepper = Stepper(optimizer, self.weights, engine, self._step) if optimizer else None
        self.saver = Saver(model, self.weights, self._stepper, engine)
        self._variants = Variants(engine.retire, self.tell)
        self._planned: Variant | None = None
        self._numbers = itertools.count()
        self._fits: dict[Any, Fit] = {}
        self._fits_plan: Plan | None = None
        self._told: set[str] = set()
        self._drift = Drift()
        self._calls: list[bool] = []
        """For each call of this step, whether it was like the one that was profiled."""

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            if self._stepper:
                self._stepper.begin_call()
            call = call_of(self.model, self.forward, args, kwargs, lambda t: t.clone() if isinstance(t, Handle) else t)
            variant, symbols, values = self._variant(call)
            differentiable = any(result.differentiable for result in variant.whole.results.values())
            mode: Mode = "inference"
            if grad and differentiable and self.optimizer is not None:
                mode = "loss" if variant.whole.loss and not variant.habits.guess_failed else "outputs"
            unwanted = frozenset() if mode == "inference" or self._settings.keep_outputs else variant.unwanted(symbols)
            self.weights.flush()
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
                    buffers=self._buffers_for_a_repeat(variant) if mode != "inference" else None,
                    unwanted=unwanted,
                    recompute=way.recompute,
                    half=variant.half,
                    habits=variant.habits,
                ).outputs()

    def _buffers_for_a_repeat(self, variant: Variant) -> dict[str, torch.Tensor] | None:
        """Those that the call will change and that its outputs depend on, unless they are too large to keep."""
        stage = variant.whole.stages[0]
        keys = [stage.weights[name] for name in stage.once] if variant.whole.stateful else []
        if sum(self.weights.tensors[key].numel() for key in keys) > _REPEATABLE_ELEMENTS:
            return None
        return {key: entry["weight"] for key, entry in self.weights.read(keys, ["weight"]).items()}

    def _variant(self, call: Call) -> tuple[Variant, dict[str, int], Values]:
        if found := self._variants.find(call, self.weights.buffer):
            return found
        self._release_replaced()
        if self.engine.plan is None and self.optimizer is not None and not torch.is_grad_enabled():
            with torch.enable_grad():  # The plan is for training all the same.
                self._plan(self._capture(call))
        variant = self._capture(call)
        if self.engine.plan is None:
            self._plan(variant)
        self._ship(variant)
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

    def _plan(self, variant: Variant) -> None:
        self._planned = variant
        plan = self._settings.plan
        commands = self.engine.connect(plan.devices if plan else None)
        try:
            self.engine.start(commands, plan or self._solve(commands, self.engine.options))
        except BaseException:
            self.engine.disconnect()
            raise

    def _solve(self, commands: Commands, options: Options, *, refresh: bool = False) -> Plan:
        assert self._planned is not None
        settings, tensors, snapshot = self._settings, weights_of(self.model), self.engine.journal.snapshot
        read: Callable[[str], torch.Tensor] = (
            (lambda key: snapshot.entry(key)["weight"]) if snapshot else tensors.__getitem__
        )
        subject = subject_of(self.model, self.optimizer, self._planned, read, keep_outputs=settings.keep_outputs)
        profile = measure_subject(
            subject, commands, options.microbatch_size, refresh=refresh or settings.refresh, progress=settings.progress
        )
        return choose_plan(subject, profile, commands.session.cluster, options.model_copy(update={"exclude": ()}))

    def replan(self, cluster: Cluster | None, options: dict[str, Any]) -> None:
        if self.engine.plan is None:
            raise ConfigError("There is no plan to change yet. Call the model first.")
        merged = Options.of(**self.engine.options.model_dump() | options)
        self.snapshot()
        self.engine.move(cluster or self.engine.cluster, merged, partial(self._solve, options=merged, refresh=True))
        self.recorder.restart()

    def _ship(self, variant: Variant) -> None:
        tensors = weights_of(self.model)
        new = [key for key in variant.keys if key not in self.weights.tensors]
        if new or self.engine.journal.snapshot is None:
            self.snapshot()  # Workers are filled from a snapshot, so there is one from the start.
        self.engine.load(variant.number, variant, new)
        for key in new:
            self.weights.adopt(key, tensors[key])
        if self._stepper:
            self._stepper.drop(new)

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
        self.engine.snapshot(lambda folder: self.saver.save(folder, self.steps, {"step": self.steps}))

    def _weights_changed(self, parameters: bool = True) -> None:
        self._ledger.weights_version += parameters
        self._ledger.buffers_version += 1

    def run(self, work: Work) -> Outcome:
        updates = self._variants.numbered(work["program"]).whole.updates
        self.weights.outdate(updates)
        outcome: Outcome = self.engine.change("run", work, lasting=work["mode"] != "inference" or bool(updates))
        if self.optimizer is None:
            self._step_ends(self.engine.change("report", lasting=False))
        return outcome

    def backward(self, program: int, gradients: Pieces) -> Outcome:
        return self.engine.change("backward", program, gradients)

    def commit(self, scale: float, keys: Collection[str]) -> None:
        with unhandled():  # Some may have been frozen since.
            keys = [key for key in keys if self.weights.tensors[key].requires_grad]
        self.weights.outdate()
        self.engine.change("commit", scale, keys)
        self.weights.with_grad.update(keys)

    def _step(self, description: Description) -> None:
        self.weights.outdate()
        self._ledger.latest = None
        self._weights_changed()
        self.steps += 1
        self._step_ends(self.engine.change("step", description))

    def _step_ends(self, reports: dict[str, Any]) -> None:
        self.recorder.step_ends(reports, self.engine.session)
        calls, self._calls = self._calls, []
        if calls and self.engine.plan is not None:
            for message in self._drift.look(self.engine.plan, self.recorder.timeline, as_planned=calls == [True]):
                warn(message)

    def _release_replaced(self) -> None:
        """Bring home what the model no longer has under that name."""
        tensors = weights_of(self.model)
        replaced = [key for key, tensor in self.weights.tensors.items() if tensors.get(key) is not tensor]
        if replaced:
            self.saver.flush()
            self._release(dict(self.engine.stream(replaced)))
            self.engine.change("forget", replaced)
            self._variants.keep(0)
            self.snapshot()
            self.engine.keys.difference_update(replaced)

    def _release(self, entries: dict[str, Any]) -> None:
        for key, entry in entries.items():
            if self._stepper:
                self._stepper.drop([key])
                self._stepper.give_state(self.weights.tensors[key], entry["state"])
            self.weights.release(key, entry)

    def save(self, folder: Path, extra: dict[str, Any] | None) -> None:
        self._release_replaced()
        self.saver.save(folder, self.steps, extra)

    def close(self) -> None:
        """If the workers are lost for good, the model gets the values of the last snapshot."""
        keys, engine = list(self.weights.tensors), self.engine
        failed_before = engine.failure is not None
        try:
            if keys and not failed_before:
                self.saver.flush()
                nbytes = sum(tensor.numel() * tensor.element_size() for tensor in self.weights.tensors.values())
                if _COPIES_AT_HOME * nbytes < psutil.virtual_memory().available:
                    self._release(dict(engine.stream(keys)))
                else:  # Mapped from a file, the model need not fit.
                    self.snapshot()
        except WorkerError:
            if engine.failure is None:
                raise
        if snapshot := engine.journal.snapshot:
            self._release({key: snapshot.entry(key) for key in self.weights.tensors})
        self._weights_changed()
        if self._stepper:
            self._stepper.close()
        engine.close()
        if engine.failure is not None and not failed_before:
            raise engine.failure
