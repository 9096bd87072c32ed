"""Decides where each call of the model, or of a part of it, runs.

A call runs on the workers if it can be captured. If not, its Python runs here as it is, and the call of its main part
goes to the workers: so does a model whose loss cannot be traced.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from planner.capture.memory import size_bytes
from planner.capture.mistakes import take_buffers
from planner.capture.state import Unwatched
from planner.errors import CaptureError, ConfigError, InfeasibleError
from planner.frontend.calling import Caller, Uncapturable
from planner.frontend.job import JobState
from planner.frontend.stand_ins import Forward, StandIns
from planner.program.error_classes import also
from planner.program.torch_internals import derived_attributes, unhandled
from planner.spec.units import format_bytes

_SMALL_SHARE, _SMALL_BYTES = 0.1, 2**20
"""A part that is small by both is quicker fetched than captured."""
_LARGE_SHARE, _MAIN_SHARE = 0.25, 0.5
"""A large part is worth sending for its own sake. A main one is what the user wants on the workers."""
_NOTABLE_BYTES = 2**26
_MAX_PARTS = 12
"""A loop that calls more would push their captures out in turn."""


def _bytes(module: nn.Module) -> int:
    with unhandled():
        return size_bytes(p for p in module.parameters() if not isinstance(p, nn.UninitializedParameter))


def _has_layers(module: nn.Module) -> bool:
    return sum(next(each.parameters(recurse=False), None) is not None for each in module.modules()) > 1


def _is_plain(module: nn.Module) -> bool:
    """Whether all that a call of it computes is in its class's forward."""
    own = "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule) or derived_attributes(module)
    return not own and type(module).forward is not nn.Module.forward


class Router(Unwatched):
    """Stands in for the forwards of a model and of its larger parts."""

    def __init__(self, job: JobState, caller: Caller, attributes: dict[str, Any]) -> None:
        """`attributes` are to hang on the model too."""
        self._job, self._caller, self.open = job, caller, True
        model, self._total_bytes = job.model, max(_bytes(job.model), 1)
        least_bytes = min(_SMALL_SHARE * self._total_bytes, _SMALL_BYTES)
        parts = [each for each in model.modules() if each is model or (_is_plain(each) and _bytes(each) >= least_bytes)]
        self._forwards = {part: Forward(part, self._route) for part in parts}
        self._stand_ins = {
            part: StandIns(part, {"forward": forward} | (attributes if part is model else {}))
            for part, forward in self._forwards.items()
        }
        self._sent: set[nn.Module] = set()
        self._opened: set[nn.Module] = set()
        """The modules whose Python runs here."""
        self._refused: set[tuple[nn.Module, bool]] = set()
        """The parts that run here altogether, each with gradients on or off."""
        self._inside: list[bool] = []
        """For each forward that is running here, whether its parts go to the workers."""

    def close(self) -> None:
        """Leave the ordinary forwards."""
        self.open = False
        for part, forward in self._forwards.items():
            forward.route = None
            self._stand_ins[part].remove_from(vars(part))

    def _share(self, module: nn.Module) -> float:
        return _bytes(module) / self._total_bytes

    @contextmanager
    def _here(self, *, sends_parts: bool) -> Iterator[None]:
        self._inside.append(sends_parts)
        try:
            yield
        finally:
            self._inside.pop()

    def _route(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._job.driver.lock:
            try:
                return self._dispatch(stand_in, args, kwargs)
            except Exception as error:
                for key, value in take_buffers(error).items():
                    self._job.model.get_buffer(key).copy_(value)
                raise

    def _dispatch(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, forward, job = stand_in.module, stand_in.__wrapped__, self._job
        part = module is not job.model
        if self._caller.capturer.busy or job.last_resort.busy:
            return forward(*args, **kwargs)
        if cause := job.last_resort.cause_for(module, forward):
            return job.last_resort.run(module, forward, args, kwargs, cause)
        if module in self._opened:
            with self._here(sends_parts=True):
                return forward(*args, **kwargs)
        if not part or self._is_worth_sending(module):
            try:
                output = self._caller.call(forward, args, kwargs, part=part)
                self._sent.add(module)
                return output
            except Uncapturable as failure:
                error = failure.error
            except (InfeasibleError, ConfigError) as refusal:  # The options are meant for more than this part.
                if not part or job.driver.plan or self._share(module) >= _MAIN_SHARE:
                    also(refusal, "OutOfMemoryError" if isinstance(refusal, InfeasibleError) else "")
                    raise
                self._refused.add((module, torch.is_grad_enabled()))
                return self._plainly(stand_in, args, kwargs)
            if main := self._main_part(module):
                return self._open(stand_in, main, error, args, kwargs)
            if not part or (self._inside and self._share(module) >= _MAIN_SHARE):
                raise error
            self._refused.add((module, torch.is_grad_enabled()))
            job.tell(f"{self._name(module)} was called by itself, and runs on the driver, which is slow. {error}")
        return self._plainly(stand_in, args, kwargs)

    def _plainly(self, stand_in: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._here(sends_parts=False):
            return stand_in.__wrapped__(*args, **kwargs)

    def _is_worth_sending(self, part: nn.Module) -> bool:
        if not all(self._inside) or (part, torch.is_grad_enabled()) in self._refused:
            return False
        if part in self._sent or len(self._sent) >= _MAX_PARTS:
            return part in self._sent
        away = any(self._job.weights.key_of(parameter) for parameter in part.parameters())
        return away or (self._share(part) >= _LARGE_SHARE and _has_layers(part))

    def _main_part(self, module: nn.Module) -> nn.Module | None:
        parts = (each for each in module.modules() if each is not module and each in self._forwards)
        return next((each for each in parts if self._share(each) >= _MAIN_SHARE and _has_layers(each)), None)

    def _open(
        self, stand_in: Forward, main: nn.Module, error: CaptureError, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a forward here, for good if its main part then runs on the workers."""
        self._opened.add(module := stand_in.module)
        try:
            output = self._route(stand_in, args, kwargs)
            if self._sent.isdisjoint(main.modules()):
                raise error
        except BaseException:
            self._opened.remove(module)
            raise
        rest_bytes = size_bytes(p for p in module.parameters() if not self._job.weights.key_of(p))
        if rest_bytes >= _NOTABLE_BYTES:
            self._job.tell(
                f"Only {self._name(main)} runs on the workers, and {format_bytes(rest_bytes)} of weights stay on the "
                f"driver. {error}"
            )
        return output

    def _name(self, part: nn.Module) -> str:
        paths = (path for path, each in self._job.model.named_modules() if each is part)
        return f"Module {next(paths, type(part).__name__)}"
