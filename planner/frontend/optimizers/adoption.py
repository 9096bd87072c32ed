"""Finds the optimizers that step on a model's parameters, whenever and wherever they were made."""

from __future__ import annotations

import gc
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
    return [item for item in items if isinstance(item, Optimizer) and _is_hooked(item)]


def _is_hooked(optimizer: Optimizer) -> bool:
    """Whether torch's constructor has run, and so its hooks do. A wrapper that only inherits passes steps on."""
    return hasattr(type(optimizer).step, "hooked") and "param_groups" in vars(optimizer)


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

    def __init__(self, job: JobState, given: Sequence[Optimizer], snapshot: Callable[[], None]) -> None:
        self._job, self.given, self._snapshot = job, given, snapshot
        self.missed_checkpoint = False
        """A checkpoint was loaded that had the state of an optimizer which did not exist yet."""
        self._steppers = weakref.WeakKeyDictionary(
            {optimizer: Stepper(optimizer, job, self._prepare, place) for place, optimizer in enumerate(given)}
        )
        notice = weakref.WeakMethod(self._notice)  # The hook is the whole process's, and must keep no job alive.
        hook = register_optimizer_step_pre_hook(lambda optimizer, *_: (method := notice()) and method(optimizer))
        self._unhook = weakref.finalize(self, hook.remove)

    def __iter__(self) -> Iterator[tuple[Optimizer, Stepper]]:
        """The one that stepped last comes first."""
        return reversed(list(self._steppers.items()))

    def _trains_the_model(self, optimizer: Optimizer) -> bool:
        own = set(map(id, parameters_of(optimizer)))
        return not optimizers.is_rebuilt(optimizer) and not own.isdisjoint(map(id, self._job.model.parameters()))

    def drop_dead(self) -> None:
        """Forget the optimizers that the script has dropped, which must not be saved by chance."""
        for stepper in list(self._steppers.values()):
            stepper.tidy_up()
        if len(self._steppers) > 1:
            gc.collect()

    def others(self) -> list[Optimizer]:
        """The optimizers of the model that exist, and have been neither given nor seen to step."""
        gc.collect()
        found = [item for item in gc.get_objects() if issubclass(type(item), Optimizer) and _is_hooked(item)]
        return [each for each in found if each not in self._steppers and self._trains_the_model(each)]

    def adopt(self, optimizer: Optimizer) -> Stepper:
        """Take an optimizer in, if need be, and put it first."""
        stepper = self._steppers.pop(optimizer, None) or Stepper(optimizer, self._job, self._prepare, None)
        self._steppers[optimizer] = stepper
        return stepper

    def _notice(self, optimizer: Optimizer) -> None:
        if optimizer not in self._steppers:
            if not self._trains_the_model(optimizer):
                return
            if self.missed_checkpoint:
                self._job.tell(
                    f"This {type(optimizer).__name__} starts without the state in the loaded checkpoint. To resume it, "
                    "make it before `pipe.load`, with the class and the parameter groups that were saved."
                )
        self.adopt(optimizer).put_hooks_innermost(optimizer)

    def _prepare(self, optimizer: Optimizer, keys: list[str]) -> None:
        for other, stepper in self:
            if other is not optimizer:
                stepper.state.follow(other)
                stepper.state.bring_back(keys)
        if not self._job.driver.journal.replays and not optimizers.is_separable(type(optimizer)):
            self._snapshot()  # The step may raise on some workers, and there is no log to go back by.

    def close(self) -> None:
        """Leave ordinary optimizers."""
        self._unhook()
        for optimizer, stepper in self:
            stepper.close(optimizer)
        self._steppers.clear()
