"""Shortest paths in which devices may be used any number of times, at a price.

For any prices, such a path gives a lower bound on every plan in a region: the Lagrangian of the arc flow.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.schedule.topology import Floats, Ints
from planner.solve.graph import StageGraph
from planner.solve.period import TargetPeriod

MOST_TYPES = 40
MOST_CELLS = 1_500_000
"""Arcs times depths in one pass."""


class Box(NamedTuple):
    """The plans whose largest steady and tail terms lie in these ranges."""

    least_steady_s: float = 0.0
    most_steady_s: float = np.inf
    least_tail_s: float = 0.0
    most_tail_s: float = np.inf


class Prices(NamedTuple):
    """Multipliers of the rows that a path ignores. `steady` and `tail` each sum to at most 1 over all units."""

    unit: Floats
    steady: Floats
    tail: Floats
    """For each class: of a unit, and of a second of its steady and tail terms."""
    pool: Floats
    """For each pool: of all its memory."""
    stage: Floats
    """One number, of a stage, where their count is fixed."""

    @classmethod
    def by_speed(cls, graph: StageGraph) -> Prices:
        """The prices at which all devices are equally good value if work can be divided freely among them."""
        classes = graph.problem.classes
        weights = classes.speeds / (classes.speeds @ classes.counts)
        return cls(np.zeros_like(weights), weights, weights, np.zeros(len(graph.pool_caps)), np.zeros(1))


class Links:
    """Links between types of groups. With few groups each is a type.

    With many, the groups that touch the same sites are one type, which has its members' best link.
    """

    def __init__(self, graph: StageGraph) -> None:
        classes, groups = graph.problem.classes, np.arange(len(graph.uses))
        touches = graph.uses @ classes.sites.T > 0
        alone = (graph.uses.sum(axis=1) == 1) & (len(classes.counts) <= MOST_TYPES) | (len(groups) <= MOST_TYPES)
        keys = np.column_stack([np.where(alone, groups, -1), touches])
        types, self.type = np.unique(keys, axis=0, return_inverse=True)
        self.count, self.type = len(types), self.type.ravel()
        self.order = np.argsort(self.type, kind="stable")
        self.starts = np.searchsorted(self.type[self.order], np.arange(self.count))
        usable = np.isfinite(graph.link_s)
        constant_s, byte_s, steady_byte_s = (
            self.least(self.least(np.where(usable, matrix, np.inf)).T).T
            for matrix in (graph.link_s, graph.link_byte_s, graph.link_steady_byte_s)
        )
        nbytes = graph.crossing_bytes[:, None, None]
        self.fill_s = constant_s + nbytes * np.nan_to_num(byte_s, posinf=0)
        self.steady_s = nbytes * np.nan_to_num(steady_byte_s, posinf=0)
        """`[cut, earlier type, later type]`."""

    def least(self, by_group: Floats) -> Floats:
        """The least row of each type."""
        if len(self.starts) == len(self.order):
            return by_group[self.order]
        return np.minimum.reduceat(by_group[self.order], self.starts)


@dataclass(frozen=True)
class Distances:
    """The cheapest way to run all layers before a cut, given the depth of what follows."""

    ending: Floats
    """`[cut, group, depth]`: with a stage of this group that ends at the cut."""
    before: Floats
    """`[cut, type, depth]`: up to and with the link into a stage of this type that starts at the cut."""
    arc_s: Floats
    bound_s: float


class Relaxation:
    """The paths of a box, over some of a graph's arcs."""

    def __init__(
        self, graph: StageGraph, links: Links, box: Box, arcs: Ints, target: TargetPeriod | None = None
    ) -> None:
        """With a `target` period, slow links add to the depth. That guides a search, and gives no bound."""
        table = graph.arcs
        self.graph, self.links, self.box, self.target = graph, links, box, target
        self.index = arcs[(table.steady_s[arcs] <= box.most_steady_s) & (table.tail_s[arcs] <= box.most_tail_s)]
        """Into the graph's arcs."""
        self.arcs = arcs_ = table.take(self.index)
        groups = len(graph.uses)
        self.offsets = np.searchsorted(arcs_.end * groups + arcs_.group, np.arange((graph.last + 1) * groups + 1))
        """Where the arcs of each end and group begin."""
        self.pool_parts = graph.pool_use(self.index, graph.widths[arcs_.group]) / graph.pool_caps
        """`[arc, pool]`: the least part that the arc takes, which is when no device follows it."""
        self._link_fill_s = np.where(links.steady_s <= box.most_steady_s, links.fill_s, np.inf)
        self.step, self.depths = self._depth_grid()
        reach = np.arange(self.depths)
        self._extra = (
            target.expected(links.fill_s) // self.step if target else np.zeros(links.fill_s.shape, dtype=np.int64)
        )
        """`[cut, earlier type, later type]`: the steps of depth that a link adds."""
        deeper = np.minimum(reach + graph.widths[arcs_.group, None] // self.step, self.depths - 1)
        self._source = (arcs_.start * links.count + links.type[arcs_.group])[:, None] * self.depths + deeper
        too_deep = reach * self.step + graph.widths[arcs_.group, None] > arcs_.deepest[:, None]
        self._source[too_deep] = -1
        self._slices = []
        for end in range(1, graph.last + 1):
            offsets = self.offsets[end * groups : (end + 1) * groups + 1]
            present = np.flatnonzero(offsets[1:] > offsets[:-1])
            if len(present):
                self._slices.append((end, slice(offsets[0], offsets[-1]), present, offsets[present] - offsets[0]))

    def _depth_grid(self) -> tuple[int, int]:
        """Depth is followed in steps, rounded down, as finely as time allows, and only if memory depends on it."""
        limited = self.arcs.deepest[self.arcs.deepest < self.graph.reach]
        if not len(limited):
            return 1, 1
        most = int(np.clip(MOST_CELLS // len(self.index), 2, 130 if self.target else 66))
        step = max(min(-(-(limited.max() + 1) // (most - 1)), self.graph.widths.max() // 4), 1)
        return int(step), int(min(limited.max() // step + 2, most))

    def depth_index(self, depth: Ints) -> Ints:
        """The cell of the depth grid that each depth falls in."""
        return np.minimum(depth // self.step, self.depths - 1)

    def price(self, prices: Prices) -> Distances:
        """Find the shortest paths at these prices, and the lower bound that they give."""
        graph, arcs, box, counts = self.graph, self.arcs, self.box, self.graph.problem.classes.counts
        arc_s = arcs.fill_s + (graph.uses @ prices.unit + prices.stage)[arcs.group]
        arc_s += (graph.uses @ prices.steady)[arcs.group] * arcs.steady_s
        arc_s += (graph.uses @ prices.tail)[arcs.group] * arcs.tail_s
        if prices.pool.any():
            arc_s += self.pool_parts @ prices.pool
        ending, before = self._walk(arc_s, self._link_fill_s)
        rest_s = box.least_steady_s * (1 - prices.steady @ counts) + box.least_tail_s * (1 - prices.tail @ counts)
        rest_s -= prices.unit @ counts + prices.pool.sum() + prices.stage[0] * (graph.problem.options.stages or 0)
        return Distances(ending, before, arc_s, float(ending[-1, :, 0].min(initial=np.inf) + rest_s))

    def least_load(self, weights: Floats) -> tuple[Floats, Floats]:
        """Find `ending` and `before` as in `Distances`, for the sum of steady terms with a weight for each class."""
        arc_s = (self.graph.uses @ weights)[self.arcs.group] * self.arcs.steady_s
        link_s = np.where(np.isinf(self._link_fill_s), np.inf, 0)
        return self._walk(arc_s, link_s)

    def _walk(self, arc_s: Floats, link_s: Floats) -> tuple[Floats, Floats]:
        cuts = self.graph.last + 1
        ending = np.full((cuts, len(self.graph.uses), self.depths), np.inf)
        # The extra cell stays infinite, for arcs that are too deep.
        cells = np.full(cuts * self.links.count * self.depths + 1, np.inf)
        before = cells[:-1].reshape(cuts, self.links.count, self.depths)
        before[0] = 0
        arc_s, link_s = arc_s[:, None], link_s[..., None]
        for end, part, present, starts in self._slices:
            ending[end, present] = np.minimum.reduceat(cells[self._source[part]] + arc_s[part], starts)
            least = self.links.least(ending[end])
            np.minimum.reduce(link_s[end] + self._across(least, end), out=before[end])
        return ending, before

    def _across(self, ending: Floats, cut: int) -> Floats:
        """From `[type, depth]` to `[type, later type, depth after the link]`."""
        if not self.target:
            return ending[:, None]
        deeper = np.minimum(self._extra[cut, ..., None] + np.arange(self.depths), self.depths - 1)
        return ending[np.arange(len(ending))[:, None, None], deeper]

    def shortest(self, distances: Distances) -> tuple[list[int], float]:
        """The cheapest path, from its last arc to its first, and the fill of its links."""
        graph, types, groups = self.graph, self.links.type, len(self.graph.uses)
        cells = np.append(distances.before.ravel(), np.inf)
        cut, depth, group = graph.last, 0, int(distances.ending[-1, :, 0].argmin())
        path, links_s = [], 0.0
        while True:
            low, high = self.offsets[cut * groups + group : cut * groups + group + 2]
            arc = int(low + (cells[self._source[low:high, depth]] + distances.arc_s[low:high]).argmin())
            path.append(arc)
            cut, depth, later = self.arcs.start[arc], self._source[arc, depth] % self.depths, types[group]
            if not cut:
                return path, links_s
            deeper = np.minimum(depth + self._extra[cut, types, later], self.depths - 1)
            group = int(
                (distances.ending[cut, np.arange(groups), deeper] + self._link_fill_s[cut, types, later]).argmin()
            )
            depth = deeper[group]
            links_s += self._link_fill_s[cut, types[group], later]

    def survivors(self, distances: Distances, cutoff_s: float) -> Ints:
        """The graph's arcs that lie on a path whose bound is below the cutoff."""
        arcs, types = self.arcs, self.links.type[self.arcs.group]
        starting = np.full(distances.before.shape[:2], np.inf)
        onward_s = np.full(len(self.index), np.inf)
        cell = arcs.start * self.links.count + types
        for end, part, _, _ in reversed(self._slices):
            after_s = (self._link_fill_s[end] + starting[end]).min(axis=1)[types[part]] if end < self.graph.last else 0
            onward_s[part] = distances.arc_s[part] + after_s
            np.minimum.at(starting.ravel(), cell[part], onward_s[part])
        through_s = np.append(distances.before.ravel(), np.inf)[self._source[:, 0]] + onward_s
        return self.index[through_s - distances.ending[-1, :, 0].min() + distances.bound_s < cutoff_s]
