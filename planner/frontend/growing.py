"""Solves for a call that has outgrown its plan, with room for it to grow further."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from planner.cost.correction import predicted_anew
from planner.cost.layout import Layout, Setting
from planner.cost.memory import least_recomputation
from planner.cost.scaling import enlarged, with_gradients, with_room_for
from planner.driver.sharing import Solve
from planner.errors import CaptureError, InfeasibleError
from planner.frontend.budget import Fit, Stages, computed_bytes, fit, scaled
from planner.frontend.guarded_graph import GuardedGraph
from planner.schedule.actions import Mode
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

_ROOM = (1.5, 1.15)
"""A new plan is for activations so many times as large as the call's: the first of these that fits."""
_ROOM_TIME_LIMIT_S = 10.0


class Need(NamedTuple):
    """All of a call that decides its memory."""

    guarded: GuardedGraph
    symbols: dict[str, int]
    mode: Mode
    unwanted: frozenset[str] | None
    """None if it can do without those results that a plan computes only on demand."""
    size: int | None = None
    """The rows of its micro-batches, if they must be so many."""

    def left_out(self, profile: Profile) -> frozenset[str]:
        """The most results that it does without, under a plan with this profile."""
        return self.guarded.on_demand(profile) if self.unwanted is None else self.unwanted

    def fit(self, plan: Plan, *, accumulating: bool, floor: Stages | None = None) -> Fit:
        """How it runs under a plan."""
        call = self.guarded, self.symbols, self.mode, self.left_out(plan.profile)
        return fit(plan, *call, accumulating=accumulating, only_size=self.size, floor=floor)

    def scaled(self, profile: Profile) -> Profile:
        """A profile, at this call's sizes."""
        return scaled(profile, self.guarded, self.symbols, self.left_out(profile), trains=self.mode != "inference")


class Growth(NamedTuple):
    """What a new plan must hold."""

    need: Need
    measured: bool
    """Whether the profile is of that very call."""
    others: Sequence[Need]
    """Calls without gradients that outgrew earlier plans. They are held too, if that can be done."""
    accumulating: bool
    microbatch_size: int | None

    def solve(self, solve: Solve, profile: Profile, cluster: Cluster, options: Options) -> Plan:
        """The best plan with the most room that fits, or else with none."""
        options = options.model_copy(update={"kept_size": self.microbatch_size})
        brief = options.model_copy(update={"time_limit": min(options.time_limit, _ROOM_TIME_LIMIT_S)})
        beside = self.need.mode == "inference" and not self.measured
        for room in (*_ROOM, 1.0) if self.others or beside else _ROOM:
            with suppress(InfeasibleError):
                return self._solve(solve, profile, cluster, brief, room, self.others)
        # A plan that holds a call without gradients and not the training gives way again, at the next step.
        return self._solve(solve, profile, cluster, options, 1.0, (), alone=beside)

    def preferred(self, solve: Solve) -> Solve:
        """A solver whose plan holds a training call that is larger than the profile's, if any plan does."""

        def either(profile: Profile, cluster: Cluster, options: Options) -> Plan:
            with suppress(InfeasibleError, CaptureError):
                if computed_bytes(self.need.scaled(profile)) > computed_bytes(profile):
                    return self._solve(solve, profile, cluster, options, 1.0, ())
            return solve(profile, cluster, options)

        return either

    def _solve(
        self,
        solve: Solve,
        profile: Profile,
        cluster: Cluster,
        options: Options,
        room: float,
        others: Sequence[Need],
        *,
        alone: bool = False,
    ) -> Plan:
        forms = profile.in_each_form()
        first, *rest = (self._widened(form, room, others, alone, options.microbatch_size) for form in forms)
        roomy = solve(first.with_forms_of(rest), cluster, options)
        chosen = {name: getattr(roomy.profile, name) for name in ("offloaded", "calls_per_step")}
        true = next(form for form in forms if form.form == roomy.profile.form).model_copy(update=chosen)
        layout = Layout.of(roomy)
        if options.recompute is None:
            layout = least_recomputation(Setting(true, roomy.cluster, roomy.devices), layout)
        plan = predicted_anew(roomy.model_copy(update={"stages": layout.stages}), true)
        self.need.fit(plan, accumulating=self.accumulating)
        # Other models of the process must leave it the room.
        claimed = plan.predicted.model_copy(update={"memory_bytes": roomy.predicted.memory_bytes})
        return plan.model_copy(update={"predicted": claimed})

    def _widened(
        self, profile: Profile, room: float, others: Sequence[Need], alone: bool, asked: int | None
    ) -> Profile:
        need, wide = self.need, profile
        if not self.measured and need.mode == "inference":
            others = [*others, need]
        elif not self.measured:
            wide = need.scaled(profile)
        wide = enlarged(wide, 0 if alone else room)
        for other in others:
            interface = other.guarded.whole.interface
            fixed = other.guarded.whole.required_size(other.symbols, asked) or other.size
            size = min(fixed or interface.least_rows, interface.rows(other.symbols))
            wide = with_room_for(wide, enlarged(other.scaled(profile), room), size)
        return with_gradients(wide) if self.accumulating else wide
