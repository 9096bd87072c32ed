"""Watches the globals of torch, NumPy and the standard library that a model's code names, such as `F.gelu`.

Planner and torch replace some of them during a capture. So they are only compared between calls, and never put back.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from planner.capture.dict_watch import DictWatch, dict_behind
from planner.capture.slots import ABSENT

_GETTER = re.compile(r"(get|is|are)_(?!grad_enabled|autocast|rng_state|device_module)|initial_seed")
"""The functions of torch that tell of a switch, but for those that each call's signature has."""
_STREAMS = ("stdin", "stdout", "stderr")


class TorchGlobals:
    """What the names held when they were noted."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = packages
        self._names: dict[tuple[int, str], tuple[str, Mapping[str, Any], Any]] = {}
        self._switches: dict[str, tuple[Callable[[], Any], Any]] = {}

    def modules(self, scope: Mapping[str, Any], used: Collection[str], named: frozenset[str]) -> Iterator[ModuleType]:
        """The packages' modules that code may reach, if it has `used` these globals and `named` these attributes."""
        waiting, seen = [scope.get(name) for name in used], set()
        while waiting:
            if not isinstance(module := waiting.pop(), ModuleType):
                continue
            package = str(vars(module).get("__name__")).partition(".")[0]
            if package in self._packages and package != "planner" and id(module) not in seen:
                seen.add(id(module))
                yield module
                waiting += [vars(module)[name] for name in named & vars(module).keys()]

    def note(self, table: Mapping[str, Any], used: Collection[str], named: frozenset[str]) -> None:
        """Note the public functions that a library's code may call, since a script can replace them."""
        for module in self.modules(table, used, named):
            own = (name for name in named & vars(module).keys() if callable(vars(module)[name]) and name[0] != "_")
            self._add(module.__name__, vars(module), own)

    def note_all(self, module: ModuleType, named: frozenset[str]) -> None:
        """Note all that the user's code may read of a module, whether or not it is there yet."""
        public = [name for name in named if name.isidentifier() and name[0] != "_"]
        self._add(module.__name__, vars(module), (name for name in public if module is not sys or name not in _STREAMS))
        for name in public:
            if module is torch and _GETTER.match(name) and name in vars(torch):
                self._add_switch(f"torch.{name}()", vars(torch)[name])
            elif module.__name__.startswith("torch.backends") and hasattr(type(module), name):
                self._add_switch(f"{module.__name__}.{name}", partial(getattr, module, name))

    def note_modules(self, model: nn.Module) -> None:
        """Note the forwards of torch's own layers."""
        for cls in {cls for module in model.modules() for cls in type(module).__mro__}:
            if cls.__module__.startswith("torch."):
                self._add(cls.__name__, vars(cls), iter(["forward"]))

    def _add(self, label: str, table: Mapping[str, Any], names: Iterator[str]) -> None:
        self._names |= {(id(table), name): (label, table, table.get(name, ABSENT)) for name in names}

    def _add_switch(self, label: str, read: Callable[[], Any]) -> None:
        with contextlib.suppress(TypeError, RuntimeError):  # It tells of its argument, or of what this build lacks.
            self._switches[label] = read, read()

    @cached_property
    def _watch(self) -> tuple[DictWatch, list[list[tuple[str, str, Mapping[str, Any], Any]]]]:
        """A watch on the tables, and the names in each. All must have been noted by now."""
        groups: dict[int, list[tuple[str, str, Mapping[str, Any], Any]]] = {}
        for (number, name), (label, table, value) in self._names.items():
            groups.setdefault(number, []).append((name, label, table, value))
        tables: list[Any] = [dict_behind(group[0][2]) for group in groups.values()]
        return DictWatch(tables), list(groups.values())

    def change(self) -> str | None:
        """The name of something that is no longer as it was. A module that has been imported since is no change."""
        watch, groups = self._watch
        for index in watch.suspects():
            for name, label, table, value in groups[index]:
                now = table.get(name, ABSENT)
                if now is not value and not isinstance(now, (ModuleType, *[type(value)] * _is_data(value))):
                    return f"{label}.{name}"
            watch.clear(index)
        return next((label for label, (read, value) in self._switches.items() if read() != value), None)


def _is_data(value: Any) -> bool:
    """Whether the snapshot itself compares it, and by value."""
    return isinstance(value, (bool, int, float, str, tuple, list))
