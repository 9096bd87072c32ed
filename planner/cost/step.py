"""One training step, played event by event as the runtime plays it."""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from planner.cost.buckets import gradient_runs
from planner.cost.layout import Layout, Setting
from planner.cost.memory import held_microbatches
from planner.cost.ranges import microbatch_sizes
from planner.cost.traffic import Traffic
from planner.errors import ConfigError
from planner.schedule.actions import Action, Kind
from planner.schedule.orders import deal, shares_of
from planner.schedule.reduction import BUCKET_BYTES
from planner.schedule.rule import StageQueue, next_action

EventKind = Literal["forward", "backward", "weight", "transfer", "sync", "optimizer"]

_SEND, _CHOOSE = 0, 1
"""What arrives at the very moment at which a device is free counts as ready."""
_INSTANT = 1e-9
_FORWARD, _BACKWARD, _WEIGHT = Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHT


class RawEvent(NamedTuple):
    """An event of the timeline. Devices are indices of the network."""

    device: int
    kind: EventKind
    start_s: float
    end_s: float
    microbatch: int | None = None
    peer: int | None = None
    stage: int | None = None


class _Times(NamedTuple):
    """What one micro-batch takes in a stage on one device."""

    forward_s: float
    backward_s: float
    pauses_s: list[float]
    """The amounts of deferred work after which it can be put aside, one for each layer. The last is all of it."""


class _SimulatedStage(StageQueue[Action]):
    """One stage on one device, with its times."""

    def __init__(self, stage: int, window: float, defer: int | None, times: dict[int, _Times]) -> None:
        super().__init__(window, defer)
        self.stage, self.times = stage, times
        """The stage's times, by the size of the micro-batch."""
        self.paid_s = 0.0
        """What is done of the first weight gradients that wait."""
        self.last_s = 0.0, 0.0
        """The end and the length of its latest work on gradients."""


@lru_cache(maxsize=64)
def _actions(stage: int, kind: Kind, count: int) -> list[Action]:
    return [Action(stage, kind, microbatch) for microbatch in range(count)]


class _Inbox:
    """The messages for the forwards, or for the backwards, of one stage. Each list is by micro-batch."""

    def __init__(self, senders: int, count: int) -> None:
        self.missing = [senders] * count
        self.arrival_s = [0.0] * count
        self.ready_s = [math.inf if senders else 0.0] * count
        """The arrival of the last, once all are sent."""
        self.receiving_s = [0.0] * count
        """Processor time."""


class SimulatedStep:
    """The result of a simulation, in which each free device follows the workers' rule."""

    def __init__(self, setting: Setting, layout: Layout) -> None:
        self._setting, self._layout, self._net = setting, layout, setting.network
        self._ranges, self._profile = setting.ranges(layout), setting.profile
        self._sizes = microbatch_sizes(self._profile, layout.microbatch_size)
        self._per_call = max(len(self._sizes) // self._profile.calls, 1)
        self._sent, self._results = setting.sent_bytes(layout), self._ranges.result_bytes.tolist()
        self._last = len(layout.stages) - 1
        self._inputs = {at: nbytes for at, nbytes in enumerate(self._ranges.input_bytes.tolist()) if nbytes or not at}
        self._returning = [at for at, nbytes in enumerate(self._results) if nbytes or at == self._last]
        self._owners: list[list[int]] = []
        self._lanes: dict[int, list[_SimulatedStage]] = {}
        self._forward_mail: list[_Inbox] = []
        self._backward_mail: list[_Inbox] = []
        self._lay_out()
        self._free_s = dict.fromkeys(self._lanes, 0.0)
        self._due_s = dict.fromkeys(self._lanes, math.inf)
        """When each device next chooses an action."""
        self._filling: dict[int, _SimulatedStage] = {}
        """For a device that has had nothing else to do since it was free, the stage whose deferred work it does."""
        self._queue: list[tuple[float, int, int, int, int, bool]] = []
        self._traffic = Traffic(self._net)
        self._driver_s, self._returned = 0.0, 0
        self._soon_s = self._later_s = 0.0
        """While a device chooses: up to when an input counts as ready, and the earliest arrival that it waits for."""

        self._events: list[tuple[Any, ...]] = []
        """The fields of each `RawEvent`. Most simulations are never asked for theirs."""
        self.busy_s = dict.fromkeys(self._lanes, 0.0)
        self.sync_s = dict.fromkeys(self._lanes, 0.0)
        self.most_held, self.most_owed = [0] * len(layout.stages), [0] * len(layout.stages)
        """For each stage, the most micro-batches that one device had in flight, and whose deferred work waited."""
        self._optimizer_s = {device: self._optimizer_time(device) for device in self._lanes}
        self._lead_s = max(self._optimizer_s[device] for device in self._owners[0])
        """The optimizer's time on the first stage. What it takes beyond that elsewhere overlaps the next step."""
        self._finish_step_before()
        self._play()
        self.pipeline_s = max(self._driver_s, *self._free_s.values())
        self._done_s = self._sync()
        self.synced_s = max(self.pipeline_s, *self._done_s.values())
        self.step_s = self._finish()

    @cached_property
    def events(self) -> list[RawEvent]:
        return [RawEvent(*fields) for fields in self._events]

    @property
    def wire_s(self) -> dict[tuple[int, int], float]:
        return self._traffic.wire_s

    @property
    def queue_s(self) -> dict[object, float]:
        return self._traffic.queue_s

    def _lay_out(self) -> None:
        count, held = len(self._sizes), held_microbatches(self._setting, self._layout)
        for at, stage in enumerate(self._layout.stages):
            devices = [self._net.index[name] for name in stage.devices]
            owners = [devices[replica] for replica in deal(shares_of(stage), count)]
            own: dict[int, list[int]] = {device: [] for device in devices}
            for microbatch, device in enumerate(owners):
                own[device].append(microbatch)
            defer = stage.defer if self._ranges.trains else None
            for device, window in zip(devices, held[at], strict=True):
                times = {size: self._times(at, device, size) for size in {self._sizes[0], self._sizes[-1]}}
                self._lanes.setdefault(device, []).append(lane := _SimulatedStage(at, window, defer, times))
                lane.forwards += map(_actions(at, _FORWARD, count).__getitem__, own[device])
                lane.backwards += map(_actions(at, _BACKWARD, count).__getitem__, own[device] * self._ranges.trains)
            self._owners.append(owners)
            from_driver = self._profile.mode == "outputs" and at in self._returning
            self._forward_mail.append(_Inbox((at > 0) + (at in self._inputs), count))
            self._backward_mail.append(_Inbox((at < self._last) + from_driver, count))

    def _kind(self, device: int) -> str:
        return self._setting.machines[self._net.names[device]].kind

    def _times(self, at: int, device: int, size: int) -> _Times:
        """Replicas that sum batch statistics wait at each BatchNorm for the slowest, and for the messages."""
        ranges, members = self._ranges, [self._net.index[name] for name in self._layout.stages[at].devices]
        own = self._own_times(at, device, size)
        if len(members) == 1 or not ranges.batch_norms[at]:
            return own
        sums_s = float(self._net.exchanges_s(members, ranges.batch_norms, ranges.statistics_bytes)[at])
        every = (self._own_times(at, member, rows) for member in members for rows in {self._sizes[0], self._sizes[-1]})
        forwards_s, backwards_s, _ = zip(*every, strict=True)
        return _Times(max(forwards_s) + sums_s, max(backwards_s) + sums_s, own.pauses_s)

    def _own_times(self, at: int, device: int, size: int) -> _Times:
        stage, work = self._layout.stages[at], self._ranges.work(self._kind(device), size)
        forward_s, pauses_s = float(work.forward_s[at]), [0.0]
        again_s = self._setting.recomputing_s(stage, self._kind(device), size)
        if stage.defer is not None:
            table = self._setting.tables.work(self._kind(device), size)[:, slice(*stage.layers)]
            pauses_s = np.cumsum(np.minimum(table[5], table[1])[::-1]).tolist()
        return _Times(forward_s, float(work.backward_s[at]) + again_s - pauses_s[-1], pauses_s)

    def _optimizer_time(self, device: int) -> float:
        stages = [lane.stage for lane in self._lanes[device]]
        return float(self._ranges.optimizer_s(self._kind(device), self._sizes[0], stages))

    def _finish_step_before(self) -> None:
        for device, optimizer_s in self._optimizer_s.items():
            if optimizer_s > self._lead_s:
                start_s = self._traffic.latency_s(self._net.driver, device)
                self._free_s[device] = start_s + optimizer_s - self._lead_s
                self._events.append((device, "optimizer", start_s, self._free_s[device]))

    def _play(self) -> None:
        self._call(range(self._per_call if self._profile.waits_for_calls else len(self._sizes)), 0.0)
        queue, due_s = self._queue, self._due_s
        while queue:
            now_s, what, device, stage, microbatch, forward = heapq.heappop(queue)
            if what == _SEND:
                self._send(device, stage, microbatch, forward, now_s)
            elif due_s[device] == now_s:
                due_s[device] = math.inf
                self._choose(device, now_s)

    def _call(self, microbatches: range, at_s: float) -> None:
        for microbatch in microbatches:
            for stage, nbytes in self._inputs.items():
                self._deliver(self._net.driver, self._forward_mail, stage, microbatch, nbytes, at_s)

    def _return(self, arrival_s: float) -> None:
        """Note a result at the driver. A loop that waits for it goes on once it has all those of its call."""
        self._driver_s, self._returned = max(self._driver_s, arrival_s), self._returned + 1
        done, rest = divmod(self._returned, self._per_call * len(self._returning))
        if rest or not self._profile.waits_for_calls:
            return
        end = done * self._per_call
        for microbatch in range(end - self._per_call, end) if self._profile.mode == "outputs" else ():
            for at in self._returning:
                self._deliver(self._net.driver, self._backward_mail, at, microbatch, self._results[at], self._driver_s)
        self._driver_s += self._profile.driver_s_per_call
        self._call(range(end, min(end + self._per_call, len(self._sizes))), self._driver_s)

    def _wake(self, device: int, at_s: float) -> None:
        if at_s < self._free_s[device]:
            at_s = self._free_s[device]
        if at_s < self._due_s[device]:
            self._due_s[device] = at_s
            heapq.heappush(self._queue, (at_s, _CHOOSE, device, 0, 0, False))

    def _choose(self, device: int, now_s: float) -> None:
        if device in self._filling:
            self._pay(device, self._filling.pop(device), now_s - self._free_s[device])
            if self._free_s[device] > now_s:
                return self._wake(device, now_s)
        lanes, self._soon_s, self._later_s = self._lanes[device], now_s * (1 + _INSTANT), math.inf
        fills = self._net.fills[device] or not any(lane.backwards for lane in lanes)
        if (action := next_action(lanes, self._has_input, fills=fills)) is None:
            return self._wake(device, self._later_s)
        for lane in lanes:
            if lane.stage == action.stage:
                break
        if action.kind is not _WEIGHT:
            return self._run(device, lane, action, now_s)
        if lane.overdue:
            self._pay(device, lane, math.inf)
            return self._wake(device, now_s)
        self._filling[device] = lane
        left_s = lane.times[self._sizes[action.microbatch]].pauses_s[-1] - lane.paid_s
        return self._wake(device, min(self._later_s, self._free_s[device] + left_s))

    def _has_input(self, action: Action) -> bool:
        stage, kind, microbatch = action
        at_s = (self._forward_mail if kind is _FORWARD else self._backward_mail)[stage].ready_s[microbatch]
        if at_s < self._later_s:
            self._later_s = at_s
        return at_s <= self._soon_s

    def _pay(self, device: int, lane: _SimulatedStage, least_s: float) -> None:
        """Do a stage's oldest deferred work for that long, and then on to the end of a layer."""
        microbatch, start_s = lane.weights[0].microbatch, self._free_s[device]
        pauses_s = lane.times[self._sizes[microbatch]].pauses_s
        pause = bisect_left(pauses_s, lane.paid_s + least_s - start_s * _INSTANT, hi=len(pauses_s) - 1)
        took_s = max(pauses_s[pause] - lane.paid_s, 0.0)
        lane.paid_s += took_s
        if pauses_s[pause] >= pauses_s[-1]:
            lane.weights.popleft()
            lane.paid_s = 0.0
        if took_s:
            self._events.append((device, "weight", start_s, start_s + took_s, microbatch, None, lane.stage))
            self._free_s[device] += took_s
            self.busy_s[device] += took_s
            lane.last_s = self._free_s[device], pauses_s[-1]

    def _run(self, device: int, lane: _SimulatedStage, action: Action, now_s: float) -> None:
        stage, kind, microbatch = action
        size, forward, share = self._sizes[microbatch], kind is _FORWARD, self._net.cpu_share[device]
        inbox = (self._forward_mail if forward else self._backward_mail)[stage]
        receiving_s, sending_s = inbox.receiving_s[microbatch] / share, 0.0
        work_s = lane.times[size].forward_s if forward else lane.times[size].backward_s
        start_s = max(now_s, inbox.arrival_s[microbatch], self._free_s[device]) + receiving_s
        end_s = start_s + work_s
        name: EventKind = "forward" if forward else "backward"
        self._events.append((device, name, start_s, end_s, microbatch, None, stage))
        target = stage + 1 if forward else stage - 1
        if 0 <= target <= self._last:
            nbytes = self._sent[min(stage, target)] * size
            sending_s += self._traffic.cpu_s(device, self._owners[target][microbatch], nbytes) / share
        if forward and self._results[stage]:
            sending_s += self._traffic.cpu_s(device, self._net.driver, self._results[stage] * size) / share
        heapq.heappush(self._queue, (end_s, _SEND, device, stage, microbatch, forward))
        self._free_s[device] = end_s + sending_s
        self.busy_s[device] += receiving_s + work_s + sending_s
        lane.last_s = self._free_s[device], work_s
        if forward:
            lane.forwards.popleft()
            lane.held += 1
            if lane.held > self.most_held[stage]:
                self.most_held[stage] = lane.held
        else:
            lane.backwards.popleft()
            lane.held -= 1
            if lane.defer is not None:
                lane.weights.append(Action(stage, _WEIGHT, microbatch))
                self.most_owed[stage] = max(self.most_owed[stage], len(lane.weights))
        self._wake(device, end_s)

    def _send(self, device: int, stage: int, microbatch: int, forward: bool, now_s: float) -> None:
        if forward and stage < self._last:
            self._deliver(device, self._forward_mail, stage + 1, microbatch, self._sent[stage], now_s)
        if not forward and stage:
            self._deliver(device, self._backward_mail, stage - 1, microbatch, self._sent[stage - 1], now_s)
        if forward and stage in self._returning:
            nbytes = self._results[stage] * self._sizes[microbatch]
            self._return(self._traffic.send(device, self._net.driver, nbytes, now_s))

    def _deliver(
        self, source: int, mail: list[_Inbox], stage: int, microbatch: int, sample_bytes: float, sent_s: float
    ) -> None:
        target, inbox, nbytes = self._owners[stage][microbatch], mail[stage], sample_bytes * self._sizes[microbatch]
        arrival_s = self._traffic.send(source, target, nbytes, sent_s)
        if source != target and source != self._net.driver:
            self._events.append((source, "transfer", sent_s, arrival_s, microbatch, target))
        if nbytes or source != self._net.driver:
            inbox.receiving_s[microbatch] += self._traffic.cpu_s(source, target, nbytes)
        if arrival_s > inbox.arrival_s[microbatch]:
            inbox.arrival_s[microbatch] = arrival_s
        inbox.missing[microbatch] -= 1
        if not inbox.missing[microbatch]:
            inbox.ready_s[microbatch] = inbox.arrival_s[microbatch]
            self._wake(target, inbox.ready_s[microbatch])

    def _sync(self) -> dict[int, float]:
        """Sum the gradients, bucket after bucket, while the last backward still yields more. Return each end."""
        net, thread_s, end_s = self._net, dict.fromkeys(self._lanes, 0.0), dict(self._free_s)
        shared_s: dict[int, float] = defaultdict(float)
        for run in gradient_runs(self._setting, self._layout):
            holders = (net.index[name] for stage in run.done for name in self._layout.stages[stage].devices)
            members = list(dict.fromkeys(holders))
            bucket_s, byte_s = net.reduction_line(members)
            if math.isinf(bucket_s):
                net.require(members, members)
                names = ", ".join(net.names[member] for member in members)
                raise ConfigError(f"{names} must sum their gradients, but cannot connect. Solve the plan again.")
            cpu_s = run.nbytes * net.reduction_cpu_s(members)
            took_s = max(math.ceil(run.nbytes / BUCKET_BYTES) * bucket_s + run.nbytes * byte_s, cpu_s)
            start_s = max(
                max(thread_s[member], lane.last_s[0] - lane.last_s[1] * (1 - run.done[lane.stage]))
                for member in members
                for lane in self._lanes[member]
                if lane.stage in run.done
            )
            finish_s = start_s + took_s
            hosts = {int(net.host[member]) for member in members}
            # Stages that sum at the same time share the interfaces of the hosts that they have in common.
            for host in hosts if len(hosts) > 1 else ():
                held_s = min(run.nbytes * 2 * (1 - 1 / len(hosts)) * float(net.interface_byte_s[host]), took_s)
                shared_s[host] = max(shared_s[host], start_s) + held_s
                finish_s = max(finish_s, shared_s[host])
            # What a member can send only through the driver shares the driver's link with all others that must.
            relays = net.relayed[members][:, members].sum(1).tolist()
            if relayed := [member for member, count in zip(members, relays, strict=True) if count == len(members) - 1]:
                held_s = run.nbytes * 2 * (1 - 1 / len(members)) * float(net.byte_s[relayed, -1].sum())
                shared_s[-1] = max(shared_s[-1], start_s) + held_s
                finish_s = max(finish_s, shared_s[-1])
            for member in members:
                thread_s[member] = finish_s
                end_s[member] += cpu_s
                self.sync_s[member] += finish_s - start_s
                self._events.append((member, "sync", start_s, finish_s))
        return {device: max(thread_s[device], end_s[device]) for device in end_s}

    def _finish(self) -> float:
        """Once the driver has heard from every device, it sends the optimizer step and the next call together."""
        if not self._ranges.trains:
            return self.synced_s
        heard = (at_s + self._traffic.latency_s(device, self._net.driver) for device, at_s in self._done_s.items())
        heard_s = max(self._driver_s, *heard)
        for device, optimizer_s in self._optimizer_s.items():
            self.busy_s[device] += optimizer_s
            if shown_s := min(optimizer_s, self._lead_s):
                self._events.append((device, "optimizer", heard_s, heard_s + shown_s))
        return heard_s + self._lead_s
