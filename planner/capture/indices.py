"""Finds a label or an index that is out of range, from a call's inputs alone, before the call is sent.

Its error so comes where plain PyTorch raises it, and no GPU meets a device-side assert.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from planner.capture.divide import early_values
from planner.capture.trace import DATA_DEPENDENT, Trace
from planner.errors import WorkerError
from planner.program.error_classes import also
from planner.program.graph import Graph, Node, references
from planner.program.interpret import Interpreter, autocast
from planner.program.operators import base_name, named_arguments
from planner.program.sizes import Expression, evaluate, symbols_in

_CPU = torch.device("cpu")
_GROWTH = 4
"""An index is left to the workers if a value on the way to it is so much larger than all inputs together."""
_FEW = 128
"""Python looks through so many indices sooner than five operators do."""
_LOSSES = ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d")
_INDEXING = {
    "embedding": ("weight", "indices", 0, "IndexError"),
    "embedding_bag": ("weight", "indices", 0, "RuntimeError"),
    **dict.fromkeys(_LOSSES, ("self", "target", 1, "IndexError")),
    **dict.fromkeys(("index_select", "index_copy", "index_copy_"), ("self", "index", None, "IndexError")),
    **dict.fromkeys(
        ("gather", "scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
        ("self", "index", None, "RuntimeError"),
    ),
}
"""For each operator: what is indexed, by what, along which dimension unless an argument says, and what torch raises."""


class _Range(NamedTuple):
    """The values that one argument of an operator may have."""

    name: str
    size: Expression | None
    """The bound that the values stay below. With None, they lie from 0 to 1."""
    error: str
    ignored: int = 0
    wraps: bool = False
    """Whether negative ones count from the end."""


def _ranges(trace: Trace, node: Node) -> Iterator[_Range]:
    def shape(argument: str) -> tuple[Expression, ...]:
        return trace.values[named[argument]["ref"]].shape or (1,)

    operator = base_name(node)
    if node.function or operator not in {
        *_INDEXING,
        "index",
        "index_put",
        "index_put_",
        "one_hot",
        "binary_cross_entropy",
    }:
        return
    named = named_arguments(node)
    if operator in _INDEXING:
        table, index, dim, error = _INDEXING[operator]
        if not trace.values[name := named[index]["ref"]].floating:  # The target of a loss may be probabilities.
            size = shape(table)[named["dim"] if dim is None else min(dim, len(shape(table)) - 1)]
            yield _Range(name, size, error, named.get("ignore_index", 0))
    elif operator == "binary_cross_entropy":
        yield _Range(named["target"]["ref"], None, "RuntimeError")
    elif operator == "one_hot":
        if isinstance(classes := named["num_classes"], int) and classes > 0:
            yield _Range(named["self"]["ref"], classes, "RuntimeError")
    elif all(trace.values[name].dtype in (torch.int32, torch.int64) for name in references(named["indices"])):
        for size, index in zip(shape("self"), named["indices"], strict=False):
            yield from (_Range(name, size, "IndexError", wraps=True) for name in references(index))


class IndexCheck:
    """The few nodes of a trace that lead from its inputs to its labels and indices, with a check of each."""

    def __init__(self, trace: Trace, symbols: Mapping[str, int]) -> None:
        self._trace, early = trace, early_values(trace, frozenset())
        most = _GROWTH * sum(math.prod(trace.values[name].size(symbols)) for name in trace.interface.inputs)
        needed: set[str] = set()
        checks: dict[str, list[Node]] = {}
        self._ranges: dict[str, tuple[Node, _Range]] = {}
        for node, allowed in ((user, each) for user in trace.nodes for each in _ranges(trace, user)):
            if allowed.name not in early or DATA_DEPENDENT in symbols_in(allowed.size or 0):
                continue
            writers = set(trace.writers(allowed.name)).intersection(trace.needs[node.name])
            ancestors = trace.ancestors([allowed.name, *writers])
            if all(math.prod(trace.values[name].size(symbols)) <= most for name in ancestors & trace.by_name.keys()):
                needed |= ancestors
                self._ranges[name := f"checked_{len(self._ranges)}"] = node, allowed
                check = Node(name=name, op="aten.alias.default", args=({"ref": allowed.name},))
                checks.setdefault(node.name, []).append(check)
        nodes = [each for node in trace.nodes for each in (*checks.get(node.name, ()), *[node] * (node.name in needed))]
        self._interpreter = Interpreter(Graph(nodes=tuple(nodes)), _CPU)

    def run(self, values: Mapping[str, Any], symbols: Mapping[str, int], read: Callable[[str], torch.Tensor]) -> None:
        """Raise for the first index that is out of range. `values` has a call's inputs, and `read` gives a buffer."""
        if not self._ranges:
            return
        trace, known = self._trace, {}
        values = {**trace.constants, **values}
        with torch.no_grad(), autocast(_CPU, trace.autocast):
            for name in self._interpreter.graph.inputs:
                if name in trace.sizes:
                    known[name] = evaluate(trace.sizes[name], symbols)
                else:
                    value = read(trace.weights[name]) if name in trace.weights else values[name]
                    known[name] = value.to(_CPU, copy=bool(trace.values[name].storages & trace.written))
            checks = {name: partial(self._check, *each, symbols) for name, each in self._ranges.items()}
            self._interpreter.run(known, operators=checks)

    def _check(self, node: Node, allowed: _Range, symbols: Mapping[str, int], indices: torch.Tensor) -> None:
        high = 1 if allowed.size is None else int(evaluate(allowed.size, symbols)) - 1
        low = -1 - high if allowed.wraps else 0
        indices = indices if indices.is_floating_point() else indices.long()
        if indices.numel() <= _FEW and all(low <= n <= high or n == allowed.ignored for n in indices.ravel().tolist()):
            return
        if (wrong := (indices.clamp(low, high) != indices) & (indices != allowed.ignored)).any():
            trace = self._trace
            # The model would have drawn its branches up to here.
            before = {each.name for each in trace.nodes[: trace.nodes.index(node)]}
            Interpreter(Graph(nodes=tuple(n for n in trace.branches.drawn.nodes if n.name in before)), _CPU).run({})
            what = "label" if base_name(node) in (*_LOSSES, "one_hot", "binary_cross_entropy") else "index"
            value, place = indices[wrong][0].item(), trace.place(node.name)
            raise also(
                WorkerError(f"The {what} {value} is out of bounds: {place} takes {low} to {high}."), allowed.error
            )
