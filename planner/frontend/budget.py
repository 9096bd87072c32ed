"""Fits a call into the plan's memory before any worker could run out."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from planner.cost.layout import Layout, Setting
from planner.cost.memory import excess as over_memory
from planner.cost.memory import layout_excess, layout_memory, least_recomputation, recomputation, thrifty
from planner.cost.scaling import for_inference, rescaled, with_gradients
from planner.driver.entries import Recomputation
from planner.errors import CaptureError, InfeasibleError
from planner.frontend.guarded_graph import GuardedGraph
from planner.schedule.actions import Mode
from planner.spec.plan import Plan, PlannedStage
from planner.spec.profile import Profile
from planner.spec.units import format_bytes

Stages = tuple[PlannedStage, ...]


class Fit(NamedTuple):
    """The way in which one call runs."""

    parts: list[int]
    """The rows of each micro-batch."""
    mode: Mode
    recompute: Recomputation | None
    stages: Stages
    """The plan's, as this call recomputes and defers in them."""
    note: str | None
    as_planned: bool
    """Whether the call is as much work as the plan's times are for."""
    computed_bytes: float
    """A measure of its size."""
    calls: int = 1
    """There is memory for it to overlap as it would in a step of so many like it."""
    keeps: bool = False
    """Whether there is also memory for the results that it does not bring back, until the next call."""
    merges: int = 1
    """There is memory for so many like it to share a micro-batch. `calls` then counts those micro-batches."""


class Need(NamedTuple):
    """All of a call that decides its memory."""

    guarded: GuardedGraph
    symbols: dict[str, int]
    mode: Mode
    unwanted: frozenset[str] | None
    """The results to leave on the workers, or None for those that a plan computes only on demand."""
    size: int | None = None
    """The rows of its micro-batches, if they must be so many."""

    def least_rows(self, asked: int | None) -> int:
        """The rows of the smallest micro-batch that it can run in, if the user has `asked` for this size."""
        whole = self.guarded.whole
        fixed = whole.required_size(self.symbols, asked) or self.size
        return min(fixed or whole.interface.least_rows, whole.interface.rows(self.symbols))

    def left_out(self, profile: Profile) -> frozenset[str]:
        """The most results that it does without, under a plan with this profile."""
        return self.guarded.on_demand(profile) if self.unwanted is None else self.unwanted

    def scaled(self, profile: Profile) -> Profile:
        """A profile, at this call's sizes. The weights stay the profile's, unless the call trains."""
        guarded, symbols, mode, _, _ = self
        unwanted, trains = self.left_out(profile), mode != "inference"
        layers = guarded.layers(profile).without(unwanted)
        described = layers.describe(symbols, unwanted)
        if not trains:
            described = [{k: v for k, v in new.items() if not k.endswith("_bytes")} for new in described]
        update: dict[str, object] = {"batch_size": guarded.whole.interface.rows(symbols)}
        if guarded.whole.batch_statistics and not (profile.batch_statistics and guarded.whole.sums_statistics):
            update["batch_statistics"] = "whole"
        found = rescaled(profile, described, layers.cast_bytes(), None if trains else layers.forward_bytes(symbols))
        return found.model_copy(update=update | ({"shared_weights": layers.shared_weights()} if trains else {}))

    def exceeds(self, profile: Profile) -> bool:
        """Whether it is larger than the call that a profile is of."""
        return computed_bytes(self.scaled(profile)) > computed_bytes(profile)

    def fit(self, plan: Plan, *, accumulating: bool, floor: Stages | None = None) -> Fit:
        """How it runs under a plan."""
        return _fit(self, plan, accumulating, floor)


def has_room_for_state(plan: Plan, ratio: float) -> bool:
    """Whether the workers can hold optimizer state of `ratio` times the size of the trainable weights."""
    if ratio <= plan.profile.optimizer_state_ratio:
        return True
    setting = Setting(plan.profile.model_copy(update={"optimizer_state_ratio": ratio}), plan.cluster, plan.devices)
    return not all(layout_excess(setting, layout) for layout in (Layout.of(plan), thrifty(Layout.of(plan))))


def computed_bytes(profile: Profile) -> float:
    """All values that a call's layers compute for one row."""
    return sum(layer.computed_bytes_per_sample for layer in profile.layers)


def _amounts(profile: Profile) -> list[float]:
    return [profile.batch_size, *(layer.computed_bytes_per_sample for layer in profile.layers)]


def _overlaps(plan: Plan, microbatches: int) -> list[int]:
    """The numbers of calls in a step to look for memory for, best first. More than were planned may come."""
    planned, depth = plan.profile.calls_per_step, sum(len(stage.devices) for stage in plan.stages)
    return list(dict.fromkeys([planned if planned * microbatches >= depth else depth, planned, 1]))


def _recomputes_more(stages: Stages, than: Stages) -> bool:
    return any(len(one.recomputed) > len(other.recomputed) for one, other in zip(stages, than, strict=True))


def _fit(need: Need, plan: Plan, accumulating: bool, floor: Stages | None) -> Fit:
    """The plan's way if that fits; else more recomputation, and then smaller micro-batches.

    No more layers recompute than memory demands, and no fewer than in `floor`. A call that returns outputs can also
    drop its activations, and run again when their gradients come.
    """
    guarded, symbols, mode, _, only_size = need
    interface, trains, profile = guarded.whole.interface, mode != "inference", need.scaled(plan.profile)
    same = _amounts(profile) == _amounts(plan.profile) and mode == plan.profile.mode
    if not trains:
        profile = for_inference(profile, accumulating=accumulating)
    else:
        profile = (with_gradients(profile) if accumulating else profile).model_copy(update={"mode": mode})
    setting, usual = Setting(profile, plan.cluster, plan.devices), Layout.of(plan)
    least = replace(usual, stages=floor) if floor else None
    layouts = [least if least and _recomputes_more(least.stages, plan.stages) else usual, thrifty(usual)]
    ways: list[tuple[Mode, Mode, Layout, int]] = [(mode, mode, layout, 1) for layout in layouts[: 1 + trains]]
    if mode == "outputs" and not guarded.whole.stateful:
        ways += [("inference", "loss", layout, 1) for layout in layouts]
    if guarded.may_overlap and profile.batch_size == plan.profile.batch_size and not profile.batch_statistics:
        ways = [(mode, mode, layouts[0], n) for n in [profile.calls_in(plan.microbatch_size)] if n > 1] + ways
    fixed = guarded.whole.required_size(symbols, plan.consented_size) or only_size
    planned = fixed or max(plan.microbatch_size, interface.least_rows)
    if not (fixed or all(interface.admits(symbols, rows) for rows in interface.split(symbols, planned))):
        planned = interface.rows(symbols)  # Its code takes another path for fewer rows.
    sizes = [planned] if fixed else [planned >> shift for shift in range(planned.bit_length())]
    excess: dict[str, tuple[int, int]] = {}
    for size in sizes:
        parts = interface.split(symbols, size)
        if not all(interface.admits(symbols, rows) for rows in set(parts)):
            if size == planned:
                guard = interface.broken_guard(interface.with_rows(symbols, min(parts)))
                raise CaptureError(
                    f"The code at {guard.source if guard else 'some place'} takes another path for {min(parts)} rows "
                    f"than for the whole batch. Remove that test, or pass `microbatch_size={interface.rows(symbols)}`."
                )
            continue
        largest = max(guarded.whole.shares(symbols, plan.row_shares)) if len(parts) == 1 else parts[0]
        for runs, costs, most, merges in (way for way in ways if way[3] == 1 or len(parts) == 1):
            layout = replace(most, microbatch_size=largest * merges)
            planned_calls = profile.calls if merges > 1 else 1
            for calls in _overlaps(plan, len(parts)) if runs != "inference" and merges == 1 else [planned_calls]:
                given = setting.with_loop(mode=costs, calls_per_step=calls)
                if not (excess := layout_excess(given, layout)):
                    break
            if not excess:
                layout = least_recomputation(given, layout, least) if trains else layout
                changes = [
                    *([f"micro-batches of {size}"] if size != planned else []),
                    *(["recomputation"] if _recomputes_more(layout.stages, plan.stages) or runs != mode else []),
                ]
                note = f"A call outgrows the planned memory, so it runs more slowly, with {' and '.join(changes)}."
                own = _recomputation(plan, given, layout) if trains else None
                same = same and not changes and layout.stages == plan.stages
                told, keeps = note if changes else None, merges == 1 and _has_room_to_keep(need, plan, given, layout)
                calls = -(-calls // merges)
                return Fit(parts, runs, own, layout.stages, told, same, computed_bytes(profile), calls, keeps, merges)
    device, (needed, offered) = max(excess.items(), key=lambda item: item[1][0] - item[1][1])
    consent = " Its BatchNorm sees the whole batch at once; a `microbatch_size` below the batch size would need less."
    raise InfeasibleError(
        f"This call would need {format_bytes(needed)} on {device}, which offers {format_bytes(offered)}."
        + consent * (guarded.whole.batch_statistics and len(parts) == 1)
    )


def _has_room_to_keep(need: Need, plan: Plan, setting: Setting, layout: Layout) -> bool:
    """Whether the call computes its unwanted results in any case, and all their rows fit beside its peak."""
    guarded, names = need.guarded, need.left_out(plan.profile)
    if not names or names & guarded.on_demand(plan.profile):
        return False
    if any(guarded.whole.results[name].merge != "concat" for name in names):
        return False
    memory, layers = layout_memory(setting, layout), guarded.layers(plan.profile).program.stages
    for stage in layout.stages:
        own = names.intersection(name for layer in layers[slice(*stage.layers)] for name in layer.results)
        for device in stage.devices:
            memory[device] += sum(guarded.trace.values[name].nbytes(need.symbols) for name in own)
    return not over_memory(setting.machines, memory)


def _recomputation(plan: Plan, setting: Setting, layout: Layout) -> Recomputation | None:
    defers = [stage.defer for stage in layout.stages] == [stage.defer for stage in plan.stages]
    larger = computed_bytes(setting.profile) > computed_bytes(plan.profile)  # Another plan may not hold it as it is.
    if defers and not (larger or any(stage.recompute for stage in (*plan.stages, *layout.stages))):
        return None
    return Recomputation(recomputation(setting, layout), defers)
