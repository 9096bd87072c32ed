"""Makes a stage that runs several calls of equal sizes as one micro-batch.

Nothing is assumed of the model, whose capture may know only a batch of one row. Each value takes one of three forms:

    shared     one value for all calls      a weight, a size, or what follows from those alone
    stacked    [calls, *shape]              where a rule shows that the operator keeps a new first dimension apart
    separate   a value for each call        everywhere else: the node is simply repeated

So each call keeps its own loss, its own gradient seed and its own random draws, and only the rounding can change.
Feeds and results are separate. What crosses a cut is stacked if `Stage.shapes` has it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from planner.program.graph import Graph, Node, ref, references, renamed
from planner.program.head import HEAD_TERMS
from planner.program.model import Stage
from planner.program.operators import base_name, is_pointwise, named_arguments, with_argument
from planner.program.stacking import CROSS_ENTROPY, STACK

GETITEM = "python.getitem"
_MEAN, _SUM = 1, 2


def _table(rows: dict[str, str]) -> dict[str, list[str]]:
    return {f"aten.{op}": arguments.split() for ops, arguments in rows.items() for op in ops.split()}


_ELEMENTWISE = _table(
    {
        "to.dtype to.dtype_layout to.device _to_copy.default type_as.default contiguous.default clone.default "
        "detach.default alias.default dropout.default": ""
    }
)
"""Operators that lack torch's tag `pointwise`. Dropout gets here only where it draws nothing."""
_ALONG_DIMS = _table(
    {
        "select.int slice.Tensor narrow.default unsqueeze.default squeeze.dim squeeze.dims unflatten.int softmax.int "
        "log_softmax.int mean.dim sum.dim_IntList cat.default stack.default": "dim",
        "transpose.int": "dim0 dim1",
        "flatten.using_ints": "start_dim end_dim",
    }
)
"""Operators that touch only the dimensions in these arguments."""
_SPLITS = _table({"split.Tensor split_with_sizes.default chunk.default unbind.int": "dim"})
"""The same, for those that give a list of views."""
_OVER_LAST_DIMS = {
    **dict.fromkeys(("aten.linear.default", "aten.layer_norm.default", "aten.rms_norm.default"), (0,)),
    "aten.embedding.default": (1,),
    HEAD_TERMS: (0, 3),
    "python.logit_terms": (0, 1),
    "python.join_terms": (0, 1),
}
"""Operators that take any leading dimensions in the arguments at these positions, if the others are shared."""
_OVER_ROWS = {
    "aten.mm.default": (2, (0,)),
    "aten.addmm.default": (2, (1,)),
    "aten.bmm.default": (3, (0, 1)),
    "aten.conv1d.default": (3, (0,)),
    "aten.conv2d.default": (4, (0,)),
    "aten.scaled_dot_product_attention.default": (4, (0, 1, 2)),
}
"""Operators that keep the first dimension apart, of tensors with so many dimensions at these positions."""
_VIEWS = ("aten.view.default", "aten._unsafe_view.default", "aten.reshape.default")
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"})


def of_call(name: str, call: int) -> str:
    """The name of one call's separate value."""
    return f"call{call}__{name}"


def in_model(name: str) -> str:
    """Undo `of_call`."""
    return name.partition("__")[2]


def of_all(name: str) -> str:
    """The name of a stacked value."""
    return f"calls__{name}"


def merge_calls(stage: Stage, count: int) -> Stage:
    """The stage for `count` calls at once. It takes no gradient of a feed, and changes no buffer."""
    return _merged(stage, count, stage.shapes, stage.sizes)


def _merged(stage: Stage, count: int, shapes: dict[str, tuple[Any, ...]], sizes: Collection[str]) -> Stage:
    merger = _Merger(stage, count, shapes, sizes)
    for node in stage.graph.nodes:
        merger.add(node)

    def crossing(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(own for name in names for own in ([merger.stacked(name)] if name in shapes else merger.each(name)))

    sends, results = crossing(stage.sends), tuple(own for name in stage.results for own in merger.each(name))
    return Stage(
        graph=Graph(nodes=tuple(merger.nodes), outputs=tuple(dict.fromkeys([*sends, *results]))),
        weights=stage.weights,
        constants=stage.constants,
        feeds=tuple(of_call(name, call) for name in stage.feeds for call in range(count)),
        receives=crossing(stage.receives),
        sends=sends,
        results=results,
        overwrites=crossing(stage.overwrites),
        differentiable=crossing(stage.differentiable),
        layers=tuple(_merged(layer, count, shapes, sizes) for layer in stage.layers),
    )


def _shifted(dim: int) -> int:
    return dim + 1 if dim >= 0 else dim


class _Merger:
    """The nodes of a merged stage so far, and the forms in which each value is at hand."""

    def __init__(self, stage: Stage, count: int, shapes: dict[str, tuple[Any, ...]], sizes: Collection[str]) -> None:
        self.nodes: list[Node] = []
        self._count, self._shapes, self._sizes = count, shapes, frozenset(sizes)
        self._shared = {name: name for name in (*stage.weights, *stage.constants)}
        self._shared.update((name, of_call(name, 0)) for name in stage.feeds if name in self._sizes)
        self._stacked = {name for name in stage.receives if name in shapes}
        self._separate = {*stage.feeds, *stage.receives} - self._stacked
        self._whole = {*stage.graph.outputs, *(name for n in stage.graph.nodes if n.op != GETITEM for name in n.reads)}
        """A list among these is read as a whole."""

    def _emit(self, op: str, *args: Any, name: str | None = None) -> dict[str, str]:
        self.nodes.append(Node(name=name or f"merging__{len(self.nodes)}", op=op, args=args))
        return ref(self.nodes[-1].name)

    def stacked(self, name: str) -> str:
        """The name of a value's stacked form, which is made if need be."""
        if name not in self._stacked:
            self._emit(STACK, [ref(own) for own in self.each(name)], name=of_all(name))
            self._stacked.add(name)
        return of_all(name)

    def each(self, name: str) -> list[str]:
        """The names of a value's separate forms, which are made if need be."""
        names = [of_call(name, call) for call in range(self._count)]
        if name not in self._separate:
            if name in self._shared:
                parts: Any = [ref(self._shared[name])] * self._count
            else:
                parts = self._emit("aten.unbind.int", ref(of_all(name)), 0)
            for call, own in enumerate(names):
                self._emit(GETITEM, parts, call, name=own)
            self._separate.add(name)
        return names

    def add(self, node: Node) -> None:
        """Add a node of the stage, in the cheapest form that is exact."""
        known = all(name in self._shapes or name in self._sizes for name in node.reads)
        plain = node.draw is None and node.op.startswith(("aten.", "python."))
        if node.op == GETITEM and node.reads[0] in self._stacked and node.reads[0] not in self._shapes:
            self._keep_stacked(node.replace(args=(ref(of_all(node.reads[0])), *node.args[1:])), node.name)
        elif not (known and plain):
            self._repeat(node)
        elif node.name in self._shapes and self._are_shared(node.reads):
            self.nodes.append(self._with_names(node, self._shared))
            self._shared[node.name] = node.name
        elif merged := self._stacked_node(node):
            self._keep_stacked(merged, node.name)
        else:
            self._repeat(node)

    def _are_shared(self, names: Iterable[str]) -> bool:
        return all(name in self._shared for name in names)

    def _keep_stacked(self, node: Node, name: str) -> None:
        self.nodes.append(node.replace(name=of_all(name)))
        self._stacked.add(name)

    @staticmethod
    def _with_names(node: Node, names: dict[str, str], **changes: Any) -> Node:
        kwargs = {key: renamed(value, names) for key, value in node.kwargs.items()}
        return node.replace(args=tuple(renamed(node.args, names)), kwargs=kwargs, **changes)

    def _repeat(self, node: Node) -> None:
        """A stack is dense, so what copied in the model may be a view here, and the other way round."""
        reads = {name: self.each(name) for name in node.reads if name not in self._shared}
        unchanged = node.name in self._shapes
        copies = not unchanged and base_name(node) in _MAY_COPY and node.reads[0] in self._shapes
        op = "aten.reshape.default" if unchanged and node.op in _VIEWS else node.op
        for call in range(self._count):
            names = {name: reads[name][call] if name in reads else self._shared[name] for name in node.reads}
            own = of_call(node.name, call)
            self.nodes.append(
                self._with_names(node, names, name=f"uncopied__{own}" if copies else own, op=op, call=call)
            )
            if copies:
                self._emit("aten.clone.default", ref(f"uncopied__{own}"), name=own)
        self._separate.add(node.name)

    # The rules. Each gives a node that reads stacks and shared values, or None.

    def _stacked_node(self, node: Node) -> Node | None:
        own = [name for name in node.reads if name not in self._shared]
        if node.op in _SPLITS and node.name not in self._whole and self._stacked.intersection(own):
            return self._along_dims(node, _SPLITS[node.op])
        if node.name not in self._shapes or not all(self._shapes.get(name) for name in own):
            return None  # A scalar that got a dimension would take part in the choice of the result's dtype.
        if node.op in _OVER_LAST_DIMS:
            counts = node.op == "aten.embedding.default" and named_arguments(node)["scale_grad_by_freq"]
            return None if counts else self._stacking(node, _OVER_LAST_DIMS[node.op])
        if node.op in _OVER_ROWS:
            return self._over_rows(node, *_OVER_ROWS[node.op])
        if node.op == "aten.matmul.default":
            left, right = (len(self._shape(each)) for each in node.args)
            by_weight = right == 2 and self._are_shared(references(node.args[1]))
            return self._stacking(node, (0,) if by_weight else (0, 1)) if by_weight or left == right >= 2 else None
        if not (self._stacked.intersection(own) and node.op.startswith("aten.")):
            return None  # To stack its operands would cost as much as it saves.
        if node.op in _ELEMENTWISE or is_pointwise(node):
            return self._pointwise(node)
        if node.op in _ALONG_DIMS:
            return self._along_dims(node, _ALONG_DIMS[node.op])
        return self._cross_entropy(node) if node.op == "aten.cross_entropy_loss.default" else self._reshaping(node)

    def _shape(self, argument: Any) -> tuple[Any, ...]:
        return self._shapes[argument["ref"]]

    def _stacking(self, node: Node, positions: Collection[int]) -> Node | None:
        """The node with stacks at these positions, if all its other arguments are shared."""
        others = [each for at, each in enumerate(node.args) if at not in positions]
        if max(positions) >= len(node.args) or not self._are_shared(references([others, list(node.kwargs.values())])):
            return None
        stacks = {name: self.stacked(name) for at in positions for name in references(node.args[at])}
        args = (renamed(each, stacks if at in positions else self._shared) for at, each in enumerate(node.args))
        return node.replace(args=tuple(args), kwargs={k: renamed(v, self._shared) for k, v in node.kwargs.items()})

    def _pointwise(self, node: Node) -> Node | None:
        if node.op in _ELEMENTWISE and self._are_shared(references(node.args[0])):
            return None
        layout = named_arguments(node).get("memory_format")
        if isinstance(layout, dict) and "channels_last" in layout["memory_format"]:
            return None
        names = {name: self._shared.get(name) or self.stacked(name) for name in node.reads}
        for name in (name for name in node.reads if name not in self._shared):
            for _ in range(len(self._shapes[node.name]) - len(self._shapes[name])):
                names[name] = self._emit("aten.unsqueeze.default", ref(names[name]), 1)["ref"]
        return self._with_names(node, names)

    def _along_dims(self, node: Node, arguments: list[str]) -> Node | None:
        named, ranks = named_arguments(node), {len(self._shapes[name]) for name in references(node.args[0])}
        dims = {name: named[name] if isinstance(named[name], list) else [named[name]] for name in arguments}
        given = all(each and all(type(dim) is int for dim in each) for each in dims.values())
        if not given or len(ranks) > 1 or 0 in ranks or (merged := self._stacking(node, (0,))) is None:
            return None
        for name, each in dims.items():
            moved = [_shifted(dim) for dim in each]
            merged = with_argument(merged, name, moved if isinstance(named[name], list) else moved[0])
        return merged

    def _reshaping(self, node: Node) -> Node | None:
        if node.op not in (*_VIEWS, "aten.permute.default", "aten.expand.default") or len(node.args) < 2:
            return None
        adds_dims = node.op == "aten.expand.default" and len(node.args[1]) > len(self._shape(node.args[0]))
        if adds_dims or (merged := self._stacking(node, (0,))) is None:
            return None
        stack, numbers, *rest = merged.args
        numbers = [0, *map(_shifted, numbers)] if node.op == "aten.permute.default" else [self._count, *numbers]
        return merged.replace(op="aten.reshape.default" if node.op in _VIEWS else node.op, args=(stack, numbers, *rest))

    def _over_rows(self, node: Node, rank: int, positions: tuple[int, ...]) -> Node | None:
        """The calls' rows become one dimension. What is added to all rows must not have that dimension."""
        added = {"addmm": 0, "scaled_dot_product_attention": 3}.get(base_name(node), len(node.args))
        if added < len(node.args) and node.args[added] is not None:
            shape = self._shape(node.args[added])
            if not (self._are_shared(references(node.args[added])) and (len(shape) < rank or shape[0] == 1)):
                positions = (*positions, added)
        elif node.kwargs.get("attn_mask"):
            return None
        shapes = [self._shape(node.args[at]) for at in positions if at < len(node.args)]
        alike = all(len(shape) == rank and shape[0] == shapes[0][0] for shape in shapes)
        if not alike or (merged := self._stacking(node, positions)) is None:
            return None
        args = [
            self._emit("aten.flatten.using_ints", each, 0, 1) if at in positions else each
            for at, each in enumerate(merged.args)
        ]
        self.nodes.append(merged.replace(name=f"rows__{node.name}", args=tuple(args)))
        return Node(name=node.name, op="aten.unflatten.int", args=(ref(f"rows__{node.name}"), 0, [self._count, -1]))

    def _cross_entropy(self, node: Node) -> Node | None:
        named = named_arguments(node)
        usual = named["weight"] is None and not named["label_smoothing"] and named["reduction"] in (_MEAN, _SUM)
        if not usual or [len(self._shape(named[name])) for name in ("self", "target")] != [2, 1]:
            return None
        args = named["self"], named["target"], named["ignore_index"], named["reduction"] == _MEAN
        return self._stacking(node.replace(op=CROSS_ENTROPY, args=args, kwargs={}), (0, 1))
