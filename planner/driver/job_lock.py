"""The lock under which the script's threads take turns with one job."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from types import FrameType

from planner.errors import ConfigError
from planner.program.torch_internals import in_backward

_POLL_S = 0.002


class JobLock:
    """A reentrant lock that a forked child cannot take: the job's connections and threads stayed in the parent."""

    def __init__(self) -> None:
        self._lock, self._process, self._depth = threading.RLock(), os.getpid(), 0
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
        self._lock.acquire()
        while not self._depth and self._is_reserved_by_another():
            self._lock.release()
            time.sleep(_POLL_S)
            self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._lock.release()

    def reserve(self, frame: FrameType | None) -> None:
        """Keep other threads out until the function of `frame` ends, or until this is called with None.

        That is for code around which no `with` can be put, such as an optimizer's step between its two hooks.
        """
        self._reserved = None if frame is None else (threading.get_ident(), frame)

    def _is_reserved_by_another(self) -> bool:
        """A backward passes: on CUDA, that of a step's closure runs on a thread of autograd's own."""
        if (reserved := self._reserved) is None or reserved[0] == threading.get_ident() or in_backward():
            return False
        top = sys._current_frames().get(reserved[0])
        return top is not None and any(frame is reserved[1] for frame, _ in traceback.walk_stack(top))
