"""Which workers hold which weight, and the traffic that reads, writes and sums them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from planner.driver.command_queue import Commands
from planner.schedule.reduction import BUCKET_BYTES, LinkLookup, plan_reduction
from planner.worker.store import PARTS, Entry
from planner.worker.weight_cache import digest

_MESSAGE_BYTES = 64 * 2**20
"""Weights stream in messages of about this size, so that the driver never has to hold them all."""
_CACHED_FROM_BYTES = 2**18


class Placement:
    """All holders of a weight have the same gradient and optimizer state, so any of them can be read."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.holders: dict[str, tuple[str, ...]] = {}
        self._layouts: dict[str, tuple[int, torch.dtype]] = {}

    def _nbytes(self, key: str) -> int:
        count, dtype = self._layouts[key]
        return count * dtype.itemsize

    def place(self, wanted: Mapping[str, Sequence[str]], source: Callable[[str], Entry]) -> None:
        """Bring each weight to the devices that lack it: from a holder, or else from `source`."""
        parcels: dict[str, dict[str, Entry]] = {}
        parcel_bytes = 0
        for key, devices in wanted.items():
            missing = [device for device in devices if device not in self.holders.get(key, ())]
            if not missing:
                continue
            entry = self.read([key], PARTS)[key] if key in self.holders else source(key)
            self._layouts[key] = entry["weight"].numel(), entry["weight"].dtype
            for device in missing:
                parcels.setdefault(device, {})[key] = entry
            parcel_bytes += self._nbytes(key)
            if parcel_bytes >= _MESSAGE_BYTES:
                self._ship(parcels)
                parcels, parcel_bytes = {}, 0
        self._ship(parcels)

    def _ship(self, parcels: dict[str, dict[str, Entry]]) -> None:
        remote = [device for device in parcels if not self._commands.session.workers[device].local]
        # A weight with optimizer state has been trained, and will never be seen again.
        fresh = {
            k: e
            for d in remote
            for k, e in parcels[d].items()
            if not e.get("state") and self._nbytes(k) >= _CACHED_FROM_BYTES
        }
        digests = {key: digest(entry["weight"]) for key, entry in fresh.items()}
        offers = {device: {key: digests[key] for key in parcels[device] if key in digests} for device in remote}
        lacking = self._commands.ask_one({device: ("recall", offer) for device, offer in offers.items() if offer})
        requests = {}
        for device, entries in parcels.items():
            recalled = offers.get(device, {}).keys() - set(lacking.get(device, ()))
            sent = {
                key: {part: value for part, value in entry.items() if part != "weight" or key not in recalled}
                for key, entry in entries.items()
            }
            requests[device] = ("write", sent, {key: digests[key] for key in lacking.get(device, ())})
        self._commands.ask_one(requests)
        for device, entries in parcels.items():
            self.holders |= {key: (*self.holders.get(key, ()), device) for key in entries}

    def ask(self, keys: Iterable[str], question: Callable[[list[str]], tuple[Any, ...]]) -> dict[str, Any]:
        """Put one question to a holder of each key, and join the answers."""
        by_device: dict[str, list[str]] = {}
        for key in keys:
            by_device.setdefault(self.holders[key][0], []).append(key)
        answers = self._commands.ask_one({device: question(own) for device, own in by_device.items()})
        return {key: value for answer in answers.values() for key, value in answer.items()}

    def read(self, keys: Iterable[str], parts: Sequence[str]) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for group in self.groups(keys):
            entries |= self.ask(group, lambda own: ("read", dict.fromkeys(own, parts)))
        return entries

    def groups(self, keys: Iterable[str]) -> Iterator[list[str]]:
        """Runs of keys that fill one message each."""
        group: list[str] = []
        group_bytes = 0
        for key in keys:
            group.append(key)
            group_bytes += self._nbytes(key) if key in self._layouts else 0
            if group_bytes >= _MESSAGE_BYTES:
                yield group
                group, group_bytes = [], 0
        if group:
            yield group

    def write(self, entries: Mapping[str, Entry]) -> None:
        devices = {device for key in entries for device in self.holders[key]}
        for device in devices:
            own = {key: entry for key, entry in entries.items() if device in self.holders[key]}
            self._commands.change([device], "write", own, {})
        self._commands.ask(dict.fromkeys(devices, ()))

    def spread(self, key: str, device: str) -> None:
        """Give the other holders the value that `device` has changed."""
        if len(self.holders[key]) > 1:
            self.write(self._commands.ask_one({device: ("read", {key: ["weight"]})})[device])

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._commands.change(self.holders.pop(key, ()), "forget", [key])

    def buckets(self, keys: Iterable[str], link: LinkLookup) -> dict[str, list[dict[str, Any]]]:
        """For each device, its part in summing the gradients of `keys`, which come in the order of the backward."""
        packed: list[tuple[tuple[str, ...], list[tuple[str, int, int]]]] = []
        room, previous = 0, None
        for key in keys:
            holders, (count, dtype) = tuple(sorted(self.holders[key])), self._layouts[key]
            start = 0
            while len(holders) > 1 and start < count:
                if not room or previous != (holders, dtype):
                    packed.append((holders, []))
                    room, previous = BUCKET_BYTES // dtype.itemsize, (holders, dtype)
                stop = min(count, start + room)
                packed[-1][1].append((key, start, stop))
                room, start = room - (stop - start), stop
        buckets: dict[str, list[dict[str, Any]]] = {}
        for index, (holders, pieces) in enumerate(packed):
            nbytes = sum(stop - start for _, start, stop in pieces) * self._layouts[pieces[0][0]][1].itemsize
            reduction = plan_reduction(holders, nbytes, link)
            for device, steps in reduction.steps.items():
                bucket = {"index": index, "pieces": pieces, "parts": reduction.parts, "steps": list(map(tuple, steps))}
                buckets.setdefault(device, []).append(bucket)
        return buckets
