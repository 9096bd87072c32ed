"""Finds the attributes of modules that a forward looks at. The others cannot change what was captured."""

from __future__ import annotations

import enum
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import nn

from planner import patches
from planner.capture.outside import watching_calls, watching_doors
from planner.capture.slots import StateSlot
from planner.capture.source import current_line

_OWN_BOOKKEEPING = frozenset({"torch", "planner", *sys.stdlib_module_names})
_OF_MODULES = vars(nn.modules.module)
_IMMUTABLE = 1 << 8
"""The flag of a class that is built in."""


class Reads:
    """The names that were looked up on any module, whether or not it had them, unless the run had just set them."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._everything = False
        self._untouched: dict[int, object] = {}
        self._assigned: dict[tuple[int, str], nn.Module] = {}
        """The attributes that the current run has assigned to, by the module's id and the name."""
        self.lines: dict[str, str] = {}
        """The user's line for each name that was assigned to on a module."""
        self.functions: dict[CodeType, dict[str, Any]] = {}
        """The functions that have run, each with its globals."""
        self.variables: set[str | None] = set()
        """The environment variables that the forward has read. None stands for all."""

    def begin_run(self) -> None:
        """Note that the forward starts anew."""
        self._assigned.clear()

    def blind_assignments(self) -> list[StateSlot]:
        """The plain attributes that the current run has assigned to, and whose old values nothing has looked at."""
        own = ((module, name) for (_, name), module in self._assigned.items() if name in vars(module))
        return [StateSlot(vars(module), name, name, module) for module, name in own if self.unread(module, name)]

    def unread(self, module: nn.Module | None, name: str) -> bool:
        """Whether it is certain that nothing has looked at this attribute."""
        seen_through = type(module).__getattribute__ in (object.__getattribute__, nn.Module.__getattribute__)
        return seen_through and not self._everything and name not in self._names

    def untouched(self, value: object) -> bool:
        """Whether it is certain that nothing has looked into this object of a module's, by whatever way."""
        return id(value) in self._untouched

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        """Note what the block looks up. Code that goes through a module's `__dict__` may have read anything."""

        def look_up(module: nn.Module, name: str) -> Any:
            # Each call from here would pass through the hooks that watch the forward, so the usual case makes none.
            if name not in names and (id(module), name) not in self._assigned:
                names.add(name)
            if name == "__dict__" and (frame := sys._getframe(1)).f_globals is not _OF_MODULES:
                self._everything |= not _is_bookkeeping(frame)
            return following.look_up(module, name)

        def look_into(value: object, name: str) -> Any:
            if name != "__class__" and not (name == "__dict__" and _is_bookkeeping(sys._getframe(1))):
                self._untouched.pop(id(value), None)
            return object.__getattribute__(value, name)

        def assign(plain: Any, module: nn.Module, name: str, value: Any) -> None:
            plain(module, name, value)
            if id(module) in own:
                self._assigned[id(module), name], self.lines[name] = module, current_line()

        class Following(threading.local):
            look_up = staticmethod(nn.Module.__getattribute__)

        own, names, following = set(map(id, model.modules())), self._names, Following()
        if getattr(following.look_up, "__module__", "").startswith("planner."):  # It only makes other threads wait.
            following.look_up = object.__getattribute__
        values = (value for module in model.modules() for value in vars(module).values())
        self._untouched = {id(value): value for value in values if _is_plain_object(value)}
        reason = "A capture holds for as long as what the forward has read stays the same."
        readers = {nn.Module: look_up} | dict.fromkeys(map(type, self._untouched.values()), look_into)
        with (
            patches.together(
                patches.replace(cls, "__getattribute__", f, "thread", reason) for cls, f in readers.items()
            ),
            patches.wrap(nn.Module, "__setattr__", assign, "thread", reason),
            watching_doors(self.variables),
        ):
            yield

    def noting_functions(self) -> AbstractContextManager[None]:
        """Note the Python functions that this thread runs in the block, and refuse calls that no capture can follow."""
        return watching_calls(self.functions)


def _is_bookkeeping(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_BOOKKEEPING


def _is_plain_object(value: object) -> bool:
    """Whether all of its state is in attributes that are looked up in the ordinary way, as a trainer's is."""
    classes = type(value).__mro__[:-1]
    ordinary = all(not cls.__flags__ & _IMMUTABLE and "__getattribute__" not in vars(cls) for cls in classes)
    return bool(classes) and ordinary and not callable(value) and not isinstance(value, enum.Enum)
