"""Watches what an assignment can replace although no dict holds it: an object's `__class__` and `__dict__`, and a
function's code and defaults. Monkey patches do that, and so does a notebook that reloads a module."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from types import FunctionType
from typing import Any

import numpy as np

from planner.capture import dict_watch
from planner.capture.dict_watch import MemoryWords, identical

_OF_A_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__")
_PARTS = operator.attrgetter(*_OF_A_FUNCTION)
_CLASS_OFFSET = object.__basicsize__ - 8
_MANAGED_DICT, _MANAGED_DICT_OFFSET = 1 << 4, -24
"""From Python 3.11 on, a class with this flag keeps the pointer to an object's dict before the object."""


def _own_dict(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _dict_offset(cls: type) -> int:
    """Where an object's pointer to its dict should be. A word that holds something else only makes it a suspect."""
    return _MANAGED_DICT_OFFSET if cls.__flags__ & _MANAGED_DICT else max(cls.__dictoffset__, 0)


class IdentityWatch:
    """What each object and function had when it was added. All must have been added before the first `change`."""

    def __init__(self) -> None:
        self._objects: list[tuple[str, Any, type, Any]] = []
        self._functions: list[FunctionType] = []
        self._parts: list[Any] = []

    def add_object(self, label: str, value: Any) -> None:
        """Note an object's class, and its dict unless a property makes that anew each time."""
        own = _own_dict(value)
        self._objects.append((label, value, type(value), own if own is _own_dict(value) else None))

    def add_function(self, function: FunctionType) -> None:
        """Note a function's code and defaults."""
        self._functions.append(function)
        self._parts += _PARTS(function)

    @cached_property
    def _pointers(self) -> tuple[MemoryWords, np.ndarray]:
        """Where the objects point to their classes and dicts, and what those words must be. Holding them all keeps
        their addresses from being used again."""
        pairs = [(id(value) + _CLASS_OFFSET, id(cls)) for _, value, cls, _ in self._objects]
        pairs += [(id(value) + _dict_offset(cls), id(own)) for _, value, cls, own in self._objects if own is not None]
        addresses, expected = np.array(sorted(pairs), dtype=np.int64).T
        return MemoryWords(addresses), expected.astype(np.uint64)

    def _suspects(self) -> Sequence[tuple[str, Any, type, Any]]:
        """A deep model has thousands of modules, so Python looks only at those whose pointers are not as expected."""
        if not (dict_watch.HAS_TAGS and self._objects):
            return self._objects
        words, expected = self._pointers
        others = set(expected[words.read() != expected].tolist())
        return [each for each in self._objects if id(each[2]) in others or id(each[3]) in others] if others else ()

    def change(self) -> str | None:
        """The name of something that has been replaced."""
        for label, value, cls, own in self._suspects():
            if type(value) is not cls:
                return f"{label}.__class__"
            if own is not None and _own_dict(value) is not own:
                return f"{label}.__dict__"
        if identical(parts := [*chain.from_iterable(map(_PARTS, self._functions))], self._parts):
            return None
        function, part = divmod([*map(operator.is_, parts, self._parts)].index(False), len(_OF_A_FUNCTION))
        return f"{self._functions[function].__name__}.{_OF_A_FUNCTION[part]}"
