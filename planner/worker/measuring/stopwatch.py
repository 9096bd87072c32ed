"""Times short pieces of work on a device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from planner.worker.devices import Device

_WINDOW_S = 0.012
"""A short burst escapes a CPU quota or a thermal limit, so each sample is a mean over a loop at least this long."""
_WINDOWS = 3
_ENOUGH_S = 0.5


class Stopwatch:
    """Times laps. On a CPU, one counts only the time in which this thread ran. The pauses of a quota, or those for
    other processes, fall on few laps and by chance, so they are given for all laps together."""

    def __init__(self, device: Device) -> None:
        self._device = device
        device.wait()
        self._began_s = time.perf_counter()
        self._first_s = self._at_s = self._device.clock()

    def lap(self) -> float:
        """The seconds since the last lap, once the device has finished its work."""
        self._device.wait()
        before_s, self._at_s = self._at_s, self._device.clock()
        return self._at_s - before_s

    def stretch(self) -> float:
        """How many times as long as its laps say the work so far took."""
        self.lap()
        return (time.perf_counter() - self._began_s) / max(self._at_s - self._first_s, 1e-9)


def sustained(work: Callable[[], object], device: Device) -> float:
    """The seconds that a warmed-up function takes."""
    samples: list[float] = []
    total_s = 0.0
    device.wait()
    while len(samples) < _WINDOWS and total_s < _ENOUGH_S:
        began_s, took_s, runs = time.perf_counter(), 0.0, 0
        while took_s < _WINDOW_S:
            work()
            device.wait()
            took_s, runs = time.perf_counter() - began_s, runs + 1
        samples.append(took_s / runs)
        total_s += took_s
    return statistics.median(samples)


def typical(samples: Sequence[float]) -> float:
    """The mean without the outliers, such as a first run that pages its memory in."""
    limit_s = 2 * statistics.median_low(samples)
    return statistics.fmean(sample for sample in samples if sample <= limit_s)


def speed(device: Device) -> float:
    """Floating-point operations for each second, in a product of matrices."""
    side = device.matrix_side
    matrix = torch.ones(side, side, device=device.torch, dtype=torch.float32)
    return 2 * side**3 / min(sustained(lambda: matrix @ matrix, device) for _ in range(3))
