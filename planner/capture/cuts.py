"""Finds the safe and cheap cuts of a body, and makes stages of the pieces."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from planner.capture.divide import Division
from planner.program.graph import Graph, Node, free_names
from planner.program.model import Program, Stage

_FEW = 16
"""Up to so many cuts, all are offered, cheap or not."""
_NEAR = 4
_DEAR = 1.5


@dataclass(frozen=True)
class Cut:
    """A place where a chain may be cut."""

    position: int
    """The number of the chain's nodes before it."""
    anchor: str
    """The first use of a parameter after it, as `name#count`. Unlike a position, it is the same in every capture."""


class Chain:
    """The nodes of a body that run on one stage each, in order. `symbols` give the sizes that cuts are priced at."""

    def __init__(
        self,
        division: Division,
        symbols: dict[str, int],
        shards: Collection[str] = (),
        with_logits: Chain | None = None,
    ) -> None:
        """A cut is offered before each use of the `shards`. `with_logits` has more nodes, for more results."""
        self.division, self.trace, self._shards, self.with_logits = division, division.trace, shards, with_logits
        self.nodes = [node for node in division.body if node.name not in division.rebuilt]
        self._rebuilt = {node.name: node for node in division.body if node.name in division.rebuilt}
        self._order = {node.name: index for index, node in enumerate(self.trace.nodes)}
        self._made = {node.name: index for index, node in enumerate(self.nodes)}
        self._last_read = {name: index for index, node in enumerate(self.nodes) for name in node.reads}
        self._last_write = {s: i for i, node in enumerate(self.nodes) for s in self.trace.writes.get(node.name, ())}
        self._result_at = {name: self._finished_at(name) for name in division.program.results}
        for name, index in self._result_at.items():
            self._last_read[name] = max(index, self._last_read.get(name, 0))
        self._crossing: list[list[str]] = [[] for _ in range(len(self.nodes) + 1)]
        for name, index in self._made.items():
            for position in range(index + 1, self._last_read.get(name, index) + 1):
                self._crossing[position].append(name)
        self._slots = self._best_cuts(symbols)
        self.cuts = self._cheap(symbols)

    @property
    def anchors(self) -> list[str]:
        """Each use of a parameter, in order."""
        return list(self._slots)

    def _finished_at(self, name: str) -> int:
        writes = [self._last_write.get(storage, 0) for storage in self.trace.values[name].storages]
        return max([self._made.get(name, max(len(self.nodes) - 1, 0)), *writes])

    def _unsafe(self) -> set[int]:
        values = self.trace.values
        unsafe = set()
        for position, names in enumerate(self._crossing):
            # A view and its base arrive as two tensors, and a later write would reach only one of them.
            shared = Counter(storage for name in names for storage in values[name].storages)
            parted = any(count > 1 and self._last_write.get(s, -1) >= position for s, count in shared.items())
            # A layer cannot be profiled alone if only the data tells the size of what it receives.
            unknown = any(values[name].ragged for name in names)
            if parted or unknown or any(values[name].parts for name in names):
                unsafe.add(position)
        for name in self.trace.weights:
            storages = values[name].storages
            if storages & self._last_write.keys():  # A buffer that changes must live in one place.
                uses = [i for i, n in enumerate(self.nodes) if any(values[r].storages & storages for r in n.reads)]
                unsafe.update(range(uses[0] + 1, max(uses[-1], self._result_at.get(name, 0)) + 1))
        return unsafe

    def _cost(self, position: int, symbols: dict[str, int]) -> int:
        return sum(self.trace.values[name].nbytes(symbols) for name in self._crossing[position])

    def _best_cuts(self, symbols: dict[str, int]) -> dict[str, int | None]:
        """For each use of a parameter, the best safe cut between the previous use and it."""
        unsafe = self._unsafe()
        slots: dict[str, int | None] = {}
        counts: Counter[str] = Counter()
        previous = None

        def rank(position: int) -> tuple[int, int]:
            around = [self.nodes[index].module.split(".") for index in (position - 1, position)]
            return self._cost(position, symbols), len(os.path.commonprefix(around))

        for index, node in enumerate(self.nodes):
            keys = [self.trace.weights[name] for name in node.reads if name in self.trace.parameters]
            if not keys:
                continue
            counts[keys[0]] += 1
            best: int | None = 0
            if previous is not None:
                between = range(index, previous, -1)
                owner = keys[0].rpartition(".")[0]
                inside = bool(owner) and all(self.nodes[i].module == owner for i in range(previous, index + 1))
                # The weight and the bias of one module stay together, unless it is called again.
                apart = not inside or counts[keys[0]] > 1 or keys[0] in self._shards
                safe = [p for p in between if p not in unsafe] if apart else []
                best = min(safe, key=rank, default=None)
            slots[f"{keys[0]}#{counts[keys[0]]}"] = best
            previous = index
        return slots

    def _cheap(self, symbols: dict[str, int]) -> list[Cut]:
        """Leave out a cut that has a much cheaper one nearby on both sides."""
        cuts = [Cut(position, anchor) for anchor, position in self._slots.items() if position]
        if len(cuts) <= _FEW:
            return cuts
        costs = [self._cost(cut.position, symbols) for cut in cuts]
        return [
            cut
            for i, cut in enumerate(cuts)
            if cut.anchor.rpartition("#")[0] in self._shards
            or costs[i]
            <= _DEAR * max(min(costs[max(i - _NEAR, 0) : i] or [costs[i]]), min(costs[i + 1 : i + 1 + _NEAR] or [0]))
        ]

    def keep_cheapest(self, symbols: dict[str, int]) -> None:
        """Offer only the cuts that are about as cheap as any, since this chain is a small part of a longer one."""
        costs = [self._cost(cut.position, symbols) for cut in self.cuts]
        self.cuts = [cut for cut, cost in zip(self.cuts, costs, strict=True) if cost <= _DEAR * min(costs)]

    def positions(self, anchors: Sequence[str | None]) -> list[int]:
        """Where the cuts of another capture fall in this one. One that it lacks falls together with the next."""
        safe: dict[str | None, int] = {}
        position = len(self.nodes)
        for anchor, best in reversed(self._slots.items()):
            safe[anchor] = position = position if best is None else best
        positions = [len(self.nodes)]
        for wanted in reversed(anchors):
            positions.append(min(safe.get(wanted, positions[-1]), positions[-1]))
        return positions[:0:-1]

    def stage(self, start: int, end: int, *, last: bool) -> Stage:
        """Make a stage of the nodes from `start` up to `end`."""
        trace = self.trace
        own = self.nodes[start:end]
        needs = [name for node in own for name in trace.needs[node.name] if name in self._rebuilt]
        rebuilt = [self._rebuilt[name] for name in trace.ancestors(needs, self._rebuilt) if name in self._rebuilt]
        nodes = tuple(sorted([*own, *rebuilt], key=lambda node: self._order[node.name]))
        receives, sends = tuple(self._crossing[start]), tuple(self._crossing[end])
        results = tuple(n for n, at in self._result_at.items() if start <= at < end or (last and not self.nodes))
        outputs = tuple(dict.fromkeys([*sends, *results]))
        free = [name for name in free_names(nodes, outputs) if name not in receives]
        written = frozenset().union(*(trace.writes.get(node.name, ()) for node in own))
        weights = {name: trace.weights[name] for name in free if name in trace.weights}
        return Stage(
            graph=Graph(nodes=nodes, outputs=outputs),
            weights=weights,
            constants=tuple(name for name in free if name in trace.constants),
            feeds=tuple(name for name in free if name not in trace.weights and name not in trace.constants),
            receives=receives,
            sends=sends,
            results=results,
            overwrites=tuple(name for name in (*receives, *weights) if trace.values[name].storages & written),
            once=tuple(
                name for name in weights if trace.values[name].storages & written and name not in trace.statistics
            ),
            differentiable=tuple(
                n for n in (*receives, *free) if n in self.division.differentiable and n not in weights
            ),
        )

    def program(self, positions: Sequence[int]) -> Program:
        """Cut at these positions. A stage may be empty, and then passes values on."""
        bounds = pairwise([0, *positions, len(self.nodes)])
        stages = tuple(
            self.stage(start, end, last=index == len(positions)) for index, (start, end) in enumerate(bounds)
        )
        if self.with_logits:
            full = self.with_logits.program(self.positions_with_logits(positions)).stages
            stages = tuple(own.model_copy(update={"with_logits": its}) for own, its in zip(stages, full, strict=True))
        fields = {field: getattr((self.with_logits or self).division.program, field) for field in Program.model_fields}
        return Program(**fields | {"stages": stages})

    def positions_with_logits(self, positions: Sequence[int]) -> list[int]:
        """The same cuts in `with_logits`. Its further nodes stay with those before them."""
        assert self.with_logits is not None
        made, end = self.with_logits._made, len(self.with_logits.nodes)
        return [made[self.nodes[position].name] if position < len(self.nodes) else end for position in positions]

    def layer_names(self) -> list[str]:
        """Name each layer by the deepest module that holds all its parameters, or else by the first and the last."""
        bounds = [0, *(cut.position for cut in self.cuts), len(self.nodes)]
        owners = [self._owners(self.nodes[start:end]) for start, end in pairwise(bounds)]
        users = Counter(path for own in owners for path in {tuple(o[:i]) for o in own for i in range(len(o) + 1)})
        names: list[str] = []
        seen: Counter[str] = Counter()
        for own in owners:
            common = list(os.path.commonprefix(own))
            name = ".".join(common) or "model"
            if users[tuple(common)] > 1 and len({tuple(path) for path in own}) > 1:
                ends = [".".join(path[len(common) : len(common) + 2]) for path in (own[0], own[-1])]
                name = ".".join([*common, "..".join(filter(None, ends))])
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        return names

    def _owners(self, nodes: Sequence[Node]) -> list[list[str]]:
        """The path of the module of each parameter in use. A tied weight goes by the module that uses it."""
        return [
            (node.module or self.trace.weights[name]).split(".")
            for node in nodes
            for name in node.reads
            if name in self.trace.parameters
        ] or [[]]
