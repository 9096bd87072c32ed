"""The futures of the tensors that calls leave on the workers for later calls, such as a key-value cache."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from planner.driver.call import call_settings
from planner.driver.entries import RunCall
from planner.driver.interface import JobDriver
from planner.driver.residents import Resident, Run, Selection
from planner.errors import PlannerError
from planner.frontend.tensors.future import Future, FutureTensor, Tape, ordinary, remote_future
from planner.frontend.tensors.host_backed import on_host, show, shown_device
from planner.program.batch import Values
from planner.program.model import Program
from planner.program.torch_internals import become

_INDICES = (torch.int32, torch.int64)
_CPU = torch.device("cpu")


class _ResidentFuture(Future):
    """Keeps a resident on its worker, until it is read or dropped."""

    def __init__(self, cache: ResidentTensors, resident: Resident) -> None:
        super().__init__(cache.tape, lambda: cache.driver.read_resident(resident).contiguous())
        self.cache, self.resident = cache, resident
        weakref.finalize(self.compute, resident.release)

    def select(self, tensor: FutureTensor, dim: Any, index: torch.Tensor) -> torch.Tensor | None:
        rows = type(dim) is int and type(index) is torch.Tensor and index.dim() == 1 and index.dtype in _INDICES
        if not (rows and -tensor.dim() <= dim < tensor.dim() and ((index >= 0) & (index < tensor.shape[dim])).all()):
            return None
        (shape := list(tensor.shape))[dim] = len(index)
        self.cache.driver.select_resident(
            resident := Resident(Selection(self.resident, dim, index.to(_CPU, copy=True)))
        )
        like = torch.empty(shape, dtype=tensor.dtype, device="meta")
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

    def run(self, number: int, program: Program, values: Values, kept: dict[str, torch.Tensor]) -> Values:
        """Run a call without gradients as one micro-batch, and give its results. `kept` has a tensor like each that
        is to be kept on its worker."""
        futures = {name: remote_future(values[name]) for name in program.stages[0].feeds}
        takes = {n: f.resident for n, f in futures.items() if isinstance(f, _ResidentFuture) and f.cache is self}
        # Copies, since the loop may refill its tensors before the call has to run again.
        feeds = {n: [v.clone() if torch.is_tensor(v := values[n]) else v] for n in futures if n not in takes}
        run = Run(
            RunCall(call_settings(number, program, (), kept), "inference", 1, feeds, {}), takes, self.driver.versions
        )
        run.leaves.update({name: Resident(run) for name in kept})
        results = self.driver.run_resident(run)
        return results | {name: self.stand_in(kept[name], resident) for name, resident in run.leaves.items()}

    def fetch_all(self) -> None:
        """Make ordinary tensors of those that the script still holds. One that is lost raises when it is read."""
        for tensor in list(self._tensors.values()):
            with contextlib.suppress(PlannerError):
                device = shown_device(tensor)
                show(become(tensor, on_host(ordinary(tensor))), device)
