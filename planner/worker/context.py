"""What a job may know of, and ask of, the worker that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from planner.worker.devices import Device
from planner.worker.peers import Peers
from planner.worker.retained import RetainedWeights


def is_allowed(module_name: str, packages: Sequence[str] | None) -> bool:
    """Whether a module lies in one of the packages. None allows all."""
    return packages is None or any(f"{module_name}.".startswith(f"{package}.") for package in packages)


@dataclass(frozen=True)
class JobContext:
    """A job's device and peers, and the limits that the worker sets it."""

    name: str
    device: Device
    peers: Peers
    tick: Callable[[], None]
    """Call it on progress. It raises Aborted once the job is over, but never for a mere abort."""
    allowed_imports: tuple[str, ...] | None = ()
    cache_dir: Path | None = None
    cache_limit_bytes: int = 0
    on_switch: list[Callable[[bool], None]] = field(default_factory=list)
    """What is put here is called with False before another job of the worker computes, and with True after it has."""
    reply: Callable[[int, Any], None] = lambda number, value: None
    """Sends the driver a value that it expects under a number."""
    retained: RetainedWeights = field(default_factory=RetainedWeights)

    def may_import(self, module_name: str) -> bool:
        """Whether the worker lets jobs import this module."""
        return is_allowed(module_name, self.allowed_imports)
