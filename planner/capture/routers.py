"""Shows that a router which sorts its tokens by expert puts them back in their places.

    order = experts.argsort()            a permutation, which holds within a micro-batch alone
    rows = hidden[order // k]            sorted, as is all that is computed from it row by row
    out.index_copy(0, order, rows)       back in place; so is `rows[order.argsort()]`

Sorted rows may meet no others, and keep their number. Any other use of the permutation may move data between rows.
"""

from __future__ import annotations

from planner.capture.positions import VIEWS, Positions
from planner.program.graph import Node, references
from planner.program.operators import base_name, named_arguments

_READING = ("index", "index_select", "gather", "take_along_dim")
_WRITING = ("index_put", "index_copy", "index_add", "scatter", "scatter_add")
_FRESH = ("zeros", "ones", "empty", "full")
_IN_ANY_ORDER = ("sum", "mean", "histc", "bincount")


class Routers:
    """Follows the sorted values of a trace. Each table gives the node that sorted."""

    def __init__(self, positions: Positions) -> None:
        self._positions, self._dims, self._values = positions, positions.dims, positions.trace.values
        self.sorted: dict[str, str] = {}
        """The values whose rows are in a sort's order."""
        self._origins: dict[str, str] = {}
        """Those of them that have, for each row, the number of the token or the row that it came from."""
        self._inverses: dict[str, str] = {}
        self._fresh: set[str] = set()
        nodes = positions.trace.nodes if positions.chosen else ()
        sorts = {node.name for node in nodes if node.name in positions.chosen and positions.sorts_rows(node)}
        shown = all(self._sorts(node) if node.name in sorts else self._follows(node) for node in nodes if sorts)
        self.movers = {node.name for node in nodes if self._hands_choices_on(node)} | (set() if shown else sorts)
        """The nodes that are not shown to keep the rows of the batch apart."""

    def _hands_choices_on(self, node: Node) -> bool:
        """Whether a token's choice is made to depend on those of other tokens."""
        chosen, value = self._positions.chosen, self._values[node.name]
        if node.name not in chosen or not isinstance(self._dims[node.name], int) or value.ragged or value.floating:
            return False
        counted = any(read in chosen and self._dims[read] is None and self._values[read].dtype for read in node.reads)
        return counted or base_name(node) in ("flip", "roll")

    def _sorts(self, node: Node) -> bool:
        name, source = node.name, node.reads[0]
        if source in self._origins:
            self._inverses[name] = self._origins[source]
        else:
            self.sorted[name] = self._origins[name] = name
        return len(self._positions.shape(source)) == 1 and (source in self._origins or source not in self.sorted)

    def _follows(self, node: Node) -> bool:
        name, op = node.name, base_name(node).strip("_")
        if op.removesuffix("_like").removeprefix("new_") in _FRESH:
            self._fresh.add(name)
            return True
        if op.startswith(("sym_", "assert")):
            return True
        if op in (*_READING, *_WRITING) and (index := self._index_of_rows(node)):
            return self._moves(node, op, index)
        rows = [read for read in node.reads if self._dims[read] is not None and read not in self._fresh]
        self._inherit(node, op, rows)
        orders = {self.sorted.get(read) for read in rows}
        if (order := next(filter(None, orders), None)) is None:
            return True
        if self._dims[name] is None:
            return len(orders) == 1 and (op in _IN_ANY_ORDER or name in self._positions.chosen)
        self.sorted[name] = order
        return len(orders) == 1 and all(self._same_count(name, read) for read in rows)

    def _inherit(self, node: Node, op: str, rows: list[str]) -> None:
        """Pass on that a value is a permutation, or one that is divided by the number of each token's choices."""
        divides = op == "floor_divide" or (op == "div" and node.kwargs.get("rounding_mode"))
        if len(rows) == 1 and (op in VIEWS or (op == "getitem" and node.args[1] == 1) or divides):
            if rows[0] in self._origins and (not divides or isinstance(node.args[1], int)):
                self._origins[node.name] = self._origins[rows[0]]
            if rows[0] in self._inverses and not divides:
                self._inverses[node.name] = self._inverses[rows[0]]

    def _same_count(self, name: str, other: str) -> bool:
        values = self._values[name], self._values[other]
        if any(value.parts or value.ragged for value in values):  # The rows are dealt to the experts, and joined again.
            return True
        dims = self._dims[name], self._dims[other]
        shapes = map(self._positions.shape, (name, other))
        counts = [shape[dim] if isinstance(dim, int) else None for shape, dim in zip(shapes, dims, strict=True)]
        return None not in counts and counts[0] == counts[1]

    def _index_of_rows(self, node: Node) -> str | None:
        """The positions with which a node addresses the batch dimension, if they or the rows come from a sort."""
        named = named_arguments(node)
        source, dim = named["self"]["ref"], self._dims[named["self"]["ref"]]
        if not isinstance(dim, int):
            return None
        if "dim" in named:
            along = named["dim"] is None or named["dim"] % len(self._positions.shape(source)) == dim
            index = next(references([named.get("index"), named.get("indices")])) if along else None
        else:
            index = next(references(named["indices"][dim : dim + 1]), None)
        return index if index and (index in self._positions.routed or source in self.sorted) else None

    def _moves(self, node: Node, op: str, index: str) -> bool:
        named = named_arguments(node)
        name, own, order = node.name, named["self"]["ref"], self._origins.get(index)
        if own in self.sorted:
            return op in _READING and self._inverses.get(index) == self.sorted[own]
        if order is None:
            return False
        if op in _READING:
            self.sorted[name] = order
            self._origins |= {name: order} if own in self._positions.own_rows else {}
            return True
        given = next(references([named.get(key) for key in ("values", "source", "src")]), None)
        self._fresh.discard(own)
        if given in self._positions.own_rows:
            self._inverses |= dict.fromkeys((name, own), order)
            return True
        return given is not None and self.sorted.get(given) == order
