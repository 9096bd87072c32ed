"""A worker's links to the other workers of its job."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from planner.errors import WorkerError
from planner.program.nested import map_tensors
from planner.protocol import probes
from planner.protocol.errors import Aborted, WireError
from planner.protocol.link import Link
from planner.protocol.link_messages import DirectMail, Fatal, Mail, ProbeTag, Turn
from planner.worker.devices import Device
from planner.worker.direct import Direct
from planner.worker.relay import Relay
from planner.worker.task_thread import TaskThread

MAX_TRANSFERS = 100_000

Tag = Hashable


class Transfer(NamedTuple):
    """When one message from a peer left and arrived."""

    sender: str
    tag: Tag
    sent_at: float
    """When it left, on the sender's `perf_counter`."""
    arrived_at: float


class Peers:
    """Tagged messages to and from other workers. Any thread may call any method."""

    def __init__(
        self,
        name: str,
        on_down: Callable[[str, str], None],
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._name = name
        self.waiting = waiting
        """Surrounds each wait for a peer, so that the worker's other jobs can compute meanwhile."""
        self._dropped: set[str] = set()
        self._on_down = on_down
        self._changed = threading.Condition()
        self._links: dict[str, Link] = {}
        self._relays: dict[str, Relay] = {}
        self._direct: dict[str, Direct] = {}
        self._mailboxes: dict[tuple[str, Tag], deque[Any]] = {}
        self._transfers: deque[Transfer] = deque(maxlen=MAX_TRANSFERS)
        self._waiting: list[tuple[str, Tag]] = []
        self._epoch = 0
        """Names the last abort. A message from before it may still be on its way, and is dropped."""
        self._aborted = False
        self._fault: str | None = None
        self._device = Device(torch.device("cpu"))
        self._outbox = TaskThread("outbox")
        """Waits for a device that runs behind, so that the computing thread need not."""
        self._error: Exception | None = None
        """Why a value could not be sent or received, until the next abort."""

    def send_from(self, device: Device) -> None:
        """Name the device whose tensors are sent."""
        self._device = device

    def send(self, to: str, tag: Tag, value: Any, pack: Callable[[Any], Any] | None = None) -> None:
        """Queue a value, whose tensors must not change afterwards. `pack` is applied to it on the host."""
        hash(tag)
        link, direct = None if to == self._name else self._link(to), self._direct.get(to)
        with self._changed:
            if self.interrupted:
                return
            epoch = self._epoch
        finished = self._device.download(value, direct.stay_from_bytes if direct and not pack else math.inf)

        def post() -> None:
            ready = finished() if link else map_tensors(torch.clone, finished())
            mail = Mail(epoch, tag, time.perf_counter(), pack(ready) if pack else ready)
            (direct or link).send(mail) if link else self.deliver(to, mail)

        self._outbox.put(partial(self._try, post)) if self._device.runs_behind else post()

    def flush(self) -> None:
        """Wait until all that was sent has left the device. Raises what kept anything from leaving."""
        if self._device.runs_behind:
            left = threading.Event()
            self._outbox.put(left.set)
            while not (left.wait(1) or self.interrupted):  # If the device hangs, the job is ended.
                pass
        if self._error:
            raise self._error

    def _try(self, post: Callable[[], None]) -> None:
        try:
            post()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._error = error
            self._changed.notify_all()

    def has(self, sender: str, tag: Tag) -> bool:
        """Whether a value with this tag has arrived."""
        return (sender, tag) in self._mailboxes

    def wait_for_any(self, keys: Sequence[tuple[str, Tag]], called_away: Callable[[], bool] = lambda: False) -> None:
        """Wait for a value of one of these senders and tags, or until `called_away`, which is asked at each `wake`.

        Raises Aborted on an abort or a fault. The deadline is the driver's, which ends the job when no worker makes
        progress.
        """
        for sender, _ in keys:
            if sender != self._name:
                self._link(sender)
        with self.waiting(), self._changed:
            epoch = self._epoch

            def over() -> bool:
                stopped = self.interrupted or self._error or self._epoch != epoch
                return bool(stopped) or any(key in self._mailboxes for key in keys) or called_away()

            self._waiting += keys
            try:
                self._changed.wait_for(over)
            finally:
                for key in keys:
                    self._waiting.remove(key)
            if self.interrupted or self._epoch != epoch:
                raise Aborted(self._fault or "The driver gave up this request.")
            if self._error:  # The answer would never come.
                raise self._error

    def wake(self) -> None:
        """Have every wait look again whether it is called away."""
        with self._changed:
            self._changed.notify_all()

    def receive(self, sender: str, tag: Tag) -> Any:
        """Wait for the oldest value with this tag, as `wait_for_any` does, and take it."""
        if not self.has(sender, tag) or self.interrupted:
            self.wait_for_any([(sender, tag)])
        with self._changed:
            if (values := self._mailboxes.get((sender, tag))) is None:
                raise Aborted(self._fault or "The driver gave up this request.")
            if len(values) == 1:
                del self._mailboxes[sender, tag]
            return values.popleft()

    def probe(self, target: str) -> dict[str, float]:
        """Measure the way to `target`, which runs `answer_probe` meanwhile."""
        loads = probes.Loads()

        def exchange(size: int) -> float:
            self.send(target, ProbeTag(), loads(size))
            return float(self.receive(target, ProbeTag()))

        figures = probes.measure(exchange)
        self.send(target, ProbeTag(), None)
        self.take_transfers()
        return figures

    def answer_probe(self, source: str) -> None:
        """Answer each load from `source`, until it sends none."""
        while self.receive(source, ProbeTag()) is not None:
            self.send(source, ProbeTag(), time.process_time())
        self.take_transfers()

    def take_transfers(self) -> list[Transfer]:
        """The messages that arrived since the last call, or the latest of them."""
        with self._changed:
            transfers = list(self._transfers)
            self._transfers.clear()
        return transfers

    @property
    def interrupted(self) -> bool:
        return self._aborted or self._fault is not None

    @property
    def waiting_for(self) -> tuple[str, Tag] | None:
        with self._changed:
            return self._waiting[0] if self._waiting else None

    @property
    def bytes_moved(self) -> int:
        with self._changed:
            direct_bytes = sum(direct.bytes_moved for direct in self._direct.values())
            return direct_bytes + sum(link.bytes_sent + link.bytes_received for link in self._links.values())

    @property
    def bytes_sent(self) -> dict[str, int]:
        """The bytes sent to each peer. A direct link counts both directions together, so each end gives half."""
        with self._changed:
            halves = {name: direct.bytes_moved // 2 for name, direct in self._direct.items()}
            ways: dict[str, Link | Relay] = {**self._links, **self._relays}
            return {name: way.bytes_sent + halves.get(name, 0) for name, way in ways.items()}

    def add(self, name: str, link: Link) -> None:
        """Take a link. It replaces one whose caller gave up before the welcome reached it."""
        with self._changed:
            stale = link if self._fault else self._links.get(name)
            self._links[name] = link
        if stale is not None:
            stale.close()

    def start(self, names: list[str], relays: dict[str, Relay]) -> None:
        """Begin to rely on the links to `names`, which both of their ends know to work, and drop the others."""
        with self._changed:
            unused = [self._links.pop(name) for name in list(self._links) if name not in names]
            links, self._relays = dict(self._links), relays
        for link in unused:
            link.close()
        for name, link in links.items():
            link.patience_s = link.timeouts.silence_s
            link.listen(partial(self.deliver, name), partial(self._lose, name))

    def drop(self, names: list[str]) -> None:
        """Stop relying on the links to `names`, whose other ends will close them."""
        with self._changed:
            self._dropped.update(names)

    def switch(self, ways: dict[str, Direct]) -> None:
        """Use these for large tensors. Nothing may be on its way to or from those peers."""
        with self._changed:
            for name, direct in ways.items() if self._fault is None else ():
                direct.start(self._links[name], partial(self.deliver, name), partial(self._lose, name))
                self._direct[name] = direct

    def abort(self, epoch: int) -> None:
        """Interrupt every receive and drop all mail, until `resume`."""
        with self._changed:
            self._aborted, self._error = True, None
            self._epoch = epoch
            self._mailboxes.clear()
            self._transfers.clear()
            # The bytes that a message announces are sent in any case, so it must be too.
            for name in self._links.keys() - self._direct.keys():
                self._links[name].discard_queued()
            self._changed.notify_all()

    def resume(self) -> None:
        """Let mail flow again after an abort."""
        self._aborted = False

    def close(self) -> None:
        """Interrupt every receive, and close all links for good."""
        with self._changed:
            self._fault = self._fault or "The job is over."
            self.abort(-1)
            ways: list[Link | Direct | TaskThread] = [*self._links.values(), *self._direct.values(), self._outbox]
        for way in ways:
            way.close()

    def _link(self, name: str) -> Link | Relay:
        if (way := self._links.get(name) or self._relays.get(name)) is None:
            raise WorkerError(f"{self._name} has no link to {name}, which is no worker of this job.", device=self._name)
        return way

    def deliver(self, sender: str, message: Any) -> None:
        """Take what has come from a peer."""
        if isinstance(message, Mail):
            with self._changed:
                if message.epoch == self._epoch:
                    self._mailboxes.setdefault((sender, message.tag), deque()).append(message.value)
                    self._transfers.append(Transfer(sender, message.tag, message.sent_at, time.perf_counter()))
                    self._changed.notify_all()
        elif isinstance(message, (DirectMail, Turn)) and sender in self._direct:
            self._direct[sender].expect(message)
        elif isinstance(message, MemoryError):  # A direct way has found no room for what it was to receive.
            self._fail(message)
        elif isinstance(message, Fatal):
            self._lose(sender, message.reason)
        else:
            raise WireError("It is not one that workers send to each other.")

    def _lose(self, name: str, reason: str) -> None:
        with self._changed:
            if self._fault is not None or name in self._dropped:
                return
            self._fault = f"The link to {name} is down: {reason}."
            self._changed.notify_all()
        self._on_down(name, reason)
