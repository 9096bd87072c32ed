"""A schedule, and the printable actions that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

Mode = Literal["loss", "outputs", "inference"]


class Kind(str, Enum):
    """What an action computes."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHT = "weight"
    """The weights' gradients that a backward left for later."""


class Action(NamedTuple):
    """One stage's work on one micro-batch."""

    stage: int
    kind: Kind
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind.name[0]}{self.microbatch}"


@dataclass(frozen=True)
class Schedule:
    """Who runs each micro-batch of a step, and within what limits. `rule` makes an order of that as the step runs."""

    owners: tuple[tuple[str, ...], ...]
    """`owners[stage][microbatch]` is the device that runs it."""
    windows: dict[tuple[str, int], int]
    """The most micro-batches that a device holds on a stage."""
    defers: tuple[int | None, ...]
    """For each stage that defers, of how many backwards the weight gradients may wait."""
    trains: bool
    together: int = 1
    """How many micro-batches must all have come through the last stage before their gradients are known."""
