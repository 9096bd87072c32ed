"""The plans that people make without a solver."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import excess, layout_memory
from planner.cost.objective import layout_value
from planner.cost.ranges import split_batch
from planner.schedule.topology import Floats
from planner.solve.problem import Problem
from planner.spec.plan import Baseline, BaselineName
from planner.spec.units import format_bytes

Teams = Sequence[tuple[str, ...]]

MOST_ACTIONS = 5_000
"""Beyond this, only the variant of a baseline that is best by the formula is simulated."""
HUGE_ACTIONS, FAR_BEHIND = 40_000, 1.5
"""A baseline that is this large, and this much worse than the plan by the formula, is not simulated."""

_NO_LINK = "it needs a link that cannot be used, or of which nothing is known"


class Attempt(NamedTuple):
    """A layout with its value by the formula, or the reason why it cannot run and the bytes that it lacks."""

    layout: Layout | None
    value_s: float = math.inf
    reason: str | None = None
    short_bytes: float = math.inf


def baseline_trials(problem: Problem) -> dict[BaselineName, list[Attempt]]:
    """Lay out each baseline at every micro-batch size, with the usual warm-up, recomputing only where it must."""
    layers, machines = len(problem.profile.layers), problem.setting.machines
    chain = [(name,) for name in problem.devices[:layers]]
    memory = np.array([machines[name].memory_bytes for (name,) in chain], dtype=float)
    memory = memory if np.isfinite(memory).all() else np.ones(len(chain))
    roomiest_first = sorted(problem.devices, key=lambda name: -machines[name].memory_bytes)
    singles = {machines[name].kind: name for name in reversed(roomiest_first)}
    shapes: dict[BaselineName, list[tuple[Teams, list[int]]]] = {
        "single device": [([(name,)], [0, layers]) for name in singles.values()],
        "data parallel": [([tuple(problem.devices)], [0, layers])],
        "even split": [(chain, divide(np.ones(layers), np.ones(len(chain))))],
        "split by memory": [(chain, divide(problem.setting.tables.layers[0], memory))],
    }
    return {
        name: [attempt(problem, teams, cuts, size) for teams, cuts in shape for size in problem.sizes]
        for name, shape in shapes.items()
    }


def score_baseline(
    problem: Problem, name: BaselineName, trials: list[Attempt], plan_s: float, simulate: Callable[[Layout], float]
) -> Baseline:
    """Report the fastest of a baseline's trials, or why none runs. `plan_s` is the value of the best plan."""
    running = sorted(((t.value_s, t.layout) for t in trials if t.layout and not t.reason), key=lambda pair: pair[0])
    if not running:
        return Baseline(name=name, reason=min(trials, key=lambda trial: trial.short_bytes).reason)
    if sum(actions(problem, layout) for _, layout in running) > MOST_ACTIONS:
        del running[1:]
    step_s, layout = running[0]
    simulated = actions(problem, layout) < HUGE_ACTIONS or step_s < FAR_BEHIND * plan_s
    if simulated:
        timed = ((simulate(other), other) for _, other in running)
        step_s, layout = min(timed, key=lambda pair: pair[0])
    if math.isinf(step_s):
        return Baseline(name=name, reason=_NO_LINK)
    return Baseline(
        name=name,
        step_s=step_s,
        stages=layout.stages,
        microbatch_size=layout.microbatch_size,
        allowed=problem.allows(layout),
        simulated=simulated,
    )


def actions(problem: Problem, layout: Layout) -> int:
    """Count the forwards and backwards that simulating the layout plays."""
    return 2 * len(layout.stages) * split_batch(problem.profile, layout.microbatch_size)[0]


def divide(amounts: Floats, weights: Floats) -> list[int]:
    """Cuts that give each stage at least one layer, and a part of the amounts near its weight."""
    amounts, weights = (values if values.sum() else np.ones(len(values)) for values in (amounts, weights))
    running = np.cumsum([0, *amounts]) / amounts.sum()
    cuts = [0]
    for index, part in enumerate(np.cumsum(weights[:-1]) / weights.sum(), 1):
        nearest = int(np.abs(running - part).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(amounts) - len(weights) + index))
    return [*cuts, len(amounts)]


def balanced_cuts(problem: Problem, teams: Teams, microbatch_size: int) -> list[int]:
    """Cuts that give each device work by its speed, in equal parts for its stages."""
    stages = Counter(name for team in teams for name in team)
    times = problem.layer_s(problem.setting.machines[teams[0][0]].kind, microbatch_size)
    speeds = [sum(problem.speed(name, microbatch_size) / stages[name] for name in team) for team in teams]
    return divide(np.where(np.isfinite(times), times, 0), np.array(speeds))


def attempt(problem: Problem, teams: Teams, cuts: Sequence[int], microbatch_size: int) -> Attempt:
    """Lay these teams out between these cuts, and value the layout or say why it cannot run."""
    setting, layout = problem.setting, problem.layout(teams, cuts, microbatch_size)
    if layout is None:
        return Attempt(None, reason=f"the batch has fewer micro-batches than the {max(map(len, teams))} replicas")
    if reason := problem.obstacle(layout):
        return Attempt(None, reason=reason)
    over = excess(setting.machines, layout_memory(setting, layout))
    if over and len(problem.recomputes) > 1:
        short = {name for name in layout.devices if name in over or setting.machines[name].pool in over}
        thrifty = tuple(
            stage.model_copy(update={"recompute": bool(short & set(stage.devices))}) for stage in layout.stages
        )
        still = excess(setting.machines, layout_memory(setting, replace(layout, stages=thrifty)))
        if _shortfall(still) < _shortfall(over):
            layout, over = replace(layout, stages=thrifty), still
    if over:
        name, (needed, offered) = max(over.items(), key=lambda item: item[1][0] - item[1][1])
        reason = f"{name} would need {format_bytes(needed)} and offers {format_bytes(offered)}"
        return Attempt(layout, math.inf, reason, _shortfall(over))
    value_s = layout_value(setting, layout, "step")
    if not math.isfinite(value_s):
        return Attempt(None, reason=_NO_LINK)
    return Attempt(layout, value_s)


def _shortfall(over: dict[str, tuple[int, int]]) -> int:
    return max((needed - offered for needed, offered in over.values()), default=0)
