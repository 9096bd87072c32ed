"""Tells whose compiled code a forward calls, and whether that is known to depend on its arguments alone."""

from __future__ import annotations

import functools
import io
import sys
from collections import deque
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FrameType, MethodType
from typing import Any

from torch import nn

from planner.program.torch_internals import MODULE_MEMBERS

_PURE = frozenset(
    {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "heapq", "bisect", "struct"}
    | {"re", "sre", "string", "codecs", "unicodedata", "json", "ast", "opcode", "typing", "types", "abc", "weakref"}
    | {"decimal", "statistics", "datetime", "hashlib", "blake2", "zlib", "binascii", "array", "pickle", "stat", "gc"}
    | {"sys", "thread", "contextvars", "warnings", "torch", "numpy", "scipy", "optree", "pydantic_core"}
)
"""The compiled modules whose functions read and change only what they are given, or what a snapshot follows."""
_EXCEPTIONS = frozenset(
    {"builtins.print", "builtins.input", "builtins.breakpoint", "torch.from_file", "torch.cuda_memoryStats"}
    | {
        "datetime.now",
        "datetime.utcnow",
        "datetime.today",
        "numpy.fromfile",
        "numpy.tofile",
        "numpy.load_from_filelike",
    }
    | {"posix.fspath", "posix.getpid", "posix.path_normpath", "posix.cpu_count"}
)
"""The functions that are unlike the rest of their module."""
_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, deque)
_LARGE = 256
_COMPUTE_NAMES = frozenset({"getattr", "attrgetter", "methodcaller", "vars", "__dict__"})
_UNHEARD = frozenset({"cython_function_or_method", "fused_cython_function", "nb_func", "nb_method"})
_COMPILED_METHODS = _UNHEARD | {"wrapper_descriptor", "instancemethod"}


def package_of(module: str) -> str:
    """A module's package, without a leading underscore."""
    return module.partition(".")[0].lstrip("_")


@functools.lru_cache(maxsize=4096)
def _defining_module(cls: type, name: str) -> str:
    """The module of the compiled class from which a class has a method."""
    own = (base for base in cls.__mro__ if hasattr(vars(base).get(name), "__objclass__"))
    owner = next(own, next((base for base in cls.__mro__ if name in vars(base)), cls))
    return "builtins" if owner in (io.StringIO, io.BytesIO) or name == "__new__" else owner.__module__


def compiled_package(function: Any) -> str:
    """The package, without a leading underscore, that defines a built-in function or method."""
    if isinstance(module := function.__module__, str):
        return package_of(module)
    cls = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
    known = hasattr(cls, function.__name__) and (cls is not function.__self__ or not hasattr(type, function.__name__))
    return package_of(_defining_module(cls, function.__name__)) if known else "builtins"


def is_pure(function: Any) -> bool:
    """Whether a built-in function depends on its arguments alone, and changes nothing else."""
    package = compiled_package(function)
    return (package in _PURE) != (f"{package}.{function.__name__.lstrip('_')}" in _EXCEPTIONS)


def is_extension(function: Any) -> bool:
    """Whether a built-in function is another package's than Python's own, torch or NumPy."""
    package = compiled_package(function)
    return package not in _PURE and sys.stdlib_module_names.isdisjoint((package, f"_{package}"))


class UnheardCode:
    """Finds the compiled code that a function can reach by its names, and of whose calls no hook hears.

    A hook hears only of built-in functions. Cython, nanobind, numba, cffi and ctypes have callable objects instead.
    """

    def __init__(self) -> None:
        self._searched: dict[tuple[int, int], object] = {}

    def packages(self, frame: FrameType) -> set[str]:
        """The packages of such code, for a function that begins."""
        code = frame.f_code
        names = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
        tables = (frame.f_globals, sys.modules)
        latest = [*frame.f_locals.values(), *(table.get(name) for table in tables for name in names)]
        reached: dict[int, Any] = {}
        while new := {id(each): each for each in latest if type(each) not in _PLAIN and id(each) not in reached}:
            reached |= new
            latest = [member for each in new.values() for member in self._items(each, code) + _members(each, names)]
        found = list(reached.values())
        if not _COMPUTE_NAMES.isdisjoint(code.co_names):
            found += [member for each in reached.values() for member in _attributes(each).values()]
        return {package for each in found if (package := _unheard_package(each))} - _PURE

    def _items(self, value: Any, code: CodeType) -> list[Any]:
        """What a container holds. A large one is searched once for each function, and modules only by their names."""
        container = next((each for each in _CONTAINERS if issubclass(type(value), each)), None)
        if container is None or value is sys.modules or (id(value), id(code)) in self._searched:
            return []
        items = list(dict.values(value) if container is dict else container.__iter__(value))
        if len(items) > _LARGE:
            self._searched[id(value), id(code)] = value, code
        return items


def _unheard_package(value: Any) -> str | None:
    if type(value) is functools.partial and type(value.func) is BuiltinFunctionType:  # It calls from C.
        return compiled_package(value.func) if is_extension(value.func) else None
    if type(value).__name__ in _UNHEARD:
        return package_of(str(value.__module__))
    cls: type = type(value)
    return _compiler_of(cls)


@functools.lru_cache(maxsize=4096)
def _compiler_of(cls: type) -> str | None:
    """The package of a class whose instances run compiled code when called, or load it when asked for a name."""
    if any(base.__name__ in ("CDLL", "CFuncPtr", "LibraryLoader") for base in cls.__mro__):
        return "ctypes"
    if any(package_of(str(base.__module__)) in ("cffi", "cffi_backend") for base in cls.__mro__):
        return "cffi"
    callers = [base for base in cls.__mro__ if type(vars(base).get("__call__")).__name__ in _COMPILED_METHODS]
    if not callers or issubclass(cls, type):
        return None
    package = package_of(str(callers[0].__module__))
    if package in _PURE or not sys.stdlib_module_names.isdisjoint((package, f"_{package}")):
        return None
    return package if package in sys.modules else package_of(str(cls.__module__))  # A base's module may be a mere name.


def _attributes(value: Any) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):
        return object.__getattribute__(value, "__dict__")
    return {}


def _members(value: Any, names: set[str]) -> list[Any]:
    """What code with these names may reach from a value in one step. None of the value's own code runs."""
    cls = type(value)
    if cls is functools.partial:
        return [value.func, value.args, value.keywords]
    if cls in (MethodType, staticmethod):
        return [value.__func__]
    tables = [*map(vars, (value if issubclass(cls, type) else cls).__mro__), _attributes(value)]
    children = [tables[-1].get(name) for name in MODULE_MEMBERS] if issubclass(cls, nn.Module) else []
    return children + [table[name] for table in tables for name in names if name in table]
