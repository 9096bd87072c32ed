"""Large tensors between two workers over `torch.distributed`, beside their link.

Each message still goes over the link, with the layouts of its large tensors in their place. Their bytes follow in the
same order, unencrypted. So the other end waits only for what is on its way, and the link's beats tell of a dead peer.
"""

from __future__ import annotations

import itertools
import math
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from planner.program.nested import map_tensors
from planner.protocol import wire
from planner.protocol.link import Link
from planner.protocol.link_messages import DirectMail, Mail
from planner.protocol.timeouts import start_thread
from planner.worker import groups

LEAST_BYTES = 2**16
_CHUNK_BYTES = 2**22
"""The size of a chunk. Each has a deadline of its own, and counts as progress."""


class Direct(ABC):
    """The way to one peer. Its subclasses decide which thread moves the tensors, and when."""

    def __init__(self, device: torch.device) -> None:
        self.bytes_moved = 0
        self.stay_from_bytes = math.inf if device.type == "cpu" else LEAST_BYTES
        """Tensors of this size need not be brought to the host."""
        self._device = device
        self._order = threading.Lock()

    def start(self, link: Link, deliver: Callable[[Any], None], lose: Callable[[str], None]) -> None:
        """Begin to move tensors, and to `deliver` the mail that arrives."""
        self._link, self._deliver, self._lose = link, deliver, lose

    def send(self, mail: Mail) -> None:
        """Send mail over the link, and its large tensors beside it."""
        large: dict[int, torch.Tensor] = {}
        places = itertools.count()

        def set_aside(tensor: torch.Tensor) -> torch.Tensor:
            place = next(places)
            if tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes < LEAST_BYTES:
                return tensor
            large[place] = wire.dense(tensor).to(self._device)
            return torch.empty(0)

        rest = replace(mail, value=map_tensors(set_aside, mail.value))
        layouts = {place: (tensor.dtype, list(tensor.shape), list(tensor.stride())) for place, tensor in large.items()}
        with self._order:
            self._link.send(DirectMail(layouts, rest))
            self._queue(list(large.values()))

    @abstractmethod
    def _queue(self, tensors: list[torch.Tensor]) -> None:
        """Have the tensors of one mail sent."""

    @abstractmethod
    def expect(self, message: Any) -> None:
        """Act on what the peer's end of this way has sent over the link."""

    @abstractmethod
    def close(self) -> None:
        """Let the lanes go."""

    def _send(self, lane: groups.Lane, tensors: list[torch.Tensor]) -> None:
        while tensors:
            self._move(lane, tensors.pop(0), sends=True)

    def _receive(self, lane: groups.Lane, announced: DirectMail) -> Mail:
        large = {
            place: wire.allocate(dtype, shape, strides, lane.device)
            for place, (dtype, shape, strides) in announced.layouts.items()
        }
        for tensor in large.values():
            self._move(lane, tensor, sends=False)
        places = itertools.count()
        value = map_tensors(lambda tensor: large.get(next(places), tensor), announced.mail.value)
        return replace(announced.mail, value=value)

    def _move(self, lane: groups.Lane, tensor: torch.Tensor, *, sends: bool) -> None:
        for chunk in tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).split(_CHUNK_BYTES):
            lane.move(chunk, sends=sends)
            self.bytes_moved += len(chunk)

    def _guarded(self, serve: Callable[..., None], *arguments: Any) -> None:
        try:
            serve(*arguments)
        except MemoryError as error:
            self._deliver(error)
        except Exception as error:
            self._lose(f"torch.distributed failed ({first_line(error)})")


class Duplex(Direct):
    """A lane for each direction, each with a thread."""

    def __init__(self, outward: groups.Lane, inward: groups.Lane) -> None:
        super().__init__(outward.device)
        self._lanes = [outward, inward]
        self._outgoing: queue.SimpleQueue[list[torch.Tensor] | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[DirectMail | None] = queue.SimpleQueue()

    def start(self, link: Link, deliver: Callable[[Any], None], lose: Callable[[str], None]) -> None:
        super().start(link, deliver, lose)
        # From here on the threads own the lanes, which close when they end.
        start_thread("direct-receive", self._guarded, self._receive_all, self._lanes.pop())
        start_thread("direct-send", self._guarded, self._send_all, self._lanes.pop())

    def _queue(self, tensors: list[torch.Tensor]) -> None:
        if tensors:
            self._outgoing.put(tensors)

    def expect(self, message: DirectMail) -> None:
        self._incoming.put(message)

    def close(self) -> None:
        self._outgoing.put(None)
        self._incoming.put(None)

    def _send_all(self, lane: groups.Lane) -> None:
        while (tensors := self._outgoing.get()) is not None:
            self._send(lane, tensors)

    def _receive_all(self, lane: groups.Lane) -> None:
        while (announced := self._incoming.get()) is not None:
            self._deliver(self._receive(lane, announced))


def first_line(error: BaseException) -> str:
    """An error in one short line. One without text is taken for a timeout."""
    return str(error).strip().partition("\n")[0][:300] or "no answer came in time"
