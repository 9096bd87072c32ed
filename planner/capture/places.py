"""The containers that make up a model's Python state, and the check that they still hold what they held."""

from __future__ import annotations

import enum
import functools
import operator
import os
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from planner.capture.dict_watch import HAS_TAGS, DictWatch, dict_behind, identical
from planner.capture.slots import ABSENT, StateSlot
from planner.program import torch_internals

SIMPLE = (bool, int, float, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_CONTENTS = operator.attrgetter("cell_contents")


def same_value(a: Any, b: Any) -> bool:
    """Whether a capture that holds for one value holds for the other."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, (tuple, list)):  # `save_pretrained` puts an equal list in the config.
        return len(a) == len(b) and all(map(same_value, a, b))
    if isinstance(a, functools.partial):
        return same_value((a.func, a.args, *a.keywords.items()), (b.func, b.args, *b.keywords.items()))
    return isinstance(a, SIMPLE) and a == b


def _same_for_good(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, SIMPLE) and same_value(a, b))


def _never(_: Any) -> bool:
    return False


def _frozen(value: Any) -> Any:
    """TorchScript gives a new copy of a list or a dict at each reading, so they are compared as tuples."""
    if isinstance(value, (list, tuple, dict)):
        return tuple(map(_frozen, value.items() if isinstance(value, dict) else value))
    return value


class Place:
    """A container, a closure's cell, or some names of a dict, a class or an object, with what it held."""

    __slots__ = ("holder", "ignored", "keys", "label", "module", "saved", "unread")

    def __init__(self, label: str, holder: Any, keys: Collection[str] | None = None) -> None:
        self.label, self.holder, self.keys = label, holder, keys
        self.ignored: Collection[Any] = ()
        self.module: nn.Module | None = None
        self.unread: Callable[[Any], bool] = _never
        self.saved = dict(contents) if (contents := self.contents()) else {}

    @property
    def table(self) -> dict[Any, Any] | None:
        """The dict without a write to which the contents cannot change, if there is one."""
        if not HAS_TAGS and (self.keys is not None or self.ignored):  # Its other keys would raise false alarms.
            return None
        if self.keys is None and issubclass(type(self.holder), dict):  # `move_to_end` counts as no write.
            return None if issubclass(type(self.holder), OrderedDict) and len(self.saved) > 1 else self.holder
        return dict_behind(vars(self.holder) if isinstance(self.holder, type) else self.holder)

    def slot(self, key: Any) -> StateSlot:
        return StateSlot(self.holder, key, f"{self.label}.{key}".strip("."), self.module)

    def contents(self) -> dict[Any, Any]:
        holder = self.holder
        if self.keys is None and type(holder) in (dict, OrderedDict):
            return holder
        if self.keys is not None:
            if not isinstance(holder, (dict, type, type(os.environ))):
                return {key: getattr(holder, key) for key in self.keys if hasattr(holder, key)}
            table = vars(holder) if isinstance(holder, type) else holder
            return {key: table[key] for key in self.keys if key in table}
        if isinstance(holder, torch.jit.ScriptModule):
            return {key: _frozen(value) for key, value in torch_internals.script_attributes(holder).items()}
        if isinstance(holder, set):
            return dict.fromkeys(holder)
        if isinstance(holder, types.CellType):
            return {} if (value := self.slot("").get()) is ABSENT else {"": value}
        if isinstance(holder, dict):  # A subclass may make a new value at each lookup.
            return dict((OrderedDict if isinstance(holder, OrderedDict) else dict).items(holder))
        return dict(enumerate(holder))

    def changed(self, before: dict[Any, Any], same: Callable[[Any, Any], bool] = same_value) -> list[Any]:
        """The keys that hold something else than `before`."""
        if not (now := self.contents()) and not before:
            return []
        if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())) and [*now] == [*before]:
            return []
        return [key for key in before | now if not same(before.get(key, ABSENT), now.get(key, ABSENT))]

    def _is_reordered(self) -> bool:
        """Whether a loop over a dict would meet its entries in another order."""
        if self.keys is not None or self.module is not None or not issubclass(type(self.holder), dict):
            return False
        now = self.contents()
        common = (now.keys() & self.saved.keys()).difference(self.ignored)
        return [*filter(common.__contains__, now)] != [*filter(common.__contains__, self.saved)]

    def is_as_saved(self) -> bool:
        """Whether it has not changed, and cannot without a write to the holder. An equal list in it still could."""
        return all(key in self.ignored for key in self.changed(self.saved, _same_for_good)) and not self._is_reordered()

    def change(self) -> str | None:
        """The name of a slot that matters, and holds something else now."""
        keys = (key for key in self.changed(self.saved) if key not in self.ignored and not self.unread(key))
        return next((self.slot(key).label for key in keys), None) or (self.label if self._is_reordered() else None)

    def restore(self) -> None:
        """Put back the very objects that it held. Export leaves equal copies of lists, which no alias follows."""
        if not isinstance(self.holder, (torch.jit.ScriptModule, type(os.environ))):
            for key in self.changed(self.saved, operator.is_):
                self.slot(key).put(self.saved.get(key, ABSENT))


class PlaceWatch:
    """Finds a place that has changed. Every call asks, so Python looks only into those that may have."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places
        self._in_dicts: list[int] = []
        self._in_rows: list[int] = []
        self._in_cells: list[int] = []
        self._others: list[int] = []
        tables = [place.table for place in places]
        for index, (place, table) in enumerate(zip(places, tables, strict=True)):
            if table is not None:
                self._in_dicts.append(index)
            elif place.ignored or type(place.holder) not in (list, deque, set, types.CellType):
                self._others.append(index)
            elif type(place.holder) is types.CellType:
                (self._in_cells if place.saved else self._others).append(index)
            else:
                self._in_rows.append(index)
        self._dicts = DictWatch(table for table in tables if table is not None)
        rows, cells = ([places[index] for index in each] for each in (self._in_rows, self._in_cells))
        self._rows, self._cells = [row.holder for row in rows], [cell.holder for cell in cells]
        self._lengths, self._values = [len(row.saved) for row in rows], [cell.saved[""] for cell in cells]
        self._items = [item for row in rows for item in (row.saved if type(row.holder) is set else row.saved.values())]

    def change(self) -> str | None:
        """The name of the first slot that no longer holds what it held."""
        suspects = {self._in_dicts[number]: number for number in self._dicts.suspects()}
        rest = (*self._others, *self._suspected_rows(), *self._suspected_cells())
        for index in sorted([*suspects, *rest]):
            place = self._places[index]
            if place.is_as_saved():
                if index in suspects:
                    self._dicts.clear(suspects[index])
            elif (changed := place.change()) is not None:
                return changed
        return None

    def _suspected_rows(self) -> Sequence[int]:
        same_lengths = list(map(len, self._rows)) == self._lengths
        same = same_lengths and all(map(operator.is_, chain.from_iterable(self._rows), self._items))
        return () if same else self._in_rows

    def _suspected_cells(self) -> Sequence[int]:
        try:
            return () if identical(list(map(_CONTENTS, self._cells)), self._values) else self._in_cells
        except ValueError:  # One has been emptied.
            return self._in_cells
