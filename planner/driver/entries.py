"""The entries of the journal: all that changes the training state, in terms that hold under any plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from planner.protocol.job_messages import (
    CallSettings,
    CommitGradients,
    EditGradients,
    ForgetWeights,
    StepOptimizer,
    WriteWeights,
)
from planner.protocol.link_messages import Message
from planner.schedule.actions import Mode
from planner.spec.plan import Plan

Pieces = dict[str, list[Any]]
"""For each value, its part in each micro-batch."""


class Recomputation(Message):
    """How much of one call is computed twice, to fit it into the memory."""

    layers: dict[str, int]
    """The layers that recompute, as `cost.memory.recomputation` gives them. In a stage of another plan, all do."""
    defers: bool
    """Whether weight gradients are deferred as the plan says."""


class RunCall(Message):
    """Runs a program. In mode `outputs` it stops after the forwards, and `RunBackward` goes on from there."""

    call: CallSettings
    mode: Mode
    microbatches: int
    feeds: Pieces
    gradients: Pieces
    """The gradients of the results, in mode `loss`."""
    recompute: Recomputation | None = None
    """What the call recomputes, in place of what the plan says."""
    calls: int = 1
    """There is memory for it to overlap as it would in a step of so many like it."""
    symbols: dict[str, int] | None = None
    """The sizes of its inputs, by which replicas that sum batch statistics share its one micro-batch."""
    seeds: tuple[int, ...] = ()
    """The seed of each call, if it stands for several that are `merged`. The journal has no such entry."""


def merged(runs: Sequence[RunCall]) -> RunCall:
    """Like calls of one micro-batch each, as one. Its feeds, gradients and results are lists, with each call's own."""
    if len(runs) == 1:
        return runs[0]
    feeds = {name: [[run.feeds[name][0] for run in runs]] for name in runs[0].feeds}
    gradients = {name: [[run.gradients[name][0] for run in runs]] for name in runs[0].gradients}
    return replace(runs[0], feeds=feeds, gradients=gradients, seeds=tuple(run.call.seed for run in runs))


def layout_of(plan: Plan) -> str:
    """A text that is equal for plans under which a micro-batch takes the same memory."""
    return repr((plan.stages, plan.microbatch_size))


class RunCalls(Message):
    """Runs calls in mode `loss` together, and commits their gradients."""

    calls: list[RunCall]
    merged: tuple[int, ...] = ()
    """How many of them ran as one, in turn. That changes only the rounding."""
    layout: str = ""
    """The `layout_of` their plan, if any were merged. Under another, each runs by itself."""


class RunBackward(Message):
    """Runs the second half of the latest call in mode `outputs`."""

    program: int
    gradients: Pieces


class Made(Message):
    """Stands for a tensor that an earlier step of a call in pieces has left on the workers."""

    step: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


ACTIVATIONS = ""
"""The name of what a piece's forward holds for its backward."""


class PieceForward(Message):
    """Runs the forwards of a piece. An input of a step is a `Made`, a tensor, or a list of each micro-batch's part."""

    number: int
    inputs: dict[str, Any]
    call: CallSettings
    parts: list[int]
    """The rows of each micro-batch."""
    keeps: bool
    """Whether the workers hold its activations."""
    thrifty: bool
    """Whether all its layers recompute, whatever the plan says."""


class PieceBackward(Message):
    """Runs the backwards of a piece, from the gradients of its results to those of the feeds that `call` wants."""

    number: int
    inputs: dict[str, Any]
    call: CallSettings
    forward: int


class PieceOperator(Message):
    """Applies a pointwise operator between two pieces. Its result has the operator's name."""

    number: int
    inputs: dict[str, Any]
    op: str
    kwargs: dict[str, Any]
    shape: tuple[int, ...]
    dtype: torch.dtype


PieceStep = PieceForward | PieceBackward | PieceOperator


class RunPieces(Message):
    """Runs steps that need nothing from outside, and commits their gradients."""

    steps: list[PieceStep]


JournalEntry = (
    RunCall
    | RunBackward
    | RunCalls
    | RunPieces
    | CommitGradients
    | EditGradients
    | WriteWeights
    | ForgetWeights
    | StepOptimizer
)
