"""Addresses one value of Python state: an attribute, an item of a container, a global or a closure's variable."""

from __future__ import annotations

import enum
import types
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import nn


class Absent(enum.Enum):
    """What an empty slot holds."""

    ABSENT = "absent"


ABSENT = Absent.ABSENT


@dataclass(frozen=True, eq=False)
class StateSlot:
    """One key of one holder. Slots are equal if they have the very same holder."""

    holder: Any
    """A dict, which may be an object's `__dict__`; a list, a deque, a set or a cell; or an object that has `key`."""
    key: Any
    label: str = ""
    module: nn.Module | None = None
    """The module whose attribute it is, if it is one."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StateSlot) and self.holder is other.holder and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __str__(self) -> str:
        return self.label

    def get(self) -> Any:
        """The value, or `ABSENT`. That of a set's element is None."""
        holder, key = self.holder, self.key
        if isinstance(holder, dict):
            return holder.get(key, ABSENT)
        if isinstance(holder, (list, deque)):
            return holder[key] if key < len(holder) else ABSENT
        if isinstance(holder, set):
            return None if key in holder else ABSENT
        if isinstance(holder, types.CellType):
            try:
                return holder.cell_contents
            except ValueError:
                return ABSENT
        return vars(holder).get(key, ABSENT) if isinstance(holder, type) else getattr(holder, key, ABSENT)

    def put(self, value: Any) -> None:
        """Store a value. `ABSENT` empties the slot, and in a sequence all after it."""
        holder, key = self.holder, self.key
        if value is self.get():
            return
        if isinstance(holder, dict):
            holder.pop(key) if value is ABSENT else holder.__setitem__(key, value)
        elif isinstance(holder, (list, deque)):
            while value is ABSENT and len(holder) > key:
                holder.pop()
            if value is not ABSENT:
                holder.__setitem__(key, value) if key < len(holder) else holder.append(value)
        elif isinstance(holder, set):
            holder.discard(key) if value is ABSENT else holder.add(key)
        else:
            name = "cell_contents" if isinstance(holder, types.CellType) else key
            delattr(holder, name) if value is ABSENT else setattr(holder, name, value)
