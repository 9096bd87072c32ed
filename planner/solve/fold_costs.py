"""The formula's terms and the memory of one level of a fold, for many ways to place it at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.cost.memory import Footprint, footprint, stacking_bytes, ways_to_recompute
from planner.cost.objective import Formula, Load
from planner.schedule.topology import Floats, Ints
from planner.solve.folds import Fold, Orders
from planner.solve.problem import Problem


class Placed(NamedTuple):
    """What a device costs with its one or two stages, for each way to place them."""

    fill_s: Floats
    steady_s: Floats
    tail_s: Floats


class FoldCosts:
    """Figures at one micro-batch size. Devices are those of `orders`, and cuts count the problem's cuts."""

    def __init__(self, problem: Problem, orders: Orders, microbatch_size: int) -> None:
        self.problem, self.orders, self.microbatch_size = problem, orders, microbatch_size
        self.formula = formula = Formula(problem.setting, microbatch_size, "step")
        self.machines = [problem.setting.machines[name] for name in orders.names]
        self.last = len(problem.cuts) - 1
        self.turns = formula.count * formula.fullness
        self.range_of = np.zeros((self.last + 1, self.last + 1), dtype=np.int64)
        """`[start, end]`: the index in the problem's ranges."""
        self.range_of[np.triu_indices(self.last + 1, 1)] = np.arange(len(problem.ranges.start))
        self.crossing_bytes = problem.setting.tables.wire_bytes[problem.cuts]

        members = [formula.network.index[name] for name in orders.names]
        wires = formula.wires(members, members)
        rates = formula.link_rates(wires, np.array(formula.count))
        self.link_s, self.link_byte_s, self.link_steady_byte_s = rates
        self.ties = [(np.array(span), formula.tie_s(wires, nbytes)) for span, nbytes in formula.ties().items()]
        """The first and last layer that read a weight, and `[device, device]` the time of its sum."""
        self.hosts = formula.network.host[members]
        self.host_rates = np.array([formula.interface_rate(host) for host in self.hosts])
        hosts = self.hosts[self.host_rates > 0].tolist()
        self.shared_hosts = sorted({host for host in hosts if hosts.count(host) > 1})
        self.pools = list(problem.pools)
        ranges, ratio = problem.ranges, problem.profile.optimizer_state_ratio
        offloaded = np.maximum.reduce([ranges.offloaded_bytes(each.kind) + 0 * ranges.start for each in self.machines])
        self.least_bytes = ranges.weight_bytes + ranges.trainable_bytes * (1 + ratio) - offloaded
        """For each range, what its layers take of the devices that run them, however those share them out."""
        self._loads: dict[tuple[int, bool], Load] = {}
        self._footprints: dict[tuple[str, bool], list[Footprint]] = {}
        self._runs: dict[int, NDArray[np.bool_]] = {}

    def windows(self, fold: Fold, level: int) -> list[int]:
        """The micro-batches in flight in a level's stages: that on the way out, and that on the way back if any."""
        count, depths = self.formula.count, [fold.stages - level, level + 1][: 1 + (level < fold.returning)]
        return [min(depth, count) if self.problem.windowed else self.problem.window(count) for depth in depths]

    def runs(self, device: int) -> NDArray[np.bool_]:
        """For each range, whether the device can run its layers, and none is pinned elsewhere."""
        if device not in self._runs:
            ranges, machine = self.problem.ranges, self.machines[device]
            runs = self._runs[device] = ~ranges.work(machine.kind, self.formula.size).unfit
            for layer, name in self.problem.pins.items():
                runs &= (name == machine.name) | (layer < ranges.start) | (ranges.end <= layer)
        return self._runs[device]

    def memory_bytes(
        self, device: int, stack: Sequence[Ints], windows: Sequence[int], ways: Sequence[Sequence[bool]]
    ) -> list[Floats]:
        """The device's peak with these ranges, for each way to set their recomputation."""
        ranges, kind, size, count = (
            self.problem.ranges,
            self.machines[device].kind,
            self.formula.size,
            self.formula.count,
        )
        for recompute in self.problem.recomputes:
            if (kind, recompute) not in self._footprints:
                self._footprints[kind, recompute] = [
                    footprint(ranges, kind, size, count, recompute=way, replicated=False)
                    for way in ways_to_recompute(recompute)
                ]
        common = stacking_bytes(ranges, kind, size, count, stack) if len(stack) > 1 else np.zeros(len(stack[0]))
        peaks = []
        for flags in ways:
            parts = zip((self._footprints[kind, flag] for flag in flags), stack, windows, strict=True)
            needs = ([fixed[which] + window * each[which] for fixed, each in own] for own, which, window in parts)
            peaks.append(common + sum(reduce(np.minimum, own) for own in needs))
        return peaks

    def place(self, fold: Fold, device: int, stack: Sequence[Ints], flags: Sequence[bool]) -> Placed:
        """The terms of the device with these ranges, which recompute as `flags` say."""
        ranges, machine = self.problem.ranges, self.machines[device]
        for flag in flags:
            if (device, flag) not in self._loads:
                self._loads[device, flag] = self.formula.alone(machine.name, ranges, flag)
        loads = [self._loads[device, flag].take(which) for flag, which in zip(flags, stack, strict=True)]
        tail_s = ranges.optimizer_s(machine.kind, self.formula.size, stack)
        return Placed(*self.formula.stacked(loads, fold.stages), tail_s)
