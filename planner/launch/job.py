"""Runs a launched script's models as pipelines. It keeps no model alive: one that the script drops frees its memory."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from planner.errors import CaptureError, ConfigError, InfeasibleError, PlannerError
from planner.frontend.pipeline import Pipeline, job_of, parallelize
from planner.launch.launchers import refuse_ranks
from planner.launch.process_tree import ProcessTree
from planner.launch.resuming import Resuming, StartingWeights
from planner.launch.watcher import FoundModel
from planner.spec.plan import Plan
from planner.spec.timeline import Timeline

_REFUSALS = (CaptureError, ConfigError, InfeasibleError)


@dataclass
class Measured:
    """The last steps of a model, for `--record`."""

    plan: Plan
    last: Timeline
    recent: deque[Timeline]
    """Without the first step, which also captures, profiles and solves."""


class LaunchedJob:
    """Parallelizes the models that a `Watcher` finds, and keeps their last steps and the first one's checkpoint."""

    def __init__(
        self,
        options: Mapping[str, Any],
        say: Callable[[str], None],
        tree: ProcessTree,
        resuming: Resuming | None = None,
        recorded_steps: int = 0,
        starting_weights: StartingWeights | None = None,
    ) -> None:
        """`options` are those of `parallelize`."""
        self._options, self._say, self._tree, self._resuming = options, functools.cache(say), tree, resuming
        self._recorded_steps, self._starting_weights = recorded_steps, starting_weights
        self.pipes: weakref.WeakValueDictionary[FoundModel, Pipeline] = weakref.WeakValueDictionary()
        self._measured: dict[FoundModel, Measured] = {}
        self._first: FoundModel | None = None
        """The first model that trains."""
        self._labels: set[str] = set()
        self._holding: set[FoundModel] = set()
        self._workers = ExitStack()
        """Keeps the local workers running from one pipeline to the next."""
        self._others: set[int] = set()

    def start(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """Make a model's pipeline. A frozen one's is for inference, whatever optimizers have it."""
        refuse_ranks()
        options, first = dict(self._options), self._first is None and not model.frozen
        if first and self._resuming:
            self._resuming.claim(model.label)
        elif not model.frozen:
            self._refuse_to_resume(model)
        self._announce(model)
        if self._starting_weights and self._first is None:
            self._starting_weights.fill(model.module) if first else self._starting_weights.offer(model, optimizers)
        if not first and (self._first or self.pipes):
            options.pop("pin", None)  # It names the first model's layers.
        if not any(parameter.is_meta for parameter in model.module.parameters()):
            options.pop("weights", None)
        try:
            pipe = parallelize(model.module, None if model.frozen else list(optimizers) or None, **options)
        except _REFUSALS as error:
            if not model.frozen:
                raise
            return self._tell_of_refusal(model, error)
        self.pipes[model], job_of(pipe).driver.replanner.name = pipe, model.label
        self._tree.add("parallelized", model.label)
        if self._resuming:
            self._tree.note_pipeline()
        if first:
            self._first = model
            self._resuming.start(job_of(pipe)) if self._resuming else None

    def _announce(self, model: FoundModel) -> None:
        kind = type(model.called).__name__
        if model.label in self._labels:
            self._say(f"{model.label} trains now, and is planned again.")
        elif not self.pipes:
            name = model.label if model.label.startswith(kind) else f"{kind} ({model.label})"
            self._say(f"Parallelizing {name}{', for inference' * model.frozen}.")
        else:
            what = "too, for inference" if model.frozen else "too"
            self._say(f"Parallelizing {model.label} {what}. To keep it in this process, name the others with --model.")
        self._labels.add(model.label)

    def stop(self, model: FoundModel) -> None:
        """Leave an ordinary model."""
        self._measured.pop(model, None)
        self._close(model)
        self.pipes.pop(model, None)

    def _close(self, model: FoundModel) -> None:
        if model.frozen:  # Its wrapper stands in front of the pipeline's.
            model.unwrap_forward()
        if pipe := self.pipes.get(model):
            pipe.close()

    def _refuse_to_resume(self, model: FoundModel) -> None:
        if self._resuming:
            self._resuming.note_second_model(model.label)

    def infer(self, model: FoundModel, forward: Callable[[], Any]) -> Any:
        """Run a frozen model. One that cannot be a pipeline goes back to the script's process, and does the same."""
        if (pipe := self.pipes.get(model)) is None or job_of(pipe).capturing:
            return forward()
        if self._resuming and self._first is None and job_of(pipe).weights.has_gradients:
            self._resuming.note_training_by_hand(model.label)
        try:
            outputs = forward()
        except _REFUSALS as error:
            self.stop(model)
            self._tell_of_refusal(model, error)
        else:
            self._count_step(model)
            return outputs
        return forward()

    def _tell_of_refusal(self, model: FoundModel, error: PlannerError) -> None:
        self._say(f"Warning: {model.label} runs in this process after all. {error}")

    def _count_step(self, model: FoundModel) -> None:
        """Note that a step has ended or, if the model is frozen, a call."""
        if (pipe := self.pipes.get(model)) is None:
            return
        driver = job_of(pipe).driver
        if model not in self._holding and driver.connected:
            self._holding.add(model)
            self._workers.push(driver.hold_processes())
        if self._recorded_steps and driver.timed_plan:
            last, known = pipe.timeline(), self._measured.get(model)
            self._measured[model] = Measured(
                pipe.plan, last, known.recent if known else deque(maxlen=self._recorded_steps)
            )
            self._measured[model].recent.extend([last] if known else [])

    def measured(self) -> list[tuple[str, Measured]]:
        """The models that have run on the workers, by their labels. Those that train come first."""
        return [(model.label, self._measured[model]) for model in sorted(self._measured, key=lambda each: each.frozen)]

    def call(self, model: FoundModel, run: Callable[[], Any], arguments: Any) -> Any:
        """Run a call."""
        return run()

    def before_step(self, optimizer: Optimizer, frame: FrameType, *, closure: bool) -> None:
        """Note that a step begins."""

    def after_step(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """Note that a model's step has ended."""
        if self._first not in (None, model):
            self._refuse_to_resume(model)
        elif self._first is None and self._resuming:
            self._resuming.note_early_step(model.label)
        if not (model.frozen or (self._resuming and self._resuming.replaying)):
            self._count_step(model)

    def other_step(self, optimizer: Optimizer) -> None:
        """Tell of training that the cluster has no part in."""
        kind = type(optimizer).__name__
        if id(optimizer) not in self._others:  # A GAN's other half may well step before it is found.
            self._others.add(id(optimizer))
        elif self.pipes:
            self._say(f"What the other {kind} trains runs in this process. To parallelize it, name it with --model.")
        else:
            self._say("The script trains, and nothing is parallelized so far. Name its model with --model NAME.")

    def note_own_pipeline(self) -> None:
        """Note that the script calls `parallelize` itself."""
        self._tree.add("parallelized")

    def close(self) -> None:
        """Write the last checkpoint, and leave ordinary models."""
        with self._workers, ExitStack() as stack:
            for model, pipe in list(self.pipes.items()):
                if self._resuming and self._resuming.behind and model is self._first:
                    stack.callback(job_of(pipe).driver.close)  # Its weights are not the script's, and stay away.
                else:
                    stack.callback(self._close, model)
