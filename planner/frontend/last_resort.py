"""The last way to run a call: in the script's own process, on fetched weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.capture.memory import free_bytes, size_bytes
from planner.capture.source import current_place
from planner.errors import CaptureError
from planner.program.torch_internals import unhandled
from planner.report import graph_breaks

if TYPE_CHECKING:
    from planner.frontend.job import JobState

_GRADIENT_COPIES = 2
"""A gradient is added to the workers', which is fetched for that."""


class LastResort:
    """Runs the calls of one job that the workers cannot, and remembers where the script makes them."""

    def __init__(self, job: JobState) -> None:
        self._job = job
        self.busy = False
        """Whether a call is running here. Every forward of the model then has to be the ordinary one."""
        self._expected: dict[tuple[Callable[..., Any], str], str] = {}
        self._told: set[str] = set()

    def expect(self, forward: Callable[..., Any], place: str, cause: str) -> None:
        """Have the later training calls of a forward from this line of the script run here at once."""
        self._expected[forward, place] = cause

    def cause_for(self, module: nn.Module, forward: Callable[..., Any]) -> str | None:
        """Why the call that the script is making must run here, though it may have a capture. None if it need not."""
        return self._expected.get((forward, current_place())) if self._expected and torch.is_grad_enabled() else None

    def run(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        cause: object,
    ) -> Any:
        """Call the ordinary forward of the model or of a part. Raises `CaptureError` if its weights do not fit."""
        with self.holding(weights_of(module), self._name(module), cause):
            return forward(*args, **kwargs)

    @contextmanager
    def holding(self, tensors: Mapping[str, torch.Tensor], name: str, cause: object) -> Iterator[None]:
        """A context in which these weights are ordinary tensors, for what `name` computes with them."""
        job, began_s = self._job, time.perf_counter()
        keys = [key for key in map(job.weights.key_of, tensors.values()) if key and key not in job.weights.on_driver]
        with unhandled():
            fetched_bytes = size_bytes(job.weights.tensors[key] for key in keys)
            trained = (each for each in tensors.values() if each.requires_grad and not nn.parameter.is_lazy(each))
            gradients_bytes = _GRADIENT_COPIES * size_bytes(trained) * torch.is_grad_enabled()
        if fetched_bytes + gradients_bytes > (room_bytes := free_bytes(torch.device("cpu"))):
            raise CaptureError(graph_breaks.no_room(cause, name, fetched_bytes, gradients_bytes, room_bytes)) from None
        was_busy, self.busy = self.busy, True
        try:
            with job.weights.lent(keys):
                yield
        finally:
            self.busy = was_busy
        if (reason := str(cause)) not in self._told:
            self._told.add(reason)
            step_s = job.driver.plan.predicted.step_s if job.driver.plan else None
            job.tell(graph_breaks.on_the_driver(cause, name, time.perf_counter() - began_s, fetched_bytes, step_s))

    def _name(self, module: nn.Module) -> str:
        path = next((path for path, each in self._job.model.named_modules() if each is module), "")
        return f"Module {path}" if path else type(module).__name__
