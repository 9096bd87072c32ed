"""The workers that this process starts itself. Its jobs share one for each device, which ends with the last of them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack

from planner.protocol import machine
from planner.protocol.credentials import Credentials
from planner.protocol.process import WorkerProcess, WorkerSettings
from planner.spec.cluster import Cluster

LOOPBACK = "127.0.0.1"

_lock = threading.Lock()
_started: dict[tuple[str, str, str], WorkerProcess] = {}
"""The running workers, by key, name and device. They outlive the sessions that share them."""
_users: Counter[WorkerProcess] = Counter()


def thread_counts(cluster: Cluster) -> dict[str, int]:
    """The threads of each local device. Those on the CPU share the cores that no other has asked for."""
    local = [device for device in cluster.devices if device.local]
    on_cpu = [device for device in local if (device.device or "cpu") == "cpu"]
    spare = machine.usable_cores() - sum(device.threads or 0 for device in on_cpu)
    share = max(1, spare // max(1, sum(device.threads is None for device in on_cpu)))
    return {device.name: device.threads or (share if device in on_cpu else 1) for device in local}


def acquire(cluster: Cluster, credentials: Credentials, *, early: bool = False) -> dict[str, WorkerProcess]:
    """A worker for each local device, started if need be. It listens on loopback alone."""
    found = {}
    with _lock:
        for name, threads in thread_counts(cluster).items():
            device = cluster.device(name).device or "cpu"
            known = credentials.fingerprint, name, device
            if known not in _started or _started[known].exited.is_set():
                settings = WorkerSettings(
                    host=LOOPBACK,
                    port=0,
                    credentials=credentials,
                    local=True,
                    device=device,
                    threads=threads,
                    allowed_imports=None,
                    early=early,
                )
                _started[known] = WorkerProcess(settings)
            found[name] = _started[known]
            _users[found[name]] += 1
    return found


def holding(processes: Iterable[WorkerProcess]) -> ExitStack:
    """A context that releases these workers, which were acquired."""
    stack = ExitStack()
    for process in processes:
        stack.callback(release, process)
    return stack


def hold(processes: Iterable[WorkerProcess]) -> ExitStack:
    """Use these workers once more, until the result closes."""
    with _lock:
        _users.update(held := [process for process in processes if process in _users])
    return holding(held)


def release(process: WorkerProcess, *, faulty: bool = False) -> None:
    """Stop a worker if no other job uses it. One that is `faulty` is stopped anyway, and the others recover."""
    with _lock:
        _users[process] -= 1
        if _users[process] <= 0:
            del _users[process]
        elif not faulty:
            return
        for known in [known for known, each in _started.items() if each is process]:
            del _started[known]
    process.kill()
