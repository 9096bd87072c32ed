"""Objects whose state is not in attributes. Some can be read again at each call; the others must not be used."""

from __future__ import annotations

import contextvars
import functools
import gc
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from planner.capture.outside import refuse_outside
from planner.capture.slots import ABSENT
from planner.capture.source import current_line

CACHED: Any = type(functools.cache(len))
"""The class of a function under `lru_cache`."""
_INERT = frozenset(
    {"builtins", "types", "typing", "re", "thread", "weakref", "datetime", "decimal", "collections", "contextvars"}
    | {"torch", "numpy", "pydantic_core"}
)
"""The packages whose compiled classes, iterators and generators apart, hide no state that a value could depend on."""
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_GLOBAL_GENERATORS = tuple(getattr(module.random, "__self__", None) for module in (random, np.random))
"""Those that a capture puts back and checks."""


@functools.lru_cache(maxsize=1024)
def _hides_state(cls: type) -> bool:
    """Whether compiled code has added fields to a class's instances."""
    added = [base for base in cls.__mro__[:-1] if base.__base__ and base.__basicsize__ > base.__base__.__basicsize__]
    compiled = [base for base in added if {"__slots__", "__weakref__"}.isdisjoint(vars(base))]
    if compiled and issubclass(cls, Iterator):
        return True
    foreign = any(str(base.__module__).partition(".")[0].lstrip("_") not in _INERT for base in compiled)
    return foreign and not any(str(base.__module__).startswith("torch") for base in cls.__mro__)


def draws(value: Any) -> bool:
    """Whether an object is a random generator of the script's own."""
    return issubclass(type(value), _GENERATORS) and not any(value is each for each in _GLOBAL_GENERATORS)


def is_opaque(value: Any) -> bool:
    """Whether nothing tells what a use of an object reads or changes, as with a file, an iterator or a generator."""
    cls: Any = type(value)
    if issubclass(cls, _GENERATORS):
        return draws(value)
    return _hides_state(cls) and (not callable(value) or cls.__module__ == "ctypes")


def reader_of(value: Any) -> Callable[[], Any] | None:
    """A function that gives the state of a context variable, or of an object that is a block of memory."""
    if type(value) is contextvars.ContextVar:
        return functools.partial(value.get, ABSENT)
    if not (type(value) in (bytearray, memoryview) or is_opaque(value)):
        return None
    try:
        memoryview(value).release()
    except (TypeError, ValueError):
        return None
    return lambda: memoryview(value).tobytes()


def cached_results(function: Any) -> dict[Any, Any]:
    """What a function under `lru_cache` has stored. Only the garbage collector is shown that."""
    held = [each for each in gc.get_referents(function) if not (type(each) is type and each.__module__ == "functools")]
    size = function.cache_info()
    if size.maxsize is None:
        return dict(next(each for each in held if type(each) is dict and each is not vars(function)))
    return dict(zip(held[: 2 * size.currsize : 2], held[1 : 2 * size.currsize : 2], strict=True))


class Tripwire:
    """Stands in for an opaque object during a capture, which any use of it ends. Other threads get the object."""

    __slots__ = ("_label", "_thread", "_uses", "_value")

    def __init__(self, label: str, value: Any, uses: list[tuple[str, str]]) -> None:
        """`uses` gets the label and the line of each."""
        self._label, self._value, self._uses, self._thread = label, value, uses, threading.get_ident()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __bool__(self) -> bool:
        return not hasattr(self._value, "__len__") or bool(self._use())

    def _use(self) -> Any:
        if threading.get_ident() == self._thread:
            self._uses.append((self._label, current_line()))
            refuse_outside(*self._uses[-1])
        return self._value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # An export asks each attribute of a module what it is.
            raise AttributeError(name)
        return getattr(self._use(), name)


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._use(), name)(*args, **kwargs)


for _name in (
    "iter",
    "next",
    "len",
    "getitem",
    "setitem",
    "contains",
    "call",
    "enter",
    "exit",
    "float",
    "index",
    "str",
):
    setattr(Tripwire, f"__{_name}__", _passed_on(f"__{_name}__"))
