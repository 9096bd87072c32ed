"""The commands of a job, behind an interface that outlasts any of its workers.

All that changes the training state is logged in terms that hold under any plan, so that `reconnecting` can replay it.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from planner.driver.driver import Driver, MicrobatchSizeChanged
from planner.driver.entries import JournalEntry, RunBackward, RunCall
from planner.driver.interrupts import uninterrupted
from planner.driver.overlap import Overlap
from planner.driver.reconnecting import WAIT_S, Reconnecting, Source
from planner.driver.recorder import Reports
from planner.driver.weight_layout import MESSAGE_BYTES
from planner.driver.witness import Witness
from planner.errors import ConfigError, PlannerError, WorkerError
from planner.program import optimizers
from planner.program.mapped import MappedMemory
from planner.program.nested import map_tensors
from planner.protocol.job_messages import (
    PARTS,
    EditGradients,
    ForgetWeights,
    StepOptimizer,
    WeightParts,
    WriteWeights,
)
from planner.protocol.machine import free_memory_bytes
from planner.spec.cluster import Cluster
from planner.spec.folders import cache_folder
from planner.spec.options import Options

T = TypeVar("T")

_RESPLIT = object()
_THERE_AND_BACK = 4
"""A move fetches the weights before it sends them, and with their optimizer state."""
_COPIES_AT_HOME = 4
"""Weights, gradients and the optimizer's two moments."""
_WORTH_A_FILE_BYTES = 2**18


class RecoveringDriver(Reconnecting):
    """Logs each command and carries it out, on new workers if need be."""

    def __init__(
        self, cluster: Cluster, options: Options, *, recover: bool, timeout_s: float, wait_s: float = WAIT_S
    ) -> None:
        super().__init__(cluster, options, recover=recover, timeout_s=timeout_s, wait_s=wait_s)
        self.overlap, self.witness = Overlap(self), Witness()
        self.lock = self.overlap.lock
        self._updating: set[int] = set()
        """The programs that change buffers."""
        self._retired: set[int] = set()
        self._edits: deque[tuple[str | None, tuple[Any, ...], dict[str, None]]] = deque()
        self._files: MappedMemory | None = None
        """Holds what is read, if the whole model might not fit in this machine's memory."""

    def load(self, number: int, source: Source, keys: Collection[str], sending: Callable[[str], None]) -> None:
        """Send a capture's stages. `keys` are the weights that the workers lack, which must be in the snapshot.
        `sending` hears of each as its turn comes."""
        self.overlap.end()
        self.journal.sources.changing.update(source.trainable)
        # An earlier attempt may have sent values that have changed since.
        self.ask(lambda driver: driver.placement.forget(driver.placement.held - self.keys))
        began_s = time.monotonic()
        self.ask(lambda driver: self._load(driver, number, source, source.cut(driver.plan), sending))
        self.setup_s += _THERE_AND_BACK * (time.monotonic() - began_s)
        self._sources[number] = source
        assert self._driver is not None
        if updates := self._driver.programs[number].updates:
            self._updating.add(number)
            self.journal.sources.changing.update(updates)
        self.keys.update(keys)
        if _COPIES_AT_HOME * self._driver.layout.nbytes(self._driver.layout.holders) > free_memory_bytes():
            self._files = self._files or MappedMemory(cache_folder("spill"))

    def retire(self, number: int) -> None:
        """Drop a program with the next snapshot. Until then the log may name it."""
        self._retired.add(number)

    def snapshot(self, write: Callable[[Path], None]) -> None:
        """Have `write` put weights and optimizer state in the journal. No call may be waiting for its backward."""
        self.overlap.end()
        self.flush_edits()
        with self.recorder.waiting(), uninterrupted():
            self.journal.take_snapshot(write)
        while self._retired and self._driver:
            number = self._retired.pop()
            self._sources.pop(number, None)
            self._driver.unload(number)

    @property
    def updates_buffers(self) -> bool:
        """Whether a call may change the model before the optimizer does."""
        return bool(self._updating)

    def nbytes(self, keys: Collection[str]) -> int:
        """The size of these weights."""
        assert self._driver is not None
        return self._driver.layout.nbytes(keys)

    def snapshot_due(self, *, urgent_only: bool = False) -> bool:
        """Whether it is time for a snapshot, given how long the slowest link would take for one."""
        profile = self._running()[0].profile
        rates = [rate for link in profile.links if link.target is None and (rate := link.bandwidth_bytes_per_s)]
        if self.overlap.unsettled:  # A snapshot would make the calls wait.
            return self.journal.overfull()
        if urgent_only:
            return self.journal.due(math.inf)
        trained_bytes = sum(layer.parameter_bytes - layer.frozen_bytes for layer in profile.layers)
        return self.journal.due(trained_bytes * (1 + profile.optimizer_state_ratio) / min(rates) if rates else 0)

    def apply(self, entry: JournalEntry) -> Any:
        """Have the workers carry an entry out, after those of the open calls that it could disturb."""
        match entry:
            case RunCall(mode="inference"):
                self.overlap.catch_up()
            case WriteWeights(entries) if not any("weight" in parts for parts in entries.values()):
                self.overlap.settle()
            case _:
                self.overlap.end(guessing=isinstance(entry, WriteWeights))
        if isinstance(entry, StepOptimizer):
            return self.witness.step(entry, lambda: self.log_and_run(entry))
        return self.log_and_run(entry)

    @property
    def step_mark(self) -> object:
        """A value that stays equal while nothing happens that could make an optimizer's step raise."""
        return self._driver and (self._driver, self._driver.oddities)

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

    def _give_up(self, fault: PlannerError, reason: str) -> WorkerError:
        self.overlap.abandon(failure := super()._give_up(fault, reason))
        return failure

    def write(self, entries: Mapping[str, WeightParts]) -> None:
        """Set parts of weights, in messages of bounded size."""
        group: dict[str, WeightParts] = {}
        sizes: list[int] = []
        for count, (key, entry) in enumerate(entries.items(), 1):
            group[key] = entry
            map_tensors(lambda tensor: sizes.append(tensor.nbytes), entry)
            if count == len(entries) or sum(sizes) >= MESSAGE_BYTES:
                self.apply(WriteWeights(group, {}))
                group = {}
                sizes.clear()

    def edit(self, operator: str | None, arguments: tuple[Any, ...], key: str) -> None:
        """Queue an edit of a gradient. The loop makes them one by one, and the workers hear of a run at once."""
        self.overlap.settle()
        if not self.witness.lets_edit(operator, key):
            return
        if not self._edits or self._edits[-1][:2] != (operator, arguments) or key in self._edits[-1][2]:
            self._edits.append((operator, arguments, {}))
        self._edits[-1][2][key] = None

    def flush_edits(self) -> None:
        """Hand on the queued edits. One that cannot be logged stays queued."""
        while self._edits:
            operator, arguments, keys = self._edits[0]
            with uninterrupted():
                self.journal.write(entry := EditGradients(operator, arguments, list(keys)))
                self._carry_out(entry, True)
                self._edits.popleft()

    def ask(self, question: Callable[[Driver], T]) -> T:
        """Do with the workers what leaves the training state as it is. After a fault it is done again."""
        self.overlap.settle()
        self.flush_edits()
        return self.attempt(question)

    def attempt(self, action: Callable[[Driver], T]) -> T:
        """Do something with the workers, and after a fault again with new ones."""
        answer = self._do(action)
        self._tell_news()
        return answer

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
