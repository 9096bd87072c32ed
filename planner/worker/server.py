"""A worker's door: one job at a time, in a process that stays warm between them."""

from __future__ import annotations

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from pydantic import ValidationError

from planner.errors import ConfigError
from planner.protocol import machine
from planner.protocol.errors import LinkDown, WireError
from planner.protocol.link import Link
from planner.protocol.messages import JOB_MODULE, PROTOCOL_VERSION, Hello
from planner.protocol.process import Settings
from planner.protocol.timeouts import Pace, Stall, start_thread
from planner.protocol.transport import Frames, HangUp
from planner.worker.connection import Tenant
from planner.worker.context import is_allowed

logger = logging.getLogger(__name__)

GREETING_S = 20.0
LEAVING_S = 5.0
"""A job that is over has this long to let go of the compute thread. A thread cannot be killed; the process can."""
IDLE_PATIENCE_S = 60.0
_WATCH_S = 0.25


class Server:
    def __init__(self, settings: Settings, pulse: Callable[[float], None]) -> None:
        """`pulse` is called several times a second for as long as Python code can run, with the time after which its
        absence means that this process is of no more use."""
        self._settings = settings
        self._pulse = pulse
        self._changed = threading.Condition()
        self._tenant: Tenant | None = None
        self._releasing = False
        self._admitted: queue.SimpleQueue[Tenant] = queue.SimpleQueue()

    def accept(self, incoming: Frames, hang_up: HangUp) -> Frames:
        link = Link(Pace(GREETING_S))
        link.deadline = time.monotonic() + GREETING_S
        link.attach(incoming, hang_up)
        start_thread("greet", self._greet, link)
        return link.frames()

    def serve(self) -> NoReturn:
        """Be the compute thread."""
        start_thread("server-watch", self._watch)
        while True:
            self._run(self._admitted.get())
            machine.release_memory()
            with self._changed:
                self._releasing = False
                self._changed.notify_all()

    def _run(self, tenant: Tenant) -> None:
        logger.info("Serving %s as %s.", tenant.hello.caller, tenant.hello.name)
        self._send_pulse()
        tenant.run()
        if tenant.damaged:
            os._exit(1)
        with self._changed:
            self._tenant, self._releasing = None, True

    def _greet(self, link: Link) -> None:
        try:
            hello = self._parse(link.receive())
            link.patience_s = link.deadline = math.inf
            link.set_pace(Pace(hello.timeout_s))
            if hello.role == "peer":
                self._admit_peer(hello, link)
            else:
                self._admit_driver(hello, link)
        except LinkDown:
            pass
        except (WireError, ConfigError) as error:
            logger.warning("A caller was refused: %s", error)
            link.finish(("refused", str(error)))

    def _parse(self, message: Any) -> Hello:
        version = message.get("protocol") if isinstance(message, dict) else None
        if type(version) is int and 0 <= version < 2**31 and version != PROTOCOL_VERSION:
            raise ConfigError(
                f"it speaks protocol {PROTOCOL_VERSION}, and the caller {version}. "
                "Install the same version of planner on both machines."
            )
        try:
            hello = Hello.model_validate(message)
        except ValidationError:
            raise WireError("The greeting is malformed. Install the same version of planner everywhere.") from None
        if hello.job_module != JOB_MODULE and not is_allowed(hello.job_module, self._settings.allowed_imports):
            raise ConfigError(f"it may not import {hello.job_module}. Start it with --allow-import to permit that.")
        return hello

    def _admit_peer(self, hello: Hello, link: Link) -> None:
        tenant = self._tenant
        # An address such as localhost:7070 leads each caller to another worker.
        if tenant is None or (tenant.hello.job, tenant.hello.name) != (hello.job, hello.name):
            link.finish(("refused", f"it is not {hello.name} of this job. Use an address that all machines share."))
            return
        tenant.add_peer(hello.caller, link)
        link.send(("welcome", None))

    def _admit_driver(self, hello: Hello, link: Link) -> None:
        with self._changed:
            tenant = self._tenant
            if tenant is not None and tenant.hello.job in hello.retired:
                tenant.end("its driver has given it up")
            elif tenant is not None and self._abandoned(tenant):
                tenant.end("its driver is silent, and another is waiting")
            self._changed.wait_for(self._settled, LEAVING_S + IDLE_PATIENCE_S)
            tenant = self._tenant
            if tenant is not None and tenant.hello.job == hello.job:
                names = " and ".join(sorted((tenant.hello.name, hello.name)))
                raise ConfigError(f"{names} are the same worker. Start one for each device, on a port of its own.")
            if tenant is not None:
                link.finish(("busy", f"it serves {tenant.hello.caller}. Wait for that job to end, or stop it."))
            elif hello.role == "visitor":
                link.finish(("welcome", None))
            else:
                self._tenant = Tenant(self._settings, hello, link)
                self._admitted.put(self._tenant)

    def _abandoned(self, tenant: Tenant) -> bool:
        return not self._settings.local and tenant.link.silence.seconds > tenant.hello.timeout_s

    def _settled(self) -> bool:
        return not self._releasing and (self._tenant is None or self._tenant.ended_at is None)

    def _send_pulse(self) -> None:
        with self._changed:
            tenant = self._tenant
            self._pulse(IDLE_PATIENCE_S if tenant is None else max(tenant.hello.timeout_s, LEAVING_S))

    def _watch(self) -> None:
        stall = Stall()
        while True:
            time.sleep(_WATCH_S)
            self._send_pulse()
            tenant = self._tenant
            overdue = stall.update((tenant and tenant.ended_at) or object(), _WATCH_S) > LEAVING_S
            # The link of a wedged job closes once the driver has been told where it is stuck.
            if overdue or (tenant is not None and tenant.damaged and tenant.link.closed.is_set()):
                logger.warning("The last job does not stop, so this process does.")
                os._exit(1)
