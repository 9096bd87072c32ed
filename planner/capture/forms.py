"""Rewrites a body into another form: the head and its loss in chunks, and large matrices in shards.

The shards of a matrix are weights of their own, used one after the other. So they are layers like any other, which the
solver may put on different devices, and successive micro-batches keep all of those busy:

    hidden ──▶ terms of words 1000 to 1999 ──cut──▶ terms of words 0 to 999, joined ──▶ loss

A lookup takes its shards first to last, and a product last to first. So in a V, a device meets the same shards of a
tied embedding on the way out and on the way back, and holds them once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from planner.capture.cuts import Chain
from planner.capture.divide import Division
from planner.capture.heads import Head, find_heads
from planner.capture.trace import Value
from planner.errors import CaptureError
from planner.program.graph import Node, encode_constant, ref, references
from planner.program.head import HEAD_TERMS, wide
from planner.program.operators import named_arguments
from planner.spec.profile import GraphRewrite

_LINEAR, _ADDMM, _LOOKUP = "aten.linear.default", "aten.addmm.default", "aten.embedding.default"
_WEIGHT_POSITION = {_LINEAR: 1, _ADDMM: 2, _LOOKUP: 0}

Reference = dict[str, str]


def _takes_shards(node: Node, weight: str) -> bool:
    position = _WEIGHT_POSITION.get(node.op)
    if position is None or node.kwargs or (node.op == _LOOKUP and any(node.args[3:])):  # By frequency, or sparse.
        return False
    return node.args[position] == ref(weight) and list(references(node.args)).count(weight) == 1


def splittable(division: Division) -> list[str]:
    """The values of the matrices of which every use can be made a shard at a time."""
    trace = division.trace
    matrices = {name for name in trace.parameters if len(trace.values[name].shape or ()) == 2}
    uses = [(name, node) for node in division.body for name in node.reads if name in matrices]
    whole = {name for name, node in uses if not _takes_shards(node, name) or trace.values[node.name].ragged}
    whole |= {name for name in matrices if trace.writers(name) or name in division.program.results}
    return [name for name in dict.fromkeys(name for name, _ in uses) if name not in whole]


def in_form(division: Division, symbols: dict[str, int], form: GraphRewrite) -> Chain:
    """The chain of a body in this form."""
    rewriter = _Rewriter(division, form)
    full = rewriter.division()
    on_demand = rewriter.on_demand & full.program.results.keys()
    lean = replace(
        full,
        body=tuple(node for node in full.body if node.name not in rewriter.on_demand),
        program=full.program.model_copy(
            update={"results": {name: each for name, each in full.program.results.items() if name not in on_demand}}
        ),
    )
    return Chain(lean, symbols, rewriter.shard_keys, Chain(full, symbols) if on_demand else None)


class _Rewriter:
    def __init__(self, division: Division, form: GraphRewrite) -> None:
        self._old, self._trace, self._form = division, division.trace, form
        self._values, self._differentiable = dict(self._trace.values), set(division.differentiable)
        self._made: list[Node] = []
        self._shards: dict[str, dict[str, slice]] = {}
        """For the value of each split weight, those of its shards with their rows."""
        self._weights = {name: key for name, key in self._trace.weights.items() if key not in form.split}
        self.on_demand: set[str] = set()
        """The nodes that only the logits need."""
        self.shard_keys: set[str] = set()
        for name, key in self._trace.weights.items():
            if key in form.split:
                self._split(name, key)

    def _split(self, name: str, key: str) -> None:
        value, bounds = self._values[name], self._form.split[key]
        if self._trace.writers(name) or len(value.shape or ()) != 2 or value.size({})[0] != bounds[-1]:
            raise CaptureError(
                f"The plan has {key} in shards, but this call writes to it, or finds it of another shape. Pass "
                "`split=False`, or plan for this model."
            )
        self._shards[name] = {}
        for shard_key, rows in self._form.shards(key).items():
            shard = f"{name}_from_{rows.start}_"
            self._shards[name][shard], self._weights[shard] = rows, shard_key
            self._values[shard] = Value((rows.stop - rows.start, value.size({})[1]), value.dtype)
            self._differentiable |= {shard} if name in self._differentiable else set()
            self.shard_keys.add(shard_key)

    def _add(self, like: Node, label: str | None, op: str, args: list[Any], value: Value) -> Reference:
        """Make a node in the place of `like`. The one without a label takes over its name."""
        name = like.name if label is None else f"{like.name}_{label}_{len(self._made)}_"
        self._made.append(node := like.replace(name=name, op=op, args=tuple(args), kwargs={}))
        if label is not None:
            self._values[name] = replace(value, storages=frozenset(), source=self._values[like.name].source)
            if like.grad and value.floating and self._differentiable.intersection(node.reads):
                self._differentiable.add(name)
        return ref(name)

    def _with_last(self, name: str, size: int, dtype: torch.dtype | None = None) -> Value:
        value = self._values[name]
        return Value((*(value.shape or ())[:-1], size), dtype or value.dtype)

    def _parts(self, node: Node) -> dict[str, slice]:
        """The shards of a node's weight, or else all of it."""
        weight = node.args[_WEIGHT_POSITION[node.op]]["ref"]
        return self._shards.get(weight) or {weight: slice(0, self._values[weight].size({})[0])}

    def _columns(self, like: Node, source: Any, columns: slice) -> Any:
        if source is None or (self._values[source["ref"]].shape or (1,))[-1] == 1:
            return source
        value = self._with_last(source["ref"], columns.stop - columns.start)
        return self._add(like, "columns", "aten.slice.Tensor", [source, -1, columns.start, columns.stop], value)

    def _product(self, node: Node, hidden: Reference, shard: str, rows: slice) -> Reference:
        bias = self._columns(node, node.args[2] if len(node.args) > 2 else None, rows)
        value = self._with_last(hidden["ref"], rows.stop - rows.start, self._values[node.name].dtype)
        return self._add(node, "shard", _LINEAR, [hidden, ref(shard), bias], value)

    def _linear(self, node: Node) -> None:
        """Each shard gives some of the outputs."""
        products = [self._product(node, node.args[0], *part) for part in reversed(self._parts(node).items())]
        self._add(node, None, "aten.cat.default", [products[::-1], -1], Value())

    def _addmm(self, node: Node) -> None:
        """Each shard takes some of the inputs, and adds to the sum so far."""
        total, parts = node.args[0], self._parts(node)
        for number, (shard, rows) in enumerate(parts.items(), 1):
            args = [total, self._columns(node, node.args[1], rows), ref(shard)]
            total = self._add(node, "sum" if number < len(parts) else None, _ADDMM, args, self._values[node.name])

    def _lookup(self, node: Node) -> None:
        """Each shard overrides the earlier ones for all indices from its first on. The first and the last do not clamp
        outwards, so an index out of range raises."""
        indices, padding, parts = node.args[1], named_arguments(node)["padding_idx"], self._parts(node)
        like, value, found = self._values[indices["ref"]], self._values[node.name], None
        for number, (shard, rows) in enumerate(parts.items(), 1):
            limits = [0 if rows.start else None, rows.stop - rows.start - 1 if number < len(parts) else None]
            local = self._add(node, "index", "aten.sub.Tensor", [indices, rows.start], like)
            local = self._add(node, "index", "aten.clamp.default", [local, *limits], like)
            own_padding = padding - rows.start if rows.start <= padding < rows.stop else -1
            own = self._add(node, "shard", _LOOKUP, [ref(shard), local, own_padding], value)
            if found is not None:
                flags = self._add(node, "own", "aten.ge.Scalar", [indices, rows.start], replace(like, dtype=torch.bool))
                flags = self._add(
                    node, "own", "aten.unsqueeze.default", [flags, -1], self._with_last(node.name, 1, torch.bool)
                )
                own = self._add(
                    node, "rows" if number < len(parts) else None, "aten.where.self", [flags, own, found], value
                )
            found = own

    def _moved(self, head: Head) -> Reference:
        """The head's input, with its positions as the loss has them."""
        hidden = head.product.args[0]
        like = self._values[hidden["ref"]]
        width = (like.shape or ())[-1]
        for move in head.moves:
            op, args = move.op, [hidden, *move.args[1:]]
            if op in ("aten.view.default", "aten.reshape.default"):
                op, args = "aten.reshape.default", [hidden, [*move.args[1][:-1], width]]
            hidden = self._add(head.product, "positions", op, args, self._with_last(move.name, width, like.dtype))
        return hidden

    def _head(self, head: Head) -> None:
        product, loss, named = head.product, head.loss, named_arguments(head.loss)
        hidden, labels, parts = self._moved(head), named["target"], self._parts(product)
        dtype, bias = self._values[product.name].dtype, product.args[2] if len(product.args) > 2 else None
        assert dtype is not None
        value, terms, logits = self._with_last(hidden["ref"], 2, wide(dtype)), None, []
        wanted = self._old.program.results.keys() & {product.name, *(node.name for node in head.followers)}
        for shard, rows in reversed(parts.items()):
            if self._form.chunk_loss:
                args = [hidden, ref(shard), bias, labels, rows.start, head.steps, encode_constant(dtype)]
                own = self._add(product, "terms", HEAD_TERMS, args, value)
            else:
                args = [self._product(product, hidden, shard, rows), labels, rows.start, head.steps]
                own = self._add(product, "terms", "python.logit_terms", args, value)
            lean_nodes = len(self._made)
            logits += [self._product(product, product.args[0], shard, rows)] if wanted and len(parts) > 1 else []
            self.on_demand.update(node.name for node in self._made[lean_nodes:])
            terms = own if terms is None else self._add(product, "terms", "python.join_terms", [terms, own], value)
        if wanted:
            self._made += [
                product.replace(op="aten.cat.default", args=(logits[::-1], -1)) if logits else product,
                *head.followers,
            ]
            self.on_demand |= {product.name, *(node.name for node in head.followers)}
        words, result = list(parts.values())[-1].stop, encode_constant(self._values[loss.name].dtype)
        args = [terms, labels, words, named["ignore_index"], named["reduction"], result]
        self._add(loss, None, "python.terms_loss", args, Value())

    def _replacements(self) -> Iterator[tuple[str, list[Node]]]:
        """For each node that changes, those that take its place."""
        found = find_heads(self._old)
        heads = {h.loss.name: h for h in found if self._form.chunk_loss or len(self._parts(h.product)) > 1}
        gone = {node.name for head in heads.values() for node in (head.product, *head.followers)}
        ways, joined = {_LINEAR: self._linear, _ADDMM: self._addmm, _LOOKUP: self._lookup}, set()
        for node in self._old.body:
            start, split = len(self._made), [name for name in node.reads if name in self._shards]
            if node.name in heads:
                self._head(heads[node.name])
            elif node.name in gone:
                pass
            elif len(split) == 1 and _takes_shards(node, split[0]):
                ways[node.op](node)
            elif split:  # Any other use gets the whole matrix, put together on its own stage.
                for name in (name for name in split if name not in joined):
                    joined.add(name)
                    self._made.append(self._joined(name))
                self._made.append(node)
            else:
                continue
            yield node.name, self._made[start:]
        yield "", [self._joined(name) for name in self._shards if name in self._old.program.results.keys() - joined]

    def _joined(self, name: str) -> Node:
        return Node(name=name, op="aten.cat.default", args=(list(map(ref, self._shards[name])), 0))

    def division(self) -> Division:
        replaced, trace = dict(self._replacements()), self._trace

        def rewritten(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
            return (*(new for node in nodes for new in replaced.get(node.name, [node])), *replaced[""])

        def with_shards(names: frozenset[str]) -> frozenset[str]:
            return frozenset(shard for name in names for shard in self._shards.get(name, [name]))

        changes: dict[str, Any] = {"parameters": with_shards(trace.parameters), "roots": with_shards(trace.roots)}
        trace = replace(trace, nodes=rewritten(trace.nodes), values=self._values, weights=self._weights, **changes)
        body, differentiable = rewritten(self._old.body), frozenset(self._differentiable)
        return replace(self._old, trace=trace, body=body, differentiable=differentiable)
