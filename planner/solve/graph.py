"""The graph whose paths are the plans at one micro-batch size.

A node is a cut. An arc is a group of replicas that runs the layers between two cuts.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.cost.layout import Layout
from planner.cost.memory import footprint, ways_to_recompute
from planner.cost.objective import Formula, LinkFigures, ReplicaGroup
from planner.schedule.orders import in_flight
from planner.schedule.topology import Floats, Ints
from planner.solve.problem import Problem


class Arcs(NamedTuple):
    """The possible stages, as columns sorted by end and then group. `start` and `end` count the problem's cuts."""

    start: Ints
    end: Ints
    group: Ints
    recompute: NDArray[np.bool_]
    fill_s: Floats
    steady_s: Floats
    tail_s: Floats
    deepest: Ints
    """The most devices, its own and those of later stages, with which the stage fits its memory."""
    each_bytes: Floats
    pool_bytes: Floats
    """`[arc, pool]`, apart from what is in flight."""

    def take(self, which: Ints) -> Arcs:
        """Select rows."""
        return Arcs._make(column[which] for column in self)


class Tie(NamedTuple):
    """A shared weight whose sum costs more between some groups than between others."""

    first: int
    last: int
    """The cuts at or before the first and the last layer that read it."""
    extra_s: Floats
    """`[group with the first, group with the last]`, beyond what the arc's fill holds."""


Path = tuple[int, ...]
"""Indices of arcs, from the first stage to the last."""


class StageGraph:
    """Every stage that fits at one micro-batch size, and the cost of each link between two groups."""

    def __init__(
        self, problem: Problem, microbatch_size: int, cutoff_s: float, deadline: float, *, periodic: bool = False
    ) -> None:
        """Leave out arcs that no plan below `cutoff_s` can use. Raise `TimeoutError` past the deadline.

        A `periodic` graph is for plans with deeper warm-ups, where depth also counts the further micro-batches.
        """
        self.problem, self.microbatch_size, classes = problem, microbatch_size, problem.classes
        self.formula = Formula(problem.setting, microbatch_size, problem.options.objective)
        self.last, self.periodic = len(problem.cuts) - 1, periodic
        self.periods = self.formula.count * self.formula.fullness - 1
        """The micro-batches that a steady term counts."""
        self.crossing_bytes = problem.setting.tables.wire_bytes[problem.cuts]
        self.depth = int(classes.counts @ classes.widths)
        """The most devices that a plan can have."""
        self.reach = max(self.depth, min(self.formula.count, self.depth + max(self.depth, 64)) * periodic)
        """The greatest depth."""
        groups = problem.groups[0]
        teams = [problem.team(classes.devices(group), microbatch_size) for group in groups]
        self.teams = [team for team in teams if team]
        self.uses = groups[[team is not None for team in teams]]
        """`[group, class]`: the units that a group takes."""
        self.widths = self.uses @ classes.widths
        self.gaps = np.array([self.formula.count / min(team.turns) for team in self.teams])
        """The micro-batches from one of the slowest replica's to its next."""
        self.pool_caps = np.maximum(list(problem.pools.values()), 1.0)
        self.pool_held = np.zeros((len(self.teams), self.reach + 1, len(self.pool_caps)))
        """`[group, depth, pool]`: micro-batches in flight. Depth 0 stands for the last stage."""
        self._join_groups()
        self._share_hosts()
        self._spans = np.triu_indices(len(problem.cuts), 1)
        _, work, self._total_speed = problem.least_work(microbatch_size)
        running = np.cumsum([0, *np.where(np.isfinite(work), work, 0)])
        self._work_outside = running[-1] - running[problem.ranges.end] + running[problem.ranges.start]
        """For each range, the least work of the other layers."""
        parts = [_no_arcs(len(self.pool_caps))]
        for group in range(len(self.teams)):
            if time.monotonic() > deadline:
                raise TimeoutError
            parts += self._arcs_of(group, cutoff_s)
        arcs = Arcs(*(np.concatenate(column) for column in zip(*parts, strict=True)))
        self.arcs = arcs.take(np.argsort(arcs.end, kind="stable"))

    def _join_groups(self) -> None:
        """Fill the matrices `[earlier group, later group]` of links and tied weights."""
        classes, formula, present = self.problem.classes, self.formula, self.uses > 0
        figures = np.zeros((len(LinkFigures._fields), len(present), len(present)))
        blocks = formula.wires(*classes.ends())
        for figure, block in zip(figures, blocks, strict=True):
            worst = np.nan_to_num(classes.worst(block), nan=0, posinf=np.inf)
            rows = np.where(present[:, :, None], worst, 0).max(axis=1)
            for later, members in enumerate(present):
                figure[:, later] = rows[:, members].max(axis=1)
        wires, compatible = LinkFigures(*figures), self._compatible()
        wires.trip_latency_s[~compatible] = np.inf
        turns = np.array([max(team.turns) for team in self.teams])
        self.link_s, self.link_byte_s, self.link_steady_byte_s = formula.link_rates(
            wires, np.minimum.outer(turns, turns)
        )
        self.ties: list[Tie] = []
        self._least_tie_s: dict[tuple[int, int], Floats] = {}
        for span, nbytes in formula.ties().items():
            cost_s = formula.tie_s(wires, nbytes)
            least_s = self._least_tie_s[span] = cost_s.min(axis=1, initial=np.inf)
            extra_s = cost_s - np.where(np.isinf(least_s), 0, least_s)[:, None]
            if extra_s[compatible].any():
                begins, ends = np.searchsorted(self.problem.cuts, span, side="right") - 1
                self.ties.append(Tie(int(begins), int(ends), extra_s))

    def _compatible(self) -> NDArray[np.bool_]:
        """`[group, group]`: whether the cluster has the units for both."""
        fits = np.ones((len(self.uses), len(self.uses)), dtype=bool)
        for use, count in zip(self.uses.T, self.problem.classes.counts, strict=True):
            fits &= use[:, None] + use <= count
        return fits

    def _share_hosts(self) -> None:
        """A host of one unit has its interface counted in that unit's arc. The others are counted along the path."""
        net = self.formula.network
        hosts = [int(net.host[net.index[unit[0]]]) for units in self.problem.classes.units for unit in units]
        busy = [host for host in sorted(set(hosts)) if hosts.count(host) > 1 and self.formula.interface_rate(host)]
        parts = [self.formula.host_parts(team) for team in self.teams]
        self.host_parts = np.array([[part.get(host, 0) for host in busy] for part in parts]).reshape(
            len(parts), len(busy)
        )
        self.host_rates = np.array([self.formula.interface_rate(host) for host in busy])
        self._own_rates = [
            max(
                (value * self.formula.interface_rate(host) for host, value in part.items() if host not in busy),
                default=0,
            )
            for part in parts
        ]

    def _least_rest(self, team: ReplicaGroup) -> Floats:
        """For each range, the least time of the busiest among the devices that run the other layers."""
        speed = self._total_speed - sum(self.problem.speed(name, self.microbatch_size) for name in team.devices)
        turns = 1 if self.formula.bottleneck else self.formula.count * self.formula.fullness
        return self._work_outside * turns / max(speed, 1e-9 * self._total_speed)

    def _arcs_of(self, group: int, cutoff_s: float) -> list[Arcs]:
        problem, ranges, team = self.problem, self.problem.ranges, self.teams[group]
        allowed = ranges.replicable | (len(team.devices) == 1)
        if (shares := problem.row_shares(self.microbatch_size)) > 1:
            allowed[:] = len(team.devices) == shares
        for kind in {problem.setting.machines[name].kind for name in team.devices}:
            allowed &= ~ranges.work(kind, self.formula.size).unfit
        for layer, device in problem.pins.items():
            inside = (ranges.start <= layer) & (layer < ranges.end)
            allowed &= inside if team.devices == (device,) else ~inside & (device not in team.devices)
        allowed &= self._least_rest(team) < cutoff_s
        tie_s = np.zeros(len(allowed))
        for (first, last), least_s in self._least_tie_s.items():
            tie_s[(ranges.start <= first) & (first < ranges.end) & (ranges.end <= last)] += least_s[group]
        interface_s = self.crossing_bytes[np.stack(self._spans)].sum(axis=0) * self._own_rates[group]
        count = self.formula.count
        depths = np.arange(self.reach + 1)
        depths = np.clip(depths, 1, count) if problem.windowed else np.full(len(depths), problem.window(count))
        held = in_flight(team.dealt, len(team.devices), depths.tolist())
        pooled = np.array(
            [[problem.setting.machines[name].pool == pool for pool in problem.pools] for name in team.devices]
        )
        self.pool_held[group] = held @ pooled
        parts, reached = [], np.zeros(len(allowed), dtype=np.int64)
        for recompute in problem.recomputes:
            if not allowed.any():
                break
            fill_s, steady_s, tail_s = self.formula.stage(team, ranges, recompute)
            fill_s, steady_s = fill_s + tie_s, np.maximum(steady_s, interface_s)
            allowed &= fill_s + steady_s + tail_s < cutoff_s
            if not allowed.any():
                break
            deepest, pool_uses = self._memory(team, recompute, held, pooled)
            keep = np.flatnonzero(allowed & (deepest >= len(team.devices)) & (deepest > reached))
            labels = np.full(len(keep), group), np.full(len(keep), recompute)
            # The ways to recompute take equally long. Which leaves more of a pool depends on the depth.
            for each, pool in pool_uses[: None if pooled.any() else 1]:
                columns: list[Any] = [column[keep] for column in (fill_s, steady_s, tail_s, deepest, each, pool)]
                parts.append(Arcs(self._spans[0][keep], self._spans[1][keep], *labels, *columns))
            # Recomputing is slower, so it is of use only where it saves memory that may be short.
            if not pooled.any():
                reached = deepest
                allowed &= deepest < self.reach
        return parts

    def _memory(
        self, team: ReplicaGroup, recompute: bool, held: Ints, pooled: NDArray[np.bool_]
    ) -> tuple[Ints, list[tuple[Floats, Floats]]]:
        """The greatest depth at which each range fits, and for each way to recompute, what it takes of the pools: for
        each micro-batch in flight, and besides."""
        ranges, machines, size = self.problem.ranges, self.problem.setting.machines, self.formula.size
        deepest, ways = np.full(len(ranges.start), self.reach), ways_to_recompute(recompute)
        pool_uses = [(np.zeros(len(deepest)), np.zeros((len(deepest), len(self.pool_caps)))) for _ in ways]
        alike: dict[tuple[str, int, float, bytes], list[int]] = {}
        for replica, name in enumerate(team.devices):
            key = (machines[name].kind, team.turns[replica], machines[name].memory_bytes, held[:, replica].tobytes())
            alike.setdefault(key, []).append(replica)
        for (kind, turns, cap, _), replicas in alike.items():
            levels, reached = held[:, replicas[0]], np.full(len(deepest), -1)
            for way, (most_each, pool) in zip(ways, pool_uses, strict=True):
                fixed, each = footprint(ranges, kind, size, turns, recompute=way, replicated=len(team.devices) > 1)
                if self.periodic:
                    # A deeper warm-up in the stage before lets one more message wait here.
                    fixed = fixed + ranges.received_bytes * size
                np.maximum(most_each, each, out=most_each)
                if len(self.pool_caps):
                    pool += np.outer(fixed, pooled[replicas].sum(axis=0))
                if (fixed + levels[-1] * each).max() > cap:
                    room = np.divide(cap - fixed, each, out=np.where(fixed > cap, -1, np.inf), where=each > 0)
                    fitting = np.searchsorted(levels, room, side="right") - 1
                    last = ranges.end == len(self.problem.profile.layers)
                    reached = np.maximum(reached, np.where(last & (fitting >= 0), self.reach, fitting))
                else:
                    reached[:] = self.reach
            deepest = np.minimum(deepest, reached)
        return deepest, pool_uses

    def pool_use(self, arcs: Ints, depth: Ints) -> Floats:
        """The bytes that arcs take of each pool, `[arc, pool]`, at a depth that counts the arc's own devices."""
        table = self.arcs
        held = self.pool_held[table.group[arcs], np.where(table.end[arcs] == self.last, 0, depth)]
        return table.pool_bytes[arcs] + table.each_bytes[arcs, None] * held

    def layout(self, path: Path) -> Layout:
        """Turn a path into stages on named devices."""
        problem, arcs = self.problem, self.arcs
        taken, stages = np.zeros(self.uses.shape[1], dtype=np.int64), []
        for arc in path:
            use, like = self.uses[arcs.group[arc]], self.teams[arcs.group[arc]]
            team = ReplicaGroup(problem.classes.devices(use, taken), like.shares, like.dealt, like.turns)
            start, end = problem.cuts[[arcs.start[arc], arcs.end[arc]]].tolist()
            stages.append(problem.stage(team, start, end, bool(arcs.recompute[arc])))
            taken += use
        return Layout(tuple(stages), self.microbatch_size, problem.schedule)


def _no_arcs(pools: int) -> Arcs:
    whole, real = np.zeros(0, dtype=np.int64), np.zeros(0)
    return Arcs(whole, whole, whole, whole.astype(bool), real, real, real, whole, real, np.zeros((0, pools)))
