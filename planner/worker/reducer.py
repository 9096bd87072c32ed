"""Sums pending gradients among the workers that hold the same weight, while the last backward still runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from planner.compat import zip_strict
from planner.protocol.job_messages import Bucket, FinishBackward
from planner.protocol.link_messages import SumTag
from planner.worker.context import JobContext
from planner.worker.devices.base import Mark


class Reducer:
    """Sums buckets on a thread. Every worker takes them in one order, so none waits in a circle."""

    def __init__(
        self,
        command: FinishBackward,
        weights: Mapping[str, torch.Tensor],
        owes: Callable[[torch.Tensor], bool],
        context: JobContext,
    ) -> None:
        """`owes` tells whether a deferred piece of a weight's gradient still waits."""
        self._buckets, self._call = command.buckets, command.number
        self._weights, self._owes, self._peers = weights, owes, context.peers
        self._device = context.device
        self._keys = {id(weights[key]): key for bucket in self._buckets for key, _, _ in bucket.pieces}
        self._changed = threading.Condition()
        self._ready: set[str] = set()
        self._all_ready = self._cancelled = False
        self._error: BaseException | None = None
        self._hooks: list[tuple[Any, Any]] = []
        self.started: Mark | None = None
        self._thread = threading.Thread(target=self._run, name="reducer", daemon=True)

    def start(self) -> None:
        """Sum each bucket once its gradients are whole. Call it before the last backward, or in its place."""
        for key in self._keys.values():
            weight = self._weights[key]
            # Unlike a hook on the tensor, one on its accumulator also runs where the gradient was deferred.
            with torch.enable_grad():
                accumulator: Any = weight.view_as(weight).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
            self._hooks.append((accumulator, accumulator.register_hook(partial(self.offer, weight))))
        self._thread.start()

    def offer(self, weight: torch.Tensor, *_: object) -> None:
        """Note that autograd has added all that it will to this weight's gradient."""
        if id(weight) in self._keys and not self._owes(weight):
            with self._changed:
                self._ready.add(self._keys[id(weight)])
                self._changed.notify()

    def finish(self, *, cancel: bool = False) -> None:
        """Sum the rest and wait, or `cancel`. The thread waits only for peers, and any fault or abort ends that."""
        while self._hooks:
            self._hooks.pop()[1].remove()
        with self._changed:
            self._all_ready, self._cancelled = True, cancel
            self._changed.notify()
        if cancel:
            return
        if self._thread.ident is None:
            self._thread.start()
        with self._peers.waiting():
            self._thread.join()
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        try:
            for bucket in self._buckets:
                keys = {key for key, _, _ in bucket.pieces}
                with self._changed:
                    self._changed.wait_for(lambda: self._all_ready or keys <= self._ready)  # noqa: B023
                if self._cancelled:
                    return
                self.started = self._device.mark() if self.started is None else self.started
                self._reduce(bucket)
        except BaseException as error:
            self._error = error

    def _flat_gradient(self, key: str) -> torch.Tensor:
        weight = self._weights[key]
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        weight.grad = gradient.contiguous()
        return weight.grad.view(-1)

    def _reduce(self, bucket: Bucket) -> None:
        pieces = bucket.pieces
        lengths = [stop - start for _, start, stop in pieces]
        # A count for each piece travels along: a gradient that nobody has must stay None, not become zero.
        flat = self._weights[pieces[0][0]].new_empty(sum(lengths) + len(pieces))
        *segments, counts = flat.split([*lengths, len(pieces)])
        for position, (key, start, stop) in enumerate(pieces):
            if self._weights[key].grad is None:
                segments[position].zero_()
            else:
                segments[position].copy_(self._flat_gradient(key)[start:stop])
        own = [self._weights[key].grad is not None for key, _, _ in pieces]
        counts.copy_(self._device.upload(torch.tensor(own)))
        parts = flat.tensor_split(bucket.parts)
        for kind, peer, part in bucket.steps:
            tag = SumTag(self._call, bucket.index, part)
            if self._cancelled:
                return
            if kind == "send":
                self._peers.send(peer, tag, parts[part])
            elif kind == "join":  # The one part is the whole buffer.
                total = flat + self._device.upload(self._peers.receive(peer, tag))
                *segments, counts = total.split([*lengths, len(pieces)])
            else:
                take = parts[part].add_ if kind == "add" else parts[part].copy_
                take(self._device.upload(self._peers.receive(peer, tag)))
        anyones = own if all(own) else self._device.download(counts)().tolist()
        for (key, start, stop), segment, count in zip_strict(pieces, segments, anyones):
            if count and not self._cancelled:
                self._flat_gradient(key)[start:stop].copy_(segment)
