"""Learns what a Function that is called by name returns, by running it on made-up inputs of several sizes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from planner.capture.functions.made_up import made_up
from planner.capture.outside import watching_calls
from planner.errors import CaptureError
from planner.program import tagged, torch_internals
from planner.program.function_state import function_state
from planner.program.functions import NamedFunction, argument_name, is_record, size_of
from planner.program.graph import Named, Output, Size
from planner.program.interpret import autocast
from planner.program.operators import anything

_RUNS = 3
_SMALL = (5, 7, 3, 11, 4, 13, 6, 9)
_UNKNOWN = (8, -1)
"""The size, and the dimension, that stand for a symbol which is no input's own."""
_MAX_FACTORS = 3


def is_importable(cls: type) -> bool:
    """Whether another process can find a class by its name."""
    module = None if cls.__module__ in ("__main__", "__mp_main__") else sys.modules.get(cls.__module__)
    return reduce(lambda owner, name: getattr(owner, name, None), cls.__qualname__.split("."), module) is cls


class FunctionSignature(NamedTuple):
    """How to call a Function by name, and what it returns. Outputs are numbered without those that are None."""

    named: Named
    is_tuple: bool
    differentiable: list[bool]
    dirty: dict[int, int]
    views: dict[int, int]


def _encode(args: Sequence[Any], values: list[Any]) -> Any:
    """The arguments as JSON. Tensors and free sizes become references to `values`, which grows."""

    def name(value: Any) -> str:
        values.extend([] if any(value is known for known in values) else [value])
        return argument_name(next(position for position, known in enumerate(values) if known is value))

    def record(value: Any) -> list[Any]:
        cls = type(value)
        if not (is_record(cls) and is_importable(cls)):
            raise TypeError(cls.__qualname__)
        return [cls.__module__, cls.__qualname__, dict(vars(value))]

    writers: tagged.Writers = {
        Tensor: ("ref", name),
        torch.SymInt: ("ref", name),
        torch.device: ("device", lambda _: None),
        torch.dtype: ("dtype", tagged.torch_name),
        object: ("record", record),
    }
    try:
        return tagged.encode(list(args), writers)
    except TypeError as error:
        raise CaptureError(
            f"takes a {error}, which cannot be sent to a worker. Pass tensors and plain values."
        ) from None


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class _Input(NamedTuple):
    """A tensor, or without a dtype one size."""

    sizes: tuple[Any, ...]
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    requires_grad: bool = False

    def make(self, symbols: dict[Any, int], seed: int) -> Any:
        sizes = [int(size.subs(symbols)) for size in self.sizes]
        if any(made < 1 and size.free_symbols for made, size in zip(sizes, self.sizes, strict=True)):
            raise ValueError("a size is too small")
        if self.dtype is None or self.device is None:
            return sizes[0]
        tensor = made_up(sizes, self.dtype, self.device, seed)
        return tensor.requires_grad_().clone() if self.requires_grad else tensor  # A leaf could not be marked dirty.


class SignatureInference:
    """Learns each kind of call once in an export."""

    def __init__(self, traced: Sequence[Tensor], real: Sequence[Tensor]) -> None:
        """`traced` are export's stand-ins for the model's `real` inputs."""
        self._origins = {
            _expression(size): (tensor.shape[dim], dim)
            for stand_in, tensor in zip(traced, real, strict=True)
            for dim, size in enumerate(stand_in.shape)
        }
        self._known: dict[Any, FunctionSignature] = {}

    def learn(self, cls: type, args: Sequence[Any]) -> tuple[list[Tensor], list[Any], FunctionSignature]:
        """The tensors and the free sizes in a call's arguments, and what it returns."""
        found: list[Any] = []
        _encode(args, found)
        tensors, sizes = [v for v in found if torch.is_tensor(v)], [v for v in found if not torch.is_tensor(v)]
        named = Named(module=cls.__module__, arguments=_encode(args, [*tensors, *sizes]), state=function_state(cls))
        inputs = [_Input(tuple(map(_expression, t.shape)), t.dtype, t.device, t.requires_grad) for t in tensors]
        inputs += [_Input((_expression(size),)) for size in sizes]
        device, grad = tensors[0].device, torch.is_grad_enabled()
        casts = torch.is_autocast_enabled(device.type)
        dtype = tagged.torch_name(torch.get_autocast_dtype(device.type)) if casts else None
        key = cls, repr(named), tuple(inputs), grad, dtype

        def run() -> FunctionSignature:
            with torch.set_grad_enabled(grad), autocast(device, dtype), watching_calls():
                return self._learn(cls, named, inputs, device)

        if key not in self._known:
            with ThreadPoolExecutor(1) as pool:  # Export's modes hold on its own thread alone.
                self._known[key] = pool.submit(run).result()
        return tensors, sizes, self._known[key]

    def _assignments(self, inputs: Sequence[_Input]) -> Iterator[list[dict[Any, int]]]:
        """Sets of values for the symbols: small ones first, and then multiples of the real ones.

        The Function may need sizes to be equal that tracing has not yet found so. Those of one value and dimension
        in the model's inputs are kept equal, and on a second try all of one value.
        """
        symbols = {symbol for each in inputs for size in each.sizes for symbol in size.free_symbols}
        for small, detail in itertools.product((True, False), (2, 1)):
            origins = {symbol: self._origins.get(symbol, _UNKNOWN)[:detail] for symbol in symbols}
            groups = sorted(set(origins.values()))
            yield [
                {
                    symbol: _SMALL[(groups.index(origin) + 3 * run) % len(_SMALL)]
                    if small
                    else origin[0] * (1 + (groups.index(origin) + 1) * run % _RUNS)
                    for symbol, origin in origins.items()
                }
                for run in range(_RUNS if symbols else 1)
            ]

    def _learn(self, cls: type, named: Named, inputs: Sequence[_Input], device: torch.device) -> FunctionSignature:
        function, failure = NamedFunction(cls.__qualname__, named, device, anything), None
        for assignments in self._assignments(inputs):
            try:
                runs = [_Run(function, inputs, symbols) for symbols in assignments]
                break
            except CaptureError:
                raise
            except Exception as error:
                failure = error
        else:
            raise CaptureError(
                f"fails on made-up inputs, so the sizes of its outputs cannot be learnt ({type(failure).__name__}: "
                f"{failure}). Make it a `torch.library.custom_op`, with `register_fake` and `register_autograd`."
            ) from failure
        if changed := dict(function_state(cls).items() ^ named.state.items()):
            raise CaptureError(f"changes `{min(changed)}`, which a worker would do to its own copy. Return the value.")
        first = runs[0]
        outputs = tuple(
            None
            if output is None
            else Output(
                dtype=tagged.torch_name(output.dtype),
                shape=tuple(_fit(inputs, runs, index, dim) for dim in range(output.dim())),
            )
            for index, output in enumerate(first.outputs)
        )
        differentiable = [output.requires_grad for output in first.outputs if output is not None]
        return FunctionSignature(
            named.model_copy(update={"outputs": outputs}), first.is_tuple, differentiable, first.dirty, first.views
        )


class _Run:
    """One call on made-up inputs. It keeps their sizes, and not their memory."""

    def __init__(self, function: NamedFunction, inputs: Sequence[_Input], symbols: dict[Any, int]) -> None:
        values = [each.make(symbols, seed) for seed, each in enumerate(inputs)]
        tensors, args = list(filter(torch.is_tensor, values)), function.arguments(values)
        before, versions = _encode(args, [*values]), list(map(torch_internals.version, tensors))
        result = function.apply(*args)
        if repr(_encode(args, [*values])) != repr(before):
            raise CaptureError(
                "changes an object among its arguments, which a worker cannot do. Return the new values."
            )
        self.is_tuple = isinstance(result, tuple)
        outputs = result if self.is_tuple else (result,)
        if others := [output for output in outputs if output is not None and not torch.is_tensor(output)]:
            raise CaptureError(f"returns a {type(others[0]).__name__}, which only a worker would know. Return tensors.")
        self.dirty: dict[int, int] = {}
        self.views: dict[int, int] = {}
        for index, output in enumerate(output for output in outputs if output is not None):
            for position, tensor in enumerate(tensors):
                if output is tensor and torch_internals.version(tensor) != versions[position]:
                    self.dirty[index] = position
                elif torch_internals.storage_id(output) == torch_internals.storage_id(tensor):
                    self.views[index] = position
        self.values, self.outputs = ([_outline(item) for item in each] for each in (values, outputs))


def _outline(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta", requires_grad=value.requires_grad)


def _fit(inputs: Sequence[_Input], runs: Sequence[_Run], index: int, dim: int) -> Size:
    """The simplest rule that gives one size of an output in all runs."""
    seen = [run.outputs[index].shape[dim] for run in runs]
    free: dict[Any, tuple[int, int | None]] = {}
    for position, each in enumerate(inputs):
        for own, size in enumerate(each.sizes):
            if size.free_symbols:
                free.setdefault(size, (position, None if each.dtype is None else own))
    rules = []
    for count in range(_MAX_FACTORS + 1):
        for of in itertools.combinations_with_replacement(free.values(), count):
            base = [size_of(Size(of=of), run.values) for run in runs]
            rules += [Size(of=of, factor=seen[0] // base[0]), Size(of=of, offset=seen[0] - base[0])]
    rules = [rule for rule in rules if [size_of(rule, run.values) for run in runs] == seen]
    if not rules:
        raise CaptureError(
            f"returns a tensor whose size in dimension {dim} does not follow from those of its inputs. Pad it, or make "
            "the Function a `torch.library.custom_op`, with `register_fake` and `register_autograd`."
        )
    return min(rules, key=lambda rule: (len(rule.of), rule.offset != 0, rule.factor != 1))
