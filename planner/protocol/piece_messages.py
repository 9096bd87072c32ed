"""What a driver asks of a worker for a call in pieces. Each value has a number, and stays until it is dropped."""

from __future__ import annotations

from typing import Any

import torch

from planner.protocol.job_messages import DeviceProgram
from planner.protocol.link_messages import Message


class StagePass(Message):
    """One micro-batch's forward or backward through one stage of a piece."""

    microbatch: int
    inputs: list[tuple[str, Any]]
    """Values or `OnDevice`s. A gradient of None is left out."""
    outputs: dict[str, int]
    activation: int | None
    """The number of what the forward holds for the backward."""


class ForwardPiece(Message):
    """Runs the forwards of a program's one stage, in order."""

    program: DeviceProgram
    passes: list[StagePass]


class BackwardPiece(Message):
    """Runs their backwards, which add to the pending gradients of the `counted` weights."""

    counted: list[str]
    passes: list[StagePass]


class MoveValue(Message):
    """Has the source send a value, and the target receive it."""

    number: int
    source: str
    target: str


class JoinValues(Message):
    """Concatenates values along a dimension, or without one adds them."""

    number: int
    sources: list[int]
    dim: int | None
    lengths: list[int]
    """Those of the sources, for a gradient that some of them lack."""


class SliceValue(Message):
    """Makes a value of some rows of another."""

    number: int
    source: int
    dim: int
    start: int
    length: int


class ComputeValue(Message):
    """Applies a pointwise operator to values and `OnDevice`s."""

    number: int
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    blank: tuple[list[int], torch.dtype]
    """The zeros that stand for a gradient of None."""


class PieceWork(Message):
    """Queues tasks. Each runs once its inputs are there, earlier micro-batches first."""

    tasks: list[tuple[int, Message]]
    """Each with the micro-batch that it is for."""
    dropped: list[int]
    """The values to free, once no task needs them."""
    fresh: bool
    """Whether the pending gradients are dropped first."""


class ReadValues(Message):
    """Waits for all tasks, and asks for these values."""

    numbers: list[int]
