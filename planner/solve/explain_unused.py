"""Why each device that a plan leaves out is left out."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import footprint
from planner.cost.ranges import Ranges, split_batch
from planner.solve.baselines import Attempt, Teams, attempt, balanced_cuts
from planner.solve.problem import Problem
from planner.solve.tuning import Scored, Tuner, bare
from planner.spec.units import format_bandwidth, format_bytes, format_seconds

MOST_TRIED = 12
"""Classes of device for which a plan with one of them is made and simulated."""
PLACES = 4


def explain_unused(problem: Problem, chosen: Scored, tuner: Tuner) -> dict[str, str]:
    """Give a sentence for each unused device. The tuner may meet a faster plan on the way."""
    used, usable = set(chosen.layout.devices), set(problem.devices)
    reasons: dict[str, str] = {}
    tried: dict[tuple[int | None, str], str] = {}
    for name in problem.setting.network.names:
        if name in problem.options.exclude:
            reasons[name] = "The option `exclude` names it."
        elif name not in usable:
            reasons[name] = "The driver cannot reach it."
        elif name not in used:
            key = (problem.classes.class_of.get(name), problem.setting.machines[name].kind)
            if key not in tried:
                reason = _useless(problem, chosen.layout, name)
                if reason is None and len(tried) < min(MOST_TRIED, tuner.tries(chosen.layout)) and not tuner.late:
                    reason = _try(problem, chosen, name, tuner)
                vague = "The search found no better plan with it."
                tried[key] = reason or f"{vague}{_handicap(problem, chosen.layout, name)}"
            reasons[name] = tried[key]
    return reasons


def _useless(problem: Problem, layout: Layout, name: str) -> str | None:
    machine, net = problem.setting.machines[name], problem.setting.network
    layers = np.arange(len(problem.profile.layers))
    single, size = Ranges(problem.setting.tables, layers, layers + 1), split_batch(problem.profile, problem.sizes[0])[1]
    runs = ~single.work(machine.kind, size).unfit
    if not runs.any():
        return "It can run none of the layers."
    least = sum(footprint(single, machine.kind, size, 1, recompute=0, replicated=False))
    if (needed := float(np.min(least, where=runs, initial=np.inf))) > machine.memory_bytes:
        return f"It offers {format_bytes(machine.memory_bytes)}, and the smallest layer needs {format_bytes(needed)}."
    if np.isinf(net.latency_s[net.index[name], [net.index[other] for other in layout.devices]]).all():
        return "It cannot connect to any device of the plan."
    return None


def _try(problem: Problem, chosen: Scored, name: str, tuner: Tuner) -> str:
    layout, size = chosen.layout, chosen.layout.microbatch_size
    trials: list[tuple[Attempt, str]] = []
    for teams, how in _ways(problem, layout, name):
        if not trials or not tuner.late:
            trials.append((attempt(problem, teams, balanced_cuts(problem, teams, size), size), how))
    allowed = [(trial, how) for trial, how in trials if not trial.layout or problem.allows(trial.layout)]
    if not allowed:
        return f"The options leave no place for it.{_handicap(problem, layout, name)}"
    trial, how = min(allowed, key=lambda pair: (pair[0].value_s, pair[0].short_bytes))
    if trial.reason or not trial.layout:
        return f"No better plan has it. Tried {how}, {trial.reason}."
    scored = tuner.quick(bare(problem, trial.layout))
    if math.isinf(scored.step_s):
        return "It cannot connect to all the devices that it would need."
    verdict = "too small a gain to rely on" if scored.step_s < chosen.step_s else "no faster"
    if problem.options.objective == "bottleneck":
        verdict = "and the bottleneck is no lower"
    times = f"{format_seconds(scored.step_s)} against {format_seconds(chosen.step_s)}"
    return f"Tried {how}, a step takes {times}, {verdict}.{_handicap(problem, layout, name)}"


def _ways(problem: Problem, layout: Layout, name: str) -> Iterator[tuple[Teams, str]]:
    teams = [stage.devices for stage in layout.stages]
    if problem.options.stages is None and len(teams) < len(problem.profile.layers):
        for at in _spread(len(teams) + 1):
            yield [*teams[:at], (name,), *teams[at:]], "as a stage of its own"
    for at in _spread(len(teams)):
        if len(teams[at]) < problem.largest and teams.count(teams[at]) == 1:
            yield [*teams[:at], (*teams[at], name), *teams[at + 1 :]], f"as a replica beside {teams[at][0]}"
        elif problem.options.stages:
            yield [*teams[:at], (*teams[at][:-1], name), *teams[at + 1 :]], f"in place of {teams[at][-1]}"


def _spread(count: int) -> list[int]:
    return sorted({round(place) for place in np.linspace(0, count - 1, PLACES)})


def _handicap(problem: Problem, layout: Layout, name: str) -> str:
    """What sets the device apart from those in use, as a further sentence."""
    net, size = problem.setting.network, layout.microbatch_size
    slower = max(problem.speed(other, size) for other in layout.devices) / problem.speed(name, size)
    facts = [f"is {slower:.2g} times as slow as the fastest device in use"] * (1.2 < slower < 100)
    facts += ["is over 100 times as slow as the fastest device in use"] * (slower >= 100)
    links = [link for other in layout.devices if (link := net.lookup(name, other)) and math.isfinite(link[1])]
    if links:
        latency_s, bandwidth = max(links, key=lambda link: (link[1], -link[0]))
        facts.append(f"reaches the others at no more than {format_bandwidth(bandwidth)}")
        facts[-1] += f", {format_seconds(latency_s)} away" * (latency_s >= 1e-3)
    return f" It {' and '.join(facts)}." if facts else ""
