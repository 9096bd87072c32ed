"""One training step, played event by event as the runtime plays it."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from typing import Literal

from planner.cost.buckets import gradient_runs
from planner.cost.layout import Layout, Setting
from planner.cost.links import DRIVER_ROUND_TRIPS
from planner.cost.ranges import split_batch
from planner.errors import ConfigError
from planner.schedule.actions import Action, Kind
from planner.schedule.orders import order_stages
from planner.schedule.reduction import BUCKET_BYTES

EventKind = Literal["forward", "backward", "weight", "transfer", "sync", "optimizer"]
RawEvent = tuple[int, EventKind, float, float, int | None, int | None]
"""Device, kind, start, end, micro-batch and peer. Devices are indices of the network."""


class SimulatedStep:
    """The result of a simulation. A transfer holds its link, and both hosts' interfaces, first come first served."""

    def __init__(self, setting: Setting, layout: Layout) -> None:
        self._setting, self._layout, self._net = setting, layout, setting.network
        self._ranges, self._mode = setting.ranges(layout), setting.profile.mode
        count, size = split_batch(setting.profile, layout.microbatch_size)
        self._sizes = [size] * (count - 1) + [setting.profile.batch_size - size * (count - 1)]
        schedule = order_stages(layout.stages, layout.schedule, count, self._mode)
        index = self._net.index
        self._owners = [[index[name] for name in owners] for owners in schedule.owners]
        self._actions = {index[name]: todo for name, todo in schedule.actions.items()}
        self._stage_of = {index[name]: at for at, stage in enumerate(layout.stages) for name in stage.devices}
        self._position = dict.fromkeys(self._actions, 0)
        self._free_s = dict.fromkeys(self._actions, 0.0)
        self._backward_s: dict[int, float] = defaultdict(float)
        self._mail: dict[Action, tuple[float, float]] = {}
        """For an action, when its last message arrives, and the processor time that receiving takes."""
        self._missing: dict[Action, int] = defaultdict(int)
        self._taken_s: dict[object, float] = defaultdict(float)
        self._sends: list[tuple[float, int, int, Action]] = []
        self._links: dict[tuple[int, int], tuple[float, ...]] = {}
        self._times: dict[tuple[int, int], dict[Kind, float]] = {}
        self._driver_s = 0.0
        self._sent, self._results = setting.sent_bytes(layout), self._ranges.result_bytes.tolist()

        self.events: list[RawEvent] = []
        self.busy_s = dict.fromkeys(self._actions, 0.0)
        self.wire_s: dict[tuple[int, int], float] = defaultdict(float)
        """The time for which each direction of each link carries bytes."""
        self.interface_s: dict[tuple[int, bool], float] = defaultdict(float)
        """The same for each host's interface, outward and inward."""
        self.sync_s = dict.fromkeys(self._actions, 0.0)
        self._play()
        self.pipeline_s = max(self._driver_s, *self._free_s.values())
        self._done_s = self._sync()
        self.synced_s = max(self.pipeline_s, *self._done_s.values())
        self.step_s = self._finish()

    def _play(self) -> None:
        driver, last = self._net.driver, len(self._owners) - 1
        inputs = [(at, nbytes) for at, nbytes in enumerate(self._ranges.input_bytes.tolist()) if nbytes or not at]
        for microbatch, size in enumerate(self._sizes):
            for stage in range(last + 1):
                returns = self._mode == "outputs" and self._returns(stage)
                self._missing[Action(stage, Kind.FORWARD, microbatch)] = stage > 0
                self._missing[Action(stage, Kind.BACKWARD, microbatch)] = (stage < last) + returns
            for stage, nbytes in inputs:
                self._missing[forward := Action(stage, Kind.FORWARD, microbatch)] += 1
                self._deliver(driver, forward, nbytes * size, 0.0)
        self._drain()
        if self._mode == "outputs":
            returned_s = self._driver_s
            for microbatch, size in enumerate(self._sizes):
                for stage in filter(self._returns, range(last + 1)):
                    backward = Action(stage, Kind.BACKWARD, microbatch)
                    self._deliver(driver, backward, self._results[stage] * size, returned_s)
            self._drain()

    def _returns(self, stage: int) -> bool:
        return self._results[stage] > 0 or stage == len(self._owners) - 1

    def _drain(self) -> None:
        for device in self._actions:
            self._advance(device)
        while self._sends:
            sent_s, device, target, action = heapq.heappop(self._sends)
            stage, size = action.stage, self._sizes[action.microbatch]
            if target < 0:
                arrival_s = self._transfer(device, self._net.driver, self._results[stage] * size, sent_s, action)
                self._driver_s = max(self._driver_s, arrival_s)
            else:
                next_action = Action(target, action.kind, action.microbatch)
                self._deliver(device, next_action, self._sent[min(stage, target)] * size, sent_s)
                self._advance(self._owners[target][action.microbatch])

    def _advance(self, device: int) -> None:
        """Run the device's actions up to the first that lacks a message."""
        stage, todo, share = self._stage_of[device], self._actions[device], self._net.cpu_share[device]
        while self._position[device] < len(todo):
            action = todo[self._position[device]]
            if self._missing[action]:
                return
            self._position[device] += 1
            arrival_s, receiving_s = self._mail.pop(action, (0.0, 0.0))
            size, forward = self._sizes[action.microbatch], action.kind is Kind.FORWARD
            work_s = self._work_s(device, size)[action.kind]
            receiving_s /= share
            start_s = max(self._free_s[device], arrival_s) + receiving_s
            end_s = start_s + work_s
            self.events.append((device, action.kind.value, start_s, end_s, action.microbatch, None))
            sending_s = 0.0
            target = stage + 1 if forward else stage - 1
            if 0 <= target < len(self._owners) and action.kind is not Kind.WEIGHT:
                peer = self._owners[target][action.microbatch]
                sending_s += self._cpu_s(device, peer, self._sent[min(stage, target)] * size) / share
                heapq.heappush(self._sends, (end_s, device, target, action))
            if forward and self._returns(stage):
                if self._results[stage]:
                    sending_s += self._cpu_s(device, self._net.driver, self._results[stage] * size) / share
                heapq.heappush(self._sends, (end_s, device, -1, action))
            self._free_s[device], self._backward_s[device] = end_s + sending_s, work_s
            self.busy_s[device] += receiving_s + work_s + sending_s

    def _work_s(self, device: int, size: int) -> dict[Kind, float]:
        if (device, size) not in self._times:
            stage = self._stage_of[device]
            work = self._ranges.work(self._setting.machines[self._net.names[device]].kind, size)
            forward_s = float(work.forward_s[stage])
            again_s = forward_s * self._layout.stages[stage].recompute
            later_s = float(work.weight_s[stage]) * (self._layout.stages[stage].defer is not None)
            now_s = float(work.backward_s[stage]) + again_s - later_s
            self._times[device, size] = {Kind.FORWARD: forward_s, Kind.BACKWARD: now_s, Kind.WEIGHT: later_s}
        return self._times[device, size]

    def _link(self, source: int, target: int) -> tuple[float, ...]:
        if (source, target) not in self._links:
            net = self._net
            matrices = (net.latency_s, net.byte_s, net.cpu_message_s, net.cpu_byte_s)
            figures = tuple(float(matrix[source, target]) for matrix in matrices)
            if math.isnan(figures[1]):
                net.require([source], [target])
            if math.isinf(figures[0]):
                one, other = ([*net.names, "the driver"][end] for end in (source, target))
                raise ConfigError(f"The plan sends from {one} to {other}, which cannot connect. Solve it again.")
            self._links[source, target] = (*figures, int(net.host[source]), int(net.host[target]))
        return self._links[source, target]

    def _cpu_s(self, source: int, target: int, nbytes: float) -> float:
        figures = self._link(source, target)
        return figures[2] + nbytes * figures[3]

    def _deliver(self, source: int, action: Action, nbytes: float, sent_s: float) -> None:
        target = self._owners[action.stage][action.microbatch]
        arrival_s = self._transfer(source, target, nbytes, sent_s, action)
        earlier_s, receiving_s = self._mail.get(action, (0.0, 0.0))
        if nbytes or source != self._net.driver:
            receiving_s += self._cpu_s(source, target, nbytes)
        self._mail[action] = max(earlier_s, arrival_s), receiving_s
        self._missing[action] -= 1

    def _transfer(self, source: int, target: int, nbytes: float, sent_s: float, action: Action) -> float:
        """Return the time of arrival."""
        latency_s, byte_s, _, _, leaves, enters = self._link(source, target)
        taken, driver = self._taken_s, self._net.driver
        # All that the driver sends is in one queue, and all that it receives in another.
        queue = "out" if source == driver else "in" if target == driver else (source, target)
        done_s = taken[queue] = max(taken[queue], sent_s) + nbytes * byte_s
        self.wire_s[source, target] += nbytes * byte_s
        if leaves != enters and driver not in (source, target):
            for port in ((int(leaves), True), (int(enters), False)):
                held_s = nbytes * float(self._net.interface_byte_s[port[0]])
                taken[port, "host"] = max(taken[port, "host"], sent_s) + held_s
                self.interface_s[port] += held_s
                done_s = max(done_s, taken[port, "host"])
        if driver not in (source, target):
            self.events.append((source, "transfer", sent_s, done_s + latency_s, action.microbatch, target))
        return done_s + latency_s

    def _sync(self) -> dict[int, float]:
        """Sum the gradients, bucket after bucket, while the last backward still yields more. Return each end."""
        net, thread_s, end_s = self._net, dict.fromkeys(self._actions, 0.0), dict(self._free_s)
        shared_s: dict[int, float] = defaultdict(float)
        for run in gradient_runs(self._setting, self._layout):
            members = [net.index[name] for stage in run.done for name in self._layout.stages[stage].devices]
            bucket_s, byte_s = net.reduction_line(members)
            if math.isinf(bucket_s):
                net.require(members, members)
                names = ", ".join(net.names[member] for member in members)
                raise ConfigError(f"{names} must sum their gradients, but cannot connect. Solve the plan again.")
            cpu_s = run.nbytes * net.reduction_cpu_s(members)
            took_s = max(math.ceil(run.nbytes / BUCKET_BYTES) * bucket_s + run.nbytes * byte_s, cpu_s)
            start_s = max(
                max(thread_s[m], self._free_s[m] - self._backward_s[m] * (1 - run.done[self._stage_of[m]]))
                for m in members
            )
            finish_s = start_s + took_s
            hosts = {int(net.host[member]) for member in members}
            # Stages that sum at the same time share the interfaces of the hosts that they have in common.
            for host in hosts if len(hosts) > 1 else ():
                held_s = min(run.nbytes * 2 * (1 - 1 / len(hosts)) * float(net.interface_byte_s[host]), took_s)
                shared_s[host] = max(shared_s[host], start_s) + held_s
                finish_s = max(finish_s, shared_s[host])
            for member in members:
                thread_s[member] = finish_s
                end_s[member] += cpu_s
                self.sync_s[member] += finish_s - start_s
                self.events.append((member, "sync", start_s, finish_s, None, None))
        return {device: max(thread_s[device], end_s[device]) for device in end_s}

    def _finish(self) -> float:
        """The optimizer steps once the driver has heard from every device."""
        if self._mode == "inference":
            return self.synced_s
        driver = self._net.driver
        trip_s = max(self._link(driver, device)[0] + self._link(device, driver)[0] for device in self._actions)
        heard_s = max(self._driver_s, *(at_s + self._link(device, driver)[0] for device, at_s in self._done_s.items()))
        start_s = end_s = heard_s + (DRIVER_ROUND_TRIPS - 0.5) * trip_s
        for device, stage in self._stage_of.items():
            kind = self._setting.machines[self._net.names[device]].kind
            if optimizer_s := float(self._ranges.work(kind, self._sizes[0]).optimizer_s[stage]):
                self.events.append((device, "optimizer", start_s, start_s + optimizer_s, None, None))
                self.busy_s[device] += optimizer_s
                end_s = max(end_s, start_s + optimizer_s)
        return end_s + trip_s / 2
