"""Holds Ctrl-C back while the training state changes."""

from __future__ import annotations

import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class InterruptedTwice(KeyboardInterrupt):
    """An uninterrupted block was left half done, so its state must not be saved."""


class InterruptHold:
    """Delays a Ctrl-C until `release`. A second one is not delayed, in case the work is stuck.

    With a `frame`, the hold lapses by itself when that function ends. That is for code around which no `finally` can
    be put, such as a step between its two hooks.
    """

    def __init__(self, frame: FrameType | None = None) -> None:
        self.frame, self._interrupted = frame, False
        self._previous: Any = None
        # A handler that was not set from Python could not be put back.
        if (
            threading.current_thread() is threading.main_thread()
            and (now := signal.getsignal(signal.SIGINT)) is not None
        ):
            if isinstance(earlier := getattr(now, "__self__", None), InterruptHold) and earlier.lapsed():
                earlier.release()  # Or it would be put back after this one, and outlive its own release.
            self._previous = signal.signal(signal.SIGINT, self._hold)

    def lapsed(self) -> bool:
        """Whether the function of `frame` has ended."""
        frame = inspect.currentframe()
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not self.frame

    def _hold(self, _signal: int, _frame: object) -> None:
        again, self._interrupted = self._interrupted, True
        if self.lapsed():
            self.release()
        elif again:
            self._interrupted = False
            raise InterruptedTwice

    def release(self) -> None:
        """End the hold, and deliver what it has held. Only the main thread can; a hold with a frame then lapses."""
        if threading.current_thread() is not threading.main_thread():
            return
        previous, self._previous = self._previous, None
        if previous is not None and signal.getsignal(signal.SIGINT) == self._hold:
            signal.signal(signal.SIGINT, previous)
            if self._interrupted:
                signal.raise_signal(signal.SIGINT)


def is_held_back() -> bool:
    """Whether a Ctrl-C waits for a block to end."""
    hold = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
    while isinstance(hold, InterruptHold) and not hold._interrupted:
        hold = getattr(hold._previous, "__self__", None)
    return isinstance(hold, InterruptHold)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold a Ctrl-C back until the block has ended."""
    hold = InterruptHold()
    try:
        yield
    finally:
        hold.release()
