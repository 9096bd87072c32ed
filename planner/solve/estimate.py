"""A quick guess at the step time of many plans at once, which tells the local search what to simulate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.cost.ranges import split_batch
from planner.schedule.topology import Floats, Ints
from planner.solve.problem import Problem


class Sketches(NamedTuple):
    """Plans as rows of arrays. Their stages come first, and are followed by empty ones."""

    size: Ints
    """An index of the problem's sizes."""
    teams: Ints
    lengths: Ints
    """`[plan, stage]`: the team, and its number of layers."""

    def take(self, which: Ints) -> Sketches:
        """Select plans."""
        return Sketches._make(column[which] for column in self)


class Estimate:
    """Treats each team as one device, and each stage's window and recomputation as continuous."""

    def __init__(self, problem: Problem, teams: Sequence[tuple[str, ...]]) -> None:
        setting, profile, net = problem.setting, problem.profile, problem.setting.network
        self.problem, self.teams, tables, trains = problem, teams, setting.tables, profile.mode != "inference"
        self.uses = np.array([[name in team for name in problem.devices] for team in teams])
        self.widths, members = self.uses.sum(axis=1), [[net.index[name] for name in team] for team in teams]
        self.counts, self.rows = np.array([split_batch(profile, size) for size in problem.sizes]).T
        trained = np.maximum(tables.layers[0] - tables.layers[1], 0) * trains
        self.table = np.zeros((len(problem.sizes), len(teams), len(profile.layers) + 1, 9))
        self._constant = np.zeros((len(problem.sizes), len(teams), 2))
        for (at, size), (index, team) in ((s, t) for s in enumerate(self.rows.tolist()) for t in enumerate(teams)):
            machines = [setting.machines[name] for name in team]
            works = np.array([tables.work(machine.kind, size) for machine in machines])
            times = works[0] / sum(problem.speed(name, size) for name in team) * problem.speed(team[0], size)
            offloaded = profile.hardware_of(machines[0].kind)[1]
            fixed = tables.layers[0] + trained * (1 + profile.optimizer_state_ratio)
            fixed = fixed - (offloaded.share if offloaded else 0) * (fixed - 2 * trained)
            shares = problem.row_shares(problem.sizes[at])
            barred = works[:, 4].max(axis=0) + tables.layers[5] * (len(team) > 1 == shares)
            barred += len(team) > self.counts[at] or shares not in (1, len(team))
            barred[[layer for layer, name in problem.pins.items() if team != (name,)]] = 1
            line = net.reduction_line(members[index])[1] if len(team) > 1 and trains else 0
            rows = [times[0], times[1] * trains, np.minimum(times[5], times[1]) * problem.defers, times[2] * trains]
            rows += [fixed + tables.layers[3] * profile.rows_per_step / len(team), trained * line, barred]
            rows += [tables.saved_bytes(machines[0].kind, size), tables.crossing_bytes[:-1] * size * trains]
            self.table[at, index, 1:] = np.cumsum(rows, axis=1).T
            cap = min(1e30, *(machine.memory_bytes for machine in machines))
            self._constant[at, index] = times[6, 0], cap - works[:, 3].max()
        first, last = ([own[end] for own in members] for end in (0, -1))
        figures = (net.latency_s, net.byte_s, net.cpu_message_s, net.cpu_byte_s)
        self.links = np.nan_to_num(np.stack([m[np.ix_(last, first)] for m in figures], axis=2), posinf=1e6)
        self._best_byte_s = self.links[..., 1].min(initial=1, where=self.links[..., 1] > 0)

    def __call__(self, plans: Sketches, caution: Floats | float) -> Floats:
        """With `caution` 0, stages interlock as well as they can; with 1, each device adds its longest to the fill."""
        problem, profile, (size, teams, lengths) = self.problem, self.problem.profile, plans
        tables, trains, live = problem.setting.tables, profile.mode != "inference", lengths > 0
        ends, at = lengths.cumsum(axis=1), size[:, None]
        sums = self.table[at, teams, ends] - self.table[at, teams, ends - lengths]
        forward, backward, weight, optimizer, fixed, sync, barred, saved, inputs = np.moveaxis(sums, 2, 0)
        call, cap = np.moveaxis(self._constant[at, teams], 2, 0)
        count, rows, width = self.counts[at], self.rows[at], self.widths[teams]
        same = ((teams[:, :, None] == teams[:, None]) & live[:, None]).astype(float)

        def own(values: Floats, among: Floats = same) -> Floats:
            return (among @ values[..., None])[..., 0]

        following, nbytes = np.roll(teams, -1, axis=1), tables.wire_bytes[ends] * rows
        latency, byte, message, copying = np.moveaxis(self.links[teams, following], 2, 0) * (ends < ends[:, -1:])
        wire, cpu = nbytes * byte, message + nbytes * copying
        extra = call * live + (cpu + np.roll(cpu, 1, axis=1)) / width
        forward, backward, hop = forward + extra, backward + extra * trains, latency + wire
        wire = wire / np.maximum(width, self.widths[following])
        wires = own(wire + np.roll(wire, 1, axis=1)) * live if trains else wire
        wires = np.maximum(wire, wires * (byte <= self._best_byte_s * 1.01))
        tie_s, every = np.zeros(len(teams)), np.arange(len(teams))
        for shared in (shared for shared in profile.shared_weights if shared.layers):
            one, other = ((ends <= end(shared.layers)).sum(axis=1) for end in (min, max))
            tied, trained = shared.bytes, shared.trainable and trains
            pair = teams[every, one], teams[every, other]
            fixed[every, other] -= (pair[0] == pair[1]) * tied * (1 + trained * (1 + profile.optimizer_state_ratio))
            tie_s += self.links[pair][:, 1] * tied * trained

        trips = ((ways := (forward + backward - weight) * width) + 2 * hop)[:, ::-1].cumsum(axis=1)[:, ::-1]
        period = np.maximum(own(forward + backward), wires).max(axis=1, keepdims=True) + 1e-12
        if problem.gated:
            period = np.maximum(period, (forward + hop).sum(axis=1, keepdims=True) * profile.calls / count)
        least = 1 if problem.windowed else count / (profile.calls if profile.mode == "outputs" else 1)
        window = trips / period * (1 + np.reshape(caution, (-1, 1)) / 2) + least - 1
        window = np.clip(window, np.maximum(least, width), count)
        room = cap - own(fixed + 2 * nbytes)
        full = own(window / width * (saved + nbytes)) + 1
        lean = own(window / width * inputs + saved / np.maximum(lengths, 1))
        again = np.clip((full - room) / np.maximum(full - lean, 1), problem.recomputes[0], problem.recomputes[-1])
        stretch = np.maximum(room, 1) / np.maximum(full + again * (lean - full), 1)
        window, backward = np.minimum(window * stretch, count), backward + again * forward
        lacking = ((least / window.clip(1e-3) - 1.001).clip(0) ** 0.5 - room.clip(None, 0) / cap.clip(1)) * live

        ways = ways + again * forward * width
        heads, tails = ((way := s * width + hop).cumsum(axis=1) - way for s in (forward, backward - weight))
        after = (ways + 2 * hop).sum(axis=1, keepdims=True) - heads - tails - ways
        later = np.triu(same)
        busy, owed = own(forward + backward, later) * count, own(weight * np.clip(window / 2, 1, count), later)
        back = np.where(later > 0, (heads + forward * width + after)[:, None], np.inf).min(axis=2)
        idle = np.maximum(np.where(live, back, 0) - heads - own(window * forward, later), 0) * trains
        ending = np.maximum(after - own((window - 1) * backward, later), 0) * (window < count) + tails
        rows_s = heads + busy + idle + np.maximum(ending - owed, 0) + np.maximum(sync - backward * width, sync / 8)
        cycle = np.maximum((ways + after) / np.maximum(window, 1), wires)
        rows_s = np.maximum(rows_s, heads + tails + count * cycle) * live
        largest = rows_s.max(axis=1) + 1e-12
        step_s = largest * (0.8 + 0.2 * ((rows_s / largest[:, None]) ** 40).sum(axis=1) ** (1 / 40))
        longest = (same * ways[:, None]).max(axis=2) / np.maximum(same.sum(axis=2), 1) * live
        slow_s = (longest + 2 * hop).sum(axis=1) + (count[:, 0] - 1) * (own(forward + backward) * live).max(axis=1)
        step_s += caution * np.maximum(slow_s - step_s, 0)
        if profile.waits_for_calls:
            steady = (count[:, 0] / profile.calls - 1) * np.maximum(forward, wire).max(axis=1)
            calls_s = profile.calls * ((forward * width + hop).sum(axis=1) + steady + profile.driver_s_per_call)
            calls_s += (backward * width + hop * trains).sum(axis=1) + (profile.mode == "outputs") * 2 * steady * trains
            power = 12 - 10 * np.minimum(caution * 2, 0.9)
            step_s = (step_s**power + calls_s**power) ** (1 / power)

        places = (self.uses[teams] * (live * np.where(width > 1, problem.stack, 1))[..., None]).sum(axis=1)
        wrong = (barred * live).sum(axis=1) + np.maximum(places - problem.stack, 0).sum(axis=1)
        wrong += (places == 0).sum(axis=1) * problem.options.use_all_devices
        wrong += np.abs(live.sum(axis=1) - (problem.options.stages or live.sum(axis=1)))
        return (step_s + tie_s + own(optimizer)[:, 0]) * (1 + 4 * lacking.sum(axis=1)) * 1e3 ** wrong.clip(0, 40)
