"""Admits callers: the jobs of one driver at a time, in a process that stays warm between them."""

from __future__ import annotations

import gc
import logging
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from planner.errors import ConfigError
from planner.protocol.errors import LinkDown, WireError
from planner.protocol.link import Link
from planner.protocol.link_messages import JOB_MODULE, Busy, Fatal, Hello, Refused, Welcome
from planner.protocol.process import WorkerSettings
from planner.protocol.timeouts import Stall, Timeouts, start_thread
from planner.protocol.transport import Frames, HangUp
from planner.worker.compute_lock import ComputeLock, ComputeSlot
from planner.worker.connection import Connection
from planner.worker.context import is_allowed
from planner.worker.devices.limit import MemoryLimit
from planner.worker.retained import RetainedWeights

logger = logging.getLogger(__name__)

GREETING_S = 20.0
LEAVING_S = 5.0
"""A job that is over has this long to let go of its thread. A thread cannot be killed; the process can."""
IDLE_PATIENCE_S = 60.0
_LEFTOVERS_S = 180.0
"""A driver that means to be back may first wait for a lost worker's new process."""
_WATCH_S = 0.25
_MANY_MODULES = 100


def _refuse(link: Link, error: Exception) -> None:
    logger.warning("A caller was refused: %s", error)
    link.finish(Refused(str(error)))


class _Left(NamedTuple):
    weights: RetainedWeights
    at_s: float


class Server:
    """Greets each caller on a thread of its own, and runs each admitted job on another, if it can the main one."""

    def __init__(self, settings: WorkerSettings, heartbeat: Callable[[float], None]) -> None:
        """`heartbeat` is called several times a second while Python code can run, with the time after which its
        absence means that this process is of no more use."""
        self._settings = settings
        self._heartbeat = heartbeat
        self._changed = threading.Condition()
        self._connections: dict[str, Connection] = {}
        """Each job's connection. One that has ended stays until its memory is free."""
        self._left: dict[str, _Left] = {}
        """The weights that are kept for a job that will return, by its series."""
        self._compute, self._limit = ComputeLock(), MemoryLimit()
        self._main_is_free = True
        self._modules = len(sys.modules)
        self._admitted: queue.SimpleQueue[Connection] = queue.SimpleQueue()

    def accept(self, incoming: Frames, hang_up: HangUp) -> Frames:
        """Start to greet a caller, and return the frames to send to it."""
        link = Link(Timeouts(GREETING_S))
        link.deadline = time.monotonic() + GREETING_S
        link.attach(incoming, hang_up)
        start_thread("greet", self._greet, link)
        return link.frames()

    def serve(self) -> NoReturn:
        """Run admitted jobs on the calling thread."""
        start_thread("server-watch", self._watch)
        while True:
            self._run(self._admitted.get())

    def _run(self, connection: Connection) -> None:
        logger.info("Serving %s as %s.", connection.hello.caller, connection.hello.name)
        self._send_heartbeat()
        try:
            connection.run()
        except BaseException:
            logger.exception("The worker failed.")
            connection.damaged = True
        if connection.damaged:
            with self._changed:  # Another job may have met the failure first, and has yet to tell its driver.
                self._changed.wait_for(self._all_ended, LEAVING_S / 2)
            os._exit(1)
        if len(sys.modules) > self._modules + _MANY_MODULES and len(self._connections) == 1:
            self._modules = len(sys.modules)
            gc.freeze()  # What the jobs have imported stays for good, and later collections need not walk it.
        with self._changed:
            del self._connections[connection.hello.job]
            if connection.retained.wanted:
                self._left[connection.hello.series] = _Left(connection.retained, time.monotonic())
            self._main_is_free |= threading.current_thread() is threading.main_thread()
            self._changed.notify_all()

    def _running(self) -> list[Connection]:
        with self._changed:
            return list(self._connections.values())

    def _end_others(self, job: str) -> None:
        """A failed kernel makes every later call fail, for which no other job must blame its own data."""
        for connection in self._running():
            if connection.hello.job != job:
                connection.link.finish(Fatal(reason := "another model's call has left its device unusable"))
                connection.end(reason)

    def _greet(self, link: Link) -> None:
        try:
            self.admit(link, link.receive())
        except LinkDown:
            pass
        except WireError as error:
            _refuse(link, error)

    def admit(self, link: Link, greeting: Any) -> None:
        """Answer what a caller, or a driver that was called, has said first."""
        try:
            hello = self._check(greeting)
            link.patience_s = link.deadline = math.inf
            link.set_timeouts(Timeouts(hello.timeout_s))
            if hello.role == "peer":
                self._admit_peer(hello, link)
            elif hello.role == "watcher":
                jobs = [each for each in self._running() if each.ended_at is None]
                statuses = tuple(status for each in jobs if isinstance(status := each.link.remote_status, str))
                link.finish(Welcome(serving=jobs[0].hello.caller if jobs else None, statuses=statuses))
            else:
                self._admit_driver(hello, link)
        except (WireError, ConfigError) as error:
            _refuse(link, error)

    def _check(self, hello: Any) -> Hello:
        if not isinstance(hello, Hello):
            raise WireError("The greeting is malformed. Install the same version of planner everywhere.")
        if hello.job_module != JOB_MODULE and not is_allowed(hello.job_module, self._settings.allowed_imports):
            raise ConfigError(f"it may not import {hello.job_module}. Start it with --allow-import to permit that.")
        return hello

    def _admit_peer(self, hello: Hello, link: Link) -> None:
        connection = self._connections.get(hello.job)
        # An address such as localhost:7070 leads each caller to another worker.
        if connection is None or connection.hello.name != hello.name:
            link.finish(Refused(f"it is not {hello.name} of this job. Use an address that all machines share."))
            return
        connection.add_peer(hello.caller, link)
        link.send(Welcome())

    def _admit_driver(self, hello: Hello, link: Link) -> None:
        with self._changed:
            for connection in self._running():
                if connection.hello.job in hello.retired:
                    connection.end("its driver has given it up")
                elif self._abandoned(connection):
                    connection.end("its driver is silent, and another is waiting")
            self._changed.wait_for(self._settled, LEAVING_S + IDLE_PATIENCE_S)
            if twin := self._connections.get(hello.job):
                names = " and ".join(sorted((twin.hello.name, hello.name)))
                raise ConfigError(f"{names} are the same worker. Start one for each device, on a port of its own.")
            if others := [each.hello for each in self._running() if not hello.owner or each.hello.owner != hello.owner]:
                link.finish(Busy(f"it serves {others[0].caller}. Wait for that job to end, or stop it."))
            elif hello.role == "visitor":
                link.finish(Welcome())
            else:
                self._start(hello, link)

    def _start(self, hello: Hello, link: Link) -> None:
        slot, on_damage = ComputeSlot(self._compute), partial(self._end_others, hello.job)
        retained = self._left.pop(hello.series).weights if hello.series in self._left else RetainedWeights()
        self._free_retained(older_than_s=0)
        connection = Connection(self._settings, hello, link, slot, on_damage, retained, self._limit)
        self._connections[hello.job] = connection
        self._settings = self._settings.model_copy(update={"after_assert": False})
        if self._main_is_free:
            self._main_is_free = False
            self._admitted.put(connection)
        else:
            start_thread("job", self._run, connection)

    def _free_retained(self, *, older_than_s: float) -> None:
        with self._changed:
            for series in [
                series for series, left in self._left.items() if time.monotonic() >= left.at_s + older_than_s
            ]:
                self._left.pop(series).weights.keep_only(())

    def _abandoned(self, connection: Connection) -> bool:
        return not self._settings.local and connection.link.silence.seconds > connection.hello.timeout_s

    def _all_ended(self) -> bool:
        return all(connection.ended_at is not None for connection in self._connections.values())

    def _settled(self) -> bool:
        return all(connection.ended_at is None for connection in self._connections.values())

    def _send_heartbeat(self) -> None:
        with self._changed:
            timeouts = [each.hello.timeout_s for each in self._connections.values() if not each.releasing]
            self._heartbeat(max(*timeouts, LEAVING_S) if timeouts else IDLE_PATIENCE_S)

    def _watch(self) -> None:
        stall = Stall()
        while True:
            time.sleep(_WATCH_S)
            self._send_heartbeat()
            self._free_retained(older_than_s=_LEFTOVERS_S)
            connections = self._running()
            leaving = [each.ended_at for each in connections if not (each.slot.queued or each.releasing)]
            overdue = stall.update(min(filter(None, leaving), default=object()), _WATCH_S) > LEAVING_S
            # The link of a wedged job closes once the driver has been told where it is stuck.
            if overdue or any(each.damaged and each.link.closed.is_set() for each in connections):
                logger.warning("The last job does not stop, so this process does.")
                os._exit(1)
