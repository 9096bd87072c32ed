"""The plan with which a job goes on after a fault."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import permutations
from typing import Any

from planner.driver.session import Session
from planner.driver.sharing import MemoryShare, solve_plainly
from planner.errors import InfeasibleError, WorkerError
from planner.protocol.errors import LostError, RemoteError
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

_TIME_LIMIT_S = 8.0
_AFTER_OUT_OF_MEMORY = 0.75
"""The share of its predicted memory that a device is trusted with after it ran out."""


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


def _capped(cluster: Cluster, caps: dict[str, int | None]) -> Cluster:
    devices = [
        device.model_copy(update={"memory_bytes": caps.get(device.name, device.memory_bytes)})
        for device in cluster.devices
    ]
    return cluster.model_copy(update={"devices": tuple(devices)})


def _deaths(faults: Sequence[WorkerError]) -> Counter[str]:
    fatal = [fault for fault in faults if not isinstance(fault, RemoteError) or fault.broken]
    return Counter(fault.device for fault in fatal if isinstance(fault, (LostError, RemoteError)) and fault.device)


def hopeless(faults: Sequence[WorkerError]) -> set[str]:
    """The workers that keep coming back only to fail again."""
    return {device for device, count in _deaths(faults).items() if count > 2}


def best_for(share: MemoryShare, options: Options, session: Session, caps: Mapping[str, int] = {}) -> Plan:
    """Solve for the workers of `session`, with what was measured before. `caps` lower their memory."""
    assert share.claim is not None
    plan, alone = share.claim.plan, share.claim.demand
    profile, known = with_relays(alone.profile, session), {d.name: d.memory_bytes for d in alone.cluster.devices}
    cluster = _capped(session.cluster, {**known, **caps})
    asked, free, _ = relaxed(options, plan, cluster)
    smaller = [plan.microbatch_size >> shift for shift in range(1, plan.microbatch_size.bit_length())]
    attempts = [asked, free] + [free.model_copy(update={"kept_size": size}) for size in smaller]
    for attempt in attempts[:-1]:
        with contextlib.suppress(InfeasibleError):
            return share.solve(session, profile, cluster, attempt, solve_plainly, relaxed)
    return share.solve(session, profile, cluster, attempts[-1], solve_plainly, relaxed)


def plan_after_fault(share: MemoryShare, options: Options, session: Session, faults: Sequence[WorkerError]) -> Plan:
    """The same plan if all that it needs is back; else the best for the workers of `session`.

    `faults` are those since a command last got through.
    """
    assert share.claim is not None
    plan, profile, fault = share.claim.plan, share.claim.demand.profile, faults[-1] if faults else None
    whole = set(plan.devices) <= session.workers.keys() and with_relays(profile, session) is profile
    solve = partial(best_for, share, options, session)
    device = fault.device if fault else None
    if device in plan.predicted.memory_bytes and device in session.workers:
        lower = {device: int(plan.predicted.memory_bytes[device] * _AFTER_OUT_OF_MEMORY)}
        if isinstance(fault, RemoteError) and fault.out_of_memory:
            return solve(lower)
        if _deaths(faults)[device] > 1:  # The kernel ends a process that runs out of memory, without a word.
            with contextlib.suppress(InfeasibleError):
                return solve(lower)
    return plan if whole else solve()


def for_survivors(options: Options, cluster: Cluster) -> Options:
    """The options as far as they can still hold on these devices."""
    names = {device.name for device in cluster.devices}
    pin = {layer: name for layer, name in options.pin.items() if name in names}
    return options.model_copy(
        update={"exclude": (), "pin": pin, "stages": options.stages and min(options.stages, len(names))}
    )


def relaxed(options: Options, plan: Plan, cluster: Cluster) -> list[Options]:
    """What was asked for gives way step by step, since going on matters more. The micro-batch size goes last: it
    decides dropout's masks."""
    asked: dict[str, Any] = for_survivors(options, cluster).model_dump() | {
        "time_limit": min(options.time_limit, _TIME_LIMIT_S),
        "kept_size": plan.microbatch_size,
    }
    free = asked | {"stages": None, "use_all_devices": False}
    return [Options.of(**each) for each in (asked, free, free | {"kept_size": None})]
