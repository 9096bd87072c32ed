"""Has a SIGTERM wait until the jobs of this process have saved. It does nothing if the script handles that signal.

The process then dies of the signal, as it would have. No exception passes through the script.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from pathlib import Path
from types import FrameType
from typing import ClassVar, Protocol

import torch

from planner.errors import PlannerError
from planner.protocol import exiting
from planner.protocol.timeouts import start_thread

logger = logging.getLogger(__name__)

PATIENCE_S = 10.0
"""The time to wait for the next step. After that a job saves wherever the script is, and that step is done again."""
DEADLINE_S = 120.0
_AGAIN_S = 0.01
_PACKAGE = Path(__file__).parents[1]
_OPTIMIZERS = Path(torch.optim.__file__).parent
_AROUND_THE_SCRIPT = [_PACKAGE / name for name in ("__main__.py", "cli", "launch/script.py")]


class Saves(Protocol):
    """A job."""

    def may_be_stepping(self) -> bool: ...

    def save_for_exit(self, *, at_first_call: bool) -> None: ...


class _Process:
    """Signals are the whole process's, and so is this."""

    unsaved: ClassVar[weakref.WeakSet[Saves]] = weakref.WeakSet()
    pid = 0
    asked_at_s: float | None = None


def save_before_exit(job: Saves) -> None:
    """Have a job saved on SIGTERM."""
    _Process.unsaved.add(job)
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _Process.pid = os.getpid()
        signal.signal(signal.SIGTERM, _handle)


def is_asked() -> bool:
    """Whether a SIGTERM waits for the jobs to save."""
    return _Process.asked_at_s is not None


def save_if_asked(job: Saves, *, at_first_call: bool) -> None:
    """Save a job here, if that was asked for. The last one ends the process."""
    if _Process.asked_at_s is not None and job in _Process.unsaved:
        _save(job, at_first_call=at_first_call)


def forget(job: Saves) -> None:
    """Note that a job has nothing more to save. After the last, SIGTERM is as it was."""
    _Process.unsaved.discard(job)
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and not _Process.unsaved and signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if _Process.asked_at_s is not None:
            _die()


def _save(job: Saves, *, at_first_call: bool) -> None:
    try:
        job.save_for_exit(at_first_call=at_first_call)
    except Exception as error:
        logger.error("The job could not be saved on SIGTERM: %s", error)
    forget(job)


def _handle(_signal: int, frame: FrameType | None) -> None:
    if os.getpid() != _Process.pid or not _Process.unsaved:  # A forked child has this handler, but not the jobs.
        _die()
    if _Process.asked_at_s is None:
        _Process.asked_at_s = time.monotonic()
        # The same signal ends a DataLoader's processes, and that ends the script.
        exiting.register(_save_all, needs_workers=True)
        start_thread("terminate", _insist)
    elif time.monotonic() > _Process.asked_at_s + DEADLINE_S:
        _die()
    elif frame and not any(_is_own(each) for each, _ in traceback.walk_stack(frame)):
        with contextlib.suppress(PlannerError):  # The script's next call meets it again.
            if not any(job.may_be_stepping() for job in _Process.unsaved):
                _save_all()


def _save_all() -> None:
    for job in list(_Process.unsaved) if os.getpid() == _Process.pid else ():
        _save(job, at_first_call=False)


def _is_own(frame: FrameType) -> bool:
    """Whether it may be in the middle of changing a job."""
    path = Path(frame.f_code.co_filename)
    if path.is_relative_to(_OPTIMIZERS):
        return True
    return path.is_relative_to(_PACKAGE) and not any(map(path.is_relative_to, _AROUND_THE_SCRIPT))


def _insist() -> None:
    time.sleep(PATIENCE_S)
    while True:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(_AGAIN_S)


def _die() -> None:
    for stream in (sys.stdout, sys.stderr) if os.getpid() == _Process.pid else ():
        with contextlib.suppress(Exception):  # The script may have closed it, or be writing to it.
            stream.flush()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
