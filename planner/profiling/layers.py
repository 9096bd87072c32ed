"""What a capture tells of its layers without running them."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch

from planner.capture.capture import Captured
from planner.capture.cuts import Chain
from planner.capture.forms import in_form
from planner.capture.trace import Value
from planner.profiling.liveness import peak_bytes
from planner.program.batch import Batch, Values
from planner.program.graph import Graph, Node, free_names, renamed
from planner.program.head import CHUNKS, HEAD_TERMS
from planner.program.model import Program, Stage
from planner.program.nested import map_tensors
from planner.program.operators import base_name, named_arguments, normalises_over_batch
from planner.program.settings import current_settings
from planner.program.sizes import evaluate
from planner.protocol.job_messages import TrialLayer
from planner.spec.profile import Attention, GraphRewrite, Layer, SharedWeight
from planner.worker.attention import ATTENTION

_GIVEN_BUFFER_BYTES = 4 * 2**20
"""Up to this size a buffer is sent as it is, since it may hold indices or variances that cannot be made up."""


class Layers:
    """A chain cut at `positions`."""

    def __init__(self, chain: Chain, positions: Sequence[int]) -> None:
        self.chain, self.trace = chain, chain.trace
        self.program = chain.program(positions)
        self._positions, self._bounds = positions, list(pairwise([0, *positions, len(chain.nodes)]))

    def without(self, unwanted: Collection[str]) -> Layers:
        """The layers that run in a call which needs none of these results, and all others."""
        return self if self.program.on_demand.issubset(unwanted) else self._with_logits

    @cached_property
    def _with_logits(self) -> Layers:
        assert self.chain.with_logits is not None
        return Layers(self.chain.with_logits, self.chain.positions_with_logits(self._positions))

    def put_into(self, program: Program, ranges: Sequence[tuple[int, int]]) -> Program:
        """Give each stage of a program its layers, which are these ranges of them."""
        plain = [layer.model_copy(update={"with_logits": None}) for layer in self.program.stages]
        full, stages = self.program.with_logits.stages, []
        for stage, (start, end) in zip(program.stages, ranges, strict=True):
            other = stage.with_logits and stage.with_logits.model_copy(update={"layers": full[start:end]})
            stages.append(stage.model_copy(update={"layers": tuple(plain[start:end]), "with_logits": other}))
        return Program(**{field: getattr(program, field) for field in Program.model_fields} | {"stages": stages})

    def _nbytes(self, names: Iterable[str], symbols: dict[str, int]) -> int:
        return sum(self.trace.values[name].nbytes(symbols) for name in names if name in self.trace.values)

    def _made_bytes(self, nodes: Iterable[Node], symbols: dict[str, int]) -> int:
        """The bytes of the values that these nodes make, without views, which take no room."""
        values = self.trace.values
        made = [
            node.name
            for node in nodes
            if not any(values[node.name].storages & values[read].storages for read in node.reads if read in values)
        ]
        return self._nbytes(made, symbols)

    def _computed_bytes(self, index: int, symbols: dict[str, int]) -> int:
        nodes = self.chain.nodes[slice(*self._bounds[index])]
        return self._made_bytes(nodes, symbols) + sum(self._hidden_bytes(node, symbols) for node in nodes)

    @cached_property
    def _first_layer(self) -> dict[str, int]:
        """For each node, the first layer that runs it. Later ones rebuild it: a mask, say."""
        stages = reversed(list(enumerate(self.program.stages)))
        return {node.name: index for index, stage in stages for node in stage.graph.nodes}

    def with_rebuilt_bytes(
        self, index: int, symbols: dict[str, int], temporary_bytes: float, saved_bytes: float
    ) -> int:
        """A layer's temporary memory, with that of the values which it rebuilds and its trial was given. Those are
        made before it has saved anything."""
        nodes = self.program.stages[index].graph.nodes
        rebuilt = {node.name: node for node in nodes if self._first_layer[node.name] < index}
        read = {name for node in nodes if node.name not in rebuilt for name in node.reads if name in rebuilt}
        making_bytes = self._made_bytes(rebuilt.values(), symbols) - saved_bytes
        return int(max(temporary_bytes + self._nbytes(read, symbols), making_bytes))

    def _hidden_bytes(self, node: Node, symbols: dict[str, int]) -> int:
        """What the terms of a head are made from: a copy of their input, and a few chunks of logits at a time."""
        if node.op not in (HEAD_TERMS, "python.logit_terms"):
            return 0
        source, weight, terms = (self.trace.values[name] for name in (*node.reads[:2], node.name))
        words = 3 * weight.size({})[0] // CHUNKS if node.op == HEAD_TERMS else 0
        return terms.nbytes(symbols) // 2 * (source.size(symbols)[-1] + words)

    def _attention(self, stage: Stage, symbols: dict[str, int]) -> Attention | None:
        values, masks, scores, kernels = self.trace.values, 0, 0, []
        for node in (node for node in stage.graph.nodes if node.op == ATTENTION):
            given = named_arguments(node)
            query, key = (values[given[name]["ref"]] for name in ("query", "key"))
            assert query.dtype is not None
            if mask := given["attn_mask"]:  # The mask itself, and its copy in the query's dtype.
                masks += math.prod(values[mask["ref"]].size(symbols)) * (1 + query.dtype.itemsize)
            pairs = math.prod(query.size(symbols)[:-1]) * key.size(symbols)[-2]
            # Unfused, they are in float32 at least. Dropout keeps its mask and its output too.
            scores += pairs * max(query.dtype.itemsize, 4) * (3 if given["dropout_p"] else 1)
            switches = (bool(given.get(name)) for name in ("attn_mask", "dropout_p", "enable_gqa"))
            kernels.append((self.trace.autocast, query.dtype, query.size(symbols)[-1], *switches))
        if not kernels:
            return None
        return Attention(mask_bytes_per_sample=masks, score_bytes_per_sample=scores, arguments=repr(kernels))

    def _function_bytes(self, stage: Stage) -> int:
        """The bytes of the frozen weights that a custom Function reads, itself or through a view."""
        values = self.trace.values
        read = {s for node in stage.graph.nodes if node.function for name in node.reads for s in values[name].storages}
        frozen = stage.weights.keys() - self.trace.roots - stage.anchored
        return self._nbytes((name for name in frozen if values[name].storages & read), {})

    def cast_bytes(self) -> list[int]:
        """For each layer, the most that the copies of its weights take which autocast makes."""
        return [
            self._nbytes((name for name in stage.weights if self.trace.values[name].floating), {})
            if self.trace.autocast or any(node.autocast for node in stage.graph.nodes)
            else 0
            for stage in self.program.stages
        ]

    def forward_bytes(self, symbols: dict[str, int]) -> list[int]:
        """For each layer, the most that one row's values take at a time without gradients."""
        one_row = self.program.interface.with_rows(symbols, 1)
        hidden_bytes = partial(self._hidden_bytes, symbols=one_row)
        return [peak_bytes(self.trace, stage, one_row, hidden_bytes) for stage in self.program.stages]

    def describe(self, symbols: dict[str, int], unwanted: Iterable[str] = ()) -> list[dict[str, Any]]:
        """The fields of each Layer that follow from shapes."""
        one_row, unwanted = self.program.interface.with_rows(symbols, 1), set(unwanted)
        fed: set[str] = set()
        described = []
        for index, stage in enumerate(self.program.stages):
            floats = [n for n in stage.sends if (dtype := self.trace.values[n].dtype) and dtype.is_floating_point]
            described.append(
                {
                    "parameter_bytes": self._nbytes(stage.weights, {}),
                    "frozen_bytes": self._nbytes(stage.weights.keys() - self.trace.roots, {}),
                    "output_bytes_per_sample": self._nbytes(stage.sends, one_row),
                    "output_floats_per_sample": sum(math.prod(self.trace.values[n].size(one_row)) for n in floats),
                    "output_exact_bytes_per_sample": self._nbytes(set(stage.sends) - set(floats), one_row),
                    "input_bytes_per_sample": self._nbytes(set(stage.feeds) - fed, one_row),
                    "result_bytes_per_sample": self._nbytes(set(stage.results) - unwanted, one_row),
                    "computed_bytes_per_sample": self._computed_bytes(index, one_row),
                    "anchored_bytes": self._nbytes(stage.anchored, {}),
                    "function_bytes": self._function_bytes(stage),
                    "attention": self._attention(stage, one_row),
                }
            )
            fed.update(stage.feeds)
        return described

    def _summed(self, stage: Stage) -> list[Value]:
        """The outputs of the BatchNorms whose statistics replicas may sum."""
        nodes = stage.graph.nodes if self.program.sums_statistics else ()
        return [self.trace.values[node.name] for node in nodes if normalises_over_batch(node)]

    def statistics(self, stage: Stage, symbols: dict[str, int]) -> dict[str, Any]:
        """The fields of a Layer that price the sums of its BatchNorms: two numbers for each channel."""
        norms = self._summed(stage)
        nbytes = sum(2 * value.size(symbols)[1] * (8 if value.dtype == torch.float64 else 4) for value in norms)
        return {"batch_norms": len(norms), "statistics_bytes": nbytes}

    def summing_bytes(self, index: int, symbols: dict[str, int]) -> int:
        """What a BatchNorm's backward needs on replicas beyond torch's own: one more gradient, and in half precision
        four tensors in float32."""
        norms = self._summed(self.program.stages[index])
        return max((v.nbytes(symbols) * (8 if v.dtype and v.dtype.itemsize == 2 else 1) for v in norms), default=0)

    def shared_weights(self) -> tuple[SharedWeight, ...]:
        """The weights that several layers read, grouped by those layers."""
        users: dict[str, list[int]] = {}
        for index, stage in enumerate(self.program.stages):
            for name in stage.weights:
                users.setdefault(name, []).append(index)
        groups: dict[tuple[tuple[int, ...], bool], list[str]] = {}
        for name, layers in users.items():
            if len(layers) > 1:
                groups.setdefault((tuple(layers), name in self.trace.roots), []).append(name)
        return tuple(
            SharedWeight(
                name=self.trace.weights[names[0]], bytes=self._nbytes(names, {}), layers=layers, trainable=trains
            )
            for (layers, trains), names in groups.items()
        )

    def weight_bytes(self, index: int) -> int:
        """A layer's weights and their gradients."""
        weights = self.program.stages[index].weights
        return self._nbytes(weights, {}) + self._nbytes(weights.keys() & self.trace.roots, {})

    def estimated_bytes(self, index: int, symbols: dict[str, int], optimizer_state_ratio: float) -> int:
        """Enough to measure a layer: all its values with their gradients, and an optimizer step."""
        stage = self.program.stages[index]
        trainable = self._nbytes(stage.weights.keys() & self.trace.roots, {})
        values = self._nbytes(stage.receives, symbols) + self._computed_bytes(index, symbols)
        return int(self.weight_bytes(index) + trainable * (1 + optimizer_state_ratio) + 2 * values)

    def trial(
        self, index: int, batch: Batch, symbols: dict[str, int], read: Callable[[str], torch.Tensor], *, train: bool
    ) -> tuple[str, Callable[[], TrialLayer]]:
        """A key that identical layers share, and a maker of the layer for a worker to try.

        `symbols` are those of the batch's first micro-batch.
        """
        trace, stage = self.trace, self.program.stages[index]
        earlier = {node.name for node in stage.graph.nodes if self._first_layer[node.name] < index}
        own = [node for node in stage.graph.nodes if node.name not in earlier]
        free = free_names(own, stage.graph.outputs)
        timed = stage.model_copy(
            update={
                "graph": Graph(nodes=tuple(own), outputs=stage.graph.outputs),
                "weights": {name: name for name in free if name in stage.weights},
                "constants": (),
                "with_logits": None,
                "feeds": tuple(name for name in free if name not in stage.weights and name not in stage.receives),
            }
        )

        def layout(name: str) -> Any:
            if name not in trace.values or name in trace.sizes:
                return evaluate(self.program.sizes[name], symbols) if name in trace.sizes else None
            value = trace.values[name]
            return str(value.dtype), value.size(symbols), name in trace.roots or name in stage.differentiable

        def request() -> TrialLayer:
            given: Values = map_tensors(torch.Tensor.detach, {name: batch.feed(name, 0) for name in stage.feeds})
            given |= {name: trace.constants[name] for name in stage.constants}
            given |= {name: 1 for name in stage.receives if trace.values[name].shape is None}
            for name, key in stage.weights.items():
                if name not in trace.parameters and trace.values[name].nbytes({}) <= _GIVEN_BUFFER_BYTES:
                    given[name] = read(key).detach()
            absent = [name for name in (*stage.weights, *stage.receives) if name not in given]
            prepares = Graph(
                nodes=tuple(node for node in stage.graph.nodes if node.name in earlier),
                outputs=tuple(name for name in free if name in earlier and name not in stage.receives),
            )
            made_up: Any = {name: (trace.values[name].dtype, trace.values[name].size(symbols)) for name in absent}
            trainable = [name for name in stage.weights if name in trace.roots]
            return TrialLayer(timed, prepares, given, made_up, trainable, train, trace.autocast, current_settings())

        return _key(timed, [layout(name) for name in free], train, trace.autocast), request


def _key(stage: Stage, *context: Any) -> str:
    numbers = {name: str(i) for i, name in enumerate([*stage.graph.inputs, *(node.name for node in stage.graph.nodes)])}

    nodes = [
        (repr(n.function or n.op), renamed([n.args, list(n.kwargs.items())], numbers), n.grad, n.autocast)
        for n in stage.graph.nodes
    ]
    text = json.dumps([nodes, [numbers[name] for name in stage.graph.outputs], context, repr(current_settings())])
    return hashlib.sha256(text.encode()).hexdigest()


def _needs_one_device(node: Node) -> bool:
    """BatchNorm counts even in eval mode, since training may follow; a sparse gradient would be summed densely."""
    return "batch_norm" in base_name(node) or bool(named_arguments(node).get("sparse"))


def offered_layers(
    captured: Captured, unwanted: Collection[str], form: GraphRewrite, *, trains: bool
) -> tuple[Layers, list[Layer]]:
    """The layers that the solver may arrange. Until it is measured, a layer is taken to save all that it computes."""
    chain = captured.chain if form == GraphRewrite() else in_form(captured.chain.division, captured.symbols, form)
    layers = Layers(chain, [cut.position for cut in chain.cuts]).without(unwanted)
    anchors = [None, *(cut.anchor for cut in chain.cuts)]
    described = layers.describe(captured.symbols, unwanted)
    return layers, [
        Layer(
            name=name,
            anchor=anchor,
            saved_bytes_per_sample=fields["computed_bytes_per_sample"] if trains else 0,
            replicable=not stage.weights.keys() & set(stage.overwrites)
            and not (trains and any(map(_needs_one_device, stage.graph.nodes))),
            **fields,
            **layers.statistics(stage, captured.symbols),
        )
        for name, anchor, fields, stage in zip(
            chain.layer_names(), anchors, described, layers.program.stages, strict=True
        )
    ]
