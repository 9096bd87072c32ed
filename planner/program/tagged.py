"""Values as JSON that keeps their types: on the wire, in checkpoints and in programs.

None, booleans, strings, ordinary numbers and lists stand for themselves. Every other value is an object with one key,
its tag, such as `{"tuple": [1, 2]}` or `{"dtype": "float32"}`. Each use adds tags of its own, as for tensors.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Mapping, Tuple

import torch

from planner.errors import ConfigError

MAX_DEPTH = 100
_MAX_INT = 2**63

Writers = Mapping[type, Tuple[str, Callable[[Any], Any]]]
"""For a type, its tag and a function that gives the content."""
Readers = Mapping[str, Tuple[type, Callable[[Any], Any]]]
"""For a tag, the type of its content and a function that makes the value from that."""

_PLAIN = frozenset({type(None), bool, str})
_ATOMS = _PLAIN | {int, float}
_ENUMS: dict[str, type] = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


def torch_name(value: torch.dtype | torch.layout | torch.memory_format) -> str:
    """`float32` for `torch.float32`."""
    return str(value).rpartition(".")[2]


def torch_value(kind: str, name: object) -> Any:
    """The dtype, layout or memory format of that name."""
    value = vars(torch).get(name) if isinstance(name, str) else None
    if not isinstance(value, _ENUMS[kind]):
        raise ConfigError(f"torch {torch.__version__} has no {kind} {name!r:.40}. Upgrade torch on this machine.")
    return value


def _dict(pairs: list[Any]) -> dict[Any, Any]:
    if not all(type(pair) is list and len(pair) == 2 and type(pair[0]) in _ATOMS for pair in pairs):
        raise ValueError("a key is neither a string nor a number")
    return dict(pairs)


_WRITERS: Writers = {complex: ("complex", repr), **{cls: (kind, torch_name) for kind, cls in _ENUMS.items()}}
_READERS: Readers = {
    "tuple": (list, tuple),
    "dict": (list, _dict),
    "float": (str, float),
    "complex": (str, complex),
    "int": (str, partial(int, base=16)),
    **{kind: (str, partial(torch_value, kind)) for kind in _ENUMS},
}


def encode(value: Any, writers: Writers, depth: int = 0) -> Any:
    """Turn a value into JSON. Raises TypeError, with words for the part that has no form."""
    if type(value) in _PLAIN or isinstance(value, str):
        return value
    if isinstance(value, int):  # Python refuses to convert very long integers to and from decimal.
        return int(value) if -_MAX_INT <= value < _MAX_INT else {"int": hex(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(float(value))}
    if depth >= MAX_DEPTH:
        raise TypeError(f"value that is nested more than {MAX_DEPTH} deep, or holds itself,")
    if isinstance(value, (list, tuple)):
        if _PLAIN.issuperset(map(type, value)):  # Such as the names of all weights.
            items = list(value)
        else:
            items = [
                item
                if (cls := type(item)) in _PLAIN or (cls is int and -_MAX_INT <= item < _MAX_INT)
                else encode(item, writers, depth + 1)
                for item in value
            ]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        if _PLAIN.issuperset(map(type, value)):
            pairs = [[key, v if type(v) in _PLAIN else encode(v, writers, depth + 1)] for key, v in value.items()]
            return {"dict": pairs}
        if not all(key is None or isinstance(key, (str, int, float)) for key in value):
            raise TypeError("dict whose keys are not strings or numbers")
        return {"dict": [[encode(key, {}), encode(item, writers, depth + 1)] for key, item in value.items()]}
    for table in (writers, _WRITERS):
        for kind, (tag, write) in table.items():
            if isinstance(value, kind):
                return {tag: encode(write(value), writers, depth + 1)}
    raise TypeError(type(value).__qualname__)


def decode(data: Any, readers: Readers, depth: int = 0) -> Any:
    """Make the value that `encode` was given. Raises ValueError if the data is malformed."""
    if type(data) in _ATOMS:
        return data
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(data, (list, tuple)):
        if _ATOMS.issuperset(map(type, data)):
            return list(data)
        return [item if type(item) in _ATOMS else decode(item, readers, depth + 1) for item in data]
    if isinstance(data, dict) and len(data) == 1:
        [(tag, content)] = data.items()
        reader = readers.get(tag) or _READERS.get(tag)
        # The content is on its value's own level, and a dict's pairs are on none.
        if reader and type(content := decode(content, readers, depth - (tag == "dict"))) is reader[0]:
            return reader[1](content)
    raise ValueError("it holds a value of no known type")
