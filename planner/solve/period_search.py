"""Further candidates, for when the best plan lacks the memory to hide its transfers.

The objective takes transfers to overlap with computing. Under 1F1B they do so only with enough micro-batches in
flight. Where the simulator shows that they do not, a bisection looks for the shortest period at which some plan has
the memory for all that it must hold.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import with_windows
from planner.schedule.orders import windows
from planner.solve.branch import ROUNDS, Candidate
from planner.solve.graph import Path, StageGraph
from planner.solve.labels import run_labelling
from planner.solve.period import TargetPeriod
from planner.solve.pricing import Column, improve
from planner.solve.problem import Problem
from planner.solve.relaxation import Box, Links, Prices, Relaxation
from planner.solve.tuning import Tuner, bare

TRIES, KEPT, WIDTH, WORTH_IT = 7, 3, 600, 0.02
PART = 1 / 3
"""Where in the bracket a period is tried. The answer is mostly near its low end."""
PRECISION = 0.005
"""The precision of the period, as a part of the step."""


def search_periods(problem: Problem, candidates: Sequence[Candidate], tuner: Tuner, deadline: float) -> None:
    """If the best candidate waits for its links, simulate plans that have the memory not to."""
    if not (candidates and problem.windowed) or problem.gated:
        return
    (least_s, layout), best_s, deadline = candidates[0], tuner.best.step_s, deadline - 4 * tuner.longest_s
    if len(layout.stages) > 1 and best_s > least_s * (1 + WORTH_IT):
        narrowed = problem.with_groups_of(other.layout for other in candidates)
        with contextlib.suppress(TimeoutError):
            graph = StageGraph(narrowed, layout.microbatch_size, best_s, deadline, periodic=True)
            found = _quickest(graph, least_s * (1 + WORTH_IT / 2), best_s, deadline)
            for other in found[: min(KEPT, tuner.tries(layout) + 1)]:
                if not tuner.late and (tuner.score(other).step_s == np.inf or tuner.tries(other)):
                    tuner.quick(bare(problem, other))


def _quickest(graph: StageGraph, enough_s: float, cutoff_s: float, deadline: float) -> list[Layout]:
    """Plans that keep to a period, with their warm-ups; the best first. One below `enough_s` ends the search."""
    periods = graph.formula.count * graph.formula.fullness - 1
    if periods <= 0 or not len(graph.arcs.start):
        return []
    links, prices, arcs = Links(graph), Prices.by_speed(graph), np.arange(len(graph.arcs.start))
    least_s, work, speed = graph.problem.least_work(graph.microbatch_size)
    low_s, high_s = work.sum() / speed * periods, cutoff_s - least_s.sum()
    found: list[tuple[float, Layout]] = []
    columns: list[Column] = []
    for _ in range(TRIES):
        if not PRECISION * cutoff_s < high_s - low_s < np.inf or time.monotonic() > deadline:
            break
        target = TargetPeriod(low_s + (high_s - low_s) * PART, periods)
        relaxation = Relaxation(graph, links, Box(target.steady_s, target.steady_s), arcs, target)
        priced = improve(relaxation, prices, columns, cutoff_s, ROUNDS, deadline)
        plans = []
        if priced.distances.bound_s < cutoff_s:
            prices, columns = priced.prices, priced.columns
            plans = run_labelling(relaxation, prices, priced.distances, cutoff_s, WIDTH, deadline).plans
        if not plans:
            low_s = target.steady_s
            continue
        high_s = target.steady_s
        for value_s, path in sorted(plans)[:KEPT]:
            # Its waits can stretch a plan's period up to the target period.
            found.append((value_s - graph.arcs.steady_s[list(path)].max() + high_s, warmed(graph, path, target)))
        if min(value_s for value_s, _ in found) < enough_s:
            break
    return list(dict.fromkeys(layout for _, layout in sorted(found, key=lambda pair: pair[0])))


def warmed(graph: StageGraph, path: Path, target: TargetPeriod) -> Layout:
    """The layout of a path, with the warm-ups that keep it to the target period."""
    layout, arcs = graph.layout(path), graph.arcs.take(np.array(path))
    idle_s = target.idle_s(arcs.steady_s, graph.widths[arcs.group], graph.gaps[arcs.group])
    pairs = arcs.group[:-1], arcs.group[1:]
    trips_s = np.append(graph.link_s[pairs] + graph.crossing_bytes[arcs.end[:-1]] * graph.link_byte_s[pairs], 0)
    extras, left_s = np.zeros(len(path), dtype=np.int64), np.zeros(())
    for at in reversed(range(len(path))):
        extra, left_s = target.cover(trips_s[at] - left_s, idle_s[at])
        extras[: at + 1] += extra
    extras[-1] = 0
    count = graph.formula.count
    usual = windows(layout.stages, "1f1b", count, "loss")
    return with_windows(graph.problem.setting, layout, np.minimum(usual + extras, min(count, graph.reach)).tolist())
