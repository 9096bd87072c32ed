"""Workers that open no port. Each keeps one spare call open to its driver, and the driver greets it over that.

From the greeting on, such a link is like any other.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn

from planner.errors import ConfigError
from planner.protocol import exiting, transport
from planner.protocol.credentials import Credentials
from planner.protocol.dial import greet, wrong_party
from planner.protocol.errors import LinkDown, LostError, WireError
from planner.protocol.link import Link
from planner.protocol.link_messages import Endpoint, Hello, Offer, Refused, Welcome
from planner.protocol.timeouts import Timeouts, in_thread, start_thread

logger = logging.getLogger(__name__)

_SPARE = Timeouts(20.0)
_AGAIN_S = 1.0
_LEAST_WAIT_S = 2.5 * _AGAIN_S
_DIAGNOSE_EVERY_S = 30.0


def keep_calling(driver: Endpoint, name: str, credentials: Credentials, serve: Callable[[Link, Any], None]) -> NoReturn:
    """Be a worker's side. `serve` gets each link on which a driver has spoken, with what it said."""
    offer, where = Offer(name, uuid.uuid4().hex), transport.join_address(*driver)
    told, diagnose_at_s = "", 0.0
    while True:
        (link := Link(_SPARE)).send(offer)
        link.attach(*transport.connect(*driver, credentials, link.frames()))
        try:
            if not isinstance(greeting := link.receive(), Refused):
                start_thread("greet", serve, link, greeting)
                told, diagnose_at_s = "", 0.0
                continue
            news = f"The driver at {where} refuses this worker: {greeting.reason}"
        except WireError as error:
            news = f"The driver at {where} cannot be used. {error}"
        except LinkDown:
            news = told
            if time.monotonic() > diagnose_at_s:
                problem = wrong_party(driver, credentials)
                news = f"Cannot call {where}: {problem}" if problem else f"No driver answers at {where}. Waiting."
                diagnose_at_s = time.monotonic() + (_DIAGNOSE_EVERY_S if problem else 0)
        link.close()
        if news != told:
            logger.warning("%s", told := news)
        time.sleep(_AGAIN_S)


class _IncomingCall(NamedTuple):
    link: Link
    answer: Future[Any]
    """The worker's next message. Waiting for it also hears its beats."""
    process: str


class Switchboard:
    """A driver's side: it listens, and holds each worker's spare call."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials) -> None:
        self._where, self.fingerprint = transport.join_address(*endpoint), credentials.fingerprint
        try:
            self._listener = transport.Listener(*endpoint, credentials)
        except ConfigError as error:
            raise ConfigError(f'{error} It is the cluster\'s "listen", which one driver at a time can use.') from None
        self._changed = threading.Condition()
        self._spare: dict[str, _IncomingCall] = {}
        self._latest: dict[str, _IncomingCall] = {}
        self._listener.start(self._accept)
        exiting.register(self._listener.stop)

    def close(self) -> None:
        """End all calls, and free the port."""
        self._listener.stop()

    def _accept(self, incoming: transport.Frames, hang_up: transport.HangUp) -> transport.Frames:
        link = Link(_SPARE)
        link.attach(incoming, hang_up)
        start_thread("offer", self._hold, link)
        return link.frames()

    def _hold(self, link: Link) -> None:
        try:
            if not isinstance(offer := link.receive(), Offer):
                raise WireError("This is a driver, which only workers with --connect may call.")
            with self._changed:
                other = self._latest.get(offer.name)
                if other and other.process != offer.process and not other.link.closed.is_set():
                    raise WireError(f"Another worker calls as {offer.name}. Give each its own --name.")
                if stale := self._spare.get(offer.name):
                    stale.link.close()
                call = _IncomingCall(link, in_thread("spare", link.receive), offer.process)
                self._spare[offer.name] = self._latest[offer.name] = call
                self._changed.notify_all()
        except WireError as error:
            link.finish(Refused(str(error)))
        except LinkDown:
            pass

    def dial(self, hello: Hello, wait_s: float) -> tuple[Link, Welcome]:
        """Wait for a worker's call, and greet it. The caller must start to read the link."""
        deadline = time.monotonic() + max(wait_s, _LEAST_WAIT_S)
        while (left_s := deadline - time.monotonic()) > 0:
            with self._changed:
                if not self._changed.wait_for(lambda: hello.name in self._spare, left_s):
                    break
                call = self._spare.pop(hello.name)
            try:
                return call.link, greet(call.link, hello, f"The worker {hello.name}", left_s, call.answer.result)
            except LinkDown:
                continue
        with self._changed:
            others = sorted(name for name, call in self._latest.items() if not call.link.closed.is_set())
        raise LostError(
            f"The worker {hello.name} has not called {self._where}. Start `planner worker --connect HOST:PORT --name "
            f"NAME` there, with this machine's address and the key {self.fingerprint}; if it runs, its log says why."
            + f" Those that call are: {', '.join(others)}."
            * bool(others),
            device=hello.name,
        )
