"""Takes one optimizer's step, once: on the workers where that is known to be right, and else on the driver.

torch lets a hook replace the arguments of `step`, `self` among them. For a step on the workers, the class's own code is
so given a stand-in without parameters. For one on the driver, the parameters become ordinary tensors first.
"""

from __future__ import annotations

import functools
import inspect
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from planner.driver.interrupts import InterruptHold
from planner.errors import ConfigError
from planner.frontend.budget import has_room_for_state
from planner.frontend.job import JobState
from planner.frontend.optimizers.state import RemoteStates, SentState, place_steps, put_state
from planner.program import optimizers
from planner.program.nested import map_tensors
from planner.program.optimizers import Changes, Description, StepOn
from planner.program.torch_internals import step_hooks
from planner.protocol.job_messages import StepOptimizer
from planner.spec.units import format_bytes


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters of all groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_ratio(optimizer: Optimizer) -> int:
    """The size of an optimizer's state over that of its parameters, or more, where it was not measured."""
    cls = type(optimizer)
    return optimizers.usual_state_ratio(
        {"module": cls.__module__, "name": cls.__name__, "groups": optimizer.param_groups}
    )


def reason_for_driver(optimizer: Optimizer, step_on: StepOn) -> str | None:
    """Why an optimizer cannot step on the workers, if it cannot. Raises if the user has asked for the impossible."""
    cls = type(optimizer)
    if step_on == "driver":
        return "`step_on` says so"
    if step_on == "workers":
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS searches along all parameters at once, so no worker can step it. Drop `step_on`.")
        optimizers.refuse_unimportable(cls)
        return None
    if not optimizers.is_separable(cls):
        return 'it is not known to treat each parameter by itself (if it does, pass `step_on="workers"`)'
    return "it is differentiable" if optimizer.defaults.get("differentiable") else None


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _without_numbers(value: Any) -> Any:
    """A description without the values that a scheduler changes. A 0 stays, since it may switch some state off."""
    if isinstance(value, dict):
        return {name: each if name == "params" else _without_numbers(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_numbers(each) for each in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape
    return float if isinstance(value, float) and 0 < value < 1 else value


class Stepper:
    """Hooks into the step of one optimizer, which it does not keep alive."""

    def __init__(self, optimizer: Optimizer, job: JobState, states: RemoteStates, place: int | None) -> None:
        """`place` is among the optimizers that were given."""
        self._job, self._states, self._step_on = job, states, job.options.step_on
        self._has_room = place is not None
        """Whether the workers are known to have room for its state."""
        self.label = uuid.uuid4().hex if place is None else f"given {place}"
        """Tells it from others of its class and parameters in a checkpoint."""
        self._reason = reason_for_driver(optimizer, self._step_on)
        self._hold: InterruptHold | None = None
        self._description: Description | None = None
        self._last_kind: object = None
        self._sent: SentState | None = None
        self._went_well: object = None
        """The kind of the last step, if another like it cannot raise, and so needs no waiting for."""
        self._hooks = optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)

    def put_hooks_innermost(self, optimizer: Optimizer) -> None:
        """Let the user's own hooks see the step from outside."""
        before, after = step_hooks(optimizer)
        before.move_to_end(self._hooks[0].id)
        after.move_to_end(self._hooks[1].id, last=False)

    def _keys(self, optimizer: Optimizer) -> list[str]:
        return self._job.weights.keys_of(parameters_of(optimizer))

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        lock, step_frame = self._job.driver.lock, sys._getframe(1)
        with lock:
            if self._hold is not None and not self._hold.lapsed():  # A subclass calls `super().step()`.
                return None
            self._release()
            self._job.driver.barrier()  # Here Ctrl-C is not held back yet.
        self._job.driver.refuse_after_late_error()
        hooks = step_hooks(optimizer)[0].values()
        shared = sum(isinstance(getattr(hook, "__self__", None), Stepper) for hook in hooks) > 1
        reason = "it trains the models of several pipelines" if shared else self._reason
        if reason is None and (closure := kwargs.get("closure", args[1] if len(args) > 1 else None)) is not None:
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], kwargs | {"closure": lambda: loss}
        with lock:
            self._description = None
            if (reason := reason or self._describe(optimizer)) is not None:
                self._bring_to_driver(optimizer, reason)
            self._hold = InterruptHold(step_frame)
            lock.reserve(step_frame)
        if reason is None:
            assert self._description is not None
            empty = self._description | {"groups": [group | {"params": []} for group in self._description["groups"]]}
            return (optimizers.rebuild(type(optimizer), empty, {}), *args[1:]), kwargs

        def wrapped(value: Any) -> Any:
            is_closure = inspect.isroutine(value) or isinstance(value, functools.partial)
            return self._ending_on_driver(value, optimizer, reason) if is_closure else value

        return tuple(map(wrapped, args)), {name: wrapped(value) for name, value in kwargs.items()}

    def _describe(self, optimizer: Optimizer) -> str | None:
        """Make ready for a step on the workers, or say why this one is not. An empty reason needs no telling."""
        keys, weights = self._keys(optimizer), self._job.weights
        forced = self._step_on == "workers"
        if not keys or not (forced or weights.on_driver.isdisjoint(keys)):  # Another optimizer has fetched them.
            return ""
        planned = forced or self._has_room
        if not (planned or has_room_for_state(self._job.driver.replanner.budget(), state_ratio(optimizer))):
            return "the plan has no room for its state (`pipe.replan()` would make some)"
        try:
            self._description = optimizers.describe(optimizer, weights.key_of)
        except ConfigError:
            if forced:
                raise
            return "it has settings that cannot be sent to a worker"
        # Any of the forms may be the next plan's, under which a recovery replays this step.
        plan = self._job.driver.plan
        forms = [plan.profile.form, *(other.form for other in plan.profile.other_forms)] if plan else []
        split = {key for form in forms for key in form.split}
        if split.intersection(keys) and not optimizers.is_elementwise(self._description):
            for group in self._description["groups"]:
                group["params"] = [k for k in group["params"] if k not in split or k in weights.with_grad]
            if not optimizers.is_separable(type(optimizer)) or split.intersection(keys) & weights.with_grad:
                self._description = None
                return f"it needs {min(split.intersection(keys))} whole, which may be split (`split=False` avoids that)"
        return None

    def _bring_to_driver(self, optimizer: Optimizer, reason: str) -> None:
        """Frozen parameters stay where they are, and are fetched only if the optimizer looks at them."""
        weights, keys = self._job.weights, self._keys(optimizer)
        self._states.fetch(keys)
        place_steps(optimizer)
        wanted = [key for key in keys if weights.tensors[key].requires_grad or key in weights.with_grad]
        if wanted and reason and self._step_on != "driver":
            size = format_bytes(sum(weights.tensors[key].numel() * weights.tensors[key].element_size() for key in keys))
            self._job.tell(
                f"{type(optimizer).__name__} steps on the driver, since {reason}. That is exact, but its state stays "
                f"here, and each step fetches up to {size} of gradients and sends as much back."
            )
        self._job.driver.barrier()
        weights.bring_to_driver(wanted)
        if keys:
            self._job.driver.values_changed(keys=keys)
        if (dense := weights.densified.intersection(keys)) and not _is_torchs(optimizer):
            raise ConfigError(
                f"The gradient of {min(dense)} is sparse, but the loop has written to it, which made it dense. "
                f"{type(optimizer).__name__} may treat that otherwise. Only scale it, and use `zero_grad()` as it is."
            )

    def _ending_on_driver(self, closure: Callable[..., Any], optimizer: Optimizer, reason: str) -> Callable[..., Any]:
        @functools.wraps(closure)
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            with self._job.driver.lock:
                self._bring_to_driver(optimizer, reason)
            return loss

        return evaluate

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        description, self._description = self._description, None
        if description is None and (self._hold is None or self._hold.frame is not sys._getframe(1)):
            return
        with self._job.driver.lock:
            try:
                if description is not None:
                    self._step_on_workers(optimizer, description)
                else:
                    self._job.driver.end_step()
                    if len(self._job.driver.lock.threads) > 1:  # Ordinary tensors would let them past the lock.
                        self._job.weights.take_from_driver()
            finally:
                self._release()

    def tidy_up(self) -> None:
        """Let go of a step that raised, whose frame would keep the optimizer alive."""
        if self._hold is not None and self._hold.lapsed():
            self._release()

    def _release(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            self._job.driver.lock.reserve(None)
            hold.release()

    def _step_on_workers(self, optimizer: Optimizer, description: Description) -> None:
        job, keys, separable = self._job, self._keys(optimizer), optimizers.is_separable(type(optimizer))
        if not (job.driver.can_undo or separable):
            job.checkpointer.snapshot()  # The step may raise on some workers, and there is no log to go back by.
        states = self._states
        if self._sent and not self._sent.holds(optimizer, keys, states.touches):
            self._sent = None
        sent, self._has_room, known = not self._sent and states.send(optimizer, keys), True, len(optimizer.state)
        with job.weights.changing(weights=keys), self._own_part(optimizer, keys) as own:
            kind = job.driver.step_mark, _without_numbers(description), job.weights.with_grad.intersection(keys)
            awaited, self._went_well = kind != self._went_well, None
            reports, changes = job.driver.step(StepOptimizer(description, own, awaited))
        # Those of torch's that have nothing but tensors make them at the first step of a kind, and then keep them.
        only_tensors = separable and _is_torchs(optimizer) and not isinstance(optimizer, torch.optim.SparseAdam)
        repeated, self._last_kind = not sent and kind[1:] == self._last_kind, kind[1:]
        states.follow_step(optimizer, keys, same_layout=repeated and only_tensors)
        if new := set(list(optimizer.state)[known:]):  # Plain PyTorch enters them in the order of the parameters.
            for parameter in filter(new.__contains__, parameters_of(optimizer)):
                optimizer.state[parameter] = optimizer.state.pop(parameter)
        # torch's own optimizers raise for what they are given, and never for its values.
        if job.options.overlap and not changes and _is_torchs(optimizer):
            self._went_well = kind
        if self._sent is None and repeated and only_tensors:
            self._sent = states.as_sent(optimizer, keys)
        for index, name, value in changes:
            (vars(optimizer) if index is None else optimizer.param_groups[index])[name] = value
        self._job.driver.end_step(reports)

    @contextmanager
    def _own_part(self, optimizer: Optimizer, keys: list[str]) -> Iterator[Changes]:
        """Step the parameters that no worker has, and take that back if the block raises."""
        separable, key_of = optimizers.is_separable(type(optimizer)), self._job.weights.key_of
        parameters = parameters_of(optimizer)
        own = {
            str(id(p)): p
            for p in (parameters if len(parameters) > len(keys) else ())
            if key_of(p) is None and (p.grad is not None or not separable)
        }
        if not own:
            yield []
            return
        states = {key: optimizer.state.get(p, {}) for key, p in own.items()}
        before = map_tensors(lambda tensor: tensor.detach().clone(), (own, states))
        try:
            yield optimizers.step(optimizers.describe(optimizer, lambda p: str(id(p))), own, states)
        except BaseException:
            for key, parameter in own.items():
                parameter.detach().copy_(before[0][key])
                put_state(optimizer.state, parameter, before[1][key])
            raise
        optimizer.state.update({own[key]: state for key, state in states.items() if state})

    def close(self, optimizer: Optimizer) -> None:
        """Leave an ordinary optimizer."""
        for hook in self._hooks:
            hook.remove()
        self._sent = None
        place_steps(optimizer)
        self._release()
