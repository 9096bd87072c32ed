"""Lower bounds on what the inner levels of a fold cost, given the layers and devices that the outer ones leave.

The sharp one is the *reach*: how far from each cut the inner levels can get, if no device's steady term may pass a
limit. It ignores links and most overheads, so more layers never cost less, and the furthest cut says it all.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.schedule.topology import Floats, Ints
from planner.solve.fold_costs import FoldCosts
from planner.solve.folds import Fold

_ROUNDING = 1 + 1e-9


class _Running(NamedTuple):
    """Sums over the layers before each cut, which no stage's own figures are below."""

    seconds: Floats
    nbytes: Floats


class _Rest(NamedTuple):
    """For one level, running sums `[set, cut]` of what the devices outside the set need at least."""

    steady_s: Floats
    fill_s: Floats
    priced_fill_s: Floats
    """A higher fill, which counts that quick devices cannot take everything. The refund comes off it."""
    refund: Floats
    """`[set]`, as a part of the largest steady term."""


class FoldBounds:
    """The bounds for one fold at one micro-batch size."""

    def __init__(self, costs: FoldCosts, fold: Fold) -> None:
        self.costs, self.fold = costs, fold
        problem, formula = costs.problem, costs.formula
        tables = np.array([problem.setting.tables.work(machine.kind, formula.size) for machine in costs.machines])
        self._forward_s, self._layer_s = tables[:, 0], tables[:, 0] + tables[:, 1]
        self._call_s = 2 * tables[:, 6, 0]
        self._speeds = np.array([problem.speed(machine.name, costs.microbatch_size) for machine in costs.machines])
        self._own_bytes = self._unshared_bytes()
        saved = (problem.setting.tables.saved_bytes(machine.kind, formula.size) for machine in costs.machines)
        self._saved_bytes = [own * (formula.count > 1) for own in saved]
        self._rests: dict[int, _Rest] = {}
        self._runnings: dict[tuple[int, int, bool], _Running] = {}
        self._reaches: dict[float, list[Ints]] = {}
        """The furthest cuts within reach: by the limit, for each level, `[set, cut]`."""
        apart = ~np.eye(len(costs.machines), dtype=bool)
        self._link_s = float((costs.link_s + costs.link_byte_s * costs.crossing_bytes[1:-1].min())[apart].min())
        self.limit_s = math.inf
        """The highest steady term that is still of interest."""
        self.effort = 0
        """The array elements that it has gone through."""

    def _unshared_bytes(self) -> Floats:
        profile = self.costs.problem.profile
        weights, frozen = self.costs.problem.setting.tables.layers[:2].copy()
        trainable = weights - frozen
        for weight in profile.shared_weights:
            weights[list(set(weight.layers))] -= weight.bytes
            trainable[list(set(weight.layers))] -= weight.bytes
        # A step's only backward makes its gradients in the room of its activations.
        copies = profile.optimizer_state_ratio + (self.costs.formula.count > 1)
        kept = 1 - max((each.share for each in profile.offloaded.values()), default=0)
        return (np.maximum(weights, 0) + np.maximum(trainable, 0) * copies) * kept

    def _at_cuts(self, values: Floats) -> Floats:
        running = np.cumsum(values, axis=-1)
        return np.concatenate([np.zeros_like(running[..., :1]), running], axis=-1)[..., self.costs.problem.cuts]

    def _rest(self, level: int) -> _Rest:
        if level not in self._rests:
            free, others = self.costs.orders.free[level], self.costs.turns - 1
            part = self.costs.formula.least_fill(1 + (level < self.fold.returning), self.fold.stages)
            quickest = np.sort(self._speeds * free, axis=1)[:, level - self.fold.devices :]
            prices = np.maximum(self._speeds / quickest[:, :1] - 1, 0) * free
            paid = part * np.sort(prices, axis=1)[:, level - self.fold.devices :].sum(axis=1)
            scale = np.minimum(others / np.maximum(paid, 1e-300), 1)

            def least(factors: Floats) -> Floats:
                return self._at_cuts(np.where(free[..., None], factors[..., None] * self._layer_s, np.inf).min(axis=1))

            self._rests[level] = _Rest(
                least(self._speeds * others / quickest.sum(axis=1, keepdims=True)),
                least(np.full(free.shape, part)),
                least(part * (1 + prices * scale[:, None])),
                paid * scale / max(others, 1e-300),
            )
        return self._rests[level]

    def least(
        self, level: int, taken: Ints, start: Ints, end: Ints, steady_s: Floats, linked: bool = False
    ) -> tuple[Floats, Floats]:
        """Raise the steady terms to what the levels from here on force, and give a fill that goes with them.

        `linked` says that the links between this level and the outer ones are already paid for.
        """
        if level == self.fold.devices:
            return steady_s, np.zeros(len(steady_s))
        rest = self._rest(level)
        fluid_s, fill_s, priced_s = (running[taken, end] - running[taken, start] for running in rest[:3])
        steady_s = np.maximum(steady_s, fluid_s / _ROUNDING)
        for limit_s, reach in self._reaches.items():
            steady_s = np.where(reach[level][taken, start] < end, np.maximum(steady_s, limit_s), steady_s)
        fill_s = np.maximum(fill_s, priced_s - rest.refund[taken] * np.minimum(steady_s, 1e300))
        return steady_s, fill_s + self._links_s(max(level + linked, 1))

    def have_room(self, level: int, taken: Ints, start: Ints, end: Ints) -> NDArray[np.bool_]:
        """Whether the levels from here on could hold the weights that are left, with their gradients and state."""
        if level == self.fold.devices:
            return np.ones(len(taken), dtype=bool)
        caps = np.where(self.costs.orders.free[level], [each.memory_bytes for each in self.costs.machines], 0)
        room_bytes = np.sort(caps, axis=1)[:, level - self.fold.devices :].sum(axis=1)
        return self.costs.least_bytes[self.costs.range_of[start, end]] <= room_bytes[taken] * _ROUNDING

    def _links_s(self, first: int) -> float:
        """The least fill of the links that join the levels from `first` on to those outside them."""
        return sum(self._link_s * (1 + self.fold.leaves(level)) for level in range(first, self.fold.devices))

    def root_s(self) -> float:
        """A lower bound on the value of every plan of this shape."""
        first, last = np.zeros(1, dtype=np.int64), np.array([self.costs.last])
        return float(np.add(*self.least(0, first, first, last, np.zeros(1)))[0])

    def restrict(self, cutoff_s: float) -> bool:
        """Find the reach under the highest steady term that a plan below the cutoff can have. False if none can."""
        rest, room_s = self._rest(0), cutoff_s - self._links_s(1)
        limit_s = room_s - rest.fill_s[0, -1]
        if rest.refund[0] < 0.99:
            limit_s = min(limit_s, (room_s - rest.priced_fill_s[0, -1]) / (1 - rest.refund[0]))
        if not limit_s >= 0:
            return False
        if not self._reaches or limit_s < self.limit_s:
            self.limit_s = float(limit_s)
            self._reaches = {other_s: reach for other_s, reach in self._reaches.items() if other_s < limit_s}
            self._reaches[self.limit_s] = self._reach(self.limit_s)
        return self._reaches_end(self.limit_s)

    def sharpen(self, rounds: int) -> None:
        """Bisect for the least limit under which the fold reaches the last layer. Each try sharpens `least`."""
        for _ in range(rounds):
            short = [limit_s for limit_s in self._reaches if not self._reaches_end(limit_s)]
            low_s = max([self._rest(0).steady_s[0, -1], *short])
            if (high_s := self.tightest_s()) > low_s * _ROUNDING:
                middle_s = min((low_s + high_s) / 2, 1.5 * low_s or math.inf)
                self._reaches[middle_s] = self._reach(middle_s)

    def _reaches_end(self, limit_s: float) -> bool:
        return bool(self._reaches[limit_s][0][0, 0] == self.costs.last)

    def tightest_s(self) -> float:
        """The lowest limit tried under which the fold reaches the last layer."""
        return min(filter(self._reaches_end, self._reaches), default=self.limit_s)

    def furthest(self, level: int, limit_s: float) -> Ints:
        """`[set, cut]`: the last cut that the levels from this one on can reach, under a limit that was tried."""
        return self._reaches[limit_s][level]

    def budget_s(self, level: int, device: int, limit_s: float) -> float:
        """The most that a device's layers may take for one micro-batch, under a limit on its steady term."""
        own = 1 + (level < self.fold.returning)
        turns = self.costs.turns - self.costs.formula.least_fill(own, self.fold.stages)
        return max(limit_s * _ROUNDING / turns - own * self._call_s[device], 0) if turns > 1e-9 else math.inf

    def running(self, device: int, window: int, recompute: bool) -> _Running:
        """The running sums of a device's time and memory, in a stage with so many in flight."""
        key = device, 0 if recompute else window, recompute
        if key not in self._runnings:
            seconds = self._layer_s[device] + self._forward_s[device] * recompute
            nbytes = self._own_bytes + key[1] * self._saved_bytes[device]
            self._runnings[key] = _Running(self._at_cuts(seconds), self._at_cuts(nbytes))
        return self._runnings[key]

    def _reach(self, limit_s: float) -> list[Ints]:
        orders, cuts = self.costs.orders, np.arange(self.costs.last + 1)
        reach = [np.tile(cuts, (len(orders.free[self.fold.devices]), 1))]
        for level in reversed(range(self.fold.devices)):
            after = orders.after[level]
            best = np.tile(cuts, (len(after), 1))
            for device in np.flatnonzero((after >= 0).any(axis=0)).tolist():
                rows = np.flatnonzero(after[:, device] >= 0)
                windows, budget_s = self.costs.windows(self.fold, level), self.budget_s(level, device, limit_s)
                for flags in itertools.product(self.costs.problem.recomputes, repeat=len(windows)):
                    sums = [self.running(device, *pair) for pair in zip(windows, flags, strict=True)]
                    found, short = self._extend(reach[-1][after[rows, device]], device, sums, budget_s)
                    best[rows] = np.maximum(best[rows], found)
                    if not short and not any(flags):
                        break
            reach.append(best)
        return reach[::-1]

    def _extend(self, inner: Ints, device: int, sums: list[_Running], budget_s: float) -> tuple[Ints, bool]:
        """The reach with one more device round the inner ones, and whether its memory cut that short."""
        out, back, cap = sums[0], sums[-1], self.costs.machines[device].memory_bytes * _ROUNDING
        in_time = np.searchsorted(out.seconds, out.seconds + budget_s, side="right") - 1
        ends = np.minimum(in_time, np.searchsorted(out.nbytes, out.nbytes + cap, side="right") - 1)
        short = bool((ends < in_time).any())
        if len(sums) == 1:
            return inner[:, ends], short
        starts = np.arange(len(ends))[:, None]
        middle = np.minimum(starts + np.arange((ends - starts[:, 0]).max() + 1), ends[:, None])
        resumed = inner[:, middle]
        left_s = np.maximum(budget_s - (out.seconds[middle] - out.seconds[starts]), 0)
        found = np.searchsorted(back.seconds, back.seconds[resumed] + left_s, side="right") - 1
        self.effort += resumed.size
        if cap < out.nbytes[-1] + back.nbytes[-1]:
            allowed = back.nbytes[resumed] + np.maximum(cap - (out.nbytes[middle] - out.nbytes[starts]), 0)
            if (over := back.nbytes[found] > allowed).any():
                found[over], short = np.searchsorted(back.nbytes, allowed[over], side="right") - 1, True
        return found.max(axis=2), short
