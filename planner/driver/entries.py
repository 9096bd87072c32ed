"""The entries of the journal: all that changes the training state, in terms that hold under any plan."""

from __future__ import annotations

from typing import Any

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


class RunCalls(Message):
    """Runs calls in mode `loss` together, and commits their gradients."""

    calls: list[RunCall]


class RunBackward(Message):
    """Runs the second half of the latest call in mode `outputs`."""

    program: int
    gradients: Pieces


JournalEntry = (
    RunCall | RunBackward | RunCalls | CommitGradients | EditGradients | WriteWeights | ForgetWeights | StepOptimizer
)
