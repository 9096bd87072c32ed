"""Captures `int(tensor)` and `float(tensor)`, as in `int(index.max()) + 1`, as the `item()` that export can follow.

Python insists that they return real numbers. So the names get stand-ins, in the one Python module that needs them.
"""

from __future__ import annotations

import linecache
import re
import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from planner import patches


class _LikeNumber(type):
    """The class of a stand-in, which is derived from the class that it stands for."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value, real = args[0] if len(args) == 1 else None, cls.__mro__[1]
        if torch.is_tensor(value) and (real is float or value.dtype in (torch.int32, torch.int64)):
            return (value.double() if real is float else value).item()
        if isinstance(value, (torch.SymInt, _SYMBOLS[real])):
            return torch.sym_float(value) if real is float else value
        return real(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, (cls.__mro__[1], _SYMBOLS[cls.__mro__[1]]))

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__mro__[1]

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])


_SYMBOLS: dict[type, type] = {int: torch.SymInt, float: torch.SymFloat}
_STAND_INS = {cls.__name__: _LikeNumber(cls.__name__, (cls,), {}) for cls in _SYMBOLS}
_UFUNCS = ("sqrt", "cbrt", "exp", "exp2", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "rint")
"""NumPy computes these for an object by calling its method of that name."""


def conversions(error: Exception) -> set[tuple[str, str]]:
    """The Python module whose `int` or `float` has raised this, with that name, unless it could notice a stand-in."""
    if "DataDependent" not in type(error).__name__:
        return set()
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if module.partition(".")[0] not in ("torch", "planner"):
            importable = getattr(sys.modules.get(module), "__dict__", None) is frame.f_globals
            called = re.findall(r"(?<![\w.])(int|float)\(", linecache.getline(file, number)) * importable
            source = "".join(linecache.getlines(file))
            unnoticed = (name for name in called if not re.search(rf"\bis (not )?{name}\b|\b{name} is\b", source))
            return {(module, name) for name in unnoticed if name not in frame.f_globals}
    return set()


def _ufunc_method(name: str, cls: type) -> Callable[[Any], Any]:
    """A method by which `np.sqrt(size)` fixes that size, as `math.sqrt(size)` does."""
    return lambda number: getattr(np, name)(cls(number))


def symbolic_numbers(names: Collection[tuple[str, str]]) -> AbstractContextManager[Any]:
    """A context in which these Python modules have the stand-ins of these names, and NumPy takes symbolic sizes."""
    reason = "Export cannot follow a number that Python or NumPy has converted."
    changes = [(sys.modules[module], name, _STAND_INS[name]) for module, name in names]
    methods = [(symbol, name, _ufunc_method(name, cls)) for cls, symbol in _SYMBOLS.items() for name in _UFUNCS]
    return patches.together(patches.replace(*each, "thread", reason) for each in (*changes, *methods))
