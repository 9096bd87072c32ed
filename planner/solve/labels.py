"""A dynamic program over partial plans, which grow from the last stage towards the first.

A partial plan is dropped when its bound meets the cutoff, or when another with the same future is at least as good.
That is exact. If more than `width` remain, those with the highest bounds go too, and `dropped_s` says how low those
bounds were.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from planner.cost.objective import crossing_part
from planner.schedule.topology import Floats, Ints
from planner.solve.graph import Path
from planner.solve.pricing import perturbed
from planner.solve.relaxation import Distances, Relaxation

CHUNK = 400_000
"""Candidates that are in memory at once."""
KEPT = 12
"""Whole plans kept of each length."""


class Labels(NamedTuple):
    """Partial plans, as the columns of a table."""

    cut: Ints
    group: Ints
    """The group of the earliest stage so far."""
    used: Ints
    """`[label, class]`."""
    fill_s: Floats
    steady_s: Floats
    tail_s: Floats
    pool_bytes: Floats
    host_s: Floats
    anchors: Ints
    """`[label, tie]`: the group that holds the weight's last reader, while its first is still to come; else -1."""
    extra: Ints
    """Under a target period, the further micro-batches that the earliest stage has in flight."""
    owed_s: Floats
    """Under a target period, the round trip to the earliest stage that has its layers, less its spare idle time."""
    path: Ints
    bound_s: Floats

    def take(self, which: Ints | slice) -> Labels:
        """Select rows."""
        return Labels._make(column[which] for column in self)


Plans = list[tuple[float, Path]]
"""Whole plans, each after its value."""


class Labelling:
    """Finds plans below a cutoff, and keeps at most `width` partial plans at each step."""

    def __init__(self, relaxation: Relaxation, distances: Distances, cutoff_s: float, width: int) -> None:
        self.relaxation, self.graph, self.limit_s = (
            relaxation,
            relaxation.graph,
            min(relaxation.limits.steady_s, cutoff_s),
        )
        self.distances, self.cutoff_s, self.width = distances, cutoff_s, width
        self.classes, self.options = self.graph.problem.classes, self.graph.problem.options
        self.target, self.dropped_s = relaxation.target, np.inf
        """No plan below the cutoff that was missed is below `dropped_s`. It is infinite if the program was exact."""
        self.plans: Plans = []
        columns = len(self.classes.counts) + len(self.graph.ties) + 3
        self.hashing = np.random.default_rng(0).integers(1, 2**62, columns)

    def run(self, deadline: float) -> Plans:
        """Grow the plans until all are whole or dropped, or until the deadline. Return the whole, best first."""
        if self.distances.bound_s >= self.cutoff_s:
            return []
        # A target period leaves a plan so little room that it is easy to grow one which cannot be finished.
        self.perturbed = perturbed(self.relaxation, self.distances, deadline) if self.target else []
        self.load_ending, self.load_before = self.relaxation.least_load()
        graph, zero = self.graph, np.zeros(1)
        labels = Labels(
            cut=np.array([graph.last]),
            group=np.array([-1]),
            used=np.zeros((1, len(self.classes.counts)), dtype=np.int16),
            fill_s=zero,
            steady_s=zero + self.relaxation.charged_s[0],
            tail_s=zero + self.relaxation.charged_s[1],
            pool_bytes=np.zeros((1, len(graph.pool_caps))),
            host_s=np.zeros((1, len(graph.host_rates))),
            anchors=np.full((1, len(graph.ties)), -1),
            extra=np.zeros(1, dtype=np.int64),
            owed_s=zero,
            path=np.zeros((1, 0), dtype=np.int32),
            bound_s=zero + self.distances.bound_s,
        )
        while len(labels.cut) and time.monotonic() < deadline:
            if len((labels := self._select(self._choose_group(labels))).cut):
                labels = self._select(self._choose_start(labels))
        self.dropped_s = labels.bound_s.min(initial=self.dropped_s)
        return sorted(self.plans)

    def _rise_s(self, table: str, cells: tuple[Ints, ...], used: Ints) -> Floats | float:
        """The most that perturbed prices add to the bounds of partial plans at these cells of a table of distances."""
        if not self.perturbed:
            return 0
        changes = np.array([other.prices - self.distances.prices for other in self.perturbed])[:, :-1]
        own_s, *others_s = (getattr(each, table)[cells] for each in (self.distances, *self.perturbed))
        return (others_s - own_s - changes @ (self.classes.counts - used).T).max(axis=0, initial=0)

    def _left(self, labels: Labels, placed: int) -> Floats:
        """`[2, label]`: the price of the units and stages that are not yet used, and the units' weight by speed."""
        prices = self.distances.prices
        left = np.stack([prices[:-1], self.relaxation.weights]) @ (self.classes.counts - labels.used).T
        left[0] += prices[-1] * ((self.options.stages or placed) - placed)
        return left

    def _bound(self, paid_s: Floats, steady_s: Floats, tail_s: Floats, left: Floats, load_s: Floats) -> Floats:
        """`paid_s` is the fill so far and the priced shortest path for the rest, whose weighted load is `load_s`."""
        # The units that are left must carry the layers that are left, however evenly they share them.
        forced_s = np.minimum(load_s, 1e200) / np.maximum(left[1], 1e-30) * (1 - 1e-12)
        steady, tail = (1 - left[1] * free for free in self.relaxation.free)
        bound_s = paid_s - left[0] + np.maximum(steady_s, forced_s) * steady + tail_s * tail
        return np.where(forced_s > min(self.limit_s, 1e20), np.inf, bound_s)

    def _choose_group(self, every: Labels) -> Iterator[Labels]:
        """Add the link to an earlier stage, and that stage's devices."""
        graph, placed = self.graph, every.path.shape[1]
        rows, every_group = max(CHUNK // len(graph.uses), 1), np.arange(len(graph.uses))
        for low in range(0, len(every.cut), rows):
            labels = every.take(slice(low, low + rows))
            fill_s = np.repeat(labels.fill_s[:, None], len(graph.uses), axis=1)
            steady_s = np.repeat(labels.steady_s[:, None], len(graph.uses), axis=1)
            nbytes = graph.crossing_bytes[labels.cut, None]
            depth = np.broadcast_to((labels.used @ self.classes.widths + labels.extra)[:, None], fill_s.shape)
            owed_s = np.zeros(fill_s.shape)
            if placed:
                trip_s = graph.link_s.T[labels.group] + nbytes * graph.link_byte_s.T[labels.group]
                fill_s += trip_s
                if self.target:
                    owed_s = labels.owed_s[:, None] + trip_s
                    depth = depth + self.target.expected(owed_s)
                link_s = nbytes * graph.link_steady_byte_s.T[labels.group]
                fill_s[link_s > self.limit_s] = np.inf
                steady_s = np.maximum(steady_s, link_s)
            for used, uses, count in zip(labels.used.T, graph.uses.T, self.classes.counts, strict=True):
                takers = np.flatnonzero(uses)
                fill_s[:, takers] += np.where(used[:, None] + uses[takers] > count, np.inf, 0)
            depth = self.relaxation.depth_index(depth)
            cell = (labels.cut[:, None], every_group, depth) if self.target else (labels.cut, slice(None), depth[:, 0])
            paid_s, left = fill_s + self.distances.ending[cell], self._left(labels, placed)[..., None]
            bound_s = self._bound(paid_s, steady_s, labels.tail_s[:, None], left, self.load_ending[cell])
            row, group = np.unravel_index(self._promising(bound_s.ravel()), bound_s.shape)
            parent = labels.take(row)
            bound_s = bound_s[row, group] + self._rise_s("ending", (parent.cut, group, depth[row, group]), parent.used)
            host_s = parent.host_s
            if placed and len(graph.host_rates):
                parts = crossing_part(graph.host_parts[group], graph.host_parts[parent.group])
                host_s = host_s + nbytes[row] * graph.host_rates * parts
            yield parent._replace(
                group=group,
                used=parent.used + graph.uses[group].astype(np.int16),
                fill_s=fill_s[row, group],
                steady_s=np.maximum(steady_s[row, group], host_s.max(axis=1, initial=0)),
                host_s=host_s,
                owed_s=owed_s[row, group],
                bound_s=bound_s,
            )

    def _choose_start(self, every: Labels) -> Iterator[Labels]:
        """Add the stage's layers."""
        node = every.cut * len(self.graph.uses) + every.group
        first, count = self.relaxation.offsets[node], np.diff(self.relaxation.offsets)[node]
        rows = max(CHUNK // max(int(count.max()), 1), 1)
        for low in range(0, len(node), rows):
            part = slice(low, low + rows)
            row = np.repeat(np.arange(len(count[part])), count[part])
            arc = np.arange(len(row)) + (first[part] - np.cumsum(count[part]) + count[part])[row]
            yield self._add_arcs(every.take(part), row, arc)

    def _add_arcs(self, labels: Labels, row: Ints, arc: Ints) -> Labels:
        graph, relaxation, arcs = self.graph, self.relaxation, self.relaxation.arcs
        placed, devices = labels.path.shape[1] + 1, (labels.used @ self.classes.widths)[row]
        start, group, extra, owed_s = arcs.start[arc], labels.group[row], labels.extra[row], labels.owed_s[row]
        if self.target:
            idle_s = self.target.idle_s(arcs.steady_s[arc], graph.widths[group], graph.gaps[group])
            further, left_s = self.target.cover(owed_s, idle_s)
            extra, owed_s = extra + further, -left_s
        depth = np.minimum(devices + extra, graph.reach)
        fill_s = np.where(depth <= arcs.deepest[arc], labels.fill_s[row] + arcs.fill_s[arc], np.inf)
        steady_s = np.maximum(labels.steady_s[row], arcs.steady_s[arc])
        tail_s = np.maximum(labels.tail_s[row], arcs.tail_s[arc])
        anchors, pool_bytes = labels.anchors[row], labels.pool_bytes[row]
        for anchor, tie in zip(anchors.T, graph.ties, strict=True):
            closes = (anchor >= 0) & (start <= tie.first)
            fill_s[closes] += tie.extra_s[group[closes], anchor[closes]]
            opens = (tie.first < start) & (start <= tie.last) & (tie.last < labels.cut[row])
            anchor[closes], anchor[opens] = -1, group[opens]
        if len(graph.pool_caps):
            pool_bytes += graph.pool_use(relaxation.index[arc], depth)
            fill_s[(pool_bytes > graph.pool_caps).any(axis=1)] = np.inf
        whole = start == 0
        if self.options.stages:
            fill_s[whole != (placed == self.options.stages)] = np.inf
        if self.options.use_all_devices:
            fill_s[whole & (devices < graph.depth)] = np.inf
        done = np.flatnonzero(whole)
        self._finish(labels, row[done], arc[done], fill_s[done] + steady_s[done] + tail_s[done])
        cell = start, relaxation.links.type[group], relaxation.depth_index(depth)
        paid_s, left = fill_s + self.distances.before[cell], self._left(labels, placed)[:, row]
        bound_s = self._bound(paid_s, steady_s, tail_s, left, self.load_before[cell])
        bound_s[whole | (devices == graph.depth)] = np.inf
        keep = self._promising(bound_s)
        parent = labels.take(row[keep])
        bound_s[keep] += self._rise_s("before", tuple(index[keep] for index in cell), parent.used)
        return parent._replace(
            cut=start[keep],
            fill_s=fill_s[keep],
            steady_s=steady_s[keep],
            tail_s=tail_s[keep],
            pool_bytes=pool_bytes[keep],
            anchors=anchors[keep],
            extra=extra[keep],
            owed_s=owed_s[keep],
            path=np.column_stack([relaxation.index[arc[keep]].astype(np.int32), parent.path]),
            bound_s=bound_s[keep],
        )

    def _finish(self, labels: Labels, row: Ints, arc: Ints, value_s: Floats) -> None:
        for best in np.argsort(value_s, kind="stable")[:KEPT]:
            if value_s[best] < self.cutoff_s:
                path = (int(self.relaxation.index[arc[best]]), *labels.path[row[best]].tolist())
                self.plans.append((float(value_s[best]), path))

    def _promising(self, bound_s: Floats, most: int | None = None) -> Ints:
        """The candidates below the cutoff; by default no more than could be left once the dominated are gone."""
        most = most or 8 * self.width
        keep = np.flatnonzero(bound_s < self.cutoff_s)
        if len(keep) > most:
            order = np.argpartition(bound_s[keep], most)
            self.dropped_s = min(self.dropped_s, bound_s[keep[order[most]]])
            keep = keep[np.sort(order[:most])]
        return keep

    def _select(self, parts: Iterator[Labels]) -> Labels:
        labels = next(parts)
        for part in parts:
            labels = Labels(*(np.concatenate(pair) for pair in zip(labels, part, strict=True)))
            if len(labels.cut) > 8 * self.width:
                labels = labels.take(self._undominated(labels))
                labels = labels.take(self._promising(labels.bound_s, 2 * self.width))
        labels = labels.take(self._undominated(labels))
        return labels.take(self._promising(labels.bound_s, self.width))

    def _undominated(self, labels: Labels) -> Ints:
        """Compare each label with the best few that have the same cut, devices and neighbour."""
        state = np.column_stack([labels.used, labels.anchors, labels.cut, labels.group, labels.extra]) @ self.hashing
        steady_s, tail_s = labels.steady_s, labels.tail_s
        rest = np.lexsort((labels.fill_s + steady_s + tail_s, state))
        kept = []
        for _ in range(8):
            if not len(rest):
                break
            leads = np.append(True, state[rest[1:]] != state[rest[:-1]])
            kept.append(rest[leads])
            leader, rest = rest[leads][np.cumsum(leads) - 1][~leads], rest[~leads]
            # The most by which the leader's larger maxima can ever cost more.
            later_s = (labels.host_s[leader] - labels.host_s[rest]).max(axis=1, initial=0)
            later_s = np.maximum(later_s, steady_s[leader] - steady_s[rest])
            later_s += np.maximum(tail_s[leader] - tail_s[rest], 0)
            beaten = labels.fill_s[leader] + later_s <= labels.fill_s[rest] * (1 + 1e-12)
            beaten &= labels.owed_s[leader] <= labels.owed_s[rest]
            rest = rest[~(beaten & (labels.pool_bytes[leader] <= labels.pool_bytes[rest]).all(axis=1))]
        return np.concatenate([*kept, rest])
