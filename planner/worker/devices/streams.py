"""An accelerator with streams. The host queues its work, and events keep three streams in order:

    upload      [x1]      [x2]
    compute         [ F1 ]    [ F2 ]        each waits for the event behind what it reads
    download              [y1]      [y2]    a sending thread waits for these, and never the computing one

Host buffers come from torch's allocator of pinned memory, which hands each out again once its copy has ended.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from planner.program.nested import map_tensors
from planner.program.torch_internals import free_pinned_memory
from planner.protocol.wire import dense
from planner.worker.devices.accelerator import Accelerator
from planner.worker.devices.base import Mark


class StreamedAccelerator(Accelerator):
    """An accelerator that copies while it computes. Streams and events are those of its own module, since an event of
    `torch.accelerator` cannot put a waiting thread to sleep."""

    runs_behind = True
    _probe: tuple[Any, float] | None = None

    def activate(self) -> None:
        self._enter()
        self._compute = self._module.current_stream(self.torch)
        self._uploads, self._downloads, self._aside = (self._module.Stream(self.torch) for _ in range(3))
        super().activate()

    def _sleeping_event(self) -> Any:
        """An event for which a thread waits without spinning, where the device has such."""
        return self._module.Event()

    def empty_cache(self) -> None:
        super().empty_cache()
        free_pinned_memory()

    def upload(self, value: Any) -> Any:
        copies: list[torch.Tensor] = []

        def start(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                return tensor
            source = dense(tensor).pin_memory()
            # Made under the computation's stream, it could get memory that queued kernels have yet to read.
            with self._module.stream(self._uploads):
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
        with self._module.stream(self._downloads):
            value = map_tensors(start, value)
        arrived = self._downloads.record_event(self._sleeping_event())

        def wait() -> Any:
            self._enter()
            arrived.synchronize()
            return value

        return wait

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._enter()
        with self._module.stream(self._aside):
            yield

    def hand_over(self, tensor: torch.Tensor) -> None:
        if tensor.device == self.torch:
            tensor.record_stream(self._compute)

    def mark(self) -> Mark:
        return self._compute.record_event(self._module.Event(enable_timing=True))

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
