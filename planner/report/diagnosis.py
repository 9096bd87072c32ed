"""What limits a step, in a few sentences."""

from __future__ import annotations

from dataclasses import dataclass

from planner.cost.busy import Resource, busy_s
from planner.cost.simulate import simulate
from planner.report.breakdown import Breakdown, breakdown
from planner.report.calibration import DRIVER, Calibration, calibrate
from planner.report.wording import limit_text, listed, overflows
from planner.spec.plan import Plan
from planner.spec.timeline import Timeline
from planner.spec.units import format_bandwidth, format_seconds

_NOTABLE = 0.1
"""The share of a step below which a difference is taken for noise."""
_BUSY = 0.7
"""The share of a step for which a part must work to be the bottleneck by that alone."""


@dataclass(frozen=True)
class Diagnosis:
    """A plan's predicted and measured step, with its bottleneck and the sentences that explain it."""

    plan: Plan
    predicted: Timeline
    measured: Timeline | None
    calibration: Calibration
    bottleneck: Resource
    drifted: tuple[Resource, ...]
    """The parts that cost the run notably more than was planned, the worst first."""
    sentences: tuple[str, ...]
    breakdown: dict[str, Breakdown]
    """Where each device's time went: in the measured step, if there is one."""

    @property
    def step_s(self) -> float:
        return (self.measured or self.predicted).step_s


def diagnose(plan: Plan, measured: Timeline | None = None) -> Diagnosis:
    """Find the bottleneck of the measured step, or of the predicted one if there is none."""
    predicted, fit = simulate(plan), calibrate(plan, measured)
    step = measured or predicted
    busy = busy_s(plan, step)
    losses = _losses(fit, busy, step.step_s) if measured else {}
    drifted = tuple(sorted(losses, key=losses.__getitem__, reverse=True))
    bottleneck = (
        drifted[0] if drifted else max(busy, key=busy.__getitem__, default=Resource("device", plan.devices[:1]))
    )
    sentences = [_comparison(measured.step_s, plan.predicted.step_s)] if measured else overflows(plan)
    share = busy.get(bottleneck, 0) / (step.step_s or 1)
    if drifted:
        sentences += [_drift(part, fit, losses[part], first=part == bottleneck) for part in drifted[:3]]
    elif plan.explanation and (not measured or (share < _BUSY and plan.explanation.limit.kind != "device")):
        limit = plan.explanation.limit
        sentences.append(limit_text(limit, "In the plan, the" if measured else "The"))
        bottleneck = Resource("link" if limit.kind == "sync" else limit.kind, limit.devices)
    else:
        sentences.append(f"The bottleneck is {describe(bottleneck)}, busy for {share:.0%} of the step.")
    if fit.unexplained > 1 + 2 * _NOTABLE:
        lost_s = (step.step_s - fit.driver_s) * (1 - 1 / fit.unexplained)
        sentences.append(
            f"{format_seconds(lost_s)} of the step is explained by no device and no link; other programs on the "
            "machines, or workers that share cores, would do that."
        )
    parts = breakdown(step, plan.devices)
    sentences += _idleness(parts, step.step_s)
    return Diagnosis(plan, predicted, measured, fit, bottleneck, drifted, tuple(sentences), parts)


def describe(part: Resource) -> str:
    """Name a part within a sentence, as in `the link between desk and orin`."""
    if part.kind == "link":
        return f"the {'link between' if len(part.devices) == 2 else 'network among'} {listed(part.devices)}"
    return f"the device {listed(part.devices)}" if part.kind == "device" else "the data loader"


def _losses(fit: Calibration, busy: dict[Resource, float], step_s: float) -> dict[Resource, float]:
    """For each part that was slower than profiled, the time that this cost."""
    slow = [part for part, factor in fit.slowdowns.items() if factor > 1 + _NOTABLE]
    planned_s = simulate(fit.plan).step_s
    losses = {DRIVER: fit.driver_s}
    for part in sorted(slow, key=lambda part: busy[part] * (1 - 1 / fit.slowdowns[part]), reverse=True)[:6]:
        # Slow parts hide each other, so each is judged by what it would cost alone.
        alone = Calibration(fit.plan, fit.profiled, {part: fit.slowdowns[part]})
        losses[part] = alone.simulate().step_s - planned_s
    return {part: lost_s for part, lost_s in losses.items() if lost_s > _NOTABLE * step_s}


def _comparison(measured_s: float, predicted_s: float) -> str:
    return f"The step examined took {format_seconds(measured_s)}, where {format_seconds(predicted_s)} was predicted."


def _drift(part: Resource, fit: Calibration, lost_s: float, *, first: bool) -> str:
    opening = f"The bottleneck is {describe(part)}" if first else f"Also slow is {describe(part)}"
    if part == DRIVER:
        return (
            f"{opening}: the devices wait {format_seconds(lost_s)} in each step for the loop to bring the next batch."
        )
    cost = f"which alone adds {format_seconds(lost_s)} to a step"
    factor = fit.slowdowns[part]
    figures = fit.profiled.network.lookup(*part.devices) if len(part.devices) == 2 else None
    if figures:
        was, now = format_bandwidth(figures[1]), format_bandwidth(figures[1] / factor)
        return f"{opening}: it carried about {now} where the plan counts on {was}, {cost}."
    return f"{opening}: it took {factor:.1f} times as long as when it was profiled, {cost}."


def _idleness(parts: dict[str, Breakdown], step_s: float) -> list[str]:
    """Why several devices are not that many times as fast as one."""
    if len(parts) < 2 or not step_s:
        return []
    causes = {
        "link_s": "waiting for a link",
        "stage_s": "waiting for another stage",
        "sync_s": "syncing gradients",
        "driver_s": "waiting for data",
    }
    shares = {key: sum(getattr(part, key) for part in parts.values()) / len(parts) / step_s for key in causes}
    notable = [
        f"{shares[key]:.0%} {causes[key]}"
        for key in sorted(causes, key=lambda key: -shares[key])
        if shares[key] >= 0.02
    ]
    computing = f"On average the {len(parts)} devices compute for {1 - sum(shares.values()):.0%} of the step"
    return [f"{computing}, and spend {listed(notable)}." if notable else f"{computing}."]
