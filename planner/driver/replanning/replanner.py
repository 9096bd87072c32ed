"""Takes each reason to plan again, decides whether that pays, and moves the job."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planner.driver.command_queue import CommandQueue
from planner.driver.failures import is_fault
from planner.driver.replanning import abandoned
from planner.driver.replanning.events import Crowded, DevicesFound, ReplanEvent, Workload, same_placement
from planner.driver.replanning.node_prober import NodeProber
from planner.driver.replanning.room import Room
from planner.driver.replanning.sharing import Claim, Neighbours, holdings, places_of, plan_for, pools_of
from planner.driver.replanning.step_monitor import StepMonitor
from planner.driver.replanning.survivors import capped, relaxed, with_relays
from planner.driver.session import Session
from planner.errors import InfeasibleError, PlannerError, warn
from planner.solve.together import Demand, fits, less
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

if TYPE_CHECKING:
    from planner.driver.interface import JobDriver

_LEAST_GAIN = 0.03
_STEPS_TO_COME = 100
"""The steps within which a move must pay, unless more have been taken."""

_JOBS: weakref.WeakValueDictionary[int, Replanner] = weakref.WeakValueDictionary()
"""The jobs of this process that claim memory. It outlives jobs because it is what one must know of the others."""


class Replanner:
    """Gives one job all its plans, within the memory that the other jobs of the process leave it."""

    claim: Claim
    """The latest plan, from the first one on."""

    def __init__(self, driver: JobDriver) -> None:
        self.driver, self.name = driver, "the model"
        self.given: Plan | None = None
        """The user's plan, to which the job returns after a fault, until an event has replaced it for good."""
        self.fixed_cuts = False
        """Whether stages can only move whole, as those of an emitted folder."""
        self.largest_call: Room | None = None
        """The largest training call so far, which a recovery may have to run again."""
        self.monitor: StepMonitor | None = StepMonitor()
        self._prober: NodeProber | None = None
        self._cluster_file: Path | None = None
        self._budget: tuple[list[Claim], Plan] | None = None
        self._session_finalizer: weakref.finalize | None = None
        self._made_at_s = time.monotonic()
        self.called_at_s = 0.0
        """When the script's last call of the model ended. It is infinite during one."""
        self.awaits_backward_at: object = None
        """The driver's `versions` at the last call with gradients on, whose backward may come while those hold."""
        self.evicted = False
        """Whether the job has left its workers and its claim to another, and has its weights on the driver."""

    def on(self, event: ReplanEvent) -> bool:
        """Move to the plan that an event calls for, if that pays. Returns whether the event is dealt with."""
        gain_s = event.gain_s(self)
        if event.proposal and gain_s > 0 and same_placement(event.proposal, self.claim.plan):
            self.amend(event.proposal)
            return True
        if not self.pays(gain_s, event.horizon_s):
            return False
        if event.from_snapshot:
            self.driver.checkpointer.snapshot()
        for attempts_left in reversed(range(event.attempts)):
            try:
                self._move(event)
                break
            except PlannerError as error:
                if attempts_left and is_fault(error):
                    self.driver.attempt(lambda _: None)  # This finds out who is left.
                elif event.setback:
                    warn(f"{event.setback} {error}")
                    break
                else:
                    raise
        return True

    def pays(self, gain_s: float, horizon_s: float = 0) -> bool:
        """Whether a step that is so much shorter is worth a move: notably shorter, and soon enough repaid."""
        if self.driver.plan is None:
            return True
        step_s = self.claim.plan.predicted.step_s
        steps = max(_STEPS_TO_COME, self.driver.recorder.steps, horizon_s / step_s if step_s else 0)
        return gain_s > _LEAST_GAIN * step_s and gain_s * steps > self.driver.setup_s

    def _move(self, event: ReplanEvent) -> None:
        """Leave the workers, call those of the destination, and plan. If that fails, the next command recovers."""
        driver = self.driver
        if isinstance(event, Crowded):
            self.claim = event.claim
            return driver.leave_for(event.claim.plan)
        before = self.claim if event.proposal else None
        cluster, options, devices = event.destination(self)
        if driver.plan is None and _JOBS:
            abandoned.collect()
        with self._phase(event.title):
            with self._phase("Calling the workers" if driver.plan is None else ""):
                queue = driver.reopen(cluster, options, devices)
            if self._session_finalizer:
                self._session_finalizer.detach()
            self._session_finalizer = abandoned.close_with(driver, queue.session)
            try:
                driver.restore(queue, event.plan(self, queue))
            except BaseException:
                driver.hang_up(queue, returns=True)
                if before:
                    self.claim = before
                raise
        driver.cluster, driver.options = cluster, options
        if event.from_snapshot:
            driver.recorder.restart()
            driver.terminal.show(self.claim.plan)
        return event.done(self)

    def _phase(self, title: str) -> contextlib.AbstractContextManager[Any]:
        """A block during which a terminal shows this title, if there is one."""
        return self.driver.terminal.phase(title) if title else contextlib.nullcontext()

    def call_begins(self, workload: Workload, *, trains: bool) -> None:
        """Note a call. Before the first of a step, act on what the prober and the monitor have found."""
        if trains:
            self.look_for_devices(workload)
        if self.monitor and self.claim.plan.profile.mode != "inference":
            self.monitor.call_begins(self, trains=trains)

    def measured_loop(self) -> dict[str, Any]:
        """What the steps so far have shown of the loop, as fields of a profile."""
        if self.driver.plan is None or not self.driver.recorder.steps:
            return {}
        fields = {"calls_per_step", "calls_alike", "reads_loss", "driver_s_per_call"}
        return self.driver.plan.profile.model_dump(include=fields)

    def follow(self, cluster_file: Path | None) -> None:
        """From now on, take in the devices that are added to this file, or to none."""
        if self._prober:
            self._prober.stop()
        self._prober, self._cluster_file = None, cluster_file

    def look_for_devices(self, workload: Workload) -> None:
        """Before the first training call of a step, take in the devices that the prober has found."""
        if self.driver.checkpointer.within_step or self.driver.failure:
            return
        if (prober := self._prober) is None:
            prober = self._prober = NodeProber(self.driver.cluster, self._cluster_file)
            weakref.finalize(self, prober.stop)
        cluster = prober.cluster
        if self.given:
            wanted, present = set(self.given.devices), set(self.claim.plan.devices)
        else:
            wanted = {device.name for device in cluster.without_excluded(self.driver.options.exclude).devices}
            present = {device.name for device in self.claim.demand.cluster.devices}
        if found := prober.take(wanted - present):
            self.on(DevicesFound(workload, cluster, present, found))

    def close(self) -> None:
        """Stop looking for devices, and leave the memory to the other jobs."""
        self.follow(self._cluster_file)
        _JOBS.pop(id(self), None)

    # The ways in which an event makes its plan. Each claims the plan's memory.

    def measure_and_solve(
        self,
        queue: CommandQueue,
        workload: Workload,
        options: Options,
        *,
        room: Room | None = None,
        refresh: bool = False,
    ) -> Plan:
        """Measure what is not cached, and solve. If other jobs left a layer too little memory even to be measured,
        they leave the workers for a second try."""
        session, asked = queue.session, options.model_copy(update={"exclude": ()})

        def solve(profiles: list[Profile]) -> Plan:
            with self._phase("Solving"):
                return self._solve_first(
                    session, session.cluster, [(each, workload.adapted(asked, each)) for each in profiles], room
                )

        profiles = workload.measure(queue, options, refresh=refresh)
        try:
            return solve(profiles)
        except InfeasibleError:
            leaving = {job: job.claim for job in self.neighbours(session).jobs if job.can_move(after_fault=False)}
            if not (leaving and any(timing.unfit for timing in profiles[0].timings)):
                raise
        _crowd(leaving, after_fault=False)
        return solve(workload.measure(queue, options, refresh=refresh))

    def solve_as_measured(self, session: Session, caps: Mapping[str, int] = {}) -> Plan:
        """Solve with what was measured before, and relax the options as far as need be. `caps` lower the memory."""
        plan, alone = self.claim.plan, self.claim.demand
        profile, known = with_relays(alone.profile, session), {d.name: d.memory_bytes for d in alone.cluster.devices}
        cluster = capped(session.cluster, {**known, **caps})
        asked, free, _ = relaxed(self.driver.options, plan, cluster)
        smaller = [plan.microbatch_size >> shift for shift in range(1, plan.microbatch_size.bit_length())]
        ladder = [asked, free, *(free.model_copy(update={"kept_size": size}) for size in smaller)]
        ways = [(profile, options) for options in ladder]
        return self._solve_first(session, cluster, ways, self.largest_call, after_fault=True)

    def keep(self, session: Session, plan: Plan) -> Plan:
        """Take a plan that the user gave. If its memory is not free, the other jobs are planned again."""
        claim = Claim(plan, Demand(plan.profile, plan.cluster, plan.options, places_of(session)), given=True)
        others = self.neighbours(session)
        others.measure(session)
        room = others.capacity(claim.demand)

        def has_room(jobs: Neighbours) -> bool:
            return fits({at: n for at, n in claim.use.items() if at in jobs.taken}, less(room, jobs.taken))

        if (others := self._without_idle(session, has_room)) and not has_room(others):
            if (moves := others.make_room(None, less(room, claim.use), plan.options.time_limit)) is None:
                wanted = f"The given plan needs {holdings(plan)}. Solve again, or leave `plan` out."
                raise InfeasibleError(f"{others.refusal(self.name)} {wanted}")
            _crowd(moves, after_fault=False)
        return self._take(claim)

    def exchange(self, plan: Plan) -> Plan:
        """Take another plan for the same demand. It must fit where the old one did."""
        return self._take(replace(self.claim, plan=plan))

    def amend(self, plan: Plan, profile: Profile | None = None) -> None:
        """Go on under a plan with the same layers on the same devices. Later plans are solved from `profile`."""
        demand = replace(self.claim.demand, profile=profile or self.claim.demand.profile)
        self.driver.amend(self._take(replace(self.claim, plan=plan, demand=demand)))

    def _take(self, claim: Claim) -> Plan:
        self.claim, _JOBS[id(self)], self.evicted = claim, self, False
        return claim.plan

    def _solve_first(
        self,
        session: Session,
        cluster: Cluster,
        ways: list[tuple[Profile, Options]],
        room: Room | None,
        *,
        after_fault: bool = False,
    ) -> Plan:
        *preferred, last = (Demand(profile, cluster, options, places_of(session)) for profile, options in ways)
        for demand in preferred:
            with contextlib.suppress(InfeasibleError):
                return self._solve(session, demand, room, after_fault)
        return self._solve(session, last, room, after_fault)

    def _solve(self, session: Session, demand: Demand, room: Room | None, after_fault: bool) -> Plan:
        """Plan within what the other jobs leave. If nothing fits there, they are planned again: after a fault, without
        the workers that this job has lost."""
        others = self.neighbours(session)
        others.measure(session)
        if not others:
            return self._take(Claim(plan_for(demand, room), demand, room))
        demand, limit_s = demand.within(pools_of(demand)), demand.options.time_limit
        capacity = others.capacity(demand)

        def has_room(jobs: Neighbours) -> bool:
            return demand.any_use(less(capacity, jobs.taken), time.monotonic() + limit_s) is not None

        if not has_room(others) and (others := self._without_idle(session, has_room)) and not has_room(others):
            if demand.any_use(capacity, time.monotonic() + limit_s) is None:
                plan_for(demand, room)  # If it has no plan even alone, this says why.
            had = {places.worker for places in self.claim.demand.places.values()} if after_fault else None
            lost = None if had is None else had - {places.worker for places in demand.places.values()}
            _crowd(others.make_room(demand, capacity, limit_s, lost) or {}, after_fault=after_fault)
        narrow = demand.within(less(capacity, others.taken))
        try:
            return self._take(Claim(plan_for(narrow, room), demand, room))
        except InfeasibleError as error:
            if not others:
                raise
            raise InfeasibleError(f"{others.refusal(self.name)} In what is left: {error}") from None

    # The other jobs of the process.

    def neighbours(self, session: Session | None = None) -> Neighbours:
        """The other jobs that may use the memory of these workers; by default, of this job's."""
        places = places_of(session) if session else self.claim.demand.places
        return Neighbours(places, [job for job in list(_JOBS.values()) if job is not self])

    def _without_idle(self, session: Session, has_room: Callable[[Neighbours], bool]) -> Neighbours:
        """Evict the jobs that the script seems to be done with, oldest first, until there is room. Gives the rest.

        A loss or a `state_dict()` that the script still holds keeps a job from being garbage after its model is gone.
        """
        others = self.neighbours(session)
        for job in sorted(others.jobs, key=lambda each: each.called_at_s):
            if job._is_idle_for(self) and not has_room(others):
                job._evict(self.name)
                others = self.neighbours(session)
        return others

    def _is_idle_for(self, other: Replanner) -> bool:
        """Whether it has not been called since the other job was made, or else only computes where that one trains.

        So two models that are called in turn never evict each other in turn.
        """
        trains = [job.driver.plan is not None and job.claim.plan.profile.mode != "inference" for job in (self, other)]
        outranked = other.evicted and trains == [False, True] and math.isfinite(self.called_at_s)
        at_rest = self.awaits_backward_at != self.driver.versions and self.driver.can_train and self.driver.keys
        return bool((self.called_at_s < other._made_at_s or outranked) and at_rest and self.can_move(after_fault=False))

    def _evict(self, successor: str) -> None:
        with self.driver.lock, self.driver.witness.own_reads():
            self.driver.checkpointer.state.release_all()
            self.driver.disconnect()
        self.close()
        self.evicted = True
        warn(
            f"{self.name} is idle, and leaves its memory to {successor}. Its weights are in this process until a call."
        )

    def can_move(self, *, after_fault: bool) -> bool:
        """Whether the job could leave its workers to another, and lose nothing."""
        journal = self.driver.journal
        return journal.snapshot is not None and (journal.replays or not after_fault) and not self.fixed_cuts

    def budget(self) -> Plan:
        """The plan, with the memory that its calls may grow into. It stays the same object while no claim changes."""
        others = self.neighbours()
        claims = [self.claim, *(job.claim for job in others.jobs)]
        if self._budget is None or list(map(id, self._budget[0])) != list(map(id, claims)):
            self._budget = claims, others.budget(self.claim)
        return self._budget[1]


def _crowd(claims: Mapping[Replanner, Claim], *, after_fault: bool) -> None:
    """Move other jobs to new claims. After a fault the workers may be gone, so the log replaces a new snapshot."""
    for job, claim in claims.items():
        job.on(Crowded(claim, from_snapshot=job.driver.connected and not after_fault))
