"""Takes the tensors out of a call's arguments or outputs, and puts others back in the same classes."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from planner.errors import CaptureError

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE = (type, types.ModuleType, enum.Enum, torch.nn.Module, functools.partial, str)
_MAX_DEPTH = 24


class Shape(NamedTuple):
    """Everything but the tensors. Equal shapes mean that only the tensors differ."""

    cls: type | None
    """None for a tensor's place."""
    value: Any = None
    items: tuple[tuple[Any, Shape], ...] | None = None
    attributes: tuple[tuple[str, Shape], ...] | None = None


def flatten(value: Any, *, numbers: bool = False) -> tuple[list[Any], Shape]:
    """Split a value into its tensors and the rest. `numbers` takes those too: outputs may follow from input sizes."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, 0, numbers)


def _flatten(value: Any, leaves: list[Any], depth: int, numbers: bool) -> Shape:
    if isinstance(value, _LEAVES) or (numbers and type(value) in (int, float, bool) and math.isfinite(value)):
        leaves.append(value)
        return Shape(None)
    if isinstance(value, np.ndarray):
        raise CaptureError("The model takes or returns a NumPy array. Convert it outside the model: `torch.as_tensor`.")
    if depth > _MAX_DEPTH:
        raise CaptureError(
            f"The model takes or returns an object that contains itself (around a {type(value).__name__}). "
            "Pass tensors in tuples, dicts or dataclasses."
        )
    if isinstance(value, _OPAQUE) or inspect.isroutine(value):
        return Shape(type(value), value)
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else None
    attributes = getattr(value, "__dict__", None)
    if attributes is None and dataclasses.is_dataclass(value):
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    def each(pairs: Any) -> Any:
        return (
            None if pairs is None else tuple((key, _flatten(item, leaves, depth + 1, numbers)) for key, item in pairs)
        )

    if items is None and attributes is None:
        return Shape(type(value), value)
    return Shape(type(value), None, each(items), each(attributes and attributes.items()) or ())


def unflatten(shape: Shape, leaves: Iterable[Any]) -> Any:
    """Build a value of this shape around the leaves."""
    leaves = iter(leaves)  # The calls below share one iterator.
    cls: Any = shape.cls
    if cls is None:
        return next(leaves)
    if shape.attributes is None:
        return shape.value
    items = [(key, unflatten(item, leaves)) for key, item in shape.items or ()]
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
        object.__setattr__(value, name, unflatten(attribute, leaves))
    return value


def paths(shape: Shape, prefix: str = "") -> list[str]:
    """A name for each tensor, in order."""
    if shape.cls is None:
        return [prefix]
    children = [*(shape.items or ()), *(shape.attributes or ())]
    return [path for key, child in children for path in paths(child, f"{prefix}.{key}" if prefix else str(key))]


def opaque(shape: Shape) -> list[Any]:
    """The values that were not taken apart, such as functions and modules."""
    children = [*(shape.items or ()), *(shape.attributes or ())]
    return [shape.value, *(value for _, child in children for value in opaque(child))]
