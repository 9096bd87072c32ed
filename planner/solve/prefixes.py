"""Grows plans stage by stage, and drops each prefix that cannot be completed below a limit.

The linear relaxation mixes plans, so that on average no device waits for its first micro-batch and every memory has
room. A prefix has whole stages, and the rows hold for it one by one. Tables bound the rest, for each cut and *usage*: a
number with a digit for each device, which counts its stages so far. Where too many prefixes are left, the limit falls.
"""

from __future__ import annotations

import time
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.schedule.topology import Floats, Ints
from planner.solve.stage_bounds import StageBounds, StageTerms

CELLS, PAIRS, WIDTH = 40_000_000, 2_000_000, 40_000
"""The most stages times usages for the tables; and at each length, the most prefixes times stages, and prefixes."""
MEMORY_PRICES = (0, 0.1, 0.3)
DRAINED, FILLED, NESTED, WORK, LINKS = range(5)
"""The tables: both rows (7) as means over devices, weighted by speed; row (6); and the weighted work, and the links."""


class Prefixes(NamedTuple):
    """The first stages of plans, as the columns of a table."""

    path: Ints
    cut: Ints
    team: Ints
    usage: Ints
    bound_s: Floats
    ways_s: Floats
    """`[prefix, 2]`: E + F + B, and E + F."""
    widest_s: Floats
    """`[prefix, 3]`: the largest steady term, and those of one call's forwards and backwards."""
    until_s: Floats
    """`[prefix, 2, device]`: both rows (7)."""
    memory: Floats
    """`[prefix, 3, device]`: the bytes if nothing recomputes, the most that a second of that saves, and its seconds."""
    queues_s: Floats

    def take(self, which: Ints) -> Prefixes:
        """Select rows."""
        return Prefixes._make(column[which] for column in self)


def least_steps_s(bounds: StageBounds, stages: StageTerms, deadline: float) -> tuple[Floats, float]:
    """For each stage, a bound on the plans with it; and the limit below which all plans were seen.

    Of plans that differ only by like devices, the bounds hold for the one that uses those in the cluster's order.
    """
    least_s = np.maximum.reduce([stages.own_s, *(_poured_s(bounds, stages, price) for price in MEMORY_PRICES)])
    limit_s, stack, effort = bounds.cutoff_s, bounds.stack, bounds.problem.patience
    devices, shape = len(bounds.machines), (bounds.layers, len(bounds.teams), bounds.layers + 1)
    order = np.flatnonzero(least_s < limit_s)
    order = order[np.argsort(least_s[order], kind="stable")]
    keys = np.ravel_multi_index((stages.start[order], stages.team[order], stages.end[order]), shape)
    fresh = np.sort(np.unique(keys, return_index=True)[1])
    cells = (stack + 1.0) ** (devices - bounds.uses.sum(axis=0))[stages.team[order[fresh]]] * stack + 100
    limit_s = _limit_s(least_s[order[fresh]], cells, CELLS * effort, limit_s)
    order, keys = (each[least_s[order] < limit_s] for each in (order, keys))
    if not len(order) or limit_s == np.inf or (stack + 1) ** devices * bounds.layers > CELLS / 20:
        return least_s, least_s.min(initial=limit_s)
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    # The arcs that differ only in recomputation make one stage. Its row repeats the last of them.
    places = (counts.cumsum() - counts)[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    arcs = order[np.argsort(inverse, kind="stable")][places]
    growth = _Growth(bounds, stages._replace(own_s=least_s).take(arcs.T), limit_s)
    found_s, raised_s = growth.run(PAIRS * effort, WIDTH * effort, deadline), np.full(len(least_s), np.inf)
    raised_s[order] = found_s[inverse]
    return np.maximum(least_s, np.minimum(raised_s, growth.limit_s)), growth.limit_s


def _poured_s(bounds: StageBounds, stages: StageTerms, price: float) -> Floats:
    """The shortest path through each stage, where a stage costs its part of the devices' mean load, and memory."""
    costs_s = stages.load_s * (bounds.speeds @ bounds.uses / bounds.speeds.sum())[stages.team]
    price_s = price * min(bounds.problem.fluid_s(bounds.microbatch_size), 1e30)
    costs_s += stages.nbytes * bounds.uses.sum(axis=0)[stages.team] * (price_s / bounds.caps.sum())
    best_s, (before_s, after_s) = np.full((bounds.layers + 1,) * 2, np.inf), np.zeros((2, bounds.layers + 1))
    np.minimum.at(best_s, (stages.start, stages.end), costs_s)
    for cut in range(1, len(best_s)):
        before_s[cut] = (before_s[:cut] + best_s[:cut, cut]).min()
        after_s[~cut] = (after_s[-cut:] + best_s[~cut, -cut:]).min()
    return before_s[stages.start] + costs_s + after_s[stages.end] - price_s


def _limit_s(bounds_s: Floats, costs: Floats, most: float, limit_s: float) -> float:
    """The highest limit at which the items below it cost no more than `most`."""
    if costs.sum() <= most:
        return limit_s
    order = np.argsort(bounds_s)
    return min(limit_s, bounds_s[order[costs[order].cumsum() > most]].min(initial=limit_s))


class _Growth:
    """The search for one limit."""

    def __init__(self, bounds: StageBounds, each: StageTerms, limit_s: float) -> None:
        """Each column is `[range of recomputed layers, stage]`. The stages are sorted by start, team and end."""
        self.bounds, self.limit_s, uses, stack = bounds, limit_s, bounds.uses.T, bounds.stack
        self.stages = stages = StageTerms._make(column.min(axis=0) for column in each)
        self.ways_s = np.column_stack([stages.forward_s + stages.backward_s, stages.forward_s])
        self.loads_s = np.column_stack([stages.drain_s, stages.busy_s])
        own_s = each.drain_s - each.again_s, each.busy_s - each.again_s, each.again_s, each.backward_s, each.steady_s
        cycled_s = each.cycled_s - bounds.around_s[each.start]
        self.terms = np.array([*own_s, each.waiting_s, each.middle_s, cycled_s, each.cycles, each.own_s])
        self.widths, self.device = uses.sum(axis=1), uses.argmax(axis=1)
        self.weights = bounds.speeds / bounds.speeds.sum()
        self.holding = bounds.holding(self.device[stages.team], stages.start, stages.end)
        self.offsets = np.searchsorted(stages.start, np.arange(bounds.layers + 2))

        powers = (stack + 1) ** np.arange(len(self.weights))
        digits = np.arange(powers[-1] * (stack + 1))[:, None] // powers % (stack + 1)
        self.open, self.unused = (digits < stack) * self.weights, (digits == 0) @ self.weights
        lone, self.team_weights = self.widths == 1, uses @ self.weights
        taken = np.where(lone, digits[:, self.device] == stack, digits @ uses.T > 0)
        self.next = np.where(taken, -1, np.arange(len(digits))[:, None] + uses @ powers * np.where(lone, 1, stack))
        """`[usage, team]`: the usage with one more stage, or -1."""
        links = np.where(bounds.neighbours, [bounds.latency_s, bounds.byte_s], np.inf)
        for _ in range(2):
            links = np.where(uses[:, :, None], links[:, None], np.inf).min(axis=2).swapaxes(1, 2)
        self.latency_s, self.byte_s = np.pad([links[0], np.nan_to_num(links[1], posinf=0)], ((0, 0), (0, 1), (0, 1)))
        """`[team, team]`. The team -1 stands before the first stage."""
        self.shared_byte_s = np.pad(bounds.shared_byte_s(), (0, 1))
        hosts = [byte_s for queue, byte_s in bounds.queues.items() if "link" not in str(queue)]
        self.queue_s = np.moveaxis(np.unique(hosts, axis=0), 0, 2) * bounds.problem.profile.rows_per_step
        for units in bounds.problem.classes.units:
            twins = digits[:, [bounds.problem.devices.index(unit[0]) for unit in units]] > 0
            unordered = np.append((twins[:, 1:] > twins[:, :-1]).any(axis=1), True)
            self.next[unordered[self.next] | unordered[:-1, None]] = -1
        self.tables = np.full((5, bounds.layers + 1, len(digits) + 1), np.inf)
        self.tables[:, -1, :-1] = np.where(digits.all(axis=1) | (not bounds.problem.options.use_all_devices), 0, np.inf)

    def _link_s(self, cut: Ints | int, source: Ints, target: Ints) -> Floats:
        nbytes = self.bounds.wire_bytes[cut] * self.bounds.sizes.min()
        return self.latency_s[source, target] + nbytes * self.byte_s[source, target]

    def _queued_s(self, cut: Ints | int, source: Ints, target: Ints, rows: int) -> Floats:
        """What so many rows add to one micro-batch's time on the links between two teams."""
        byte_s = self.shared_byte_s[source, target] * rows - self.byte_s[source, target] * self.bounds.sizes.min()
        return self.bounds.wire_bytes[cut] * byte_s.clip(0)

    def _fill_tables(self) -> None:
        """Shortest paths from the last cut back. Devices that have no stage yet pay for the time that they wait."""
        stages, tables, both, usages = self.stages, self.tables, 1 + self.bounds.trains, self.tables.shape[2]
        work_s = np.minimum(self.ways_s[:, 0] * self.bounds.count / self.widths[stages.team], stages.drain_s)
        weights = self.team_weights[stages.team]
        costs = np.array([*self.loads_s.T * weights, self.ways_s[:, 0], work_s * weights, 0 * weights])[..., None]
        sources = [np.flatnonzero(column >= 0) for column in self.next.T]
        best = [np.minimum(m, m.T)[:-1, :-1].min(axis=0) for m in (self.latency_s, self.byte_s)]
        edges = np.flatnonzero(np.diff(stages.start * len(self.widths) + stages.team, prepend=-1, append=-1)).tolist()
        for at in (slice(*pair) for pair in reversed(list(pairwise(edges))) if stages.start[pair[0]]):
            cut, team = stages.start[at.start], stages.team[at.start]
            before, after = sources[team], self.next[sources[team], team]
            sums = tables.reshape(5, -1).take(stages.end[at, None] * usages + after, axis=1)
            sums += costs[:, at]
            sums[:NESTED] += self.ways_s.T[:, at, None] * self.unused[after]
            np.maximum(sums[NESTED], stages.drain_s[at, None], out=sums[NESTED])
            least = sums.min(axis=1)
            link_s = min(best[0][team], 1e30) + best[1][team] * self.bounds.wire_bytes[cut] * self.bounds.sizes.min()
            least[:NESTED] += [[both * link_s], [link_s]] * self.unused[before]
            least[NESTED::2] += [[both * link_s], [link_s]]
            tables[:, cut, before] = np.minimum(tables[:, cut, before], least)

    def run(self, pairs: float, width: float, deadline: float) -> Floats:
        """For each stage, the lowest bound of a whole plan with it that was found."""
        self._fill_tables()
        bounds, found_s = self.bounds, np.full(len(self.ways_s), np.inf)
        wanted, devices = bounds.problem.options.stages, len(self.weights)
        shapes = (), (2,), (3,), (2, devices), (3, devices), (self.queue_s.shape[2],)
        zero = np.zeros(1, dtype=np.int64)
        prefixes = Prefixes(zero[:, None][:, :0], zero, zero - 1, zero, *(np.zeros((1, *shape)) for shape in shapes))
        while len(prefixes.cut):
            most = pairs * (time.monotonic() < deadline)
            self.limit_s = _limit_s(prefixes.bound_s, np.diff(self.offsets)[prefixes.cut], most, self.limit_s)
            parts = [self._hopeful(prefixes, cut) for cut in np.unique(prefixes.cut).tolist()]
            rows, at, bounds_s = map(np.concatenate, zip(*parts, strict=True))
            self.limit_s = _limit_s(bounds_s, np.ones(len(at)), width, self.limit_s)
            keep = bounds_s < self.limit_s
            prefixes = self._grown(prefixes.take(rows[keep])._replace(bound_s=bounds_s[keep]), at[keep])
            whole, length = prefixes.cut == bounds.layers, prefixes.path.shape[1]
            if wanted in (None, length):
                np.minimum.at(found_s, prefixes.path[whole].ravel(), np.repeat(prefixes.bound_s[whole], length))
            prefixes = prefixes.take(np.flatnonzero(~whole & (prefixes.bound_s < self.limit_s) & (length != wanted)))
        return found_s

    def _hopeful(self, prefixes: Prefixes, cut: int) -> tuple[Ints, Ints, Floats]:
        """The prefixes that end at a cut, each with the stages that a quick bound lets follow it, and that bound."""
        rows = np.flatnonzero((prefixes.cut == cut) & (prefixes.bound_s < self.limit_s))
        at = self.offsets[cut] + np.flatnonzero(self.stages.own_s[slice(*self.offsets[cut : cut + 2])] < self.limit_s)
        team, end, usage, last = self.stages.team[at], self.stages.end[at], prefixes.usage[rows], prefixes.team[rows]
        earlier, inverse = np.unique(last, return_inverse=True)
        links_s = self._link_s(cut, earlier[:, None], team)
        way_s, after = prefixes.ways_s[rows, :1], self.next[usage][:, team]
        until_s = np.maximum(prefixes.until_s[rows, DRAINED], way_s)
        links_s = (links_s + self._link_s(cut, team, earlier[:, None]) if self.bounds.trains else links_s)[inverse]
        begun_s, onward_s = until_s[:, self.device[team]], np.minimum(links_s, 1e30) + self.ways_s[at, 0]
        own_s = np.maximum(begun_s, way_s + np.minimum(links_s, 1e30)) + self.stages.drain_s[at]
        mean_s = (until_s * self.open[usage]).sum(axis=1, keepdims=True) - begun_s * self.team_weights[team]
        mean_s += own_s * self.open[after, self.device[team]] + onward_s * self.unused[after]
        mean_s = (mean_s + self.tables[DRAINED, end, after]) / (self.open.sum(axis=1)[after] + 1e-6)
        bounds_s = np.maximum(np.maximum(own_s, mean_s), way_s + onward_s + self.tables[NESTED, end, after])
        steady_s = self._queued_s(cut, earlier[:, None], team, self.bounds.problem.profile.rows_per_step)[inverse]
        bounds_s = np.maximum(bounds_s, way_s + onward_s + steady_s)
        row, stage = np.nonzero(bounds_s < self.limit_s)
        known_s = np.maximum(prefixes.bound_s[rows[row]], self.stages.own_s[at[stage]])
        return rows[row], at[stage], np.maximum(bounds_s[row, stage], known_s)

    def _grown(self, old: Prefixes, at: Ints) -> Prefixes:
        """Add a stage to each prefix. It recomputes no more than the rows demand below the limit."""
        bounds, profile, stages, limit_s = self.bounds, self.bounds.problem.profile, self.stages, self.limit_s
        team, end, rows, trains = stages.team[at], stages.end[at], np.arange(len(at)), bounds.trains
        device, usage, path = self.device[team], self.next[old.usage, team], np.column_stack([old.path, at])
        there_s, back_s = self._link_s(old.cut, old.team, team), self._link_s(old.cut, team, old.team) * trains
        ways_s = old.ways_s + np.column_stack([there_s + back_s, there_s]) + stages.lead_s[at, None]
        until_s, weights, rest = old.until_s, self.open[usage], self.tables[:, end, usage]
        earlier_s = until_s[rows, :, device]
        begun_s, (around_s, head_s) = np.maximum(earlier_s, ways_s), ways_s.T
        until_s[rows, :, device] = begun_s + self.loads_s[at]

        # The later layers' round trip is shortest if they fill the time that the fastest devices have left.
        fastest = np.argsort(-self.weights)
        room = (limit_s - np.maximum(until_s[:, DRAINED], (around_s + self.ways_s[at, 0])[:, None])).clip(0) * weights
        poured = np.diff(np.minimum(room[:, fastest].cumsum(axis=1), rest[WORK, :, None]), axis=1, prepend=0)
        later_s = poured @ (1 / self.weights[fastest]) / bounds.count
        after_s = later_s + rest[LINKS] * (1 + trains)

        terms = self.terms.take(at, axis=2)
        drain_s, busy_s, again_s, backward_s, steady_s, waiting_s, middle_s, cycled_s, cycles, least_s = terms
        rows_s = [middle_s + 2 * after_s, cycled_s + cycles * after_s, backward_s + steady_s + after_s]
        rows_s[2] += stages.forward_s[at]
        own_s = np.maximum(begun_s[:, DRAINED] + drain_s, begun_s[:, FILLED] + busy_s) + again_s
        own_s = np.maximum.reduce([own_s, around_s + np.max(rows_s, axis=0), head_s + waiting_s + after_s, least_s])
        least = np.where(own_s <= np.maximum(own_s.min(axis=0), limit_s), terms[:5], np.inf).min(axis=1)
        again_s, backward_s, steady_s = least[2:]

        fixed, live, saving, trip_s = self.holding[:, at]
        window = bounds.least_window(trip_s, after_s, limit_s - around_s, each=True)
        nbytes, rate, spent_s = np.add(old.memory[rows, :, device].T, [fixed + window * live, 0 * live, again_s])
        rate = np.maximum(rate, window * saving)
        needed_s = (nbytes - bounds.caps[device] - 1) / (rate + 1e-9) * bounds.count
        more_s = (needed_s - spent_s).clip(0) * (earlier_s[:, FILLED] > 0) * (bounds.stack == 2)
        old.memory[rows, :, device] = np.column_stack([nbytes, rate, spent_s])
        until_s[rows, :, device] = ends_s = np.maximum(earlier_s + more_s[:, None], ways_s) + (least[:2] + again_s).T
        ways_s = ways_s + stages.forward_s[at, None] + np.column_stack([backward_s, 0 * backward_s])
        means_s = (np.maximum(until_s, ways_s[..., None]) * weights[:, None]).sum(axis=2) + rest[:NESTED].T

        # A tied weight is summed if its last reader is on another device than the first stage.
        first, reads = stages.team[path[:, 0]], (stages.start <= bounds.reader) & (bounds.reader < stages.end)
        apart = ~(reads[path] & (stages.team[path] == first[:, None])).any(axis=1) & (self.widths[first] == 1)
        apart &= (end > bounds.reader) | (weights[rows, self.device[first]] == 0)
        tie_s = apart * bounds.tie_s[self.device[first]]
        links_s = [
            self._queued_s(old.cut, old.team, team, each) for each in (profile.rows_per_step, profile.batch_size)
        ]
        links_s.append(self._queued_s(old.cut, team, old.team, profile.batch_size * (profile.mode == "outputs")))
        widest_s = np.maximum(links_s, [steady_s, stages.call_forward_s[at], stages.call_backward_s[at]])
        widest_s, trip_s = np.maximum(old.widest_s, widest_s.T), ways_s[:, DRAINED] + after_s + tie_s
        queues_s = (
            old.queues_s + bounds.wire_bytes[old.cut, None] * self.queue_s[bounds.sorts[old.team], bounds.sorts[team]]
        )
        found_s = [old.bound_s, own_s.min(axis=0), ends_s.max(axis=1), trip_s + widest_s[:, 0]]
        means_s /= weights.sum(axis=1, keepdims=True) + 1e-6
        found_s += [means_s[:, FILLED], np.maximum(means_s[:, DRAINED], until_s[:, DRAINED].max(axis=1)) + tie_s]
        found_s.append(queues_s.max(axis=1))
        if profile.waits_for_calls:
            part = (stages.forward_s / np.maximum(self.ways_s[:, 0], 1e-30)).min(initial=1, where=stages.start > 0)
            call_s = ways_s[:, FILLED] - stages.lead_s[path[:, 0]] + part * later_s + rest[LINKS] + widest_s[:, 1]
            found_s.append(trip_s + widest_s[:, 1:].sum(axis=1))
            found_s[-1] += (profile.calls - 1) * (call_s + profile.driver_s_per_call)
        return Prefixes(
            path, end, team, usage, np.max(found_s, axis=0), ways_s, widest_s, until_s, old.memory, queues_s
        )
