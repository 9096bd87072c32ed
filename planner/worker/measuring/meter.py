"""Times what a worker does, and follows its memory."""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from planner.worker.devices.base import Device, Mark

_MAX_EVENTS = 20_000
_SAMPLING_SHARE = 0.005
"""The part of the time that samples which can be spared may take. Each walks the free lists of the heap."""


class Meter:
    """Records events and the peak of memory. Where that has to be sampled between actions, it misses temporaries."""

    def __init__(self, device: Device) -> None:
        self._device, self._samples = device, device.take_peak_bytes() is None
        self._events: deque[tuple[str, int | None, int | None, Mark, Mark]] = deque(maxlen=_MAX_EVENTS)
        gc.collect()  # Or what profiling left behind would later be taken off the count.
        self._base_bytes = self._peak_bytes = self._sampled_bytes = device.used_bytes()
        self._sample_holds_until_s = 0.0

    def switch(self, held_bytes: Callable[[], int], running: bool) -> None:
        """Leave the worker's other jobs out of the count. It goes on from the `held_bytes` that are this job's own."""
        peak_bytes, self._sample_holds_until_s = self._device.take_peak_bytes(), 0.0
        if running:
            base_bytes = self._device.used_bytes() - held_bytes()
            self._base_bytes, self._peak_bytes = base_bytes, self._peak_bytes - self._base_bytes + base_bytes
        else:
            self._peak_bytes = max(self._peak_bytes, peak_bytes or 0)

    @contextmanager
    def timing(
        self, kind: str, stage: int | None = None, microbatch: int | None = None, *, like_the_last: bool = False
    ) -> Iterator[None]:
        """Record the block's work as an event, without waiting for it.

        If it leaves about as much memory in use as `like_the_last` one did, as a token does, a recent sample serves.
        """
        start = self._device.mark()
        yield
        self.record(kind, start, stage, microbatch)
        if self._samples and kind != "weight":
            if not like_the_last or time.monotonic() >= self._sample_holds_until_s:
                began_s, self._sampled_bytes = time.thread_time(), self._device.used_bytes()
                holds_s = (time.thread_time() - began_s) / _SAMPLING_SHARE
                self._sample_holds_until_s = time.monotonic() + holds_s if like_the_last else 0.0
            self._peak_bytes = max(self._peak_bytes, self._sampled_bytes)
            self._device.note_use(self._peak_bytes - self._base_bytes)

    def record(self, kind: str, start: Mark | None, stage: int | None = None, microbatch: int | None = None) -> None:
        """Note an event that ends with the work so far, unless it never began."""
        if start is not None:
            self._events.append((kind, stage, microbatch, start, self._device.mark()))

    def take(self) -> tuple[list[tuple[str, int | None, int | None, float, float]], int]:
        """Wait for the device, and give the events and the peak of memory since the last time."""
        times = iter(self._device.seconds([mark for event in self._events for mark in event[3:]]))
        events = [(*event[:3], next(times), next(times)) for event in self._events]
        peak_bytes, self._peak_bytes = max(self._device.take_peak_bytes() or 0, self._peak_bytes), self._base_bytes
        self._events.clear()
        return events, peak_bytes - self._base_bytes
