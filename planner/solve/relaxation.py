"""Shortest paths in which devices may be used any number of times, at a price.

For any prices, such a path gives a lower bound on every plan: the Lagrangian of the arc flow.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from planner.schedule.topology import Floats, Ints
from planner.solve.graph import StageGraph
from planner.solve.period import TargetPeriod

MOST_TYPES = 40
MOST_CELLS = 1_500_000
"""Arcs times depths in one pass."""


class Limits(NamedTuple):
    """The largest steady and tail terms of a path.

    A path is charged a finite limit in full. Of a term without one it is charged the mean, with weights by speed.
    """

    steady_s: float = np.inf
    tail_s: float = np.inf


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


class Distances(NamedTuple):
    """The cheapest way to run all layers before a cut, given the depth of what follows."""

    ending: Floats
    """`[cut, group, depth]`: with a stage of this group that ends at the cut."""
    before: Floats
    """`[cut, type, depth]`: up to and with the link into a stage of this type that starts at the cut."""
    prices: Floats
    """Of a unit of each class; and last of a stage, where their count is fixed."""
    arc_s: Floats
    bound_s: float


class Relaxation:
    """The paths of a graph that keep to some limits."""

    def __init__(self, graph: StageGraph, links: Links, limits: Limits) -> None:
        """In a periodic graph the limit sets a target period, and slow links add to the depth. That gives no bound."""
        classes, stages = graph.problem.classes, graph.problem.options.stages
        self.graph, self.links, self.limits, self.free = graph, links, limits, np.isinf(limits)
        self.charged_s = np.where(self.free, 0, limits)
        self.target = target = TargetPeriod(limits.steady_s, graph.periods) if graph.periodic else None
        self.supply = np.append(classes.counts, stages or 0)
        """What has a price: the units of each class, and the stages."""
        self.uses = np.column_stack([graph.uses, np.full(len(graph.uses), bool(stages))])
        self.weights = classes.speeds / (classes.speeds @ classes.counts)
        self.index = np.flatnonzero((graph.arcs.steady_s <= limits.steady_s) & (graph.arcs.tail_s <= limits.tail_s))
        """Into the graph's arcs."""
        self.arcs = arcs_ = graph.arcs.take(self.index)
        self._weights = (graph.uses @ self.weights)[arcs_.group]
        self._cost_s = arcs_.fill_s + self._weights * (self.free @ np.array([arcs_.steady_s, arcs_.tail_s]))
        groups = len(graph.uses)
        self.offsets = np.searchsorted(arcs_.end * groups + arcs_.group, np.arange((graph.last + 1) * groups + 1))
        """Where the arcs of each end and group begin."""
        self._link_fill_s = np.where(links.steady_s <= limits.steady_s, links.fill_s, np.inf)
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

    def price(self, prices: Floats) -> Distances:
        """Find the shortest paths at these prices, and the lower bound that they give."""
        arc_s = self._cost_s + (self.uses @ prices)[self.arcs.group]
        ending, before = self._walk(arc_s, self._link_fill_s)
        rest_s = self.charged_s.sum() - prices @ self.supply
        return Distances(ending, before, prices, arc_s, float(ending[-1, :, 0].min(initial=np.inf) + rest_s))

    def least_load(self) -> tuple[Floats, Floats]:
        """Find `ending` and `before` as in `Distances`, for the sum of steady terms with weights by speed."""
        return self._walk(self._weights * self.arcs.steady_s, np.where(np.isinf(self._link_fill_s), np.inf, 0))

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

    def demand(self, distances: Distances) -> Floats:
        """What the cheapest path takes of each thing that has a price."""
        graph, types, groups = self.graph, self.links.type, len(self.graph.uses)
        cells = np.append(distances.before.ravel(), np.inf)
        cut, depth, group = graph.last, 0, int(distances.ending[-1, :, 0].argmin())
        demand = np.zeros(len(self.supply))
        while True:
            low, high = self.offsets[cut * groups + group : cut * groups + group + 2]
            arc = int(low + (cells[self._source[low:high, depth]] + distances.arc_s[low:high]).argmin())
            demand += self.uses[group]
            cut, depth, later = self.arcs.start[arc], self._source[arc, depth] % self.depths, types[group]
            if not cut:
                return demand
            deeper = np.minimum(depth + self._extra[cut, types, later], self.depths - 1)
            group = int(
                (distances.ending[cut, np.arange(groups), deeper] + self._link_fill_s[cut, types, later]).argmin()
            )
            depth = deeper[group]
