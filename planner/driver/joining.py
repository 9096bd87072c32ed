"""The driver's first steps: the key, and the greeting of each worker."""

from __future__ import annotations

import functools
import os
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from planner.driver.local_workers import LOOPBACK, acquire, holding
from planner.errors import ConfigError, WorkerError
from planner.protocol.calling_out import Switchboard
from planner.protocol.credentials import Credentials
from planner.protocol.dial import dial_patiently
from planner.protocol.link import Link
from planner.protocol.link_messages import Endpoint, Hello, Welcome
from planner.protocol.process import WorkerProcess
from planner.protocol.timeouts import in_thread
from planner.spec.cluster import Cluster, DeviceSpec, split_address

RETIRED_JOBS: deque[str] = deque(maxlen=64)
"""The jobs that this process has closed. It outlives sessions because it is what one must tell the next."""
_OWNER = uuid.uuid4().hex
"""A token that tells workers that two jobs are of one driver. The process's id is added, for forked children."""
_SWITCHBOARDS: dict[str, Switchboard] = {}
"""The switchboards, by address. They outlive sessions, so that workers can call in between those."""
_LOADED: dict[str | None, Credentials] = {}
"""The loaded keys, by path. Local workers that were started with one can then outlive the last remote worker."""
_lock = threading.Lock()
_REOPEN_S, _RESTART_S = 20.0, 120.0
"""The time for a worker's new process to open its port, and then to be ready."""


@functools.cache
def _own_key(pid: int) -> Credentials:
    return Credentials.generate()


def credentials_for(cluster: Cluster) -> Credentials:
    """The cluster's key, or one that this process has made if all its workers are local."""
    remote = [device.name for device in cluster.devices if not device.local]
    if not remote:
        return _LOADED.get(cluster.key) or _own_key(os.getpid())
    if cluster.key is None:
        raise ConfigError(
            f'The cluster has no "key", and {remote[0]} cannot be called without one. '
            'Add "key": "cluster.key", naming a copy of the file that the workers were started with.'
        )
    if cluster.key.endswith(".up.key") and not os.path.exists(cluster.key):
        raise ConfigError(f"The cluster is down: its key, {cluster.key}, is gone. `planner up` starts it again.")
    key = _LOADED[cluster.key] = Credentials.load(cluster.key)
    return key


def usable(cluster: Cluster, exclude: Sequence[str], devices: Collection[str] | None) -> Cluster:
    """The cluster less what is excluded, and less all but `devices` if those are given."""
    cluster = cluster.without_excluded(exclude)
    if devices is None:
        return cluster
    return cluster.without(*(device.name for device in cluster.devices if device.name not in devices))


def start_early(cluster: Cluster) -> ExitStack:
    """Start the local workers, to import torch while a model is captured. They run until the result closes."""
    return holding(acquire(cluster, credentials_for(cluster), early=True).values())


def own_name() -> str:
    """This process, in words."""
    return f"process {os.getpid()} on {socket.gethostname()}"


def greeting(device: DeviceSpec, **fields: Any) -> Hello:
    """What this process says first to a device's worker."""
    caller, retired, owner = own_name(), tuple(RETIRED_JOBS), f"{_OWNER}-{os.getpid()}"
    return Hello(name=device.name, device=device.device, caller=caller, retired=retired, owner=owner, **fields)


def _switchboard(cluster: Cluster, credentials: Credentials) -> Switchboard:
    assert cluster.listen is not None
    with _lock:
        if (old := _SWITCHBOARDS.get(cluster.listen)) and old.fingerprint != credentials.fingerprint:
            _SWITCHBOARDS.pop(cluster.listen).close()
        if cluster.listen not in _SWITCHBOARDS:
            _SWITCHBOARDS[cluster.listen] = Switchboard(split_address(cluster.listen), credentials)
        return _SWITCHBOARDS[cluster.listen]


def endpoint_of(device: DeviceSpec, process: WorkerProcess | None) -> Endpoint | None:
    """Where a device's worker listens, if it does. For a local one, this waits until it has started."""
    if process is None:
        return device.endpoint
    try:
        process.wait_until_ready()
    except ConfigError as error:
        raise WorkerError(f"The worker {device.name} cannot start. {error}", device=device.name) from None
    return LOOPBACK, process.port


def call(
    cluster: Cluster, endpoint: Endpoint | None, key: Credentials, hello: Hello, wait_s: float, *, explain: bool = True
) -> tuple[Link, Welcome]:
    """Greet the worker that listens at `endpoint`, or else the one that calls in."""
    if endpoint is None:
        return _switchboard(cluster, key).dial(hello, wait_s)
    return dial_patiently(endpoint, key, hello, wait_s, explain=explain)


def visit(cluster: Cluster, timeout_s: float, *, explain: bool = True) -> dict[str, WorkerError | None]:
    """For each device, why it would not accept a job now."""

    def ask(device: DeviceSpec) -> WorkerError | None:
        if not device.local:
            hello = greeting(device, role="visitor")
            try:
                call(cluster, device.endpoint, credentials, hello, timeout_s, explain=explain)[0].close()
            except WorkerError as error:
                return error
        return None

    credentials = credentials_for(cluster)
    answers = {device.name: in_thread("visit", ask, device) for device in cluster.devices}
    return {name: answer.result() for name, answer in answers.items()}


def reachable(cluster: Cluster | Mapping[str, Any] | str | os.PathLike[str], timeout_s: float) -> set[str]:
    """The devices that would accept a job now. Waits up to `timeout_s` for those that seem to be on their way back."""
    answers = visit(Cluster.load(cluster), timeout_s, explain=False)
    return {name for name, error in answers.items() if error is None}


def wait_for_restart(cluster: Cluster, devices: Collection[str]) -> None:
    """Wait for these workers, which are probably starting a new process, until they answer or the time is up."""
    missing, deadline = {device.name for device in cluster.devices}.intersection(devices), time.monotonic() + _REOPEN_S
    while missing and time.monotonic() < deadline:
        missing -= reachable(usable(cluster, (), missing), _RESTART_S)
