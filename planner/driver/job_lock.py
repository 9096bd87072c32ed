"""The lock under which the script's threads take turns with one job."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from planner.errors import ConfigError
from planner.program.torch_internals import in_backward

_POLL_S = 0.002
_RLock: Any = type(threading.RLock())


class JobLock(_RLock):
    """A reentrant lock that a forked child cannot take: the job's connections and threads stayed in the parent.

    It inherits `__exit__` from compiled code, which Ctrl-C cannot end early and so leave other threads waiting.
    """

    def __init__(self) -> None:
        self._process = os.getpid()
        self._reserved: tuple[int, FrameType] | None = None
        self.threads: set[int] = set()
        """Those of the script that have used the job."""

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise ConfigError(
                "This process was forked from the one whose model runs as a pipeline, and cannot reach its workers. "
                "Use a thread, or give the child a `copy.deepcopy` of the model or of its `state_dict()`."
            )
        if threading.get_ident() not in self.threads and not in_backward():
            self.threads.add(threading.get_ident())
        nested = self._is_owned()
        try:
            self.acquire()
            while not nested and self._is_reserved_by_another():
                self.release()
                time.sleep(_POLL_S)
                self.acquire()
        except BaseException:
            if self._is_owned():
                self.release()
            raise

    def reserve(self, frame: FrameType | None) -> None:
        """Keep other threads out until the function of `frame` ends, or until this is called with None.

        That is for code around which no `with` can be put, such as an optimizer's step between its two hooks.
        """
        self._reserved = None if frame is None else (threading.get_ident(), frame)

    @contextmanager
    def reserved(self, frame: FrameType) -> Iterator[None]:
        """A context that keeps other threads out, and lets autograd's own in. It is entered with the lock held."""
        before = self._reserved
        self.reserve(frame)
        try:
            yield
        finally:
            self._reserved = before

    def _is_reserved_by_another(self) -> bool:
        """A backward passes: on CUDA, that of a step's closure runs on a thread of autograd's own."""
        if (reserved := self._reserved) is None or reserved[0] == threading.get_ident() or in_backward():
            return False
        top = sys._current_frames().get(reserved[0])
        return top is not None and any(frame is reserved[1] for frame, _ in traceback.walk_stack(top))
