"""Keeps frozen weights and optimizer state outside a device's memory, and fetches each when its turn comes.

They are in a mapped file, which the host's spare memory caches. A GPU gets a copy for each use. A CPU computes on the
mapping itself, and gives the pages up afterwards.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from planner.program.mapped import MappedMemory, borrowed, is_mapped, read_in
from planner.program.nested import map_tensors
from planner.program.torch_internals import version, view_base
from planner.protocol import machine
from planner.spec.profile import Backing
from planner.worker.devices import Device
from planner.worker.task_thread import TaskThread

_PROBE_BYTES = 2**25
_SHARE_OF_DISK = 0.8
_PLACE = "_planner_place"
"""The attribute of a fetched weight that has its position among its stage's weights."""


class Offloader:
    """Decides which weights of one job are offloaded, and holds them."""

    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self._folder, self._memory = device, folder, MappedMemory(folder)
        self.reader = TaskThread("read-ahead")
        self.share = 0.0
        self._trainable: set[str] = set()
        self._anchored: set[str] = set()
        self._owed_bytes: Counter[bool] = Counter()
        """The bytes that are still to be offloaded, for the weights that train and for those that do not."""
        self.offloaded_state: set[str] = set()

    def expect(self, share: float, trainable: Collection[str], anchored: Collection[str]) -> None:
        """Offload this share of the weights that come from now on: the frozen ones, and the state of the others."""
        self.share = share
        self._trainable.update(trainable)
        self._anchored.update(anchored)

    def place(self, key: str, weight: torch.Tensor) -> torch.Tensor:
        """Give a new weight its memory. Offloaded ones are spread evenly, so that reading hides behind computing."""
        if self.share and key not in self._anchored:
            trains = key in self._trainable
            self._owed_bytes[trains] += round(self.share * weight.nbytes)
            if self._owed_bytes[trains] > 0:
                self._owed_bytes[trains] -= weight.nbytes
                if not trains:
                    return self._memory.store(weight)
                self.offloaded_state.add(key)
        return self.device.put(weight)

    def bring_back(self, weight: torch.Tensor) -> torch.Tensor:
        """Bring a weight onto the device for good, if it is offloaded."""
        return weight.to(self.device.torch, copy=True) if is_mapped(weight) else weight

    def fetch_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """A weight's optimizer state, for a step."""
        return {name: self.device.put(borrowed(value)) if is_mapped(value) else value for name, value in state.items()}

    def offload_state(self, state: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
        """Offload a weight's optimizer state, to where it was `before` if it fits there."""
        places = {old.data_ptr(): name for name, old in before.items() if is_mapped(old)}

        def apart(name: str, value: Any) -> Any:
            """A step may have moved a value to another name, while it still lies where a new one is to go."""
            moved = _can_rest(value) and places.get(value.untyped_storage().data_ptr(), name) != name
            return value.clone() if moved else value

        def rest(value: Any, old: Any) -> Any:
            if not _can_rest(value):
                return value
            if not (is_mapped(old) and (old.shape, old.dtype) == (value.shape, value.dtype)):
                return self._memory.store(value)
            if not (value.is_cpu and value.is_set_to(old)):
                borrowed(old).copy_(value)
            return old

        state = {name: apart(name, value) for name, value in state.items()}
        return {name: rest(value, before.get(name)) for name, value in state.items()}

    def measure(self) -> Backing | None:
        """How much can be offloaded, and how fast it comes back. None if the folder cannot be written."""
        data = torch.ones(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder, buffering=0) as file:
                file.write(os.urandom(2**16) * (_PROBE_BYTES >> 16))
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                file.seek(0)
                disk_s = _seconds(lambda: file.readinto(data.numpy().data))
            free_bytes = shutil.disk_usage(self._folder).free
        except OSError:
            return None
        offloaded = MappedMemory(self._folder).store(data)

        def fetch() -> None:
            read_in(alias := borrowed(offloaded))
            for part in alias.split(_PROBE_BYTES // 8):  # The device may have no room for all of it.
                self.device.upload(part)
            self.device.wait()

        return Backing(
            disk_bytes=int(_SHARE_OF_DISK * free_bytes),
            disk_bytes_per_s=_PROBE_BYTES / disk_s,
            host_bytes=machine.free_memory_bytes(),
            host_bytes_per_s=_PROBE_BYTES / min(_seconds(fetch), _seconds(fetch)),
            one_pool=self.device.memory_pool() == Device.memory_pool(self.device),
        )


def _can_rest(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dim() > 0 and value.layout == torch.strided


def _seconds(work: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    work()
    return time.perf_counter() - began_s


class Fetcher:
    """Brings the offloaded weights of one stage to its operators, and to their backwards, while the next is read."""

    def __init__(self, offloader: Offloader, weights: Sequence[torch.Tensor]) -> None:
        """`weights` are in the order of their use."""
        self._offloader, self._weights = offloader, weights
        self._places = {id(weight): place for place, weight in enumerate(weights)}
        self._ahead: dict[int, torch.Tensor] = {}

    def _fetch(self, place: int, direction: int) -> torch.Tensor:
        ahead, following = self._ahead, place + direction
        source, self._ahead = ahead[place] if place in ahead else borrowed(self._weights[place]), {}
        if 0 <= following < len(self._weights):
            self._ahead[following] = borrowed(self._weights[following])
            self._offloader.reader.put(partial(read_in, self._ahead[following]))
        return self._offloader.device.upload(source)

    def call(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call an operator, some of whose arguments rest."""

        def fetched(tensor: torch.Tensor) -> torch.Tensor:
            if (place := self._places.get(id(tensor))) is not None:
                vars(tensor := self._fetch(place, 1))[_PLACE] = place
            return tensor

        return operator(*map_tensors(fetched, args), **map_tensors(fetched, kwargs))

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """A context in which autograd keeps no fetched weight, but fetches it again."""
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda again: again()):
            yield

    def _pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        base = tensor if (viewed := view_base(tensor)) is None else viewed
        if (place := vars(base).get(_PLACE)) is None or base.dtype != tensor.dtype:
            return partial(_unchanged, tensor.detach(), version(tensor))
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: self._fetch(place, -1).as_strided(*layout)


def _unchanged(tensor: torch.Tensor, saved_version: int) -> torch.Tensor:
    """autograd leaves this check out for what passes through hooks."""
    if version(tensor) != saved_version:
        raise RuntimeError("A value that a gradient needs has been modified by an inplace operation.")
    return tensor
