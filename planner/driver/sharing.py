"""Plans the jobs of this process into the memory of the workers that they share."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from planner.driver.session import Session
from planner.errors import InfeasibleError
from planner.solve import search
from planner.solve.together import Amounts, Demand, Places, divide, fits, less, memory_of, total
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile
from planner.spec.units import format_bytes

Solve = Callable[[Profile, Cluster, Options], Plan]
Relax = Callable[[Options, Plan, Cluster], Sequence[Options]]
"""Gives the options under which a running job may be planned again on a cluster, in the order to try them."""

_SHARES: weakref.WeakValueDictionary[int, MemoryShare] = weakref.WeakValueDictionary()
"""Those that have a plan. It outlives jobs because it is what one must know of the others."""


class Movable(Protocol):
    """A job that can make room for another."""

    def can_give_way(self, *, after_fault: bool) -> bool: ...
    def give_way(self, plan: Plan, *, after_fault: bool) -> None: ...


@dataclass(frozen=True)
class Claim:
    """A plan, and what it would take to make another."""

    plan: Plan
    demand: Demand
    solve: Solve | None
    """None for a plan that the user gave, which only a fault changes."""

    @cached_property
    def use(self) -> Amounts:
        """What the plan takes. The solver's own figure may include room for calls to grow."""
        claimed = self.plan.predicted.memory_bytes if self.solve else {}
        return self.demand.use({name: max(n, claimed.get(name, 0)) for name, n in memory_of(self.plan).items()})


class MemoryShare:
    """One job's part of the workers' memory. A job that is alone has all of it, and is planned as ever."""

    def __init__(self, job: Movable) -> None:
        self._job = job
        self.name = "the model"
        self.claim: Claim | None = None
        self.for_largest_call: Callable[[Solve], Solve] = lambda solve: solve
        """Has a solver make room for the largest call so far, which a recovery may have to run again."""
        self._pools: dict[str, float] = {}
        """What all jobs together may take of each."""
        self._budget: tuple[list[Claim], Plan] | None = None

    def release(self) -> None:
        """Leave the memory to the others."""
        _SHARES.pop(id(self), None)

    def _beside(self, places: Collection[Places]) -> dict[MemoryShare, Claim]:
        """The other jobs that may use one of these places."""
        own = {place for each in places for place in each}
        claims = {share: share.claim for share in list(_SHARES.values()) if share is not self and share.claim}
        return {s: c for s, c in claims.items() if any(own.intersection(each) for each in c.demand.places.values())}

    def has_company(self, session: Session) -> bool:
        """Whether another job of this process may use the memory of these workers."""
        return bool(self._beside(_places(session).values()))

    def clear_workers(self, session: Session) -> bool:
        """Have the other jobs leave these workers until their next command. Returns whether any did."""
        others = self._beside(_places(session).values())
        leaving = {share: claim for share, claim in others.items() if share._job.can_give_way(after_fault=False)}
        for share, claim in leaving.items():
            share._job.give_way(claim.plan, after_fault=False)
            share.claim = claim
        return bool(leaving)

    def keep(self, session: Session, plan: Plan) -> Plan:
        """Claim the memory of a plan that the user gave. If it is not free, the other jobs are planned again."""
        claim = Claim(plan, Demand(plan.profile, plan.cluster, plan.options, _places(session)), None)
        others = self._beside(claim.demand.places.values())
        self._measure(session, others)
        if others:
            room = self._capacity([claim, *others.values()])
            taken = total(other.use for other in others.values())
            clash = not fits(
                {place: nbytes for place, nbytes in claim.use.items() if place in taken}, less(room, taken)
            )
            if clash and self._rearrange(None, others, less(room, claim.use), plan.options.time_limit, None) is None:
                wanted = f"The given plan needs {_holdings(plan)}. Solve again, or leave `plan` out."
                raise InfeasibleError(f"{self._crowded(others)} {wanted}")
        return self._take(claim)

    def exchange(self, plan: Plan, correct: Callable[[Profile], Profile] = lambda profile: profile) -> Plan:
        """Claim another plan for the same demand, whose times are to be corrected. It must fit where the old did."""
        assert self.claim is not None
        demand = replace(self.claim.demand, profile=correct(self.claim.demand.profile))
        return self._take(replace(self.claim, plan=plan, demand=demand))

    def _take(self, claim: Claim) -> Plan:
        self.claim, _SHARES[id(self)] = claim, self
        return claim.plan

    def _measure(self, session: Session, others: dict[MemoryShare, Claim]) -> None:
        """What is free now lacks an unknown part of the others' plans. So it only bounds the earlier figure."""
        taken = total(claim.use for claim in others.values())
        for pool in {info.memory_pool for info in session.workers.values()}:
            free = min(info.free_memory_bytes for info in session.workers.values() if info.memory_pool == pool)
            earlier = [share._pools[pool] for share in others if pool in share._pools and pool in taken]
            for share in (self, *others):
                share._pools[pool] = max(free, min([free + taken.get(pool, 0), *earlier]))

    def _capacity(self, claims: Sequence[Claim | Demand]) -> dict[str, float]:
        """What all jobs together may take. Where their clusters give a worker several caps, the largest counts."""
        caps: dict[str, float] = {}
        for demand in (each.demand if isinstance(each, Claim) else each for each in claims):
            for device in (device for device in demand.cluster.devices if device.name in demand.places):
                worker = demand.places[device.name].worker
                caps[worker] = max(caps.get(worker, 0), device.memory_bytes or math.inf)
        pools = {pool: nbytes for share in (*_SHARES.values(), self) for pool, nbytes in share._pools.items()}
        return {place: nbytes for place, nbytes in (caps | pools).items() if math.isfinite(nbytes)}

    def solve(
        self,
        session: Session,
        profile: Profile,
        cluster: Cluster,
        options: Options,
        solve: Solve,
        relax: Relax | None = None,
    ) -> Plan:
        """Plan within what the other jobs leave. If nothing fits there, they are planned again.

        `relax` is given after a fault. The others then lose the workers that this job has lost.
        """
        solve = self.for_largest_call(solve) if relax else solve
        demand = Demand(profile, cluster, options, _places(session))
        others = self._beside(demand.places.values())
        self._measure(session, others)
        if not others:
            return self._take(Claim(solve(demand.profile, demand.cluster, demand.options), demand, solve))
        demand, limit_s = demand.within(self._pools), demand.options.time_limit
        room = self._capacity([demand, *others.values()])
        left: Amounts = less(room, total(claim.use for claim in others.values()))
        deadline = time.monotonic() + limit_s
        crowded = demand.any_use(left, deadline) is None
        if crowded and demand.any_use(room, deadline) is None:
            solve(demand.profile, demand.cluster, demand.options)  # If even alone it has no plan, this says why.
        if crowded and (part := self._rearrange(demand, others, room, limit_s, relax)) is not None:
            left = part
        narrow = demand.within(left)
        try:
            return self._take(Claim(solve(narrow.profile, narrow.cluster, narrow.options), demand, solve))
        except InfeasibleError as error:
            raise InfeasibleError(f"{self._crowded(others)} In what is left: {error}") from None

    def _rearrange(
        self,
        demand: Demand | None,
        others: dict[MemoryShare, Claim],
        room: Amounts,
        limit_s: float,
        relax: Relax | None,
    ) -> Amounts | None:
        """Give the others new plans that leave room for the demand, and return that room. Or change nothing."""
        faulted = relax is not None
        lost: set[str] = set()
        if faulted and demand and self.claim:
            lost = {p.worker for p in self.claim.demand.places.values()} - {p.worker for p in demand.places.values()}
        ladders: dict[MemoryShare, list[Demand]] = {}
        for share, claim in others.items():
            cluster = _without(claim.demand, lost)
            if cluster.devices and (claim.solve or faulted) and share._job.can_give_way(after_fault=faulted):
                ladder = (relax or _same_size_first)(claim.demand.options, claim.plan, cluster)
                ladders[share] = [replace(claim.demand, cluster=cluster, options=options) for options in ladder]
        room = less(room, total(claim.use for share, claim in others.items() if share not in ladders))
        if not ladders or (demand is None and min(room.values()) < 0):
            return None
        for movers in zip(*ladders.values(), strict=True):
            parts = divide([*movers, *filter(None, [demand])], room, time.monotonic() + limit_s)
            if parts is None:
                continue
            moves = {}
            for share, mover, part in zip(ladders, movers, parts, strict=False):
                claim, narrow = others[share], mover.within(part)
                if not (fits(claim.use, part) and lost.isdisjoint(claim.use)):
                    plan = (claim.solve or solve_plainly)(narrow.profile, narrow.cluster, narrow.options)
                    moves[share] = replace(claim, plan=plan, demand=replace(claim.demand, cluster=mover.cluster))
            for share, claim in moves.items():
                share._job.give_way(claim.plan, after_fault=faulted)
                share.claim = claim
            return less(room, total(moves.get(share, others[share]).use for share in ladders))
        return None

    def _crowded(self, others: dict[MemoryShare, Claim]) -> str:
        held = _who_holds(others)
        return (
            f"{self.name} does not fit beside the other models, nor was a way found to plan all anew: {held}. Close a "
            "pipeline that is no longer needed, freeze a model that does not train, or add memory."
        )

    def budget(self) -> Plan:
        """The plan, with the memory that its calls may grow into. What no plan needs is shared out by their sizes."""
        assert self.claim is not None
        claims = [self.claim, *self._beside(self.claim.demand.places.values()).values()]
        if self._budget is None or list(map(id, self._budget[0])) != list(map(id, claims)):
            plan, demand = self.claim.plan, self.claim.demand
            if len(claims) > 1:
                own, taken = self.claim.use, total(claim.use for claim in claims)
                room = {at: size for at, size in self._capacity(claims).items() if own.get(at)}
                demand = demand.within({at: own[at] * max(size / taken[at], 1) + 1 for at, size in room.items()})
            if demand.profile is not plan.profile or demand.cluster is not plan.cluster:
                profile = plan.profile.model_copy(update={"devices": demand.profile.devices})
                plan = plan.model_copy(update={"profile": profile, "cluster": demand.cluster})
            self._budget = claims, plan
        return self._budget[1]

    def company(self) -> str:
        """A sentence that names who else holds memory on this job's workers, or nothing."""
        others = self._beside(self.claim.demand.places.values()) if self.claim else {}
        return f" The memory is shared: {_who_holds(others)}." if others else ""


def solve_plainly(profile: Profile, cluster: Cluster, options: Options) -> Plan:
    """The solver, as a `Solve`."""
    return search.solve(profile, cluster, **options.model_dump())


def _places(session: Session) -> dict[str, Places]:
    def worker(name: str, device: str) -> str:
        spec = session.cluster.device(name)
        return spec.address or f"{'local' if spec.local else 'inbound'} {name} on {device}"

    return {name: Places(worker(name, info.device), info.memory_pool) for name, info in session.workers.items()}


def _without(demand: Demand, lost: set[str]) -> Cluster:
    names = (device.name for device in demand.cluster.devices)
    return demand.cluster.without(*(n for n in names if n not in demand.places or demand.places[n].worker in lost))


def _same_size_first(options: Options, plan: Plan, cluster: Cluster) -> list[Options]:
    """The micro-batch size decides dropout's masks."""
    return [options.model_copy(update={"kept_size": plan.microbatch_size}), options]


def _who_holds(claims: dict[MemoryShare, Claim]) -> str:
    return "; ".join(f"{share.name} holds {_holdings(claim.plan)}" for share, claim in claims.items())


def _holdings(plan: Plan) -> str:
    return ", ".join(f"{format_bytes(nbytes)} on {name}" for name, nbytes in memory_of(plan).items())
