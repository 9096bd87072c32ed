"""How the tasks of one job become a cluster. Each calls rank 0 over mutual TLS, and holds that link until the end.

    a task                  rank 0
    TaskJoins     ---->
                  <----     Welcome, or Refused
                  <----     TaskDevices, once all have joined
    WorkersReady  ---->     writes the cluster's file, and runs the script
                  <----     ScriptEnded

Rank 0's own devices are local ones, whose workers the driver starts. torchrun's store, which anyone can read and write,
only ever holds a port number.
"""

from __future__ import annotations

import contextlib
import datetime
import ipaddress
import itertools
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from planner.errors import ConfigError
from planner.hosts.engines import LOOPBACK, EngineTask
from planner.hosts.task_devices import TaskResources, cpu_threads, own_resources, share_out
from planner.protocol import transport
from planner.protocol.credentials import Credentials
from planner.protocol.dial import wrong_party
from planner.protocol.errors import LinkDown, WireError
from planner.protocol.link import Link
from planner.protocol.link_messages import Message, Refused, Welcome
from planner.protocol.process import START_S, WorkerSettings
from planner.protocol.timeouts import Timeouts, start_thread
from planner.spec.files import write_text
from planner.worker.supervisor import supervise

_TIMEOUTS = Timeouts(20.0)
_LEAST_SILENCE_S = 60.0
_AGAIN_S, _REMIND_S, _FAREWELL_S = 0.5, 30.0, 5.0
_PORT_KEY = "planner/port"
_EVERYWHERE = "0.0.0.0"


class TaskJoins(Message):
    """Opens a task's link to rank 0."""

    job: str
    rank: int
    size: int
    hostname: str
    resources: dict[str, Any]


class TaskDevices(Message):
    """Tells a task for which devices it starts workers."""

    devices: tuple[str, ...]


class WorkersReady(Message):
    """Gives the address of each device's worker, or else why one did not start."""

    addresses: dict[str, str]
    problem: str = ""


class ScriptEnded(Message):
    """Ends a task, with the script's exit status."""

    status: int


@contextlib.contextmanager
def _store(task: EngineTask, timeout_s: float) -> Iterator[dist.Store]:
    try:
        yield dist.TCPStore(task.host, task.port, timeout=datetime.timedelta(seconds=timeout_s))
    except RuntimeError as error:
        where, cause = transport.join_address(task.host, task.port), str(error).partition("\n")[0]
        raise ConfigError(
            f"torchrun's store at {where} does not lead to rank 0: {cause} See rank 0's output."
        ) from None


def _hostname() -> str:
    return socket.gethostname().partition(".")[0] or "node"


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


@dataclass
class _Member:
    hostname: str
    resources: TaskResources
    link: Link | None = None
    devices: list[str] | None = None
    addresses: dict[str, str] | None = None
    """Those of its workers, once they listen."""

    @property
    def cards(self) -> set[str]:
        return {card for card, device in self.resources.cards.items() if device in (self.devices or ())}

    @property
    def is_gone(self) -> bool:
        return self.link is not None and (self.link.closed.is_set() or self.link.silence.seconds > _TIMEOUTS.silence_s)


class Coordinator:
    """Rank 0's side. It lists the tasks' workers in a cluster file, and adds those of a task that is restarted."""

    def __init__(self, task: EngineTask, credentials: Credentials, key: Path, file: Path, timeout_s: float) -> None:
        self._task, self._key, self._file, self._timeout_s = task, key, file, timeout_s
        self._fingerprint = credentials.fingerprint
        self._changed = threading.Condition()
        self._members: dict[int, _Member] = {}
        self._entries: list[dict[str, Any]] = []
        self._problem = ""
        self._begun = False
        try:
            host = LOOPBACK if task.one_node else _EVERYWHERE
            self._listener = transport.Listener(host, 0 if task.has_store else task.port, credentials)
        except ConfigError as error:
            raise ConfigError(f"{error} MASTER_PORT sets the port on which the tasks meet.") from None
        self._listener.start(self._accept)

    def gather(self, say: Callable[[str], None]) -> list[str]:
        """Wait until all tasks have joined and their workers listen, write the file, and give the devices' names."""
        if self._task.has_store:
            with _store(self._task, self._timeout_s) as store:
                store.set(_PORT_KEY, str(self._listener.port))
        own = _Member(_hostname(), own_resources(), addresses={})
        with self._changed:
            self._members[0] = own
            if not self._wait(self._absent, min(_REMIND_S, self._timeout_s)) and self._timeout_s > _REMIND_S:
                say(f"Waiting for {_ranks(self._absent())} to join.")
            if not self._wait(self._absent, self._timeout_s - _REMIND_S):
                raise ConfigError(
                    f"Within {self._timeout_s:g} s, {_ranks(self._absent())} of {self._task.size} did not join; the "
                    f"output there says why. Each task must run the same command with the key {self._fingerprint}, and "
                    f"reach port {self._listener.port} of {self._task.host}. --task-timeout allows more time."
                )
            self._assign(self._members)
            if not self._wait(self._unready, START_S + _LEAST_SILENCE_S):
                raise ConfigError(f"The workers of {_ranks(self._unready())} did not start. See the output there.")
            for rank in sorted(self._members):
                self._list(self._members[rank])
            self._begun = True
            return [entry["name"] for entry in self._entries]

    def close(self, status: int) -> None:
        """End the other tasks with this exit status."""
        with self._changed:
            links = [member.link for member in self._members.values() if member.link]
        for link in links:
            link.finish(ScriptEnded(status))
        deadline = time.monotonic() + _FAREWELL_S
        for link in links:
            link.closed.wait(deadline - time.monotonic())
        self._listener.stop()

    def _absent(self) -> list[int]:
        return [rank for rank in range(self._task.size) if rank not in self._members]

    def _unready(self) -> list[int]:
        return sorted(rank for rank, member in self._members.items() if member.addresses is None)

    def _wait(self, missing: Callable[[], list[int]], timeout_s: float) -> bool:
        self._changed.wait_for(lambda: self._problem or not missing(), timeout_s)
        if self._problem:
            raise ConfigError(self._problem)
        return not missing()

    def _assign(self, new: dict[int, _Member]) -> None:
        taken = {card for member in self._members.values() for card in member.cards}
        shares = share_out({rank: member.resources for rank, member in new.items()}, taken)
        for rank, member in new.items():
            member.devices = shares[rank]
            if member.link:
                member.link.send(TaskDevices(tuple(member.devices)))

    def _list(self, member: _Member) -> None:
        host, addresses = member.hostname, member.addresses or {}
        everyone = [each.resources for each in self._members.values()]
        on_host = sum(len(each.devices or ()) for each in self._members.values() if each.hostname == host)
        for device in member.devices or ():
            names = itertools.chain([host] * (on_host == 1), (f"{host}-{i}" for i in itertools.count()))
            entry: dict[str, Any] = {"device": device, "address": addresses.get(device), "host": host}
            entry["name"] = next(name for name in names if all(name != each["name"] for each in self._entries))
            entry["threads"] = cpu_threads(member.resources, everyone) if device == "cpu" else None
            self._entries.append(entry)
        write_text(self._file, json.dumps({"key": str(self._key), "devices": self._entries}))

    def _accept(self, incoming: transport.Frames, hang_up: transport.HangUp) -> transport.Frames:
        link = Link(_TIMEOUTS)
        link.patience_s = max(self._timeout_s, _LEAST_SILENCE_S)
        link.attach(incoming, hang_up)
        start_thread("task", self._follow, link)
        return link.frames()

    def _follow(self, link: Link) -> None:
        try:
            rank, member = self._admit(link)
        except WireError as error:
            return link.finish(Refused(str(error)))
        except LinkDown:
            return None
        link.listen(
            lambda message: self._hear(rank, member, message),
            lambda _: self._fail(f"Rank {rank} on {member.hostname} ended before the script began. See its output."),
        )

    def _admit(self, link: Link) -> tuple[int, _Member]:
        task, joins = self._task, link.receive()
        if not isinstance(joins, TaskJoins) or (joins.job, joins.size) != (task.job, task.size):
            raise WireError("It belongs to another job. Give this one another MASTER_PORT.")
        member = _Member(joins.hostname, TaskResources.model_validate(joins.resources), link)
        with self._changed:
            earlier = self._members.get(joins.rank)
            if not 0 < joins.rank < task.size or (earlier and not (self._begun and earlier.is_gone)):
                raise WireError(f"Another task has rank {joins.rank}. Give each its own RANK, or --node-rank.")
            self._members[joins.rank] = member
            link.send(Welcome())
            if earlier and earlier.link:
                earlier.link.close()
                self._assign({joins.rank: member})
            self._changed.notify_all()
        return joins.rank, member

    def _hear(self, rank: int, member: _Member, message: Any) -> None:
        if not isinstance(message, WorkersReady):
            raise WireError("It is not one that a task sends.")
        if message.problem:
            return self._fail(f"A worker of rank {rank} on {member.hostname} cannot start. {message.problem}")
        with self._changed:
            member.addresses = message.addresses
            if self._begun:
                self._list(member)
            self._changed.notify_all()

    def _fail(self, problem: str) -> None:
        """Stop the gathering. Once the script runs, the driver recovers from lost workers, and this has no effect."""
        with self._changed:
            self._problem = self._problem or problem
            self._changed.notify_all()


class WorkerTask:
    """The side of every other rank. It joins rank 0, and supervises its workers until the script ends."""

    def __init__(self, task: EngineTask, credentials: Credentials, timeout_s: float) -> None:
        self._task, self._credentials, self._timeout_s = task, credentials, timeout_s
        self._host = LOOPBACK if task.one_node else task.host
        self._link = self._join(TaskJoins(task.job, task.rank, task.size, _hostname(), own_resources().model_dump()))
        self._link.patience_s = max(timeout_s, _LEAST_SILENCE_S)

    def serve(self, allowed_imports: Sequence[str]) -> int | None:
        """Start the workers that rank 0 asks for, which end with this process. Give the script's exit status, or None
        if the link ends first."""
        try:
            while not isinstance(message := self._link.receive(), ScriptEnded):
                start_thread("task-workers", self._start_workers, message.devices, tuple(allowed_imports))
        except LinkDown:
            return None
        finally:
            self._link.close()
        return message.status

    def leave(self) -> None:
        """End the link, and with it `serve`."""
        self._link.close()

    def _join(self, joins: TaskJoins) -> Link:
        deadline = time.monotonic() + self._timeout_s
        while True:
            self._endpoint = endpoint = self._host, self._port(max(deadline - time.monotonic(), _AGAIN_S))
            where = f"Rank 0 at {transport.join_address(*endpoint)}"
            (link := Link(_TIMEOUTS)).send(joins)
            link.patience_s = min(self._timeout_s, _LEAST_SILENCE_S)
            link.attach(*transport.connect(*endpoint, self._credentials, link.frames()))
            try:
                if isinstance(answer := link.receive(), Welcome):
                    return link
                problem: str | None = answer.reason
            except WireError as error:
                problem = str(error)
            except LinkDown:
                problem = wrong_party(endpoint, self._credentials)
            link.close()
            if problem:
                raise ConfigError(f"{where} cannot be joined by rank {joins.rank}: {problem[0].lower()}{problem[1:]}")
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"{where} did not answer rank {joins.rank} within {self._timeout_s:g} s. See its output, and check "
                    "that no firewall is between. MASTER_ADDR says where it is, and --task-timeout allows more time."
                )
            time.sleep(_AGAIN_S)

    def _port(self, timeout_s: float) -> int:
        """Rank 0's port. After a restart, the store has that of the last attempt until rank 0 replaces it."""
        if not self._task.has_store:
            return self._task.port
        with _store(self._task, timeout_s) as store:
            port = store.get(_PORT_KEY)
        if not (port.isdigit() and len(port) <= 5 and 0 < int(port) < 2**16):
            raise ConfigError("Something else has written to torchrun's store. Give torchrun another port.")
        return int(port)

    def _own_address(self) -> tuple[str, str]:
        """Where this task's workers listen, and the host by which the others call them."""
        with socket.create_connection(self._endpoint, _LEAST_SILENCE_S) as probe:
            own = ipaddress.ip_address(probe.getsockname()[0])
        if self._task.one_node or not (own.is_loopback or (own.version == 6 and own.is_link_local)):
            return str(own), str(own)
        return (
            _EVERYWHERE,
            self._host,
        )  # This is rank 0's node, where its name means an address that serves nobody else.

    def _start_workers(self, devices: Sequence[str], allowed_imports: tuple[str, ...]) -> None:
        def keep(settings: WorkerSettings, port: Future[int]) -> None:
            try:
                supervise(settings, lambda number, _: port.set_result(number))
            except ConfigError as error:
                port.set_exception(error)

        try:
            listen, host = self._own_address()
            ports: dict[str, Future[int]] = {device: Future() for device in devices}
            for device, port in ports.items():
                settings = WorkerSettings(
                    host=listen, port=0, credentials=self._credentials, device=device, allowed_imports=allowed_imports
                )
                start_thread("supervisor", keep, settings, port)
            ready = WorkersReady(
                {device: transport.join_address(host, port.result()) for device, port in ports.items()}
            )
        except (ConfigError, OSError) as error:
            ready = WorkersReady({}, str(error))
        self._link.send(ready)
