"""Stands for the tensors that calls leave on the workers for later ones, such as a key-value cache."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from planner.driver.calls import CallState, call_settings
from planner.driver.entries import RunCall
from planner.driver.recovery import RecoveringDriver
from planner.driver.residents import Resident, Run, Selection
from planner.errors import PlannerError
from planner.frontend.tensors.handles import placeholder
from planner.frontend.tensors.host_backed import shown_device
from planner.frontend.tensors.not_kept import PENDING, NotKept, also_shown, filled
from planner.program.batch import Values
from planner.program.model import Program

_INDICES = (torch.int32, torch.int64)


class _Lease:
    """Fetches a resident, which stays on its worker for as long as this lives."""

    def __init__(self, cache: Cache, resident: Resident, device: torch.device) -> None:
        self.cache, self.resident, self.device = cache, resident, device

    def __call__(self) -> torch.Tensor:
        return self.cache.driver.ask(lambda driver: driver.residents.read(self.resident)).to(self.device)

    def __del__(self) -> None:
        self.resident.release()


class Cached(NotKept):
    """A tensor that is on a worker. Reading makes it an ordinary one; choosing among its rows does not."""

    def index_select(self, dim: Any, index: torch.Tensor) -> torch.Tensor:
        rows = type(dim) is int and type(index) is torch.Tensor and index.dim() == 1 and index.dtype in _INDICES
        if not (rows and -self.dim() <= dim < self.dim() and ((index >= 0) & (index < self.shape[dim])).all()):
            return filled(self).index_select(dim, index)
        lease, shape = _lease_of(self), list(self.shape)
        shape[dim] = len(index)
        resident = Resident(Selection(lease.resident, dim, index.to("cpu", copy=True)))
        lease.cache.driver.ask(lambda driver: driver.residents.select(resident))
        like = torch.empty(shape, dtype=self.dtype, device="meta")
        return also_shown(lease.cache.stand_in(resident, placeholder(like, lease.device)), shown_device(self))


def _lease_of(tensor: Cached) -> _Lease:
    return vars(tensor)[PENDING][1]


def with_values(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values. One that is on a worker stays there."""
    return _lease_of(tensor)() if isinstance(tensor, Cached) else tensor


def overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Do what `tensor.copy_(value)` does. Between two tensors on a worker, nothing travels."""
    if isinstance(tensor, Cached) and isinstance(value, Cached) and not vars(tensor)[PENDING][2]:
        vars(tensor)[PENDING] = *vars(value)[PENDING][:2], []
    else:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(value)


class Cache:
    """The tensors that one pipeline's calls have left on its workers."""

    def __init__(self, driver: RecoveringDriver, state: CallState) -> None:
        self.driver, self._state = driver, state
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def holds(self, value: Any) -> bool:
        """Whether a value is one of them."""
        return isinstance(value, Cached) and _lease_of(value).cache is self

    def stand_in(self, resident: Resident, empty: torch.Tensor) -> torch.Tensor:
        """Make a placeholder stand for a resident."""
        self._tensors[resident.number] = empty
        return Cached.of(empty, "cached tensor", _Lease(self, resident, empty.device))

    def run(self, number: int, program: Program, values: Values, staying: dict[str, torch.Tensor]) -> Values:
        """Run a call without gradients as one micro-batch, and give its results. `staying` has a placeholder for
        each that is to stay."""
        fed: Collection[str] = program.stages[0].feeds
        takes = {name: _lease_of(values[name]).resident for name in fed if self.holds(values[name])}
        # Copies, since the loop may refill its tensors before the call has to run again.
        feeds = {n: [v.clone() if torch.is_tensor(v := values[n]) else v] for n in fed if n not in takes}
        entry = RunCall(call_settings(number, program, (), staying), "inference", 1, feeds, {})
        run = Run(entry, takes, partial(self._state.is_at, self._state.versions))
        run.leaves.update({name: Resident(run) for name in staying})
        results = self.driver.ask(lambda driver: driver.residents.run(run))
        return results | {name: self.stand_in(resident, staying[name]) for name, resident in run.leaves.items()}

    def bring_home(self) -> None:
        """Give those that the script still holds their values. One that is lost raises when it is read."""
        for tensor in list(self._tensors.values()):
            with contextlib.suppress(PlannerError):
                filled(tensor)
