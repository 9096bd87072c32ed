"""Runs the steps of calls in pieces, and keeps their values on the workers for as long as the script could use them.

Those values are in no snapshot. Each knows the step that made it, and that step knows its inputs, so after a fault or a
new plan it is made again. That holds until a weight changes that was read on the way: the step is then *stale*.

Steps that change the training state stay *open* until `settle` logs them, with all that led to them, as one entry.
Until then they have left no trace, so after a fault they are sent again.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from planner.driver.driver import Driver
from planner.driver.entries import ACTIVATIONS, Made, PieceBackward, PieceForward, PieceOperator, PieceStep, RunPieces
from planner.driver.failures import is_fault
from planner.driver.interrupts import uninterrupted
from planner.driver.piece_dispatch import ValueKey, joined
from planner.errors import ConfigError
from planner.protocol.errors import RemoteError
from planner.protocol.job_messages import CommitGradients

if TYPE_CHECKING:
    from planner.driver.interface import JobDriver

T = TypeVar("T")


class Origin:
    """A step, with the steps that made its inputs."""

    def __init__(self, step: PieceStep, takes: Mapping[int, Origin], reads: Collection[str], *, updates: bool) -> None:
        """It `reads` these weights without changing them."""
        self.number, self.takes, self.reads, self.updates = step.number, dict(takes), frozenset(reads), updates
        self.step: PieceStep | None = step
        """None once it is stale."""
        self.fetched: dict[str, torch.Tensor] = {}
        """The values that were brought to the driver, since they could not be made again."""
        self.ran_in: tuple[Driver, int] | None = None
        """The workers that it was last sent to, and how often they had aborted."""
        self.logged_after: object = None
        """The snapshot after which the journal has it."""
        self.passed = False
        """Whether the script's Python has gone on without waiting for it."""

    def needs(self) -> list[ValueKey]:
        """The values that the workers must have for it."""
        assert self.step is not None
        made = [value for value in self.step.inputs.values() if isinstance(value, Made)]
        keys = [(each.step, each.name) for each in made if each.name not in self.takes[each.step].fetched]
        return [*keys, (self.step.forward, ACTIVATIONS)] if isinstance(self.step, PieceBackward) else keys


class PieceQueue:
    """The steps and values of one job's calls in pieces."""

    def __init__(self, runner: JobDriver) -> None:
        self._runner, self.numbers = runner, itertools.count()
        self._wanted: dict[ValueKey, tuple[Origin, Made | None]] = runner.wanted_values
        self._released: deque[ValueKey] = deque()
        self._live: weakref.WeakValueDictionary[int, Origin] = weakref.WeakValueDictionary()
        """The steps that are not stale."""
        self._open: list[Origin] = []
        self._unconfirmed: list[Origin] = []
        """The steps that were sent since the last wait, and so may yet raise."""
        self._pending_in: tuple[Driver, int] | None = None
        """The workers whose pending gradients are those of the open steps."""

    # Steps

    def add(self, step: PieceStep, results: Iterable[Made], *, awaits_backward: bool = False) -> Origin:
        """Take note of a step, which runs with `start` or when a result is needed. Those stay until `release`."""
        taken = [(each.step, each.name) for each in step.inputs.values() if isinstance(each, Made)]
        takes = {number: self._wanted[number, name][0] for number, name in taken}
        reads: Collection[str] = ()
        updates: Collection[str] = ()
        if isinstance(step, PieceBackward):
            takes[step.forward] = self._live[step.forward]
        elif isinstance(step, PieceForward):
            reads, updates = self._runner.weights_of(step.call.program)
            self.expire(updates)
        origin = self._live[step.number] = Origin(step, takes, reads, updates=bool(updates))
        self._wanted |= {(step.number, made.name): (origin, made) for made in results}
        if awaits_backward:
            self._wanted[step.number, ACTIVATIONS] = origin, None
        return origin

    def start(self, origin: Origin, counted: Sequence[str] = ()) -> None:
        """Send a step. A backward adds to the gradients of the `counted` weights. One that changes buffers waits."""
        runner, step = self._runner, origin.step
        if runner.witness.behind:
            return runner.calls.with_grad.update(runner.witness.gradients(counted))
        runner.refuse_after_late_error()
        if runner.calls.has_open:
            runner.calls.drain()
        runner.flush_edits()
        if origin.updates:
            return self._run_alone(origin)
        if isinstance(step, PieceBackward) and counted:
            origin.step, origin.ran_in = replace(step, call=replace(step.call, trainable=list(counted))), None
            runner.calls.release()
            self._open.append(origin)
        self._unconfirmed.append(origin)
        return self._guarded(self._send)

    def _run_alone(self, origin: Origin) -> None:
        self.wait()
        self._open.append(origin)
        try:
            self._guarded(lambda driver: self._read(driver, []))
        except BaseException:
            self._open = [each for each in self._open if each is not origin]
            origin.step = None
            self._live.pop(origin.number, None)
            self._runner.journal.distrust()  # It may have changed some of its buffers.
            raise

    def wait(self) -> None:
        """Return once all that was started has run."""
        if self._unconfirmed:
            self._guarded(lambda driver: self._read(driver, []))

    def go_ahead(self) -> None:
        """Note that the script goes on while forwards run. An error of theirs is then late, and ends the training."""
        for origin in self._unconfirmed:
            origin.passed = isinstance(origin.step, PieceForward)

    def settle(self) -> None:
        """Wait, log the open steps, and add their gradients to those that the script sees."""
        if self._open:
            self._guarded(self._finish)
        self.wait()

    def _guarded(self, action: Callable[[Driver], T]) -> T:
        try:
            return self._runner.attempt(action)
        except BaseException as error:
            if isinstance(error, RemoteError) and not is_fault(error) and any(o.passed for o in self._unconfirmed):
                self._runner.calls.late_error = str(error).partition("\n")[0]
            if isinstance(error, RemoteError) or self._runner.failure:  # The backwards before it are lost with it.
                self._open, self._unconfirmed = [each for each in self._open if each.updates], []
            if isinstance(error, RemoteError):
                self._runner.witness.give_up("it went on after a call of its model had raised")
            raise

    def _due(self, epoch: tuple[Driver, int]) -> list[Origin]:
        """The open steps that these workers lack. An abort takes pending gradients, and leaves buffers."""
        return [
            each
            for each in self._open
            if each.ran_in != epoch and not (each.updates and each.ran_in and each.ran_in[0] is epoch[0])
        ]

    def _send(self, driver: Driver, keys: Sequence[ValueKey] = ()) -> None:
        """Send the steps that the workers lack, and those that make these values."""
        self._forget_released()
        placed, epoch = driver.pieces.placed(), (driver, driver.queue.aborts())
        due = self._due(epoch)
        targets = [*due, *(each for each in self._unconfirmed if each.ran_in != epoch and each.step)]
        targets += [
            self._wanted[key][0] if key in self._wanted else self._live[key[0]] for key in keys if key not in placed
        ]
        steps, origins = self._schedule(targets, placed, due, replay=False)
        fresh = self._pending_in != epoch and any(not each.updates for each in due)
        driver.pieces.send(steps, fresh=fresh, keep=keys)
        self._pending_in = epoch if fresh else self._pending_in
        changing = [each for each in due if each.updates]
        for origin in origins:
            origin.ran_in = origin.ran_in if origin in changing else epoch
        for origin in changing:
            assert isinstance(origin.step, PieceForward)
            driver.pieces.read([])
            driver.pieces.spread_buffers(origin.step)
            origin.ran_in = epoch

    def _schedule(
        self, targets: Sequence[Origin], placed: set[ValueKey], counting: Collection[Origin], *, replay: bool
    ) -> tuple[list[PieceStep], list[Origin]]:
        """The targets' steps, after those that make what is not `placed`. Only the `counting` ones leave a trace."""
        needed: dict[Origin, None] = {}
        kept: set[int] = set()
        waiting = list(targets)
        while waiting:
            if (origin := waiting.pop()) in needed:
                continue
            if origin.step is None:
                raise ConfigError(
                    "A tensor that a piece of the model had left on a worker was lost, and the weights that made it "
                    "have changed since. To keep one in any case, read it before `optimizer.step()`."
                )
            needed[origin] = None
            for key in origin.needs():
                if key not in placed or (key[1] == ACTIVATIONS and key[0] in kept):  # A backward uses those up.
                    waiting.append(origin.takes[key[0]])
                kept.update([key[0]] * (key[1] == ACTIVATIONS))
        steps, held = list[PieceStep](), {number for number, name in placed if name == ACTIVATIONS}
        for origin in sorted(needed, key=lambda each: each.number):
            step = origin.step
            if isinstance(step, PieceBackward):
                if step.forward not in held:
                    steps.append(self._step_of(origin.takes[step.forward], counts=False, keeps=True, again=True))
                held.discard(step.forward)
            awaited = (origin.number, ACTIVATIONS) in self._wanted and origin.number not in held and not replay
            keeps = origin.number in kept or (awaited and isinstance(step, PieceForward) and (step.keeps or bool(kept)))
            held.update([origin.number] * keeps)
            again = replay or origin.ran_in is not None
            steps.append(self._step_of(origin, counts=origin in counting, keeps=keeps, again=again))
        return steps, list(needed)

    @staticmethod
    def _step_of(origin: Origin, *, counts: bool, keeps: bool, again: bool) -> PieceStep:
        """A step as it is to run now. When it runs `again`, the plan may be another, so it takes the least memory."""
        step = origin.step
        assert step is not None
        inputs = {
            name: origin.takes[value.step].fetched.get(value.name, value) if isinstance(value, Made) else value
            for name, value in step.inputs.items()
        }
        if isinstance(step, PieceForward):
            call = replace(step.call, repeat=not counts, buffers={} if counts else step.call.buffers)
            return replace(step, inputs=inputs, call=call, keeps=keeps, thrifty=step.thrifty or again)
        if isinstance(step, PieceBackward) and not counts:
            return replace(step, inputs=inputs, call=replace(step.call, trainable=[]))
        return replace(step, inputs=inputs)

    def _finish(self, driver: Driver) -> None:
        self._send(driver)
        journal = self._runner.journal
        steps, origins = self._schedule(self._open, set(), self._open, replay=True)
        journal.write(RunPieces(steps))
        try:
            keys = driver.pieces.finish(steps)
            with uninterrupted():
                if keys:
                    driver.apply(CommitGradients(1, keys))
                    self._unconfirmed = []
                journal.confirm()
                self._runner.calls.with_grad.update(keys)
                self._open, self._pending_in = [], None
                for origin in origins:
                    origin.logged_after = journal.snapshot
        except BaseException:
            driver.queue.interrupt()  # The gradients may have been summed, and must not be summed twice.
            raise

    # Values

    def release(self, number: int, name: str) -> None:
        """Have a value freed with the next step. The collector may do this at any time, and on any thread."""
        self._released.append((number, name))

    def _forget_released(self) -> None:
        while self._released:
            self._wanted.pop(self._released.popleft(), None)

    def is_usable(self, made: Made) -> bool:
        """Whether a step may take this value where it is."""
        return made.step in self._live

    def wanted_bytes(self) -> int:
        """The size of the values that the script could use, and that are on the workers."""
        self._forget_released()
        return sum(made.nbytes for origin, made in self._wanted.values() if made and made.name not in origin.fetched)

    def operator_bytes(self) -> int:
        """The part of those that operators have made, which no plan counts on."""
        return sum(made.nbytes for origin, made in self._readable() if isinstance(origin.step, PieceOperator))

    def _read(self, driver: Driver, keys: Sequence[ValueKey]) -> list[Any]:
        self._send(driver, keys)
        answer = driver.pieces.read(keys)
        self._unconfirmed = []
        return answer

    def _parts(self, keys: Sequence[ValueKey]) -> list[Any]:
        if self._runner.calls.has_open:
            self._runner.calls.drain()
        return self._guarded(lambda driver: self._read(driver, keys))

    def parts(self, number: int, names: Sequence[str]) -> dict[str, list[Any]]:
        """Fetch results of a forward as the parts of its micro-batches."""
        found = self._parts([(number, name) for name in names])
        return {name: parts for name, (_, _, parts) in zip(names, found, strict=True)}

    def read(self, made: Made) -> torch.Tensor:
        """Fetch a value that is wanted."""
        if (value := self._wanted[made.step, made.name][0].fetched.get(made.name)) is not None:
            return value.clone()
        return joined(made, *self._parts([(made.step, made.name)])[0])

    def _fetch(self, values: Iterable[tuple[Origin, Made]]) -> None:
        """Bring values to the driver for good. One that is lost raises when it is read."""
        for origin, made in () if self._runner.witness.behind else values:
            if made.name not in origin.fetched:
                with suppress(ConfigError), torch.inference_mode(False), torch.no_grad():
                    origin.fetched[made.name] = joined(made, *self._parts([(made.step, made.name)])[0])

    def _readable(self) -> list[tuple[Origin, Made]]:
        self._forget_released()
        return [(origin, made) for origin, made in self._wanted.values() if made]

    def fetch_stale(self) -> None:
        """Before the journal begins anew, fetch the values that only its replay could make again."""
        self._fetch((origin, made) for origin, made in self._readable() if origin.step is None)

    def close(self) -> None:
        """Fetch all that the script could still read, and make every step stale."""
        if self._wanted and self._runner.failure is None:
            self.settle()
            self._fetch(self._readable())
        self._make_stale(list(self._live.values()))

    def is_stale(self, number: int) -> bool:
        """Whether a step can no longer run."""
        return number not in self._live

    def expire(self, keys: Collection[str], programs: Collection[int] = ()) -> None:
        """Prepare for a change of these weights, or for the end of these programs."""
        self._forget_released()
        hit = {
            origin
            for origin in (self._live.values() if keys or programs else ())
            if not origin.reads.isdisjoint(keys)
            or (isinstance(origin.step, PieceForward) and origin.step.call.program in programs)
        }
        if not hit:
            return
        self.settle()
        # Other forwards may yet get their backward, so their inputs must outlast the change.
        spared: set[Origin] = set()
        waiting = [origin for origin, made in self._wanted.values() if made is None]
        while waiting:
            if (origin := waiting.pop()) not in hit and origin not in spared and origin.step:
                spared.add(origin)
                waiting += origin.takes.values()
        for origin in sorted(self._live.values(), key=lambda each: each.number):
            if origin not in spared and not hit.isdisjoint(origin.takes.values()):
                hit.add(origin)
        inputs = [(each, v) for each in spared if each.step for v in each.step.inputs.values() if isinstance(v, Made)]
        self._fetch((each.takes[made.step], made) for each, made in inputs if each.takes[made.step] in hit)
        placed, snapshot = self._runner.attempt(lambda driver: driver.pieces.placed()), self._runner.journal.snapshot
        self._fetch(
            (origin, made)
            for origin, made in self._readable()
            if origin in hit and not (origin.logged_after is snapshot and (made.step, made.name) in placed)
        )
        self._make_stale(hit)

    def _make_stale(self, origins: Iterable[Origin]) -> None:
        for origin in origins:
            self._wanted.pop((origin.number, ACTIVATIONS), None)
            self._live.pop(origin.number, None)
            origin.step, origin.takes = None, {}
