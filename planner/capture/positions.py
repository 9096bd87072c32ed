"""Where a trace's positions and masks come from, and so which rows of the batch they can refer to."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Literal

import torch

from planner.capture.trace import DATA_DEPENDENT, Trace
from planner.program.graph import Node, references
from planner.program.operators import base_name, named_arguments
from planner.program.sizes import Expression, evaluate

BatchDim = int | Literal["irregular"] | None

VIEWS = frozenset(
    {"view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten", "expand", "expand_as", "view_as", "reshape_as"}
    | {"broadcast_to", "alias", "contiguous", "clone", "detach", "to"}
)
"""Operators after which each element still lies in its own row."""
_NONZERO = frozenset({"nonzero", "argwhere", "nonzero_numpy"})


class Positions:
    """`dims` has the batch dimension of each value. All that is not recognised here may refer to any row."""

    def __init__(self, trace: Trace, dims: Mapping[str, BatchDim], symbols: Mapping[str, int]) -> None:
        self.trace, self.dims = trace, dims
        # Sizes that agree at these made-up values agree in every call, and not by chance.
        unlike = {symbol: size + 101 * count for count, (symbol, size) in enumerate(symbols.items(), 1)}
        self._symbols = trace.interface.with_rows(unlike, 10007) | {DATA_DEPENDENT: 10009}
        self.own_rows: dict[str, int] = {}
        """Values whose elements are the numbers of the rows that they stand for, each with how many rows there are."""
        self.selection: dict[str, str] = {}
        """For a value whose size depends on the data, the mask that selected its rows."""
        self.chosen: set[str] = set()
        """What follows from a `topk`, as a router's choice of experts does, with no whole numbers of the inputs."""
        self.routed: set[str] = set()
        """What follows from sorting the rows by such a choice."""
        self.local: dict[str, str] = {}
        """Values that are numbered or ordered within a micro-batch, each with the node that made it so."""
        self._masks: dict[str, str] = {}
        self._selected_with: dict[str, set[int]] = {}
        self._coordinates: dict[str, str] = {}
        self._given = {name for name in trace.interface.inputs if self.is_whole(name)}
        for node in trace.nodes:
            self._follow_selection(node)
            self._follow_rows(node)
            self._follow_routing(node)

    def shape(self, name: str) -> list[int]:
        """A value's shape in numbers that are equal only where the sizes always are."""
        return [self.number(size) for size in self.trace.values[name].shape or ()]

    def number(self, size: Expression) -> int:
        """One size in such a number."""
        return int(evaluate(size, self._symbols))

    def is_whole(self, name: str) -> bool:
        """Whether a value is a tensor of integers or booleans."""
        value = self.trace.values[name]
        return (value.dtype is not None or bool(value.parts)) and not value.floating

    def is_mask(self, name: str) -> bool:
        """Whether indexing takes a value for a mask."""
        return self.trace.values[name].dtype in (torch.bool, torch.uint8)

    def mask(self, name: str) -> str:
        """The mask that a value is a view of."""
        return self._masks.get(name, name)

    def is_constant(self, name: str) -> bool:
        """Whether nothing writes to a value."""
        return not self.trace.values[name].storages & self.trace.written

    def fills(self, selected: str, target: str, mask: str) -> bool:
        """Whether values that a mask selected have just as many elements as that mask covers in `target`."""
        each = prod(self.shape(selected)) // self.number(DATA_DEPENDENT)
        return {each * size for size in self._selected_with[self.mask(mask)]} == {prod(self.shape(target))}

    def is_selected_from(self, index: str, source: str) -> bool:
        """Whether positions come from a mask over the rows that an earlier mask left in `source`."""
        return self.selection.get(self.selection.get(index, "")) == self.selection[source]

    def steps(self, name: str) -> int | None:
        """The step of an `arange` from zero."""
        node = self.trace.by_name.get(name)
        if node is None or base_name(node) != "arange" or not self.is_constant(name):
            return None
        named = named_arguments(node)
        step = named.get("step", 1)
        step = self.trace.sizes.get(step["ref"]) if isinstance(step, dict) else step
        return self.number(step) if named.get("start", 0) == 0 and step is not None else None

    def _selector(self, node: Node) -> str | None:
        name, named = base_name(node), named_arguments(node)
        if self._is_nonzero(node):
            return node.reads[0]
        if name == "masked_select":
            return named["mask"]["ref"]
        return next(filter(self.is_mask, references(named["indices"])), None) if name == "index" else None

    def _follow_selection(self, node: Node) -> None:
        name, value = node.name, self.trace.values[node.name]
        if base_name(node) in VIEWS and self.is_constant(name):
            source = node.reads[0]
            if value.dtype == self.trace.values[source].dtype:
                self._masks[name] = self.mask(source)
        masks = [self.selection[read] for read in node.reads if read in self.selection]
        if (mask := self._selector(node)) is not None:
            self.selection[name] = self.mask(mask) if self.is_constant(mask) else name
            self._selected_with.setdefault(self.selection[name], set()).add(prod(self.shape(mask)))
            if self._reorders(name) or (self._is_nonzero(node) and self.dims[mask] is not None):
                self.local[name] = name
        elif masks and (value.ragged or (value.shape is None and not value.parts)):
            # The positions decide which rows an indexing gives, and they come after what is indexed.
            self.selection[name] = masks[-1]
        for read in node.reads:
            origin = self.local.get(read)
            if origin and ((self.is_whole(name) and self.is_whole(read)) or (value.ragged and self._reorders(origin))):
                self.local.setdefault(name, origin)

    def _reorders(self, name: str) -> bool:
        """Whether a selection lists its elements in another order than row by row."""
        mask = self._selector(self.trace.by_name[name])
        return mask is not None and isinstance(dim := self.dims[mask], int) and prod(self.shape(mask)[:dim]) > 1

    @staticmethod
    def _is_nonzero(node: Node) -> bool:
        """Whether a node lists the coordinates of a mask's true elements."""
        return base_name(node) in _NONZERO or node.op == "aten.where.default"

    def _follow_rows(self, node: Node) -> None:
        name, op = node.name, base_name(node)
        if not isinstance(self.dims[name], int) or not self.is_whole(name) or not self.is_constant(name):
            return
        source = node.reads[0] if node.reads else ""
        if self.steps(name) == 1 and not self.trace.values[name].ragged:
            self.own_rows[name] = self.shape(name)[0]
        elif self._is_nonzero(node):
            self._coordinates[name] = source
        elif source in self.own_rows and not self.is_mask(name):
            whole_slice = op == "slice" and self.shape(name) == self.shape(source)
            if op in VIEWS or whole_slice or node.op == "aten.repeat_interleave.self_int":
                self.own_rows[name] = self.own_rows[source]
        elif source in self._coordinates:
            self._follow_coordinates(node, self._coordinates[source])

    def _follow_coordinates(self, node: Node, mask: str) -> None:
        """Of the columns that `nonzero` gives, that of the mask's batch dimension holds row numbers."""
        op, shape = base_name(node), self.shape(mask)
        if op == "unbind" or (op == "slice" and self.shape(node.name) == self.shape(node.reads[0])):
            self._coordinates[node.name] = mask
            return
        column = node.args[-1] if op in ("select", "getitem") else 0 if op in VIEWS and len(shape) == 1 else None
        if isinstance(column, int) and shape and column % len(shape) == self.dims[mask]:
            self.own_rows[node.name] = shape[column]

    def _follow_routing(self, node: Node) -> None:
        name, needs = node.name, self.trace.needs[node.name]
        tensors = [need for need in needs if self.trace.values[need].dtype or self.trace.values[need].parts]
        if not self.is_whole(name) and not (tensors and all(n in self.chosen or n in self._given for n in tensors)):
            return
        if any(need in self._given or need in self.trace.interface.inputs for need in needs):
            self._given.add(name)
        elif any(need in self.chosen or base_name(self.trace.by_name.get(need, node)) == "topk" for need in needs):
            self.chosen.add(name)
            if self.sorts_rows(node):
                self.local[name] = name
            if self.sorts_rows(node) or any(need in self.routed for need in needs):
                self.routed.add(name)

    def sorts_rows(self, node: Node) -> bool:
        """Whether a node sorts along the batch dimension."""
        if base_name(node) not in ("sort", "argsort") or self.dims[node.reads[0]] is None:
            return False
        return named_arguments(node).get("dim", -1) % len(self.shape(node.reads[0])) == self.dims[node.reads[0]]
