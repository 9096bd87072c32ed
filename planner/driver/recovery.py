"""Logs all that changes the training state, in terms that hold under any plan, so that `reconnecting` can replay it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from planner.driver.driver import Driver
from planner.driver.entries import JournalEntry, RunBackward
from planner.driver.interrupts import uninterrupted
from planner.driver.reconnecting import Reconnecting
from planner.errors import ConfigError, WorkerError
from planner.program import optimizers
from planner.protocol.job_messages import EditGradients, ForgetWeights, StepOptimizer, WriteWeights

T = TypeVar("T")


class RecoveringDriver(Reconnecting):
    """Logs each command and carries it out, on new workers if need be."""

    updating: set[int]
    """The programs that change buffers."""
    _edits: deque[tuple[str | None, tuple[Any, ...], dict[str, None]]]
    """The edits of gradients that are not logged yet, each with the keys that it is for."""

    def log_and_run(self, entry: JournalEntry) -> Any:
        """Log an entry, after the queued edits, and have the workers carry it out."""
        self.flush_edits()
        undoable = self.journal.complete
        try:
            return self._carry_out(entry)
        except (WorkerError, ConfigError) as error:
            if isinstance(entry, StepOptimizer) and self.failure is None:
                self._start_over(error, "only some workers took the step", possible=undoable)
            raise

    def _carry_out(self, entry: JournalEntry) -> Any:
        self.journal.sources.forget(_may_change(entry))
        self.journal.write(entry)
        assert self._driver is not None
        queue, serial = self._driver.queue, self._driver.queue.serial
        try:
            result = self._do(lambda driver: driver.apply(entry))
            self.journal.confirm()
        except BaseException as error:
            # After Ctrl-C a backward is dropped, but a change that was queued still reaches every worker.
            queued = queue.serial != serial or self._queue is None
            if queued and isinstance(error, KeyboardInterrupt) and not isinstance(entry, RunBackward):
                self.journal.confirm()
            elif not isinstance(entry, StepOptimizer):
                self.journal.distrust()
            raise
        self._tell_news()
        return result

    def flush_edits(self) -> None:
        """Hand on the queued edits."""
        while self._edits:
            operator, arguments, keys = self._edits[0]
            with uninterrupted():
                self._carry_out(EditGradients(operator, arguments, list(keys)))
                self._edits.popleft()

    def attempt(self, action: Callable[[Driver], T]) -> T:
        """Do something with the workers, and after a fault again with new ones."""
        answer = self._do(action)
        self._tell_news()
        return answer


def _may_change(entry: JournalEntry) -> list[str]:
    """The frozen weights that an entry may change, or give a gradient. torch's optimizers pass over those with none."""
    match entry:
        case WriteWeights(entries):
            return [key for key, parts in entries.items() if "weight" in parts or parts.get("grad") is not None]
        case ForgetWeights(keys):
            return keys
        case StepOptimizer(optimizer) if not optimizers.is_separable(optimizers.find_class(optimizer)):
            return [key for group in optimizer["groups"] for key in group["params"]]
    return []
