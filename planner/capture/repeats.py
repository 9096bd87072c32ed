"""Works out once what an export meets again and again, as it does in each of a model's like blocks.

Nearly all of an export's time goes to deriving the sizes and strides of each operator's results from symbolic ones.
Those, and the guards that come with them, follow from the operator, its plain arguments and what is known of its
tensors. So a call that repeats an earlier one in all of these gets its node, and stand-ins like the earlier results.
A call of one of torch's functions that repeats an earlier one in the same way gets that one's operators, and does not
pass through torch at all. The model's Python still runs in full, so blocks may differ in any way.
"""

from __future__ import annotations

import functools
import itertools
import operator as python_operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from planner.capture.source import note_line
from planner.program import torch_internals
from planner.program.torch_internals import FakeTemplate, original_expression, storage_id

_PLAIN = frozenset(
    {bool, int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPILED = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_IN_PYTHON = ("torch.nn.functional", "torch.functional", *torch_internals.FUNCTION_MODULES)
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


class _Step(NamedTuple):
    """One call of an operator, with its results."""

    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: _Results


@dataclass(frozen=True)
class _Numbered:
    """Stands for a tensor in a `_Recipe`: first come the function's arguments, and then the results of each step."""

    number: int


class _Recipe(NamedTuple):
    """The operators that a function came to, and what it returned."""

    steps: list[_Step]
    result: Any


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


@functools.lru_cache(maxsize=4096)
def _is_factory(operator: Any) -> bool:
    """Whether an operator is like `zeros_like`, whose function returns a copy without a node if its result is held."""
    return any(argument.name == "pin_memory" for argument in torch_internals.schema(operator).arguments)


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


def _described(tracer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    """All that a call's outcome depends on beside its callee, and its tensors. Raises `_Unusual`."""
    tensors: list[Tensor] = []
    numbers: dict[int, int] = {}

    def described(value: Any) -> Any:
        if (cls := type(value)) in _PLAIN:
            return cls, value
        if cls is float:
            return value.hex()  # -0.0 equals 0.0.
        if cls is torch.SymInt:
            return cls, _size(value)
        if cls in (list, tuple, torch.Size):
            return cls, *map(described, value)
        if cls is slice:
            return cls, *map(described, (value.start, value.stop, value.step))
        if not isinstance(value, Tensor) or torch_internals.node_of_tensor(tracer, value) is None:
            raise _Unusual
        if (constant := torch_internals.has_known_values(tracer, value)) and value.numel():  # A new cache is empty.
            raise _Unusual
        tensors.append(value)
        return _layout(value), constant, numbers.setdefault(id(value), len(tensors))

    return (described(args), described([*kwargs.items()]), torch_internals.dispatch_state()), tensors


def _mapped(value: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    """Nested arguments, with `function(each)` for each instance of a class."""
    if isinstance(value, cls):
        return function(value)
    if type(value) is dict:
        return {name: _mapped(each, cls, function) for name, each in value.items()}
    return type(value)([_mapped(each, cls, function) for each in value]) if type(value) in (list, tuple) else value


def _tensors_of(result: Any) -> Sequence[Any]:
    return result if type(result) in (tuple, list) else [result]


def _is_torchs_own(function: Any) -> bool:
    """Whether a function is torch's, and so does nothing but what its arguments and torch's settings say."""
    return (
        function.__globals__.get("__name__") in _IN_PYTHON
        if type(function) is FunctionType
        else type(function) in _COMPILED
    )


class RepeatedOperators(TorchFunctionMode):
    """Remembers the results of the operators of one export, and the operators of its functions."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, _Results | None] = {}
        self._recipes: dict[Any, _Recipe | None] = {}
        self._queries: set[Any] = set()
        """The functions that have given something else than tensors."""
        self._log: list[tuple[_Step, Any] | None] | None = None
        """The operators of the function that is running for the first time, with what they gave."""
        self._examples: dict[int, list[Any]] = {}
        """For each stand-in, the nodes that have that very object for their example."""
        self.differentiated = False
        """The forward has run a backward through a repeated operator, so the export is void."""

    @contextmanager
    def reused(self) -> Iterator[None]:
        """A context for the traced forward. A mode of the script's would not hear of a repeated function."""
        packages = {type(mode).__module__.partition(".")[0] for mode in torch_internals.function_modes()}
        with (
            torch_internals.around_traced_operators(self._record),
            self if packages <= {"torch", "planner"} else nullcontext(),
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_torchs_own(func) or func in self._queries or (tracer := torch_internals.current_tracer()) is None:
            return func(*args, **kwargs)
        described = None
        with torch_internals.without_function_modes():
            with suppress(_Unusual):
                described, tensors = _described(tracer, args, kwargs)
            if recipe := self._recipes.get(key := (func, described)):
                return self._follow(recipe, tracer, tensors)
        if described is None or key in self._recipes or not tensors:
            return func(*args, **kwargs)
        last, self._log = next(iter(reversed(tracer.graph.nodes))), []
        try:
            result, log = func(*args, **kwargs), self._log
        finally:
            self._log = None
        self._recipes[key] = None
        if not all(isinstance(each, Tensor) for each in _tensors_of(result)):
            self._queries.add(func)
        elif log or func is Tensor.contiguous:  # Another that comes to no operator is called for some other effect.
            nodes = itertools.takewhile(lambda node: node is not last, reversed(tracer.graph.nodes))
            with torch_internals.without_function_modes(), suppress(_Unusual):
                if _described(tracer, args, kwargs)[0] == described and sum(map(_computes, nodes)) == len(log):
                    self._recipes[key] = _recipe(log, tensors, result)
        return result

    def _follow(self, recipe: _Recipe, tracer: Any, tensors: list[Tensor]) -> Any:
        with torch_internals.below_the_tracer():
            for step in recipe.steps:
                tensors += _tensors_of(self._repeat(step, tracer, tensors))
        return _mapped(recipe.result, _Numbered, lambda each: tensors[each.number])

    def _record(self, plain: Callable[[], Any], tracer: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _node_name(operator) is None:  # It may change the shape of an argument.
            for tensor in torch_internals.leaves((args, kwargs)):
                for node in self._examples.pop(id(tensor), ()):
                    torch_internals.keep_example(node)
        known, result = self._result(plain, tracer, operator, args, kwargs)
        if self._log is not None:
            self._log.append(
                (_Step(operator, args, kwargs, known), result) if known and not _is_factory(operator) else None
            )
        return result

    def _result(
        self, plain: Callable[[], Any], tracer: Any, operator: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[_Results | None, Any]:
        """What an operator gives, after its description if the call can be repeated."""
        if tracer is None or _node_name(operator) is None:
            return None, plain()
        described = None
        with torch_internals.without_function_modes():
            with suppress(_Unusual):
                described, tensors = _described(tracer, args, kwargs)
            if known := self._known.get(key := (operator, described)):
                return known, self._repeat(_Step(operator, args, kwargs, known), tracer, ())
        if described is None or key in self._known or not tensors:
            return None, plain()
        sizes: Any = tensors[0].fake_mode.shape_env.var_to_range  # type: ignore[attr-defined]
        with torch_internals.uncached(tensors[0]):
            symbols, result = len(sizes), plain()
        self._known[key] = None
        if len(sizes) == symbols:  # A new symbol is a number that only the data tells, and the next would be another.
            with torch_internals.without_function_modes(), suppress(_Unusual):
                self._known[key] = _results(tracer, result, tensors)
        return self._known[key], result

    def _repeat(self, step: _Step, tracer: Any, numbered: Sequence[Tensor]) -> Any:
        """Add the node of an operator, and return stand-ins for its results."""
        arguments: list[Tensor] = []

        def encoded(value: Any) -> Any:
            if (cls := type(value)) is _Numbered or isinstance(value, Tensor):
                arguments.append(numbered[value.number] if cls is _Numbered else value)
                return torch_internals.node_of_tensor(tracer, arguments[-1])
            if isinstance(value, (list, tuple)):
                return list(map(encoded, value))
            return torch_internals.node_of_size(tracer, value) if cls is torch.SymInt else value

        given = tuple(map(encoded, step.args)), {name: encoded(value) for name, value in step.kwargs.items()}
        note_line(node := torch_internals.add_node(tracer, step.operator, *given, _node_name(step.operator) or ""))
        made = []
        for kind, template, requires_grad in step.results.tensors:
            tensor = (
                arguments[0] if kind == "same" else template.view(arguments[0]) if kind == "view" else template.new()
            )
            if kind == "new" and requires_grad:
                tensor = torch_internals.with_backward(_Link, self, [tensor], *arguments)
            made.append(tensor)
        result = step.results.container(made) if step.results.container else made[0]
        torch_internals.track_result(tracer, node, result)
        if _is_factory(step.operator):
            torch_internals.keep_example(node)
        elif not step.results.container:
            self._examples.setdefault(id(result), []).append(node)
        return result


def _computes(node: Any) -> bool:
    """Whether a node does more than work out a size, or take a result from a list."""
    return node.target is not python_operator.getitem and not isinstance(node.meta.get("val"), _SYMBOLIC)


def _recipe(log: Sequence[tuple[_Step, Any] | None], arguments: Sequence[Tensor], result: Any) -> _Recipe:
    """Describe how a function got its result from these tensors. Raises `_Unusual` if the operators do not tell all."""
    tensors, steps = list(arguments), []

    def numbered(tensor: Tensor) -> _Numbered:
        for number in (number for number, each in enumerate(tensors) if each is tensor):
            return _Numbered(number)
        raise _Unusual

    for entry in log:
        if entry is None:
            raise _Unusual
        step, made = entry[0], _tensors_of(entry[1])
        # `asarray(x, copy=True, requires_grad=True)` sets that afterwards.
        if [each.requires_grad for each in made] != [each.requires_grad for each in step.results.tensors]:
            raise _Unusual
        args, kwargs = _mapped((step.args, step.kwargs), Tensor, numbered)
        steps.append(step._replace(args=args, kwargs=kwargs))
        tensors += made
    return _Recipe(steps, _mapped(result, Tensor, numbered))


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
            return templates[own].new()
        fake = plain()
        if own is not None:
            templates[own] = FakeTemplate(fake)
        return fake

    return torch_internals.around_fake_inputs(stand_in)
