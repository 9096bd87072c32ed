"""A model's forward as data: what the driver computes, and what each stage does.

    inputs ──prologue──> supplied values ──split──> stage 0 ──> stage 1 ... ──merge──> results ──epilogue──> outputs

The prologue and the epilogue run on the driver and see the whole batch. The prologue computes what follows from the
inputs alone, such as the number of labels. The epilogue computes what follows from a reduction over the batch, such as
their mean loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from planner.compat import zip_strict
from planner.program.graph import Graph, Name
from planner.program.operators import takes_batch_statistics
from planner.program.sizes import Expression, holds
from planner.spec.files import Document, Record


def _stored_as(key: str) -> Any:
    return Field(validation_alias=key, serialization_alias=key)


class Guard(Record):
    """A condition on sizes under which the capture is valid."""

    condition: Expression
    source: str = ""


class Interface(Record):
    """The inputs of a program, and how they are cut into micro-batches."""

    inputs: tuple[Name, ...]
    shapes: tuple[tuple[Expression, ...], ...]
    """A symbol of its own for each dimension, or a number."""
    guards: tuple[Guard, ...] = ()
    batch_symbols: tuple[str, ...] = ()
    """The symbols that stand for the batch size. Without any, the batch is never split."""
    least_rows: PositiveInt = 1

    def bind(self, shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
        """The symbols' values for inputs of these shapes, or None where the capture is not valid for them."""
        symbols: dict[str, int] = {}
        for expected, actual in zip_strict(self.shapes, shapes):
            for dimension, size in zip_strict(expected, actual):
                if not isinstance(dimension, str):
                    if dimension != size:
                        return None
                elif size < 2:  # Tracing takes for granted that a free size is neither 0 nor 1.
                    return None
                else:
                    symbols[dimension] = size
        return symbols if self.broken_guard(symbols) is None else None

    def broken_guard(self, symbols: dict[str, int]) -> Guard | None:
        """The first guard that these sizes break, if any."""
        return next((guard for guard in self.guards if not holds(guard.condition, symbols)), None)

    def rows(self, symbols: dict[str, int]) -> int:
        """The batch size, or 1 where the batch is never split."""
        return symbols[self.batch_symbols[0]] if self.batch_symbols else 1

    def with_rows(self, symbols: dict[str, int], rows: int) -> dict[str, int]:
        """The symbols of a micro-batch of so many rows."""
        return {**symbols, **dict.fromkeys(self.batch_symbols, rows)}

    def split(self, symbols: dict[str, int], microbatch_size: int) -> list[int]:
        """The rows of each micro-batch. A remainder too small to run alone joins its neighbour."""
        whole, rest = divmod(self.rows(symbols), microbatch_size)
        parts = [microbatch_size] * whole
        if rest and parts and not self.admits(symbols, rest):
            parts[-1] += rest
        elif rest:
            parts.append(rest)
        return parts

    def admits(self, symbols: dict[str, int], rows: int) -> bool:
        """Whether a micro-batch of so many rows can run."""
        if rows == self.rows(symbols):
            return True
        return rows >= self.least_rows and self.broken_guard(self.with_rows(symbols, rows)) is None


class Result(Record):
    """How the micro-batches' values make the whole batch's."""

    merge: Literal["concat", "sum", "mean", "first"]
    """`mean` weighs by rows; `first` is for a value that does not depend on the batch."""
    dim: int = 0
    differentiable: bool = False


class Stage(Record):
    """The graph of one stage, with where its values come from and go to."""

    graph: Graph
    weights: dict[Name, str] = Field(default_factory=dict)
    """From the names of values to the names of the user's parameters and buffers."""
    constants: tuple[Name, ...] = ()
    feeds: tuple[Name, ...] = ()
    """The values that the driver sends for each micro-batch."""
    receives: tuple[Name, ...] = ()
    sends: tuple[Name, ...] = ()
    results: tuple[Name, ...] = ()
    """The values that go to the driver."""
    overwrites: tuple[Name, ...] = ()
    """The received values and the weights that the stage changes in place."""
    once: tuple[Name, ...] = ()
    """The buffers that change once in a call: each micro-batch starts from their old values. Normalisation's
    statistics are not among them, and move with every micro-batch."""
    differentiable: tuple[Name, ...] = ()
    """The feeds and received values that need gradients."""
    with_logits: Stage | None = None
    """Where the loss needs no whole logits, the stage for a call that does."""
    layers: tuple[Stage, ...] = ()
    """The same work as a stage for each layer, so that they can recompute one at a time."""
    shapes: dict[Name, tuple[Expression, ...]] = Field(default_factory=dict)
    """Where calls may be merged, the tensors that nothing writes to and whose sizes follow from the inputs'."""
    sizes: tuple[Name, ...] = ()
    """Where calls may be merged, the feeds that follow from the inputs' sizes alone."""

    @cached_property
    def anchored(self) -> frozenset[str]:
        """The weights that cannot be offloaded: those that change."""
        return frozenset(self.overwrites).intersection(self.weights)


class Program(Document):
    """A captured forward, as a prologue, stages and an epilogue."""

    format: Literal["planner-program"] = "planner-program"
    version: Literal[1] = 1
    interface: Interface
    sizes: dict[Name, Expression]
    """Values that follow from the shapes of the inputs, or of a micro-batch of them."""
    whole_sizes: dict[Name, Expression]
    """Sizes that a stage uses as numbers, as in a division by the batch size, and so takes from the whole batch."""
    split_dims: dict[Name, NonNegativeInt]
    """The batch dimension of each input or supplied value that has one."""
    prologue: Graph = _stored_as("head")
    prologue_weights: dict[Name, str] = _stored_as("head_weights")
    conditions: dict[Name, bool]
    """The branches that the model took on the values of its inputs. The prologue tells whether they still hold."""
    stages: tuple[Stage, ...]
    results: dict[Name, Result]
    epilogue: Graph = _stored_as("tail")
    outputs: tuple[Name, ...]
    loss: Name | None = None
    """The output from which backward can start before the call returns."""
    autocast: str | None = None
    stateful: bool = False
    """The outputs depend on a buffer that the call changes, so a repeat needs its old value."""
    sums_statistics: bool = False
    """Replicas that sum BatchNorm's statistics compute the same, however many share the rows."""

    @cached_property
    def on_demand(self) -> frozenset[str]:
        """The results that only `with_logits` gives."""
        return frozenset(self.results.keys() - {name for stage in self.stages for name in stage.results})

    @cached_property
    def with_logits(self) -> Program:
        """The program that gives all results."""
        fields = {field: getattr(self, field) for field in Program.model_fields}
        return Program(**{**fields, "stages": tuple(stage.with_logits or stage for stage in self.stages)})

    @cached_property
    def weights(self) -> frozenset[str]:
        """The parameters and buffers that it reads."""
        return frozenset(self.prologue_weights.values()).union(*(stage.weights.values() for stage in self.stages))

    @cached_property
    def random(self) -> bool:
        return any(node.draw is not None for stage in self.stages for node in stage.graph.nodes)

    @cached_property
    def batch_statistics(self) -> bool:
        """Whether micro-batches would change what the call computes, as they do under BatchNorm."""
        nodes = (node for stage in self.stages for node in stage.graph.nodes)
        return bool(self.interface.batch_symbols) and any(map(takes_batch_statistics, nodes))

    def required_size(self, symbols: dict[str, int], asked: int | None) -> int | None:
        """The only micro-batch size for a call with batch statistics: the one that the user `asked` for, or else the
        whole batch. None where any size computes the same."""
        return asked or self.interface.rows(symbols) if self.batch_statistics else None

    def shares(self, symbols: dict[str, int], replicas: int) -> list[int]:
        """The rows of a call for each of at most so many replicas that sum its statistics. Else the first has all."""
        rows = self.interface.rows(symbols)
        parts = self.interface.split(symbols, -(-rows // replicas))
        return parts if self.sums_statistics and all(self.interface.admits(symbols, n) for n in parts) else [rows]

    @cached_property
    def updates(self) -> dict[str, int]:
        """The buffers that a call changes, each with its stage."""
        return {
            stage.weights[name]: index
            for index, stage in enumerate(self.stages)
            for name in stage.overwrites
            if name in stage.weights
        }
