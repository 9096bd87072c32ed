"""Runs a launched script's models as pipelines."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from planner.errors import CaptureError, ConfigError, InfeasibleError, PlannerError
from planner.frontend.pipeline import Pipeline, job_of, parallelize
from planner.frontend.stand_ins import ForwardWrapper
from planner.launch.resuming import Resuming, StartingWeights
from planner.launch.watcher import FoundModel
from planner.spec.timeline import Timeline

_REFUSALS = (CaptureError, ConfigError, InfeasibleError)


@dataclass
class Launched:
    """The pipeline of one model, with its last steps."""

    pipe: Pipeline
    recent: deque[Timeline]
    steps: int = 0
    """The model's steps or, if it is frozen, its calls."""
    guard: ForwardWrapper | None = None

    @property
    def is_timed(self) -> bool:
        """Whether a step has run on the workers."""
        return bool(self.steps and job_of(self.pipe).driver.timed_plan)

    def count_step(self) -> None:
        """Note that a step has ended."""
        self.steps += 1
        # The first step also captures, profiles and solves.
        if self.recent.maxlen and self.steps > 1 and self.is_timed:
            self.recent.append(self.pipe.timeline())

    def close(self) -> None:
        """Leave an ordinary model."""
        if self.guard:
            self.guard.remove()
        self.pipe.close()


class LaunchedJob:
    """Parallelizes the models that a `Watcher` finds, and keeps their last steps and the first one's checkpoint."""

    def __init__(
        self,
        options: Mapping[str, Any],
        say: Callable[[str], None],
        resuming: Resuming | None = None,
        recorded_steps: int = 0,
        starting_weights: StartingWeights | None = None,
    ) -> None:
        """`options` are those of `parallelize`."""
        self._options, self._say, self._resuming = options, functools.cache(say), resuming
        self._recorded_steps, self._starting_weights = recorded_steps, starting_weights
        self.launched: dict[FoundModel, Launched] = {}
        self._others: set[int] = set()

    def _is_first(self, model: FoundModel) -> bool:
        return next(iter(self.launched), model) is model

    def start(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """Make a model's pipeline."""
        options, first = dict(self._options), self._is_first(model)
        if first:
            self._say(f"Parallelizing {type(model.module).__name__}.")
            if self._starting_weights:
                self._starting_weights.fill(model.module)
        else:
            if not model.frozen:
                self._refuse_to_resume(model)
            what = "too, for inference" if model.frozen else "too"
            self._say(f"Parallelizing {model.label} {what}. To keep it in this process, name the others with --model.")
            options.pop("pin", None)  # It names the first model's layers.
        try:
            pipe = parallelize(model.module, list(optimizers) or None, **options)
        except _REFUSALS as error:
            if not model.frozen:
                raise
            return self._tell_of_refusal(model, error)
        if first and self._resuming:
            self._resuming.start(job_of(pipe))
        guard = ForwardWrapper(model.module, functools.partial(self._call_frozen, model)) if model.frozen else None
        self.launched[model] = Launched(pipe, deque(maxlen=self._recorded_steps), guard=guard)

    def _refuse_to_resume(self, model: FoundModel) -> None:
        if self._resuming:
            self._resuming.note_second_model(model.label)

    def _call_frozen(self, model: FoundModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A frozen model that cannot be a pipeline goes back to the script's process, where it does the same."""
        if (launched := self.launched.get(model)) is None:
            return forward(*args, **kwargs)
        try:
            outputs = forward(*args, **kwargs)
        except _REFUSALS as error:
            self.launched.pop(model).close()
            self._tell_of_refusal(model, error)
        else:
            launched.count_step()
            return outputs
        return forward(*args, **kwargs)

    def _tell_of_refusal(self, model: FoundModel, error: PlannerError) -> None:
        self._say(f"Warning: {model.label} runs in this process after all. {error}")

    def call(self, model: FoundModel, run: Callable[[], Any], arguments: Any) -> Any:
        """Run a call."""
        return run()

    def before_step(self, optimizer: Optimizer, frame: FrameType, *, closure: bool) -> None:
        """Note that a step begins."""

    def after_step(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """Note that a model's step has ended."""
        if not self._is_first(model):
            self._refuse_to_resume(model)
        if not (model.frozen or (self._resuming and self._resuming.replaying)):
            self.launched[model].count_step()

    def other_step(self, optimizer: Optimizer) -> None:
        """Tell of training that the cluster has no part in."""
        kind = type(optimizer).__name__
        if id(optimizer) not in self._others:  # A GAN's other half may well step before it is found.
            self._others.add(id(optimizer))
        elif self.launched:
            self._say(f"What the other {kind} trains runs in this process. To parallelize it, name it with --model.")
        else:
            self._say("The script trains, and nothing is parallelized so far. Name its model with --model NAME.")

    def close(self) -> None:
        """Write the last checkpoint, and leave ordinary models."""
        with ExitStack() as stack:
            for model, launched in self.launched.items():
                if self._resuming and self._resuming.behind and self._is_first(model):
                    # Its weights are not the script's, and stay away.
                    stack.callback(job_of(launched.pipe).driver.close)
                else:
                    stack.callback(launched.close)
