"""Timing one direction of a link, through the transport that training uses."""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Callable

import torch

Exchange = Callable[[int], float]
"""Moves so many bytes one way and an empty message the other. Returns the `process_time` of the other end."""

_FIRST_BYTES, _ENOUGH_BYTES, _MOST_BYTES = 2**14, 2**19, 2**24
_LONG_ENOUGH_S = 0.012
_TOO_LONG_S = 0.3
_QUIET_S = 0.04
"""A transfer that takes longer than this is little moved by the scheduler, and needs fewer runs."""
_MOST_RUNS = 7


def measure(exchange: Exchange) -> dict[str, float]:
    """Time one direction of a link, and return the figures of a `MeasuredLink`."""
    other_cpu_s = exchange(0)

    def timed(size: int) -> tuple[float, float]:
        nonlocal other_cpu_s
        started, cpu_s = time.perf_counter(), time.process_time() + other_cpu_s
        other_cpu_s = exchange(size)
        return time.perf_counter() - started, time.process_time() + other_cpu_s - cpu_s

    empty = [timed(0) for _ in range(3)]
    while len(empty) < 20 and sum(seconds for seconds, _ in empty) < 0.02:
        empty.append(timed(0))
    round_trip_s = statistics.median(seconds for seconds, _ in empty)
    empty_cpu_s = statistics.mean(cpu_s for _, cpu_s in empty)

    samples: dict[int, list[tuple[float, float]]] = {}

    def settle(size: int) -> float:
        """Repeat while it gets faster: windows open and buffers are paged in over the first few transfers."""
        runs = samples[size]
        for _ in range(_MOST_RUNS):
            runs.append(timed(size))
            times = [seconds for seconds, _ in runs]
            recent = 1 if min(times) > _QUIET_S else 2
            if len(times) > recent and min(times[-recent:]) > 0.85 * min(times[:-recent]):
                break
        return min(seconds for seconds, _ in runs) - round_trip_s

    # Grow until the transfer outlasts both the round trip and the burst that a traffic shaper lets through.
    size = _FIRST_BYTES
    while True:
        samples[size] = [timed(size)]
        wanted_s = max(_LONG_ENOUGH_S if size >= _ENOUGH_BYTES else _TOO_LONG_S, 2 * round_trip_s)
        promising = len(samples) >= 3 and samples[size][0][0] - round_trip_s >= wanted_s
        if size >= _MOST_BYTES or (promising and settle(size) >= wanted_s):
            break
        size *= 2
    if size >= _MOST_BYTES:
        settle(size)
    sizes = [size // 4, size // 2, size]
    settle(size // 2)
    settle(size // 4)

    best_s = {size: min(seconds for seconds, _ in samples[size]) for size in sizes}
    # Training pays the usual processor time, and not the least.
    cpu_s = sum(statistics.median_low(cpu_s for _, cpu_s in samples[size]) - empty_cpu_s for size in sizes)
    return {
        "bandwidth_bytes_per_s": fit_bandwidth(best_s),
        "latency_s": round_trip_s / 2,
        "cpu_s_per_byte": max(0.0, cpu_s / sum(sizes) / 2),
        # An exchange is two messages, each with two ends.
        "cpu_s_per_message": max(0.0, empty_cpu_s / 4),
    }


def fit_bandwidth(seconds: dict[int, float]) -> float:
    """The median slope of time over size, which leaves out what each message costs whatever its size."""
    pairs = itertools.combinations(sorted(seconds), 2)
    slope = statistics.median((seconds[large] - seconds[small]) / (large - small) for small, large in pairs)
    # Noise can flatten the slope, or turn it over; the largest transfer as a whole bounds it.
    largest = max(seconds)
    return 1 / max(slope, seconds[largest] / largest / 1.5)


class Loads:
    """Slices of one buffer, so that making a load is not timed as sending it."""

    def __init__(self) -> None:
        # Noise, since a tunnel may compress.
        block = torch.empty(2**16, dtype=torch.uint8).random_(generator=torch.Generator().manual_seed(0))
        self._buffer = block.repeat(_MOST_BYTES // len(block))

    def __call__(self, size: int) -> torch.Tensor:
        return self._buffer[:size]
