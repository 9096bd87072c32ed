"""Finds the user's own line, for a message."""

from __future__ import annotations

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx

from planner import patches

LIBRARIES = (*map(sysconfig.get_path, ("purelib", "stdlib")), str(Path(torch.__file__).parents[1]), "<frozen")
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")


def user_line(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost frame that is not torch's or ours."""
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(_NOT_THE_USERS)), None)
    return f"{frame.filename}:{frame.lineno}: {frame.line}" if frame else "a module of torch"


def _running_frame() -> FrameType | None:
    """The innermost of this thread's frames that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


def current_line() -> str:
    """`user_line` of this thread's stack."""
    if (frame := _running_frame()) is None:
        return user_line([])
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


def current_place() -> str:
    """The file and the number of the user's line that is running."""
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if (frame := _running_frame()) else "the prompt"


def lines_on_nodes() -> AbstractContextManager[Any]:
    """A context in which each node that this thread traces gets the user's line, for `line_of`.

    torch's own record has only the functions that are named `forward`, and takes a tenth of an export's time.
    """

    def create_node(plain: Any, tracer: fx.proxy.TracerBase, *args: Any, **kwargs: Any) -> fx.Node:
        tracer.record_stack_traces = False
        node = plain(tracer, *args, **kwargs)
        if node.op != "placeholder":
            note_line(node)
        return node

    return patches.wrap(fx.proxy.TracerBase, "create_node", create_node, "thread", "Errors name the user's line.")


def note_line(node: fx.Node) -> None:
    """Give a node the user's line that is running."""
    node.meta[__name__] = current_line()


def line_of(node: fx.Node) -> str:
    """The user's line that made a node."""
    return node.meta.get(__name__) or user_line([])
