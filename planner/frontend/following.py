"""Takes machines that have come back, or were added, into a running job."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from planner.cost.simulate import rescore
from planner.driver.command_queue import CommandQueue
from planner.driver.joining import usable
from planner.driver.node_prober import NodeProber
from planner.driver.replanning import best_for, relaxed
from planner.driver.sharing import solve_plainly
from planner.errors import InfeasibleError, PlannerError, warn
from planner.frontend.job import JobState
from planner.frontend.planning import Planner
from planner.frontend.tuning import pays
from planner.spec.cluster import Cluster
from planner.spec.plan import Plan

_HORIZON_S = 600.0
"""A job that has outlived a machine's absence is taken to last at least this much longer."""


class Follower:
    """Acts, between two steps, on what a `NodeProber` has found."""

    def __init__(self, job: JobState, planner: Planner, snapshot: Callable[[], None]) -> None:
        self._job, self._driver, self._planner, self._snapshot = job, job.driver, planner, snapshot
        self._prober: NodeProber | None = None
        self._cluster: Cluster | None = None
        """The job's, as the prober knows it."""

    def step_begins(self) -> None:
        """Move to a plan with the machines that have turned up, if that pays."""
        driver, given = self._driver, self._job.options.plan
        if driver.share.claim is None or driver.plan is None or driver.failure:
            return
        prober = self._current_prober()
        if prober.complaint:
            self._job.tell(prober.complaint)
        cluster = prober.cluster
        if given and not self._planner.replanned:
            wanted, present = set(given.devices), set(driver.plan.devices)
        else:
            given, wanted = None, {device.name for device in cluster.without_excluded(driver.options.exclude).devices}
            present = {device.name for device in driver.share.claim.demand.cluster.devices}
        prober.missing = wanted - present
        if found := prober.take():
            try:
                self._take_in(cluster, present | found, found, given)
            except PlannerError as error:
                warn(f"The job goes on without {', '.join(sorted(found))}. {error}")

    def _current_prober(self) -> NodeProber:
        if self._prober is None or self._driver.cluster is not self._cluster:
            file = self._job.options.cluster_file if self._prober is None else None  # Else `replan` gave another.
            self.close()
            self._prober, self._cluster = NodeProber(self._driver.cluster, file), self._driver.cluster
            weakref.finalize(self, self._prober.stop)
        return self._prober

    def _take_in(self, cluster: Cluster, devices: set[str], found: set[str], given: Plan | None) -> None:
        driver, claim = self._driver, self._driver.share.claim
        assert claim is not None
        offered = usable(cluster, (), devices)
        options, profile = relaxed(driver.options, claim.plan, offered)[0], claim.demand.profile
        as_given = given and devices >= set(given.devices) and given.microbatch_size == claim.plan.microbatch_size
        measured = found <= {device.name for device in profile.devices}

        def make_plan(queue: CommandQueue) -> Plan:
            if given and as_given:
                return driver.share.keep(queue.session, given)
            if measured or given:
                return best_for(driver.share, driver.options, queue.session)
            return self._planner.solve_again(queue, options)

        asked_for = as_given or options.use_all_devices or not found.isdisjoint(options.pin.values())
        if (measured or given) and not asked_for:
            try:
                better_s = solve_plainly(profile, offered, options).predicted.step_s
            except InfeasibleError:
                return
            now_s = rescore(claim.plan).predicted.step_s
            if not pays(now_s, better_s, max(driver.recorder.steps, _HORIZON_S / now_s), driver.setup_s):
                return
        self._snapshot()
        with self._job.display.phase(f"Taking in {', '.join(sorted(found))}"):
            driver.move(cluster, driver.options, make_plan, devices)
        self._cluster = cluster
        assert driver.plan is not None
        self._job.display.show(driver.plan)
        if working := sorted(found.intersection(driver.plan.devices)):
            warn(f"The job has taken in {', '.join(working)}: training goes on, on {', '.join(driver.plan.devices)}.")

    def close(self) -> None:
        """Stop looking."""
        if self._prober:
            self._prober.stop()
