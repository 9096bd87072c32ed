"""A worker's side of setting up its direct ways to other workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial
from typing import Any

import torch

from planner.protocol.timeouts import in_thread
from planner.worker import groups
from planner.worker.devices import Device
from planner.worker.direct import Direct, Duplex, first_line
from planner.worker.nccl import NcclTransfers
from planner.worker.task_thread import TaskThread


class Introductions:
    """Sets the ways up in three steps. Each answers, for each peer, with a text if it failed."""

    def __init__(self, name: str, device: Device, patience_s: float) -> None:
        self._name, self._device, self._patience_s = name, device, patience_s
        self._mover = TaskThread("direct-turns")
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
        answers = self._for_each(
            [name for name in meetings if meetings[name][0] not in groups.ONE_AT_A_TIME], partial(self._meet, meetings)
        )
        failure = None
        for name in sorted(meetings.keys() - answers.keys()):  # All take their pairs in one order.
            # An attempt that failed may still be under way.
            failure = answers[name] = failure or self._for_each([name], partial(self._meet, meetings))[name]
        return answers

    def _meet(self, meetings: dict[str, tuple[str, Any]], name: str) -> None:
        """Open and try the lanes, since NCCL connects only at first use. The host has the store, and is rank 0."""
        backend, meeting = meetings[name][0], groups.Rendezvous(*meetings[name][1])
        store = self._stores.pop(name, None)
        rank, in_turns = int(store is None), backend in groups.ONE_AT_A_TIME
        store, address = (groups.attend(meeting, self._patience_s), meeting.guest) if rank else (store, meeting.host)
        lanes = []
        for number in range(1 if in_turns else 2):
            with self._device.aside():
                lanes.append(groups.Lane(backend, store, rank, number, address, self._device.torch, self._patience_s))
                lanes[-1].move(torch.zeros(1, dtype=torch.uint8, device=lanes[-1].device), sends=rank == number)
        if in_turns:
            self._made[name] = NcclTransfers(lanes[0], self._mover, self._device, leads=self._name < name)
        else:
            self._made[name] = Duplex(lanes[rank], lanes[1 - rank])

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
