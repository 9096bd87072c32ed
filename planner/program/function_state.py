"""The Python state that a Function or a custom operator reads. A worker that imports it has a copy of its own."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from planner.program.torch_internals import custom_operator_functions, untraced

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_MAX_ITEMS = 64


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):  # An empty one is likelier a cache than a setting.
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return 0 < len(value) <= _MAX_ITEMS and all(type(item) in _PLAIN for item in items)
    return type(value) in _PLAIN


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _package(value: Any) -> str:
    owner = value if isinstance(value, (type, types.FunctionType)) else type(value)
    return str(value.__name__ if isinstance(value, types.ModuleType) else owner.__module__).partition(".")[0]


def _is_users(value: Any) -> bool:
    """Whether a Python module, a class, a function or an object's class comes from no installed package."""
    file = getattr(sys.modules.get(_package(value)), "__file__", None)
    installed = file is None or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return not (installed or _package(value) in ("planner", "torch") or _is_standard(Path(str(file))))


def _is_standard(file: Path) -> bool:
    """Whether a file that lies in no folder of packages is of the standard library."""
    home = Path(os.__file__).parent
    return home in file.parents or home.parent / "DLLs" in file.parents


def _assigned(table: Mapping[str, Any]) -> set[str]:
    """The globals that a module's own functions assign to."""
    own = [f for f in table.values() if isinstance(f, types.FunctionType) and f.__globals__ is table]
    return {step.argval for f in own for step in _instructions(f.__code__) if step.opname == "STORE_GLOBAL"}


@functools.lru_cache(maxsize=None)
def _places(roots: tuple[Any, ...]) -> dict[str, tuple[Mapping[str, Any], str]]:
    """The globals and attributes that these functions name, and the functions that they call: those of their package,
    and the user's own. So too with the environment variables that the user's name.

    A library's private global that no function assigns to is left out unless it is a number: it may tell what the
    machine has. A worker's proof covers that, and its tensors.
    """
    places: dict[str, tuple[Mapping[str, Any], str]] = {}
    assigned: dict[str, set[str]] = {}
    functions = list(map(inspect.unwrap, roots))
    for function in functions:  # It grows.
        if not isinstance(function, types.FunctionType) or _package(function) == "torch":
            continue
        table, steps = function.__globals__, list(_instructions(function.__code__))
        module = table["__name__"]
        if module not in assigned:
            assigned[module] = _assigned(table)
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        if _is_users(function) and not {"environ", "getenv"}.isdisjoint(function.__code__.co_names):
            texts = (each for each in function.__code__.co_consts if isinstance(each, str) and each.isidentifier())
            places.update({f"os.environ.{text}": (os.environ, text) for text in texts})
        for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & table.keys():
            named = {f"{module}.{name}": (table, name)}
            value = table[name]
            if (_package(value) == _package(function) or _is_users(value)) and hasattr(value, "__dict__"):
                named.update({f"{module}.{name}.{key}": (vars(value), key) for key in attributes & vars(value).keys()})
            for label, (holder, key) in named.items():
                setting = not key.startswith("_") or key in assigned[module] or type(holder[key]) in (int, float)
                if setting or isinstance(value, type) or _is_users(function):
                    places[label] = holder, key
                called = getattr(holder[key], "__func__", None) if type(holder[key]) is staticmethod else holder[key]
                if isinstance(called, types.FunctionType) and called not in functions:
                    functions += [called] if _package(called) == _package(function) or _is_users(called) else []
    return places


def _as_text(value: Any, *, tensors: bool) -> str | None:
    if tensors and type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        with untraced():
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return f"a tensor of shape {list(value.shape)} with checksum {zlib.crc32(data.data):08x}"
    return repr(value) if _is_plain(value) else None


def _state(roots: tuple[Any, ...], *, tensors: bool) -> dict[str, str]:
    values = {label: holder.get(key) for label, (holder, key) in sorted(_places(roots).items())}
    return {label: text for label, value in values.items() if (text := _as_text(value, tensors=tensors)) is not None}


def function_state(cls: type) -> dict[str, str]:
    """The tensors, numbers, strings and short lists that a Function reads outside its arguments, as text by name."""
    methods = tuple(getattr(cls, name) for name in ("forward", "backward", "setup_context"))
    return _state(methods, tensors=_is_users(cls))  # A library's tensors are its caches.


def operator_state(op: str) -> dict[str, str]:
    """The same for an operator, by the name that a graph has for it."""
    functions = custom_operator_functions("::".join(op.split(".")[:2]))
    return _state(functions, tensors=any(map(_is_users, functions)))
