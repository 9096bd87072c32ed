"""The capture of one piece, and where its layers fall in a plan for the whole model."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import nn

from planner.capture.call import ModuleCall, weights_of
from planner.capture.capture import Captured
from planner.capture.cuts import Chain
from planner.capture.memory import size_bytes
from planner.capture.trace import Trace
from planner.errors import CaptureError
from planner.frontend.guarded_graph import GuardedGraph
from planner.profiling.layers import Layers
from planner.program.graph import Node
from planner.program.torch_internals import unhandled
from planner.spec.plan import Plan
from planner.spec.profile import GraphRewrite, Profile

SMALL_PIECE = 1 / 8
"""A module with no larger share of the weights is seldom worth cutting."""
_KNOWN_SIZES = 64


def weight_bytes(module: nn.Module) -> int:
    """The size of a module's parameters."""
    with unhandled():
        return size_bytes(p for p in module.parameters() if not isinstance(p, nn.UninitializedParameter))


def anchors_of(model: nn.Module) -> dict[str, str]:
    """For each name of a parameter, in the model's order, the anchor of its first use under that name."""
    keys, counts, anchors = dict[int, str](), Counter[str](), {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        counts[key := keys.setdefault(id(parameter), name)] += 1
        anchors[name] = f"{key}#{counts[key]}"
    return anchors


def path_of(model: nn.Module, module: nn.Module) -> str:
    """A module's name in the model."""
    return next((path for path, each in model.named_modules() if each is module), "")


def _within(captured: Captured, keys: Mapping[str, str], path: str) -> Captured:
    """A capture of a module, with the names that its weights and sub-modules have in the model.

    Its random operators are numbered by themselves, so that its captures with and without gradients draw alike.
    """
    division, draws = captured.chain.division, itertools.count()
    numbers = {node.name: next(draws) for node in division.trace.nodes if node.draw is not None}

    def moved(nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(n.replace(module=f"{path}.{n.module}".strip("."), draw=numbers.get(n.name)) for n in nodes)

    weights = {name: keys[key] for name, key in division.trace.weights.items()}
    trace = replace(division.trace, nodes=moved(division.trace.nodes), weights=weights)
    early = {name: keys[key] for name, key in division.program.prologue_weights.items()}
    program = division.program.model_copy(update={"prologue_weights": early})
    division = replace(division, trace=trace, program=program, body=moved(division.body))
    return replace(captured, chain=Chain(division, captured.symbols))


def _refuse_shared_memory(trace: Trace, results: Iterable[str]) -> None:
    """A worker's results have memory of their own, so a write to one would not show in the other."""
    storages = [trace.values[name].storages for name in {*results, *set(trace.outputs) - {*trace.interface.inputs}}]
    inputs = frozenset().union(*(trace.values[name].storages for name in trace.interface.inputs))
    outputs = [trace.values[name].storages for name in set(trace.outputs) - {*trace.interface.inputs}]
    if any(own & inputs for own in storages) or any(a & b for a, b in itertools.combinations(outputs, 2)):
        raise CaptureError("It returns a view of an argument, or of another of its outputs.")


class PieceGraph(GuardedGraph):
    """A capture that was made of a module alone, and that runs as a part of the model."""

    def __init__(
        self, number: int, call: ModuleCall, captured: Captured, read: Callable[[str], torch.Tensor], model: nn.Module
    ) -> None:
        self.module, self.own_trace = call.model, captured.chain.trace
        """The trace has the names that hold within the module."""
        _refuse_shared_memory(self.own_trace, captured.chain.division.program.results)
        path, keys = path_of(model, self.module), {id(tensor): key for key, tensor in weights_of(model).items()}
        within = {name: keys[id(tensor)] for name, tensor in weights_of(self.module).items()}
        super().__init__(number, call, _within(captured, within, path), read)
        if weight_bytes(self.module) <= SMALL_PIECE * weight_bytes(model):
            self.chain.keep_cheapest(captured.symbols)
        # A cache may pass through every piece, which must not each keep a copy of it.
        self.example = {name: self.example[name] for name in self.whole.stages[0].feeds}
        self.call = replace(self.call, tensors=[])
        anchors, names = anchors_of(model), [f"{path}.{name}".lstrip(".") for name, _ in self.module.named_parameters()]
        self._first_uses = dict(anchors[name].rsplit("#", 1) for name in names)
        earlier = itertools.takewhile(
            lambda item: item[1] is not self.module, model.named_modules(remove_duplicate=False)
        )
        own = (f"{at}.{name}".lstrip(".") for at, each in earlier for name, _ in each.named_parameters(recurse=False))
        self._before = [anchors[name] for name in own][::-1]
        """The anchors of the parameters that the model lists before this module, the nearest first."""
        self.trainable_bytes = sum(self.trace.values[n].nbytes({}) for n in self.trace.roots & self.trace.parameters)
        self._sizes = functools.lru_cache(_KNOWN_SIZES)(self._held_bytes)
        self._devices: tuple[Plan, set[str]] | None = None

    def anchor_in_model(self, anchor: str) -> str:
        """An anchor of this capture, as one of a capture of the model. There a tied weight has been used before."""
        key, _, count = anchor.rpartition("#")
        return f"{key}#{int(count) + int(self._first_uses.get(key.partition('[')[0], 1)) - 1}"

    def _chain(self, form: GraphRewrite) -> Chain:
        return super()._chain(GraphRewrite(split={key: rows for key, rows in form.split.items() if key in self.keys}))

    def _positions(self, profile: Profile) -> list[int]:
        """A piece has the layers that begin with its parameters. What it does before those, or without any, belongs
        to the layer before."""
        chain = self._chain(profile.form)
        own = {self.anchor_in_model(anchor): anchor for anchor in chain.anchors}
        places = {layer.anchor: index for index, layer in enumerate(profile.layers)}
        known = [places[anchor] for anchor in own if anchor in places]
        first = min(known) if known else next((places[anchor] for anchor in self._before if anchor in places), 0)
        positions = chain.positions([own.get(layer.anchor or "") for layer in profile.layers[1:]])
        passed = first - 1 if known else first
        return [0 if index < passed else position for index, position in enumerate(positions)]

    def devices(self, plan: Plan) -> set[str]:
        """The devices that run it."""
        if self._devices is None or self._devices[0] is not plan:
            bounds = [0, *self._positions(plan.profile), len(self._chain(plan.profile.form).nodes)]
            own = (stage for stage in plan.stages if bounds[stage.layers[0]] < bounds[stage.layers[1]])
            self._devices = plan, {device for stage in own for device in stage.devices}
        return self._devices[1]

    def held_bytes(self, symbols: dict[str, int]) -> float:
        """The most that a call of these sizes holds for its backward: all that it computes."""
        return self._sizes(tuple(symbols.items()))

    def _held_bytes(self, items: tuple[tuple[str, int], ...]) -> float:
        [layer] = self._as_one_layer.describe(symbols := dict(items))
        scores = layer["attention"].score_bytes_per_sample if layer["attention"] else 0
        return max((layer["computed_bytes_per_sample"] + scores) * self.whole.interface.rows(symbols), 1)

    @functools.cached_property
    def _as_one_layer(self) -> Layers:
        return Layers(self.chain, [])

    def microbatch_size(self, symbols: dict[str, int], wanted: int, asked: int | None) -> int:
        """The nearest size to the `wanted` one in which a call can run, if the user has `asked` for this size."""
        interface = self.whole.interface
        size, rows = (
            max(self.whole.required_size(symbols, asked) or wanted, interface.least_rows),
            interface.rows(symbols),
        )
        while size < rows and not all(interface.admits(symbols, n) for n in set(interface.split(symbols, size))):
            size *= 2
        return min(size, rows)

    def reached_from(self, results: Iterable[str]) -> set[str]:
        """The values to which the gradients of these results flow."""
        differentiable = self.chain.division.differentiable
        return self.trace.ancestors(results, differentiable) & differentiable
