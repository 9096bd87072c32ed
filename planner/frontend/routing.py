"""Decides where each call of the model, or of a part of it, runs. The first of three ways that is exact is taken.

1. *Whole*: the call is captured, and runs on the workers.
2. *In pieces*: the module is *opened*. Its Python runs here as it is, and each sub-module that it calls is a piece,
   which is captured by itself or else opened in turn.
3. *Here*, on fetched weights: a module that has nothing to open.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from planner.capture.export import refuse_unknown_torch
from planner.capture.mistakes import must_be_repeated, take_buffers
from planner.capture.state import Unwatched
from planner.errors import CaptureError, ConfigError, InfeasibleError, PlannerError, WorkerError
from planner.frontend.adapters import called_module
from planner.frontend.calling import Caller, Uncapturable
from planner.frontend.exporting import refuse_tracing
from planner.frontend.job import JobState
from planner.frontend.pieces.graph import weight_bytes
from planner.frontend.pieces.runner import Pieces
from planner.frontend.planning import Planner
from planner.frontend.saving import Saver
from planner.frontend.stand_ins import Forward, StandIns
from planner.program.error_classes import also, class_name
from planner.program.torch_internals import (
    MODULE_HOOKS,
    derived_attributes,
    has_global_hooks,
    has_partial_backward_hooks,
    in_backward,
    leaves,
)

_SMALL_SHARE, _SMALL_BYTES = 0.1, 2**20
"""A part that is small by both is quicker fetched than captured."""
_LARGE_SHARE, _MAIN_SHARE = 0.25, 0.5
"""A large part is worth sending for its own sake. A main one is what the user wants on the workers."""
_MAX_PARTS = 12
"""A loop that calls more would push their captures out in turn."""
_WORTH_A_CAPTURE_BYTES = 2**16
"""A module without parameters is a piece if that keeps an input of this size on the workers."""
_GLOBAL_HOOKS = "A hook is registered for all modules, so each has to be called in the script's process."
_PARTIAL_HOOK = "A hook of `register_backward_hook` sees the last operator of its module. Use the full one instead."


def _has_layers(module: nn.Module) -> bool:
    return sum(next(each.parameters(recurse=False), None) is not None for each in module.modules()) > 1


def _is_routable(module: nn.Module) -> bool:
    """Whether a call of it goes through its `forward`, which then needs nothing that a hook has computed."""
    own = isinstance(module, torch.jit.ScriptModule) or derived_attributes(module)
    return not own and type(module).forward is not nn.Module.forward


def _circumstances(module: nn.Module) -> object:
    """What mostly decides whether a module can be captured. A hook counts by its code, since it may be made anew."""
    tables = ((at, vars(each)[table]) for at, each in enumerate(module.modules()) if at for table in MODULE_HOOKS)
    hooks = tuple((at, getattr(hook, "__code__", type(hook))) for at, table in tables for hook in table.values())
    return torch.is_grad_enabled(), module.training, hooks


class Router(Unwatched):
    """Stands in for the forwards of a model and of its larger parts, and of all modules inside one that is opened."""

    def __init__(
        self, job: JobState, caller: Caller, planner: Planner, saver: Saver, attributes: dict[str, Any]
    ) -> None:
        """`attributes` are to hang on the model too."""
        self._job, self._caller, self.open = job, caller, True
        self._model = model = called_module(job.model)
        self._total_bytes = max(weight_bytes(job.model), 1)
        least_bytes = min(_SMALL_SHARE * self._total_bytes, _SMALL_BYTES)
        self._stand_ins: dict[nn.Module, tuple[Forward, StandIns]] = {}
        self._stand_in_for(model, attributes)
        for part in model.modules():
            if "forward" not in vars(part) and _is_routable(part) and weight_bytes(part) >= least_bytes:
                self._stand_in_for(part, {})
        self._sent: set[nn.Module] = set()
        self._refused: set[tuple[nn.Module, bool]] = set()
        """The parts that the options have no plan for, each with gradients on or off."""
        self._breaks: dict[nn.Module, dict[object, CaptureError | str]] = {}
        """The modules that were opened, with the cause under each of their `_circumstances`, or with None under all."""
        self._within: set[nn.Module] = set()
        """The modules inside those."""
        self._was_opened: dict[nn.Module, bool] = {}
        """The way of each module's latest call, which checkpointing must repeat."""
        self._is_piece: dict[nn.Module, bool] = {}
        self._pieces = Pieces(job, planner, saver, self._breaks)
        self._was_lazy = False
        self._spoilt: str | None = None
        """Why the model's Python state is not what plain PyTorch would have left."""
        self._plain = False
        """Whether a small part is running here, with all its modules."""

    def _stand_in_for(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        forward = Forward(module, self._route)
        self._stand_ins[module] = forward, StandIns(module, {"forward": forward} | attributes)

    def close(self) -> None:
        """Leave the ordinary forwards."""
        self.open = False
        for module, (forward, stand_ins) in self._stand_ins.items():
            forward.route = None
            stand_ins.remove_from(vars(module))

    def _share(self, module: nn.Module) -> float:
        return weight_bytes(module) / self._total_bytes

    def _route(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._job.capturing and in_backward() and threading.get_ident() not in self._job.driver.lock.threads:
            # A checkpoint recomputes on a GPU's autograd thread, for which the capture waits with the lock.
            return stand_in.__wrapped__(*args, **kwargs)
        with self._job.driver.lock, self._job.driver.trying():
            if self._spoilt:
                raise WorkerError(self._spoilt)
            replanner = self._job.driver.replanner
            nested, replanner.called_at_s = replanner.called_at_s == math.inf, math.inf
            try:
                return self._dispatch(stand_in, args, kwargs)
            except Exception as error:
                buffers = take_buffers(error)
                if must_be_repeated(error):
                    if outputs := self._repeat(error, stand_in, args, kwargs):
                        return outputs.pop()  # The error's traceback keeps this frame.
                    raise
                for key, value in buffers.items():
                    (stand_in.module if stand_in.module in self._pieces.callers else self._job.model).get_buffer(
                        key
                    ).copy_(value)
                raise
            finally:
                if not nested:
                    replanner.called_at_s = time.monotonic()
                    if torch.is_grad_enabled():
                        replanner.awaits_backward_at = self._job.driver.versions

    def _repeat(self, error: Exception, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Run a call that has failed here, for what it stores before its failing line, or does in an `except`.

        Gives its output, if it has one. To raise the error from this frame would keep its graph alive in a cycle.
        """
        first_line, on_a_gpu = str(error).partition("\n")[0], any(p.is_cuda for p in stand_in.module.parameters())
        if on_a_gpu and not isinstance(error, (CaptureError, torch.linalg.LinAlgError)):
            self._give_up("On a GPU that may be a device-side assert, which ends plain training too.", first_line)
            return []
        try:
            output = self._job.last_resort.run(stand_in.module, stand_in.__wrapped__, args, kwargs, None)
        except PlannerError as refusal:
            self._give_up(str(refusal).strip(), first_line)
            return []
        except Exception as plain:
            if class_name(plain) != class_name(error):
                raise
            return []
        self._job.tell(f"A call has run in the script's own process, since its capture raised {class_name(error)}.")
        return [output]

    def _give_up(self, reason: str, error: str) -> None:
        self._spoilt = (
            "Training cannot go on: a call has raised, and what its forward stores or catches could only "
            f"be known by repeating it in the script's process. {reason} Check the batch before the call. {error}"
        )
        self._job.tell(self._spoilt)  # A loop that catches every exception must hear of it too.

    def _dispatch(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, forward, job = stand_in.module, stand_in.__wrapped__, self._job
        if job.capturing or job.last_resort.busy or self._plain:
            return forward(*args, **kwargs)
        refuse_tracing()
        if cause := job.last_resort.cause_for(module, forward):
            return job.last_resort.run(module, forward, args, kwargs, cause)
        if module is not self._model and has_partial_backward_hooks(module) and torch.is_grad_enabled():
            return job.last_resort.run(module, forward, args, kwargs, _PARTIAL_HOOK)
        if (known := self._known_break(module)) is not None:
            return self._open(stand_in, known, args, kwargs)
        is_piece = module in self._within and module is not self._model
        try:
            if is_piece:
                return self._pieces.around(partial(self._as_piece, stand_in, args, kwargs), (args, kwargs))
            return self._whole(stand_in, args, kwargs)
        except Uncapturable as failure:
            error = failure.error
        refuse_unknown_torch()
        if class_name(error):  # The plain model raises it too.
            raise error
        if any(map(nn.parameter.is_lazy, module.parameters())):
            stays, self._was_lazy = self._was_lazy, True  # The first call usually gives them their shapes.
            return job.last_resort.run(module, forward, args, kwargs, error if stays else None)
        if is_piece and in_backward() and self._pieces.caller(module).drew and self._was_opened.get(module) is False:
            self._breaks.setdefault(module, {})[None] = error
            raise CaptureError(
                f"{error} That shows only now that checkpointing repeats the call, whose random numbers a worker has "
                "drawn. Later calls run that module in the script's process, so repeat this step."
            )
        if inner := [each for each in module.modules() if each is not module and _is_routable(each)]:
            sent = {id(parameter) for each in inner for parameter in each.parameters()}
            job.last_resort.refuse_own_weights(module, [p for p in module.parameters() if id(p) not in sent], error)
        self._breaks.setdefault(module, {})[_circumstances(module)] = error.with_traceback(None)
        error.__cause__ = error.__context__ = None  # They would keep the call's tensors.
        return self._open(stand_in, error, args, kwargs)

    def _known_break(self, module: nn.Module) -> CaptureError | str | None:
        if has_global_hooks() and next(module.children(), None) is not None:
            self._breaks.setdefault(module, {})
            return _GLOBAL_HOOKS
        if not (causes := self._breaks.get(module)):
            return None
        if in_backward() and self._was_opened.get(module):
            return next(iter(causes.values()))
        return causes.get(None) or causes.get(_circumstances(module))

    def _whole(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, job = stand_in.module, self._job
        if (part := module is not self._model) and not self._is_worth_sending(module):
            return self._plainly(stand_in, args, kwargs)
        try:
            output = self._caller.call(stand_in.__wrapped__, args, kwargs, part=part)
        except (InfeasibleError, ConfigError) as refusal:  # The options are meant for more than this part.
            if not part or job.driver.plan or self._share(module) >= _MAIN_SHARE:
                also(refusal, "OutOfMemoryError" if isinstance(refusal, InfeasibleError) else "")
                raise
            self._refused.add((module, torch.is_grad_enabled()))
            return self._plainly(stand_in, args, kwargs)
        self._sent.add(module)
        self._was_opened[module] = False
        return output

    def _is_worth_sending(self, part: nn.Module) -> bool:
        if (part, torch.is_grad_enabled()) in self._refused:
            return False
        if part in self._sent or len(self._sent) >= _MAX_PARTS:
            return part in self._sent
        away = any(self._job.weights.key_of(parameter) for parameter in part.parameters())
        return away or (self._share(part) >= _LARGE_SHARE and _has_layers(part))

    @contextmanager
    def _all_here(self) -> Iterator[None]:
        self._plain = True
        try:
            yield
        finally:
            self._plain = False

    def _plainly(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._all_here():
            return stand_in.__wrapped__(*args, **kwargs)

    def _as_piece(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = stand_in.module
        if module not in self._is_piece:  # It is decided once, since the two ways draw other random numbers.
            remote = filter(None, map(self._pieces.futures.made, leaves((args, kwargs))))
            worth = weight_bytes(module) or sum(made.nbytes for made in remote) >= _WORTH_A_CAPTURE_BYTES
            self._is_piece[module] = bool(worth)
        if not self._is_piece[module]:
            return self._plainly(stand_in, args, kwargs)
        output = self._pieces.caller(module).call(stand_in.__wrapped__, args, kwargs, part=True)
        self._was_opened[module] = False
        return output

    def _open(self, stand_in: Forward, cause: CaptureError | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a module's Python here."""
        module, forward, pieces = stand_in.module, stand_in.__wrapped__, self._pieces
        self._was_opened[module] = True
        inner = [each for each in module.modules() if each is not module]
        for each in inner:
            if each not in self._within and _is_routable(each):
                self._within.add(each)
                if each not in self._stand_ins:
                    self._stand_in_for(each, {})
        if not any(each in self._within for each in inner) and weight_bytes(module):
            notable = module is self._model or self._share(module) >= _SMALL_SHARE
            return self._job.last_resort.run(module, forward, args, kwargs, cause if notable else None)
        if not pieces.inside:
            pieces.cause = cause
        return pieces.around(partial(forward, *args, **kwargs), (args, kwargs))
