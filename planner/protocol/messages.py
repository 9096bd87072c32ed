"""What is said first on a link. Later messages are tuples that start with a word.

driver to worker   ("request", id or None, kind, body)   ("abort", id, epoch)   ("close",)
worker to driver   ("reply", id, value)   ("error", kind, type, out of memory, traceback)   ("link down", peer, reason)
worker to worker   ("data", epoch, tag, time sent, value)   ("direct", layouts, such a message without them)
anyone             ("fatal", reason)

A greeting is answered with ("welcome", details), ("busy", reason) or ("refused", reason).
"""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from planner.spec.files import Record

PROTOCOL_VERSION = 2
JOB_MODULE = "planner.worker.job"


class Hello(Record):
    protocol: int = PROTOCOL_VERSION
    role: Literal["driver", "peer", "visitor"]
    """A visitor only asks whether a job would be accepted."""
    job: str = ""
    name: str = ""
    """Of the device that the caller means to reach."""
    caller: str = ""
    timeout_s: Annotated[float, Field(gt=0)] = 20.0
    retired: tuple[str, ...] = ()
    """Jobs that the caller has given up, which a worker behind a cut link may not know yet."""
    device: str | None = None
    threads: Annotated[int, Field(gt=0, le=4096)] | None = None
    job_module: str = JOB_MODULE


class WorkerInfo(Record):
    name: str
    device: str
    """`cpu` or `cuda:N`."""
    device_type: str
    description: str
    """The model of the processor or the GPU."""
    threads: int
    cpu_share: float
    torch_version: str
    python_version: str
    hostname: str
    machine_id: str
    """Equal for workers that share a running kernel and its network interfaces. It changes at a reboot."""
    memory_pool: str
    """Equal for devices that draw on the same free memory."""
    free_memory_bytes: int
    dtypes: tuple[str, ...]
    backends: tuple[str, ...]
    """Of `torch.distributed`."""
    allowed_imports: tuple[str, ...] | None
    """None where anything may be imported."""
    pid: int
    wall_clock_s: float
    local: bool
