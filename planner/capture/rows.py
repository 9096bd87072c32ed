"""Finds the operators that may move data between the rows of a batch, which no shape gives away.

`hidden[partner]` has the shape of `hidden`, whichever rows `partner` names. So an operator that reads positions or a
mask beside another tensor is taken to move rows, unless a rule here shows that it keeps them apart.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from planner.capture.functions.made_up import is_packed
from planner.capture.functions.probe import NodeTrial
from planner.capture.positions import Positions
from planner.capture.routers import Routers
from planner.program.graph import Node, references
from planner.program.operators import base_name, is_pointwise, named_arguments

_Arguments = dict[str, Any]

_BY_SHAPE = frozenset(
    {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "broadcast_tensors"}
    | {"where", "copy", "fill", "masked_fill", "slice_scatter", "select_scatter", "meshgrid"}
    | {"to", "expand_as", "view_as", "reshape_as"}
    | {"and", "or", "xor", "iand", "ior", "ixor", "lshift", "rshift", "min", "max", "isclose"}
    | {"multiply", "divide", "subtract", "rsub", "floor_divide", "true_divide", "not_equal"}
    | {"greater", "greater_equal", "less", "less_equal", "matmul", "mm", "bmm", "einsum", "outer", "linear"}
    | {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d", "mse_loss", "l1_loss", "smooth_l1_loss"}
    | {"huber_loss", "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss"}
    | {"multi_margin_loss", "multilabel_margin_loss", "margin_ranking_loss", "poisson_nll_loss"}
    | {"cosine_embedding_loss", "hinge_embedding_loss", "max_unpool2d", "max_unpool3d"}
    | {"scaled_dot_product_attention", "native_multi_head_attention", "transformer_encoder_layer_fwd"}
)
"""Besides pointwise operators, those whose shapes tell all about which rows meet. Underscores are left out."""
_COUNTING = ("arange", "linspace", "logspace")
_WINDOWS = ("slice", "narrow", "as_strided", "unfold")
_BY_SIZES = ("sym_size", "sym_numel", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
_OVER_ALL_ROWS = ("unique", "bincount")

Movers = tuple[set[str], set[str]]


def movers(positions: Positions, differentiable: Collection[str], symbols: Mapping[str, int]) -> Movers:
    """The nodes that are not known to keep rows apart, and those that make a value of the rows' numbers."""
    rules = _Rules(positions, differentiable, symbols)
    routers = Routers(positions)
    positions.local |= routers.sorted
    return {node.name for node in positions.trace.nodes if rules.moves(node)} | routers.movers, rules.counting_rows()


def _name(argument: Any) -> str | None:
    return next(references(argument), None)


class _Rules:
    """Each rule takes an operator's arguments, and tells whether it keeps rows apart."""

    def __init__(self, positions: Positions, differentiable: Collection[str], symbols: Mapping[str, int]) -> None:
        self._differentiable, self._symbols = differentiable, symbols
        self.positions, self.values, self.dims = positions, positions.trace.values, positions.dims
        self.shape = positions.shape
        self._rules: dict[str, Callable[[_Arguments], bool]] = {
            **dict.fromkeys(("index", "index_put"), self._index),
            **dict.fromkeys(("index_select", "index_add", "index_copy", "index_fill", "index_reduce"), self._along),
            **dict.fromkeys(("gather", "take_along_dim", "scatter", "scatter_add", "scatter_reduce"), self._gather),
            **dict.fromkeys(("searchsorted", "bucketize", "isin"), self._search),
            "take": lambda named: self._is_table(named["self"], named["index"]),
            "embedding": self._embedding,
            "embedding_bag": self._embedding_bag,
            "masked_select": lambda named: self._lined_up([named["self"]["ref"], named["mask"]["ref"]]),
            "masked_scatter": self._masked_scatter,
            "repeat_interleave": self._repeat,
            "diff": lambda named: self._across(named["self"], named["dim"]),
            "ctc_loss": lambda named: self.dims[named["targets"]["ref"]] == 0 and self._rank(named["targets"]) == 2,
        }

    def moves(self, node: Node) -> bool:
        """Whether a row of the node's value may depend on another row of what it reads."""
        positions = self.positions
        name = base_name(node).strip("_") if node.op.startswith("aten.") else node.op
        selections = {positions.selection[read] for read in node.reads if read in positions.selection}
        if node.function:
            return len(selections) > 1 or not self._shown_apart(node)
        if node.op.startswith("python.") or all(self.dims[read] is None for read in node.reads):
            return len(selections) > 1
        tensors = [read for read in node.reads if self.values[read].dtype is not None]
        whole = [read for read in tensors if positions.is_whole(read)]
        if self._routes(node, name, whole):
            return False
        if name in self._rules:
            collects = self.dims[node.name] is None and name != "ctc_loss"
            if collects or any(self.dims[value] == "irregular" for value in (node.name, *node.reads)):
                return bool(whole)  # The shapes already show that rows mix; is it by positions?
            return not self._rules[name](named_arguments(node))
        if name.startswith(_OVER_ALL_ROWS) or len(selections) > 1:
            return True
        if node.package and all(is_packed(self.values[n].dtype) and self.dims[n] is None for n in whole):
            return not self._shown_apart(node)
        operands = [read for read in references([*node.args, *node.kwargs.values()]) if read in tensors]
        return bool(whole) and len(operands) > 1 and not is_pointwise(node) and name not in _BY_SHAPE

    def counting_rows(self) -> set[str]:
        """The nodes that make a value of the rows' numbers, which would start again in each micro-batch."""
        numbers, found = set[str](), set[str]()
        for node in self.positions.trace.nodes:
            name, value = base_name(node).strip("_"), self.values[node.name]
            counts = name in _COUNTING and self.dims[node.name] is not None and not value.ragged
            if name in _WINDOWS and self.dims[node.name] is not None and self.dims[node.reads[0]] is None:
                found.update([node.name] * (not value.ragged))  # As in `table[:rows]`, each row gets its own entries.
            elif counts or (name not in self._rules and name not in _BY_SIZES and not numbers.isdisjoint(node.reads)):
                (found if value.floating else numbers).add(node.name)
        return found

    def _shown_apart(self, node: Node) -> bool:
        """The rule for a Function, or a library's operator that reads no positions: a trial has to show it, and so
        does a trace of its inside."""
        trace, dims = self.positions.trace, [self.dims[name] for name in node.reads]
        if "irregular" in dims:
            return False
        probe = NodeTrial(trace, node, self._differentiable, self._symbols)
        if (key := probe.key(dims, trace.interface.batch_symbols)) not in trace.verdicts:
            with_rows = {name: dim for name, dim in zip(node.reads, dims, strict=True) if isinstance(dim, int)}
            trace.verdicts[key] = probe.keeps_rows_apart(with_rows)
        return trace.verdicts[key]

    def _routes(self, node: Node, name: str, whole: list[str]) -> bool:
        """Whether a mixture of experts sorts or counts its tokens here, or runs its experts on the sorted ones."""
        named = named_arguments(node)
        used = list(references([named.get("indices"), named.get("index")])) or whole
        if not used or not all(read in self.positions.chosen for read in used):
            return False
        counts = name == "bincount" or self.dims[node.name] is None
        return counts or any(read in self.positions.routed for read in used)

    def _rank(self, argument: Any) -> int:
        return len(self.shape(argument["ref"]))

    def _from_right(self, name: str) -> int | None:
        """The batch dimension as a negative number, which broadcasting keeps."""
        dim = self.dims[name]
        return dim - len(self.shape(name)) if isinstance(dim, int) else None

    def _same_rows(self, name: str, other: str) -> bool:
        """Whether two values with a batch dimension have the same rows along it."""
        first, second = (
            (self.shape(value)[self._from_right(value) or 0], self.positions.selection.get(value))
            for value in (name, other)
        )
        return first == second

    def _fits(self, name: str | None, like: str, at: int | None) -> bool:
        """Whether a value has the rows of `like` in dimension `at`, from the right, or is broadcast along that."""
        if name is None or at is None:
            return name is None or self.dims[name] is None
        if self.dims[name] is None:
            return len(self.shape(name)) < -at or self.shape(name)[at] == 1
        return self._from_right(name) == at and self._same_rows(name, like)

    def _lined_up(self, names: Sequence[str]) -> bool:
        like = next((name for name in names if self.dims[name] is not None), None)
        return like is None or all(self._fits(name, like, self._from_right(like)) for name in names)

    def _across(self, argument: Any, dim: int | None) -> bool:
        """Whether `dim` is another than the value's batch dimension."""
        own = self.dims[argument["ref"]]
        return own is None or (dim is not None and dim % self._rank(argument) != own)

    def _is_table(self, table: Any, index: Any) -> bool:
        """Whether each row looks up its own entries in what all rows share. A row's number is not its own to use."""
        return self.dims[table["ref"]] is None and not any(n in self.positions.own_rows for n in references(index))

    def _names_own_rows(self, index: str, source: str, dim: int) -> bool:
        same_selection = source not in self.positions.selection or self.positions.is_selected_from(index, source)
        return self.positions.own_rows.get(index) == self.shape(source)[dim] and same_selection

    def _index(self, named: _Arguments) -> bool:
        return self._addresses(named["self"]["ref"], [*map(_name, named["indices"])], _name(named.get("values")))

    def _along(self, named: _Arguments) -> bool:
        before: list[str | None] = [None] * (named["dim"] % max(self._rank(named["self"]), 1))
        values = _name([named.get("source"), named.get("value")])
        return self._addresses(named["self"]["ref"], [*before, named["index"]["ref"]], values)

    def _addresses(self, source: str, indices: list[str | None], values: str | None) -> bool:
        """The rule for `source[indices]`, and for assigning `values` to that."""
        used = {dim: index for dim, index in enumerate(indices) if index is not None}
        batch, rank = self.dims[source], len(self.shape(source))
        if any(map(self.positions.is_mask, used.values())):
            return len(used) == 1 and self._masks(source, *used.popitem(), values)
        if not self._lined_up(list(used.values())):
            return False
        others = [index for dim, index in used.items() if dim != batch]
        if any(index in self.positions.own_rows for index in others):
            return False
        if not isinstance(batch, int):
            return values is None
        # The positions' dimensions take the place of those that they address, or come first if those lie apart.
        start = min(used) if max(used) - min(used) < len(used) else 0
        kept = [dim for dim in range(rank) if dim not in used]
        if batch in used:
            own = used[batch]
            at = (self._from_right(own) or 0) - len(kept[start:])
            return self._names_own_rows(own, source, batch) and self._fits(values, own, at)
        at = kept.index(batch) - len(kept)
        at -= max(len(self.shape(index)) for index in others) if kept.index(batch) < start else 0
        return all(self.dims[index] is None for index in others) and self._fits(values, source, at)

    def _masks(self, source: str, start: int, mask: str, values: str | None) -> bool:
        """The rule for `source[mask]`, where the mask begins at dimension `start`."""
        batch, end = self.dims[source], start + len(self.shape(mask))
        after = len(self.shape(source)) - end
        if not isinstance(batch, int):
            return False
        if not start <= batch < end:
            at = batch - len(self.shape(source)) if batch >= end else batch - start - 1 - after
            return self.dims[mask] is None and self._fits(values, source, at)
        if self.dims[mask] != batch - start or not self._same_rows(mask, source):
            return False
        if values is None or self.dims[values] is None:
            return self._fits(values, source, -1 - after)
        return self._from_right(values) == -1 - after and self._is_selected(values, mask)

    def _is_selected(self, values: str, mask: str) -> bool:
        return self.positions.selection.get(values) == self.positions.mask(mask)

    def _masked_scatter(self, named: _Arguments) -> bool:
        """`masked_scatter` takes elements from the source in order, so each row must bring exactly as many as it
        uses."""
        target, mask, source = (named[key]["ref"] for key in ("self", "mask", "source"))
        if not (self.dims[target] == self.dims[source] == 0 and self._lined_up([target, mask])):
            return False
        return self._is_selected(source, mask) and self.positions.fills(source, target, mask)

    def _gather(self, named: _Arguments) -> bool:
        """The rule for `gather` and `scatter`, whose positions address one dimension and line up with the others."""
        source, index = named["self"]["ref"], _name([named.get("index"), named.get("indices")])
        assert index is not None
        if named["dim"] is None:
            return self._is_table(named["self"], {"ref": index})
        dim, batch = named["dim"] % max(len(self.shape(source)), 1), self.dims[source]
        values = _name(named.get("src"))
        if values and self.shape(values) and not (self.dims[values] is not None and self._lined_up([index, values])):
            return False
        if batch is None:
            at = self.dims[index]
            shared = at == dim or (isinstance(at, int) and self.shape(source)[at] == 1)
            return shared and not {"src", "value"} & named.keys() and index not in self.positions.own_rows
        if batch == dim:
            return self.dims[index] == dim and self._names_own_rows(index, source, dim)
        if index in self.positions.own_rows or (self.dims[index] is None and "indices" not in named):
            return False
        return self._lined_up([source, index])

    def _embedding(self, named: _Arguments) -> bool:
        """Scaling by frequency counts over the batch."""
        return self._is_table(named["weight"], named["indices"]) and not named["scale_grad_by_freq"]

    def _embedding_bag(self, named: _Arguments) -> bool:
        """Bags must be of one length, as those of a matrix of indices are."""
        indices, offsets = named["indices"]["ref"], named["offsets"]["ref"]
        step = self.positions.steps(offsets)
        even = step is not None and [step * size for size in self.shape(offsets)] == self.shape(indices)
        return even and self._embedding(named)

    def _search(self, named: _Arguments) -> bool:
        table = _name([named.get(key) for key in ("sorted_sequence", "boundaries", "test_elements", "sorter")])
        if table is None or self.dims[table] is None:
            return True
        sought = _name(named.get("self")) if "sorted_sequence" in named else None
        return sought is not None and self._from_right(table) != -1 and self._lined_up([table, sought])

    def _repeat(self, named: _Arguments) -> bool:
        repeats = _name(named["repeats"])
        if repeats is None or self.values[repeats].dtype is None:
            return True
        return "self" in named and self.dims[repeats] is None and self._across(named["self"], named["dim"])
