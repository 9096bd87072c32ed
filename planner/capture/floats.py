"""Captures a computed number for an operator that takes only a plain float, as in `noise.uniform_(-bound, bound)`.

Export stops there. So the operator is traced with a placeholder, and the trace gets the real number in its place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from planner import patches
from planner.capture import tree
from planner.capture.functions.intercept import Interceptor
from planner.capture.trace import Value
from planner.errors import CaptureError
from planner.program.graph import Node, ref

_TAKING_FLOATS = frozenset(
    {"uniform_", "normal_", "log_normal_", "cauchy_", "exponential_", "geometric_"}
    | {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "batch_norm", "instance_norm"}
)
"""Functions that hand their floats to one operator as they are, and whose shapes do not depend on them."""
_FIRST, _STEP = 0.5772156649015329, 2**-30
"""Placeholders rise, as bounds must, and are valid rates."""


class FloatArguments(TorchFunctionMode):
    """Fills `tensors` with the true value of each placeholder."""

    def __init__(self, functions: Interceptor) -> None:
        super().__init__()
        self._functions = functions
        self.tensors: dict[float, torch.Tensor] = {}

    def _placeholder(self, argument: Any) -> Any:
        if isinstance(argument, torch.SymFloat):
            argument = tree.as_tensor(argument)
        if not torch.is_tensor(argument) or argument.dim() or argument.requires_grad:
            return argument
        self.tensors[placeholder := _FIRST + len(self.tensors) * _STEP] = argument.to(torch.float64, copy=True)
        return placeholder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _TAKING_FLOATS and args and not self._functions.tracing:
            args = (args[0], *map(self._placeholder, args[1:]))
            kwargs = {name: self._placeholder(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def counts_as_floats() -> AbstractContextManager[Any]:
    """A context in which BatchNorm without a momentum can be exported."""

    def as_float(value: Any) -> Any:
        return value.double().item() if torch.is_tensor(value) else float(value)

    reason = "BatchNorm converts its count of batches, and Python insists that `float` gives a real number."
    return patches.replace(torch.nn.modules.batchnorm, "float", as_float, "thread", reason)


def with_true_floats(
    nodes: Sequence[Node], tensors: Mapping[float, str], values: dict[str, Value]
) -> tuple[list[Node], frozenset[str]]:
    """The nodes with a reading of its tensor for each placeholder, and the names of those, which `values` gains."""
    made: list[Node] = []
    readings: dict[float, str] = {}

    def true(node: Node, argument: Any) -> Any:
        if type(argument) is not float or argument not in tensors:
            return argument
        name = readings[argument] = f"{node.name}_float_{len(made)}_"
        made.append(Node(name=name, op="aten.item.default", args=(ref(tensors[argument]),), module=node.module))
        values[name] = Value(source=values[node.name].source)
        return ref(name)

    for node in nodes:
        count, args = len(made), tuple(true(node, each) for each in node.args)
        kwargs = {key: true(node, each) for key, each in node.kwargs.items()}
        made.append(node.replace(args=args, kwargs=kwargs) if len(made) > count else node)
    for name in (name for placeholder, name in tensors.items() if placeholder not in readings):
        raise CaptureError(
            f"The code at {values[name].source} hands a computed number to a function that planner cannot follow. "
            "Pass a plain number, or compute with it as a tensor."
        )
    return made, frozenset(readings.values())
