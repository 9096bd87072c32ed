"""Weights that stay on a device while their driver moves its job to other workers, or to another plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from planner.program.files import digest_of_all
from planner.protocol.job_messages import WeightParts
from planner.worker.devices import Device
from planner.worker.measuring.footprint import storages


class RetainedWeights:
    """What the last session of a job has left. A part is used again only if its hash is that of the wanted value."""

    def __init__(self) -> None:
        self.wanted = False
        """Whether the driver has said that it will be back."""
        self._entries: dict[str, WeightParts] = {}
        self._device: Device | None = None

    def leave(self, entries: Mapping[str, WeightParts], device: Device) -> None:
        """Keep these for the next session, if there is to be one."""
        self._entries, self._device = {**self._entries, **dict(entries)} if self.wanted else {}, device

    @property
    def nbytes(self) -> int:
        return sum(storages(self._entries).values())

    def keep_only(self, keys: Collection[str]) -> list[str]:
        """Free all other weights, and name those that are left."""
        count, self._entries = len(self._entries), {key: self._entries[key] for key in keys if key in self._entries}
        if self._device and len(self._entries) < count:
            self._device.release_memory()
        return list(self._entries)

    def make_room(self, nbytes: int) -> None:
        """Free all, unless so much is free beside them."""
        if self._entries and self._device and self._device.room_bytes() < nbytes:
            self.keep_only(())

    def take(self, key: str, digests: Mapping[str, str]) -> WeightParts:
        """The parts of a weight that have these hashes. The others are freed."""
        entry = self._entries.pop(key, {})
        return {part: value for part, value in entry.items() if digests.get(part) == digest_of_all(value)}
