"""The traffic that brings weights to their devices, and reads and writes them there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from planner.driver.command_queue import CommandQueue
from planner.driver.weight_layout import MESSAGE_BYTES, WeightLayout
from planner.program.files import digest
from planner.protocol.job_messages import (
    PARTS,
    ForgetWeights,
    LoadCachedWeights,
    ReadWeights,
    WeightParts,
    WriteWeights,
)
from planner.protocol.link_messages import Message

_CACHED_FROM_BYTES = 2**18


class Placement:
    """Moves weights, and keeps their layout true."""

    def __init__(self, queue: CommandQueue, layout: WeightLayout) -> None:
        self._queue, self._layout = queue, layout

    def place(self, wanted: Mapping[str, Sequence[str]], source: Callable[[str], WeightParts]) -> None:
        """Bring each weight to the devices that lack it: from a holder, or else from `source`."""
        parcels: dict[str, dict[str, WeightParts]] = {}
        parcel_bytes = 0
        for key, devices in wanted.items():
            holders = self._layout.holders.get(key, ())
            if missing := [device for device in devices if device not in holders]:
                entry = self.read([key], PARTS)[key] if holders else source(key)
                for device in missing:
                    parcels.setdefault(device, {})[key] = entry
                parcel_bytes += entry["weight"].nbytes
            if parcel_bytes >= MESSAGE_BYTES:
                self._ship(parcels)
                parcels, parcel_bytes = {}, 0
        self._ship(parcels)

    def _ship(self, parcels: dict[str, dict[str, WeightParts]]) -> None:
        remote = [device for device in parcels if not self._queue.session.workers[device].local]
        # A weight with optimizer state has been trained, and will never be seen again.
        fresh = {key: entry["weight"] for d in remote for key, entry in parcels[d].items() if not entry.get("state")}
        digests = {key: digest(weight) for key, weight in fresh.items() if weight.nbytes >= _CACHED_FROM_BYTES}
        offers = {device: {key: digests[key] for key in parcels[device] if key in digests} for device in remote}
        lacking = self._queue.ask_one({d: LoadCachedWeights(offer) for d, offer in offers.items() if offer})
        requests = {}
        for device, entries in parcels.items():
            cached = offers.get(device, {}).keys() - set(lacking.get(device, ()))
            sent = {
                key: {part: value for part, value in entry.items() if part != "weight" or key not in cached}
                for key, entry in entries.items()
            }
            requests[device] = WriteWeights(sent, {key: digests[key] for key in lacking.get(device, ())})
        self._queue.ask_one(requests)
        for device, entries in parcels.items():
            for key, entry in entries.items():
                self._layout.add(key, entry["weight"], device)

    def ask(self, keys: Iterable[str], question: Callable[[list[str]], Message]) -> dict[str, Any]:
        """Put one question to a holder of each key, and join the answers."""
        by_device: dict[str, list[str]] = {}
        for key in keys:
            by_device.setdefault(self._layout.holders[key][0], []).append(key)
        answers = self._queue.ask_one({device: question(own) for device, own in by_device.items()})
        return {key: value for answer in answers.values() for key, value in answer.items()}

    def read(self, keys: Iterable[str], parts: Sequence[str]) -> dict[str, WeightParts]:
        """Fetch parts of weights."""
        entries: dict[str, WeightParts] = {}
        for group in self._layout.groups(keys):
            entries |= self.ask(group, lambda own: ReadWeights(own, tuple(parts)))
        return entries

    def write(self, entries: Mapping[str, WeightParts]) -> None:
        """Set parts of weights on all their holders."""
        devices = {device for key in entries for device in self._layout.holders[key]}
        for device in devices:
            own = {key: entry for key, entry in entries.items() if device in self._layout.holders[key]}
            self._queue.change([device], WriteWeights(own, {}))
        self._queue.ask(dict.fromkeys(devices, ()))

    def spread(self, key: str, device: str) -> None:
        """Give the other holders the value that `device` has changed."""
        if len(self._layout.holders[key]) > 1:
            self.write(self._queue.ask_one({device: ReadWeights([key], ("weight",))})[device])

    def forget(self, keys: Iterable[str]) -> None:
        """Drop weights from all their holders."""
        for key in keys:
            self._queue.change(self._layout.holders.pop(key, ()), ForgetWeights([key]))
