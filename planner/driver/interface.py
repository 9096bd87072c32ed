"""The driver's interface: all that the frontend, `launch` and an emitted folder do with a job's workers.

Data goes in and futures come out. A method waits by itself for the open calls that it could disturb, or that could
change its answer. Each outlasts any worker: after a fault it is done again with those that are left.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from planner.driver.call import Call, CallState, Gradients
from planner.driver.call_queue import CallQueue
from planner.driver.checkpoint import Checkpoint
from planner.driver.driver import Driver
from planner.driver.entries import Pieces
from planner.driver.interrupts import uninterrupted
from planner.driver.job_lock import JobLock
from planner.driver.left_outputs import LeftOutputs
from planner.driver.piece_queue import PieceQueue
from planner.driver.reconnecting import WAIT_S, Source
from planner.driver.recorder import Reports
from planner.driver.recovery import RecoveringDriver
from planner.driver.residents import Resident, Run
from planner.driver.sources import Sources
from planner.driver.weight_layout import MESSAGE_BYTES
from planner.driver.witness import Witness
from planner.errors import CaptureError, PlannerError, WorkerError, warn
from planner.program.mapped import MappedMemory
from planner.program.nested import map_tensors
from planner.program.optimizers import Changes, find_class, is_separable
from planner.protocol.job_messages import PARTS, ForgetWeights, StepOptimizer, WeightParts, WriteWeights
from planner.protocol.link_messages import WorkerInfo
from planner.protocol.machine import free_memory_bytes
from planner.spec.cluster import Cluster
from planner.spec.folders import cache_folder
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.timeline import Timeline

T = TypeVar("T")

_THERE_AND_BACK = 4
"""A move fetches the weights before it sends them, and with their optimizer state."""
_COPIES_ON_DRIVER = 4
"""Weights, gradients and the optimizer's two moments."""
_WORTH_A_FILE_BYTES = 2**18


class JobDriver(RecoveringDriver):
    """One job on its workers. Whoever uses it from a thread of the script holds its `lock`."""

    def __init__(
        self, cluster: Cluster, options: Options, *, recover: bool, timeout_s: float, wait_s: float = WAIT_S
    ) -> None:
        super().__init__(cluster, options, recover=recover, timeout_s=timeout_s, wait_s=wait_s)
        self.pieces = PieceQueue(self)
        self.lock, self.calls, self.witness = JobLock(), CallQueue(self, self.pieces), Witness()
        self.versions = 0, 0
        """The number of writes to parameters, and to parameters or buffers. Those of the model itself do not count."""
        self.updating, self._edits = set(), deque()
        self._submitted: weakref.WeakSet[Call] = weakref.WeakSet()
        self._latest: Call | None = None
        """The last call, until the loop does anything to the job but that call's backward."""
        self._retired: set[int] = set()
        self._weights_of: dict[int, tuple[Collection[str], Collection[str]]] = {}
        self._trains = self._refused = self._called_here = False
        self._files: MappedMemory | None = None
        """Holds what is read, if the whole model might not fit in this machine's memory."""

    # Calls

    def follow(self, call: Call) -> None:
        """Keep a call's `versions` current for as long as nothing that it reads is changed."""
        call.versions = self.versions
        self._submitted.add(call)

    def submit(self, call: Call, *, wait: bool) -> None:
        """Start a call. Unless the script is to `wait` here, an error of it may come late, and end the training."""
        self.refuse_after_late_error()
        self.follow(call)
        self._latest = call
        self.recorder.call_begins(as_planned=call.as_planned)
        try:
            self.calls.submit(call)
            if wait:
                self.calls.wait(call)
        finally:
            call.returned = True
        if not call.overlaps:
            self._end_call()

    def _end_call(self) -> None:
        if not self.recorder.has_optimizer:
            self.recorder.end_call(self.ask(Driver.report), trains=self._trains)

    def result(self, call: Call, name: str, *, isolated: bool = True) -> Any:
        """Wait for a call, and hand over one of its results. If the call has failed, that is its error.

        The loop may go on from that error if this is the latest call, and its results are `isolated`: no backward
        through them can have reached anything else. Then the loop is where plain PyTorch's would be.
        """
        self.calls.being_read = call if isolated and call is self._latest else None
        try:
            self.calls.wait(call)
        finally:
            self.calls.being_read = None
        return call.error or call.results.pop(name)

    def leave(self, call: Call, names: Collection[str], *, has_room: bool) -> LeftOutputs:
        """Before a call is submitted, name the results that it does not bring back. If the plan `has_room`, they stay
        on the workers until the next call."""
        left = LeftOutputs(call, names, self.journal.mark)
        if has_room and self._driver:
            self._driver.dispatcher.kept[call.settings.number] = left.names
        return left

    def read_kept(self, left: LeftOutputs) -> dict[str, Any] | None:
        """The results that a call has left, if the workers still have them."""
        self.calls.wait(left.call)
        if left.call.error:
            raise left.call.error
        return self.ask(left.read) if self.journal.close.alive and self.failure is None else None

    def repeat(self, left: LeftOutputs) -> dict[str, Any] | None:
        """Run a call's forwards again, for the results that it has left. If the model has changed since, that takes a
        replay of the journal. None, if that no longer leads through the call."""
        again = left.call.again({}, sorted(left.names))

        def run(driver: Driver) -> None:
            self.calls.follow_plan(again)
            again.deliver(driver.apply(replace(again.entry, calls=1)).results)

        if again.repeatable and left.call.versions == self.versions:
            self.calls.submit(again)
        elif again.repeatable and self.journal.close.alive and self.failure is None:
            self.calls.catch_up()
            self.visit(left.mark, run)
        return again.results if again.arrived else None

    def backward(self, call: Call, gradients: Gradients, *, wait: bool) -> Gradients:
        """Give a call the gradients of its results, and get those of its inputs. The weights' count from `commit` on.

        Unless the script is to `wait`, the backward of a call that overlaps only starts then.
        """
        self.refuse_after_late_error()
        if call.versions[0] != self.versions[0]:
            raise CaptureError(
                "The call's weights changed before its backward, which needs their old values. Call `backward()` "
                "before `optimizer.step()`, and before writing to a parameter or closing the pipeline."
            )
        if call.error:
            raise call.error
        self._trains, self._latest = True, call if call is self._latest else None
        # Copies, since the journal may hold on to them.
        own = {name: gradient.detach().to_dense().clone() for name, gradient in gradients.items()}
        return self.calls.backward(call, own, wait=wait, buffers_changed=call.versions != self.versions)

    def commit(self, call: Call, keys: Collection[str]) -> None:
        """Add the gradients of a call's latest backward to those of these weights."""
        self.calls.commit(call, keys)

    def release_call(self) -> None:
        """Have the backward of the call whose activations the workers hold run it again, as after another call."""
        self.calls.drain()
        self.calls.release()

    def barrier(self) -> None:
        """Wait until every call and edit has reached the workers, and every backward shows in the gradients."""
        self.calls.drain()
        self.flush_edits()

    @property
    def can_train(self) -> bool:
        """False once a fault or a late error has ended the training."""
        return not (self.failure or self.calls.late_error)

    def refuse_after_late_error(self) -> None:
        """Raise if an error has come later than its call, so that the loop cannot have skipped what it would have."""
        if self.calls.late_error:
            message = (
                "Training cannot go on, since an error was raised later than plain PyTorch raises it, and the loop "
                "may have skipped other work than it would there. The weights are those of the last step before it. "
                "To have each call raise its own errors, pass `overlap=False` or `--no-overlap`. "
                + self.calls.late_error
            )
            if not self._refused:  # A loop that catches every exception must hear of it too.
                self._refused = True
                warn(message)
            raise WorkerError(message)

    @property
    def wrong_guesses(self) -> Collection[int]:
        """The programs whose backward should wait for its gradient, and not run from a guess."""
        return self.calls.wrong_guesses

    def _give_up(self, fault: PlannerError, reason: str) -> WorkerError:
        self.calls.abandon(failure := super()._give_up(fault, reason))
        return failure

    # Calls in pieces

    def pieces_begin(self) -> None:
        """Note a call whose steps go to `pieces`."""
        self._latest = None
        if not self.witness.behind:
            self.recorder.call_begins(as_planned=False)

    def pieces_end(self, *, trains: bool) -> None:
        """Wait for the forwards of such a call, so that it raises its own errors."""
        self._trains |= trains
        self.pieces.wait()
        if not self.witness.behind:
            self._end_call()

    def weights_of(self, number: int) -> tuple[Collection[str], Collection[str]]:
        """The weights that a program only reads, and those that it changes."""
        return self._weights_of[number]

    # Tensors that stay on the workers

    def start_resident(self, run: Run) -> None:
        """Send a call that takes or leaves residents. The next use of the driver must be its `finish_resident`."""
        self.refuse_after_late_error()
        self.recorder.call_begins(as_planned=False)
        self.ask(lambda driver: driver.residents.start(run))

    def finish_resident(self, run: Run) -> Pieces:
        """Wait for such a call, and return its other results. The two make one round trip."""
        results, reports = self.attempt(lambda driver: driver.residents.finish(run))
        if run.timed:
            self.recorder.end_call(lambda: reports, trains=self._trains)
        return results

    def read_resident(self, resident: Resident) -> torch.Tensor:
        """Fetch a resident's values."""
        return self.ask(lambda driver: driver.residents.read(resident, self.versions))

    def select_resident(self, resident: Resident) -> None:
        """Have a resident made from some rows of another, with the next message to its worker."""
        with self.lock:
            if self._driver:
                self._driver.residents.select(resident)

    # Steps

    def step(self, step: StepOptimizer) -> tuple[Reports, Changes]:
        """Step an optimizer. Returns the workers' reports, and what the step wrote to the optimizer's settings."""
        self.calls.drain()
        self.refuse_after_late_error()
        self.pieces.expire({key for group in step.optimizer["groups"] for key in group["params"]})
        outcome = self.witness.step(step, lambda: self.log_and_run(step))
        keys = {key for group in step.optimizer["groups"] for key in group["params"]}
        self.calls.release()
        self.values_changed(keys=keys & self.calls.with_grad if is_separable(find_class(step.optimizer)) else keys)
        return outcome

    def note_call_on_the_driver(self) -> None:
        """Note a training call that no worker has a part in. Its step counts all the same."""
        self._called_here = True
        if self.plan is None:
            self.journal.note_unlogged_change()

    def expect_optimizer(self) -> None:
        """Have a step last until an optimizer's `end_step`. Until then, each call is timed as a step."""
        self.recorder.has_optimizer = True

    def hold_processes(self) -> ExitStack:
        """Keep the local workers running after this job, until the result is closed."""
        return self.session.hold_processes()

    @property
    def has_optimizer(self) -> bool:
        """Whether an optimizer ends the steps."""
        return self.recorder.has_optimizer

    def end_step(self, reports: Reports | None = None) -> None:
        """Count an optimizer's step: one on the workers, with their `reports`, or else one on the driver."""
        if reports or self.recorder.calls:
            self.recorder.end_step(reports or self.ask(Driver.report))
        elif self._called_here:
            self.recorder.end_step(lambda: None)
        self._called_here = False

    def timeline(self) -> Timeline:
        """What each device did in the last step."""
        return self.recorder.timeline()

    @property
    def timed_plan(self) -> Plan | None:
        """The plan under which the step of `timeline` ran."""
        return self.recorder.timed_plan

    @property
    def can_undo(self) -> bool:
        """Whether a step that raises on some workers can be taken back on the others."""
        return self.journal.replays

    @property
    def step_mark(self) -> object:
        """A value that stays equal while nothing happens that could make an optimizer's step raise."""
        self.calls.drain()
        return self._driver and (self._driver, self._driver.oddities)

    def values_changed(self, parameters: bool = True, keys: Collection[str] | None = None) -> None:
        """Note a write to parameters, or only to buffers. Earlier calls that may read those `keys` cannot run again."""
        before, self.versions = self.versions, (self.versions[0] + parameters, self.versions[1] + 1)
        for call in list(self._submitted):
            if keys is not None and call.versions == before and call.pre_post.program.weights.isdisjoint(keys):
                call.versions = self.versions
            elif parameters and call.state in (CallState.HELD, CallState.CLOSED) and call.left() is None:
                call.expire()
                self._submitted.remove(call)

    # Weights and gradients

    @property
    def with_grad(self) -> set[str]:
        """The weights that have a gradient. Whoever writes or clears one keeps this set true."""
        self.calls.settle()
        return self.calls.with_grad

    @property
    def sparse_keys(self) -> frozenset[str]:
        """The weights whose gradient from their latest backward was sparse."""
        return self._driver.sparse_keys if self._driver else frozenset()

    @property
    def has_gradients(self) -> bool:
        """Whether the workers hold gradients beside those of the open calls."""
        return bool(self.calls.with_grad)

    @property
    def accumulating(self) -> bool:
        """Whether the backward of an open call has yet to show in the gradients."""
        return self.calls.accumulating

    def write(self, entries: Mapping[str, WeightParts]) -> None:
        """Set parts of weights, in messages of bounded size."""
        if any("weight" in entry for entry in entries.values()):
            self.calls.drain(guessing=True)
            self.pieces.expire({key for key, entry in entries.items() if "weight" in entry})
        elif entries:
            self.calls.settle()
        self._latest = None if entries else self._latest
        group: dict[str, WeightParts] = {}
        sizes: list[int] = []
        for count, (key, entry) in enumerate(entries.items(), 1):
            group[key] = entry
            map_tensors(lambda tensor: sizes.append(tensor.nbytes), entry)
            if count == len(entries) or sum(sizes) >= MESSAGE_BYTES:
                self.log_and_run(WriteWeights(group, {}))
                group = {}
                sizes.clear()

    def edit(self, operator: str | None, arguments: tuple[Any, ...], keys: Collection[str]) -> None:
        """Queue an edit of gradients. The loop may make them one by one, and the workers hear of a run at once."""
        self.calls.settle()
        if not (edited := {key: None for key in keys if self.witness.lets_edit(operator, key)}):
            return
        self._latest = None
        if not self._edits or self._edits[-1][:2] != (operator, arguments) or self._edits[-1][2].keys() & edited:
            self._edits.append((operator, arguments, {}))
        self._edits[-1][2].update(edited)

    def forget(self, keys: list[str]) -> None:
        """Have the workers drop these weights."""
        self.calls.drain()
        self.pieces.expire(set(keys))
        self.log_and_run(ForgetWeights(keys))

    def ask(self, question: Callable[[Driver], T]) -> T:
        """Do with the workers what leaves the training state as it is."""
        self.calls.settle()
        self.flush_edits()
        return self.attempt(question)

    def read(self, keys: Collection[str], parts: Sequence[str]) -> dict[str, WeightParts]:
        """Fetch parts of weights. Where the model might not fit here, large tensors come mapped from files."""
        if not keys or (files := self._files) is None:
            return self._fetch(keys, parts)

        def stored(tensor: torch.Tensor) -> torch.Tensor:
            return files.store(tensor) if tensor.nbytes >= _WORTH_A_FILE_BYTES else tensor

        folder, valid = self.journal.sources.folder, self.journal.sources.valid() if "weight" in parts else {}
        others = [part for part in parts if part != "weight"]
        entries = {key: {"weight": valid[key].read(key, folder)} for key in keys if key in valid}
        for key, entry in self.stream(list(entries) if others else (), others):
            entries[key] |= map_tensors(stored, entry)
        rest = [key for key in keys if key not in valid]
        return entries | {key: map_tensors(stored, entry) for key, entry in self.stream(rest, parts)}

    def _fetch(self, keys: Collection[str], parts: Sequence[str]) -> dict[str, WeightParts]:
        if not keys:
            return {}
        self.witness.reads(keys, parts)
        return self.ask(lambda driver: driver.placement.read(keys, parts))

    def stream(self, keys: Collection[str], parts: Sequence[str] = PARTS) -> Iterator[tuple[str, WeightParts]]:
        """Fetch parts of weights, a message at a time."""
        for group in self.ask(lambda driver: list(driver.layout.groups(keys))) if keys else ():
            yield from self._fetch(group, parts).items()

    def outlines(self, keys: Collection[str]) -> dict[str, WeightParts]:
        """All parts of these weights, without their data."""
        return self.ask(lambda driver: driver.placement.outlines(keys)) if keys else {}

    def norms(self, order: float, keys: Collection[str]) -> dict[str, float]:
        """The norm of each of these gradients."""
        return self.witness.norms(keys, lambda: self.ask(lambda driver: driver.placement.norms(order, keys)))

    def report(self) -> Reports:
        """What each worker did since it was last asked."""
        return self.ask(Driver.report)

    # Programs and snapshots

    @property
    def workers(self) -> Mapping[str, WorkerInfo]:
        """What each worker said of itself."""
        return self.session.workers

    @property
    def last_snapshot(self) -> Checkpoint | None:
        """The state from which a recovery starts."""
        return self.journal.snapshot

    @property
    def sources(self) -> Sources:
        """The files that hold frozen weights, which a snapshot only names."""
        return self.journal.sources

    def load(self, number: int, source: Source, sizes: Mapping[str, int]) -> None:
        """Send a capture's stages. `sizes` are those of the weights that the workers lack, which the snapshot has."""
        self.barrier()
        self.journal.sources.changing.update(source.trainable)
        # An earlier attempt may have sent values that have changed since.
        self.ask(lambda driver: driver.placement.forget(driver.placement.held - self.keys))
        began_s = time.monotonic()
        self.ask(lambda driver: self._load(driver, number, source, source.cut(driver.plan), sizes))
        self.setup_s += _THERE_AND_BACK * (time.monotonic() - began_s)
        self._sources[number] = source
        assert self._driver is not None
        updates = (program := self._driver.programs[number]).updates
        read = self._driver.layout.shards.wholes(key for stage in program.stages for key in stage.weights.values())
        self._weights_of[number] = {*read} - updates.keys(), {*updates}
        if updates:
            self.updating.add(number)
            self.journal.sources.changing.update(updates)
        self.keys.update(sizes)
        if _COPIES_ON_DRIVER * self._driver.layout.nbytes(self._driver.layout.holders) > free_memory_bytes():
            self._files = self._files or MappedMemory(cache_folder("spill"))
        self.recorder.restart()

    def retire(self, number: int) -> None:
        """Drop a program with the next snapshot. Until then the log may name it."""
        self._retired.add(number)

    def snapshot(self, write: Callable[[Path], None]) -> None:
        """Have `write` put weights and optimizer state in the journal."""
        self.barrier()
        self.pieces.expire((), self._retired)
        self.pieces.fetch_stale()
        self.calls.release()  # A snapshot has no pending gradients, so a call that waits must run again.
        with self.recorder.waiting(), uninterrupted():
            self.journal.take_snapshot(write)
        while self._retired and self._driver:
            number = self._retired.pop()
            self._sources.pop(number, None)
            self._weights_of.pop(number, None)
            self._driver.unload(number)

    @property
    def updates_buffers(self) -> bool:
        """Whether a call may change the model before the optimizer does."""
        return bool(self.updating)

    def nbytes(self, keys: Collection[str]) -> int:
        """The size of these weights."""
        assert self._driver is not None
        return self._driver.layout.nbytes(keys)

    def snapshot_due(self, *, urgent_only: bool = False) -> bool:
        """Whether it is time for a snapshot, given how long the slowest link would take for one."""
        if self.plan is None:
            return self.journal.due(math.inf if urgent_only else 0)
        profile = self._running()[0].profile
        rates = [rate for link in profile.links if link.target is None and (rate := link.bandwidth_bytes_per_s)]
        if self.calls.accumulating:  # A snapshot would make the calls wait.
            return self.journal.overfull()
        if urgent_only:
            return self.journal.due(math.inf)
        trained_bytes = sum(layer.parameter_bytes - layer.frozen_bytes for layer in profile.layers)
        return self.journal.due(trained_bytes * (1 + profile.optimizer_state_ratio) / min(rates) if rates else 0)
