"""One call of a program: what the frontend submits, and the future from which it gets the results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from planner.driver.dispatch import Sent
from planner.driver.driver import Outcome
from planner.driver.entries import Pieces, Recomputation, RunCall
from planner.errors import WorkerError
from planner.program.batch import Batch, PrePostGraph
from planner.program.model import Program
from planner.program.nested import map_tensors
from planner.program.settings import current_settings
from planner.protocol.job_messages import CallSettings, CommitGradients
from planner.schedule.actions import Mode
from planner.spec.plan import Plan

Gradients = dict[str, torch.Tensor]
"""The gradients of a call's results or inputs, for the whole batch."""


class CallState(Enum):
    """What the workers have of a call.

    ```text
    it overlaps    NEW ─► FORWARD ─► BACKWARD ─► CLOSED ─► EXPIRED
                    │        ▼                     ▲
    it runs alone   └─────► HELD ──────────────────┘
    ```
    """

    NEW = auto()
    FORWARD = auto()
    """The call is open: its forwards are queued or have run, and its gradient is not known yet."""
    BACKWARD = auto()
    """The call is open and has its gradient, which the next barrier commits."""
    HELD = auto()
    """The call has run alone. The workers hold its activations or, if it has a loss, the gradients from a guess."""
    CLOSED = auto()
    """The workers have nothing of it, so a backward runs it again."""
    EXPIRED = auto()
    """The weights have changed since, so it cannot run again, and its batch is dropped."""


def call_settings(number: int, program: Program, trainable: Sequence[str], unwanted: Collection[str]) -> CallSettings:
    """The settings of a new call. Only a program with randomness draws a seed, so data is shuffled as on one device."""
    seed = int(torch.randint(2**62, (), device="cpu")) if program.random else 0
    wanted = [name for name in program.results if name not in unwanted]
    return CallSettings(number, wanted, list(trainable), seed, current_settings(), repeat=False, buffers={})


@dataclass(eq=False)
class Call:
    """A call from its submission until the weights change."""

    pre_post: PrePostGraph
    batch: Batch
    settings: CallSettings
    mode: Mode
    recompute: Recomputation | None = None
    overlaps: int = 0
    """There is memory for it to overlap as in a step of so many calls like it. With 0, it runs alone."""
    merges: int = 1
    """There is memory for so many calls like it to share a micro-batch."""
    as_planned: bool = False
    """Whether it is as much work as the plan's times are for."""
    scale_matters: bool = False
    """Whether its gradients may not be in proportion to the loss's scale."""
    splits_freely: bool = False
    """Whether other micro-batches would give the same results."""
    buffers: dict[str, torch.Tensor] | None = None
    """What a stateful program needs to run again."""
    label: str = ""
    """Names it in an error that comes after it has returned."""

    def __post_init__(self) -> None:
        batch, count, calls = self.batch, len(self.batch.parts), self.overlaps or 1
        fed = dict.fromkeys(name for stage in self.pre_post.program.stages for name in stage.feeds)
        feeds = {name: [batch.feed(name, index) for index in range(count)] for name in fed}
        # Copies, since the loop may refill its tensors before the call has to run again.
        feeds = map_tensors(lambda tensor: tensor.detach().clone(), feeds)
        self.entry = RunCall(self.settings, self.mode, count, feeds, {}, self.recompute, calls, batch.symbols)
        self.state, self.versions, self.returned, self.arrived = CallState.NEW, (0, 0), False, False
        self.results: dict[str, Any] = {}
        """The results that have arrived and have not been taken."""
        self.error: WorkerError | None = None
        """Why the results will never arrive."""
        self.guess: Gradients = {}
        self.gradients: Gradients = {}
        """The gradients in the entry: the guess, or what a backward gave."""
        self.outcome = Outcome({})
        """What it left when it ran alone."""
        self.uncommitted: Gradients | CommitGradients | None = None
        """What its latest backward leaves to the commit: to start it with these gradients, or only to count it."""
        self.plan: Plan | None = None
        """The plan that it was fitted to."""
        self.sent: Sent | None = None
        self.backward_sent = False
        self.is_merged = False
        """Whether it shares the micro-batch of the call before it."""
        self.place: int | None = None
        """Its place among the calls with which it was sent as one."""
        self.left: Callable[[], object] = lambda: None
        """Gives its `LeftOutputs` while the script could read them. Until then the call does not expire."""

    @property
    def done(self) -> bool:
        """Whether the call has its results, or its error."""
        return self.arrived or self.error is not None

    @property
    def runs_ahead(self) -> bool:
        """Whether there is memory to run its forwards before its gradient is known."""
        return self.entry.microbatches == 1 or self.entry.mode != "loss"

    @property
    def repeatable(self) -> bool:
        """Whether it has the buffers that it needs to run again."""
        return not self.pre_post.program.stateful or self.buffers is not None

    @property
    def nbytes(self) -> int:
        """The size of its inputs and gradients."""
        pieces = (*self.entry.feeds.values(), *self.entry.gradients.values())
        return sum(piece.nbytes for each in pieces for piece in each if torch.is_tensor(piece))

    def can_resume(self, gradients: Gradients) -> bool:
        """Whether its forwards serve a backward from these. A result that was not wanted may not have been computed."""
        return self.entry.mode != "inference" and gradients.keys() <= set(self.settings.wanted)

    def set_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """Give the gradients of its results, which the entry has for each micro-batch."""
        pieces = {name: self.batch.share_gradient(name, gradient) for name, gradient in gradients.items()}
        self.gradients, self.entry = dict(gradients), replace(self.entry, gradients=pieces)

    def deliver(self, results: Pieces) -> None:
        """Merge the results of the micro-batches, unless an earlier run has given them."""
        if not self.arrived:
            with torch.inference_mode(False), torch.no_grad():
                merged = {name: self.batch.merge(name, pieces) for name, pieces in results.items()}
                self.results = map_tensors(lambda tensor: tensor.to(self.pre_post.device), merged)
            self.arrived = True

    def refit(self, parts: Sequence[int], recompute: Recomputation | None) -> None:
        """Have it run in micro-batches of so many rows, and recompute so much."""
        feeds, self.merges, self.is_merged = self.entry.feeds, 1, False
        if parts != self.batch.parts:
            self.batch = self.batch.resplit(feeds, parts)
            feeds = {name: [self.batch.feed(name, index) for index in range(len(parts))] for name in feeds}
        self.entry = replace(self.entry, feeds=feeds, microbatches=len(parts), recompute=recompute)
        self.set_gradients(self.gradients)

    def again(self, gradients: Gradients, wanted: Sequence[str] = ()) -> Call:
        """A new call with the same inputs and random draws: for a backward from `gradients`, or for other results."""
        again, entry = copy.copy(self), self.entry
        again.settings = replace(self.settings, wanted=list(wanted), repeat=True, buffers=self.buffers or {})
        mode: Mode = "inference" if wanted else "loss"
        again.entry = replace(entry, call=again.settings, mode=mode, calls=entry.calls if entry.mode == "loss" else 1)
        again.state, again.returned, again.arrived, again.sent = CallState.NEW, False, False, None
        again.is_merged, again.merges = False, self.merges if entry.mode == mode == "loss" else 1
        again.splits_freely &= not wanted  # This call's gradients are split as those results are.
        again.set_gradients(gradients)
        return again

    def expire(self) -> None:
        """Drop the batch, since a loop may keep its losses, and with them their calls."""
        self.state, self.gradients = CallState.EXPIRED, {}
        del self.batch, self.entry
