"""Finds a head whose logits serve a cross-entropy and, at most, the model's outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from planner.capture.divide import Division
from planner.capture.trace import Trace
from planner.program.graph import Node, encode_constant
from planner.program.operators import base_name, named_arguments

_COPIES = ("contiguous", "clone", "alias")


class Head(NamedTuple):
    """A product with a weight, the loss on it, and the way from the one to the other."""

    product: Node
    loss: Node
    moves: tuple[Node, ...]
    """What selects or reorders positions on that way, and leaves each position's logits as they are."""
    steps: list[list[Any]]
    """What is done to each logit on that way, as `program/head.py` takes it."""
    followers: tuple[Node, ...]
    """All that follows from the product, the loss excepted."""


def find_heads(division: Division) -> Iterator[Head]:
    """The heads of a body. Only operators that are known to treat the logits so may lie between head and loss."""
    trace, nodes = division.trace, {node.name: node for node in division.body if node.name not in division.rebuilt}
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in division.body:
        for name in node.reads:
            readers[name].append(node)
    for loss in filter(lambda node: _is_plain_loss(node, trace), nodes.values()):
        way, source = [], nodes.get(loss.reads[0])
        if len(trace.values[loss.reads[0]].shape or ()) > 2:
            source = nodes.get(source.reads[0]) if source and _puts_words_second(source, trace) else None
        while source and (_step(source, trace) is not None or _moves_positions(source, trace)):
            way.append(source)
            source = nodes.get(source.reads[0])
        if not (source and _is_product(node := source, trace)):
            continue
        followers, waiting = dict[str, Node](), [node]
        while waiting:
            new = [each for each in readers[waiting.pop().name] if each is not loss and each.name not in followers]
            followers |= {each.name: each for each in new}
            waiting += new
        names = {node.name, *followers}
        harmless = (
            _step(n, trace) is not None or _moves_positions(n, trace) or _puts_words_second(n, trace)
            for n in followers.values()
        )
        changed = any(trace.values[name].storages & trace.written for name in (*names, *node.reads))
        if all(harmless) and not changed and names.isdisjoint([*division.program.epilogue.inputs, *loss.reads[1:]]):
            steps = [step for each in reversed(way) if (step := _step(each, trace))]
            moves = tuple(each for each in reversed(way) if _step(each, trace) is None)
            yield Head(node, loss, moves, steps, trace.ordered(followers))


def _is_usual(node: Node, trace: Trace) -> bool:
    return node.op.startswith("aten.") and node.grad and not trace.values[node.name].ragged


def _is_plain_loss(node: Node, trace: Trace) -> bool:
    if node.op != "aten.cross_entropy_loss.default" or not _is_usual(node, trace):
        return False
    named, logits = named_arguments(node), trace.values[node.reads[0]]
    by_label = trace.values[named["target"]["ref"]].dtype == torch.int64 and len(logits.shape or ()) > 1
    return by_label and named["weight"] is None and not named["label_smoothing"] and type(named["ignore_index"]) is int


def _is_product(node: Node, trace: Trace) -> bool:
    if node.op != "aten.linear.default" or node.kwargs or not _is_usual(node, trace):
        return False
    weight, *bias = (each["ref"] for each in node.args[1:] if each is not None)
    shape = trace.values[weight].shape or ()
    return weight in trace.parameters and len(shape) == 2 and all(trace.values[b].shape == shape[:1] for b in bias)


def _reads_one_tensor(node: Node, trace: Trace) -> bool:
    if not (_is_usual(node, trace) and node.reads and node.args[:1] == ({"ref": node.reads[0]},)):
        return False
    return bool(trace.values[node.reads[0]].shape) and all(name in trace.sizes for name in node.reads[1:])


def _step(node: Node, trace: Trace) -> list[Any] | None:
    """What a node does to each element by itself. A copy does nothing, and gives an empty list."""
    if not _reads_one_tensor(node, trace) or len(node.reads) > 1:
        return None
    name, value = base_name(node), trace.values[node.name]
    if name in ("to", "_to_copy") and value.dtype is not None and value.dtype.is_floating_point:
        return ["to", encode_constant(value.dtype)]
    if node.op in ("aten.mul.Tensor", "aten.div.Tensor") and type(node.args[1]) in (int, float):
        return [name, node.args[1]]
    return ["tanh"] if name == "tanh" else [] if name in _COPIES else None


def _moves_positions(node: Node, trace: Trace) -> bool:
    """Whether a node leaves the last dimension alone, and so could as well be applied before the product."""
    if not _reads_one_tensor(node, trace):
        return False
    before, after = trace.values[node.reads[0]].shape or (), trace.values[node.name].shape or ()
    name, named, last = base_name(node), named_arguments(node), len(before) - 1
    if not after or after[-1] != before[-1]:
        return False
    if name in ("slice", "select"):
        return named["dim"] % len(before) != last
    if name == "transpose":
        return last not in (named["dim0"] % len(before), named["dim1"] % len(before))
    return node.op in ("aten.view.default", "aten.reshape.default") or (
        name == "flatten" and named["end_dim"] % len(before) != last
    )


def _puts_words_second(node: Node, trace: Trace) -> bool:
    """Whether a node makes `[rows, length, words]` into `[rows, words, length]`, which the loss takes too."""
    if not _reads_one_tensor(node, trace) or len(trace.values[node.name].shape or ()) != 3:
        return False
    if base_name(node) == "permute":
        return [dim % 3 for dim in node.args[1]] == [0, 2, 1]
    return base_name(node) == "transpose" and {dim % 3 for dim in node.args[1:]} == {1, 2}
