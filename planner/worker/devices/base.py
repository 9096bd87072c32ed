"""The host's processor as a device, and so the interface of every kind."""

from __future__ import annotations

import ctypes
import gc
import math
import platform
import re
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from planner.program.nested import map_tensors
from planner.protocol import machine

Mark = Any
"""A point in a device's work. `Device.seconds` tells when it was reached."""

_RESERVE_BYTES = 2**28
"""For messages, code and the allocator's slack. A process that runs out of the host's memory is killed."""
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_alloc(ation)?_failed|bad_alloc"
    # A Jetson's allocator fails while it asks NVML for the figures of its message.
    r"|internal assert failed at \S*cudacachingallocator",
    re.IGNORECASE,
)


class Device:
    """The memory, timing, copies, waiting and faults of the host's processor, and the base of every other kind."""

    runs_behind = False
    """Whether work is only queued when its operator returns."""
    matrix_side = 256
    """Of a product that keeps the device busy, for measuring its speed."""
    least_apart_flops = 0
    """A smaller product ends before Python could take its backward apart."""

    def __init__(self, where: torch.device) -> None:
        self.torch = where

    def activate(self) -> None:
        """Make this the device of the calling thread. Raises `ConfigError` if it cannot be used."""

    def description(self) -> str:
        """The model of the hardware."""
        return machine.processor()

    def lacks_bf16(self) -> bool:
        """Whether bf16 is emulated or missing, where other devices of its kind have it."""
        return False

    def memory_pool(self) -> str:
        """A name that is equal for devices that draw on the same free memory."""
        return machine.memory_pool()

    def free_bytes(self) -> int:
        """What this process could still fill with tensors."""
        free_bytes = machine.free_memory_bytes()
        return free_bytes - min(_RESERVE_BYTES, free_bytes // 4)

    def used_bytes(self) -> int:
        """What this process has allocated."""
        return machine.heap_bytes()

    def take_peak_bytes(self) -> int | None:
        """The most that was allocated since the last call, or None if the allocator does not count that."""
        return None

    def empty_cache(self) -> None:
        """Give up the memory that torch keeps for reuse."""

    def release_memory(self) -> None:
        """Give back to the system what a finished job left in the allocators."""
        gc.collect()
        self.empty_cache()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def expect(self, nbytes: int) -> None:
        """Prepare to hold so much. Where that is most of what is free, the allocator must keep no slack."""
        if self.memory_pool() == machine.memory_pool():
            machine.keep_freed_memory(ample := nbytes < self.free_bytes() / 2)
            if not ample:
                self.release_memory()

    def put(self, value: Any) -> Any:
        """Copy the tensors in a value to this device, and wait. It is for weights, which come once."""
        return map_tensors(lambda tensor: tensor.to(self.torch), value)

    def upload(self, value: Any) -> Any:
        """Start to copy the tensors in a value to this device. Later work finds them there; the host does not wait."""
        return value

    def download(self, value: Any, stay_from_bytes: float = math.inf) -> Callable[[], Any]:
        """Start to copy the tensors in a value to the host. They must not change afterwards.

        Any thread may call the function that is returned, which waits and gives the value. Tensors of
        `stay_from_bytes` or more are only waited for.
        """
        return lambda: value

    def aside(self) -> AbstractContextManager[Any]:
        """A context for a thread whose transfers must neither wait for the computation nor hold it up."""
        return nullcontext()

    def hand_over(self, tensor: torch.Tensor) -> None:
        """Let the computation use a tensor that was made and filled `aside`."""

    def mark(self) -> Mark:
        """The point after all work so far."""
        return time.perf_counter()

    def working_mark(self) -> Mark:
        """Like `mark`, on a clock that stands while the work is paused. Only differences mean anything."""
        return time.thread_time()

    def seconds(self, marks: Sequence[Mark]) -> list[float]:
        """Wait for the marks, and tell when each was reached: for those of `mark`, on `time.perf_counter`."""
        return list(marks)

    def wait(self) -> None:
        """Wait for all work that was started. Raises if the device is in no state to go on."""

    def behind_s(self) -> float | None:
        """For how long some queued work has been left unfinished, or None if all is done. One thread polls this."""
        return None

    def failure(self) -> RuntimeError | None:
        """Wait, and give the error that has left the device useless to this process, as a failed CUDA kernel does."""
        try:
            self.wait()
        except RuntimeError as error:
            return None if self.is_out_of_memory(error) else error
        return None

    @staticmethod
    def is_out_of_memory(error: BaseException | None) -> bool:
        """Whether an exception, or one that caused it, says that memory ran out."""
        seen: list[BaseException] = []
        while error is not None and error not in seen:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                return True
            seen.append(error)
            error = error.__cause__
        return False
