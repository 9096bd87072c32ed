"""Finds the user's own line, for a message."""

from __future__ import annotations

import inspect
import sysconfig
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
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


def _running_frame() -> traceback.FrameSummary | None:
    """The innermost of this thread's frames that is the user's. The stack is walked no further than that."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            return traceback.FrameSummary(file, number, "", lookup_line=False)
    return None


def current_line() -> str:
    """`user_line` of this thread's stack."""
    return user_line([frame] if (frame := _running_frame()) else [])


def current_place() -> str:
    """The file and the number of the user's line that is running."""
    return f"{frame.filename}:{frame.lineno}" if (frame := _running_frame()) else "the prompt"


def lines_on_nodes() -> AbstractContextManager[Any]:
    """A context in which each node that this thread traces gets the user's line, for `line_of`.

    torch's own record has only the functions that are named `forward`, and takes a tenth of an export's time.
    """

    def create_node(plain: Any, tracer: fx.proxy.TracerBase, *args: Any, **kwargs: Any) -> fx.Node:
        tracer.record_stack_traces = False
        node = plain(tracer, *args, **kwargs)
        node.meta[__name__] = current_line()
        if modules := node.meta.get("nn_module_stack"):  # Export would go through the outer ones again and again.
            node.meta["nn_module_stack"] = dict([next(reversed(modules.items()))])
        return node

    return patches.wrap(fx.proxy.TracerBase, "create_node", create_node, "thread", "Errors name the user's line.")


def line_of(node: fx.Node) -> str:
    """The user's line that made a node."""
    return node.meta.get(__name__) or user_line([])
