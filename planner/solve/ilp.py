"""The integer program: an arc flow. Names and row numbers are those of `docs/solver.md`."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from planner.cost.objective import crossing_part
from planner.schedule.topology import Ints
from planner.solve.backends import Model, solve_model
from planner.solve.graph import Path, StageGraph
from planner.solve.relaxation import Box

MOST_VARIABLES = 30_000

Node = tuple[int, int]
"""A cut, and the devices after it. The second is always 0 where no memory depends on it."""
Coefficients = dict[int, float]


class IlpResult(NamedTuple):
    """The best path found, if any, and a lower bound on all plans made of the given arcs."""

    path: Path | None
    bound_s: float
    finished: bool


def solve_ilp(graph: StageGraph, arcs: Ints, box: Box, scale_s: float, seconds: float, hint: Path = ()) -> IlpResult:
    """Find the best plan made of these arcs. A model that would be too large is given up at once, with no bound."""
    flow = _ArcFlow(graph, arcs, box, scale_s or 1.0)
    if not flow.build():
        return IlpResult(None, -np.inf, False)
    flow.suggest(hint)
    values, bound, finished = solve_model(flow.model, graph.problem.options.solver, seconds)
    path = None if values is None else tuple(sorted(arc for (arc, _), x in flow.x.items() if values[x] > 0.5))
    return IlpResult(path, bound * flow.scale_s, finished)


class _ArcFlow:
    def __init__(self, graph: StageGraph, arcs: Ints, box: Box, scale_s: float) -> None:
        self.graph, self.arcs, self.box, self.scale_s = graph, arcs, box, scale_s
        self.layered = bool(len(graph.pool_caps)) or bool((graph.arcs.deepest[arcs] < graph.depth).any())
        self.model = Model()
        self.T = self.model.variable(1, lower=box.least_steady_s / scale_s)
        self.U = self.model.variable(1, lower=box.least_tail_s / scale_s)
        self.x: dict[tuple[int, int], int] = {}
        """The variable for an arc and its depth."""
        self.y: dict[tuple[Node, int, int], int] = {}
        """The variable for a node, the group before it and the group after."""
        self.ending: dict[Node, dict[int, Coefficients]] = defaultdict(lambda: defaultdict(dict))
        self.starting: dict[Node, dict[int, Coefficients]] = defaultdict(lambda: defaultdict(dict))

    def build(self) -> bool:
        if not (len(self.arcs) <= MOST_VARIABLES and self._stages() and self._links()):
            return False
        self._flow()
        arc, depth = np.array(list(self.x), dtype=np.int64).reshape(-1, 2).T
        x = np.array(list(self.x.values()), dtype=np.int64)
        self._devices(x, arc)
        self._largest(x, arc)
        self._interfaces()
        for used, cap in zip(self.graph.pool_use(arc, depth).T, self.graph.pool_caps, strict=True):
            self.model.require(_terms(x, used / cap), upper=1)  # (8)
        self._ties(x, arc)
        return True

    def _stages(self) -> bool:
        graph, table = self.graph, self.graph.arcs
        depths: dict[int, set[int]] = defaultdict(set, {graph.last: {0}})
        for arc in self.arcs[::-1].tolist():
            start, end, group = int(table.start[arc]), int(table.end[arc]), int(table.group[arc])
            for below in sorted(depths[end]):
                depth = below + int(graph.widths[group]) * self.layered
                if depth <= table.deepest[arc]:
                    x = self.x[arc, depth] = self.model.variable(table.fill_s[arc] / self.scale_s, binary=True)
                    self.ending[end, below][group][x] = self.starting[start, depth][group][x] = 1
                    depths[start].add(depth)
            if len(self.x) > MOST_VARIABLES:
                return False
        return True

    def _links(self) -> bool:
        graph = self.graph
        for node, earlier in self.ending.items():
            nbytes = graph.crossing_bytes[node[0]]
            for g in earlier:
                for h in self.starting.get(node, ()):
                    fill_s = graph.link_s[g, h] + nbytes * graph.link_byte_s[g, h]
                    if fill_s < np.inf and nbytes * graph.link_steady_byte_s[g, h] <= self.box.most_steady_s:
                        self.y[node, g, h] = self.model.variable(fill_s / self.scale_s)
            if len(self.model.variables) > 2 * MOST_VARIABLES:
                return False
        return True

    def _flow(self) -> None:
        model, last = self.model, (self.graph.last, 0)
        model.require({x: 1 for terms in self.ending[last].values() for x in terms}, 1, 1)  # (1)
        for (node, g, h), y in self.y.items():
            self.ending[node][g][y] = self.starting[node][h][y] = -1
        for node, groups in (*self.ending.items(), *self.starting.items()):
            if node[0] not in (0, self.graph.last):
                for terms in groups.values():
                    model.require(terms, 0, 0)  # (2)

    def _devices(self, x: Ints, arc: Ints) -> None:
        problem = self.graph.problem
        for uses, count in zip(self.graph.uses[self.graph.arcs.group[arc]].T, problem.classes.counts, strict=True):
            self.model.require(_terms(x, uses), count if problem.options.use_all_devices else -np.inf, count)  # (3)
        if stages := problem.options.stages:
            self.model.require(_terms(x, np.ones(len(x))), stages, stages)  # (4)

    def _largest(self, x: Ints, arc: Ints) -> None:
        graph, model, arcs = self.graph, self.model, self.graph.arcs.take(arc)
        for largest, seconds in ((self.T, arcs.steady_s), (self.U, arcs.tail_s)):
            if seconds.any():
                for layer in np.unique(arcs.start):
                    covers = (arcs.start <= layer) & (layer < arcs.end)
                    model.require({**_terms(x, covers * seconds / self.scale_s), largest: -1}, upper=0)  # (5)
                for uses, count in zip(graph.uses[arcs.group].T, graph.problem.classes.counts, strict=True):
                    model.require({**_terms(x, uses * seconds / self.scale_s), largest: -count}, upper=0)  # (10)
        by_cut: dict[int, Coefficients] = defaultdict(lambda: {self.T: -1})
        for ((cut, _), g, h), y in self.y.items():
            by_cut[cut][y] = graph.crossing_bytes[cut] * graph.link_steady_byte_s[g, h] / self.scale_s
        for terms in by_cut.values():
            model.require(terms, upper=0)  # (6)

    def _interfaces(self) -> None:
        graph, y = self.graph, np.array(list(self.y.values()), dtype=np.int64)
        cut, g, h = np.array([(node[0], g, h) for node, g, h in self.y], dtype=np.int64).reshape(-1, 3).T
        for parts, rate in zip(graph.host_parts.T, graph.host_rates, strict=True):
            seconds = graph.crossing_bytes[cut] * rate * crossing_part(parts[g], parts[h])
            self.model.require({**_terms(y, seconds / self.scale_s), self.T: -1}, upper=0)  # (7)

    def _ties(self, x: Ints, arc: Ints) -> None:
        arcs = self.graph.arcs.take(arc)
        for tie in self.graph.ties:
            first, last = ((arcs.start <= layer) & (layer < arcs.end) for layer in (tie.first, tie.last))
            earlier, later = (
                {g: _terms(x, holds & (arcs.group == g)) for g in np.unique(arcs.group[holds])}
                for holds in (first & ~last, last & ~first)
            )
            for g in earlier:
                for h in later:
                    if np.isfinite(tie.extra_s[g, h]):
                        z = self.model.variable(tie.extra_s[g, h] / self.scale_s)
                        earlier[g][z] = later[h][z] = -1
            for terms in (*earlier.values(), *later.values()):
                self.model.require(terms, 0, 0)  # (9)

    def suggest(self, path: Path) -> None:
        widths = self.graph.widths[self.graph.arcs.group[list(path)]] * self.layered
        chosen = set(zip(path, np.cumsum(widths[::-1])[::-1].tolist(), strict=True))
        if chosen and chosen <= self.x.keys():
            self.model.hint = {x: float(key in chosen) for key, x in self.x.items()}


def _terms(variables: Ints, values: np.ndarray) -> Coefficients:
    return dict(zip(variables[values != 0].tolist(), values[values != 0].tolist(), strict=True))
