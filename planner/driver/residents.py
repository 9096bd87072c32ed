"""Tensors that stay on the workers from one call to the next, such as a key-value cache.

They are in no snapshot. Each knows how it was made, so after a fault or a new plan it is made again.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from planner.driver.dispatch import gather_results
from planner.driver.entries import Pieces, RunCall
from planner.driver.interrupts import uninterrupted
from planner.errors import ConfigError
from planner.program.model import Program
from planner.protocol.job_messages import (
    DropOnDevice,
    OnDevice,
    Residence,
    SelectOnDevice,
    TakeReport,
    TakeResults,
    WorkerReport,
)

if TYPE_CHECKING:
    from planner.driver.driver import Driver

_NUMBERS = itertools.count()


@dataclass(eq=False)
class Resident:
    """A tensor that is kept on a worker between calls."""

    origin: Run | Selection
    number: int = field(default_factory=_NUMBERS.__next__)
    holder: tuple[Residents, str] | None = None
    """The workers that have it, and which of them."""
    wanted: bool = True

    def release(self) -> None:
        """Have its memory freed with the next call. The collector may do this at any time, and on any thread."""
        self.wanted, holder, self.holder = False, self.holder, None
        if holder:
            holder[0].dropped.append(self.number)


@dataclass(eq=False)
class Run:
    """A call that takes or leaves residents, and changes nothing else."""

    entry: RunCall
    takes: dict[str, Resident]
    versions: tuple[int, int]
    """The versions of the weights when the call ran. It can only run again while they are the same."""
    rows: list[int]
    """The rows of each micro-batch, if there are several."""
    timed: bool
    """Whether the workers' reports come with the results."""
    leaves: dict[str, Resident] = field(default_factory=dict)


@dataclass(eq=False)
class Selection:
    """An `index_select` of a resident."""

    source: Resident
    dim: int
    index: torch.Tensor

    @property
    def takes(self) -> dict[str, Resident]:
        return {"source": self.source}


class _Started(NamedTuple):
    run: Run
    left: list[tuple[str, list[str]]]
    """The device of each stage, and the results that stay there."""
    wait: Callable[[], dict[str, list[Any]]]


class Residents:
    """Keeps residents on the workers of one plan."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.dropped: deque[int] = deque()
        self._started: _Started | None = None
        self._selections: list[tuple[str, int, Selection]] = []
        """Those that are not queued yet, each with its device and the number of what it makes."""

    def _device_of(self, resident: Resident) -> str | None:
        holder = resident.holder
        return holder[1] if holder and holder[0] is self else None

    def start(self, run: Run) -> None:
        """Send a call, for which `finish` must be the next to wait."""
        self._restore(run.takes.values(), run.versions)
        self._started = self._send(run)

    def finish(self, run: Run) -> tuple[Pieces, dict[str, WorkerReport]]:
        """Give a call's results that do not stay, and if it is `timed` the reports. After a fault it is sent anew."""
        if self._started is None or self._started.run is not run:
            self.start(run)
        started, self._started = self._started, None
        assert started is not None
        return self._receive(started)

    def read(self, resident: Resident, versions: tuple[int, int]) -> torch.Tensor:
        """Fetch a resident's values."""
        self._restore([resident], versions)
        self.catch_up()
        device = str(self._device_of(resident))
        return self._driver.queue.ask_one({device: OnDevice(resident.number)})[device]

    def select(self, resident: Resident) -> None:
        """Note the selection that makes a resident, unless its source has to be made again first."""
        origin = resident.origin
        assert isinstance(origin, Selection)
        if device := self._device_of(origin.source):
            self._selections.append((device, resident.number, origin))
            resident.holder = self, device

    def catch_up(self) -> None:
        """Queue the selections, those with one index in one command, and the freeing of all that was released."""
        if not (self._selections or self.dropped):
            return
        queue = self._driver.queue
        with uninterrupted() if self._selections else nullcontext():
            dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
            selections, self._selections = self._selections, []
            uses = Counter(origin.source.number for *_, origin in selections)
            once = {number for number in dropped if uses[number] == 1}
            for (device, *_), alike in itertools.groupby(selections, lambda s: (s[0], s[2].dim, id(s[2].index))):
                _, numbers, origins = zip(*alike, strict=True)
                sources = [origin.source.number for origin in origins]
                last = [number for number in sources if number in once]
                queue.change([device], SelectOnDevice(list(numbers), sources, origins[0].dim, origins[0].index, last))
            if dropped:
                queue.change(queue.session.workers, DropOnDevice(dropped))

    def _send(self, run: Run) -> _Started:
        driver, entry = self._driver, run.entry
        program, hosts = driver.programs[entry.call.program], driver.dispatcher.hosts()
        feeds, residences = dict(entry.feeds), {}
        for index, (device, stage) in enumerate(zip(hosts, program.stages, strict=True)):
            here, takes = (self, device), [name for name in stage.feeds if name in run.takes]
            for name in [name for name in takes if run.takes[name].holder != here and name not in feeds]:
                value, dim = self.read(run.takes[name], run.versions), program.split_dims.get(name)
                each = 0 if dim is None or not run.rows else value.shape[dim] // sum(run.rows)
                feeds[name] = (
                    list(value.split([each * n for n in run.rows], dim)) if each else [value] * entry.microbatches
                )
            residences[index] = takes, [name for name in stage.results if name in run.leaves]
        residence = {
            index: _residence(run, program, [name for name in takes if name not in feeds], leaves)
            for index, (takes, leaves) in residences.items()
        }
        self.catch_up()
        sent = driver.dispatcher.forwards(replace(entry, feeds=feeds), program, both=False, resident=residence)
        questions = [TakeResults(sent.number), *[TakeReport()] * run.timed]
        left = [(device, own.leaves) for device, own in zip(hosts, residence.values(), strict=True)]
        return _Started(run, left, driver.queue.ask_ahead(dict.fromkeys(driver.plan.devices, questions)))

    def _receive(self, started: _Started) -> tuple[Pieces, dict[str, WorkerReport]]:
        run, answers = started.run, started.wait()
        for device, names in started.left:
            holder = self, device
            for name in names:
                run.leaves[name].holder = holder
        results = gather_results(run.entry, [answer[0] for answer in answers.values()])
        return results, {device: answer[-1] for device, answer in answers.items() if run.timed}

    def _restore(self, residents: Iterable[Resident], versions: tuple[int, int]) -> None:
        """Do again, oldest first, whatever led to those that are not here."""
        lost: dict[Resident, None] = {}
        waiting = [each for each in residents if not each.holder or each.holder[0] is not self]
        while waiting:
            if (resident := waiting.pop()) not in lost and not self._device_of(resident):
                lost[resident] = None
                waiting += resident.origin.takes.values()
        if not lost:
            return
        self.catch_up()  # One that was released is made again under its old number.
        origins = {resident.origin: resident for resident in sorted(lost, key=lambda each: each.number)}
        uses = Counter(taken for origin in origins for taken in origin.takes.values())
        for origin, resident in origins.items():
            if isinstance(origin, Selection):
                self.select(resident)
            elif origin.versions == versions and origin.entry.call.program in self._driver.programs:
                entry = replace(origin.entry, call=replace(origin.entry.call, wanted=[]))
                self._receive(self._send(replace(origin, entry=entry, timed=False)))
            else:
                raise ConfigError(
                    "A cache was lost when the workers changed, and the model that filled it has changed too. Start "
                    "again with an empty cache."
                )
            uses.subtract(origin.takes.values())
            for each in (*origin.takes.values(), *(origin.leaves.values() if isinstance(origin, Run) else ())):
                if not each.wanted and not uses[each]:
                    each.release()


def _residence(run: Run, program: Program, takes: list[str], leaves: list[str]) -> Residence:
    dims = {name: program.split_dims[name] for name in takes if name in program.split_dims} if run.rows else {}
    dims |= {name: program.results[name].dim for name in leaves} if run.rows else {}
    taken, left = [run.takes[name].number for name in takes], [run.leaves[name].number for name in leaves]
    return Residence(takes, taken, leaves, left, run.rows, dims)
