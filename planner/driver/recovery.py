"""Logs all that changes the training state, in terms that hold under any plan, so that `reconnecting` can replay it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from planner.driver.driver import Driver, MicrobatchSizeChanged
from planner.driver.entries import JournalEntry, RunBackward, RunCall
from planner.driver.interrupts import uninterrupted
from planner.driver.reconnecting import Reconnecting
from planner.errors import ConfigError, WorkerError
from planner.program import optimizers
from planner.protocol.job_messages import EditGradients, ForgetWeights, StepOptimizer, WriteWeights

T = TypeVar("T")

_RESPLIT = object()


class RecoveringDriver(Reconnecting):
    """Logs each command and carries it out, on new workers if need be."""

    _updating: set[int]
    """The programs that change buffers."""
    _edits: deque[tuple[str | None, tuple[Any, ...], dict[str, None]]]
    """The edits of gradients that are not logged yet, each with the keys that it is for."""

    def log_and_run(self, entry: JournalEntry) -> Any:
        """Log an entry, unless it leaves no trace, and have the workers carry it out."""
        self.flush_edits()
        undoable = self.journal.complete
        lasting = not isinstance(entry, RunCall) or entry.mode != "inference" or entry.call.program in self._updating
        if lasting:
            self.journal.sources.forget(_may_change(entry))
            self.journal.write(entry)
        try:
            return self._carry_out(entry, lasting)
        except (WorkerError, ConfigError) as error:
            if isinstance(entry, StepOptimizer) and self.failure is None:
                self._start_over(error, "only some workers took the step", possible=undoable)
            raise

    def _carry_out(self, entry: JournalEntry, lasting: bool) -> Any:
        assert self._driver is not None
        driver, serial = self._driver, self._driver.queue.serial
        splits = isinstance(entry, RunCall) and not entry.call.repeat

        def apply(now: Driver) -> Any:
            return _RESPLIT if splits and now.plan.microbatch_size != driver.plan.microbatch_size else now.apply(entry)

        try:
            result = self._do(apply)
            if lasting and result is not _RESPLIT:
                self.journal.confirm()
        except BaseException as error:
            # After Ctrl-C a run is dropped, but a change that was queued still reaches every worker.
            queued = driver.queue.serial != serial or self._queue is None
            if not isinstance(entry, (RunCall, RunBackward)) and queued and isinstance(error, KeyboardInterrupt):
                self.journal.confirm()
            elif (
                entry.call.program in self._updating
                if isinstance(entry, RunCall)
                else not isinstance(entry, StepOptimizer)
            ):
                self.journal.distrust()
            raise
        self._tell_news()
        if result is _RESPLIT:
            raise MicrobatchSizeChanged
        return result

    def flush_edits(self) -> None:
        """Hand on the queued edits. One that cannot be logged stays queued."""
        while self._edits:
            operator, arguments, keys = self._edits[0]
            with uninterrupted():
                self.journal.write(entry := EditGradients(operator, arguments, list(keys)))
                self._carry_out(entry, True)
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
