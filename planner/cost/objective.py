"""The formula that the solver minimises: `sum of fill + largest steady + largest tail`.

`fill` is one micro-batch's way through a stage or link, `steady` the time that a stage, link or network interface is
busy with all the others, and `tail` the gradient sync and optimizer step. The objective `bottleneck` has only
`steady`, and counts it for one micro-batch.

A device with several stages is busy with them all. Only the longest counts as fill, since the pipeline reaches the next
device after one stage, and the others then work beside it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout, Setting
from planner.cost.ranges import Ranges, split_batch
from planner.schedule.orders import deal, shares_of
from planner.schedule.reduction import BUCKET_BYTES
from planner.schedule.topology import Floats, Ints
from planner.spec.options import Objective


class Terms(NamedTuple):
    """The three terms of the formula, for each range of layers."""

    fill_s: Floats
    steady_s: Floats
    tail_s: Floats


class Load(NamedTuple):
    """What a stage adds to a device that may run others too, for each range of layers."""

    each_s: Floats
    """The forward and backward of one micro-batch."""
    driver_fill_s: Floats
    driver_steady_s: Floats

    def take(self, which: Ints | int) -> Load:
        """Select ranges."""
        return Load._make(column[which] for column in self)


class LinkFigures(NamedTuple):
    """Figures of links. Those between two sets of devices are the worst of any pair."""

    trip_latency_s: Floats
    trip_byte_s: Floats
    """The time for a byte to cross and, in training, to come back."""
    byte_s: Floats
    """The time for a byte in the slower of the directions in use."""
    sum_byte_s: Floats
    """The time to sum a byte of gradient over both ends."""


@dataclass(frozen=True)
class ReplicaGroup:
    """The replicas of a stage, and the micro-batches that each runs."""

    devices: tuple[str, ...]
    shares: tuple[float, ...]
    dealt: list[int]
    turns: list[int]

    @classmethod
    def of(cls, devices: tuple[str, ...], shares: tuple[float, ...], count: int) -> ReplicaGroup:
        """Deal `count` micro-batches to the devices by their shares."""
        dealt = deal(shares, count)
        return cls(devices, shares, dealt, np.bincount(dealt, minlength=len(devices)).tolist())


class Formula:
    """The terms of an objective at one micro-batch size."""

    def __init__(self, setting: Setting, microbatch_size: int, objective: Objective) -> None:
        self.setting, self.network = setting, setting.network
        self.bottleneck = objective == "bottleneck"
        self.count, self.size = split_batch(setting.profile, microbatch_size)
        self.fullness = setting.profile.rows_per_step / (self.count * self.size)
        """Below 1 where the last micro-batch is short."""
        self.passes = 1 if setting.profile.mode == "inference" else 2

    def stage(self, team: ReplicaGroup, ranges: Ranges, recompute: bool) -> Terms:
        """The terms of a stage on this team, for each range of layers."""
        net, zero = self.network, np.zeros(len(ranges.start))
        members = [net.index[name] for name in team.devices]
        fill, busy, backward, optimizer = zero, zero, zero, zero
        alike = Counter(
            (self.setting.machines[name].kind, turns, net.cpu_figures[member])
            for name, member, turns in zip(team.devices, members, team.turns, strict=True)
        )
        for (kind, turns, cpu), copies in alike.items():
            work, each = ranges.work(kind, self.size), self._each_s(kind, cpu, ranges, recompute)
            fill = fill + each * (copies * turns / self.count)
            busy = np.maximum(busy, each * turns)
            backward, optimizer = np.maximum(backward, work.backward_s), np.maximum(optimizer, work.optimizer_s)
        if len(members) > 1 and (summing := ranges.batch_norms > 0).any():  # All go at the slowest one's pace.
            each = np.max([self._each_s(kind, cpu, ranges, recompute) for kind, _, cpu in alike], axis=0)
            each = each + self.passes * net.exchanges_s(members, ranges.batch_norms, ranges.statistics_bytes)
            fill, busy = np.where(summing, each, fill), np.where(summing, each * max(team.turns), busy)
        sync_s = self._sync_s(members, ranges, backward)
        if self.bottleneck:
            return Terms(np.where(np.isinf(sync_s), np.inf, 0), busy / self.count, zero)
        driver_fill, driver_steady = self._driver(members, ranges)
        steady = np.maximum(busy * self.fullness - np.nan_to_num(fill), driver_steady)
        return Terms(fill + driver_fill, steady, sync_s + optimizer)

    def alone(self, name: str, ranges: Ranges, recompute: bool) -> Load:
        """What each range costs as one of the stages of this device."""
        member = self.network.index[name]
        each_s = self._each_s(self.setting.machines[name].kind, self.network.cpu_figures[member], ranges, recompute)
        return Load(each_s, *self._driver([member], ranges))

    def stacked(self, loads: Sequence[Load], stages: int) -> tuple[Floats, Floats]:
        """The fill and steady terms of a device with these loads, in a folded plan of so many stages."""
        total_s = sum(load.each_s for load in loads)
        longest_s = reduce(np.maximum, (load.each_s for load in loads))
        fill_s = total_s - self._hidden(stages) * (total_s - longest_s) + sum(load.driver_fill_s for load in loads)
        busy_s = total_s * (self.count * self.fullness - self.least_fill(len(loads), stages))
        return fill_s, reduce(np.maximum, [np.asarray(busy_s), *(load.driver_steady_s for load in loads)])

    def least_fill(self, own: int, stages: int) -> float:
        """The part of a device's time for one micro-batch that is fill, if its `own` stages take equally long."""
        return 1 - self._hidden(stages) * (1 - 1 / own)

    def _hidden(self, stages: int) -> float:
        """How far a device's shorter stages work while the pipeline fills. That takes a micro-batch for each stage."""
        return min((self.count - 1) / (stages - 1), 1)

    def _each_s(self, kind: str, cpu: Sequence[float], ranges: Ranges, recompute: bool) -> Floats:
        work = ranges.work(kind, self.size)
        each_s = work.forward_s * (1 + (recompute and ranges.trains)) + work.backward_s
        return each_s + self._transport_s(ranges, cpu) if any(cpu) and not self.bottleneck else each_s

    def _transport_s(self, ranges: Ranges, cpu: Sequence[float]) -> Floats:
        message_s, byte_s, driver_message_s, driver_byte_s = cpu
        neighbours = (ranges.start > 0) * 1 + (ranges.end < len(ranges.profile.layers))
        peers = neighbours * message_s + (ranges.received_bytes + ranges.sent_bytes) * self.size * byte_s
        returns = 1 + (ranges.profile.mode == "outputs")
        messages = (ranges.input_bytes > 0) + returns * (ranges.result_bytes > 0)
        nbytes = (ranges.input_bytes + returns * ranges.result_bytes) * self.size
        return self.passes * peers + messages * driver_message_s + nbytes * driver_byte_s

    def _driver(self, members: list[int], ranges: Ranges) -> tuple[Floats, Floats]:
        """The fill and steady terms of the traffic with the driver."""
        net, zero = self.network, np.zeros(len(ranges.start))
        out_s, out_byte_s = net.latency_s[-1, members].max(), net.byte_s[-1, members].max()
        back_s, back_byte_s = net.latency_s[members, -1].max(), net.byte_s[members, -1].max()
        if not (out_s or out_byte_s or back_s or back_byte_s):
            return zero, zero
        inputs_s = ranges.input_bytes * self.size * out_byte_s
        results_s = ranges.result_bytes * self.size * back_byte_s
        fill = (ranges.start == 0) * (out_s + inputs_s) + results_s
        last = ranges.end == len(ranges.profile.layers)
        if ranges.profile.mode == "outputs":
            gradients_s = ranges.result_bytes * self.size * out_byte_s
            fill, results_s = fill + gradients_s + last * (out_s + back_s), results_s + gradients_s
        # All replicas share the driver's own interface.
        steady = np.maximum(inputs_s, results_s) * (self.count * self.fullness - 1)
        return fill + last * back_s, steady

    def _sync_s(self, members: list[int], ranges: Ranges, backward_s: Floats) -> Floats:
        """What the last backward does not hide of the replicas' gradient sum."""
        nbytes = ranges.trainable_bytes
        if len(members) == 1:
            return np.zeros(len(nbytes))
        bucket_s, byte_s = self.network.reduction_line(members)
        if np.isinf(bucket_s):
            return np.where(nbytes > 0, np.inf, 0)
        whole_s = np.ceil(nbytes / BUCKET_BYTES) * bucket_s + nbytes * byte_s
        last_s = (nbytes > 0) * bucket_s + np.minimum(nbytes, BUCKET_BYTES) * byte_s
        return np.maximum(np.maximum(whole_s - backward_s, last_s), nbytes * self.network.reduction_cpu_s(members))

    def wires(self, sources: Sequence[int], targets: Sequence[int]) -> LinkFigures:
        """The figures of the links from each source to each target, as matrices."""
        net, there, back = self.network, np.ix_(sources, targets), np.ix_(targets, sources)
        latency_s, byte_s = net.latency_s[there], net.byte_s[there]
        if self.passes == 1:
            return LinkFigures(latency_s, byte_s, byte_s, np.zeros_like(byte_s))
        slower_s = np.maximum(byte_s, net.byte_s[back].T)
        return LinkFigures(
            latency_s + net.latency_s[back].T,
            byte_s + net.byte_s[back].T,
            slower_s,
            np.maximum(slower_s, net.cpu_byte_s[there] + net.cpu_byte_s[back].T),
        )

    def link_rates(self, wires: LinkFigures, turns: Floats) -> tuple[Floats, Floats, Floats]:
        """A link's fill, as a constant and for each byte of a sample, and its steady term for each such byte.

        `turns` is the most micro-batches that one pair of replicas can exchange.
        """
        if self.bottleneck:
            barred = np.where(np.isinf(wires.trip_latency_s), np.inf, 0)
            return barred, np.zeros_like(barred), wires.byte_s * self.size * turns / self.count
        others = np.maximum(turns * self.fullness - 1, 0)
        return wires.trip_latency_s, wires.trip_byte_s * self.size, wires.byte_s * self.size * others

    def host_parts(self, team: ReplicaGroup) -> dict[int, float]:
        """The part of the team's micro-batches that each host runs."""
        parts: dict[int, float] = {}
        for name, turns in zip(team.devices, team.turns, strict=True):
            host = int(self.network.host[self.network.index[name]])
            parts[host] = parts.get(host, 0) + turns / self.count
        return parts

    def interface_rate(self, host: int) -> float:
        """A host's steady term, for each byte of a sample at a cut whose messages all enter or leave the host."""
        others = 0 if self.bottleneck else self.count * self.fullness - 1
        return float(self.network.interface_byte_s[host]) * self.size * others * self.passes / 2

    def ties(self) -> dict[tuple[int, int], int]:
        """Trainable bytes that layers share, by the first and the last of these layers."""
        spans: Counter[tuple[int, int]] = Counter()
        for weight in self.setting.profile.shared_weights:
            if weight.trainable and weight.bytes and len(set(weight.layers)) > 1 and self.passes == 2:
                spans[min(weight.layers), max(weight.layers)] += weight.bytes
        return dict(spans)

    def tie_s(self, wires: LinkFigures, nbytes: int) -> Floats:
        """The time to sum a tied weight's gradient. It follows the earlier stage's backward, so it adds to fill."""
        if self.bottleneck:
            return np.where(np.isinf(wires.trip_latency_s), np.inf, 0)
        return -(-nbytes // BUCKET_BYTES) * wires.trip_latency_s + nbytes * wires.sum_byte_s


def crossing_part(one: Floats | float, other: Floats | float) -> Floats | float:
    """The part of a cut's messages that enters or leaves a host, which runs these parts of the two stages."""
    return one * (1 - other) + other * (1 - one)


def layout_value(setting: Setting, layout: Layout, objective: Objective) -> float:
    """The objective's value for any layout, whether or not it fits."""
    formula, ranges = Formula(setting, layout.microbatch_size, objective), setting.ranges(layout)
    teams = [ReplicaGroup.of(stage.devices, shares_of(stage), formula.count) for stage in layout.stages]
    members = [[setting.network.index[name] for name in team.devices] for team in teams]

    def between(one: int, other: int) -> LinkFigures:
        return LinkFigures(*(matrix.max() for matrix in formula.wires(members[one], members[other])))

    fill = steady = tail = 0.0
    interfaces: dict[int, float] = {}
    links: dict[frozenset[str], float] = {}
    for terms in _device_terms(formula, layout, teams):
        fill, steady, tail = fill + terms[0], max(steady, terms[1]), max(tail, terms[2])
    for index, (stage, team) in enumerate(zip(layout.stages, teams, strict=True)):
        if index:
            nbytes, before = setting.tables.wire_bytes[stage.layers[0]], teams[index - 1]
            turns = np.array(min(max(before.turns), max(team.turns)))
            constant_s, fill_byte_s, steady_byte_s = formula.link_rates(between(index - 1, index), turns)
            ends = frozenset((*before.devices, *team.devices))
            fill, links[ends] = fill + constant_s + nbytes * fill_byte_s, links.get(ends, 0) + nbytes * steady_byte_s
            one, other = formula.host_parts(before), formula.host_parts(team)
            for host in one.keys() | other.keys():
                part = crossing_part(one.get(host, 0), other.get(host, 0))
                interfaces[host] = interfaces.get(host, 0) + nbytes * part * formula.interface_rate(host)
    for span, tied_bytes in formula.ties().items():
        first, last = np.searchsorted(ranges.end, span, side="right")
        if teams[first].devices != teams[last].devices:
            fill += float(formula.tie_s(between(first, last), tied_bytes))
    return float(fill + max([steady, *links.values(), *interfaces.values()]) + tail)


def _device_terms(formula: Formula, layout: Layout, teams: Sequence[ReplicaGroup]) -> Iterator[tuple[float, ...]]:
    """The fill, steady and tail terms of each set of replicas, and of each device with several stages."""
    ranges, stacks = formula.setting.ranges(layout), layout.stacks
    for index, (stage, team) in enumerate(zip(layout.stages, teams, strict=True)):
        name, stack = team.devices[0], stacks[team.devices[0]]
        if len(stack) == 1:
            yield tuple(term[index] for term in formula.stage(team, ranges, stage.recompute))
        elif index == stack[0]:
            loads = [formula.alone(name, ranges, layout.stages[at].recompute).take(at) for at in stack]
            if formula.bottleneck:
                yield 0, float(sum(load.each_s for load in loads)), 0
            else:
                tail_s = ranges.optimizer_s(formula.setting.machines[name].kind, formula.size, stack)
                yield tuple(map(float, (*formula.stacked(loads, len(layout.stages)), tail_s)))
