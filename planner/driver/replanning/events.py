"""The reasons to plan a job again, one class each.

To add one, subclass `ReplanEvent`, write its `plan`, and pass it to `Replanner.on` from where the reason is noticed.
If the job could also stay as it is, write `gain_s` too.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from planner.cost.correction import lengthened
from planner.cost.simulate import rescore
from planner.driver.command_queue import CommandQueue
from planner.driver.joining import usable
from planner.driver.replanning.room import Room, solve_with_room
from planner.driver.replanning.sharing import Claim
from planner.driver.replanning.survivors import deaths, for_survivors, reassigned, relaxed, with_relays
from planner.errors import InfeasibleError, PlannerError, WorkerError, warn
from planner.protocol.errors import RemoteError
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

if TYPE_CHECKING:
    from planner.driver.replanning.replanner import Replanner

logger = logging.getLogger(__name__)

_AFTER_OUT_OF_MEMORY = 0.75
"""The share of its predicted memory that a device is trusted with after it ran out."""
_LIKELY_GAIN = 0.3
"""Solving for a corrected profile is put off until such a share of the step would pay for a move."""
_TIME_LIMIT_S = 10.0


class Workload(Protocol):
    """The call of a model that a plan is made for."""

    def measure(self, queue: CommandQueue, options: Options, *, refresh: bool) -> list[Profile]:
        """Profile it on these workers. Profiles after the first are less exact, for when no plan fits that."""

    def adapted(self, options: Options, profile: Profile) -> Options:
        """The options with which one of those profiles is solved."""


class Destination(NamedTuple):
    """The cluster and the options that a job has after a move."""

    cluster: Cluster
    options: Options
    devices: Collection[str] | None
    """The devices to call. None stands for all that the options do not exclude."""


def same_placement(one: Plan, other: Plan) -> bool:
    """Whether two plans have each weight in the same place."""

    def placement(plan: Plan) -> object:
        shares = {name: each.share for name, each in plan.profile.offloaded.items()}
        return plan.profile.form, shares, [(stage.devices, stage.layers) for stage in plan.stages]

    return placement(one) == placement(other)


class ReplanEvent:
    """A reason to plan again."""

    title = ""
    """Shown on a terminal during the move."""
    from_snapshot = True
    """Whether the workers are sound, so that the move can begin with a snapshot. Otherwise the log is replayed."""
    attempts = 1
    """How often the move is tried, if workers fail during it."""
    horizon_s = 0.0
    """The job is taken to last at least this much longer."""
    setback = ""
    """If set, a move that fails is a warning with these words, and no error."""
    proposal: Plan | None = None
    """The new plan, if `gain_s` has already solved for it."""

    def gain_s(self, job: Replanner) -> float:
        """By how much a new plan would shorten the step. Infinity says that the job must have one."""
        return math.inf

    def destination(self, job: Replanner) -> Destination:
        """Where the job moves to."""
        return Destination(job.driver.cluster, job.driver.options, None)

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        """Make the plan for the workers of the destination, with a method of `job` that claims its memory."""
        raise NotImplementedError

    def done(self, job: Replanner) -> None:
        """Do what is left once the job runs under the new plan."""


@dataclass
class FirstCall(ReplanEvent):
    """The job has no plan yet."""

    wanted: Plan | Workload
    guess: Workload | None = None
    """Training, if the call only looks like that. It is tried first."""
    guess_if_shared: bool = True
    """Whether that is so beside other models too."""
    alive: Collection[str] | None = None
    """After a fault, the devices that answer."""
    from_snapshot = False

    def destination(self, job: Replanner) -> Destination:
        devices = self.wanted.devices if isinstance(self.wanted, Plan) else self.alive
        return super().destination(job)._replace(devices=devices)

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        if isinstance(self.wanted, Plan):
            job.given, job.monitor = self.wanted, None
            return job.keep(queue.session, self.wanted)
        options = for_survivors(job.driver.options, queue.session.cluster) if self.alive else job.driver.options
        if self.guess and (self.guess_if_shared or not job.neighbours(queue.session)):
            with contextlib.suppress(InfeasibleError):
                return job.measure_and_solve(queue, self.guess, options)
        return job.measure_and_solve(queue, self.wanted, options)


@dataclass
class NewWorkload(ReplanEvent):
    """The loop makes another kind of call than the plan is for: it trains, or it calls more of the model."""

    workload: Workload

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        return job.measure_and_solve(queue, self.workload, job.driver.options)


@dataclass
class UserRequest(ReplanEvent):
    """The user has called `pipe.replan`."""

    workload: Workload
    cluster: Cluster | None
    options: Options

    def destination(self, job: Replanner) -> Destination:
        return Destination(self.cluster or job.driver.cluster, self.options, None)

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        return job.measure_and_solve(queue, self.workload, self.options, refresh=True)

    def done(self, job: Replanner) -> None:
        job.given = None
        if self.cluster:
            job.follow(None)


@dataclass
class Outgrown(ReplanEvent):
    """A call needs more memory than the plan has, however much it recomputes."""

    workload: Workload
    room: Room
    hides_updates: bool
    """Whether the workload changes no buffer. If other calls do, its profile cannot tell in which layers."""
    attempts = 3

    def destination(self, job: Replanner) -> Destination:
        return super().destination(job)._replace(devices=set(job.claim.demand.places))

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        options, present = job.driver.options, queue.session.cluster
        if len(present.devices) < len(usable(job.driver.cluster, options.exclude, None).devices):
            options = relaxed(options, job.claim.plan, present)[-1]
        if self.hides_updates and job.driver.updates_buffers:
            options = options.model_copy(update={"max_replicas": 1})
        return job.measure_and_solve(queue, self.workload, options, room=self.room)

    def done(self, job: Replanner) -> None:
        job.given = None


@dataclass
class Fault(ReplanEvent):
    """The job needs its workers back: it has lost some, or has let them go."""

    faults: Sequence[WorkerError]
    """The faults since a command last got through."""
    alive: Collection[str] | None = None
    from_snapshot = False

    def destination(self, job: Replanner) -> Destination:
        return super().destination(job)._replace(devices=self.alive)

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        """The same plan if all that it needs is back; else the best for the survivors."""
        session, plan, profile = queue.session, job.claim.plan, job.claim.demand.profile
        if job.evicted:
            return job.keep(session, job.given) if job.given else job.solve_as_measured(session)
        if job.fixed_cuts:
            return job.exchange(reassigned(plan, list(session.workers)))
        device = self.faults[-1].device if self.faults else None
        if device in plan.predicted.memory_bytes and device in session.workers:
            lower = {device: int(plan.predicted.memory_bytes[device] * _AFTER_OUT_OF_MEMORY)}
            if isinstance(fault := self.faults[-1], RemoteError) and fault.out_of_memory:
                return job.solve_as_measured(session, lower)
            if deaths(self.faults)[device] > 1:  # The kernel ends a process that runs out of memory, without a word.
                with contextlib.suppress(InfeasibleError):
                    return job.solve_as_measured(session, lower)
        whole = set(plan.devices) <= session.workers.keys() and with_relays(profile, session) is profile
        return plan if whole else job.solve_as_measured(session)


@dataclass
class DevicesFound(ReplanEvent):
    """Machines have come back, or were added to the cluster's file."""

    workload: Workload
    cluster: Cluster
    present: set[str]
    found: set[str]
    horizon_s = 600.0

    def __post_init__(self) -> None:
        names = ", ".join(sorted(self.found))
        self.title, self.setback = f"Taking in {names}", f"The job goes on without {names}."

    def destination(self, job: Replanner) -> Destination:
        return Destination(self.cluster, job.driver.options, self.present | self.found)

    def _restores(self, job: Replanner) -> Plan | None:
        """The user's plan, if the job can return to it."""
        given = job.given
        whole = given and self.present | self.found >= set(given.devices)
        return given if given and whole and given.microbatch_size == job.claim.plan.microbatch_size else None

    def _needs_measuring(self, job: Replanner) -> bool:
        return not (job.given or self.found <= {device.name for device in job.claim.demand.profile.devices})

    def gain_s(self, job: Replanner) -> float:
        offered = usable(self.cluster, (), self.present | self.found)
        options = relaxed(job.driver.options, job.claim.plan, offered)[0]
        asked_for = self._restores(job) or options.use_all_devices or self.found.intersection(options.pin.values())
        if asked_for or self._needs_measuring(job):
            return math.inf
        try:
            better = solve_with_room(job.claim.demand.profile, offered, options)
        except InfeasibleError:
            return 0
        return rescore(job.claim.plan).predicted.step_s - better.predicted.step_s

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        if given := self._restores(job):
            return job.keep(queue.session, given)
        if not self._needs_measuring(job):
            return job.solve_as_measured(queue.session)
        options = relaxed(job.driver.options, job.claim.plan, queue.session.cluster)[0]
        return job.measure_and_solve(queue, self.workload, options)

    def done(self, job: Replanner) -> None:
        devices = job.claim.plan.devices
        if working := sorted(self.found.intersection(devices)):
            warn(f"The job has taken in {', '.join(working)}: training goes on, on {', '.join(devices)}.")


@dataclass
class ProfileCorrected(ReplanEvent):
    """Measured steps have corrected the profile, for which another plan may now be better."""

    overhead_s: float
    """By how much the measured step is longer than the simulated one."""
    solved: bool = False
    title = "Moving to a better plan"
    setback = "A better plan could not be started, so the job goes on under the old one."

    def gain_s(self, job: Replanner) -> float:
        now_s = job.claim.plan.predicted.step_s
        if not self.solved and job.pays(_LIKELY_GAIN * now_s):
            self.solved, self.proposal = True, self._solve(job.claim)
            if self.proposal and not job.pays(now_s - self.proposal.predicted.step_s):
                self.proposal = self._merging_in_place(job.claim, self.proposal) or self.proposal
        return now_s - self.proposal.predicted.step_s if self.proposal else 0

    def _solve(self, claim: Claim, **changes: object) -> Plan | None:
        options = claim.demand.options
        brief = options.model_copy(update={"time_limit": min(options.time_limit, _TIME_LIMIT_S), **changes})
        try:
            better = solve_with_room(claim.plan.profile, claim.demand.cluster, brief, claim.room)
        except PlannerError as error:
            logger.info("no plan for the corrected profile: %s", error)
            return None
        return lengthened(better.model_copy(update={"options": claim.plan.options}), self.overhead_s)

    def _merging_in_place(self, claim: Claim, best: Plan) -> Plan | None:
        """A quicker plan with the present cuts, if the `best` begins to merge calls. That alone takes no move."""
        plan = claim.plan
        merges, would_merge = (each.profile.calls_in(each.microbatch_size) > 1 for each in (plan, best))
        if merges or not would_merge or same_placement(best, plan) or any(len(s.devices) > 1 for s in plan.stages):
            return None
        pin = {str(layer): stage.devices[0] for stage in plan.stages for layer in range(*stage.layers)}
        found = self._solve(claim, pin=pin)
        quicker = found and found.predicted.step_s < plan.predicted.step_s and same_placement(found, plan)
        return found if quicker else None

    def destination(self, job: Replanner) -> Destination:
        return super().destination(job)._replace(devices=self.proposal.devices if self.proposal else None)

    def plan(self, job: Replanner, queue: CommandQueue) -> Plan:
        assert self.proposal is not None
        return job.exchange(self.proposal)


@dataclass
class Crowded(ReplanEvent):
    """Another model of the process needs the workers' memory. The job leaves them, and its next command comes back
    under this claim, as after a `Fault`."""

    claim: Claim
    from_snapshot: bool = True
