"""The machine under this process: its name, and how much of it is free."""

from __future__ import annotations

import ctypes
import hashlib
import math
import os
import platform
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HBLKHD, _UORDBLKS = 4, 7


def processor() -> str:
    """The model of the board, or else of its processor."""
    match = re.search(r"^model name\s*:\s*(.+)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    board = _text(Path("/proc/device-tree/model")).strip("\0")
    return board or (match[1] if match else platform.processor() or platform.machine())


def local_name(*parts: str) -> str:
    """A name that is equal for equal `parts` under one running kernel, and gives nothing of them away."""
    # Not /etc/machine-id, which is the same on boards that were flashed from one image.
    boot = _text(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()
    return hashlib.sha256("\0".join([boot, *parts]).encode()).hexdigest()[:12]


def machine_id() -> str:
    """A name that is equal for processes that share a running kernel and its network interfaces."""
    try:
        return local_name(os.readlink("/proc/self/ns/net"))
    except OSError:
        return local_name("")


def host_id() -> str:
    """A name that is equal for processes of one host that see each other's ids. It outlasts a reboot."""
    try:
        processes = os.readlink("/proc/self/ns/pid")
    except OSError:
        processes = ""
    return hashlib.sha256(f"{socket.gethostname()}\0{processes}".encode()).hexdigest()[:12]


def free_memory_bytes() -> int:
    """What this process could still allocate, within the limits of its cgroups."""
    return min([psutil.virtual_memory().available, *(room for _, _, room in _cgroup_memory())])


def memory_pool() -> str:
    """A name that is equal for processes whose memory comes out of one limit: the machine's, or a cgroup's."""
    total = psutil.virtual_memory().total
    limited = sorted((limit, str(group.stat().st_ino)) for group, limit, _ in _cgroup_memory() if limit < total)
    return "ram-" + local_name(*(group for _, group in limited[:1]))


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


_MALLINFO: Any = getattr(ctypes.CDLL(None), "mallinfo2", None) if os.name == "posix" else None
if _MALLINFO:
    _MALLINFO.restype = _Mallinfo


def heap_bytes() -> int:
    """What this process has allocated. Where glibc cannot tell, the resident size stands in, slack included."""
    if _MALLINFO is None:
        return psutil.Process().memory_info().rss
    counts = _MALLINFO().counts
    return counts[_UORDBLKS] + counts[_HBLKHD]


def usable_cores() -> int:
    """Physical cores, as far as affinity and CPU quotas let this process use them."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    return max(1, min([*counts, *map(math.ceil, _cpu_quotas())]))


def cpu_share() -> float:
    """The part of one core that quotas let this process use, at most 1."""
    return min([1.0, *_cpu_quotas()])


def keep_freed_memory(keep: bool = True) -> None:
    """Stop glibc from giving large blocks back at once, for which every step would pay a page fault for each 4 KiB.

    What it keeps can come to half as much again as is in use.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_THRESHOLD, 2**25 if keep else 2**18), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def _cpu_quotas() -> Iterator[float]:
    """The quota of each cgroup, in cores."""
    for group in _cgroups("cpu"):
        words = _text(group / "cpu.max").split() or [_text(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(word.isdigit() for word in words):
            yield int(words[0]) / int(words[1])


def _cgroup_memory() -> Iterator[tuple[Path, int, int]]:
    """Each cgroup that has a limit, with that and the room under it."""
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _text(group / limit_file), _text(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                # Cached files count as usage, but make way.
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)$", _text(group / "memory.stat"), re.MULTILINE)
                yield group, int(limit), max(0, int(limit) - int(usage) + sum(map(int, cached)))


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
