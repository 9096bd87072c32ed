"""Turns a call, which holds under any plan, into the commands for the devices of one."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from planner.cost.layout import Layout, Setting
from planner.cost.memory import place_of, recomputation, thrifty
from planner.driver.command_queue import CommandQueue
from planner.driver.entries import Pieces, RunCall
from planner.driver.session import PendingReply
from planner.driver.shards import Shards
from planner.program.model import Program
from planner.protocol.job_messages import Act, DeviceProgram, Neighbour, Residence, StageProgram
from planner.schedule.actions import Action, Kind, Mode, Schedule
from planner.schedule.orders import build_schedule, shares_of
from planner.schedule.validate import validate
from planner.spec.plan import Plan

_FEED_BYTES = 2**18
"""Feeds go out in messages of about this size, so that the first micro-batch does not wait for the last one's."""

Owners = tuple[tuple[str, ...], ...]


class Sent(NamedTuple):
    """A call whose forwards are queued."""

    number: int
    program: Program
    owners: Owners
    """`owners[stage][microbatch]` is the device that runs it."""
    replies: dict[str, PendingReply]
    """Where they were asked for, the results of each device that has any."""


def gather_results(
    run: RunCall, answers: Iterable[Mapping[int, Mapping[str, Any]]], place: int | None = None
) -> Pieces:
    """Put the devices' results in the order of the micro-batches. A merged call takes those at its `place`."""
    results: Pieces = {name: [None] * run.microbatches for name in run.call.wanted}
    for made in answers:
        for microbatch, values in made.items():
            for name, value in values.items():
                results[name][microbatch] = value if place is None else value[place]
    return results


class Dispatcher:
    """Queues the forwards and backwards of calls. Each worker finds their order by itself, within its windows."""

    def __init__(self, queue: CommandQueue, plan: Plan) -> None:
        self._queue, self._plan, self.numbers = queue, plan, itertools.count()
        self._shards = Shards(plan.profile.form)
        self._schedules: dict[tuple[int, Mode, bool, int], Schedule] = {}
        self._recomputation: dict[bool, dict[str, int]] = {}
        self.kept: weakref.WeakValueDictionary[int, set[str]] = weakref.WeakValueDictionary()
        """By a call's number, the results that this plan has room to keep, while the script could read them."""

    def follow(self, plan: Plan) -> None:
        """Run later calls as another plan with the same stages does."""
        self._plan, self._schedules, self._recomputation = plan, {}, {}

    def _schedule(self, run: RunCall) -> Schedule:
        known = run.microbatches, run.mode, (defers := self._defers(run)), run.calls
        if known not in self._schedules:
            stages = self._plan.stages if defers else thrifty(Layout.of(self._plan)).stages
            plan = self._plan.model_copy(update={"stages": stages})
            validate(schedule := build_schedule(plan, run.calls * run.microbatches, run.mode, run.calls))
            self._schedules[known] = schedule
        return self._schedules[known]

    def _defers(self, run: RunCall) -> bool:
        return run.recompute is None or run.recompute.defers

    def _recomputed(self, run: RunCall, device: str, index: int) -> int:
        given, place = run.recompute, place_of(self._plan.stages[index], device)
        if given and place in given.layers:
            return given.layers[place]
        return self.recomputed(device, index, thriftily=given is not None)

    def recomputed(self, device: str, index: int, *, thriftily: bool) -> int:
        """How a stage recomputes on a device: as the plan says, or as it needs least memory."""
        plan = self._plan
        if not (thriftily or plan.stages[index].recompute):
            return 0
        if thriftily not in self._recomputation:
            layout = thrifty(Layout.of(plan)) if thriftily else Layout.of(plan)
            self._recomputation[thriftily] = recomputation(Setting(plan.profile, plan.cluster, plan.devices), layout)
        return self._recomputation[thriftily][place_of(plan.stages[index], device)]

    def owners(self, run: RunCall, turn: int = 0) -> Owners:
        """The devices of a call that follows so many others in its step. Calls go to replicas in turn."""
        start = turn % run.calls * run.microbatches
        return tuple(each[start : start + run.microbatches] for each in self._schedule(run).owners)

    def hosts(self) -> list[str]:
        """For each stage, the replica that runs the calls whose tensors stay on the workers: the quickest."""
        return [
            stage.devices[shares.index(max(shares))] for stage in self._plan.stages for shares in [shares_of(stage)]
        ]

    def _stage_program(self, run: RunCall, owners: Owners, device: str, index: int, summing: bool) -> StageProgram:
        stages, train, count = self._plan.stages, run.mode != "inference", owners[index].count(device)
        offloaded = self._plan.profile.offloaded.get(device)
        return StageProgram(
            index,
            count,
            before=Neighbour(owners[index - 1], stages[index - 1].compress) if index else None,
            after=Neighbour(owners[index + 1], stages[index].compress) if index + 1 < len(stages) else None,
            window=max(self._schedule(run).windows[device, index], count if run.mode == "outputs" else 1),
            recompute=self._recomputed(run, device, index) if train else 0,
            defer=stages[index].defer if train and self._defers(run) else None,
            spills=bool(offloaded and offloaded.activation_bytes),
            replicas=owners[index] if summing else (),
        )

    def forwards(
        self,
        run: RunCall,
        program: Program,
        *,
        both: bool,
        resident: Mapping[int, Residence] = {},
        after: Sequence[RunCall] = (),
        joins: bool = False,
        answered: bool = False,
        summing: bool = False,
    ) -> Sent:
        """Queue a call's forwards, and with `both` its backwards.

        It comes `after` some calls of its step, which it overlaps if it `joins` them. The results of an `answered`
        one come back by themselves. The micro-batches of a `summing` one are the replicas' shares of its rows.
        """
        first, wanted = sum(each.microbatches for each in after), set(run.call.wanted)
        if with_logits := not program.on_demand.isdisjoint([*wanted, *run.gradients]):
            program = program.with_logits
        owners = (
            tuple((each,) * run.microbatches for each in self.hosts()) if resident else self.owners(run, len(after))
        )
        sent = Sent(next(self.numbers), program, owners, {})
        train = run.mode != "inference"
        call = replace(run.call, trainable=self._shards.of(run.call.trainable) if train and not joins else [])
        with self._all_or_none():
            for device in self._plan.devices:
                indices = [index for index, stage in enumerate(self._plan.stages) if device in stage.devices]
                own = [self._stage_program(run, sent.owners, device, index, summing) for index in indices]
                reply = None
                if answered and any(
                    each.microbatches and wanted & {*program.stages[each.index].results} for each in own
                ):
                    reply, sent.replies[device] = self._queue.session.expect(device)
                how = joins, first, reply, with_logits, tuple(self.kept.get(call.number, ())), run.seeds
                here = {index: resident[index] for index in indices if index in resident and device == owners[index][0]}
                self._queue.add(device, DeviceProgram(sent.number, call, train, own, here, *how))
            self._add(sent, {Kind.FORWARD: run.feeds} | ({Kind.BACKWARD: run.gradients} if both else {}))
        return sent

    def backwards(self, sent: Sent, gradients: Pieces) -> None:
        """Queue the backwards of the latest training call."""
        assert sent.program.on_demand.isdisjoint(gradients), "a gradient of logits needs a forward that made them"
        with self._all_or_none():
            self._add(sent, {Kind.BACKWARD: gradients})

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._queue.interrupt()
            raise

    def _add(self, sent: Sent, kinds: Mapping[Kind, Pieces]) -> None:
        queued_bytes: Counter[str] = Counter()
        for microbatch, devices in enumerate(zip(*sent.owners, strict=True)):
            for (kind, given), (index, device) in itertools.product(kinds.items(), enumerate(devices)):
                stage = sent.program.stages[index]
                names = stage.feeds if kind is Kind.FORWARD else stage.results
                pieces = {name: given[name][microbatch] for name in names if name in given}
                values = {name: piece for name, piece in pieces.items() if piece is not None}
                self._queue.add(device, Act(sent.number, Action(index, kind, microbatch), values))
                queued_bytes[device] += sum(value.nbytes for value in values.values() if torch.is_tensor(value))
                if queued_bytes[device] >= _FEED_BYTES:
                    self._queue.send(device)
                    queued_bytes[device] = 0
