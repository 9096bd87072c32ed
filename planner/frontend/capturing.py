"""Captures a call that no capture holds for, and has it planned and sent."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from planner.capture import tree
from planner.capture.call import ModuleCall, call_of, weights_of
from planner.capture.capture import WHOLE
from planner.capture.effects import STATE_REMEDY, KeptSlot, Overwrites, WritesState
from planner.capture.export import ExportFailed
from planner.capture.memory import size_bytes
from planner.driver.interrupts import uninterrupted
from planner.errors import CaptureError
from planner.frontend.capture_place import capture_off_the_gpu
from planner.frontend.guarded_graph import GuardedGraph, Match
from planner.frontend.integrations import hub_kernels
from planner.frontend.job import JobState
from planner.frontend.moves import vacate_gpus
from planner.frontend.planning import Planner
from planner.frontend.saving import Saver
from planner.frontend.tensors.derived import latest_value
from planner.frontend.tensors.resident import is_resident, with_values
from planner.frontend.tensors.usable import refuse_foreign_tensors
from planner.frontend.tensors.wrappers import guard_wrappers
from planner.program.collector import few_collections

_MAX_LESSONS = 8
"""How often one capture starts again because its forward turned out to write more."""
_NEGLIGIBLE = 0.1
"""A plan need not have been made for such a share of the weights."""


class Capturer:
    """Makes the captures of one model, and learns from them what its forward keeps."""

    def __init__(self, job: JobState, planner: Planner, saver: Saver, piece: nn.Module | None = None) -> None:
        """With a `piece`, it captures that module by itself, and nothing else."""
        self._job, self._planner, self._saver = job, planner, saver
        self.module, self.graphs = (job.model, job.graphs) if piece is None else (piece, job.graphs.branch())
        self.kept: tuple[KeptSlot, ...] = ()
        self._planned: GuardedGraph | None = None
        """What the plan was made for, if that was less than a call of the whole model."""
        self._saw_training = False
        hub_kernels.undo_swaps(self.module)  # Or a `train()` before the first call would download more.

    def capture(self, describe: Callable[[], ModuleCall]) -> GuardedGraph:
        """Capture a call. It is described anew whenever its forward turns out to keep more."""
        vacate_gpus(self._job.model)
        self._saver.release_replaced()
        hub_kernels.undo_swaps(self._job.model)
        overwritten: frozenset[int] = frozenset()
        known, written = self.kept, None
        for _ in range(_MAX_LESSONS):
            call = replace(describe(), overwritten=overwritten)
            try:
                guarded = self._capture(call)
            except Overwrites as error:
                overwritten = error.numbers
                continue
            except CaptureError as error:
                written = written or (error.with_traceback(None) if isinstance(error, WritesState) else None)
                if self._learn(call, error.found if isinstance(error, WritesState) else ()):
                    continue
                self.kept = known
                raise written if written and isinstance(error, ExportFailed) else error from error.__cause__
            if not self._learn(call, ()):
                return guarded
        raise CaptureError(
            f"The model's forward writes ever new Python state, last `{self.kept[-1].slot}`. {STATE_REMEDY}"
        )

    def _learn(self, call: ModuleCall, found: Collection[KeptSlot]) -> bool:
        """Take in slots that are written at every call, and note which are read. Returns whether that is news."""
        uses = dict(self.kept) | {slot: use for slot, use in found if use == "append" or slot not in dict(self.kept)}
        read = {slot for slot, use in uses.items() if use == "write" and not call.reads.unread(slot.module, slot.key)}
        now = tuple(KeptSlot(slot, "read" if slot in read else use) for slot, use in uses.items())
        news, self.kept = now != self.kept, now
        return news

    def _capture(self, call: ModuleCall) -> GuardedGraph:
        job, tensors = self._job, weights_of(self._job.model)
        refuse_foreign_tensors(tensors, job.weights)
        # Only the user can accept that a batch is never split, so the solver's own choice does not count.
        size = job.driver.options.microbatch_size
        if any(map(is_resident, call.tensors)):  # A call with a cache may stay whole, and on one stage it always does.
            size = sys.maxsize if job.driver.plan and len(job.driver.plan.stages) > 1 else WHOLE
        guesses = replace(call.guesses, weights_at_hand=True)
        derived = partial(latest_value, job.tape)
        call = replace(call, tensors=list(map(with_values, call.tensors)), guesses=guesses, derived_value=derived)
        self._saver.release_replaced([slot.get() for slot, use in call.kept if use == "buffer"])
        job.capturing = True
        try:
            with job.display.phase("Capturing the model"), job.weights.as_ordinary(self.module):
                return self._guarded(call, size)
        finally:
            job.capturing = False

    @few_collections()
    def _guarded(self, call: ModuleCall, size: int | None) -> GuardedGraph:
        captured = capture_off_the_gpu(call, microbatch_size=size, skip=None)
        return GuardedGraph(next(self._job.graphs.numbers), call, captured, weights_of(self._job.model).__getitem__)

    def send(self, guarded: GuardedGraph, call: ModuleCall, *, part: bool) -> Match:
        """Give the workers a new capture of this call, which may be of a `part` of the model."""
        job, tensors = self._job, weights_of(self._job.model)
        new = [key for key in guarded.keys if key not in job.weights.tensors]
        self._make_room(guarded, new, part=part)
        with job.weights.to_ourselves(self.module):  # What another thread wrote after the snapshot would be lost.
            if not self._snapshot_has(new):
                job.checkpointer.snapshot()  # Workers are filled from a snapshot, so there is one from the start.
            with uninterrupted():
                job.driver.load(guarded.number, guarded, {key: tensors[key].nbytes for key in new})
                job.weights.adopt({key: tensors[key] for key in new})
                guard_wrappers(job.model)
                self.graphs.add(guarded)
        self._show_plan()
        values = guarded.pre_post.start(call.tensors, guarded.captured.symbols, job.weights.buffer)
        assert values is not None, "a capture holds for its own call"
        return Match(guarded, call, guarded.captured.symbols, values)

    def _snapshot_has(self, keys: Collection[str]) -> bool:
        """Whether the last snapshot is known to have these weights as they are on the driver."""
        return not keys and self._job.driver.last_snapshot is not None

    def _show_plan(self) -> None:
        self._job.display.show(self._job.driver.plan)

    def _make_room(self, guarded: GuardedGraph, new: Collection[str], *, part: bool) -> None:
        """Have a plan for a capture, whose `new` weights the workers lack."""
        if (subject := self._to_plan_for(guarded)) is not None:
            (self._planner.plan_anew if self._job.driver.plan else self._planner.plan)(subject)
            generates = bool(guarded.changes) and not guarded.differentiable
            self._planned = subject if (part or generates) and not self._job.options.plan else None
        self._saw_training |= guarded.differentiable
        self._planner.plan(guarded)

    def _to_plan_for(self, guarded: GuardedGraph) -> GuardedGraph | None:
        """The capture from which a plan must now be made, if any.

        An encoder and a decoder that are called apart are planned as one call. A plan that was made while generating
        is dropped at the first call that trains.
        """
        planned, first, parts = self._planned, self._job.driver.plan is None, [guarded]
        trains = self._planner.trains if first else self._planner.for_training
        if not (first := first or self._planner.outdated):
            begins_training = trains and guarded.differentiable and not self._saw_training
            if planned is None or (self._covers(planned, guarded) and not begins_training):
                return None
            if not self._covers(guarded, planned):
                order = {key: index for index, (key, _) in enumerate(self._job.model.named_parameters())}
                parts = sorted([planned, guarded], key=lambda each: max(order.get(key, 0) for key in each.keys))
        if len(parts) == 1 and (torch.is_grad_enabled() or not trains):
            return guarded
        with torch.set_grad_enabled(trains), contextlib.suppress(CaptureError):
            return self._capture(_in_a_row([each.call for each in parts]))
        return guarded if first else None

    def _covers(self, guarded: GuardedGraph, other: GuardedGraph) -> bool:
        tensors = weights_of(self._job.model)
        wanted = tensors.keys() & other.keys
        lacking_bytes = size_bytes(tensors[key] for key in wanted.difference(guarded.keys))
        return lacking_bytes <= _NEGLIGIBLE * size_bytes(tensors[key] for key in wanted)


def _in_a_row(calls: list[ModuleCall]) -> ModuleCall:
    """One call that makes these in turn."""
    if len(calls) == 1:
        return calls[0]

    def forward(*tensors: list[torch.Tensor]) -> list[Any]:
        outputs = (call.run(own) for call, own in zip(calls, tensors, strict=True))
        return [leaf for output in outputs for leaf in tree.flatten(output)[0] if torch.is_tensor(leaf)]

    return call_of(calls[0].model, forward, tuple(list(call.tensors) for call in calls), {})
