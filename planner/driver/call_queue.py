"""Runs the calls of one job, in the order in which they were submitted.

**Calls that overlap** are the pipeline's micro-batches. A call's forwards are sent at once, and its backwards when the
loop gives their gradient. The gradients of all open calls gather as one pending gradient, which `settle` sums among
its holders, logs and commits. Until then the calls have left no trace, so after a fault or Ctrl-C they are sent again.
A call of several micro-batches that returns a loss has no memory to run all forwards first, and is sent whole when its
gradient comes. Where the plan merges calls, one waits for the next to share its micro-batch, unless the loop needs it.

**A call runs alone** if it may not overlap, or if its loss is needed before that gradient has come. Its backward then
runs at once, from a guess. If the real gradient is a multiple of the guess, the commit only scales it. In every other
case the call runs again, with the same random draws. So the guess decides the speed and never the result.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch

from planner.driver.call import Call, CallState, Gradients
from planner.driver.dispatch import gather_results
from planner.driver.driver import Driver, Outcome
from planner.driver.entries import Recomputation, RunBackward, RunCall, RunCalls, layout_of, merged
from planner.driver.interrupts import uninterrupted
from planner.driver.merged_calls import Gathering, are_alike, microbatches_of
from planner.driver.piece_queue import PieceQueue
from planner.driver.recovery import RecoveringDriver
from planner.errors import CaptureError, WorkerError
from planner.protocol.errors import RemoteError
from planner.protocol.job_messages import CommitGradients

_MAX_CALLS, _MAX_BYTES = 256, 2**28
"""The most calls and bytes that may be open before the loop waits."""
_BACKLOG = 3
"""The number of unanswered forwards that keeps the workers busy while a loop calls `backward()`."""
_PROMPT_S = 0.005


class CallQueue:
    """The calls of which the workers have something: the open ones, oldest first, or the one that is held."""

    def __init__(self, runner: RecoveringDriver, pieces: PieceQueue) -> None:
        """The `pieces` are settled with the calls. Only one of the two has anything open at a time."""
        self._runner, self._pieces = runner, pieces
        self.with_grad: set[str] = set()
        """The weights that have a committed gradient."""
        self.wrong_guesses: set[int] = set()
        """The programs whose backward did not come through their loss alone, and probably will not again."""
        self.late_error: str | None = None
        """The first line of an error that came after its call had returned."""
        self.being_read: Call | None = None
        """The call whose results the loop waits for, if it has done nothing else since. Its error is not late."""
        self.waited_at_s = 0.0
        """When the loop last got values that it had to wait for."""
        self.alike = 0
        """How many calls were like the open one before them."""
        self._open: list[Call] = []
        self._gathering = Gathering()
        self._held: Call | None = None
        self._bytes, self._loss_scale, self._started_at_s = 0, 1.0, 0.0
        self._prompt = False
        """Whether the latest backward came right after its call, before the loop had waited for that."""
        self._epoch: tuple[Driver, int] | None = None
        """The workers that have what was sent."""

    @property
    def accumulating(self) -> bool:
        """Whether a `backward()` has yet to show in the gradients."""
        return any(call.state is CallState.BACKWARD for call in self._open)

    @property
    def has_open(self) -> bool:
        """Whether any call is open."""
        return bool(self._open)

    # One call

    def submit(self, call: Call) -> None:
        """Start a call that overlaps, or run one that does not."""
        self._pieces.settle()
        self._pieces.expire(call.pre_post.program.updates)
        call.plan = call.plan or self._runner.plan
        if call.mode == "loss" and not call.settings.repeat:
            scale = self._loss_scale if call.scale_matters else 1
            call.guess = {name: seed * scale for name, seed in call.pre_post.loss_seeds(call.batch.values).items()}
            call.set_gradients(call.guess)
        if call.entry.mode == "inference":
            self.catch_up()
            self._run_alone(call)
            call.state = CallState.CLOSED
        elif call.overlaps:
            self._start(call, CallState.FORWARD)
        else:
            self._hold(call)

    def wait(self, call: Call) -> None:
        """Return once a call has its results or its error. An error that is news, of whichever call, is raised."""
        if not call.done:
            if call.state is CallState.BACKWARD or call.runs_ahead:
                self._guarded(lambda driver: self._collect(driver, [call]))
            else:
                self._hold(call)
            self.waited_at_s = time.perf_counter()

    def backward(self, call: Call, gradients: Gradients, *, wait: bool, buffers_changed: bool) -> Gradients:
        """Prepare the commit of a call's backward, and return the gradients of its inputs."""
        self._pieces.settle()
        if wait or any(call.pre_post.program.results[name].merge == "concat" for name in gradients):
            self.wait(call)
        held = call.state is CallState.HELD and call.can_resume(gradients)
        wait, scale, run = wait or held or not call.overlaps, None, call
        if call.guess and gradients.keys() != call.guess.keys():
            self.wrong_guesses.add(call.settings.program)
        elif call.guess and wait:
            scale = self._multiple_of_guess(call, gradients)
        if held and scale is not None:
            outcome = call.outcome
        elif buffers_changed:
            raise CaptureError("A buffer was written to between this call and its backward. Do it later.")
        elif not wait:
            call.uncommitted = gradients
            return {}
        elif held and call.entry.mode == "outputs":
            self.release()
            call.set_gradients(gradients)
            outcome, scale = self._runner.log_and_run(RunBackward(call.settings.program, call.entry.gradients)), 1.0
        elif call.repeatable:
            self._hold(run := call.again(gradients))
            outcome, scale = run.outcome, 1.0
        else:
            raise CaptureError(
                "This backward needs the model's call to run again, but it reads large buffers that the call has "
                "since changed. Call `backward()` once, on the loss, before the next call of the model."
            )
        self.release()
        call.uncommitted = CommitGradients(scale, list(outcome.pending))
        return {name: run.batch.gather_gradient(name, each) * scale for name, each in outcome.input_gradients.items()}

    def _multiple_of_guess(self, call: Call, gradients: Gradients) -> float | None:
        """The factor by which the gradients from the guess become the real ones, if there is one."""
        ratios = [float(gradient.sum()) / float(call.guess[name]) for name, gradient in gradients.items()]
        close = 8 * max(torch.finfo(gradient.dtype).eps for gradient in gradients.values())
        if not all(map(math.isfinite, ratios)):
            return None
        if not all(math.isclose(ratio, ratios[0], rel_tol=close) for ratio in ratios):
            self.wrong_guesses.add(call.settings.program)
            return None
        if math.isclose(ratios[0], 1, rel_tol=close / 4):
            return 1.0
        if call.scale_matters:
            self._loss_scale *= ratios[0] or 1
        return None if call.scale_matters else ratios[0]

    def commit(self, call: Call, keys: Collection[str]) -> None:
        """Have a call's latest backward count for these weights. One that overlaps is only started."""
        uncommitted, call.uncommitted = call.uncommitted, None
        if isinstance(uncommitted, CommitGradients):
            self._commit(replace(uncommitted, keys=[key for key in uncommitted.keys if key in keys]))
        elif uncommitted is not None:
            self._runner.flush_edits()
            if not (self._open[-1:] == [call] and call.state is CallState.FORWARD and call.can_resume(uncommitted)):
                (again := call.again(uncommitted)).returned = True
                return self._start(again, CallState.BACKWARD)
            self._prompt = not call.done and time.perf_counter() - self._started_at_s < _PROMPT_S
            with uninterrupted():
                call.set_gradients(uncommitted)
                call.state = CallState.BACKWARD
                self._gathering.note_backward(call)
            self._bytes += call.nbytes
            self._guarded(self._send)

    # Barriers, from the weakest to the strongest

    def settle(self) -> None:
        """Wait for every backward that was started, and commit the gradients."""
        self._pieces.settle()
        if self.accumulating:
            self._guarded(self._finish)

    def catch_up(self) -> None:
        """Settle, and have the results of every call. The latest may still wait for its backward."""
        self.settle()
        for call in list(self._open):
            self.wait(call)

    def drain(self, *, guessing: bool = False) -> None:
        """Catch up, and leave no call open. If `guessing`, one that waits gets its backward from the guess."""
        self.catch_up()
        if guessing and self._open and self._open[-1].entry.mode == "loss":
            self._hold(self._open[-1])
        self._close(self._open)

    def release(self) -> None:
        """Note that the workers no longer have the call that was held."""
        call, self._held = self._held, None
        if call and call.state is CallState.HELD:
            call.state, call.outcome = CallState.CLOSED, Outcome({})

    def abandon(self, error: WorkerError) -> None:
        """Close all calls. Those without results get this error in their place."""
        for call in self._open:
            call.error = None if call.arrived else error
        self._close(self._open)

    def _close(self, calls: Collection[Call]) -> None:
        for call in calls:
            call.state, call.sent = CallState.CLOSED, None
        self._open = [call for call in self._open if call.state is not CallState.CLOSED]
        self._bytes = sum(call.nbytes for call in self._open)
        if any(call.state is CallState.CLOSED for call in self._gathering.calls):
            self._gathering.end()

    # Calls that overlap

    def _start(self, call: Call, state: CallState) -> None:
        self._runner.flush_edits()
        if self._open:
            last, old, new = self._open[-1], self._open[-1].settings, call.settings
            alike = (old.trainable, old.torch_settings) == (new.trainable, new.torch_settings)
            if not alike or len(self._open) >= _MAX_CALLS or self._bytes > _MAX_BYTES:
                self.drain()
            elif last.state is CallState.FORWARD and not last.runs_ahead:
                self._hold(last)
        self.release()
        self.alike += bool(self._open) and are_alike(self._open[-1], call)
        with uninterrupted() if call.merges > 1 else nullcontext():
            call.state = state
            self._gathering.add(call)
            self._open.append(call)
            if state is CallState.BACKWARD:
                self._gathering.note_backward(call)
        self._bytes += call.nbytes
        # While the workers are behind, a forward waits to go in one message with its backward, which halves the cost.
        earlier = [each.sent for each in self._open[-1 - _BACKLOG : -_BACKLOG] if each.sent]
        behind = not all(reply.done for sent in earlier for reply in sent.replies.values())
        if state is CallState.BACKWARD or not (behind or self._has_work_until_backward()):
            self._guarded(self._send)
        self._started_at_s = time.perf_counter()

    def _has_work_until_backward(self) -> bool:
        """Whether a lone device has the call before the latest to work on, and the loop's backwards come at once."""
        plan, busy = self._runner.plan, len(self._open) > 1 and self._open[-2].backward_sent
        return self._prompt and busy and plan is not None and len(plan.devices) == 1

    def _guarded(self, action: Callable[[Driver], None]) -> None:
        try:
            self._runner.attempt(action)
        except RemoteError as error:
            self._epoch = None
            if not any(call.is_merged for call in self._open):
                self._blame(error)
            self._gathering.end()
            for call in self._open:  # Each is to raise its own error, when it would have without the others.
                call.is_merged = False
            self._guarded(action)

    def _send(self, driver: Driver) -> None:
        if self._epoch != (epoch := (driver, driver.queue.aborts())):
            for call in self._open:
                call.sent = None
            self._epoch = epoch
        try:
            ready = self._open[: len(self._open) - len(self._gathering.calls)]
            due = {c for c in ready if not c.sent and (c.state is CallState.BACKWARD or (c.runs_ahead and not c.done))}
            for call in due:
                self.follow_plan(call)
            counted: list[RunCall] = []
            joins = False
            for group in microbatches_of(ready):
                both = (call := group[0]).state is CallState.BACKWARD
                if call in due:
                    run, program = merged([each.entry for each in group]), driver.programs[call.settings.program]
                    sent = driver.dispatcher.forwards(
                        run, program, both=both, after=counted, joins=joins, answered=True
                    )
                    for place, each in enumerate(group):
                        each.sent, each.place = sent, place if run.seeds else None
                elif call.sent is not None and both and not call.backward_sent:
                    driver.dispatcher.backwards(call.sent, call.entry.gradients)
                call.backward_sent, joins = both, joins or bool(call.sent and call.entry.mode != "inference")
                counted += [call.entry] * both
            driver.queue.send_all()
        except BaseException:
            driver.queue.interrupt()
            raise

    def _collect(self, driver: Driver, calls: Collection[Call]) -> None:
        if any(call in calls for call in self._gathering.calls):
            self._gathering.end()
        self._send(driver)
        for call in calls:
            if not call.done and call.sent is not None:
                call.deliver(gather_results(call.entry, driver.queue.wait(call.sent.replies).values(), call.place))

    def _finish(self, driver: Driver) -> None:
        self._gathering.end()
        self._send(driver)
        calls, journal = [call for call in self._open if call.state is CallState.BACKWARD], self._runner.journal
        runs, counts = [call.entry for call in calls], tuple(map(len, microbatches_of(calls)))
        logged = [
            replace(run, mode="loss", call=replace(run.call, wanted=[], trainable=[] if turn else run.call.trainable))
            for turn, run in enumerate(runs)
        ]
        journal.write(RunCalls(logged, counts, layout_of(driver.plan)) if len(counts) < len(runs) else RunCalls(logged))
        ending = self._open[: -1 if self._open[-1].state is CallState.FORWARD else None]
        try:
            keys = list(driver.finish_backward(runs).pending)
            self._collect(driver, ending)
            with uninterrupted():
                driver.apply(CommitGradients(1, keys))
                journal.confirm()
                self._close(ending)
                self.with_grad.update(keys)
        except BaseException:
            self._epoch = None  # The gradients may have been summed, and must not be summed twice.
            raise

    def follow_plan(self, call: Call) -> None:
        """Have a call that was fitted to other stages, as before a recovery, take as little memory as it can."""
        old, new = call.plan, self._runner.plan
        assert old is not None and new is not None
        if (old.stages, old.microbatch_size) != (new.stages, new.microbatch_size):
            program, symbols, parts, ran_ahead = (
                call.batch.program,
                call.batch.symbols,
                call.batch.parts,
                call.runs_ahead,
            )
            free = call.splits_freely or not (call.arrived or call.settings.repeat)
            smaller = new.microbatch_size < min(old.microbatch_size, max(parts))
            if free and smaller and not program.required_size(symbols, new.options.microbatch_size):
                parts = program.interface.split(symbols, max(new.microbatch_size, program.interface.least_rows))
            call.refit(parts, Recomputation({}, defers=False))
            call.entry = replace(call.entry, calls=1)
            if call.state is CallState.FORWARD and ran_ahead and not call.runs_ahead:  # It runs for its values.
                call.entry = replace(call.entry, mode="inference", gradients={})
        call.plan = new

    # Calls that run alone

    def _run_alone(self, call: Call, **changes: Any) -> Outcome:
        journal, updates = self._runner.journal, call.settings.program in self._runner.updating

        def run(driver: Driver) -> Outcome:
            self.follow_plan(call)
            entry = replace(call.entry, calls=1, **changes)
            if entry.mode == "inference" and not updates:  # It leaves no trace.
                return driver.apply(entry)
            journal.write(entry)
            outcome = driver.apply(entry)
            journal.confirm()
            return outcome

        self._runner.flush_edits()
        try:
            outcome = self._runner.attempt(run)
        except BaseException:
            if updates:  # It may have changed some of its buffers.
                journal.distrust()
            raise
        call.deliver(outcome.results)
        return outcome._replace(results={})

    def _hold(self, call: Call) -> None:
        """Run the latest training call alone, and leave it on the workers for its backward."""
        self.settle()
        for earlier in [each for each in self._open if each is not call]:
            self.wait(earlier)
        self.release()
        self._epoch = None
        try:
            call.outcome = self._run_alone(call)
        except RemoteError as error:
            self._fail(call, error)
        self._close(self._open)
        call.state, self._held = CallState.HELD, call

    def _commit(self, entry: CommitGradients, *calls: Call) -> None:
        with uninterrupted():
            self._runner.log_and_run(entry)
            self._close(calls)
            self.with_grad.update(entry.keys)

    # Errors

    def _blame(self, cause: RemoteError) -> NoReturn:
        """Run the open calls one by one, up to the one that raises. That leaves what plain PyTorch had when it did."""
        if len(self._open) == 1 and cause.broken:  # It would only take the worker down again.
            self._fail(self._open[0], cause)
        for call in list(self._open):
            try:
                if call.state is CallState.BACKWARD:
                    self._commit(CommitGradients(1, list(self._run_alone(call, mode="loss").pending)), call)
                elif not call.done:
                    self._run_alone(call, mode="inference", gradients={})
            except RemoteError as error:
                self._fail(call, error)
            self._close([call])
        self._fail(None, cause)

    def _fail(self, call: Call | None, error: RemoteError) -> NoReturn:
        if call is None or call.returned:
            error.args = (f"{call.label if call else 'A call of the model'} failed. {error}",)
            if call is None or call is not self.being_read:
                self.late_error = str(error).partition("\n")[0]
        self.abandon(error)
        raise error from None
