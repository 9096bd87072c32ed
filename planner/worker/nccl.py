"""Moves tensors over NCCL, one transfer at a time.

NCCL can deadlock if a process drives two communicators at once, or from two threads. So one thread moves all of a
worker's tensors, and finishes each transfer before the next. A transfer needs both ends, so they agree on it over their
link: in each pair, the worker whose name sorts first leads. It sends a `Turn` when it begins, and the other joins in as
soon as it is free. A follower then never waits, and a leader only for a later name, so none waits in a circle.
"""

from __future__ import annotations

from collections import deque
from functools import partial

import torch

from planner.program.nested import map_tensors
from planner.protocol.link_messages import DirectMail, Turn
from planner.worker import groups
from planner.worker.devices import Device
from planner.worker.direct import Direct
from planner.worker.task_thread import TaskThread


class NcclTransfers(Direct):
    """One lane for both directions, on the worker's shared thread."""

    def __init__(self, lane: groups.Lane, mover: TaskThread, device: Device, *, leads: bool) -> None:
        super().__init__(lane.device)
        self._lane: groups.Lane | None = lane
        self._mover, self._computing, self._leads = mover, device, leads
        self._outgoing: deque[list[torch.Tensor]] = deque()
        self._incoming: deque[DirectMail] = deque()

    def _queue(self, tensors: list[torch.Tensor]) -> None:
        # The leader takes a turn even for mail without tensors, which keeps its place in the order.
        if tensors or self._leads:
            self._outgoing.append(tensors)
        if self._leads:
            self._take_turn(sends=True)

    def expect(self, message: DirectMail | Turn) -> None:
        if isinstance(message, Turn):
            self._take_turn(sends=not message.sends)
        else:
            self._incoming.append(message)
            if self._leads:
                self._take_turn(sends=False)

    def close(self) -> None:
        self._lane = None
        self._mover.close()

    def _take_turn(self, *, sends: bool) -> None:
        self._mover.put(partial(self._guarded, self._transfer, sends))

    def _transfer(self, sends: bool) -> None:
        if (lane := self._lane) is None:
            return
        if self._leads and (sends or self._incoming[0].layouts):
            self._link.send(Turn(sends))
        with self._computing.aside():
            if sends:
                with self._order:  # A turn may come back before `send` has queued what it announced.
                    tensors = self._outgoing.popleft()
                return self._send(lane, tensors)
            mail = self._receive(lane, self._incoming.popleft())
        map_tensors(self._computing.hand_over, mail.value)
        self._deliver(mail)
