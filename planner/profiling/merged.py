"""What it takes to merge calls of a capture, and to time its layers merged."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from planner.capture.trace import Trace
from planner.program.graph import Graph, Node, Traced, ref
from planner.program.merging import GETITEM, merge_calls, of_all, of_call
from planner.program.model import Program, Stage
from planner.program.stacking import STACK
from planner.protocol.job_messages import TrialLayer
from planner.spec.profile import Profile

_COUNTS = (2, 4)
_MOST_BYTES = 2**26
"""Merging saves what an operator costs whatever its size. That is nothing to a layer which computes more than this."""


def merged_sizes(profile: Profile) -> list[int]:
    """How many calls to time together. One of several rows has a choice of micro-batches by itself."""
    if profile.batch_size > 1 or profile.mode != "loss" or profile.batch_statistics:
        return []
    layer_bytes = statistics.median(layer.computed_bytes_per_sample for layer in profile.layers)
    return [count for count in _COUNTS if count * layer_bytes <= _MOST_BYTES]


def _reads_by_strides(nodes: Sequence[Node]) -> bool:
    traced = (node.function.body for node in nodes if node.function and isinstance(node.function.body, Traced))
    inner = (_reads_by_strides([*body.forward.nodes, *body.backward.nodes]) for body in traced)
    return any("stride" in node.op or "storage" in node.op for node in nodes) or any(inner)


def _with_shapes(stage: Stage, trace: Trace, program: Program) -> Stage:
    """The stage with what `merge_calls` must know. A model that reads memory by its strides has nothing stacked."""
    strided = _reads_by_strides(trace.nodes)
    graphs = [each.graph for each in (stage, *stage.layers)]
    names = {name: None for graph in graphs for name in (*graph.inputs, *(node.name for node in graph.nodes))}
    values = {name: trace.values[name] for name in names if name in trace.values and not strided}
    shapes = {
        name: value.shape
        for name, value in values.items()
        if value.shape is not None and not (value.ragged or value.storages & trace.written)
    }
    sizes = tuple(name for name in names if name in program.sizes or name in program.whole_sizes)
    return stage.model_copy(update={"shapes": shapes, "sizes": sizes})


def ready_to_merge(program: Program, trace: Trace) -> Program:
    """The program with stages that a worker can merge."""
    stages = tuple(_with_shapes(stage, trace, program) for stage in program.stages)
    return Program(**{field: getattr(program, field) for field in Program.model_fields} | {"stages": stages})


def merged_trial(make: Callable[[], TrialLayer], count: int, trace: Trace, program: Program) -> TrialLayer:
    """A layer's trial for `count` calls at once, which all have the same inputs."""
    layer = make()
    stage, nodes = _with_shapes(layer.stage, trace, program), []
    for name in (*stage.feeds, *stage.receives):
        if name in stage.receives and name in stage.shapes:
            nodes.append(Node(name=of_all(name), op=STACK, args=([ref(name)] * count,)))
        else:
            nodes += [Node(name=of_call(name, call), op=GETITEM, args=([ref(name)], 0)) for call in range(count)]
    prepares = Graph(nodes=(*layer.prepares.nodes, *nodes), outputs=tuple(node.name for node in nodes))
    return replace(layer, stage=merge_calls(stage, count), prepares=prepares)
