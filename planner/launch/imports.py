"""Waits for the script to import a library. Importing it earlier would miss the variables that the script sets."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._finding = name, then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._then(module)

            loader.exec_module = exec_module
        return spec


@contextmanager
def after_import(name: str, then: Callable[[ModuleType], None]) -> Iterator[None]:
    """Call `then` with a Python module as soon as it is imported, within the block or before it."""
    if name in sys.modules:
        then(sys.modules[name])
    sys.meta_path.insert(0, finder := _Finder(name, then))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
