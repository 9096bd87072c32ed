"""Times what a worker does, and follows its memory."""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from planner.worker.devices import Device

_MAX_EVENTS = 20_000


class Meter:
    """Records events and the peak of memory. Where that has to be sampled between actions, it misses temporaries."""

    def __init__(self, device: Device) -> None:
        self._device, self._samples = device, device.take_peak_bytes() is None
        self._events: deque[tuple[str, int | None, float, float]] = deque(maxlen=_MAX_EVENTS)
        gc.collect()  # Or what profiling left behind would later be taken off the count.
        self._base_bytes = self._peak_bytes = device.used_bytes()

    @contextmanager
    def timing(self, kind: str, microbatch: int | None = None) -> Iterator[None]:
        """Record the block as an event, once the device has finished it."""
        start_s = time.perf_counter()
        yield
        self._device.wait()
        self.record(kind, start_s, microbatch)
        if self._samples and kind != "weight":
            self.sample()

    def sample(self) -> None:
        """Note the memory that is in use now."""
        self._peak_bytes = max(self._peak_bytes, self._device.used_bytes())

    def record(self, kind: str, start_s: float | None, microbatch: int | None = None) -> None:
        """Note an event that ends now, unless it never began."""
        if start_s is not None:
            self._events.append((kind, microbatch, start_s, time.perf_counter()))

    def take(self) -> tuple[list[tuple[str, int | None, float, float]], int]:
        """The events and the peak of memory since the last time."""
        events, sampled_bytes = list(self._events), self._peak_bytes - self._base_bytes
        self._events.clear()
        self._peak_bytes = self._base_bytes
        return events, self._device.take_peak_bytes() or sampled_bytes
