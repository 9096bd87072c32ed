"""The last way to run a call: in the script's own process, on fetched weights."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.capture.memory import device_of, free_bytes, size_bytes
from planner.capture.source import current_line, current_place, user_line
from planner.errors import CaptureError
from planner.frontend.stand_ins import swapped
from planner.frontend.tensors.gpu_room import has_room
from planner.frontend.tensors.handles import Valueless, for_transforms
from planner.frontend.tensors.host_backed import on_host, shown_device
from planner.frontend.tensors.off_the_card import OffTheCard
from planner.program.files import checksum
from planner.program.torch_internals import (
    around_functional_calls,
    counts_flops,
    in_backward,
    in_forward_mode,
    in_transform,
    outside_transforms,
    unhandled,
)
from planner.protocol.machine import machine_id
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
        self._ran_here: set[nn.Module] = set()
        """The modules whose latest training call did. Checkpointing must recompute them here too."""
        self._updated: set[str] = set()
        """The buffers on the workers that a call here has changed."""
        self.told = {""}
        """The causes of graph breaks that the user has heard of."""
        call = weakref.WeakMethod(self._functional_call)  # The patch must keep no job alive.
        patch = around_functional_calls(
            lambda run, module, tensors: own(run, module, tensors) if (own := call()) else run(tensors),
            "A call with other tensors than the model's cannot run on the workers.",
        )
        job.weights.patches.callback(weakref.finalize(self, patch.undo))

    def expect(self, forward: Callable[..., Any], place: str, cause: str) -> None:
        """Have the later training calls of a forward from this line of the script run here at once."""
        self._expected[forward, place] = cause

    def cause_for(self, module: nn.Module, forward: Callable[..., Any]) -> str | None:
        """Why the call that the script is making must run here, though it may have a capture. None if it need not."""
        if in_transform() or in_forward_mode():
            return (
                f"{current_line()}\nis under `torch.func` or forward-mode differentiation, which workers cannot follow."
            )
        if counts_flops():
            return f"{current_line()}\nis under `FlopCounterMode`, which sees only the operators of this process."
        if not (torch.is_grad_enabled() and (self._expected or self._ran_here)):
            return None
        if module in self._ran_here and in_backward():
            return _RECOMPUTED
        self._ran_here.discard(module)
        return self._expected.get((forward, current_place()))

    def run(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        cause: object,
    ) -> Any:
        """Call the ordinary forward of the model or of a part. Raises `CaptureError` if its weights do not fit.

        The user is told of the `cause`, unless there is none.
        """
        with self._running(module, weights_of, cause):
            return forward(*args, **kwargs)

    def _functional_call(self, run: Callable[[Any], Any], module: nn.Module, given: Mapping[str, torch.Tensor]) -> Any:
        """Run `torch.func.functional_call`, which puts the `given` tensors in the place of the module's."""
        if set(module.modules()).isdisjoint(self._job.model.modules()) or torch.compiler.is_compiling():
            return run(given)
        cause = f"{current_line()}\ncalls it with other tensors than the workers hold."
        with self._job.driver.lock:
            given = {name: for_transforms(tensor) for name, tensor in given.items()} if in_transform() else given
            if self.busy:
                return run(given)
            with self._running(module, lambda own: {**weights_of(own), **given}, cause):
                return run(given)

    @contextmanager
    def _running(
        self, module: nn.Module, needed: Callable[[nn.Module], Mapping[str, torch.Tensor]], cause: object
    ) -> Iterator[None]:
        """A context for a forward of a module, which counts as any other call of the job."""
        job, stack, transformed = self._job, ExitStack(), in_transform()
        try:
            with outside_transforms():
                tensors, name = needed(module), self._name(module)
                if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
                    stack.enter_context(self._counted(module))
                    self._ran_here.update(module.modules())
                if cause and cause is not _RECOMPUTED:
                    job.driver.witness.give_up(f"{name} runs in the script's own process")
                stack.enter_context(self.fetched(tensors, name, cause))
                stack.enter_context(self._on_the_card(module, name, cause) if transformed else self._sparing(tensors))
            yield
        except BaseException as error:
            with outside_transforms():
                stack.__exit__(type(error), error, error.__traceback__)
            raise
        with outside_transforms():
            stack.close()

    @contextmanager
    def _counted(self, module: nn.Module) -> Iterator[None]:
        """Surround a training call, so that checkpoints count its step, and know whether it has changed buffers."""
        job = self._job
        job.checkpointer.call_begins(trains=True, updates=self._updated & job.weights.tensors.keys())
        job.driver.note_call_on_the_driver()
        own = [buffer for buffer in module.buffers() if not job.weights.key_of(buffer)]
        before, writes = _checksums(own), job.weights.buffer_writes
        try:
            yield
        finally:
            now = [buffer for buffer in module.buffers() if not job.weights.key_of(buffer)]
            if job.weights.buffer_writes != writes or _checksums(now) != before:
                self._updated.update(filter(None, map(job.weights.key_of, module.buffers())))
                job.checkpointer.note_training(updates=True)

    @contextmanager
    def fetched(self, tensors: Mapping[str, torch.Tensor], name: str, cause: object, copies: int = 1) -> Iterator[None]:
        """A context in which these weights are ordinary tensors. `name` needs room for so many copies of them."""
        job, began_s = self._job, time.perf_counter()
        keys = [key for key in dict.fromkeys(map(job.weights.key_of, tensors.values())) if key]
        keys = [key for key in keys if key not in job.weights.on_driver and key not in job.weights.lent_keys]
        with unhandled():
            fetched_bytes = size_bytes(job.weights.tensors[key] for key in keys)
        _refuse_without_room(copies * fetched_bytes, tensors.values(), name, cause)
        was_busy, self.busy = self.busy, True
        try:
            with job.weights.lent(keys):
                yield
        finally:
            self.busy = was_busy
        if cause is not _RECOMPUTED and (reason := str(cause or "")) not in self.told:
            self.told.add(reason)
            step_s = job.driver.plan.predicted.step_s if job.driver.plan else None
            reason = reason.replace(user_line([]), current_line())  # A module of torch's has no line of the user's.
            job.tell(graph_breaks.on_the_driver(reason, name, time.perf_counter() - began_s, fetched_bytes, step_s))

    def refuse_own_weights(self, module: nn.Module, own: Collection[torch.Tensor], cause: object) -> None:
        """Raise `CaptureError` unless there is room to train the weights that an opened module computes with itself."""
        with unhandled():
            fetched_bytes = size_bytes(each for each in own if self._job.weights.key_of(each))
        _refuse_without_room(fetched_bytes, own, self._name(module), cause)

    def _sparing(self, tensors: Mapping[str, torch.Tensor]) -> AbstractContextManager[Any]:
        """A context that keeps activations off the script's GPU, if a worker may have that."""
        driver = self._job.driver
        workers = (driver.workers[name] for name in driver.plan.devices) if driver.plan else ()
        shared = any(each.device_type != "cpu" and each.machine_id == machine_id() for each in workers)
        return OffTheCard() if shared and any(map(shown_device, tensors.values())) else ExitStack()

    def _on_the_card(self, module: nn.Module, name: str, cause: object) -> AbstractContextManager[Any]:
        """A context in which a module's weights really are on the GPU that they report, as `torch.func` needs."""
        if not (shown := [each for each in (*module.parameters(), *module.buffers()) if shown_device(each)]):
            return ExitStack()
        if not has_room(device := device_of(shown), nbytes := size_bytes(shown), 1 + _GRADIENT_COPIES):
            sizes = nbytes, _GRADIENT_COPIES * nbytes, free_bytes(device)
            raise CaptureError(graph_breaks.no_room(cause, name, *sizes, str(device))) from None
        return swapped(module, lambda tensor: bool(shown_device(tensor)), for_transforms)

    def _name(self, module: nn.Module) -> str:
        path = next((path for path, each in self._job.model.named_modules() if each is module), "")
        return f"Module {path}" if path else type(module).__name__


_RECOMPUTED = "Activation checkpointing repeats a call that ran in the script's own process."


def _refuse_without_room(fetched_bytes: int, tensors: Iterable[torch.Tensor], name: str, cause: object) -> None:
    with unhandled():
        trained = (each for each in tensors if each.requires_grad)
        gradients_bytes = _GRADIENT_COPIES * size_bytes(trained) * (torch.is_grad_enabled() or in_backward())
    if fetched_bytes + gradients_bytes > (room_bytes := free_bytes(torch.device("cpu"))):
        sizes = fetched_bytes, gradients_bytes, room_bytes
        raise CaptureError(graph_breaks.no_room(cause or "", name, *sizes, "this machine")) from None


def _checksums(buffers: Iterable[torch.Tensor]) -> list[int]:
    usable = (each for each in buffers if not (nn.parameter.is_lazy(each) or isinstance(each, Valueless)))
    return [checksum(on_host(each)) for each in usable if each.layout == torch.strided]
