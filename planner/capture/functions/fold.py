"""Folds the nodes between a Function's marks into one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from planner.capture.functions.intercept import FunctionCall
from planner.capture.trace import Value
from planner.program.functions import argument_name, gradient_name
from planner.program.graph import Function, Graph, Node, Traced, free_names, renamed


class FunctionMark(NamedTuple):
    """A mark: the value that it made, the one that it read, and how many nodes came before it."""

    name: str
    source: str
    position: int


class Folded(NamedTuple):
    """What becomes of the nodes."""

    function: Function
    reads: list[str]
    draws: bool
    views: dict[int, int]
    """From outputs to the arguments whose memory they share."""


def fold(
    call: FunctionCall,
    marks: Sequence[FunctionMark],
    leave: Sequence[Any],
    nodes: Sequence[Node],
    values: Mapping[str, Value],
    writes: Mapping[str, frozenset[int]],
) -> Folded:
    """Make one node's content. `leave` has the arguments of the last mark, and `nodes` are all so far."""
    count, dirty = len(leave[0]), tuple(call.dirty.values())
    arguments, seeds = marks[:count], marks[count:]
    reads = [mark.source for mark in arguments]
    if call.named is not None:
        function = Function(name=call.cls.__qualname__, body=call.named, dirty=dirty)
        return Folded(function, [*reads, *(size["ref"] for size in leave[1])], False, call.views)

    middle = seeds[0].position if seeds else len(nodes)
    forward, backward = nodes[marks[0].position : middle], nodes[middle:]
    outputs, found = [mark.source for mark in seeds], [item["ref"] for item in leave[3][: len(call.with_gradient)]]
    own = {mark.name for mark in marks}
    reads += [name for name in free_names([*forward, *backward], [*outputs, *found]) if name not in own]
    names = {name: argument_name(i) for i, name in enumerate([*(mark.name for mark in arguments), *reads[count:]])}

    def written(among: Sequence[Node], name: str) -> bool:
        return any(writes.get(node.name, frozenset()) & values[name].storages for node in among)

    for position, name in enumerate(names):
        if written(backward, name) or (written(forward, name) and position not in dirty):
            raise call.refusal(UNDECLARED_WRITE)
    views = {
        index: position
        for index, output in enumerate(outputs)
        for position, name in enumerate(names)
        if values[output].storages & values[name].storages and position not in dirty
    }
    names |= {mark.name: gradient_name(position) for position, mark in enumerate(seeds)}
    names |= {node.name: f"value_{position}" for position, node in enumerate([*forward, *backward])}

    def graph(own: Sequence[Node], results: Sequence[str]) -> Graph:
        """With names and numbers of its own, so that equal calls are equal data."""
        local = [
            node.replace(
                name=names[node.name],
                args=renamed(node.args, names),
                kwargs={key: renamed(value, names) for key, value in node.kwargs.items()},
                module="",
                grad=True,
                draw=None,
            )
            for node in own
        ]
        return Graph(nodes=tuple(local), outputs=tuple(dict.fromkeys(names[name] for name in results)))

    made = {node.name for node in forward}
    saved = [name for name in free_names(backward, found) if name in made]
    gradients = dict(zip(call.with_gradient, found, strict=True))
    traced = Traced(
        forward=graph(forward, [*outputs, *saved]),
        backward=graph(backward, found),
        outputs=tuple(names[name] for name in outputs),
        gradients=tuple(names[gradients[i]] if i in gradients else None for i in range(len(reads))),
    )
    overwrites = any(written(backward, mark.name) for mark in seeds)
    function = Function(name=call.cls.__qualname__, body=traced, dirty=dirty, writes_gradients=overwrites)
    return Folded(function, reads, any(node.draw is not None for node in (*forward, *backward)), views)


UNDECLARED_WRITE = (
    "changes a tensor that is not its own, which a worker may do twice or for each micro-batch. Change a `.clone()`, "
    "or return the tensor and tell `ctx.mark_dirty`; update a buffer outside the Function."
)
