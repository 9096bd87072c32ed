"""Which devices hold each weight, and how they sum its gradient."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from planner.cost.links import link_lookup
from planner.driver.shards import Shards
from planner.program.model import Program
from planner.protocol.job_messages import Bucket
from planner.schedule.reduction import BUCKET_BYTES, plan_reduction
from planner.spec.plan import Plan

MESSAGE_BYTES = 64 * 2**20
"""Weights stream in messages of about this size, so that the driver never has to hold them all."""


class WeightLayout:
    """The holders of each weight. All have the same gradient and optimizer state, so any of them can be read.

    Where the plan splits a weight, its shards count as weights.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self.shards = plan, Shards(plan.profile.form)
        self.holders: dict[str, tuple[str, ...]] = {}
        self._sizes: dict[str, tuple[int, torch.dtype]] = {}
        self._buckets: dict[tuple[str, ...], dict[str, list[Bucket]]] = {}

    def wanted_by(self, program: Program) -> dict[str, tuple[str, ...]]:
        """The devices that need each weight of a program. One that only the driver reads may be anywhere."""
        wanted: dict[str, tuple[str, ...]] = {}
        for stage, placed in zip(program.stages, self._plan.stages, strict=True):
            wanted |= {k: tuple(dict.fromkeys((*wanted.get(k, ()), *placed.devices))) for k in stage.weights.values()}
        for key in program.prologue_weights.values():
            wanted.setdefault(key, self.holders.get(key, self._plan.devices[:1]))
        return wanted

    def add(self, key: str, weight: torch.Tensor, device: str) -> None:
        """Note that a device has been given a weight."""
        self.holders[key], self._sizes[key] = (*self.holders.get(key, ()), device), (weight.numel(), weight.dtype)
        self._buckets.clear()

    def nbytes(self, keys: Iterable[str]) -> int:
        """The size of these weights or shards."""
        return sum(count * dtype.itemsize for count, dtype in map(self._sizes.__getitem__, self.shards.of(keys)))

    def groups(self, keys: Iterable[str]) -> Iterator[list[str]]:
        """Runs of weights or shards that fill one message each."""
        group: list[str] = []
        group_bytes = 0
        for key in keys:
            group.append(key)
            group_bytes += self.nbytes([key])
            if group_bytes >= MESSAGE_BYTES:
                yield group
                group, group_bytes = [], 0
        if group:
            yield group

    def buckets(self, programs: Iterable[Program], trainable: Iterable[str]) -> dict[str, list[Bucket]]:
        """For each device, its part in summing these programs' gradients, in the order of the backward."""
        used = {key: None for program in programs for stage in program.stages for key in stage.weights.values()}
        trainable = set(self.shards.of(trainable))
        keys = tuple(key for key in reversed(used) if key in trainable and len(self.holders[key]) > 1)
        if keys not in self._buckets:
            buckets: dict[str, list[Bucket]] = {}
            link = link_lookup(self._plan)
            for index, (holders, pieces) in enumerate(self._packed(keys)):
                nbytes = sum(stop - start for _, start, stop in pieces) * self._sizes[pieces[0][0]][1].itemsize
                reduction = plan_reduction(holders, nbytes, link)
                for device, steps in reduction.steps.items():
                    buckets.setdefault(device, []).append(Bucket(index, pieces, reduction.parts, steps))
            self._buckets[keys] = buckets
        return self._buckets[keys]

    def _packed(self, keys: Iterable[str]) -> list[tuple[tuple[str, ...], list[tuple[str, int, int]]]]:
        packed: list[tuple[tuple[str, ...], list[tuple[str, int, int]]]] = []
        room, previous = 0, None
        for key in keys:
            holders, (count, dtype) = tuple(sorted(self.holders[key])), self._sizes[key]
            start = 0
            while start < count:
                if not room or previous != (holders, dtype):
                    packed.append((holders, []))
                    room, previous = BUCKET_BYTES // dtype.itemsize, (holders, dtype)
                stop = min(count, start + room)
                packed[-1][1].append((key, start, stop))
                room, start = room - (stop - start), stop
        return packed
