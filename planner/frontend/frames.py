"""Reads the variables of the script's running functions."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

_OWN_REFERENCES = 3
"""The frame's, a variable's and an argument's."""


def variables_of(frame: FrameType) -> list[tuple[str, Any]]:
    """A frame's local and global variables.

    Before Python 3.13 a function's frame keeps a copy of those that were read, and with it a model that the script
    deletes later. So the copy is emptied, unless the script has it from `locals()`.
    """
    own, code = frame.f_locals, frame.f_code
    variables = [*own.items(), *frame.f_globals.items()]
    if type(own) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(own) == _OWN_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if frame.f_trace is None else ():
            own.pop(name, None)
    return variables
