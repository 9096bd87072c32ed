"""Notices a device or a link that stays slower than the plan counts on."""

from __future__ import annotations

import time
from collections.abc import Callable

from planner.cost.busy import Resource, busy_s
from planner.cost.correction import telling_ratios
from planner.cost.simulate import simulate
from planner.spec.plan import Plan
from planner.spec.timeline import Timeline

LOOK_EVERY_S = 10.0
LOOKS = 6
"""The number of looks in a row that must agree, so that a passing disturbance says nothing."""
_NOTABLE = 1.3


class Drift:
    """Compares measured steps with the plan now and then. Each slow part is named once for each plan."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._planned: tuple[dict[Resource, float], float] | None = None
        self._factors: dict[Resource, list[float]] = {}
        self._told: set[Resource] = set()
        self._look_at_s = 0.0
        self.adapts = False
        """Whether the job is planned again when a device's speed has changed."""
        self.changed = False
        """Whether one has. Whoever adapts sets this back."""

    def due(self, plan: Plan) -> bool:
        """Whether it is time to look."""
        if plan is not self._plan:
            self._plan, self._planned, self._factors, self._told = plan, None, {}, set()
            self._look_at_s = time.monotonic() + LOOK_EVERY_S
        return time.monotonic() >= self._look_at_s

    def look(self, plan: Plan, timeline: Callable[[], Timeline], *, as_planned: bool) -> list[str]:
        """What to tell the user after a step. `as_planned` says that its calls were those that were planned."""
        if not self.due(plan):
            return []
        self._look_at_s = time.monotonic() + LOOK_EVERY_S
        if self._planned is None:
            simulated = simulate(plan)
            self._planned = busy_s(plan, simulated), simulated.step_s
        measured = busy_s(plan, timeline())
        off = slow_parts(*self._planned, measured, as_planned=as_planned)
        off |= _quick_devices(self._planned[0], measured) if as_planned else {}
        self._factors = {part: [*self._factors.get(part, ())[-LOOKS:], factor] for part, factor in off.items()}
        lasting = [part for part, factors in self._factors.items() if len(factors) >= LOOKS and part not in self._told]
        self._told.update(lasting)
        mended = [part for part in lasting if part.kind == "device" and self.adapts and as_planned]
        self.changed |= bool(mended)
        least = {part: min(self._factors[part]) for part in lasting}
        return [_message(part, factor, mended=part in mended) for part, factor in least.items() if factor > 1]


def _quick_devices(planned: dict[Resource, float], measured: dict[Resource, float]) -> dict[Resource, float]:
    factors = telling_ratios(measured, {part: seconds for part, seconds in planned.items() if part.kind == "device"})
    return {part: factor for part, factor in factors.items() if factor * _NOTABLE < 1}


def slow_parts(
    planned: dict[Resource, float], step_s: float, measured: dict[Resource, float], *, as_planned: bool
) -> dict[Resource, float]:
    """How many times as long as planned each part took, of those that make the step notably longer.

    For other work than was planned, the device that is least behind tells how much more work it is.
    """
    factors = {part: measured[part] / planned[part] for part in measured if part in planned}
    work = 1.0 if as_planned else min((f for part, f in factors.items() if part.kind == "device"), default=1.0)
    return {
        part: factor / work
        for part, factor in factors.items()
        # A link's latency does not shrink with the work.
        if factor > _NOTABLE * (work if part.kind == "device" else max(work, 1))
        and measured[part] > (1 + _NOTABLE) / 2 * step_s * work
    }


def _message(part: Resource, factor: float, *, mended: bool) -> str:
    cause = "Is it throttled, or shared?" if part.kind == "device" else "Is other traffic on it?"
    subject = f"the {'device' if part.kind == 'device' else 'link between'} {' and '.join(part.devices)}"
    remedy = "If it will stay so, `pipe.replan()` measures again and moves layers, and loses no state."
    return (
        f"For a while now, {subject} has taken {factor:.1f} times as long as the plan counts on, and holds up "
        f"every step. {cause} {'It is given less, if that pays.' if mended else remedy}"
    )
