"""Times what a worker does, and follows its memory."""

from __future__ import annotations

import ctypes
import gc
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

_MAX_EVENTS = 20_000


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keep",
        )
    )


def _find_mallinfo() -> Any:
    try:
        function = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        return None
    function.restype = _Mallinfo
    return function


_MALLINFO = _find_mallinfo()


def heap_bytes() -> int:
    """In use by this process. Where glibc cannot tell, the resident size stands in, slack included."""
    if _MALLINFO is None:
        return psutil.Process().memory_info().rss
    info = _MALLINFO()
    return info.uordblks + info.hblkhd


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: deque[tuple[str, int | None, float, float]] = deque(maxlen=_MAX_EVENTS)
        gc.collect()  # Or what profiling left behind would later be taken off the count.
        self._base_bytes = self._peak_bytes = heap_bytes()

    @contextmanager
    def timing(self, kind: str, microbatch: int | None = None) -> Iterator[None]:
        start_s = time.perf_counter()
        yield
        synchronize(self._device)
        self.record(kind, start_s, microbatch)
        if self._device.type == "cpu" and kind != "weight":
            self.sample()

    def sample(self) -> None:
        self._peak_bytes = max(self._peak_bytes, heap_bytes())

    def record(self, kind: str, start_s: float | None, microbatch: int | None = None) -> None:
        if start_s is not None:
            self._events.append((kind, microbatch, start_s, time.perf_counter()))

    def take(self) -> dict[str, Any]:
        """All since the last time. On a CPU, memory is sampled between actions and so misses their temporaries."""
        events, peak_bytes = list(self._events), self._peak_bytes - self._base_bytes
        self._events.clear()
        self._peak_bytes = self._base_bytes
        if self._device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
        return {"events": events, "memory_bytes": peak_bytes}
