"""Large tensors between two workers over `torch.distributed`, beside their link.

Each message still goes over the link, with the layouts of its large tensors in their place. Their bytes follow in the
same order, unencrypted. So the other end waits only for what is on its way, and the link's beats tell of a dead peer.
"""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import replace
from typing import Any

import torch

from planner.program.nested import map_tensors
from planner.protocol import wire
from planner.protocol.link import Link
from planner.protocol.link_messages import DirectMail, Mail
from planner.protocol.timeouts import in_thread, start_thread
from planner.worker import groups

LEAST_BYTES = 2**16
_CHUNK_BYTES = 2**22
"""Each has a deadline of its own, and counts as progress."""


class Direct:
    """The two lanes to one peer, each with a thread that moves its tensors."""

    def __init__(self, outward: groups.Lane, inward: groups.Lane) -> None:
        self.bytes_moved = 0
        self._lanes: tuple[groups.Lane, groups.Lane] | None = outward, inward
        self._device = outward.device
        self._order = threading.Lock()
        self._outgoing: queue.SimpleQueue[list[torch.Tensor] | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[DirectMail | None] = queue.SimpleQueue()

    def start(self, deliver: Callable[[Any], None], lose: Callable[[str], None]) -> None:
        """Start the threads. From here on they own the lanes, which close when they end."""
        assert self._lanes is not None
        (outward, inward), self._lanes = self._lanes, None
        start_thread("direct-send", _guarded, lose, self._send_all, outward)
        start_thread("direct-receive", _guarded, lose, self._receive_all, inward, deliver)

    def send(self, link: Link, mail: Mail) -> None:
        """Send mail over the link, and its large tensors over the outward lane."""
        large: dict[int, torch.Tensor] = {}
        places = itertools.count()

        def set_aside(tensor: torch.Tensor) -> torch.Tensor:
            place = next(places)
            if tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes < LEAST_BYTES:
                return tensor
            large[place] = wire.dense(tensor).to(self._device)
            return tensor.new_empty(0)

        rest = replace(mail, value=map_tensors(set_aside, mail.value))
        layouts = {place: (tensor.dtype, list(tensor.shape), list(tensor.stride())) for place, tensor in large.items()}
        with self._order:
            link.send(DirectMail(layouts, rest))
            if large:
                self._outgoing.put(list(large.values()))

    def expect(self, announced: DirectMail) -> None:
        """Receive the tensors that a message on the link announced, and then deliver it."""
        self._incoming.put(announced)

    def close(self) -> None:
        """Let the threads end once they have moved what is queued."""
        self._outgoing.put(None)
        self._incoming.put(None)

    def _send_all(self, lane: groups.Lane) -> None:
        while (tensors := self._outgoing.get()) is not None:
            while tensors:
                self._move(lane, tensors.pop(0))

    def _receive_all(self, lane: groups.Lane, deliver: Callable[[Any], None]) -> None:
        while (announced := self._incoming.get()) is not None:
            deliver(self._receive(lane, announced))

    def _receive(self, lane: groups.Lane, announced: DirectMail) -> Mail:
        large = {
            place: wire.allocate(dtype, shape, strides, lane.device)
            for place, (dtype, shape, strides) in announced.layouts.items()
        }
        for tensor in large.values():
            self._move(lane, tensor)
        places = itertools.count()
        value = map_tensors(lambda tensor: large.get(next(places), tensor), announced.mail.value)
        return replace(announced.mail, value=value)

    def _move(self, lane: groups.Lane, tensor: torch.Tensor) -> None:
        for chunk in tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).split(_CHUNK_BYTES):
            lane.move(chunk)
            self.bytes_moved += len(chunk)


def _guarded(lose: Callable[[str], None], serve: Callable[..., None], *arguments: Any) -> None:
    try:
        serve(*arguments)
    except Exception as error:
        lose(f"torch.distributed failed ({first_line(error)})")


def first_line(error: BaseException) -> str:
    """An error in one short line. One without text is taken for a timeout."""
    return str(error).strip().partition("\n")[0][:300] or "no answer came in time"


def connect(backend: str, meeting: groups.Meeting, store: Any, device: torch.device, patience_s: float) -> Direct:
    """Open and try both lanes, since NCCL connects only at first use. `store` is the host's, and None for its guest."""
    rank = int(store is None)
    store, address = (groups.attend(meeting, patience_s), meeting.guest) if rank else (store, meeting.host)
    lanes = []
    for sender in (0, 1):
        lanes.append(groups.Lane(backend, store, rank, sender, address, device, patience_s))
        lanes[-1].move(torch.zeros(1, dtype=torch.uint8, device=lanes[-1].device))
    return Direct(lanes[rank], lanes[1 - rank])


class Introductions:
    """A worker's side of setting up its direct ways. Each step answers, for each peer, with a text if it failed."""

    def __init__(self, device: torch.device, patience_s: float) -> None:
        self._device, self._patience_s = device, patience_s
        self._stores: dict[str, Any] = {}
        self._made: dict[str, Direct] = {}

    def host(self, endpoints: dict[str, tuple[str, int]]) -> dict[str, Any]:
        """Open a meeting for each peer, and answer with its place."""

        def listen(name: str) -> tuple[Any, ...]:
            meeting, self._stores[name] = groups.host_meeting(endpoints[name], self._patience_s)
            return tuple(meeting)

        return self._for_each(endpoints, listen)

    def meet(self, meetings: dict[str, tuple[str, Any]]) -> dict[str, Any]:
        """Connect to each peer, over the backend and at the meeting given for it."""

        def meet(name: str) -> None:
            backend, meeting = meetings[name]
            store = self._stores.pop(name, None)
            self._made[name] = connect(backend, groups.Meeting(*meeting), store, self._device, self._patience_s)

        return self._for_each(meetings, meet)

    def take(self, names: list[str]) -> dict[str, Direct]:
        """Hand over the ways to these peers, and drop all others."""
        made, self._made, self._stores = self._made, {}, {}
        return {name: made[name] for name in names}

    def _for_each(self, names: Iterable[str], attempt: Callable[[str], Any]) -> dict[str, Any]:
        def answer(name: str) -> Any:
            try:
                return attempt(name)
            except Exception as error:  # A future would keep its traceback, and so the ports, until a collection.
                return first_line(error)

        attempts = {name: in_thread("direct", answer, name) for name in names}
        done, _ = futures.wait(attempts.values(), 2 * self._patience_s)
        return {name: each.result() if each in done else first_line(TimeoutError()) for name, each in attempts.items()}
