"""Times short pieces of work on a device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from planner.runtime.meter import synchronize

_WINDOW_S = 0.012
"""A short burst escapes a CPU quota or a thermal limit, so each sample is a mean over a loop at least this long."""
_WINDOWS = 3
_ENOUGH_S = 0.5
_STALL_S = 0.005


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._at_s = device, 0.0
        self.lap()

    def lap(self) -> float:
        """The seconds since the last lap, once the device has finished its work."""
        synchronize(self._device)
        before_s, self._at_s = self._at_s, time.perf_counter()
        return self._at_s - before_s


def sustained(work: Callable[[], object], device: torch.device) -> float:
    """The seconds that a warmed-up function takes."""
    samples: list[float] = []
    watch, total_s = Stopwatch(device), 0.0
    while len(samples) < _WINDOWS and total_s < _ENOUGH_S:
        laps: list[float] = []
        while sum(laps) < _WINDOW_S:
            work()
            laps.append(watch.lap())
        samples.append(statistics.fmean(laps))
        total_s += sum(laps)
    return statistics.median(samples)


def typical(samples: Sequence[float]) -> float:
    """The mean without the outliers. A median would miss the pauses of a CPU quota, which few short samples meet."""
    limit_s = 2 * statistics.median_low(samples) + _STALL_S
    return statistics.fmean(sample for sample in samples if sample <= limit_s)


def speed(device: torch.device) -> float:
    """Floating-point operations for each second, in a product of matrices."""
    side = 2048 if device.type == "cuda" else 256
    matrix = torch.ones(side, side, device=device, dtype=torch.float32)
    return 2 * side**3 / min(sustained(lambda: matrix @ matrix, device) for _ in range(3))
