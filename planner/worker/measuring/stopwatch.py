"""Times short pieces of work on a device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from planner.compat import pairwise, zip_strict
from planner.worker.devices.base import Device, Mark

_WINDOW_S = 0.012
"""A short burst escapes a CPU quota or a thermal limit, so each sample is a mean over a loop at least this long."""
_WINDOWS = 3
_ENOUGH_S = 0.5


class Stopwatch:
    """Times laps without waiting between them. On a CPU, one counts only the time in which this thread ran. The pauses
    of a quota, or those for other processes, fall on few laps and by chance, so they are given for all together."""

    def __init__(self, device: Device) -> None:
        self._device = device
        device.wait()
        self._began_s = time.perf_counter()
        self._marks: list[Mark] = [device.working_mark()]
        self._lists: list[list[float]] = []

    def lap(self, samples: list[float]) -> None:
        """End a lap. `stop` appends its seconds to `samples`."""
        self._marks.append(self._device.working_mark())
        self._lists.append(samples)

    def stop(self) -> float:
        """Wait for the device, hand the laps out, and tell how many times as long as they say the work took."""
        self.lap([])
        times = self._device.seconds(self._marks)
        for samples, (start_s, end_s) in zip_strict(self._lists, pairwise(times)):
            samples.append(end_s - start_s)
        return (time.perf_counter() - self._began_s) / max(times[-1] - times[0], 1e-9)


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
