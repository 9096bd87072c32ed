"""Finds the optimizers that step on a model's parameters, whenever and wherever they were made."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from planner.errors import ConfigError
from planner.frontend.job import JobState
from planner.frontend.optimizers.stepping import Stepper, parameters_of, reason_for_driver, state_ratio
from planner.program import optimizers
from planner.program.optimizers import Description, StepOn


def find_optimizers(given: Any) -> list[Optimizer]:
    """The optimizers that are, or are inside, an optimizer, a library's wrapper, or a list of those."""
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    for item in items:
        if not _steps(item):
            raise ConfigError(
                f"The second argument is the optimizer, not a {type(item).__name__}. "
                "Without one, pass `cluster=` by name."
            )
    for item in items:  # It grows.
        for value in getattr(item, "__dict__", {}).values():
            inner = value if isinstance(value, (list, tuple)) else [value]
            items += [each for each in inner if _steps(each) and not any(each is known for known in items)]
    # torch marks the step of a class whose constructor has run. A wrapper that only inherits passes steps on.
    return [item for item in items if isinstance(item, Optimizer) and hasattr(type(item).step, "hooked")]


def _steps(value: Any) -> bool:
    return callable(getattr(type(value), "step", None))


def planned_for(known: Sequence[Optimizer], step_on: StepOn) -> Description:
    """The optimizer whose time and memory a plan counts on: the largest that steps on the workers.

    While none is known that is AdamW, and if all step on the driver, SGD, which has no state.
    """
    on_workers = [optimizer for optimizer in known if reason_for_driver(optimizer, step_on) is None]
    on_workers.sort(key=lambda o: -state_ratio(o) * sum(parameter.numel() for parameter in parameters_of(o)))
    for optimizer in on_workers:
        try:
            return optimizers.describe(optimizer, lambda _: None)
        except ConfigError:
            if step_on == "workers":
                raise
    cls = torch.optim.SGD if known or step_on == "driver" else torch.optim.AdamW
    return optimizers.describe(cls([torch.zeros(1)], lr=1e-3), lambda _: None)


class Adopted:
    """The optimizers of one job, each with its stepper. Any other that steps on the model joins them at that moment."""

    def __init__(
        self,
        job: JobState,
        given: Sequence[Optimizer],
        resume: Callable[[Optimizer], None],
        snapshot: Callable[[], None],
    ) -> None:
        """`resume` is called for each optimizer that was not `given`, before its first step."""
        self._job, self.given, self._resume, self._snapshot = job, given, resume, snapshot
        self._steppers = weakref.WeakKeyDictionary(
            {optimizer: Stepper(optimizer, job, self._prepare, planned=True) for optimizer in reversed(given)}
        )
        notice = weakref.WeakMethod(self._notice)  # The hook is the whole process's, and must keep no job alive.
        hook = register_optimizer_step_pre_hook(lambda optimizer, *_: (method := notice()) and method(optimizer))
        self._unhook = weakref.finalize(self, hook.remove)

    def __iter__(self) -> Iterator[tuple[Optimizer, Stepper]]:
        """The one that stepped last comes first."""
        return reversed(list(self._steppers.items()))

    def _notice(self, optimizer: Optimizer) -> None:
        stepper = self._steppers.pop(optimizer, None)
        if stepper is None:
            own = set(map(id, parameters_of(optimizer)))
            if optimizers.is_rebuilt(optimizer) or own.isdisjoint(map(id, self._job.model.parameters())):
                return
            self._resume(optimizer)
            stepper = Stepper(optimizer, self._job, self._prepare, planned=False)
        self._steppers[optimizer] = stepper
        stepper.put_hooks_innermost(optimizer)

    def _prepare(self, optimizer: Optimizer, keys: list[str]) -> None:
        for other, stepper in self:
            if other is not optimizer:
                stepper.state.follow(other)
                stepper.state.recall(keys)
        if not self._job.driver.journal.replays and not optimizers.is_separable(type(optimizer)):
            self._snapshot()  # The step may raise on some workers, and there is no log to go back by.

    def close(self) -> None:
        """Leave ordinary optimizers."""
        self._unhook()
        for optimizer, stepper in self:
            stepper.close(optimizer)
        self._steppers.clear()
