"""Reads the variables of the script's running functions."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

_READERS = frozenset({"locals", "vars", "f_locals"})
"""The names by which a function may get the dict of its variables."""


def variables_of(frame: FrameType) -> list[tuple[str, Any]]:
    """A frame's local and global variables.

    Before Python 3.13 a function's frame keeps a copy of those that were read, and with it a model that the script
    deletes later. So the copy is emptied, unless the function may have it from `locals()`.
    """
    own, code = frame.f_locals, frame.f_code
    variables = [*own.items(), *frame.f_globals.items()]
    if type(own) is dict and code.co_flags & inspect.CO_OPTIMIZED and _READERS.isdisjoint(code.co_names):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if frame.f_trace is None else ():
            own.pop(name, None)
    return variables
