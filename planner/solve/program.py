"""The integer program of one micro-batch size, whose objective never exceeds a plan's simulated step.

A plan is a path of stages and links from the first cut to the last. All other rows have the form `... <= limit`, and
their numbers are those of `docs/solver.md`. Time counts in units of `scale_s`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from planner.cost.layout import Layout
from planner.cost.ranges import Ranges
from planner.schedule.topology import Floats
from planner.solve.backends import Model
from planner.solve.stage_bounds import StageBounds, StageTerms

CHECKPOINTS = 16
"""The most layers that have rows of their own."""
STEP, LEAD, TIE, STEADY, CALL_FORWARD, CALL_BACKWARD, SUMS = range(7)
"""The continuous variables. Running sums follow."""


class PathProgram:
    """The columns are stages, and then links. A link joins two *sorts* of stage: a lone device, or any replicas."""

    def __init__(self, bounds: StageBounds, stages: StageTerms) -> None:
        """It holds for the plans of these stages whose step is at most the cutoff of their bounds."""
        self.problem, self.bounds, self.stages, self.cutoff_s = bounds.problem, bounds, stages, bounds.cutoff_s
        self.scale_s = (self.cutoff_s if np.isfinite(self.cutoff_s) else stages.own_s.max(initial=0)) or 1.0
        self.devices, self.layers, self.sort = len(bounds.machines), bounds.layers, bounds.sorts[stages.team]
        self._join()
        self.limits: list[float] = []
        self.continuous: list[dict[int, float]] = []
        """For each row, the coefficients of the continuous variables."""
        self._coefficients: list[Floats] = []
        self._devices()
        self._paths()
        self._queues()

    def _join(self) -> None:
        """List the links, with the figures of each pair of sorts. Replicas have the best that any device has."""
        bounds, count = self.bounds, self.devices
        figures = np.full((2, count + 1, count + 1), np.inf)
        for figure, matrix in zip(figures, (bounds.latency_s, bounds.byte_s), strict=True):
            apart = np.where(bounds.linked, matrix, np.inf)
            figure[:-1, :-1] = np.where(bounds.neighbours, matrix, np.inf)
            figure[-1, :-1], figure[:-1, -1], figure[-1, -1] = apart.min(axis=0), apart.min(axis=1), apart.min()
        ending, starting = np.zeros((2, self.layers + 1, count + 1), dtype=bool)
        ending[self.stages.end, self.sort] = starting[self.stages.start, self.sort] = True
        self.cut, self.source, self.target = np.nonzero(ending[:, :, None] & starting[:, None] & (figures[0] < np.inf))
        self._latency_s, self._byte_s = figures

    def _rows(self, continuous: Iterable[Mapping[int, float]], limit: float = 0.0) -> int:
        """Add rows, and return the number of the first."""
        first = len(self.limits)
        self.continuous += map(dict, continuous)
        self.limits += [limit] * (len(self.continuous) - first)
        self._coefficients.extend(np.zeros((len(self.limits) - first, len(self.sort) + len(self.cut))))
        return first

    def _add(self, row: int, value: Any, low: Any = 0, high: Any = None, *, links: bool = False) -> None:
        """Give each stage, or each link, its value in the rows from `row + low` up to `row + high`."""
        high = low + 1 if high is None else high
        columns = slice(len(self.sort), None) if links else slice(len(self.sort))
        for at in range(np.min(low, initial=len(self.limits)), np.max(high, initial=0)):
            if at >= 0:
                self._coefficients[row + at][columns] += np.where((low <= at) & (at < high), value, 0)

    def _devices(self) -> None:
        problem, stages, scale_s = self.problem, self.stages, self.scale_s
        lone, options = self.sort < self.devices, problem.options
        self._add(self._rows([{STEP: -1}] * self.layers), stages.own_s / scale_s, stages.start)
        loads = self._rows([{STEP: -1}] * self.devices)
        places = self._rows([{}] * self.devices, 1)
        for device, uses in enumerate(self.bounds.uses[:, stages.team]):
            self._add(loads + device, uses * stages.load_s / scale_s)  # (5)
            self._add(places + device, uses * np.where(lone, 1 / self.bounds.stack, 1))  # (2)
            if options.use_all_devices:
                self._add(self._rows([{}], -1), -1.0 * uses)
            if self.bounds.shared[device]:
                cap = self.bounds.machines[device].memory_bytes
                self._add(self._rows([{}], 1), (self.sort == device) * stages.nbytes / cap)  # (3)
        for pool, cap in problem.pools.items():
            members = self.bounds.uses[[machine.pool == pool for machine in self.bounds.machines]].sum(axis=0)
            self._add(self._rows([{}], 1), members[stages.team] * stages.nbytes / max(cap, 1))
        for sign in (1, -1) if options.stages else ():
            self._add(self._rows([{}], sign * (options.stages or 0)), sign)

    def _paths(self) -> None:
        """The rows that follow micro-batches through the pipeline."""
        problem, bounds, stages, scale_s = self.problem, self.bounds, self.stages, self.scale_s
        profile, trains, count = problem.profile, bounds.trains, min(self.layers, CHECKPOINTS)
        marks = np.unique(np.linspace(0, self.layers - 1, count).round())
        low, high, passed = (np.searchsorted(marks, cuts) for cuts in (stages.start, stages.end, self.cut))
        head, tail, after = (range(SUMS + (count + 1) * at, SUMS + (count + 1) * (at + 1)) for at in range(3))
        self.variables = after.stop
        nbytes, ways = bounds.wire_bytes[self.cut], ((self.source, self.target), (self.target, self.source))
        there_s, back_s = (self._latency_s[w] + nbytes * bounds.sizes.min() * self._byte_s[w] for w in ways)
        for sums, stage_s, link_s in ((head, stages.forward_s, there_s), (tail, stages.backward_s, back_s * trains)):
            row = self._rows([{sums[0]: -1.0}, *({old: 1.0, new: -1} for old, new in itertools.pairwise(sums))])
            self._add(row, stage_s / scale_s, high)
            self._add(row, link_s / scale_s, passed, links=True)
        ends = self._ends()

        def covering(continuous: Iterable[Mapping[int, float]], seconds: Floats) -> None:
            self._add(self._rows(continuous), seconds / scale_s, low, high)

        filled = [{**ends, at: 1} for at in head[:-1]]
        drained = [{**terms, TIE: 1, at: 1} for terms, at in zip(filled, tail, strict=False)]
        fill = {**ends, TIE: 1, head[-1]: 1, tail[-1]: 1}
        for rows, seconds in [(drained, stages.drain_s), (filled, stages.busy_s)][: 1 + trains]:
            covering(rows, seconds)  # (6)
            if problem.folds and (problem.defers or rows is drained):
                for device in range(self.devices):
                    self._add(self._rows(rows), seconds / scale_s * (self.sort == device), 0, high)  # (7)
        # Replicas divide a link's load among their pairs.
        pairs = problem.largest ** ((self.source == self.devices) * 1 + (self.target == self.devices))
        pairs = np.minimum(pairs, max(self.devices**2 // 4, 1))

        def largest(variable: int, stage_s: Floats, rows: int, byte_s: Floats) -> None:
            covering([{variable: -1}] * count, stage_s)
            link_s = nbytes * byte_s * np.maximum(rows / pairs - bounds.sizes.min(), 0)
            self._add(self._rows([{variable: -1}] * (self.layers - 1)), link_s / scale_s, self.cut - 1, links=True)

        bytes_s = [self._byte_s[way] for way in ways]
        largest(STEADY, stages.steady_s, profile.rows_per_step, np.maximum(bytes_s[0], bytes_s[1] * trains))
        self._rows([{**fill, STEADY: 1}])  # (8)
        if trains and (stages.cycles > 1).any() and np.isfinite(self.cutoff_s):
            row = self._rows([*({new: -1.0, old: 1} for new, old in itertools.pairwise(after)), {after[-1]: -1}])
            self._add(row, (stages.forward_s + stages.backward_s) / scale_s * (low > 0), low - 1)
            self._add(row, (there_s + back_s) / scale_s, passed - 1, links=True)
            if problem.defers:
                covering(({**terms, at: 1} for terms, at in zip(filled, after, strict=False)), stages.waiting_s)
            covering(({**terms, at: 2} for terms, at in zip(drained, after, strict=False)), stages.middle_s)  # (9)
            usual = float(np.median(stages.cycles[stages.cycles > 1]))
            at_s = np.where(stages.cycles <= usual, self.cutoff_s, stages.own_s)
            rest_s = at_s - usual * (at_s - stages.cycled_s) / stages.cycles
            covering(({STEP: -1, at: usual} for at in after[:-1]), rest_s)  # (10)
        if profile.waits_for_calls:
            largest(CALL_FORWARD, stages.call_forward_s, profile.batch_size, bytes_s[0])
            largest(CALL_BACKWARD, stages.call_backward_s, profile.batch_size, bytes_s[1] * (profile.mode == "outputs"))
            gated = {**fill, head[-1]: profile.calls, CALL_FORWARD: profile.calls, CALL_BACKWARD: 1}
            row = self._rows([gated], -(profile.calls - 1) * profile.driver_s_per_call / scale_s)
            self._add(row, (profile.calls - 1) * self._calling_s / scale_s)  # (11)

    def _ends(self) -> dict[int, float]:
        """Bound what comes before the first forward and after the last backward. Return the step without that."""
        bounds, stages, scale_s = self.bounds, self.stages, self.scale_s
        out_s, out_byte_s, back_s, back_byte_s = bounds.driver_s[:, stages.team]
        ranges = Ranges(self.problem.setting.tables, stages.start, stages.end)
        inputs, results = ranges.input_bytes, ranges.result_bytes
        first, fewest = stages.start == 0, bounds.sizes.min()
        begin_s = first * (out_s + inputs * fewest * out_byte_s)
        self._calling_s = begin_s + (stages.end == self.layers) * (back_s + results * fewest * back_byte_s)
        self._add(self._rows([{LEAD: -1}]), stages.lead_s / scale_s)
        outputs, hear_s = self.problem.profile.mode == "outputs", bounds.driver_s[2].min()
        self._driver_s = {"out": (inputs + results * outputs) * out_byte_s, "in": results * back_byte_s}
        for device, tie_s in enumerate(bounds.tie_s):
            own = self.sort == device
            if self.problem.folds and (most_s := bounds.work[0, device, 2].sum() * bounds.trains):
                row = self._rows([{LEAD: -1}], most_s / scale_s)
                self._add(row, own * (stages.optimizer_s + begin_s + first * (most_s + hear_s)) / scale_s)
            if tie_s:
                reads = (stages.start <= bounds.reader) & (bounds.reader < stages.end)
                self._add(self._rows([{TIE: -1}]), own * (first * 1.0 - reads) * tie_s / scale_s)
        return {STEP: -1, LEAD: 1}

    def _queues(self) -> None:
        """Each link, interface and way to the driver carries its messages one at a time."""
        rows = self.problem.profile.rows_per_step / self.scale_s
        for queue, byte_s in self.bounds.queues.items():
            link_s = self.bounds.wire_bytes[self.cut] * byte_s[self.source, self.target] * rows
            stage_s = self._driver_s.get(str(queue), np.zeros(1)) * rows
            # A queue that no plan can keep busy for half the step decides nothing.
            if link_s.max(initial=0) * 2 * self.problem.stack + stage_s.max(initial=0) > 0.5:
                self._add(row := self._rows([{STEP: -1}]), link_s, links=True)  # (4)
                self._add(row, stage_s)

    def model(self, instead_s: float | None = None) -> Model:
        """The program, whose first variables are the stages. At the cost `instead_s`, it may have no plan."""
        model = Model()
        flows: dict[tuple[int, int, bool], dict[int, float]] = defaultdict(dict, {(0, 0, True): {}})
        for start, end, sort in np.column_stack([self.stages.start, self.stages.end, self.sort]).tolist():
            flows[start, sort if start else 0, True][variable := model.variable(0, binary=True)] = 1
            if end < self.layers:
                flows[end, sort, False][variable] = 1
        for cut, source, target in np.column_stack([self.cut, self.source, self.target]).tolist():
            variable = model.variable(0)
            flows[cut, source, False][variable] = flows[cut, target, True][variable] = -1
        columns = len(model.variables)
        for variable in range(self.variables):
            model.variable(variable == STEP)
        none = [] if instead_s is None else [model.variable(min(instead_s / self.scale_s, 1e3), binary=True)]
        flows[0, 0, True] |= dict.fromkeys(none, 1)
        for node, terms in flows.items():
            model.require(terms, not node[0], not node[0])  # (1)
        for values, continuous, limit in zip(self._coefficients, self.continuous, self.limits, strict=True):
            terms = dict(zip((at := np.flatnonzero(values)).tolist(), values[at].tolist(), strict=True))
            terms |= dict.fromkeys(none if limit else (), limit)
            if terms or limit < 0 or max(continuous.values(), default=0) > 0:
                model.require(terms | {columns + int(at): v for at, v in continuous.items()}, upper=limit)
        return model

    def layout(self, values: list[float]) -> Layout | None:
        """The devices and cuts of a solution, if it has a plan."""
        problem, chosen = self.problem, np.flatnonzero(np.array(values[: len(self.sort)]) > 0.5)
        path = self.stages.take(chosen[np.argsort(self.stages.start[chosen])])
        teams = [tuple(problem.devices[device] for device in self.bounds.teams[team]) for team in path.team]
        return problem.layout(teams, [0, *path.end.tolist()], self.bounds.microbatch_size) if teams else None
