"""The timeouts that tell slow from stopped, and helpers that start the daemon threads which watch them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Timeouts:
    """The parts of the time within which a fault must be named.

    A cut link or a wedged worker also stalls all the others. They are given less time, so that the more exact finding
    comes first.
    """

    timeout_s: float

    @property
    def beat_s(self) -> float:
        return min(self.timeout_s / 16, 1.0)

    @property
    def silence_s(self) -> float:
        return self.timeout_s * 0.55

    @property
    def wedge_s(self) -> float:
        """The time after which a worker that neither computes nor waits for another is stuck."""
        return self.timeout_s * 0.6

    @property
    def stall_s(self) -> float:
        """The time after which workers that all make no progress are stuck."""
        return self.timeout_s * 0.7

    @property
    def dial_s(self) -> float:
        return min(max(self.timeout_s / 4, 2.0), 10.0)


class Stall:
    """For how long something has not changed, leaving out the time in which this process did not run.

    Otherwise a process that was suspended would wake up and take all the others for stopped.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._value: object = object()
        self._checked_at = time.monotonic()

    def update(self, value: object, period_s: float) -> float:
        """Return the seconds for which `value` has stayed the same. Call it about every `period_s`."""
        now = time.monotonic()
        self.seconds = self.seconds + min(now - self._checked_at, 3 * period_s) if value == self._value else 0.0
        self._value, self._checked_at = value, now
        return self.seconds


def in_thread(name: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run a function in a thread. Unlike an executor's, it does not hold up the exit of the process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    start_thread(name, run)
    return future


def start_thread(name: str, function: Callable[..., object], *arguments: Any) -> None:
    """Start a daemon thread whose name begins with `planner-`."""
    threading.Thread(target=function, args=arguments, name=f"planner-{name}", daemon=True).start()
