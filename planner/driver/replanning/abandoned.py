"""Ends the sessions of jobs that the script has dropped without closing them, so that their workers free the memory."""

from __future__ import annotations

import gc
import weakref
from collections import deque
from concurrent import futures

from planner.driver.session import Session
from planner.protocol.timeouts import in_thread

_CLOSING: deque[futures.Future[None]] = deque(maxlen=64)
_PATIENCE_S = 30.0


def close_with(job: object, session: Session) -> weakref.finalize:
    """Have a session closed once its job is garbage."""
    finalizer = weakref.finalize(job, _close, session)
    finalizer.atexit = False
    return finalizer


def _close(session: Session) -> None:
    if not session.closed:  # A collection may interrupt any thread, also one that holds the session's locks.
        _CLOSING.append(in_thread("abandoned", session.close))


def collect() -> None:
    """Find the jobs that are garbage, and wait until their workers are free."""
    gc.collect()
    futures.wait(list(_CLOSING), _PATIENCE_S)
