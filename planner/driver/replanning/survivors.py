"""What is left of a job's profile, options and stages once it has lost devices."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any

from planner.cost.memory import memory_excess
from planner.cost.simulate import rescore
from planner.driver.session import Session
from planner.errors import ConfigError, InfeasibleError, WorkerError
from planner.protocol.errors import LostError, RemoteError
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan, PlannedStage
from planner.spec.profile import Profile

_TIME_LIMIT_S = 8.0


def with_relays(profile: Profile, session: Session) -> Profile:
    """Give each pair that has to be relayed now, but was not when it was measured, the figures of that detour."""
    known = {(link.source, link.target): link for link in profile.links}
    detours = {}
    for one, other in permutations(session.workers, 2):
        legs, old = [known.get((one, None)), known.get((None, other))], known.get((one, other))
        rates = [leg.bandwidth_bytes_per_s for leg in legs if leg and leg.bandwidth_bytes_per_s]
        if session.relayed(one, other) and old and not old.relayed and len(rates) == len(legs):
            figures = {
                "bandwidth_bytes_per_s": 1 / sum(1 / rate for rate in rates),
                "latency_s": sum(leg.latency_s for leg in legs if leg),
            }
            detours[one, other] = old.model_copy(update=figures | {"relayed": True})
    return profile.model_copy(update={"links": tuple((known | detours).values())}) if detours else profile


def capped(cluster: Cluster, caps: dict[str, int | None]) -> Cluster:
    """The cluster with these limits on its devices' memory."""
    devices = [
        device.model_copy(update={"memory_bytes": caps.get(device.name, device.memory_bytes)})
        for device in cluster.devices
    ]
    return cluster.model_copy(update={"devices": tuple(devices)})


def deaths(faults: Sequence[WorkerError]) -> Counter[str]:
    """How often each worker's process was lost."""
    fatal = [fault for fault in faults if not isinstance(fault, RemoteError) or fault.broken]
    return Counter(fault.device for fault in fatal if isinstance(fault, (LostError, RemoteError)) and fault.device)


def hopeless(faults: Sequence[WorkerError]) -> set[str]:
    """The workers that keep coming back only to fail again."""
    return {device for device, count in deaths(faults).items() if count > 2}


def for_survivors(options: Options, cluster: Cluster) -> Options:
    """The options as far as they can still hold on these devices."""
    names = {device.name for device in cluster.devices}
    pin = {layer: name for layer, name in options.pin.items() if name in names}
    return options.model_copy(
        update={"exclude": (), "pin": pin, "stages": options.stages and min(options.stages, len(names))}
    )


def relaxed(options: Options, plan: Plan, cluster: Cluster) -> list[Options]:
    """Options to try in turn, each with less of what was asked for, since going on matters more. The micro-batch size
    goes last: it decides dropout's masks."""
    asked: dict[str, Any] = for_survivors(options, cluster).model_dump() | {
        "time_limit": min(options.time_limit, _TIME_LIMIT_S),
        "kept_size": plan.microbatch_size,
    }
    free = asked | {"stages": None, "use_all_devices": False}
    return [Options.of(**each) for each in (asked, free, free | {"kept_size": None})]


def reassigned(plan: Plan, alive: Sequence[str]) -> Plan:
    """The plan less its lost devices, with the same cuts. A stage that has none goes where the step is shortest."""
    if set(plan.devices) <= set(alive):
        return plan
    stages = [
        _on(stage, [name for name in stage.devices if name in alive] or stage.devices[:1]) for stage in plan.stages
    ]
    if plan.row_shares > 1:  # Replicas that sum batch statistics are equally many in every stage.
        count = min(len(stage.devices) for stage in stages)
        stages = [_on(stage, stage.devices[:count]) for stage in stages]
        plan = plan.model_copy(update={"microbatch_size": -(-plan.profile.batch_size // count)})
    for index in [index for index, stage in enumerate(stages) if stage.devices[0] not in alive]:
        if not (ways := list(_ways(plan, stages, index, alive))):
            raise InfeasibleError(f"None of them has room for stage {index}, which only `planner run` could cut anew.")
        stages = list(min(ways, key=lambda way: way.predicted.step_s).stages)
    left = rescore(plan.model_copy(update={"stages": tuple(stages)}))
    if plan.profile.batch_statistics and memory_excess(left):
        raise InfeasibleError("They have no room for larger shares of the batch, all of which BatchNorm has to see.")
    return left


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
