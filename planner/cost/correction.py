"""Feeds measured steps back into a profile."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from planner.cost.busy import COMPUTE, length, spans_by_device
from planner.cost.devices import resolve_devices
from planner.cost.simulate import rescore, simulate
from planner.spec.plan import Baseline, Explanation, Plan
from planner.spec.profile import Profile, Timing
from planner.spec.timeline import Timeline

K = TypeVar("K")

_ENOUGH_WORK = 0.25
"""The share of the busiest device's work that another must have for its times to count."""
_ALIKE = 1.04
"""A device that is within this factor of its kind stays of that kind."""


def _computing_s(timeline: Timeline) -> dict[str, float]:
    return {device: length(spans) for device, spans in spans_by_device(timeline, COMPUTE).items()}


def slowdowns(plan: Plan, steps: Sequence[Timeline]) -> dict[str, float]:
    """How many times as long as its profile says each device computed, at the median of these steps."""
    planned, measured = _computing_s(simulate(plan)), [_computing_s(step) for step in steps]
    found = {name: statistics.median(step.get(name, 0) for step in measured) for name in planned}
    return telling_ratios(found, planned)


def telling_ratios(measured: Mapping[K, float], planned: Mapping[K, float]) -> dict[K, float]:
    """Measured over planned time, for the devices that have enough work to tell their speed by.

    A little work in bursts escapes a quota or a thermal limit, and is mostly overhead.
    """
    pairs = {key: (measured[key], planned[key]) for key in planned if measured.get(key) and planned[key]}
    least_s = _ENOUGH_WORK * max(map(min, pairs.values()), default=0)
    return {key: found_s / planned_s for key, (found_s, planned_s) in pairs.items() if found_s >= least_s}


def corrected(plan: Plan, profile: Profile, factors: Mapping[str, float]) -> Profile:
    """A profile with its times multiplied. Devices without a factor are taken to be off as the others are."""
    if not factors:
        return profile
    machines, by_kind = resolve_devices(plan.profile, plan.cluster, plan.devices), defaultdict(list)
    for name, factor in factors.items():
        by_kind[machines[name].hardware].append(factor)
    usual = defaultdict(
        lambda: statistics.median(factors.values()), {k: statistics.mean(f) for k, f in by_kind.items()}
    )
    devices, own_kinds = [], {}
    for device in profile.devices:
        factor = factors.get(device.name, usual[device.kind])
        apart = not 1 / _ALIKE < factor / usual[device.kind] < _ALIKE and len(by_kind[device.kind]) > 1
        if apart and plan.cluster.device(device.name).kind is None:
            own_kinds[kind := f"{device.kind}, as {device.name}"] = device.kind, factor
            device = device.model_copy(update={"kind": kind})
        devices.append(device)

    def slowed(timings: Sequence[Timing]) -> list[Timing]:
        return [*(timing.slowed(usual[timing.kind]) for timing in timings), *as_new_kinds(timings, own_kinds)]

    return profile.retimed(slowed).model_copy(update={"devices": tuple(devices)})


def as_new_kinds(timings: Sequence[Timing], kinds: Mapping[str, tuple[str, float]]) -> list[Timing]:
    """The timings of new kinds, each of which takes so many times as long as an old one."""
    return [
        timing.slowed(factor).model_copy(update={"kind": new})
        for new, (old, factor) in kinds.items()
        for timing in timings
        if timing.kind == old
    ]


def _retimed(plan: Plan, step_s: Callable[[Baseline], float]) -> Explanation | None:
    if plan.explanation is None:
        return None
    baselines = (b.model_copy(update={"step_s": step_s(b)}) if b.step_s else b for b in plan.explanation.baselines)
    return plan.explanation.model_copy(update={"baselines": tuple(baselines)})


def predicted_anew(plan: Plan, profile: Profile) -> Plan:
    """A plan and its baselines under a corrected profile. What the solver said of it stays, for the old one."""
    moved = plan.model_copy(update={"profile": profile})

    def step_s(baseline: Baseline) -> float:
        layout = {"stages": baseline.stages, "microbatch_size": baseline.microbatch_size}
        return rescore(moved.model_copy(update=layout)).predicted.step_s

    return moved.model_copy(update={"predicted": rescore(moved).predicted, "explanation": _retimed(plan, step_s)})


def lengthened(plan: Plan, by_s: float) -> Plan:
    """A plan and its baselines with a time added to the step. That stays as long as its busiest device."""
    by_s = max(by_s, max(plan.predicted.busy_s.values()) - plan.predicted.step_s)
    predicted = plan.predicted.model_copy(update={"step_s": plan.predicted.step_s + by_s})
    explanation = _retimed(plan, lambda baseline: (baseline.step_s or 0) + by_s)
    return plan.model_copy(update={"predicted": predicted, "explanation": explanation})
