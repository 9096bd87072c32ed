"""The hardware under this process: its name, and how much of it is free. NVML, which fails on Jetsons, is not used."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import hashlib
import math
import os
import platform
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from planner.errors import ConfigError

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(text: str | None) -> torch.device:
    """By default the first GPU, if there is one."""
    if text is None:
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if text == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d{1,3}))?", text)
    if not match:
        raise ConfigError(f"{text!r} is not a device. Write cpu or cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        remedy = "Count from cuda:0." if count else "Use cpu, or install a CUDA build of torch that suits the driver."
        raise ConfigError(f"There is no {text}: torch {torch.__version__} sees {count} GPUs on this machine. {remedy}")
    return torch.device("cuda", index)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    match = re.search(r"^model name\s*:\s*(.+)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    board = _text(Path("/proc/device-tree/model")).strip("\0")
    return board or (match[1] if match else platform.processor() or platform.machine())


def machine_id() -> str:
    try:
        network = os.readlink("/proc/self/ns/net")
    except OSError:
        network = ""
    return _digest(_boot_id(), network)


def memory_pool(device: torch.device) -> str:
    if device.type == "cuda" and not _shares_host_memory(device):
        # Old versions of torch give no UUID, and an index means something only with the list of visible devices.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        physical = visible[device.index].strip() if visible[0] else str(device.index)
        return "gpu-" + _digest(_boot_id(), str(getattr(torch.cuda.get_device_properties(device), "uuid", physical)))
    return "ram-" + _digest(_boot_id())


def free_memory_bytes(device: torch.device) -> int:
    """What this process could still allocate, counting what torch holds in its cache."""
    host_bytes = min([psutil.virtual_memory().available, *_cgroup_room_bytes()])
    if device.type != "cuda":
        return host_bytes
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # On a Jetson, CUDA counts the page cache as used, though the kernel gives it up on demand.
    return cached_bytes + (host_bytes if _shares_host_memory(device) else torch.cuda.mem_get_info(device)[0])


def usable_cores() -> int:
    """Physical cores, as far as affinity and CPU quotas let this process use them."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    return max(1, min([*counts, *map(math.ceil, _cpu_quotas())]))


def cpu_share() -> float:
    """The part of one core that quotas let this process use, at most 1."""
    return min([1.0, *_cpu_quotas()])


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system at once, and every step would pay a page fault for each 4 KiB."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def release_memory() -> None:
    """Give back to the system what a finished job left in the allocators."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "bad_alloc")
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, MemoryError) or any(phrase in str(cause).lower() for phrase in phrases):
            return True
        seen.append(cause)
        cause = cause.__cause__
    return False


def _shares_host_memory(device: torch.device) -> bool:
    return bool(getattr(torch.cuda.get_device_properties(device), "is_integrated", False))


def _boot_id() -> str:
    # Not /etc/machine-id, which is the same on boards that were flashed from one image.
    return _text(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def _cpu_quotas() -> Iterator[float]:
    """In cores."""
    for group in _cgroups("cpu"):
        words = _text(group / "cpu.max").split() or [_text(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(word.isdigit() for word in words):
            yield int(words[0]) / int(words[1])


def _cgroup_room_bytes() -> Iterator[int]:
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _text(group / limit_file), _text(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                # Cached files count as usage, but make way.
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)$", _text(group / "memory.stat"), re.MULTILINE)
                yield max(0, int(limit) - int(usage) + sum(map(int, cached)))


def _cgroups(controller: str) -> Iterator[Path]:
    """The groups of this process and their ancestors, under cgroups v1 and v2."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for group in (relative, *relative.parents):
                yield CGROUP_ROOT / controllers / group


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]
