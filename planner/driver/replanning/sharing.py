"""Accounts for the memory of workers that several jobs of this process share."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from planner.driver.replanning.room import Room, solve_with_room
from planner.driver.replanning.survivors import relaxed
from planner.driver.session import Session
from planner.solve.together import Amounts, Demand, Places, divide, fits, less, memory_of, total
from planner.spec.plan import Plan
from planner.spec.units import format_bytes

if TYPE_CHECKING:
    from planner.driver.replanning.replanner import Replanner

_POOLS: dict[str, float] = {}
"""What all jobs of this process together may take of each pool of free memory."""


@dataclass(frozen=True)
class Claim:
    """A job's plan, and what it would take to make another."""

    plan: Plan
    demand: Demand
    room: Room | None = None
    given: bool = False
    """Whether the plan is the user's, which only a fault changes."""

    @cached_property
    def use(self) -> Amounts:
        """What the plan takes. The solver's own figure may include room for calls to grow."""
        claimed = {} if self.given else self.plan.predicted.memory_bytes
        return self.demand.use({name: max(n, claimed.get(name, 0)) for name, n in memory_of(self.plan).items()})


class Neighbours:
    """The jobs that may use the memory of some devices. It is false if there are none."""

    def __init__(self, places: Mapping[str, Places], jobs: list[Replanner]) -> None:
        own = {place for each in places.values() for place in each}
        self.jobs = [job for job in jobs if any(map(own.intersection, job.claim.demand.places.values()))]

    def __bool__(self) -> bool:
        return bool(self.jobs)

    def __str__(self) -> str:
        return "; ".join(f"{job.name} holds {holdings(job.claim.plan)}" for job in self.jobs)

    @property
    def taken(self) -> Amounts:
        """What their plans take."""
        return total(job.claim.use for job in self.jobs)

    def measure(self, session: Session) -> None:
        """Note what is free now. That lacks an unknown part of their plans, so it only bounds the earlier figure."""
        taken = self.taken
        for pool in {info.memory_pool for info in session.workers.values()}:
            free = min(info.free_memory_bytes for info in session.workers.values() if info.memory_pool == pool)
            _POOLS[pool] = max(free, min(free + taken.get(pool, 0), _POOLS.get(pool, math.inf)))

    def capacity(self, own: Demand) -> dict[str, float]:
        """What they and `own` together may take. Of several caps that their clusters give a worker, the largest."""
        caps: dict[str, float] = {}
        for demand in (own, *(job.claim.demand for job in self.jobs)):
            caps |= pools_of(demand)
            for device in (device for device in demand.cluster.devices if device.name in demand.places):
                worker = demand.places[device.name].worker
                caps[worker] = max(caps.get(worker, 0), device.memory_bytes or math.inf)
        return {place: nbytes for place, nbytes in caps.items() if math.isfinite(nbytes)}

    def make_room(
        self, demand: Demand | None, room: Amounts, limit_s: float, lost: set[str] | None = None
    ) -> dict[Replanner, Claim] | None:
        """New claims under which they fit the room beside a demand, or None if none are found.

        After a fault, `lost` names the workers that they must do without, and their options may be relaxed.
        """
        ladders = {job: ladder for job in self.jobs if (ladder := _ladder(job, lost))}
        room = less(room, total(job.claim.use for job in self.jobs if job not in ladders))
        if not ladders or (demand is None and min(room.values()) < 0):
            return None
        for movers in zip(*ladders.values(), strict=True):
            if (parts := divide([*movers, *filter(None, [demand])], room, time.monotonic() + limit_s)) is None:
                continue
            moves = {}
            for job, mover, part in zip(ladders, movers, parts, strict=False):
                claim, narrow = job.claim, mover.within(part)
                if not fits(claim.use, part) or (lost and lost.intersection(claim.use)):
                    plan = plan_for(narrow, claim.room)
                    moves[job] = replace(claim, plan=plan, demand=replace(claim.demand, cluster=mover.cluster))
            return moves
        return None

    def refusal(self, name: str) -> str:
        """The words for a model that does not fit beside them."""
        return (
            f"{name} does not fit beside the other models, nor was a way found to plan all anew: {self}. Close a "
            "pipeline that is no longer needed, freeze a model that does not train, or add memory."
        )

    def budget(self, claim: Claim) -> Plan:
        """A claim's plan, on devices that also offer it a part of what no plan needs, by the plans' sizes."""
        plan, demand = claim.plan, claim.demand
        if self.jobs:
            own, taken = claim.use, total([claim.use, self.taken])
            room = {at: size for at, size in self.capacity(demand).items() if own.get(at)}
            demand = demand.within({at: own[at] * max(size / taken[at], 1) + 1 for at, size in room.items()})
        if demand.profile is plan.profile and demand.cluster is plan.cluster:
            return plan
        profile = plan.profile.model_copy(update={"devices": demand.profile.devices})
        return plan.model_copy(update={"profile": profile, "cluster": demand.cluster})


def _ladder(job: Replanner, lost: set[str] | None) -> list[Demand]:
    """The demands with which a job may be planned again, in the order to try them."""
    claim, demand, faulted = job.claim, job.claim.demand, lost is not None
    present = {name for name, places in demand.places.items() if places.worker not in (lost or ())}
    cluster = demand.cluster.without(*(device.name for device in demand.cluster.devices if device.name not in present))
    if not (cluster.devices and (faulted or not claim.given) and job.can_move(after_fault=faulted)):
        return []
    same_size = demand.options.model_copy(update={"kept_size": claim.plan.microbatch_size})  # For dropout's masks.
    ladder = relaxed(demand.options, claim.plan, cluster) if faulted else [same_size, demand.options]
    return [replace(demand, cluster=cluster, options=options) for options in ladder]


def plan_for(demand: Demand, room: Room | None) -> Plan:
    """Solve for a demand."""
    return solve_with_room(demand.profile, demand.cluster, demand.options, room)


def places_of(session: Session) -> dict[str, Places]:
    """Where the memory of each worker counts."""

    def worker(name: str, device: str) -> str:
        spec = session.cluster.device(name)
        return spec.address or f"{'local' if spec.local else 'inbound'} {name} on {device}"

    return {name: Places(worker(name, info.device), info.memory_pool) for name, info in session.workers.items()}


def pools_of(demand: Demand) -> Amounts:
    """What all jobs together may take of each pool that a demand may use."""
    return {places.pool: _POOLS[places.pool] for places in demand.places.values()}


def holdings(plan: Plan) -> str:
    """The memory of a plan, in words."""
    return ", ".join(f"{format_bytes(nbytes)} on {name}" for name, nbytes in memory_of(plan).items())
