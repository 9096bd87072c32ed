"""Labelling for folds: a dynamic program that grows plans from both ends of the model towards the turn."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.objective import ReplicaGroup
from planner.schedule.topology import Floats, Ints
from planner.solve.branch import Candidate
from planner.solve.fold_bounds import FoldBounds

KEPT = 3
"""Plans of one shape that go on to the simulator."""
_LEADERS = 4
"""Among labels in the same position, so many are compared with the rest."""
_AT_ONCE = 100_000
"""Bounds the memory: so many ways are priced together, and so many new labels wait to be thinned out."""
_EFFORT_OF_A_CALL = 1000
_EFFORT_OF_A_LABEL = 8


class FoldLabels(NamedTuple):
    """Partial plans with the same number of levels, as columns."""

    taken: Ints
    """The set of devices, as `Orders` numbers them."""
    start: Ints
    end: Ints
    """The cuts between which the layers are left."""
    before: Ints
    behind: Ints
    """The devices whose stages end at `start`, and begin at `end`."""
    holders: Ints
    """`[label, tie]`: the device that has one of a tied weight's two readers while the other is left, or -1."""
    fill_s: Floats
    steady_s: Floats
    tail_s: Floats
    used: Floats
    """`[label, resource]`: the bytes of each pool, then the steady term of each interface that devices share."""
    bound_s: Floats
    parent: Ints
    way: Ints
    """Which of the level's stages recompute, as an index of its ways."""

    def take(self, which: np.ndarray) -> FoldLabels:
        """Select rows."""
        return FoldLabels._make(column[which] for column in self)


def _best(done: FoldLabels) -> FoldLabels:
    return done.take(np.argsort(done.fill_s + done.steady_s + done.tail_s, kind="stable")[:KEPT])


class FoldLabelling:
    """One run, which finds the best plans of a fold below a cutoff, with no device's steady term above a limit."""

    def __init__(self, bounds: FoldBounds, limit_s: float, cutoff_s: float, width: int, deadline: float) -> None:
        """`width` is the most ways to add one device at one level. Raise `TimeoutError` past the deadline."""
        self._bounds, self._costs, self._fold = bounds, bounds.costs, bounds.fold
        self._limit_s, self._cutoff_s, self._width = limit_s, cutoff_s, width
        self.dropped_s = math.inf
        """The lowest bound among the labels for which there was no room."""
        self.effort = 0
        zero, none, nothing = np.zeros(1, dtype=np.int64), np.full((1, len(self._costs.ties)), -1), np.zeros(1)
        used = np.zeros((1, len(self._costs.pools) + len(self._costs.shared_hosts)))
        last = zero + self._costs.last
        self._levels = [
            FoldLabels(zero, zero, last, zero, zero, none, nothing, nothing, nothing, used, nothing, zero, zero)
        ]
        for level in range(self._fold.devices):
            parts = [self._levels[-1].take(zero[:0])]
            room = _AT_ONCE
            for new in (new for device in range(len(self._costs.machines)) for new in self._add(level, device)):
                if time.monotonic() > deadline:
                    raise TimeoutError
                parts += new
                if sum(len(part.start) for part in parts) > room:
                    parts = [self._thinned(level, parts)]
                    room = _AT_ONCE + 2 * len(parts[0].start)
            self._levels.append(self._thinned(level, parts))

    def _thinned(self, level: int, parts: list[FoldLabels]) -> FoldLabels:
        grown = FoldLabels._make(map(np.concatenate, zip(*parts, strict=True)))
        return _best(grown) if level + 1 == self._fold.devices else self._undominated(grown)

    def _ways(self, level: int) -> list[tuple[bool, ...]]:
        return list(itertools.product(self._costs.problem.recomputes, repeat=1 + (level < self._fold.returning)))

    def _add(self, level: int, device: int) -> Iterator[list[FoldLabels]]:
        """Every way to make the device this level, that could still win, so many at a time."""
        labels = self._levels[level]
        rows = np.flatnonzero(self._costs.orders.after[level][labels.taken, device] >= 0)
        if not len(rows):
            return
        self.effort += 30 * _EFFORT_OF_A_CALL + len(rows) * _EFFORT_OF_A_LABEL
        labels = labels.take(rows)._replace(parent=rows)
        if level:
            labels = self._undominated(self._promising(level, self._linked(level, device, labels), linked=True))
        labels = labels._replace(taken=self._costs.orders.after[level][labels.taken, device])
        labels = labels.take(np.argsort(labels.bound_s, kind="stable"))
        ways = self._cuts(level, device, labels)
        for first in range(0, len(ways[0]), _AT_ONCE):
            yield self._placed(level, device, labels, *(column[first : first + _AT_ONCE] for column in ways))

    def _linked(self, level: int, device: int, labels: FoldLabels) -> FoldLabels:
        """Pay for the link to the device, and for that on which the pipeline leaves it for an outer level."""
        costs, returns = self._costs, self._fold.leaves(level)
        fill_s, used, pair_s = labels.fill_s, labels.used.copy(), np.zeros(len(labels.start))
        here, steady_s = np.full(len(fill_s), device), labels.steady_s
        ends = [(labels.before, labels.start, (labels.before, here))]
        ends += [(labels.behind, labels.end, (here, labels.behind))] * returns
        for other, cut, pair in ends:
            nbytes = costs.crossing_bytes[cut]
            fill_s = fill_s + costs.link_s[pair] + nbytes * costs.link_byte_s[pair]
            pair_s = pair_s * (level <= self._fold.returning) + nbytes * costs.link_steady_byte_s[pair]
            steady_s = np.maximum(steady_s, pair_s)
            for column, host in enumerate(costs.shared_hosts, len(costs.pools)):
                crosses = (costs.hosts[other] == host) != (costs.hosts[device] == host)
                used[:, column] += crosses * nbytes * costs.formula.interface_rate(host)
                steady_s = np.maximum(steady_s, used[:, column])
        behind = here if returns else labels.behind
        return labels._replace(fill_s=fill_s, steady_s=steady_s, used=used, before=here, behind=behind)

    def _cuts(self, level: int, device: int, labels: FoldLabels) -> tuple[Ints, Ints, Ints]:
        """List the ways on, as the label, and the cuts between which layers are then left. The best labels go first."""
        bounds, fold, returns = self._bounds, self._fold, level < self._fold.returning
        seconds = bounds.running(device, 1, self._costs.problem.recomputes[0]).seconds
        budget_s = bounds.budget_s(level, device, self._limit_s)
        inner = fold.stages - (level + 1) - min(level + 1, fold.returning)
        lowest = labels.start + 1 if inner or returns else labels.end
        highest = np.searchsorted(seconds, seconds[labels.start] + budget_s, side="right") - 1
        row, start = self._spread(labels.bound_s, lowest, np.minimum(highest, labels.end - inner - returns))
        end = labels.end[row]
        left_s = budget_s - (seconds[start] - seconds[labels.start[row]])
        lowest = np.maximum(np.searchsorted(seconds, seconds[end] - left_s), start + inner) if returns else end
        highest = np.minimum(bounds.furthest(level + 1, self._limit_s)[labels.taken[row], start], end - returns)
        again, end = self._spread(labels.bound_s[row], lowest, highest)
        return row[again], start[again], end

    def _spread(self, bound_s: Floats, lowest: Ints, highest: Ints) -> tuple[Ints, Ints]:
        """Each row with each number in its range, for as many rows as the width has room."""
        counts = np.maximum(highest - lowest + 1, 0)
        firsts = np.cumsum(counts) - counts
        if (late := (firsts >= self._width) & (counts > 0)).any():
            self.dropped_s = min(self.dropped_s, float(bound_s[late].min()))
            counts[late] = 0
        rows = np.repeat(np.arange(len(counts)), counts)
        self.effort += len(rows)
        return rows, lowest[rows] + np.arange(len(rows)) - firsts[rows]

    def _placed(
        self, level: int, device: int, labels: FoldLabels, row: Ints, start: Ints, end: Ints
    ) -> list[FoldLabels]:
        costs, machine, returns = self._costs, self._costs.machines[device], level < self._fold.returning
        stack = [costs.range_of[labels.start[row], start], costs.range_of[end, labels.end[row]]][: 1 + returns]
        ways, parts = self._ways(level), []
        peaks = costs.memory_bytes(device, stack, costs.windows(self._fold, level), ways)
        wanted = np.logical_and.reduce([costs.runs(device)[which] for which in stack])
        pool = costs.pools.index(machine.pool) if machine.pool in costs.pools else None
        for way, (flags, peak) in enumerate(zip(ways, peaks, strict=True)):
            fits = wanted & (peak <= machine.memory_bytes)
            if pool is not None:
                fits &= labels.used[row, pool] + peak <= machine.pool_bytes
            elif not way:
                # Recomputing is slower, so it is of use only where it saves memory that may be short.
                wanted &= ~fits
            keep = np.flatnonzero(fits)
            if not len(keep):
                continue
            self.effort += 10 * _EFFORT_OF_A_CALL + len(keep) * _EFFORT_OF_A_LABEL
            outer, own = labels.take(row[keep]), costs.place(self._fold, device, [at[keep] for at in stack], flags)
            if pool is not None:
                outer.used[:, pool] += peak[keep]
            here = np.full(len(keep), device)
            grown = outer._replace(
                start=start[keep],
                end=end[keep],
                before=here,
                behind=outer.behind if level else here,
                fill_s=outer.fill_s + own.fill_s,
                steady_s=np.maximum(outer.steady_s, own.steady_s),
                tail_s=np.maximum(outer.tail_s, own.tail_s),
                way=np.full(len(keep), way),
            )
            parts.append(self._promising(level + 1, self._shared(level, device, outer, grown)))
        return parts

    def _shared(self, level: int, device: int, outer: FoldLabels, grown: FoldLabels) -> FoldLabels:
        """Pay for the tied weights whose second reader the device took, and for an interface that it has to itself."""
        costs, fill_s, steady_s, cuts = self._costs, grown.fill_s, grown.steady_s, self._costs.problem.cuts
        for column, (readers, sum_s) in enumerate(costs.ties):
            was, now = (
                sum((cuts[at.start] <= layer) & (layer < cuts[at.end]) for layer in readers) for at in (outer, grown)
            )
            holder, took_one = grown.holders[:, column], was - now == 1
            fill_s = fill_s + np.where(took_one & (holder >= 0), sum_s[holder, device], 0)
            grown.holders[:, column] = np.where(took_one, np.where(holder >= 0, -1, device), holder)
        if costs.hosts[device] not in costs.shared_hosts:
            ends = [outer.start, grown.start, outer.end, grown.end]
            if level == self._fold.devices - 1:
                ends = [outer.start, outer.end]
            elif level >= self._fold.returning:
                ends = [outer.start, grown.start]
            steady_s = np.maximum(steady_s, sum(costs.crossing_bytes[cut] for cut in ends) * costs.host_rates[device])
        return grown._replace(fill_s=fill_s, steady_s=steady_s)

    def _promising(self, level: int, labels: FoldLabels, *, linked: bool = False) -> FoldLabels:
        steady_s, rest_s = self._bounds.least(level, labels.taken, labels.start, labels.end, labels.steady_s, linked)
        bound_s = np.maximum(labels.bound_s, labels.fill_s + rest_s + steady_s + labels.tail_s)
        hopeful = (bound_s < self._cutoff_s) & self._bounds.have_room(level, labels.taken, labels.start, labels.end)
        return labels._replace(steady_s=steady_s, bound_s=bound_s).take(np.flatnonzero(hopeful))

    def _undominated(self, labels: FoldLabels) -> FoldLabels:
        """Drop each label that another in the same position beats, however the plan goes on."""
        if len(labels.start) < 2:
            return labels
        devices, cuts = len(self._costs.machines), self._costs.last + 1
        place = (((labels.taken * cuts + labels.start) * cuts + labels.end) * devices + labels.before) * devices
        position = np.stack([place + labels.behind, *labels.holders.T])
        order = np.lexsort((labels.fill_s + labels.steady_s + labels.tail_s, *position))
        group = np.zeros(len(order), dtype=np.int64)
        group[order[1:]] = np.cumsum(np.diff(position[:, order]).any(axis=0))
        kept = []
        for _ in range(_LEADERS):
            first = np.diff(group[order], prepend=-1) != 0
            kept.append(order[first])
            leader, order = kept[-1][np.cumsum(first)[~first] - 1], order[~first]
            if not len(order):
                break
            worse_s = sum(np.maximum(term[leader] - term[order], 0) for term in (labels.steady_s, labels.tail_s))
            beaten = labels.fill_s[leader] + worse_s <= labels.fill_s[order]
            order = order[~(beaten & (labels.used[leader] <= labels.used[order]).all(axis=1))]
        return labels.take(np.concatenate([*kept, order]))

    def plans(self) -> list[Candidate]:
        """The best few plans, the best first."""
        done = self._levels[-1]
        values_s = done.fill_s + done.steady_s + done.tail_s
        return [Candidate(float(value_s), self._layout(row)) for row, value_s in enumerate(values_s)]

    def _layout(self, row: int) -> Layout:
        costs, problem = self._costs, self._costs.problem
        stages = []
        for level in reversed(range(self._fold.devices)):
            inner = self._levels[level + 1].take(np.array(row))
            row = int(inner.parent)
            outer = self._levels[level].take(np.array(row))
            team = ReplicaGroup.of((costs.orders.names[int(inner.before)],), (1.0,), 1)
            spans = (outer.start, inner.start), (inner.end, outer.end)
            for span, recompute in zip(spans, self._ways(level)[int(inner.way)], strict=False):
                start, end = problem.cuts[list(span)].tolist()
                stages.append(problem.stage(team, start, end, recompute))
        return Layout(tuple(sorted(stages, key=lambda stage: stage.layers)), costs.microbatch_size, problem.schedule)
