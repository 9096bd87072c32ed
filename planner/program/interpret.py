"""Runs a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, Callable, List, NamedTuple, Tuple

import torch

from planner.errors import ConfigError
from planner.program.bindings import quickest
from planner.program.functions import load_function
from planner.program.graph import Graph, Node, decode_argument
from planner.program.model import Stage
from planner.program.operators import MayImport, anything, resolve
from planner.program.simplify import simplified
from planner.program.steps import Ref, Step, refs_in
from planner.program.tagged import torch_value

_MASK = 2**64 - 1
_DRAWS = 0
"""The slot of a run's `Draws`."""
_Call = Tuple[Callable[..., Any], Callable[[List[Any]], Any], int, List[int]]
"""A function, what picks its arguments from the slots, the slot of its result, and the slots to empty after it."""


class Draws(NamedTuple):
    """What the random values of a run depend on."""

    seed: int
    microbatch: int
    seeds: tuple[int, ...] = ()
    """In the place of `seed`, that of each of several calls that are merged."""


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

    def __init__(
        self, graph: Graph, device: torch.device, may_import: MayImport = anything, *, stage: Stage | None = None
    ) -> None:
        """The graph of a `stage` calls its operators by their quickest bindings, and is simplified when it first runs.

        Its weights must keep the numbers of dimensions that they have then.
        """
        self.graph, self.device, self._stage = graph, device, stage
        if len({node.name for node in graph.nodes} - set(graph.inputs)) != len(graph.nodes):
            raise ConfigError("A program makes a value twice, or after it is read. Emit the program again.")
        self._steps = list(_load_steps(graph, device, may_import, quick=stage is not None))
        self._routine: _Routine | None = None

    def _prepared(self, inputs: Mapping[str, Any]) -> _Routine:
        if self._routine is None:
            steps = self._steps
            if self._stage is not None:
                ranks = {name: inputs[name].ndim for name in self.graph.inputs if name in self._stage.weights}
                steps = simplified(steps, self._stage, self.device, ranks)
            self._routine = _Routine(steps, self.graph, self.device)
        return self._routine

    def steps(self, weights: Mapping[str, Any]) -> list[Step]:
        """The steps that a run with these weights takes."""
        return self._prepared(weights).steps

    def run(
        self,
        inputs: Mapping[str, Any],
        draws: Draws | None = None,
        operators: Mapping[str, Callable[..., Any]] | None = None,
    ) -> dict[str, Any]:
        """Compute the outputs. `operators` replace some steps'; without `draws`, the generator is used as it stands."""
        return self._prepared(inputs).run(inputs, draws, operators)


class _Routine:
    """Steps, ready to run. Values and constants lie in one list of slots, from which a step picks its arguments in a
    single call. That leaves next to nothing for generated code to gain."""

    def __init__(self, steps: list[Step], graph: Graph, device: torch.device) -> None:
        self.steps, self._inputs, self._device = steps, graph.inputs, device
        self._slots: list[Any] = [None] * (1 + len(graph.inputs))
        """What a run starts from: room for the draws and the inputs, and then constants and room for values."""
        self._slot_of = {name: slot for slot, name in enumerate(graph.inputs, 1)}
        self._calls: list[_Call] = []
        self._nodes: dict[int, Node] = {}
        """The node that fills each slot."""
        self._position_of: dict[str, tuple[int, Step]] = {}
        self._regions: list[tuple[int, bool, str | None]] = []
        """For each run of calls with the same modes: where it ends, its grad mode and its autocast."""
        self._last_read: dict[int, list[int]] = {}
        """For each value's slot, those that are emptied after the last call that reads it."""
        for step in steps:
            self._lay_out(step)
        self._outputs = [(name, self._slot_of[name]) for name in graph.outputs]
        kept = {slot for _, slot in self._outputs}
        for slot, emptied in self._last_read.items():
            if slot not in kept:
                emptied.append(slot)

    def _lay_out(self, step: Step) -> None:
        node = step.node
        if node.draw is not None:
            self._add_call(partial(_seed, self._device, node), [_DRAWS], node)
        arguments = [*step.args, *_varying(step.kwargs).values()] if step.kwargs else step.args
        read = [self._slot_for(argument, node) for argument in arguments]
        self._position_of[step.name] = len(self._calls), step
        self._slot_of[step.name] = self._add_call(_with_keywords(step.function, step.kwargs), read, node)
        if self._regions and self._regions[-1][1:] == (node.grad, node.autocast):
            self._regions.pop()
        self._regions.append((len(self._calls), node.grad, node.autocast))

    def _slot_for(self, argument: Any, node: Node) -> int:
        if type(argument) is Ref:
            return self._slot_of[argument]
        if type(argument) is list and refs_in(argument):
            return self._add_call(_listed, [self._slot_for(item, node) for item in argument], node)
        self._slots.append(argument)
        return len(self._slots) - 1

    def _add_call(self, function: Callable[..., Any], read: list[int], node: Node) -> int:
        """Have a function called with what is in these slots. Returns the slot of its result."""
        result = len(self._slots)
        emptied: list[int] = []
        self._slots.append(None)
        self._nodes[result], self._last_read[result] = node, emptied
        for slot in read:
            if slot in self._last_read:
                self._last_read[slot] = emptied
        # With fewer than two items, `itemgetter` gives no sequence.
        pick = itemgetter(*read) if len(read) > 1 else itemgetter(slice(read[0], read[0] + 1) if read else slice(0))
        self._calls.append((function, pick, result, emptied))
        return result

    def run(
        self, inputs: Mapping[str, Any], draws: Draws | None, operators: Mapping[str, Callable[..., Any]] | None
    ) -> dict[str, Any]:
        """As `Interpreter.run`."""
        slots, calls = self._slots.copy(), self._replaced(operators) if operators else self._calls
        slots[: 1 + len(self._inputs)] = draws, *map(inputs.__getitem__, self._inputs)
        start = result = 0
        try:
            for end, grad, dtype in self._regions:
                result = calls[start][2]
                with nullcontext() if grad else torch.no_grad(), autocast(self._device, dtype):
                    for function, pick, result, emptied in calls[start:end]:
                        slots[result] = function(*pick(slots))
                        for slot in emptied:
                            slots[slot] = None
                start = end
        except Exception as error:
            error.planner_node = self._nodes[result]  # type: ignore[attr-defined]
            raise
        return {name: slots[slot] for name, slot in self._outputs}

    def _replaced(self, operators: Mapping[str, Callable[..., Any]]) -> list[_Call]:
        calls = self._calls.copy()
        for name in operators.keys() & self._position_of.keys():
            position, step = self._position_of[name]
            _, pick, result, emptied = calls[position]
            calls[position] = _with_keywords(operators[name], step.kwargs), pick, result, emptied
        return calls


def _load_steps(graph: Graph, device: torch.device, may_import: MayImport, *, quick: bool) -> Iterator[Step]:
    operators: dict[tuple[str, str | None], Callable[..., Any]] = {}
    for node in graph.nodes:
        args, *values = decode_argument([node.args, *node.kwargs.values()], device, Ref)
        kwargs = dict(zip(node.kwargs, values))
        if node.function:
            yield Step(node.name, "", load_node(node, device, may_import), args, kwargs, node)
            continue
        if (function := operators.get(key := (node.op, node.package))) is None:
            function = operators[key] = resolve(node, may_import)
        if quick:
            function = quickest(node.op, function, args, kwargs)
        yield Step(node.name, node.op, function, args, kwargs, node)


def _listed(*items: Any) -> list[Any]:
    return list(items)


def _varying(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that have values in them."""
    return {key: value for key, value in kwargs.items() if refs_in([value])}


def _with_keywords(function: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """A function with its constant keyword arguments given. It takes the varying ones last, by position."""
    if not kwargs:
        return function
    if not (keys := list(_varying(kwargs))):
        return partial(function, **kwargs)
    return lambda *args: function(*args[: -len(keys)], **{**kwargs, **dict(zip(keys, args[-len(keys) :]))})


def _seed(device: torch.device, node: Node, draws: Draws | None) -> None:
    if draws is None:
        return
    own = draws.seeds[node.call] if draws.seeds else draws.seed
    seed = _mix(own, 0 if node.shared_draw else draws.microbatch, node.draw or 0)
    if device.type in ("cpu", "meta"):
        torch.default_generator.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:  # A kind of device that has no such generators raises, and does not go unseeded.
        getattr(torch, device.type).default_generators[device.index or 0].manual_seed(seed)


def load_node(node: Node, device: torch.device, may_import: MayImport = anything) -> Callable[..., Any]:
    """What to call with a node's arguments."""
    if node.function is None:
        return resolve(node, may_import)
    return load_function(node.function, device, may_import, lambda graph: Interpreter(graph, device, may_import).run)


def failed_node(error: BaseException) -> Node | None:
    """The node at which an interpreter raised `error`."""
    return getattr(error, "planner_node", None)
