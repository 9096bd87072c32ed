"""What differs between kinds of device. To add a kind, subclass `Device` and name it in `open_device`."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
import re
import time
from typing import Any

import torch

from planner.errors import ConfigError
from planner.program.nested import map_tensors
from planner.protocol import machine

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "bad_alloc")


class Device:
    """The memory, timing, copies, waiting and faults of the host's processor, and the base of every other kind."""

    matrix_side = 256
    """Of a product that keeps the device busy, for measuring its speed."""

    def __init__(self, where: torch.device) -> None:
        self.torch = where

    def activate(self) -> None:
        """Make this the device of the calling thread."""

    def description(self) -> str:
        """The model of the hardware."""
        return machine.processor()

    def memory_pool(self) -> str:
        """A name that is equal for devices that draw on the same free memory."""
        return "ram-" + machine.local_name()

    def free_bytes(self) -> int:
        """What this process could still allocate."""
        return machine.free_memory_bytes()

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

    def put(self, value: Any) -> Any:
        """Copy the tensors in a value to this device, unless they are there."""
        return map_tensors(lambda tensor: tensor.to(self.torch), value)

    def clock(self) -> float:
        """Seconds for timing work. A processor counts only the time in which this thread ran."""
        return time.thread_time()

    def wait(self) -> None:
        """Wait for all work that was started. Raises if the device is in no state to go on."""

    def is_busy(self) -> bool:
        """Whether work goes on that takes no processor time."""
        return False

    @staticmethod
    def is_out_of_memory(error: BaseException | None) -> bool:
        """Whether an exception, or one that caused it, says that memory ran out."""
        seen: list[BaseException] = []
        while error is not None and error not in seen:
            if isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY):
                return True
            seen.append(error)
            error = error.__cause__
        return False


class CudaDevice(Device):
    """An NVIDIA GPU. NVML, which fails on Jetsons, is not used."""

    matrix_side = 2048

    def _shares_host_memory(self) -> bool:
        return bool(getattr(torch.cuda.get_device_properties(self.torch), "is_integrated", False))

    def activate(self) -> None:
        torch.cuda.set_device(self.torch)

    def description(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def memory_pool(self) -> str:
        if self._shares_host_memory():
            return super().memory_pool()
        # Old versions of torch give no UUID, and an index means something only with the list of visible devices.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        physical = visible[self.torch.index].strip() if visible[0] else str(self.torch.index)
        return "gpu-" + machine.local_name(str(getattr(torch.cuda.get_device_properties(self.torch), "uuid", physical)))

    def free_bytes(self) -> int:
        # On a Jetson, CUDA counts the page cache as used, though the kernel gives it up on demand.
        free = super().free_bytes() if self._shares_host_memory() else torch.cuda.mem_get_info(self.torch)[0]
        return free + torch.cuda.memory_reserved(self.torch) - self.used_bytes()

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.torch)

    def take_peak_bytes(self) -> int | None:
        peak = torch.cuda.max_memory_allocated(self.torch)
        torch.cuda.reset_peak_memory_stats(self.torch)
        return peak

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def clock(self) -> float:
        return time.perf_counter()

    def wait(self) -> None:
        torch.cuda.synchronize(self.torch)

    def is_busy(self) -> bool:
        try:  # Where waiting for the GPU sleeps, as on a Jetson, the processor time shows nothing.
            return not torch.cuda.default_stream(self.torch).query()
        except RuntimeError:
            return False


def open_device(text: str | None) -> Device:
    """The device of that name. By default the first GPU, if there is one."""
    if text == "cpu" or (text is None and not torch.cuda.is_available()):
        return Device(torch.device("cpu"))
    match = re.fullmatch(r"cuda(?::(\d{1,3}))?", "cuda" if text is None else text)
    if not match:
        raise ConfigError(f"{text!r} is not a device. Write cpu or cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        remedy = "Count from cuda:0." if count else "Use cpu, or install a CUDA build of torch that suits the driver."
        raise ConfigError(f"There is no {text}: torch {torch.__version__} sees {count} GPUs on this machine. {remedy}")
    return CudaDevice(torch.device("cuda", index))
