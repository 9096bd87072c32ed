"""A forward as `torch.export` saw it: its nodes, and what is known of each value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch

from planner.capture.handovers import Handovers
from planner.capture.instructions import Instructions
from planner.capture.tree import TreeSpec
from planner.program.graph import Graph, Node, references
from planner.program.model import Interface
from planner.program.operators import named_arguments
from planner.program.sizes import Expression, evaluate, symbols_in

DATA_DEPENDENT = "?"
"""The symbol for a size that only the data tells, such as that of `x[mask]`."""
STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Value:
    """What is known of one value of a trace."""

    shape: tuple[Expression, ...] | None = None
    """The tensor's shape, or None for what is not a tensor."""
    dtype: torch.dtype | None = None
    storages: frozenset[int] = frozenset()
    """Views of one tensor share one."""
    parts: tuple[Value, ...] = ()
    """The tensors of an operator that returns several."""
    source: str = ""
    """The user's line."""

    @property
    def floating(self) -> bool:
        own = self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)
        return own or any(part.floating for part in self.parts)

    @property
    def ragged(self) -> bool:
        """Whether only the data tells one of its sizes."""
        own = any(DATA_DEPENDENT in symbols_in(size) for size in self.shape or ())
        return own or any(part.ragged for part in self.parts)

    def size(self, symbols: Mapping[str, int]) -> list[int]:
        """The shape under these symbols. A size that depends on the data is taken to be the inputs' largest."""
        try:
            return [size if type(size) is int else int(evaluate(size, symbols)) for size in self.shape or ()]
        except KeyError:
            if DATA_DEPENDENT in symbols:
                raise
            return self.size({DATA_DEPENDENT: max(symbols.values(), default=1), **symbols})

    def nbytes(self, symbols: Mapping[str, int]) -> int:
        """The bytes of its tensors under these symbols."""
        own = prod(self.size(symbols)) * self.dtype.itemsize if self.dtype else 0
        return own + sum(part.nbytes(symbols) for part in self.parts)


@dataclass(frozen=True)
class Branches:
    """The way that a trace took at each `if` on a tensor."""

    answers: tuple[bool, ...] = ()
    lines: tuple[str, ...] = ()
    late: tuple[int, ...] = ()
    """The branches that only the workers can decide. Their conditions are the trace's last outputs."""
    drawn: Graph = field(default_factory=Graph)
    """Draws the conditions that follow from chance alone, as LayerDrop's do."""
    by_chance: tuple[int, ...] = ()


@dataclass(frozen=True)
class Trace:
    """A forward's nodes in order, with their values and what they change in place."""

    interface: Interface
    nodes: tuple[Node, ...]
    values: dict[str, Value]
    writes: dict[str, frozenset[int]]
    """The storages that each node changes in place."""
    weights: dict[str, str]
    """From the names of values to those of parameters and buffers. Tied tensors have one name, their first."""
    parameters: frozenset[str]
    """The values that are parameters."""
    roots: frozenset[str]
    """The parameters and inputs that need gradients."""
    constants: dict[str, torch.Tensor]
    sizes: dict[str, Expression]
    outputs: tuple[str, ...]
    output_shape: TreeSpec
    conditions: dict[str, bool] = field(default_factory=dict)
    autocast: str | None = None
    outside: tuple[torch.Tensor | type, ...] = ()
    """The tensors from outside the model that the constants were copied from, and the Functions called by name."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    verdicts: dict[str, Any] = field(default_factory=dict)
    """What trials of single nodes have shown. Equal nodes are tried once."""
    branches: Branches = field(default_factory=Branches)
    floats: frozenset[str] = frozenset()
    """The nodes that read a tensor for an operator which takes only a plain float."""
    recomputes: bool = False
    """Whether the model's own backward would run some of its Python again, under reentrant checkpointing."""
    instructions: Instructions = field(default_factory=dict)
    """What the model's own Python executed in the export."""
    handovers: Handovers = field(default_factory=Handovers)
    """What it handed to torch and to libraries there."""

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def needs(self) -> dict[str, tuple[str, ...]]:
        """For each node, what it reads and the earlier nodes that changed any of that in place."""
        writers: dict[int, str] = {}
        needs: dict[str, tuple[str, ...]] = {}
        for node in self.nodes:
            earlier = [writers[s] for name in node.reads for s in self.values[name].storages if s in writers]
            needs[node.name] = tuple(dict.fromkeys([*node.reads, *earlier]))
            writers |= dict.fromkeys(self.writes.get(node.name, ()), node.name)
        return needs

    @cached_property
    def written(self) -> frozenset[int]:
        return frozenset().union(*self.writes.values())

    @cached_property
    def statistics(self) -> frozenset[str]:
        """The buffers in which normalisation keeps running figures."""
        used = [named_arguments(node).get(name) for node in self.nodes if "_norm" in node.op for name in STATISTICS]
        storages = frozenset().union(*(self.values[name].storages for name in references(used)))
        return frozenset(
            name
            for name, key in self.weights.items()
            if self.values[name].storages & storages or key.endswith("num_batches_tracked")
        )

    def writers(self, name: str) -> list[str]:
        """The nodes that change a value, or a view of it, in place."""
        storages = self.values[name].storages
        return [writer for writer, written in self.writes.items() if written & storages]

    def ancestors(self, names: Iterable[str], within: Any = None) -> set[str]:
        """`names` and all that they need. Values outside `within` are included, but not looked behind."""
        found: set[str] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in found:
                found.add(name)
                if within is None or name in within:
                    waiting += self.needs.get(name, ())
        return found

    def ordered(self, names: Any) -> tuple[Node, ...]:
        """The nodes of these names, in the order of the trace."""
        if not isinstance(names, (set, frozenset, dict)):
            return tuple(node for node in self.nodes if node.name in names)
        return tuple(self.nodes[at] for at in sorted(self._positions[name] for name in names if name in self.by_name))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {node.name: at for at, node in enumerate(self.nodes)}

    def place(self, name: str) -> str:
        """Where a node comes from, for a message."""
        node = self.by_name[name]
        where = f"module {node.module}" if node.module else "the model's own forward"
        source = self.values[name].source
        what = node.function.name if node.function else node.op.split(".")[1]
        return f"`{what}` in {where}" + (f" ({source})" if source else "")
