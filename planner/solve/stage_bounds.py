"""Lower bounds on what a stage takes in the simulator, whatever its window, its deferral and its replicas' shares.

Each is a sum of actions that the simulator must play one after another. Where micro-batches or replicas differ, what is
added is the least of them, and what is subtracted the most. `docs/solver.md` has the rows that they stand in.
"""

from __future__ import annotations

import time
from collections import Counter
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import footprint
from planner.cost.ranges import microbatch_sizes
from planner.schedule.reduction import BUCKET_BYTES
from planner.schedule.topology import Floats, Ints
from planner.solve.problem import Problem
from planner.spec.profile import MAX_LAYERS

BRACKETS = 7
"""A lone device's stage has so many arcs at most. Each stands for a range of counts of recomputed layers."""


class StageTerms(NamedTuple):
    """The terms of many stages, as columns."""

    start: Ints
    end: Ints
    team: Ints
    forward_s: Floats
    backward_s: Floats
    """One micro-batch's way through the stage, and back."""
    busy_s: Floats
    """From its first forward until its gradients are summed."""
    drain_s: Floats
    """From its first forward until its last gradient leaves."""
    steady_s: Floats
    """What its other micro-batches add to one's way through the whole pipeline and back."""
    waiting_s: Floats
    """`busy_s`, less the forwards that it can run while the first micro-batch is in later stages."""
    middle_s: Floats
    """What it adds to two such round trips, the first micro-batch's and the last's."""
    cycles: Floats
    cycled_s: Floats
    """The round trips that its window puts one after another, and the step without the later stages' part of them."""
    call_forward_s: Floats
    call_backward_s: Floats
    """`steady_s` for the forwards of one call, and for its backwards."""
    own_s: Floats
    """No plan with this stage has a shorter step."""
    optimizer_s: Floats
    """Its optimizer's time, apart from weights that an earlier stage reads too."""
    lead_s: Floats
    """For a first stage: the input's way, the report to the driver, and its optimizer's whole time."""
    load_s: Floats
    """What it adds to the step of each of its devices."""
    nbytes: Floats
    """Its least share of a lone device's memory, or what each replica needs at least."""
    again_s: Floats
    """What recomputing adds to a lone device's `busy_s`."""

    def take(self, which: Ints) -> StageTerms:
        """Select rows."""
        return StageTerms._make(column[which] for column in self)


class StageBounds:
    """Makes the terms of all stages that a plan below `cutoff_s` can have, at one micro-batch size."""

    def __init__(self, problem: Problem, microbatch_size: int, cutoff_s: float) -> None:
        self.problem, self.microbatch_size, self.cutoff_s = problem, microbatch_size, cutoff_s
        self.ranges, self.stack = problem.ranges, problem.stack if problem.folds else 1
        profile, net, ranges = problem.profile, problem.setting.network, problem.ranges
        counts = Counter(microbatch_sizes(profile, microbatch_size))
        self.sizes, self._counts = np.array(list(counts)), np.array(list(counts.values()))
        self.count, self.size, self.trains = int(self._counts.sum()), int(self.sizes[0]), ranges.trains
        self.shares, self.layers = problem.row_shares(microbatch_size), len(profile.layers)
        self.machines = [problem.setting.machines[name] for name in problem.devices]
        self.members = np.array([net.index[name] for name in problem.devices])
        pairs = np.ix_(self.members, self.members)
        self.latency_s, self.byte_s = net.latency_s[pairs], np.nan_to_num(net.byte_s[pairs])
        self.linked = np.isfinite(self.latency_s) & ~np.eye(len(self.members), dtype=bool)
        self.neighbours = self.linked | np.eye(len(self.members), dtype=bool) * problem.repeats
        self.wire_bytes = problem.setting.tables.wire_bytes
        self.work = np.array([[problem.setting.tables.work(m.kind, size) for m in self.machines] for size in counts])
        """`[size, device, figure, layer]`."""
        self._forwards_s = _running(self.work[:, :, 0])
        self._weights_s = np.minimum(self.work[:, :, 5], self.work[:, :, 1]) * problem.defers
        self._times = np.stack([self._device_times(device) for device in range(len(self.machines))], axis=2)
        """`[figure, size, device, range]`."""
        self._trips_s = (self._times[0] + self._times[2]).min(axis=0)
        self._runs = np.array([~ranges.work(machine.kind, self.size).unfit for machine in self.machines])
        self._steps = np.array([ranges.work(machine.kind, self.size).optimizer_s for machine in self.machines])
        widths = [width for width in range(1, min(problem.largest, self.count) + 1) if self.shares in (1, width)]
        self.teams = [team for width in widths for team in combinations(range(len(self.members)), width)]
        self.uses = np.array([[device in team for team in self.teams] for device in range(len(self.members))])
        self.sorts = np.array([team[0] if len(team) == 1 else len(self.members) for team in self.teams])
        ways = [m[way] for way in ((-1, self.members), (self.members, -1)) for m in (net.latency_s, net.byte_s)]
        self.driver_s = np.where(self.uses, np.array(ways)[..., None], np.inf).min(axis=1)
        """`[4, team]`: the best latency and time for a byte from the driver, and the same to the driver."""
        self._surroundings(microbatch_size)
        self._memories()

    def stages(self, deadline: float) -> StageTerms:
        """The stages of all teams. Raises `TimeoutError` past the deadline."""
        parts = []
        for index, team in enumerate(self.teams):
            if time.monotonic() > deadline:
                raise TimeoutError
            parts.append(self._of(index, np.array(team)))
        return StageTerms(*map(np.concatenate, zip(*parts, strict=True)))

    def near(self, stages: StageTerms, layout: Layout, distance: int = 0) -> Ints:
        """The stages that differ from one of the layout's only in recomputation, and by so many layers at each end."""
        found = np.zeros(len(stages.start), dtype=bool)
        for stage in layout.stages if layout.microbatch_size == self.microbatch_size else ():
            team, (start, end) = tuple(sorted(map(self.problem.devices.index, stage.devices))), stage.layers
            if team in self.teams:
                close = np.maximum(np.abs(stages.start - start), np.abs(stages.end - end)) <= distance
                found |= close & (stages.team == self.teams.index(team))
        return np.flatnonzero(found)

    @cached_property
    def queues(self) -> dict[object, Floats]:
        """For each queue, `[sort, sort]`: its time for a byte at a cut. The last sort stands for all replicas."""
        net, shape = self.problem.setting.network, (len(self.members) + 1,) * 2
        rates: dict[object, Floats] = {"in": np.zeros(shape), "out": np.zeros(shape)}
        for source, target in np.argwhere(self.linked):
            for queue, byte_s in net.queues(*self.members[[source, target]].tolist()).items():
                rates.setdefault(queue, np.zeros(shape))[source, target] += byte_s
        for matrix in rates.values():
            apart = np.where(self.linked, matrix[:-1, :-1], matrix.max())
            matrix[-1, :-1], matrix[:-1, -1] = apart.min(axis=0), apart.min(axis=1)
        return {queue: matrix + matrix.T * self.trains for queue, matrix in rates.items()}

    def _device_times(self, device: int) -> Floats:
        """A forward, its sending, a backward without what can wait, its sending, and what can wait."""
        net, ranges, member = self.problem.setting.network, self.ranges, self.members[device]
        peers, outputs = self.members[self.neighbours[device]], self.problem.profile.mode == "outputs"
        size = self.sizes[:, None]

        def cpu_s(pairs: tuple[Ints | int, Ints | int], nbytes: Floats, sent: Floats | Ints) -> Floats:
            each = (np.min(m[pairs]) if np.size(m[pairs]) else 0 for m in (net.cpu_message_s, net.cpu_byte_s))
            return (next(each) + next(each) * nbytes * size) * (sent > 0) / net.cpu_share[member]

        cuts = [(self.wire_bytes[cut], cut % self.layers) for cut in (ranges.start, ranges.end)]
        taking, giving = ([cpu_s(pair, *cut) for cut in cuts] for pair in ((peers, member), (member, peers)))
        inputs, results = (ranges.input_bytes,) * 2, (ranges.result_bytes,) * 2
        works = [ranges.work(self.machines[device].kind, each) for each in self.sizes.tolist()]
        forward_s, backward_s, weight_s = np.stack([(w.forward_s, w.backward_s, w.weight_s) for w in works], axis=1)
        weight_s = weight_s * self.problem.defers
        backward_s = backward_s - weight_s + taking[1] + cpu_s((-1, member), *results) * outputs
        forward_s = forward_s + taking[0] + cpu_s((-1, member), *inputs)
        sending_s = giving[1] + cpu_s((member, -1), *results)
        return np.array([forward_s, sending_s, backward_s * self.trains, giving[0] * self.trains, weight_s])

    def _surroundings(self, microbatch_size: int) -> None:
        """For each cut, the least that the layers before and after it take, on whichever devices."""
        problem, work = self.problem, self.work
        backward_s = (work[:, :, 1] - self._weights_s) * self.trains
        unfit = np.where(work[0, :, 4] > 0, 1e30, 0)
        ways_s = [np.minimum((times + unfit).min(axis=(0, 1)), times.max()) for times in (work[:, :, 0], backward_s)]
        latency_s, byte_s = (m[self.neighbours].min(initial=m.max()) for m in (self.latency_s, self.byte_s))
        link_s = np.zeros(self.layers + 1)
        link_s[1:-1] = np.nan_to_num(latency_s, posinf=0) + self.wire_bytes[1:-1] * self.sizes.min() * byte_s
        self._head_s, self._tail_s = _running(ways_s[0]) + link_s, _running(ways_s[1]) + link_s * self.trains
        self.around_s, both_s = self._head_s + self._tail_s, _running(ways_s[0] + ways_s[1])
        self._after_s = both_s[-1] - both_s + link_s * (1 + self.trains)
        self.speeds = np.array([problem.speed(name, microbatch_size) for name in problem.devices])

        def poured(times: Floats) -> Floats:
            return _running(self._counts @ (np.maximum(times, 0) * self.speeds[:, None]).min(axis=1))

        self._amounts = poured(work[:, :, 0] + work[:, :, 1] * self.trains)
        # No device works for longer than the step, so only so much of the later layers can run on the fastest.
        later, limit_s = poured(work[:, :, 0] + backward_s), min(self.cutoff_s, 1e30)
        full = _running(np.sort(self.speeds)[::-1]) * limit_s
        self._away_s = np.interp(later[-1] - later, full, np.arange(len(full)) * limit_s) + 2 * self.count * link_s

    def _memories(self) -> None:
        ranges, tables, profile = self.ranges, self.problem.setting.tables, self.problem.profile
        figures, kept = {}, {}
        for kind in dict.fromkeys(machine.kind for machine in self.machines):
            alone, each = footprint(ranges, kind, self.size, self.count, recompute=0, replicated=False)
            replica = footprint(ranges, kind, self.size, 1, recompute=0, replicated=True).fixed_bytes
            freed = ranges.freed_bytes(kind, self.size) * self.trains
            temporary = ranges.work(kind, self.size).temporary_bytes
            alone = alone + freed * (self.count == 1)
            if self.problem.stack > 1:
                alone = alone - 2 * np.minimum(ranges.tied_bytes, BUCKET_BYTES)
            peak = ranges.by_layer(kind, self.size, MAX_LAYERS).running - temporary
            figures[kind] = alone, replica + freed, freed, each, peak, temporary
            alive = tables.saved_bytes(kind, self.size) + (tables.crossing_bytes[1:] + tables.layers[4]) * self.size
            offloaded = profile.hardware_of(kind)[1]
            inputs = tables.crossing_bytes[:-1] * self.size * (not (offloaded and offloaded.activation_bytes))
            kept[kind] = _running(alive), _running(inputs)
        self._memory, self._kept = (np.stack([of[m.kind] for m in self.machines], axis=1) for of in (figures, kept))
        self.caps = np.array([min(machine.memory_bytes, 1e30) for machine in self.machines])
        whole, crossing = self.layers - 1, 4 * self.size * tables.crossing_bytes.max()
        most = self._memory[0, :, whole] + self.count * (self._memory[3, :, whole] + crossing)
        self.shared = (most > self.caps) & self.problem.folds
        """For each device, whether its stages may compete for its memory."""
        self._repeated = np.zeros((len(self.machines) + 1, len(ranges.start)))
        """What another stage of the same device may have counted: the optimizer's time on each device, and bytes."""
        own = np.maximum(tables.layers[0] - tables.layers[1], 0) * self.trains
        self._trainable, self._unshared, self.tie = _running(own), own.copy(), Counter[int]()
        """The bytes that the first layer shares, by their last reader."""
        for weight in (weight for weight in profile.shared_weights if weight.layers):
            readers, trained = sorted(set(weight.layers)), weight.trainable and self.trains
            first, last = np.searchsorted(readers, (ranges.start, ranges.end))
            part_s = self.work[0, :, 2, readers[-1]] * weight.bytes * trained / max(own[readers[-1]], 1)
            nbytes = weight.bytes * (1 + trained * (1 + profile.optimizer_state_ratio))
            self._repeated += np.outer([*part_s, nbytes], (first > 0) & (last > first))
            self._unshared[readers] = np.maximum(self._unshared[readers] - weight.bytes * trained, 0)
            self.tie[readers[-1]] += weight.bytes * trained * (readers[0] == 0 < readers[-1])
        self.reader = max(self.tie, key=self.tie.__getitem__, default=0)
        byte_s = np.where(self.linked, (self.byte_s + self.byte_s.T) / 2, np.inf).min(axis=1)
        self.tie_s = np.nan_to_num(byte_s, posinf=0) * self.tie[self.reader]
        """For each device, the least time to sum the largest of those weights."""

    def shared_byte_s(self) -> Floats:
        """`[team, team]`: the time for a byte, if all links between two teams, and all their interfaces, share it."""
        net, uses = self.problem.setting.network, self.uses.T
        hosts, links = net.host[self.members], uses @ (self.neighbours / (self.byte_s + 1e-30)) @ uses.T
        interfaces = uses @ (1 / (net.interface_byte_s[hosts] + 1e-30))
        apart = ~(uses @ (hosts[:, None] == hosts) @ uses.T)
        return 1 / (np.where(apart, np.minimum(links, np.minimum.outer(interfaces, interfaces)), links) + 1e-30)

    def _windows(self, team: Ints, at: Ints, low: Ints, high: Ints, least: Floats) -> tuple[Floats, Floats, Floats]:
        """`[replica, stage]`, where `low` to `high` layers recompute: the most in flight, the most whose weights' work
        can wait, and the least memory with `least` in flight."""
        ranges, rows, several = self.ranges, team[:, None], len(team) > 1
        start, end = ranges.start[at], ranges.end[at]
        alone, replica, freed, live, peak, _ = self._memory[:, rows, at]
        base, freed = replica if several else alone, freed * (several or self.count == 1)
        ways = [(np.where(low == 0, live, np.inf), live, freed)]
        if high.any():
            (alive, inputs), middle = self._kept[:, team], start + high
            each = alive[:, end] - alive[:, middle] + inputs[:, middle] - inputs[:, start]
            each += ranges.tables.crossing_bytes[middle] * self.size * (middle < end)
            first = np.maximum(each, peak + inputs[:, start + low] - inputs[:, start])
            received = ranges.received_bytes[at] * self.size + 0 * live
            ways += [(np.where(high > 0, first, np.inf), each, 0 * freed)]
            ways += [(np.where(middle == end, live + received, np.inf), received, freed)]
        first, each, freed = map(np.array, zip(*ways, strict=True))
        room = np.maximum(self.caps[rows] - base - first, -1e30) + 0.5
        window = np.maximum(np.floor(room / np.maximum(each, 1e-9)) + 1, room + freed >= 0).max(axis=0)
        owed = np.floor((room + freed).max(axis=0) / np.maximum(ranges.deferred_bytes[at] * self.size, 1e-9)) + 1
        nbytes = base + (first - freed + (least - 1) * each).min(axis=0)
        return np.minimum(window, self.count), np.clip(owed, 0, self.count), nbytes

    def _span_s(self, each_s: Floats, calls: int = 1, *, whole: bool = False) -> Floats:
        """The least time of the busiest replica, however the micro-batches of a step, or of one call, are dealt."""
        counts = self._counts // calls
        if each_s.shape[1] == 1:
            return counts @ each_s[:, 0]
        full_s, least = np.maximum(each_s[0], 1e-30), counts.sum() // self.shares if self.shares > 1 else calls == 1
        rate = (1 / full_s).sum(axis=0)
        span_s = counts @ (each_s / full_s).min(axis=1) / rate
        if not whole and self.count > 4 * len(full_s) * calls:
            return span_s
        # Each replica takes what it finishes by the mean time, and the rest go where they end first.
        turns = np.floor(counts[0] / rate / full_s * (1 - 1e-9))
        ends_s = np.sort(np.concatenate([(turns + more) * full_s for more in (1, 2)]), axis=0)
        whole_s = ends_s[np.maximum(counts[0] - turns.sum(axis=0).astype(int) - 1, 0), np.arange(len(rate))]
        whole_s = np.minimum(whole_s, ((turns + 3) * full_s).min(axis=0))
        return np.maximum.reduce([span_s, whole_s, least * each_s.min(axis=0).max(axis=0)])

    def _exposed_s(self, team: Ints, at: Ints, backward_s: Floats) -> Floats:
        """What the last backward cannot hide of the replicas' sum."""
        net, ranges, members = self.problem.setting.network, self.ranges, self.members[team].tolist()
        if len(team) == 1 or not self.trains:
            return np.zeros(len(at))
        start, end, nbytes = ranges.start[at], ranges.end[at], (ranges.trainable_bytes - ranges.tied_bytes)[at]
        bucket_s, byte_s = net.reduction_line(members)
        if np.isinf(bucket_s):
            return np.where(nbytes > 0, 1e30, 0)
        whole_s, last_s = (np.ceil(n / BUCKET_BYTES) * bucket_s + n * byte_s for n in (nbytes, self._unshared[start]))
        # The first bucket is full after this layer at the soonest.
        layer = np.searchsorted(self._trainable, self._trainable[end] - BUCKET_BYTES, side="right") - 1
        holders = np.append(np.flatnonzero(self._unshared), self.layers)
        layer = np.minimum(np.maximum(layer, holders[np.searchsorted(holders, start)]), end - 1)
        forwards_s = self._forwards_s[0, team] * self.problem.recomputes[-1]
        backwards_s = _running(self.work[0, team, 1])
        again_s = forwards_s[:, layer] - forwards_s[:, start]
        left_s, all_s = (backwards_s[:, upto] - backwards_s[:, start] + again_s for upto in (layer, end))
        tie_s = self.tie_s[team].max() * (start == 0)
        whole_s += tie_s * (end <= self.reader)
        whole_s -= backward_s * (left_s / np.maximum(all_s, 1e-30)).max(axis=0)
        return np.maximum.reduce([whole_s, last_s, tie_s, nbytes * net.reduction_cpu_s(members)])

    def _places(self, team: Ints) -> tuple[Ints, Floats]:
        """The ranges that a team may run, and for each the fewest micro-batches that it must have in flight."""
        problem, ranges, names = self.problem, self.ranges, [self.machines[device].name for device in team]
        allowed = self._runs[team].all(axis=0) & (ranges.replicable | (len(team) == 1) | (self.shares > 1))
        for layer, name in problem.pins.items():
            inside = (ranges.start <= layer) & (layer < ranges.end)
            allowed &= ~inside if names != [name] else True
            allowed &= name not in names or len(names) == 1
        inside_s, speed = self._amounts[ranges.end] - self._amounts[ranges.start], self.speeds[team].sum()
        allowed &= inside_s <= self.cutoff_s * speed
        if len(team) > 1 or not problem.folds:
            allowed &= self._amounts[-1] - inside_s <= self.cutoff_s * (self.speeds.sum() - speed + 1e-9 * speed)
        at = np.flatnonzero(allowed)
        own_s = self._trips_s[team[:, None], at].min(axis=0)
        after_s, span_s = self._away_s[ranges.end[at]] / self.count, self.cutoff_s - self.around_s[ranges.start[at]]
        return at, self.least_window(own_s, after_s, span_s, lone=len(team) == 1)

    def least_window(
        self, own_s: Floats, after_s: Floats, span_s: Floats, *, lone: bool = True, each: bool = False
    ) -> Floats:
        """Little's law: all micro-batches' round trips, through a stage and those after it, must fit within a span.

        If `after_s` holds for `each` micro-batch and not only on average, the trips come in whole windows.
        """
        problem, span_s = self.problem, np.maximum(span_s, 1e-30)
        least = 1 if problem.windowed or not self.trains else problem.window(self.count)
        # Where the loss is outside the model, each also waits for the others of its call.
        held_s = own_s * (1 + (least - 1) / 2 * (problem.profile.mode == "outputs" and lone)) + after_s
        window = np.ceil(self.count * held_s * self.trains / span_s - 1e-6)
        cycles = np.floor(span_s / (own_s + after_s + 1e-30) + 1e-6).clip(1, self.count)
        return np.maximum(window, least * np.ceil(self.count // least / cycles) if each and self.trains else least)

    def holding(self, device: Ints, start: Ints, end: Ints) -> Floats:
        """For lone devices' stages: their share of fixed memory, the bytes of a micro-batch if nothing recomputes, the
        most of those that a second of recomputing saves, and one micro-batch's time."""
        at = np.searchsorted(self.ranges.start, start) + end - start - 1
        alone, _, freed, live, _, temporary = self._memory[:, device, at]
        fixed = alone - freed * (self.count == 1) - self._repeated[-1, at] - temporary * (1 - 1 / self.problem.stack)
        sums = self._kept[0], _running(self.work[:, :, 0].min(axis=0))
        saved, seconds = (each[:, None] - each[..., None] for each in sums)
        saving = np.maximum.accumulate(np.triu(saved / np.maximum(seconds, 1e-30)), axis=2)[device, start, end]
        return np.array([fixed, live, saving * self.problem.recomputes[-1], self._trips_s[device, at]])

    def _brackets(self, team: Ints, at: Ints, least: Floats) -> tuple[Ints, Ints, Ints]:
        """Rows of `at`, each with the least and the most layers that recompute."""
        length, ways = (self.ranges.end - self.ranges.start)[at], self.problem.recomputes
        low, rows = length * ways[0], np.arange(len(at))
        if len(ways) == 1:
            return rows, low, low
        window, owed, _ = self._windows(team, at, low, low, least)
        short = np.flatnonzero((window.sum(axis=0) < least) | (window.min(axis=0) < 1))
        fails, fits = low[short], length[short]
        while (fits - fails > 1).any():
            middle = (fails + fits + 1) // 2
            held = self._windows(team, at[short], 0 * middle + 1, middle, least[short])[0]
            enough = (held.sum(axis=0) >= least[short]) & (held.min(axis=0) >= 1)
            fails, fits = np.where(enough, fails, middle), np.where(enough, middle, fits)
        low[short] = fits
        tight = (np.minimum(window, owed if self.problem.defers else window) < self.count).any(axis=0)
        tight |= self.shared[team[0]] and len(team) == 1
        tight |= any(self.machines[device].pool in self.problem.pools for device in team)
        parts = BRACKETS - 1 if len(team) == 1 else 1
        edges = low + ((length - low) * np.arange(parts + 1)[:, None] + parts - 1) // parts
        lows, highs = np.vstack([low, edges[:-1] + 1]), np.vstack([low, edges[1:]])
        keep = (lows <= highs) & (tight | (np.arange(parts + 1) == 0)[:, None])
        return np.nonzero(keep)[1], lows[keep], highs[keep]

    def _of(self, index: int, team: Ints) -> StageTerms:
        """The stages of one team of replicas."""
        problem, ranges, profile, count = self.problem, self.ranges, self.problem.profile, self.count
        at, least = self._places(team)
        rows, low, high = self._brackets(team, at, least)
        at, least, several, calls = at[rows], least[rows], len(team) > 1, profile.calls
        window, owed, nbytes = self._windows(team, at, low, high, 0 * least + 1 if several else least)
        start, end = ranges.start[at], ranges.end[at]
        first, last = start == 0, end == self.layers
        forward, send, backward, send_back, weight = self._times[:, :, team[:, None], at]
        done_s = self._forwards_s[:, team]
        again = done_s[..., start + low] - done_s[..., start] + self.work[:, team, 6, :1] * (low > 0)
        backward += again
        if several and (norms := ranges.batch_norms[at] > 0).any():
            net = problem.setting.network
            sums_s = net.exchanges_s(self.members[team].tolist(), ranges.batch_norms[at], ranges.statistics_bytes[at])
            for times, row in ((forward, 0), (backward, 1))[: 1 + self.trains]:
                pure = self.work[0, team, row] - row * self._weights_s[0, team]
                slowest_s = (_running(pure)[:, end] - _running(pure)[:, start]).max(axis=0)
                times[:] = np.where(norms, np.maximum(times.min(axis=0), slowest_s) + np.minimum(sums_s, 1e30), times)
        going, coming = forward + send, backward + send_back + weight
        f, b, w = (times.min(axis=(0, 1)) for times in (forward, backward, weight))
        exposed_s, span_s = self._exposed_s(team, at, coming.max(axis=(0, 1))), self._span_s(going + coming, whole=True)
        window = np.minimum(window, min(self.cutoff_s, 1e30) // np.maximum((going + coming).min(axis=0), 1e-30))
        ahead_s, left_s = (window * going.max(axis=0)).max(axis=0), owed * weight.max(axis=0)
        behind_s = (window * coming.max(axis=0) + left_s + send.max(axis=0)).max(axis=0)

        out_s, out_byte_s, back_s, back_byte_s = self.driver_s[:, index]
        fewest, rest = self.sizes.min(), profile.batch_size - self.sizes.min()
        results, outputs, returns = ranges.result_bytes[at] * last, profile.mode == "outputs", profile.mode != "loss"
        trip_s = (last * back_s + results * fewest * back_byte_s) * returns
        trip_s += (last * out_s + results * fewest * out_byte_s) * outputs
        trip_s += last * profile.driver_s_per_call * (not self.trains)
        forwards_s = self._span_s(going, calls) - send.max(axis=(0, 1))
        backwards_s = self._span_s(backward + send_back, calls) - send_back.max(axis=(0, 1))
        wires_s = np.maximum(first * ranges.input_bytes[at] * out_byte_s, results * back_byte_s * returns)
        call_forward_s = np.maximum(forwards_s - f, wires_s * rest)
        call_backward_s = np.maximum(backwards_s - b, results * rest * out_byte_s) * outputs

        busy_s = span_s + exposed_s
        drain_s = np.maximum(span_s - (left_s + send_back.max(axis=0)).max(axis=0), self._span_s(forward + backward))
        drain_s, back = np.where(first, busy_s, drain_s), b + first * (w + exposed_s)
        steady_s = np.maximum(self._span_s(forward) - f, self._span_s(backward) - b)
        if self.trains:
            steady_s = np.maximum.reduce([steady_s, drain_s - ahead_s - back, span_s - behind_s - f])
        waiting_s = f + trip_s + busy_s - ahead_s if self.trains else 0 * f
        head_s, after_s = self._head_s[start], self._after_s[end]
        around_s, held = self.around_s[start], np.maximum(window.sum(axis=0), 1)
        cycles = np.ceil(count / held) if self.trains else 0 * held + 1
        cycled_s = around_s + cycles * (f + b + trip_s) + (count - 1) % held * np.maximum(f, b) * (not several)
        middle_s = steady_s - np.clip(self.cutoff_s - cycled_s, 0, 1e30) / cycles
        if not several:
            middle_s = np.where(cycles > 1, np.maximum(span_s - ahead_s - behind_s, (count - held) * (f + b)), middle_s)
        both_s, lead_s = f + back + trip_s, self._steps[team[:, None], at].max(axis=0)
        rows_s = [head_s + busy_s, around_s + drain_s, head_s + waiting_s + after_s, cycled_s + cycles * after_s]
        rows_s += [around_s + both_s + after_s + np.maximum(steady_s, middle_s + after_s)]
        optimizer_s = lead_s - self._repeated[team[0], at] * problem.folds
        lead_s += out_s + ranges.input_bytes[at] * fewest * out_byte_s + self.driver_s[2].min() * self.trains
        own_s, load_s = np.maximum.reduce(rows_s) + first * lead_s, (busy_s + optimizer_s) * (not several)
        if several or not problem.folds:
            load_s = np.maximum(load_s, own_s)
        else:
            nbytes = nbytes - self._repeated[-1, at] - self._memory[5, team[0], at] * (1 - 1 / problem.stack)
        terms = StageTerms(
            *(start, end, np.full(len(at), index), f, back + trip_s, busy_s, drain_s, steady_s, waiting_s),
            *(both_s + middle_s, cycles, cycled_s, call_forward_s, call_backward_s, own_s, optimizer_s),
            *(first * lead_s, load_s, nbytes.min(axis=0), self._counts @ again[:, 0] * (not several)),
        )
        keep = (own_s <= min(self.cutoff_s, 1e29)) & (window.min(axis=0) >= 1) & (window.sum(axis=0) >= least)
        return terms.take(np.flatnonzero(keep))


def _running(values: Floats) -> Floats:
    """Sums from the first value on, along the last axis, after a 0."""
    return np.concatenate([np.zeros((*values.shape[:-1], 1)), np.cumsum(values, axis=-1)], axis=-1)
