"""Solves for a plan that holds a call which is larger than the profile's."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from planner.cost.correction import predicted_anew
from planner.cost.layout import Layout, Setting
from planner.cost.memory import least_recomputation
from planner.cost.scaling import enlarged, with_gradients, with_room_for
from planner.errors import CaptureError, InfeasibleError
from planner.schedule.actions import Mode
from planner.solve import search
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

_FACTORS = (1.5, 1.15)
"""A new plan is for activations so many times as large as the call's: the first of these that fits."""
_TIME_LIMIT_S = 10.0


class CallSize(Protocol):
    """All of a call that decides its memory."""

    @property
    def mode(self) -> Mode: ...
    def least_rows(self, asked: int | None) -> int: ...
    def scaled(self, profile: Profile) -> Profile: ...
    def exceeds(self, profile: Profile) -> bool: ...
    def fit(self, plan: Plan, *, accumulating: bool) -> object: ...


def solve_with_room(profile: Profile, cluster: Cluster, options: Options, room: Room | None = None) -> Plan:
    """Solve, with `room` for a larger call if that is given."""
    return room.solve(profile, cluster, options) if room else search.solve(profile, cluster, **options.model_dump())


class Room(NamedTuple):
    """What a plan must hold, beyond the call that was profiled."""

    need: CallSize
    accumulating: bool
    required: bool = True
    """Whether the room is required. If not, a plan holds the call if any can, and has no room to grow."""
    measured: bool = False
    """Whether the profile is of that very call."""
    others: Sequence[CallSize] = ()
    """Calls without gradients that outgrew earlier plans. They are held too, if that can be done."""
    microbatch_size: int | None = None

    @property
    def _beside(self) -> bool:
        """Whether the call is one without gradients, which the plan holds beside the profile's."""
        return self.need.mode == "inference" and not self.measured

    def solve(self, profile: Profile, cluster: Cluster, options: Options) -> Plan:
        """The best plan with the most room to grow that fits, or else with none."""
        if not self.required:
            with suppress(InfeasibleError, CaptureError):
                if self.need.exceeds(profile):
                    return self._solve(profile, cluster, options, 1.0, alone=True)
            return solve_with_room(profile, cluster, options)
        options = options.model_copy(update={"kept_size": self.microbatch_size})
        brief = options.model_copy(update={"time_limit": min(options.time_limit, _TIME_LIMIT_S)})
        for factor in (*_FACTORS, 1.0) if self.others or self._beside else _FACTORS:
            with suppress(InfeasibleError):
                return self._solve(profile, cluster, brief, factor, alone=False)
        return self._solve(profile, cluster, options, 1.0, alone=True)

    def _solve(self, profile: Profile, cluster: Cluster, options: Options, factor: float, *, alone: bool) -> Plan:
        forms = profile.in_each_form()
        first, *rest = (self._widened(form, factor, alone, options.microbatch_size) for form in forms)
        roomy = solve_with_room(first.with_forms_of(rest), cluster, options)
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

    def _widened(self, profile: Profile, factor: float, alone: bool, asked: int | None) -> Profile:
        others = [*(() if alone else self.others), *[self.need] * self._beside]
        wide = profile if self.measured or self._beside else self.need.scaled(profile)
        # A plan that holds a call without gradients and not the training is replaced again, at the next step.
        wide = enlarged(wide, 0 if alone and self._beside else factor)
        for other in others:
            wide = with_room_for(wide, enlarged(other.scaled(profile), factor), other.least_rows(asked))
        return with_gradients(wide) if self.accumulating else wide
