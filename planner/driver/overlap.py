"""Training calls that return before they have run, so that successive calls are the pipeline's micro-batches.

A call's forwards are sent at once, and its backwards when the loop gives their gradient, which so is never a guess. The
gradients of all calls gather as one pending gradient. `settle` sums that among its holders, logs the calls and commits.
Until then they have left no trace, so after a fault or Ctrl-C they are simply sent again. After an exception they run
again one by one, which tells whose it is.

A call of several micro-batches that returns a loss has no memory to run all forwards first. It is sent whole when its
gradient comes. If its value is needed before that, it runs from a guess, as a call that blocks does.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from planner.driver.dispatch import Sent, gather_results
from planner.driver.driver import Driver, MicrobatchSizeChanged, Outcome
from planner.driver.entries import JournalEntry, Pieces, RunCall, RunCalls
from planner.driver.interrupts import uninterrupted
from planner.driver.job_lock import JobLock
from planner.driver.journal import Journal
from planner.errors import WorkerError
from planner.protocol.errors import RemoteError
from planner.protocol.job_messages import CommitGradients

T = TypeVar("T")

_MAX_CALLS, _MAX_BYTES = 256, 2**28
"""With more than this unsettled, the loop waits."""
_BACKLOG = 3
"""With so many forwards yet to answer, the workers have work for the time that a loop takes to call `backward()`."""


class Runner(Protocol):
    """Carries commands out, on new workers if need be."""

    journal: Journal

    @property
    def plan(self) -> object: ...
    def flush_edits(self) -> None: ...
    def attempt(self, action: Callable[[Driver], T]) -> T: ...
    def log_and_run(self, entry: JournalEntry) -> Any: ...


class Origin(NamedTuple):
    """Whoever made a call."""

    deliver: Callable[[Pieces], None]
    """Takes the results, once."""
    explain: Callable[[RemoteError], RemoteError]
    """Says in an error which call this is."""
    refit: Callable[[OpenCall], RunCall]
    """Gives the entry for the plan that is running now."""


@dataclass(eq=False)
class OpenCall:
    """A call from its start until its gradients are committed, or it is dropped."""

    entry: RunCall
    """Its gradients are a guess until it `has_backward`."""
    origin: Origin
    has_backward: bool = False
    delivered: bool = False
    guessed: Outcome | None = None
    """What it left, if it had to run from the guess."""
    error: WorkerError | None = None
    plan: object = None
    sent: Sent | None = None
    backward_sent: bool = False

    @property
    def done(self) -> bool:
        """Whether it has its results, or its error."""
        return self.delivered or self.error is not None

    def take(self, results: Pieces) -> None:
        """Deliver results, unless an earlier run has."""
        if not self.delivered:
            self.origin.deliver(results)
            self.delivered = True

    @property
    def runs_ahead(self) -> bool:
        """Whether its forwards can run before its gradient is known."""
        return self.entry.microbatches == 1 or self.entry.mode != "loss"

    @property
    def nbytes(self) -> int:
        pieces = (*self.entry.feeds.values(), *self.entry.gradients.values())
        return sum(piece.nbytes for each in pieces for piece in each if torch.is_tensor(piece))


def _whole(entry: RunCall) -> RunCall:
    return replace(entry, mode="loss", call=replace(entry.call, wanted=[]))


class Overlap:
    """The open calls of one job, oldest first."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.lock = runner, JobLock()
        self.on_commit: Callable[[Collection[str]], None] = lambda keys: None
        """Hears which weights have got a gradient."""
        self.waited_at_s = 0.0
        """When the loop last got values that it had to wait for."""
        self._calls: list[OpenCall] = []
        self._bytes = 0
        self._epoch: tuple[Driver, int] | None = None
        """The workers that have what was sent."""

    @property
    def unsettled(self) -> bool:
        """Whether a `backward()` has yet to show in the gradients."""
        return any(call.has_backward for call in self._calls)

    def start(self, call: OpenCall) -> None:
        """Begin a call. An earlier one that has not had its backward must run again for it."""
        with self.lock:
            self._runner.flush_edits()
            call.plan = self._runner.plan
            if self._calls:
                last, new = self._calls[-1], call.entry.call
                alike = (last.entry.call.trainable, last.entry.call.torch_settings) == (
                    new.trainable,
                    new.torch_settings,
                )
                if not alike or len(self._calls) >= _MAX_CALLS or self._bytes > _MAX_BYTES:
                    self.end()
                elif not (last.has_backward or last.runs_ahead):
                    self._guess(last)
            self._calls.append(call)
            self._bytes += call.nbytes
            if call.has_backward or not self._workers_are_behind():
                self._guarded(self._send)

    def _workers_are_behind(self) -> bool:
        """If so, a forward can wait to go in one message with its backward, which halves what messages cost."""
        earlier = self._calls[-1 - _BACKLOG : -_BACKLOG]
        return any(call.sent and not all(reply.done for reply in call.sent.replies.values()) for call in earlier)

    def backward(self, call: OpenCall, gradients: Pieces) -> bool:
        """Start the backward of the latest call, and return True; or False if the workers no longer wait for it."""
        with self.lock:
            self._runner.flush_edits()
            if self._calls[-1:] != [call] or call.has_backward or call.entry.mode == "inference":
                return False
            with uninterrupted():
                call.entry, call.has_backward = replace(call.entry, gradients=gradients), True
            self._bytes += call.nbytes
            self._guarded(self._send)
            return True

    def wait_for(self, call: OpenCall) -> None:
        """Return once a call has its results or its error. An error that is news, of whichever call, is raised."""
        with self.lock:
            if call.done:
                return
            if call.has_backward or call.runs_ahead:
                self._guarded(lambda driver: self._collect(driver, [call]))
            else:
                self._guess(call)
            self.waited_at_s = time.perf_counter()

    def settle(self) -> None:
        """Wait for every backward that was started, and commit the gradients."""
        with self.lock:
            if self.unsettled:
                self._guarded(self._finish)

    def catch_up(self) -> None:
        """Settle, and have the results of every call. The latest may still wait for its backward."""
        with self.lock:
            self.settle()
            for call in list(self._calls):
                self.wait_for(call)

    def end(self, *, guessing: bool = False) -> None:
        """Catch up, and leave no call open. If `guessing`, one that waits gets its backward from the guess."""
        with self.lock:
            self.catch_up()
            if guessing and self._calls and self._calls[-1].entry.mode == "loss":
                self._guess(self._calls[-1])
            self._keep([])

    def abandon(self, error: WorkerError) -> None:
        """Close all calls, since the job cannot go on."""
        for call in self._calls:
            call.error = None if call.delivered else error
        self._keep([])

    def _keep(self, calls: list[OpenCall]) -> None:
        """Close all others. Their origins hold them too, and the batches must not wait for the collector."""
        closed, self._calls = set(self._calls).difference(calls), calls
        self._bytes = sum(call.nbytes for call in calls)
        for call in closed:
            del call.origin, call.entry

    def _guarded(self, action: Callable[[Driver], None]) -> None:
        try:
            self._runner.attempt(action)
        except RemoteError as error:
            self._epoch = None
            self._run_one_by_one(error)

    def _send(self, driver: Driver) -> None:
        if self._epoch != (epoch := (driver, driver.queue.aborts())):
            for call in self._calls:
                call.sent, call.backward_sent = None, False
            self._epoch = epoch
        try:
            counted: list[RunCall] = []
            for index, call in enumerate(self._calls):
                if call.sent is None and (call.has_backward or (call.runs_ahead and not call.done)):
                    self._refit(call)
                    call.sent = driver.dispatcher.forwards(
                        call.entry,
                        driver.programs[call.entry.call.program],
                        both=call.has_backward,
                        after=counted,
                        joins=any(each.sent and each.entry.mode != "inference" for each in self._calls[:index]),
                        answered=True,
                    )
                elif call.sent is not None and call.has_backward and not call.backward_sent:
                    driver.dispatcher.backwards(call.sent, call.entry.gradients)
                call.backward_sent = call.has_backward
                counted += [call.entry] * call.has_backward
            driver.queue.send_all()
        except BaseException:
            driver.queue.interrupt()
            raise

    def _refit(self, call: OpenCall) -> None:
        """Split a call anew after a recovery. If its forwards can then not run ahead, they run for their values."""
        if call.plan is not self._runner.plan:
            ran_ahead = call.runs_ahead
            call.entry, call.plan = call.origin.refit(call), self._runner.plan
            if ran_ahead and not (call.runs_ahead or call.has_backward):
                call.entry = replace(call.entry, mode="inference", gradients={})

    def _collect(self, driver: Driver, calls: Collection[OpenCall]) -> None:
        self._send(driver)
        for call in calls:
            if not call.done and call.sent is not None:
                call.take(gather_results(call.entry, driver.queue.wait(call.sent.replies).values()))

    def _finish(self, driver: Driver) -> None:
        self._send(driver)
        counted, journal = [call.entry for call in self._calls if call.has_backward], self._runner.journal
        journal.write(RunCalls(list(map(_whole, counted))))
        waiting = [call for call in self._calls[-1:] if not call.has_backward]
        try:
            keys = list(driver.finish_backward(counted).pending)
            self._collect(driver, self._calls[: len(self._calls) - len(waiting)])
            with uninterrupted():
                driver.apply(CommitGradients(1, keys))
                journal.confirm()
                self._keep(waiting)
                self.on_commit(keys)
        except BaseException:
            self._epoch = None  # The gradients may have been summed, and must not be summed twice.
            raise

    def _guess(self, call: OpenCall) -> None:
        self.settle()
        for earlier in self._calls[: self._calls.index(call)]:
            self.wait_for(earlier)
        self._epoch = None
        try:
            outcome = self._run_alone(call, lambda entry: entry)
        except RemoteError as error:
            call.error = call.origin.explain(error)
            self._keep([])
            raise call.error from None
        call.guessed = outcome._replace(results={}) if call.entry.mode == "loss" else None
        self._keep([])

    def _run_alone(self, call: OpenCall, adapt: Callable[[RunCall], RunCall]) -> Outcome:
        while True:
            self._refit(call)
            with suppress(MicrobatchSizeChanged):
                outcome = self._runner.log_and_run(adapt(replace(call.entry, calls=1)))
                call.take(outcome.results)
                return outcome

    def _run_one_by_one(self, cause: RemoteError) -> None:
        """Leave what the calls that do not raise would, and raise the first error, with a line for each other."""
        errors, alone = [], len(self._calls) == 1 and cause.broken
        while self._calls:
            call = self._calls[0]
            try:
                if alone:  # It would only take the worker down again.
                    raise cause
                if call.has_backward:
                    keys = list(self._run_alone(call, lambda entry: replace(entry, mode="loss")).pending)
                    with uninterrupted():
                        self._runner.log_and_run(CommitGradients(1, keys))
                        self._keep(self._calls[1:])
                        self.on_commit(keys)
                elif not call.done:
                    self._run_alone(call, lambda entry: replace(entry, mode="inference", gradients={}))
            except RemoteError as error:
                call.error = call.origin.explain(error)
                errors.append(call.error)
            self._keep([other for other in self._calls if other is not call])
        if len(errors) > 1:
            errors[0].args = ("\n\n".join([str(errors[0]), *(str(each).partition("\n")[0] for each in errors[1:])]),)
        raise (errors[0] if errors else cause) from None
