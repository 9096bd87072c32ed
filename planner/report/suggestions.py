"""Changes that would shorten the step, each with its gain from solving again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from planner.cost.busy import Resource
from planner.cost.simulate import simulate
from planner.errors import ConfigError, InfeasibleError
from planner.report.calibration import DRIVER, Calibration
from planner.report.diagnosis import Diagnosis, describe
from planner.report.scenario import Scenario
from planner.report.wording import listed, overflows
from planner.solve.search import solve
from planner.spec.options import Options
from planner.spec.units import format_bandwidth, format_seconds

_WORTH_SAYING = 1.03
_REPLAN = "plan"
_SETTINGS = ("compress", "time_limit", "solver", "exclude", "calls_per_step")
_REMEDIES = {
    "device": "look for throttling or another program on it",
    "link": "look for other traffic, or a slower route",
}


@dataclass(frozen=True)
class Suggestion:
    """A change in words, with the step time that it is expected to give."""

    text: str
    step_s: float
    gain: float
    """How many times as many samples would be trained in a second."""


class _Change(NamedTuple):
    text: str
    scenario: Scenario
    fit: Calibration
    options: dict[str, Any] | None
    """The options to solve with. None keeps the plan, which was solved for this very scenario."""
    target: str = ""
    """The kind of part that it relieves."""


def suggest(
    diagnosis: Diagnosis, time_limit_s: float = 3, progress: Callable[[str, int, int], None] | None = None
) -> list[Suggestion]:
    """Solve again for each change, and list those that gain: what relieves the bottleneck first, then by gain."""
    plan, ranked = diagnosis.plan, []
    changes, free_gain = list(_changes(diagnosis)), 1.0
    for index, change in enumerate(changes):
        if progress:
            progress("Solving again for each change", index, len(changes))
        # The present stages are an option too, and may be better than what a short search finds.
        same_batch = change.scenario.profile.batch_size == plan.profile.batch_size
        times = [simulate(change.scenario.holding(plan)).step_s] if same_batch and not overflows(plan) else []
        if change.options is not None:
            options = {**change.options, "time_limit": time_limit_s, "exclude": ()}
            with suppress(InfeasibleError, ConfigError):
                times.append(solve(change.scenario.profile, change.scenario.cluster, **options).predicted.step_s)
        if not times:
            continue
        step_s = change.fit.real_s(min(times))
        gain = diagnosis.step_s / (step_s or math.inf) * change.scenario.profile.batch_size / plan.profile.batch_size
        # A change must beat solving again by itself, or it would be credited with that gain.
        if gain >= _WORTH_SAYING * free_gain:
            free_gain = gain if change.target == _REPLAN else free_gain
            first = bool(diagnosis.drifted) and index == 0
            relieves = change.target == diagnosis.bottleneck.kind and gain >= 1.1
            ranked.append(((not first, not relieves, -gain), Suggestion(change.text, step_s, gain)))
    return [suggestion for _, suggestion in sorted(ranked, key=lambda entry: entry[0])]


def _changes(diagnosis: Diagnosis) -> Iterator[_Change]:
    plan, fit = diagnosis.plan, diagnosis.calibration
    options, now = plan.options.model_dump(), fit.scenario()
    for part in diagnosis.drifted[:3]:
        restored = fit.restoring(part)
        yield _Change(_restoration(part, fit), restored.scenario(), restored, None, part.kind)
    if any(part != DRIVER for part in diagnosis.drifted):
        yield _Change("Plan again for the speeds that were measured (--refresh)", now, fit, options, _REPLAN)
    elif plan.solver.status == "edited":
        yield _Change("Let the solver choose the plan", now, fit, options, _REPLAN)
    elif plan.solver.status == "feasible":
        yield _Change("Solve for longer (--time-limit)", now, fit, options, _REPLAN)
    chosen = [key for key, value in options.items() if key not in _SETTINGS and value != getattr(Options(), key)]
    if chosen:
        flags = listed([f"--{key.replace('_', '-')}" for key in chosen])
        yield _Change(f"Solve without {flags}", now, fit, {key: options[key] for key in ("solver", "compress")})
    if not any(part.kind == "link" for part in diagnosis.drifted):
        for text, scenario in _better_links(diagnosis, now):
            yield _Change(text, scenario, fit, options, "link")
    busiest = max(plan.devices, key=lambda name: diagnosis.breakdown[name].compute_s)
    if Resource("device", (busiest,)) not in diagnosis.drifted:
        faster = now.with_slowdowns({busiest: 0.5})
        yield _Change(f"Replace {busiest} with a device twice as fast", faster, fit, options, "device")
    fastest = min(plan.devices, key=now.speed_s)
    yield _Change(f"Add another machine like {fastest}", now.with_copy(fastest), fit, options)
    offered = plan.predicted.offered_bytes
    if any(plan.predicted.memory_bytes.get(name, 0) > cap / 2 for name, cap in offered.items()):
        yield _Change("Give each device twice the memory", now.with_memory(2), fit, options, "memory")
    if plan.profile.reads_loss and plan.profile.calls > 1 and plan.profile.mode == "loss":
        yield _Change(
            "Read the losses after the step's last call, not after each", now.without_reads(), fit, options, "bubble"
        )
    if len(plan.devices) > 1:
        size = plan.profile.batch_size * 2
        text = f"Double the batch to {size} samples, if the training allows it"
        # Loading twice the samples takes twice as long.
        slower_loop = replace(fit, driver_s=fit.driver_s * 2)
        yield _Change(text, now.with_batch_size(size), slower_loop, options, "bubble")


def _restoration(part: Resource, fit: Calibration) -> str:
    if part == DRIVER:
        return f"Take the {format_seconds(fit.driver_s)} of loading out of the loop: prefetch in DataLoader workers"
    return f"Bring {describe(part)} back to the speed in the plan: {_REMEDIES[part.kind]}"


def _better_links(diagnosis: Diagnosis, now: Scenario) -> Iterator[tuple[str, Scenario]]:
    plan, network = diagnosis.plan, now.network
    groups = [stage.devices for stage in plan.stages]
    if len(plan.devices) == 1:
        groups.append(tuple(name for name in network.names if name not in plan.devices))
    neighbours = [*itertools.pairwise(groups), *((group, group) for group in groups[: len(plan.stages)])]
    pairs = [(one, other) for ones, others in neighbours for one in ones[:32] for other in others[:32] if one != other]
    figures = {pair: found for pair in pairs if (found := network.lookup(*pair)) and math.isfinite(found[1])}
    if not figures:
        return
    slowest = min(figures, key=lambda pair: figures[pair][1])
    latency_s, bandwidth = max(found[0] for found in figures.values()), figures[slowest][1]
    wanted = 10 ** round(math.log10(bandwidth * 80)) / 8
    slow = network.byte_s[:-1, :-1] > 1 / wanted
    if np.count_nonzero(slow | slow.T) == 2:
        link = describe(Resource("link", slowest))
        text = f"Raise {link} from {format_bandwidth(bandwidth)} to {format_bandwidth(wanted)}"
    else:
        text = f"Raise every link to at least {format_bandwidth(wanted)}; the slowest has {format_bandwidth(bandwidth)}"
    yield text, now.with_each_link("bandwidth_bytes_per_s", lambda present: max(present, wanted))
    if latency_s > 2e-3:
        text = f"Move the machines to one site, to cut latency from {format_seconds(latency_s)} to 1 ms"
        yield text, now.with_each_link("latency_s", lambda present: min(present, 1e-3))
