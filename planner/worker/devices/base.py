"""The host's processor as a device, and so the interface of every kind."""

from __future__ import annotations

import ctypes
import gc
import math
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from planner.program.backports import mend_gelu
from planner.program.mapped import MappedMemory, borrowed
from planner.program.nested import map_tensors
from planner.protocol import machine
from planner.worker.devices.limit import Ceiling, MemoryLimit

Mark = Any
"""A point in a device's work. `Device.seconds` tells when it was reached."""

_RESERVE_BYTES = 2**28
"""Memory kept back for messages, code and the allocator's slack. A process that runs out of the host's memory is
killed."""
_LEAST_LIMIT_BYTES = 2**26
"""A trial may take as much as one message of weights does, however small a CPU's `memory`."""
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
    """The side of a matrix product that keeps the device busy, for measuring its speed."""
    least_apart_flops = 0
    """A smaller product ends before Python could take its backward apart."""

    def __init__(self, where: torch.device) -> None:
        self.torch, self.limit = where, MemoryLimit()
        self._keeps_slack = True

    def activate(self) -> None:
        """Make this the device of the calling thread. Raises `ConfigError` if it cannot be used."""
        mend_gelu()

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

    def room_bytes(self) -> int:
        """What is free, as far as the declared `memory` lets jobs take it."""
        return max(int(min(self.free_bytes(), max(self.limit.nbytes, _LEAST_LIMIT_BYTES) - self.limit.held_bytes())), 0)

    def enforce_limit(self) -> None:
        """Have the allocator refuse what goes beyond the declared `memory`, if it can."""

    def may_try(self, estimated_bytes: int) -> bool:
        """Whether it is safe to try work of about this size. A process that runs out of the host's memory is killed."""
        return estimated_bytes <= self.free_bytes()

    @contextmanager
    def trying(self, estimated_bytes: float, taken_bytes: int = 0) -> Iterator[None]:
        """A block that raises rather than go beyond the declared `memory`, of which earlier trials have taken some."""
        if math.isinf(self.limit.nbytes) or estimated_bytes < (room_bytes := self.room_bytes() - taken_bytes) / 2:
            yield
            return
        kept_slack = self._keeps_slack
        self.keep_no_slack()
        try:
            with Ceiling(self.used_bytes, room_bytes) if estimated_bytes > room_bytes else nullcontext():
                yield
        finally:
            self._keeps_slack = kept_slack
            machine.keep_freed_memory(kept_slack)

    @contextmanager
    def set_aside(self, tensor: torch.Tensor, files: MappedMemory) -> Iterator[None]:
        """A block in which a tensor's memory is free, and its values are in a file. Nothing may use it meanwhile."""
        tensor.data = stored = files.store(tensor)
        try:
            yield
        finally:
            tensor.data = borrowed(stored).clone()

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

    def expect(self, pool_bytes: int, own_bytes: int) -> None:
        """Prepare for a plan that takes so much. Where that is most of what it may, the allocator keeps no slack."""
        if self.memory_pool() == machine.memory_pool():
            if not math.isinf(self.limit.nbytes):
                self.release_memory()
            machine.keep_freed_memory()
            self._keeps_slack = True
            if pool_bytes >= self.free_bytes() / 2:
                self.keep_no_slack()
            self.note_use(own_bytes)

    def note_use(self, nbytes: int) -> None:
        """Hear what a job takes, which a longer batch may have raised above what was expected."""
        if self._keeps_slack and nbytes >= max(self.limit.nbytes, _LEAST_LIMIT_BYTES) / 2:
            self.keep_no_slack()

    def keep_no_slack(self) -> None:
        """Have the host's allocator give back what is freed, at the price of page faults."""
        self._keeps_slack = False
        machine.keep_freed_memory(False)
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
