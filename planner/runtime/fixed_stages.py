"""Recovery for stages that cannot be cut anew: those of a lost device go, whole, to another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from planner.cost.memory import memory_excess
from planner.cost.simulate import rescore
from planner.driver.recovery import RecoveringDriver
from planner.driver.session import Session
from planner.errors import ConfigError, InfeasibleError, WorkerError
from planner.spec.plan import Plan, PlannedStage


class FixedStagesDriver(RecoveringDriver):
    """A driver whose plans all have the same cuts."""

    def _plan_after(self, faults: Sequence[WorkerError], session: Session) -> Plan:
        assert self.plan is not None
        return reassigned(self.plan, list(session.workers))


def reassigned(plan: Plan, alive: Sequence[str]) -> Plan:
    """The plan without its lost devices. Each stage that has none left goes where the step is then shortest."""
    if set(plan.devices) <= set(alive):
        return plan
    stages = [
        _on(stage, [name for name in stage.devices if name in alive] or stage.devices[:1]) for stage in plan.stages
    ]
    for index in [index for index, stage in enumerate(stages) if stage.devices[0] not in alive]:
        if not (ways := list(_ways(plan, stages, index, alive))):
            raise InfeasibleError(f"None of them has room for stage {index}, which only `planner run` could cut anew.")
        stages = list(min(ways, key=lambda way: way.predicted.step_s).stages)
    return rescore(plan.model_copy(update={"stages": tuple(stages)}))


def _on(stage: PlannedStage, devices: Sequence[str]) -> PlannedStage:
    if tuple(devices) == stage.devices:
        return stage
    return stage.model_copy(update={"devices": tuple(devices), "shares": None, "warmup": None, "defer": None})


def _ways(plan: Plan, stages: Sequence[PlannedStage], index: int, alive: Sequence[str]) -> Iterator[Plan]:
    """A device that runs several stages has no replicas, so it leaves any that it has."""
    for name in (device.name for device in plan.cluster.devices if device.name in alive):
        moved = [_on(stage, [other for other in stage.devices if other != name] or [name]) for stage in stages]
        moved[index] = _on(stages[index], [name])
        with contextlib.suppress(ConfigError):  # Nothing is known of that device, or it cannot run a layer.
            if name not in memory_excess(way := rescore(plan.model_copy(update={"stages": tuple(moved)}))):
                yield way
