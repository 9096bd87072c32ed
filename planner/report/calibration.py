"""The slowdowns of devices and links under which the simulator repeats a measured step."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from planner.cost.busy import COMPUTE, Resource, busy_s, spans_by_device
from planner.cost.simulate import simulate
from planner.errors import ConfigError
from planner.report.scenario import Scenario
from planner.spec.plan import Plan
from planner.spec.timeline import Timeline

_ROUNDS = 5
_MAX_FACTOR = 1e4


DRIVER = Resource("driver")


@dataclass(frozen=True)
class Calibration:
    """A plan, with the slowdowns that make its simulation match a measured step."""

    plan: Plan
    profiled: Scenario
    slowdowns: dict[Resource, float]
    """How many times as long as profiled each part took."""
    driver_s: float = 0
    unexplained: float = 1
    """The measured time of the pipeline over the time that is simulated with the slowdowns."""

    def scenario(self) -> Scenario:
        """The profile and cluster with the slowdowns applied."""
        devices = {part.devices[0]: factor for part, factor in self.slowdowns.items() if part.kind == "device"}
        links = {
            frozenset(pair): factor
            for part, factor in self.slowdowns.items()
            for pair in itertools.combinations(part.devices, 2)
        }
        return self.profiled.with_slowdowns(devices).with_link_slowdowns(links)

    def restoring(self, part: Resource) -> Calibration:
        """Copy the calibration with one part as it was profiled."""
        slowdowns = {other: factor for other, factor in self.slowdowns.items() if other != part}
        return replace(self, slowdowns=slowdowns, driver_s=0 if part == DRIVER else self.driver_s)

    def simulate(self) -> Timeline:
        """Play the plan's step with the slowdowns."""
        return simulate(self.scenario().holding(self.plan))

    def real_s(self, simulated_s: float) -> float:
        """The step time to expect of a plan that is simulated at this."""
        return simulated_s * self.unexplained + self.driver_s


def calibrate(plan: Plan, measured: Timeline | None) -> Calibration:
    """Fit the slowdowns to a measured step of this plan. Without one, there are none."""
    fit = Calibration(plan, Scenario.of(plan.profile, plan.cluster, set(plan.options.exclude) - set(plan.devices)), {})
    if measured is None:
        return fit
    ran = set(spans_by_device(measured, COMPUTE))
    if not ran or not ran <= set(plan.devices):
        raise ConfigError(
            f"The timeline is of a run on {', '.join(sorted(ran)) or 'no device'}, and the plan uses "
            f"{', '.join(plan.devices)}. Record plan and run together, with `planner run --record`."
        )
    wanted = busy_s(plan, measured)
    # Busy time is not proportional to a slowdown, because of latency and queues, so the factors are found in rounds.
    for _ in range(_ROUNDS):
        found = busy_s(plan, fit.simulate())
        factors = {part: fit.slowdowns.get(part, 1) * wanted[part] / found[part] for part in wanted if part in found}
        fit = replace(fit, slowdowns={part: min(max(f, 1 / _MAX_FACTOR), _MAX_FACTOR) for part, f in factors.items()})
    driver_s, simulated_s = min(measured.driver_s, measured.step_s), fit.simulate().step_s
    unexplained = (measured.step_s - driver_s) / simulated_s if simulated_s else 1
    return replace(fit, driver_s=driver_s, unexplained=unexplained)
