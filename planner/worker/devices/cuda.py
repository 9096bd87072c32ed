"""An NVIDIA GPU. The host queues its work, and events keep three streams in order:

    upload      [x1]      [x2]
    compute         [ F1 ]    [ F2 ]        each waits for the event behind what it reads
    download              [y1]      [y2]    a sending thread waits for these, and never the computing one

Host buffers come from torch's allocator of pinned memory, which hands each out again once its copy has ended.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from planner.errors import ConfigError
from planner.program.mapped import MappedMemory, borrowed
from planner.program.nested import map_tensors
from planner.program.torch_internals import free_pinned_memory
from planner.protocol import machine
from planner.protocol.wire import dense
from planner.spec.builds import why_no_kernels
from planner.worker.devices.base import Device, Mark

_WORKSPACE_BYTES = 256 * 2**20
"""Memory for what no layer's peak shows: kernels that load at first use, cuDNN's plans, NCCL's buffers, a part of a
step."""
_FRAGMENTED_SHARE = 0.05
_MATRIX_SIDE = 2048
_APART_FLOPS_FOR_EACH_MULTIPROCESSOR = 2**28


class CudaDevice(Device):
    """An NVIDIA GPU. NVML, which fails on Jetsons, is not used."""

    runs_behind = True
    matrix_side = _MATRIX_SIDE

    def __init__(self, where: torch.device, runtime: Any = torch.cuda) -> None:
        super().__init__(where)
        self._cuda = runtime
        self._probe: tuple[Any, float] | None = None

    def _enter(self) -> None:
        """A thread starts out on the first GPU, and would leave a context of some hundred MiB there."""
        self._cuda.set_device(self.torch)

    def _properties(self) -> Any:
        return self._cuda.get_device_properties(self.torch)

    def _shares_host_memory(self) -> bool:
        return bool(getattr(self._properties(), "is_integrated", False))

    def activate(self) -> None:
        card, cuda = self._properties(), self._cuda
        capability, integrated = (card.major, card.minor), self._shares_host_memory()
        if reason := why_no_kernels(
            card.name, capability, cuda.get_arch_list(), torch.__version__, integrated=integrated
        ):
            raise ConfigError(reason)
        self._enter()
        self.least_apart_flops = card.multi_processor_count * _APART_FLOPS_FOR_EACH_MULTIPROCESSOR
        self._compute = cuda.default_stream(self.torch)
        self._uploads, self._downloads, self._aside = (cuda.Stream(self.torch) for _ in range(3))
        # cuBLAS takes a workspace for this thread and one for autograd's, which would count as the first layer's.
        square = torch.ones(8, 8, device=self.torch, requires_grad=True)
        torch.nn.functional.linear(square, square, square[0]).sum().backward()
        self.wait()
        if self.limit.own_bytes is None:
            self.limit.own_bytes = cuda.memory_reserved(self.torch)
        self.enforce_limit()
        while self.matrix_side > Device.matrix_side and 16 * self.matrix_side**2 > self.limit.nbytes:
            self.matrix_side //= 2

    def description(self) -> str:
        return self._properties().name

    def lacks_bf16(self) -> bool:
        return self._properties().major < 8

    def memory_pool(self) -> str:
        if self._shares_host_memory():
            return super().memory_pool()
        # Old versions of torch give no UUID, and an index means something only with the list of visible devices.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        physical = visible[self.torch.index or 0].strip() if visible[0] else str(self.torch.index)
        return "gpu-" + machine.local_name(str(getattr(self._properties(), "uuid", physical)))

    def free_bytes(self) -> int:
        # On a Jetson, CUDA counts the page cache as used, though the kernel gives it up on demand.
        free = machine.free_memory_bytes() if self._shares_host_memory() else self._cuda.mem_get_info(self.torch)[0]
        free += self._cuda.memory_reserved(self.torch) - self.used_bytes()
        return max(int((free - _WORKSPACE_BYTES) * (1 - _FRAGMENTED_SHARE)), 0)

    def room_bytes(self) -> int:
        taken_bytes = max(self.used_bytes() - (self.limit.own_bytes or 0), 0)
        return max(int(min(self.free_bytes(), self.limit.nbytes - taken_bytes)), 0)

    def enforce_limit(self) -> None:
        """A plan may fill the limit with tensors, so the gaps between them come on top."""
        self._allow(self.limit.nbytes * (1 + _FRAGMENTED_SHARE))

    def _allow(self, nbytes: float) -> None:
        if nbytes != self.limit.enforced_bytes:
            fraction = (nbytes + (self.limit.own_bytes or 0)) / self._properties().total_memory
            self._cuda.set_per_process_memory_fraction(min(fraction, 1.0), self.torch)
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
        return self._cuda.memory_allocated(self.torch)

    def take_peak_bytes(self) -> int | None:
        peak = self._cuda.max_memory_allocated(self.torch)
        self._cuda.reset_peak_memory_stats(self.torch)
        return peak

    def empty_cache(self) -> None:
        self._cuda.empty_cache()
        free_pinned_memory()

    def upload(self, value: Any) -> Any:
        copies: list[torch.Tensor] = []

        def start(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                return tensor
            source = dense(tensor).pin_memory()
            # Made under the computation's stream, it could get memory that queued kernels have yet to read.
            with self._cuda.stream(self._uploads):
                copies.append(torch.empty_like(source, device=self.torch).copy_(source, non_blocking=True))
            self.hand_over(copies[-1])
            return copies[-1]

        self._enter()
        value = map_tensors(start, value)
        if copies:
            self._compute.wait_stream(self._uploads)
        return value

    def download(self, value: Any, stay_from_bytes: float = math.inf) -> Callable[[], Any]:
        def start(source: torch.Tensor) -> torch.Tensor:
            if source.device != self.torch or source.nbytes >= stay_from_bytes:
                return source
            source.record_stream(self._downloads)
            buffer = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, pin_memory=True)
            return buffer.copy_(source, non_blocking=True)

        self._enter()
        value = map_tensors(dense, value)
        self._downloads.wait_stream(self._compute)
        with self._cuda.stream(self._downloads):
            value = map_tensors(start, value)
        arrived = self._downloads.record_event(self._cuda.Event(blocking=True))

        def wait() -> Any:
            self._enter()
            arrived.synchronize()
            return value

        return wait

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._enter()
        with self._cuda.stream(self._aside):
            yield

    def hand_over(self, tensor: torch.Tensor) -> None:
        if tensor.device == self.torch:
            tensor.record_stream(self._compute)

    def mark(self) -> Mark:
        return self._compute.record_event(self._cuda.Event(enable_timing=True))

    working_mark = mark

    def seconds(self, marks: Sequence[Mark]) -> list[float]:
        (last := self.mark()).synchronize()
        now_s = time.perf_counter()
        return [now_s - mark.elapsed_time(last) / 1000 for mark in marks]

    def wait(self) -> None:
        self._compute.synchronize()  # Waiting for the whole device would also wait for NCCL's peers.

    def behind_s(self) -> float | None:
        try:
            self._enter()
            if self._probe is None or self._probe[0].query():
                self._probe = None if self._compute.query() else (self.mark(), time.monotonic())
        except RuntimeError:  # The computing thread meets the same error, and reports it.
            self._probe = None
        return None if self._probe is None else time.monotonic() - self._probe[1]
