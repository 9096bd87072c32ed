"""Runs a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from planner.errors import ConfigError
from planner.program.functions import load_function
from planner.program.graph import Graph, Node, decode_argument, references
from planner.program.operators import MayImport, anything, resolve
from planner.program.tagged import torch_value

_MASK = 2**64 - 1


class Draws(NamedTuple):
    """What the random values of a run depend on."""

    seed: int
    microbatch: int
    seeds: tuple[int, ...] = ()
    """In the place of `seed`, that of each of several calls that are merged."""


class _Step(NamedTuple):
    node: Node
    function: Callable[..., Any]
    args: list[Any]
    direct: list[tuple[int, str]]
    """Arguments that are one value each."""
    nested: list[int]
    """Arguments that are lists with values in them."""
    kwargs: dict[str, Any] | None
    """The keyword arguments, or None where they hold values."""
    plain: bool
    last_reads: list[str]


def autocast(device: torch.device, dtype: str | None) -> AbstractContextManager[Any]:
    """A context that autocasts to `dtype`, which is a name, `off`, or None for no change."""
    if dtype is None or device.type == "meta":
        return nullcontext()
    if dtype == "off":
        return torch.autocast(device.type, enabled=False)
    # An older torch caches a weight's cast even under `no_grad`, and a later use of that weight gets no gradient.
    if device.type == "cpu" and dtype == "float32":  # The CPU's kernels can, but its constructor would switch it off.
        region = torch.autocast("cpu", cache_enabled=False)
        region.fast_dtype = torch.float32
        return region
    return torch.autocast(device.type, dtype=torch_value("dtype", dtype), cache_enabled=False)


def _mix(*numbers: int) -> int:
    """SplitMix64, so that neighbouring seeds give unrelated streams."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state >> 1


class Interpreter:
    """A graph with its operators looked up and its constant arguments decoded, for one device."""

    def __init__(self, graph: Graph, device: torch.device, may_import: MayImport = anything) -> None:
        self.graph, self.device = graph, device
        if len({node.name for node in graph.nodes} - set(graph.inputs)) != len(graph.nodes):
            raise ConfigError("A program makes a value twice, or after it is read. Emit the program again.")
        needed = set(graph.outputs)
        self._steps: list[_Step] = []
        for node in reversed(graph.nodes):
            last_reads = [name for name in (node.name, *node.reads) if name not in needed]
            needed.update(last_reads)
            self._steps.append(self._prepare(node, may_import, last_reads))
        self._steps.reverse()

    def _prepare(self, node: Node, may_import: MayImport, last_reads: list[str]) -> _Step:
        args = decode_argument(node.args, self.device, lambda name: None)
        kwargs = {key: decode_argument(value, self.device, lambda name: None) for key, value in node.kwargs.items()}
        holding = [index for index, argument in enumerate(node.args) if any(references(argument))]
        return _Step(
            node,
            load_node(node, self.device, may_import),
            args,
            direct=[(index, node.args[index]["ref"]) for index in holding if isinstance(node.args[index], dict)],
            nested=[index for index in holding if not isinstance(node.args[index], dict)],
            kwargs=None if any(references(list(node.kwargs.values()))) else kwargs,
            plain=node.grad and node.autocast is None,
            last_reads=last_reads,
        )

    def functions(self) -> list[tuple[Node, Callable[..., Any]]]:
        """Each node, with what it calls."""
        return [(step.node, step.function) for step in self._steps]

    def run(
        self,
        inputs: Mapping[str, Any],
        draws: Draws | None = None,
        operators: Mapping[str, Callable[..., Any]] | None = None,
    ) -> dict[str, Any]:
        """Compute the outputs. `operators` replace some nodes'; without `draws`, the generator is used as it stands."""
        values = {name: inputs[name] for name in self.graph.inputs}
        for node, function, template, direct, nested, kwargs, plain, last_reads in self._steps:
            args = template.copy()
            function = operators.get(node.name, function) if operators else function
            for index, name in direct:
                args[index] = values[name]
            for index in nested:
                args[index] = decode_argument(node.args[index], self.device, values.__getitem__)
            if kwargs is None:
                kwargs = {k: decode_argument(v, self.device, values.__getitem__) for k, v in node.kwargs.items()}
            try:
                if draws is not None and node.draw is not None:
                    seed = draws.seeds[node.call] if draws.seeds else draws.seed
                    self._seed(_mix(seed, 0 if node.shared_draw else draws.microbatch, node.draw))
                if plain:
                    values[node.name] = function(*args, **kwargs)
                else:
                    with nullcontext() if node.grad else torch.no_grad(), autocast(self.device, node.autocast):
                        values[node.name] = function(*args, **kwargs)
            except Exception as error:
                error.planner_node = node  # type: ignore[attr-defined]
                raise
            for name in last_reads:
                del values[name]
        return {name: values[name] for name in self.graph.outputs}

    def _seed(self, seed: int) -> None:
        if self.device.type in ("cpu", "meta"):
            torch.default_generator.manual_seed(seed)
        else:  # A kind of device that has no such generators raises, and does not go unseeded.
            getattr(torch, self.device.type).default_generators[self.device.index or 0].manual_seed(seed)


def load_node(node: Node, device: torch.device, may_import: MayImport = anything) -> Callable[..., Any]:
    """What to call with a node's arguments."""
    if node.function is None:
        return resolve(node, may_import)
    return load_function(node.function, device, may_import, lambda graph: Interpreter(graph, device, may_import).run)


def failed_node(error: BaseException) -> Node | None:
    """The node at which an interpreter raised `error`."""
    return getattr(error, "planner_node", None)
