"""Takes the tensors out of a call's arguments or outputs, and puts others back in the same classes."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from planner.capture.sparse import SparseParts, taken_apart
from planner.errors import CaptureError

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE = (type, types.ModuleType, enum.Enum, torch.nn.Module, functools.partial, str)
_WHOLE = (*_LEAVES, *_OPAQUE)
_SIMPLE = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_MAX_DEPTH = 24

Counter = tuple[type, str]
"""A class, and an attribute of it that is a whole number."""


class TreeSpec(NamedTuple):
    """Everything but the tensors. Equal shapes mean that only the tensors differ."""

    cls: type | None
    """The value's class, or None where a tensor stands."""
    value: Any = None
    items: tuple[tuple[Any, TreeSpec], ...] | None = None
    attributes: tuple[tuple[str, TreeSpec], ...] | None = None


_LEAF = TreeSpec(None)
_spec = functools.partial(tuple.__new__, TreeSpec)
"""Makes one from its four fields, without running Python. A cache has hundreds, at every token."""


class Reference:
    """Stands for one of the `containers` of a call's arguments."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class _Count:
    """Marks a counter's place. Its leaf is an empty tensor with the number as a size, which export leaves free."""


class _Number:
    """Marks the place of a number whose leaf is a tensor."""


@dataclasses.dataclass
class Numbers:
    """Has `flatten` make tensors of the floats in a value, and of the value itself if it is a whole number."""

    value: Any


def as_tensor(number: Any) -> torch.Tensor:
    """A number, or export's symbol for one, as a tensor from which `item` gives it back."""
    whole, truth = isinstance(number, (int, torch.SymInt)), isinstance(number, (bool, torch.SymBool))
    return torch.scalar_tensor(
        number, dtype=torch.bool if truth else torch.int64 if whole else torch.float64, device="cpu"
    )


@functools.lru_cache(maxsize=256)
def _may_be_routine(cls: type) -> bool:
    """A routine can be called, or is a descriptor. To ask that first is many times as fast."""
    return any("__call__" in names or "__get__" in names for names in map(vars, cls.__mro__))


def members(value: Any) -> tuple[dict[Any, Any] | None, dict[str, Any] | None]:
    """A value's items and its attributes, each None if it has none that are taken apart."""
    cls: type = type(value)
    if cls is list or cls is tuple:
        return dict(enumerate(value)), None
    if isinstance(value, _WHOLE) or (_may_be_routine(cls) and inspect.isroutine(value)):
        return None, None
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else None
    attributes = getattr(value, "__dict__", None)
    if attributes is None and dataclasses.is_dataclass(value):
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None if items is None else dict(items), None if attributes is None else dict(attributes)


def containers(value: Any) -> list[Any]:
    """The tuples, lists, dicts and objects in a value. Values of one shape have theirs in one order."""
    found: list[Any] = []
    _add_containers(value, found)
    return found


def _add_containers(value: Any, found: list[Any]) -> None:
    items, attributes = members(value)
    if items is not None or attributes is not None:
        found.append(value)
        for inner in (*(items or {}).values(), *(attributes or {}).values()):
            if type(inner) not in _SIMPLE and not isinstance(inner, _LEAVES):
                _add_containers(inner, found)


def flatten(
    value: Any,
    *,
    numbers: bool = False,
    counters: Collection[Counter] = (),
    given: Sequence[Any] = (),
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[list[Any], TreeSpec]:
    """Split a value into its tensors and the rest.

    `numbers` takes those too: outputs may follow from input sizes. `counters` become tensors. What is among `given`
    becomes a `Reference`. `is_leaf` chooses further values to take out whole.
    """
    leaves: list[Any] = []
    indices = {id(each): index for index, each in enumerate(given) if not isinstance(each, tuple)}
    whole = () if is_leaf or numbers else _SIMPLE - {int, float}
    """The classes whose values go into the shape as they are, wherever they stand."""

    def shape_of(value: Any, depth: int, counts: bool = False, lent_at: int | None = None) -> TreeSpec:
        if counts and type(value) is int and value >= 0:
            leaves.append(torch.empty(0, 0, value, dtype=torch.uint8, device="cpu"))
            return TreeSpec(_Count)
        if lent_at is not None and (type(value) is float or (type(value) is int and depth == lent_at)):
            leaves.append(as_tensor(value))
            return TreeSpec(_Number)
        if is_leaf and is_leaf(value):
            leaves.append(value)
            return TreeSpec(None)
        if type(value) in _SIMPLE and not (numbers and type(value) in (int, float, bool) and math.isfinite(value)):
            return _spec((type(value), value, None, None))
        if type(value) in _SIMPLE or isinstance(value := taken_apart(value), _LEAVES):
            leaves.append(value)
            return _LEAF
        if id(value) in indices:
            return TreeSpec(Reference, Reference(indices[id(value)]))
        _refuse(value, depth)
        items, attributes = members(value)
        if items is None and attributes is None:
            return TreeSpec(type(value), value)
        depth += 1
        lent_at = depth if type(value) is Numbers else lent_at
        inside = None if items is None else tuple([(k, shape_of(v, depth, False, lent_at)) for k, v in items.items()])
        own = [
            (k, _spec((type(v), v, None, None)))
            if type(v) in whole
            else (k, shape_of(v, depth, (type(value), k) in counters, lent_at))
            for k, v in (attributes or {}).items()
        ]
        return _spec((type(value), None, inside, tuple(own)))

    try:
        return leaves, shape_of(value, 0)
    finally:
        shape_of = None  # type: ignore[assignment]  # Its cycle would keep the leaves alive until a collection.


def _refuse(value: Any, depth: int) -> None:
    if isinstance(value, np.ndarray):
        raise CaptureError("The model takes or returns a NumPy array. Convert it outside the model: `torch.as_tensor`.")
    if depth > _MAX_DEPTH:
        raise CaptureError(
            f"The model takes or returns an object that contains itself (around a {type(value).__name__}). "
            "Pass tensors in tuples, dicts or dataclasses."
        )


def unflatten(shape: TreeSpec, leaves: Iterable[Any], given: Sequence[Any] = ()) -> Any:
    """Build a value of this shape around the leaves. With `given`, each `Reference` becomes what it stands for."""
    leaves = iter(leaves)  # The calls below share one iterator.
    cls: Any = shape.cls
    if cls is None:
        return next(leaves)
    if cls is _Count:
        return next(leaves).shape[2]
    if cls is _Number:
        return torch.ops.aten.item.default(next(leaves))
    if cls is Reference and given:
        return given[shape.value.index]
    if shape.attributes is None:
        return shape.value
    items = [
        (key, next(leaves) if item is _LEAF else unflatten(item, leaves, given)) for key, item in shape.items or ()
    ]
    if issubclass(cls, tuple):
        value = (cls._make if hasattr(cls, "_make") else cls)([item for _, item in items])
    else:
        value = cls.__new__(cls)  # The constructor has already done its work on the original.
        for key, item in items:
            if isinstance(value, list):
                list.append(value, item)
            else:
                (OrderedDict if isinstance(value, OrderedDict) else dict).__setitem__(value, key, item)
    for name, attribute in shape.attributes:
        object.__setattr__(value, name, unflatten(attribute, leaves, given))
    return value.matrix() if cls is SparseParts else value


def paths(shape: TreeSpec, prefix: str = "") -> list[str]:
    """A name for each tensor, in order."""
    if shape.cls in (None, _Count, _Number):
        return [prefix]
    children = [*(shape.items or ()), *(shape.attributes or ())]
    return [path for key, child in children for path in paths(child, f"{prefix}.{key}" if prefix else str(key))]


def opaque(shape: TreeSpec) -> list[Any]:
    """The values that were not taken apart, such as functions and modules."""
    children = [*(shape.items or ()), *(shape.attributes or ())]
    return [shape.value, *(value for _, child in children for value in opaque(child))]
