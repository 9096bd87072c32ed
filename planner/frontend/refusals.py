"""Shows a refusal that ends a script as a few lines: the script's own, and the message."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from planner import patches
from planner.capture.state import LIBRARIES
from planner.errors import PlannerError

_NOT_THE_SCRIPT = [Path(__file__).parents[1], Path(torch.__file__).parent, *map(Path, LIBRARIES)]


def without(hidden: Sequence[Path], traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames of the files in these folders."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        if not any(map(Path(entry.tb_frame.f_code.co_filename).is_relative_to, hidden)):
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def shorten(error: BaseException) -> BaseException:
    """Leave one of planner's errors only the script's lines, since its message says all. Any other stays as it is."""
    if isinstance(error, PlannerError):
        error.__context__, error.__cause__ = error.__cause__ or error.__context__, None  # For a debugger.
        error.with_traceback(without(_NOT_THE_SCRIPT, error.__traceback__))
    return error


@patches.Shared
def _shortening() -> Iterator[patches.Patch]:
    def show(plain: Callable[..., Any], kind: Any, error: BaseException, traceback: TracebackType | None) -> None:
        plain(kind, error, shorten(error).__traceback__ if isinstance(error, PlannerError) else traceback)

    yield patches.wrap(sys, "excepthook", show, "pipeline", "A refusal would come after the frames of a whole capture.")


@contextmanager
def short_refusals() -> Iterator[None]:
    """A context in which an uncaught error of planner's is shortened, and so is one that is raised out of it."""
    with _shortening():
        yield
        if isinstance(error := sys.exc_info()[1], PlannerError):
            vars(error)["_shortening"] = _shortening()
