"""The traffic that brings weights to their devices, and reads and writes them there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from planner.driver.command_queue import CommandQueue
from planner.driver.interrupts import uninterrupted
from planner.driver.weight_layout import MESSAGE_BYTES, WeightLayout
from planner.program.files import LEAST_HASHED_BYTES, MARKED_BYTES, digest, digest_of_all, mark_of
from planner.program.model import Program
from planner.program.nested import map_tensors
from planner.protocol.job_messages import (
    PARTS,
    FindInFiles,
    ForgetWeights,
    KeepRetained,
    LoadCachedWeights,
    LoadFromFiles,
    MeasureNorms,
    ReadWeights,
    ReuseRetained,
    WeightParts,
    WriteWeights,
)
from planner.protocol.link_messages import Message

_PIECE_BYTES = 2**24


class Placement:
    """Moves weights, and keeps their layout true. It is told of whole weights, and tells the workers of shards."""

    def __init__(self, queue: CommandQueue, layout: WeightLayout) -> None:
        self._queue, self._layout, self._shards = queue, layout, layout.shards
        self._retained: dict[str, Collection[str]] = {}

    @property
    def held(self) -> set[str]:
        """The weights that the workers have."""
        return set(self._shards.wholes(self._layout.holders))

    def keep_retained(self, programs: Iterable[Program], offloading: Collection[str]) -> None:
        """Have the workers free what the job's last session has left them, but for what these programs need there.

        Those that are `offloading` weights have no room for all that they need, so they keep none.
        """
        needed = (item for program in programs for item in self._layout.wanted_by(program).items())
        wanted = [(key, set(devices).difference(offloading)) for key, devices in needed]
        holders = [name for name, info in self._queue.session.workers.items() if info.retained_bytes]
        keys = {name: self._shards.of(key for key, devices in wanted if name in devices) for name in holders}
        kept = self._queue.ask_one({name: KeepRetained(own) for name, own in keys.items()})
        self._retained = {name: set(own) for name, own in kept.items()}

    def place(self, wanted: Mapping[str, Sequence[str]], source: Callable[[str], WeightParts]) -> None:
        """Bring each weight or shard to the devices that lack it: from a holder, or else from `source`."""
        parcels: dict[str, dict[str, WeightParts]] = {}
        parcel_bytes, latest = 0, dict[str, WeightParts]()
        for key, devices in ((shard, own) for name, own in wanted.items() for shard in self._shards.of([name])):
            holders = self._layout.holders.get(key, ())
            if missing := [device for device in devices if device not in holders]:
                if not holders and key not in latest:
                    latest = self._shards.cut({whole: source(whole) for whole in self._shards.wholes([key])})
                entry = self._read([key], PARTS)[key] if holders else latest[key]
                for device in missing:
                    parcels.setdefault(device, {})[key] = entry
                parcel_bytes += entry["weight"].nbytes
            if parcel_bytes >= MESSAGE_BYTES:
                self._ship(parcels)
                parcels, parcel_bytes = {}, 0
        self._ship(parcels)

    def _ship(self, parcels: dict[str, dict[str, WeightParts]]) -> None:
        lacking = self._less_retained(parcels)
        remote = [device for device in parcels if not self._queue.session.workers[device].local]
        # A weight with optimizer state has been trained, and will never be seen again.
        fresh = {
            device: [
                key
                for key, entry in lacking[device].items()
                if "weight" in entry and not parcels[device][key].get("state")
            ]
            for device in remote
        }
        weights = {key: parcels[device][key]["weight"] for device in remote for key in fresh[device]}
        digests = {key: digest(weight) for key, weight in weights.items() if weight.nbytes >= LEAST_HASHED_BYTES}
        offers = {device: {key: digests[key] for key in fresh[device] if key in digests} for device in remote}
        missed = self._queue.ask_one({d: LoadCachedWeights(offer) for d, offer in offers.items() if offer})
        missed, requests = self._less_in_files(missed, weights), {}
        for device, entries in lacking.items():
            for key in offers.get(device, {}).keys() - set(missed.get(device, ())):
                del entries[key]["weight"]
            requests[device] = WriteWeights(entries, {key: digests[key] for key in missed.get(device, ())})
        self._queue.ask_one(requests)
        for device, entries in parcels.items():
            for key, entry in entries.items():
                self._layout.add(key, entry["weight"], device)

    def _less_in_files(
        self, lacking: Mapping[str, Sequence[str]], weights: Mapping[str, torch.Tensor]
    ) -> dict[str, list[str]]:
        """Have the workers read what they lack from model files of their own, and return the rest."""
        dense = {key: weights[key] for keys in lacking.values() for key in keys if weights[key].is_contiguous()}
        marks = {key: mark_of(each.dtype, each.shape, each.view(-1)[:MARKED_BYTES]) for key, each in dense.items()}
        asked = {device: {key: marks[key] for key in keys if key in marks} for device, keys in lacking.items()}
        found = self._queue.ask_one({device: FindInFiles(own) for device, own in asked.items() if own})
        loads = {
            device: LoadFromFiles({key: (marks[key], digest(dense[key], challenge)) for key in keys})
            for device, (challenge, keys) in found.items()
            if keys
        }
        loaded = self._queue.ask_one(loads)
        return {device: [key for key in keys if key not in loaded.get(device, ())] for device, keys in lacking.items()}

    def _less_retained(self, parcels: dict[str, dict[str, WeightParts]]) -> dict[str, dict[str, WeightParts]]:
        """Have the workers take over what they still hold of their parcels, and return the rest."""
        offers = {
            device: {
                key: {part: digest_of_all(entry[part]) for part in entry.keys() - {"grad"}}
                for key, entry in entries.items()
                if key in self._retained.get(device, ())
            }
            for device, entries in parcels.items()
        }
        reused = self._queue.ask_one({device: ReuseRetained(offer) for device, offer in offers.items() if offer})
        return {
            device: {
                key: {part: value for part, value in entry.items() if part not in reused.get(device, {}).get(key, ())}
                for key, entry in entries.items()
            }
            for device, entries in parcels.items()
        }

    def _ask(self, keys: Iterable[str], question: Callable[[list[str]], Message]) -> dict[str, Any]:
        """Put one question to a holder of each key, and join the answers."""
        by_device: dict[str, list[str]] = {}
        for key in keys:
            by_device.setdefault(self._layout.holders[key][0], []).append(key)
        answers = self._queue.ask_one({device: question(own) for device, own in by_device.items()})
        return {key: value for answer in answers.values() for key, value in answer.items()}

    def _read(self, keys: Iterable[str], parts: Sequence[str]) -> dict[str, WeightParts]:
        entries: dict[str, WeightParts] = {}
        for group in self._layout.groups(keys):
            entries |= self._ask(group, lambda own: ReadWeights(own, tuple(parts)))
        return entries

    def read(self, keys: Iterable[str], parts: Sequence[str]) -> dict[str, WeightParts]:
        """Fetch parts of weights."""
        return self._shards.joined(self._read(self._shards.of(keys), parts))

    def outlines(self, keys: Iterable[str]) -> dict[str, WeightParts]:
        """All parts of these weights, without their data."""
        return self._shards.joined(self._ask(self._shards.of(keys), partial(ReadWeights, parts=PARTS, outline=True)), 1)

    def norms(self, order: float, keys: Iterable[str]) -> dict[str, float]:
        """The norm of each of these gradients."""
        return self._shards.norms(order, self._ask(self._shards.of(keys), partial(MeasureNorms, order)))

    def write(self, entries: Mapping[str, WeightParts]) -> None:
        """Set parts of weights on all their holders."""
        first, *others = _in_pieces(self._shards.cut(entries))
        with uninterrupted() if others else nullcontext():
            for piece in (first, *others):
                self._write(piece)

    def _write(self, entries: Mapping[str, WeightParts]) -> None:
        devices = {device for key in entries for device in self._layout.holders[key]}
        for device in devices:
            own = {key: entry for key, entry in entries.items() if device in self._layout.holders[key]}
            self._queue.change([device], WriteWeights(own, {}))
        self._queue.ask(dict.fromkeys(devices, ()))

    def spread(self, key: str, changed_on: Sequence[str]) -> None:
        """Give the other holders the value that these devices have. Those may have saved theirs for a backward."""
        if stale := [device for device in self._layout.holders[key] if device not in changed_on]:
            [entries] = self._queue.ask_one({changed_on[0]: ReadWeights([key], ("weight",))}).values()
            self._queue.change(stale, WriteWeights(entries, {}))
            self._queue.ask(dict.fromkeys(stale, ()))

    def forget(self, keys: Iterable[str]) -> None:
        """Drop weights from all their holders."""
        for key in self._shards.of(keys):
            self._queue.change(self._layout.holders.pop(key, ()), ForgetWeights([key]))


def _in_pieces(entries: Mapping[str, WeightParts]) -> Iterator[Mapping[str, WeightParts]]:
    """Writes with the same effect, none of which has a full device hold much of the new values beside the old."""
    sizes: list[int] = []
    map_tensors(lambda tensor: sizes.append(tensor.nbytes), dict(entries))
    if sum(sizes) <= _PIECE_BYTES:
        yield entries
        return
    cleared: WeightParts = {"grad": None, "state": {}}
    yield {key: {part: cleared[part] for part in cleared if part in entry} for key, entry in entries.items()}
    piece, piece_bytes = dict[str, WeightParts](), 0
    for key, entry in entries.items():
        if "weight" in entry and (weight := entry["weight"]).nbytes > _PIECE_BYTES:
            rows = max(len(weight) * _PIECE_BYTES // weight.nbytes, 1)
            yield from ({key: {"weight": weight[at : at + rows], "start": at}} for at in range(0, len(weight), rows))
            entry = {part: value for part, value in entry.items() if part != "weight"}
        sizes.clear()
        map_tensors(lambda tensor: sizes.append(tensor.nbytes), entry)
        piece[key], piece_bytes = entry, piece_bytes + sum(sizes)
        if piece_bytes >= _PIECE_BYTES:
            yield piece
            piece, piece_bytes = {}, 0
    yield piece
