"""The most memory that a graph needs at one time when it runs without gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from planner.capture.trace import Trace
from planner.program.graph import Node
from planner.program.model import Stage
from planner.program.operators import base_name, is_pointwise

_MAKE_ONLY_THEIR_OUTPUT = frozenset({"linear", "addmm", "mm", "embedding"})
_INNER_COPIES = 2
"""Any other operator is taken to make so many tensors of its largest one's size, as `cross_entropy` makes one."""


def peak_bytes(trace: Trace, stage: Stage, symbols: Mapping[str, int], hidden_bytes: Callable[[Node], int]) -> int:
    """The peak of a stage's forward, which drops each value after its last use. It errs on the high side."""
    nodes, values = [node for node in stage.graph.nodes if node.name in trace.values], trace.values
    last_use = {
        key: position
        for position, names in enumerate([*((node.name, *node.reads) for node in nodes), stage.graph.outputs])
        for name in values.keys() & names
        for key in (name, *values[name].storages)
    }
    live: list[tuple[int, int]] = []
    peak = 0
    for position, node in enumerate(nodes):
        own, reads = values[node.name], [values[name] for name in node.reads if name in values]
        live = [(until, nbytes) for until, nbytes in live if until >= position]
        is_view = any(own.storages & read.storages for read in reads)
        if not is_view:
            live.append((max(last_use[key] for key in (node.name, *own.storages)), own.nbytes(symbols)))
        operands = [values[name] for name in node.reads if name in values and name not in stage.weights]
        inner_bytes = _copies(trace, node, is_view=is_view) * max(each.nbytes(symbols) for each in (own, *operands))
        peak = max(peak, sum(nbytes for _, nbytes in live) + inner_bytes + hidden_bytes(node))
    return peak


def _copies(trace: Trace, node: Node, *, is_view: bool) -> int:
    """Autocast may first copy an operand to twice its size, and another device's layout may turn a view into a copy."""
    casts = (node.autocast or trace.autocast or "off") != "off"
    if is_view:
        return 1
    if node.function is None and (is_pointwise(node) or base_name(node) in _MAKE_ONLY_THEIR_OUTPUT):
        return int(casts)
    return _INNER_COPIES * (1 + casts)
