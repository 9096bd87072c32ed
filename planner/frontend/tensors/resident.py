"""The futures of the tensors that calls leave on the workers for later calls, such as a key-value cache."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from planner.driver.call import call_settings
from planner.driver.entries import RunCall
from planner.driver.interface import JobDriver
from planner.driver.residents import Resident, Run, Selection
from planner.errors import PlannerError
from planner.frontend.tensors.future import Future, FutureTensor, Tape, ordinary, remote_future
from planner.frontend.tensors.host_backed import on_host, show, shown_device
from planner.program.batch import Batch, Values
from planner.program.nested import map_tensors
from planner.program.torch_internals import become

_INDICES = (torch.int32, torch.int64)
_CPU = torch.device("cpu")


@functools.lru_cache(maxsize=1)
def _index(numbers: tuple[int, ...]) -> torch.Tensor:
    """Equal indices are one object, so that the selections of all layers travel as one."""
    return torch.tensor(numbers, dtype=torch.int64, device=_CPU)


@functools.lru_cache(maxsize=64)
def meta_tensor(shape: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor:
    """A tensor without values, which is shared, and only to be asked for its sizes, strides and dtype."""
    return torch.empty(shape, dtype=dtype, device="meta")


class _Fetch:
    """Reads a resident. A future drops its `compute` when it has been read, so the resident lives as long as this."""

    __slots__ = ("_driver", "_resident")

    def __init__(self, driver: JobDriver, resident: Resident) -> None:
        self._driver, self._resident = driver, resident

    def __call__(self) -> torch.Tensor:
        return self._driver.read_resident(self._resident).contiguous()

    def __del__(self) -> None:
        self._resident.release()


class _ResidentFuture(Future):
    """Keeps a resident on its worker, until it is read or dropped."""

    def __init__(self, cache: ResidentTensors, resident: Resident) -> None:
        super().__init__(cache.tape, _Fetch(cache.driver, resident))
        self.cache, self.resident = cache, resident

    def select(self, tensor: FutureTensor, dim: Any, index: torch.Tensor) -> torch.Tensor | None:
        rows = type(dim) is int and type(index) is torch.Tensor and index.dim() == 1 and index.dtype in _INDICES
        if not (rows and -tensor.dim() <= dim < tensor.dim()):
            return None
        numbers, shape = tuple(index.tolist()), list(tensor.shape)
        if not all(0 <= number < shape[dim] for number in numbers):
            return None
        shape[dim] = len(numbers)
        self.cache.driver.select_resident(resident := Resident(Selection(self.resident, dim, _index(numbers))))
        like = meta_tensor(tuple(shape), tensor.dtype)
        return show(self.cache.stand_in(like, resident), shown_device(tensor))


def is_resident(tensor: Any) -> bool:
    """Whether a tensor stands for one that a call has left on a worker."""
    return isinstance(remote_future(tensor), _ResidentFuture)


def with_values(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values. One that is on a worker stays there."""
    if (future := remote_future(tensor)) and future.compute:
        return future.compute().requires_grad_(tensor.requires_grad)
    return tensor


class ResidentTensors:
    """The tensors that one pipeline's calls have left on its workers."""

    def __init__(self, driver: JobDriver, tape: Tape) -> None:
        self.driver, self.tape = driver, tape
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def stand_in(self, like: torch.Tensor, resident: Resident) -> torch.Tensor:
        """A future tensor for a resident."""
        tensor = self._tensors[resident.number] = FutureTensor.of(like, _ResidentFuture(self, resident), _CPU)
        return tensor

    def run(self, number: int, batch: Batch, kept: Iterable[tuple[str, tuple[int, ...], torch.dtype]]) -> Values:
        """Run a call without gradients, and give its results. Those that are `kept`, each named with its shape and
        dtype, stay on their workers."""
        program, count = batch.program, len(batch.parts)
        likes = {name: meta_tensor(shape, dtype) for name, shape, dtype in kept}
        futures = {name: remote_future(batch.values[name]) for name in program.stages[0].feeds}
        takes = {n: f.resident for n, f in futures.items() if isinstance(f, _ResidentFuture) and f.cache is self}
        feeds = {name: [batch.feed(name, index) for index in range(count)] for name in futures if name not in takes}
        # Copies, since the loop may refill its tensors before the call has to run again.
        entry = RunCall(
            call_settings(number, program, (), likes), "inference", count, map_tensors(torch.clone, feeds), {}
        )
        timed = not self.driver.has_optimizer
        run = Run(entry, takes, self.driver.versions, list(batch.parts) if count > 1 else [], timed)
        run.leaves.update({name: Resident(run) for name in likes})
        self.driver.start_resident(run)
        results = {name: self.stand_in(likes[name], each) for name, each in run.leaves.items()}  # While they compute.
        return results | {name: batch.merge(name, each) for name, each in self.driver.finish_resident(run).items()}

    def fetch_all(self) -> None:
        """Make ordinary tensors of those that the script still holds. One that is lost raises when it is read."""
        for tensor in list(self._tensors.values()):
            with contextlib.suppress(PlannerError):
                device = shown_device(tensor)
                show(become(tensor, on_host(ordinary(tensor))), device)
