"""Tensors that stay on the workers from one call to the next, such as a key-value cache.

They are in no snapshot. Each knows how it was made, so after a fault or a new plan it is made again.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from planner.driver.entries import Pieces, RunCall
from planner.errors import ConfigError
from planner.protocol.job_messages import DropOnDevice, OnDevice, SelectOnDevice

if TYPE_CHECKING:
    from planner.driver.driver import Driver

_NUMBERS = itertools.count()


@dataclass(eq=False)
class Resident:
    """A tensor that is kept on a worker between calls."""

    origin: Run | Selection
    number: int = field(default_factory=lambda: next(_NUMBERS))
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
    """A call of one micro-batch that takes or leaves residents, and changes nothing else."""

    entry: RunCall
    takes: dict[str, Resident]
    versions: tuple[int, int]
    """The versions of the weights when the call ran. It can only run again while they are the same."""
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


class Residents:
    """Keeps residents on the workers of one plan."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.dropped: deque[int] = deque()

    def _device_of(self, resident: Resident) -> str | None:
        holder = resident.holder
        return holder[1] if holder and holder[0] is self else None

    def run(self, run: Run, versions: tuple[int, int]) -> dict[str, Any]:
        """Run a call, and return the results that do not stay."""
        self._restore(run.takes.values(), versions)
        return self._run(run)

    def read(self, resident: Resident, versions: tuple[int, int]) -> torch.Tensor:
        """Fetch a resident's values."""
        self._restore([resident], versions)
        device = str(self._device_of(resident))
        return self._driver.queue.ask_one({device: OnDevice(resident.number)})[device]

    def select(self, resident: Resident) -> None:
        """Queue the selection that makes a resident, unless its source has to be made again first."""
        origin = resident.origin
        assert isinstance(origin, Selection)
        if device := self._device_of(origin.source):
            command = SelectOnDevice(resident.number, origin.source.number, origin.dim, origin.index)
            self._driver.queue.change([device], command)
            resident.holder = self, device

    def free(self) -> None:
        """Queue the freeing of all that was released."""
        if numbers := [self.dropped.popleft() for _ in range(len(self.dropped))]:
            self._driver.queue.change(self._driver.queue.session.workers, DropOnDevice(numbers))

    def _run(self, run: Run) -> dict[str, Any]:
        stages = self._driver.programs[run.entry.call.program].stages
        devices = [owners[0] for owners in self._driver.dispatcher.owners(run.entry)]
        feeds: Pieces = {}
        for name, resident in run.takes.items():
            readers = {device for device, stage in zip(devices, stages, strict=True) if name in stage.feeds}
            there = readers == {self._device_of(resident)}
            feeds[name] = [OnDevice(resident.number) if there else self.read(resident, run.versions)]
        numbers = {name: resident.number for name, resident in run.leaves.items()}
        results = self._driver.run(replace(run.entry, feeds=run.entry.feeds | feeds), numbers).results
        for device, stage in zip(devices, stages, strict=True):
            for name in run.leaves.keys() & stage.results:
                run.leaves[name].holder = self, device
        return {name: piece for name, [piece] in results.items()}

    def _restore(self, residents: Iterable[Resident], versions: tuple[int, int]) -> None:
        """Do again, oldest first, whatever led to those that are not here."""
        lost: dict[Resident, None] = {}
        waiting = list(residents)
        while waiting:
            if (resident := waiting.pop()) not in lost and not self._device_of(resident):
                lost[resident] = None
                waiting += resident.origin.takes.values()
        origins = {resident.origin: resident for resident in sorted(lost, key=lambda each: each.number)}
        uses = Counter(taken for origin in origins for taken in origin.takes.values())
        for origin, resident in origins.items():
            if isinstance(origin, Selection):
                self.select(resident)
            elif origin.versions == versions and origin.entry.call.program in self._driver.programs:
                self._run(replace(origin, entry=replace(origin.entry, call=replace(origin.entry.call, wanted=[]))))
            else:
                raise ConfigError(
                    "A cache was lost when the workers changed, and the model that filled it has changed too. Start "
                    "again with an empty cache."
                )
            uses.subtract(origin.takes.values())
            for each in (*origin.takes.values(), *(origin.leaves.values() if isinstance(origin, Run) else ())):
                if not each.wanted and not uses[each]:
                    each.release()
