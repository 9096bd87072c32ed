"""Finds the optimizers that step on a model's parameters, whenever and wherever they were made."""

from __future__ import annotations

import gc
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from planner import patches
from planner.errors import ConfigError
from planner.frontend.frames import variables_of
from planner.frontend.job import JobState
from planner.frontend.optimizers.state import RemoteStates
from planner.frontend.optimizers.stepping import Stepper, parameters_of, reason_for_driver, state_ratio
from planner.program import optimizers
from planner.program.optimizers import Description, StepOn

_MAX_MEMBERS = 256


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
    on_workers.sort(key=lambda o: -state_ratio(o) * sum(p.numel() for p in parameters_of(o) if not is_lazy(p)))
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

    def __init__(self, job: JobState, given: Sequence[Optimizer]) -> None:
        self._job, self.given, job.optimizers = job, given, self
        self.missed_checkpoint = False
        """A checkpoint was loaded that had the state of an optimizer which did not exist yet."""
        self.states = RemoteStates(job.weights, job.driver)
        self._steppers = weakref.WeakKeyDictionary(
            {optimizer: Stepper(optimizer, job, self.states, place) for place, optimizer in enumerate(given)}
        )
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """The optimizers that were made while the pipeline was open, or were found when it loaded a checkpoint."""
        self._unpatch = weakref.finalize(self, patches.together(_watch(weakref.ref(self))).close)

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
        """The optimizers of the model that have been neither given nor seen to step, as far as they can be found.

        One that is older than the pipeline is found if a caller has it in a variable, or in that one's attributes.
        """
        self._known.update(_in_variables())
        gc.collect()
        return [each for each in self._known if each not in self._steppers and self._trains_the_model(each)]

    def adopt(self, optimizer: Optimizer) -> Stepper:
        """Take an optimizer in, if need be, and put it first."""
        stepper = self._steppers.pop(optimizer, None)
        self._steppers[optimizer] = stepper = stepper or Stepper(optimizer, self._job, self.states, None)
        return stepper

    def _notice(self, optimizer: Optimizer) -> None:
        if optimizer not in self._steppers and not self._trains_the_model(optimizer):
            return
        with self._job.driver.lock:
            if self.missed_checkpoint and optimizer not in self._steppers:
                name = type(optimizer).__name__
                if optimizer not in self._known:
                    raise ConfigError(f"`pipe.load` did not know of this {name}. Pass it to `parallelize`.")
                self._job.tell(
                    f"This {name} starts without the state in the loaded checkpoint. To resume it, make it before "
                    "`pipe.load`, with the class and the parameter groups that were saved."
                )
            self.adopt(optimizer).put_hooks_innermost(optimizer)

    def close(self) -> None:
        """Leave ordinary optimizers."""
        self._unpatch()
        for optimizer, stepper in self:
            stepper.close(optimizer)
        self._steppers.clear()


def _watch(reference: Callable[[], Adopted | None]) -> Iterator[patches.Patch]:
    """The patches are the whole process's, so they must keep no job alive."""

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if adopted := reference():
            adopted._notice(optimizer)

    def add_param_group(plain: Any, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        plain(optimizer, param_group)
        if adopted := reference():
            adopted._known.add(optimizer)

    hook = register_optimizer_step_pre_hook(before_step)
    yield patches.register("optimizers' step hooks", hook.remove, "pipeline", "Any optimizer may step on the model.")
    yield patches.wrap(Optimizer, "add_param_group", add_param_group, "pipeline", "A checkpoint may have its state.")


def _in_variables() -> list[Optimizer]:
    """The optimizers that the callers have in a variable, or up to two containers or attributes inside one."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    values = {id(each): each for frame in frames for _, each in variables_of(frame)}
    for _ in range(2):
        values |= {id(each): each for value in values.values() for each in _members(value)}
    return [each for each in values.values() if issubclass(type(each), Optimizer) and _is_hooked(each)]


def _members(value: Any) -> Iterable[Any]:
    """The first items of a container, or an object's attributes. None of the object's own code runs."""
    if type(value) not in (list, tuple, dict):
        try:
            value = {} if issubclass(type(value), (type, ModuleType)) else object.__getattribute__(value, "__dict__")
        except AttributeError:
            return ()
    return itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_MEMBERS)
