"""Finds the parts of a stage that can be compiled with no change in what trains.

A region is a value, with the arithmetic that serves it alone:

    linear ──▶ [ pow, mul, add, mul, tanh, add, mul ] ──▶ linear ──▶ dropout ──▶ add

All else stays with the interpreter. So each draw has its own seed, buffers are written as often as without compiling,
an index out of range raises, and the weight gradients of products can still wait. A region has one output since a
compiled backward takes a missing gradient for zeros, and weight decay tells the two apart.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch

from planner.program.graph import Graph, Node, free_names, ref, references, renamed
from planner.program.model import Stage
from planner.program.operators import MayImport, base_name, is_pointwise, named_arguments, resolve
from planner.program.torch_internals import schema

_ARITHMETIC = frozenset(
    {"layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax", "sum", "mean", "var", "amax", "cat", "stack"}
    | {"gelu", "silu", "mish", "hardswish", "leaky_relu", "softplus", "masked_fill", "where", "rsub", "square"}
)
"""Besides the operators that torch calls pointwise."""
_VIEWS = frozenset(
    {"view", "reshape", "flatten", "unflatten", "transpose", "permute", "t", "squeeze", "unsqueeze", "expand"}
    | {"slice", "select", "contiguous", "to"}
)
_TRAPS = frozenset({"floor_divide", "remainder", "fmod"})
"""Compiled, a division of whole numbers by zero ends the process."""
_NEW_MEMORY = frozenset(
    {"linear", "addmm", "mm", "bmm", "matmul", "conv1d", "conv2d", "conv3d", "embedding", "batch_norm", "max_pool2d"}
    | {"scaled_dot_product_attention"}
)
_LEAST_OPERATORS = 2
"""One alone has nothing to be fused with."""


class Region(NamedTuple):
    """A graph with one output. Its values are numbered, so that the regions of like layers are equal."""

    graph: Graph
    module: str


def find_regions(stage: Stage, may_import: MayImport) -> tuple[Graph, dict[str, Region]]:
    """The stage's graph with one node in the place of each region, and the regions by the names of those nodes."""
    nodes, written = stage.graph.nodes, _written(stage, may_import)
    readers: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        for name in node.reads:
            readers[name].add(node.name)
    root_of: dict[str, str] = {}
    for node in reversed(nodes):
        if not (_is_view(node) or _is_arithmetic(node)) or not written.isdisjoint([node.name, *node.reads]):
            continue
        roots = {root_of.get(reader) for reader in readers[node.name]}
        if node.name not in stage.graph.outputs and len(roots) == 1 and (root := roots.pop()):
            root_of[node.name] = root
        elif not _is_view(node):
            root_of[node.name] = node.name
    members: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.name in root_of:
            members[root_of[node.name]].append(node)
    members = {root: own for root, own in members.items() if sum(map(_is_arithmetic, own)) >= _LEAST_OPERATORS}
    outer = [
        node.replace(args=tuple(map(ref, free_names(members[node.name]))), kwargs={}) if node.name in members else node
        for node in nodes
        if node.name in members or root_of.get(node.name) not in members
    ]
    regions = {root: Region(_numbered(own), own[-1].module) for root, own in members.items()}
    return Graph(nodes=tuple(outer), outputs=stage.graph.outputs), regions


def _is_plain(node: Node) -> bool:
    return node.op.startswith("aten.") and node.draw is None and node.grad and node.autocast is None


def _is_view(node: Node) -> bool:
    return _is_plain(node) and base_name(node) in _VIEWS and node.op != "aten.view.dtype"


def _is_arithmetic(node: Node) -> bool:
    if not _is_plain(node) or base_name(node) in _TRAPS or named_arguments(node).get("rounding_mode"):
        return False
    operator = resolve(node)
    aliases = any(each.alias_info for each in schema(operator).arguments)
    random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    one_result = [str(result.type) for result in schema(operator).returns] == ["Tensor"]
    return one_result and not (aliases or random) and (is_pointwise(node) or base_name(node) in _ARITHMETIC)


def _written(stage: Stage, may_import: MayImport) -> set[str]:
    """The values that may share memory with one that is changed in place. A region would read them at another time
    than the model does, and might save them for its backward."""
    neighbours: dict[str, set[str]] = defaultdict(set)
    todo = list(stage.overwrites)
    for node in stage.graph.nodes:
        if not (node.function or node.op.startswith("python.")):
            arguments = schema(resolve(node, may_import)).arguments
            given = {**dict(zip((each.name for each in arguments), node.args)), **node.kwargs}
            changed = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
            todo += references(changed)
        if not (_is_arithmetic(node) or (node.op.startswith("aten.") and base_name(node) in _NEW_MEMORY)):
            for name in node.reads:
                neighbours[name].add(node.name)
                neighbours[node.name].add(name)
    found: set[str] = set()
    while todo:
        if (name := todo.pop()) not in found:
            found.add(name)
            todo += neighbours[name]
    return found


def _numbered(nodes: list[Node]) -> Graph:
    names = {name: f"v{number}" for number, name in enumerate([*free_names(nodes), *(node.name for node in nodes)])}
    numbered = [
        Node(
            name=names[node.name],
            op=node.op,
            args=renamed(node.args, names),
            kwargs={key: renamed(value, names) for key, value in node.kwargs.items()},
        )
        for node in nodes
    ]
    return Graph(nodes=tuple(numbered), outputs=(numbered[-1].name,))
