"""Works out once what an export meets again and again, as it does in each of a model's like blocks.

Nearly all of an export's time goes to deriving the sizes and strides of each operator's results from symbolic ones.
Those, and the guards that come with them, follow from the operator, its plain arguments and what is known of its
tensors. So a call that repeats an earlier one in all of these gets its node, and stand-ins like the earlier results.
The model's Python still runs in full, so blocks may differ in any way.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from planner.program import torch_internals
from planner.program.torch_internals import FakeTemplate, original_expression, storage_id

_PLAIN = frozenset(
    {bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format},
)
_UNREPEATABLE = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view)
_LIKE_INPUTS = 8
"""So many inputs of one shape are taken for the layers of a cache."""


class _Unusual(Exception):
    """A call has something that its description would not tell."""


class _Result(NamedTuple):
    """One tensor that an operator gave. It is `same` as its first argument, a `view` of that, or `new`."""

    kind: Literal["same", "view", "new"]
    template: FakeTemplate
    requires_grad: bool


class _Results(NamedTuple):
    """All that an operator gave: one tensor, or several in a `container`."""

    container: type | None
    tensors: list[_Result]


class _Link(torch.autograd.Function):
    """Ties a new stand-in into autograd's graph, in the place of an operator's own backward."""

    @staticmethod
    def forward(ctx: Any, repeats: RepeatedOperators, made: list[Tensor], *_: Tensor) -> Tensor:
        ctx.repeats = repeats
        return made.pop()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.repeats.differentiated = True
        raise RuntimeError("A repeated operator has no backward.")


def is_link(function: Any) -> bool:
    """Whether a Function in autograd's graph only stands for a repeated operator."""
    return function is _Link


@functools.lru_cache(maxsize=4096)
def _node_name(operator: Any) -> str | None:
    """The name of an operator's nodes, if its calls may be repeated."""
    if not torch_internals.is_operator(operator) or operator.namespace != "aten":
        return None
    name = operator.overloadpacket.__name__
    unrepeatable = torch_internals.schema(operator).is_mutable or any(tag in operator.tags for tag in _UNREPEATABLE)
    return None if unrepeatable or name.startswith(("lift", "__")) else name


def _size(size: int | torch.SymInt) -> Any:
    if isinstance(size, int):
        return size
    if not size.node.has_hint():  # Only the data tells it.
        raise _Unusual
    return original_expression(size)


def _layout(tensor: Any) -> tuple[Any, ...]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise _Unusual
    sizes = tuple(map(_size, (*tensor.shape, *tensor.stride(), tensor.storage_offset())))
    return sizes, tensor.dtype, tensor.fake_device, tensor.requires_grad, tensor.is_inference()


class RepeatedOperators:
    """Remembers the results of the operators of one export."""

    def __init__(self) -> None:
        self._known: dict[Any, _Results | None] = {}
        self.differentiated = False
        """The forward has run a backward through a repeated operator, so the export is void."""

    def reused(self) -> AbstractContextManager[Any]:
        """A context for the traced forward."""
        return torch_internals.around_traced_operators(self._record)

    def _record(self, plain: Callable[[], Any], tracer: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (name := _node_name(operator)) is None:
            return plain()
        nodes: dict[int, Any] = {}
        tensors: list[Tensor] = []

        def described(value: Any) -> Any:
            if (cls := type(value)) in _PLAIN:
                return cls, value
            if cls is torch.SymInt:
                return cls, _size(value)
            if isinstance(value, (list, tuple)):
                return tuple(map(described, value))
            if not isinstance(value, Tensor) or (node := torch_internals.node_of_tensor(tracer, value)) is None:
                raise _Unusual
            if (constant := torch_internals.has_known_values(tracer, value)) and value.numel():  # A new cache is empty.
                raise _Unusual
            nodes[id(value)] = node
            tensors.append(value)
            return _layout(value), constant

        def encoded(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return list(map(encoded, value))
            if type(value) is torch.SymInt:
                return torch_internals.node_of_size(tracer, value)
            return nodes.get(id(value), value)

        key: Any = None
        with torch_internals.without_function_modes():
            with suppress(_Unusual):
                key = operator, described(args), described([*kwargs.items()]), torch_internals.dispatch_state()
            if known := self._known.get(key):
                given = tuple(map(encoded, args)), {each: encoded(value) for each, value in kwargs.items()}
                return self._repeat(known, tracer, tracer.create_node("call_function", operator, *given, name), tensors)
        if key is None or key in self._known or not tensors:
            return plain()
        sizes: Any = tensors[0].fake_mode.shape_env.var_to_range  # type: ignore[attr-defined]
        symbols, result = len(sizes), plain()
        with torch_internals.without_function_modes():
            try:  # A new symbol is a number that only the data tells, and the next call's would be another.
                self._known[key] = _results(tracer, result, tensors) if len(sizes) == symbols else None
            except _Unusual:
                self._known[key] = None
        return result

    def _repeat(self, known: _Results, tracer: Any, node: Any, arguments: Sequence[Tensor]) -> Any:
        made, copy = [], None
        for kind, template, requires_grad in known.tensors:
            if kind == "same":
                tensor, copy = arguments[0], template.copy_of(arguments[0])
            elif kind == "view":
                tensor, copy = template.view(arguments[0])
            else:
                tensor, copy = template.new()
                if requires_grad:
                    tensor = torch_internals.with_backward(_Link, self, [tensor], *arguments)
            made.append(tensor)
        result = known.container(made) if known.container else made[0]
        torch_internals.track_result(tracer, node, result, None if known.container else copy)
        return result


def _results(tracer: Any, result: Any, arguments: Sequence[Tensor]) -> _Results:
    """Describe what an operator gave for these tensors."""
    container = type(result) if type(result) in (tuple, list) else None
    first, others = arguments[0], set(map(storage_id, arguments[1:]))
    found = []
    for tensor in result if container else [result]:
        if not isinstance(tensor, Tensor) or torch_internals.node_of_tensor(tracer, tensor) is None:
            raise _Unusual
        if torch_internals.has_known_values(tracer, tensor):
            raise _Unusual
        sizes, dtype, device, requires_grad, _ = _layout(tensor)
        kind: Any = "same" if tensor is first else "view" if storage_id(tensor) == storage_id(first) else "new"
        if kind == "view":
            usual = (
                torch_internals.view_base(tensor) is not None and (dtype, device, requires_grad) == _layout(first)[1:4]
            )
        else:
            usual = kind == "same" or (sizes[-1] == 0 and (tensor.grad_fn is not None) == requires_grad)
        if not usual or storage_id(tensor) in others:
            raise _Unusual
        others |= {storage_id(tensor)} if kind == "new" else set()
        found.append(_Result(kind, FakeTemplate(tensor), requires_grad))
    return _Results(container, found)


def shared_symbols(inputs: Sequence[Tensor]) -> AbstractContextManager[Any]:
    """A context for an export in which the layers of a cache have the same symbols, which become guards.

    With symbols of its own, no layer would repeat another.
    """

    def kind(tensor: Tensor) -> object:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    layers = [each for each in inputs if each.dim() > 2 and each.layout == torch.strided and not each.requires_grad]
    counts = Counter(map(kind, () if torch.is_grad_enabled() else layers))
    alike = {id(each): kind(each) for each in layers if counts[kind(each)] >= _LIKE_INPUTS}
    templates: dict[object, FakeTemplate] = {}

    def stand_in(plain: Callable[[], Any], tensor: Any) -> Any:
        if (own := alike.get(id(tensor))) in templates:
            return templates[own].new()[0]
        fake = plain()
        if own is not None:
            templates[own] = FakeTemplate(fake)
        return fake

    return torch_internals.around_fake_inputs(stand_in)
