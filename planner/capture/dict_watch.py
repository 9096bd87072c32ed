"""Tells which of very many dicts may have been written to, without looking into them.

Up to Python 3.12, each write to a dict gives it a new version tag (PEP 509), whether Python or compiled code makes it.
Storing the object that a key already has may keep the tag, and so does `OrderedDict.move_to_end`. NumPy gathers all
tags in one call. Later Pythons have no tag that sees every write, so there the contents are compared, in C.
"""

from __future__ import annotations

import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

HAS_TAGS = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32
_WORD_BYTES = 8
_TAG_OFFSET = object.__basicsize__ + 8
"""The tag follows the object's header and the dict's length."""


class MemoryWords:
    """Words at ascending addresses, each in an object that the caller keeps alive."""

    def __init__(self, addresses: np.ndarray) -> None:
        self._first = int(addresses[0]) if len(addresses) else 0
        self._offsets = (addresses - self._first) // _WORD_BYTES

    def read(self) -> np.ndarray:
        """What they hold now. There must be at least one."""
        # Only those words of this array may be read, so it must never be stored where anything could find it.
        span = {"data": (self._first, True), "shape": (int(self._offsets[-1]) + 1,), "typestr": "=u8", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=span)).take(self._offsets)


class DictWatch:
    """Keeps a set of suspects among some dicts. At first all are, and a dict that was cleared becomes one again."""

    def __init__(self, dicts: Iterable[dict[Any, Any]]) -> None:
        self._dicts = list(dicts)  # Holding them keeps their addresses valid.
        if not all(issubclass(cls, dict) for cls in set(map(type, self._dicts))):
            raise TypeError("Only dicts have version tags.")
        self._suspected = np.ones(len(self._dicts), dtype=bool)
        addresses = np.fromiter(map(id, self._dicts), np.int64, len(self._dicts)) + _TAG_OFFSET
        self._order = np.argsort(addresses)  # Memory is read quicker in its own order.
        self._tags = MemoryWords(addresses[self._order])
        self._seen: Any = None

    def suspects(self) -> list[int]:
        """The indices of the dicts that may have changed since they were last cleared."""
        if HAS_TAGS and self._dicts:
            now: Any = self._tags.read()
            if self._seen is not None:
                self._suspected[self._order[now != self._seen]] = True
        else:
            now = self._contents()
            if self._seen is not None and not (now[0] == self._seen[0] and identical(now[1], self._seen[1])):
                self._suspected[:] = True
        self._seen = now
        return np.flatnonzero(self._suspected).tolist()

    def clear(self, indices: int | list[int]) -> None:
        """Note that these dicts were looked at, and found in order, after the last call of `suspects`."""
        self._suspected[indices] = False

    def _contents(self) -> tuple[list[int], list[Any]]:
        lengths = list(map(dict.__len__, self._dicts))
        filled = list(filter(dict.__len__, self._dicts))
        return lengths, [*chain.from_iterable(map(dict.keys, filled)), *chain.from_iterable(map(dict.values, filled))]


def identical(one: Collection[Any], other: Collection[Any]) -> bool:
    """Whether two sequences hold the very same objects."""
    return len(one) == len(other) and all(map(operator.is_, one, other))


def dict_behind(table: Any) -> dict[Any, Any] | None:
    """The dict that alone decides what lookups in a mapping give, such as that of a class's `vars`, if there is one."""
    if type(table) is MappingProxyType:
        [table] = gc.get_referents(table)
    return table if type(table) in (dict, OrderedDict) else None
