"""What all accelerators share: memory that an allocator counts, and work that the host only queues."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from planner.program.mapped import MappedMemory, borrowed
from planner.program.nested import map_tensors
from planner.protocol import machine
from planner.worker.devices.base import Device, Mark

_WORKSPACE_BYTES = 256 * 2**20
"""Memory for what no layer's peak shows: kernels that load at first use, cuDNN's plans, NCCL's buffers, a part of a
step."""
_FRAGMENTED_SHARE = 0.05
_MATRIX_SIDE = 2048


class AsAccelerator:
    """One type's module of torch, such as `torch.cuda`, under the names that `torch.accelerator` has."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        own = {"set_device_index": "set_device", "get_memory_info": "mem_get_info"}.get(name, name)
        return getattr(self._module, own)


class Accelerator(Device):
    """An accelerator whose copies and timings wait for its work. `StreamedAccelerator` overlaps them."""

    matrix_side = _MATRIX_SIDE

    def __init__(self, where: torch.device, module: Any = None) -> None:
        """`module` is torch's own for the device's type. It serves for what `torch.accelerator` lacks."""
        super().__init__(where)
        self._module = module or getattr(torch, where.type)
        self._runtime = self._choose_runtime()

    def _choose_runtime(self) -> Any:
        """`torch.accelerator`, from the release on in which it tells the free memory."""
        runtime = getattr(torch, "accelerator", None)
        return runtime if hasattr(runtime, "get_memory_info") else AsAccelerator(self._module)

    def _enter(self) -> None:
        """A thread starts out on the first GPU, and would leave a context of some hundred MiB there."""
        self._runtime.set_device_index(self.torch)

    def _properties(self) -> Any:
        return self._module.get_device_properties(self.torch)

    def _shares_host_memory(self) -> bool:
        return False

    def _reserved_bytes(self) -> int:
        return self._runtime.memory_reserved(self.torch)

    def _unreserved_bytes(self) -> int:
        # On a Jetson, CUDA counts the page cache as used, though the kernel gives it up on demand.
        shared = self._shares_host_memory()
        return machine.free_memory_bytes() if shared else self._runtime.get_memory_info(self.torch)[0]

    def _cap_allocator(self, nbytes: float) -> None:
        self._module.set_per_process_memory_fraction(min(nbytes / self._properties().total_memory, 1.0), self.torch)

    def activate(self) -> None:
        self._enter()
        # cuBLAS takes a workspace for this thread and one for autograd's, which would count as the first layer's.
        square = torch.ones(8, 8, dtype=torch.float32, device=self.torch, requires_grad=True)
        torch.nn.functional.linear(square, square, square[0]).sum().backward()
        self.wait()
        if self.limit.own_bytes is None:
            self.limit.own_bytes = self._reserved_bytes()
        self.enforce_limit()
        while self.matrix_side > Device.matrix_side and 16 * self.matrix_side**2 > self.limit.nbytes:
            self.matrix_side //= 2

    def description(self) -> str:
        return self._properties().name

    def memory_pool(self) -> str:
        return super().memory_pool() if self._shares_host_memory() else "gpu-" + machine.local_name(self._identity())

    def _identity(self) -> str:
        """What tells the card from the machine's others, in every process."""
        return str(getattr(self._properties(), "uuid", self.torch))

    def free_bytes(self) -> int:
        free = self._unreserved_bytes() + self._reserved_bytes() - self.used_bytes()
        return max(int((free - _WORKSPACE_BYTES) * (1 - _FRAGMENTED_SHARE)), 0)

    def room_bytes(self) -> int:
        taken_bytes = max(self.used_bytes() - (self.limit.own_bytes or 0), 0)
        return max(int(min(self.free_bytes(), self.limit.nbytes - taken_bytes)), 0)

    def enforce_limit(self) -> None:
        """A plan may fill the limit with tensors, so the gaps between them come on top."""
        self._allow(self.limit.nbytes * (1 + _FRAGMENTED_SHARE))

    def _allow(self, nbytes: float) -> None:
        if nbytes != self.limit.enforced_bytes:
            self._cap_allocator(nbytes + (self.limit.own_bytes or 0))
            self.limit.enforced_bytes = nbytes

    def may_try(self, estimated_bytes: int) -> bool:
        return not self._shares_host_memory() or super().may_try(estimated_bytes)

    @contextmanager
    def trying(self, estimated_bytes: float, taken_bytes: int = 0) -> Iterator[None]:
        self._allow(self.limit.nbytes)
        try:
            yield
        finally:
            self.enforce_limit()

    @contextmanager
    def set_aside(self, tensor: torch.Tensor, files: MappedMemory) -> Iterator[None]:
        storage = tensor.untyped_storage()
        stored = files.store(self._as_bytes(storage).cpu())
        storage.resize_(0)
        try:
            yield
        finally:
            storage.resize_(len(stored))
            self._as_bytes(storage).copy_(borrowed(stored))

    def _as_bytes(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """A tensor of its own, so that autograd takes no write to it for a change."""
        return torch.empty(0, dtype=torch.uint8, device=self.torch).set_(storage)

    def used_bytes(self) -> int:
        return self._runtime.memory_allocated(self.torch)

    def take_peak_bytes(self) -> int | None:
        peak = self._runtime.max_memory_allocated(self.torch)
        self._runtime.reset_peak_memory_stats(self.torch)
        return peak

    def empty_cache(self) -> None:
        self._runtime.empty_cache()

    def upload(self, value: Any) -> Any:
        return self.put(value)

    def download(self, value: Any, stay_from_bytes: float = math.inf) -> Callable[[], Any]:
        value = map_tensors(lambda tensor: tensor.cpu(), value)
        return lambda: value

    def mark(self) -> Mark:
        self.wait()
        return time.perf_counter()

    def working_mark(self) -> Mark:
        return self.mark()

    def wait(self) -> None:
        self._runtime.synchronize(self.torch)
