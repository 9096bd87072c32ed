"""Finds the optimizers that step on a model's parameters, whenever and wherever they were made."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from planner.errors import ConfigError
from planner.frontend.optimizers.stepping import StepOn, Stepper, parameters_of, reason_for_driver
from planner.program import optimizers
from planner.program.optimizers import Description

USUAL_STATE_RATIO = 2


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


def state_ratio(optimizer: Optimizer) -> int:
    """The size of an optimizer's state over that of its parameters, or more, where it was not measured."""
    if type(optimizer) is torch.optim.SGD:
        return int(any(group["momentum"] for group in optimizer.param_groups))
    third = any(group.get("amsgrad") or group.get("centered") for group in optimizer.param_groups)
    return USUAL_STATE_RATIO + third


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

    def __init__(self, model: nn.Module, given: Sequence[Optimizer], adopt: Callable[[Optimizer], Stepper]) -> None:
        self._model, self.given, self._adopt = model, given, adopt
        self._steppers = weakref.WeakKeyDictionary({optimizer: adopt(optimizer) for optimizer in reversed(given)})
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
            if optimizers.is_rebuilt(optimizer) or own.isdisjoint(map(id, self._model.parameters())):
                return
            stepper = self._adopt(optimizer)
        self._steppers[optimizer] = stepper
        stepper.put_hooks_innermost(optimizer)

    def close(self) -> None:
        """Leave ordinary optimizers."""
        self._unhook()
        for optimizer, stepper in self:
            stepper.close(optimizer)
        self._steppers.clear()
