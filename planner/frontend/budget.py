"""Fits a call into the plan's memory before any worker could run out."""

from __future__ import annotations

from typing import NamedTuple

from planner.cost.memory import memory_excess, thrifty
from planner.errors import CaptureError, InfeasibleError
from planner.frontend.variants import Variant
from planner.schedule.actions import Mode
from planner.spec.plan import Plan
from planner.spec.profile import Profile
from planner.spec.units import format_bytes

_MEASURED = ("saved_bytes_per_sample", "deferred_bytes_per_sample")


class Fit(NamedTuple):
    """The way in which one call runs."""

    parts: list[int]
    """The rows of each micro-batch."""
    mode: Mode
    recompute: bool
    note: str | None
    as_planned: bool
    """Whether the call is as much work as the plan's times are for."""
    calls: int = 1
    """There is memory for it to overlap as it would in a step of so many like it."""


def _scaled(
    plan: Plan, variant: Variant, symbols: dict[str, int], unwanted: frozenset[str], *, trains: bool
) -> Profile:
    """The plan's profile, for this capture at these sizes."""
    old, layers = plan.profile, variant.layers(plan.profile).without(unwanted)
    described = layers.describe(symbols, unwanted)
    factors = [
        new["computed_bytes_per_sample"] / layer.computed_bytes_per_sample if layer.computed_bytes_per_sample else 1
        for layer, new in zip(old.layers, described, strict=True)
    ]
    if not trains:  # The optimizer's state stays on the workers all the same.
        described = [{k: v for k, v in new.items() if k.endswith("_per_sample")} for new in described]
    scaled = [
        layer.model_copy(update=new | {name: (was := getattr(layer, name)) and was * factor for name in _MEASURED})
        for layer, new, factor in zip(old.layers, described, factors, strict=True)
    ]
    timings = [
        timing.model_copy(
            update={"temporary_bytes": tuple(int(b * f) for b, f in zip(timing.temporary_bytes, factors, strict=True))}
        )
        if timing.temporary_bytes
        else timing
        for timing in old.timings
    ]
    update = {"layers": tuple(scaled), "timings": tuple(timings), "batch_size": variant.whole.interface.rows(symbols)}
    return old.model_copy(update=update | ({"shared_weights": layers.shared_weights()} if trains else {}))


def has_room_for_state(plan: Plan, ratio: float) -> bool:
    """Whether the workers can hold optimizer state of `ratio` times the size of the trainable weights."""
    wanted = plan.profile.model_copy(update={"optimizer_state_ratio": ratio})
    return ratio <= plan.profile.optimizer_state_ratio or not memory_excess(plan, wanted)


def _amounts(profile: Profile) -> list[float]:
    return [profile.batch_size, *(layer.computed_bytes_per_sample for layer in profile.layers)]


def _overlaps(plan: Plan, microbatches: int) -> list[int]:
    """The numbers of calls in a step to look for memory for, best first. More than were planned may come."""
    planned, depth = plan.profile.calls_per_step, sum(len(stage.devices) for stage in plan.stages)
    return list(dict.fromkeys([planned if planned * microbatches >= depth else depth, planned, 1]))


def fit(
    plan: Plan,
    variant: Variant,
    symbols: dict[str, int],
    mode: Mode,
    unwanted: frozenset[str],
    *,
    accumulating: bool,
    only_size: int | None = None,
) -> Fit:
    """The plan's way if that fits; else recomputation, and then smaller micro-batches.

    A call that returns outputs can also drop its activations, and run again when their gradients come.
    """
    interface, trains = variant.whole.interface, mode != "inference"
    profile = _scaled(plan, variant, symbols, unwanted, trains=trains)
    if accumulating and trains:  # The gradients so far stand beside the pending ones.
        profile = profile.model_copy(update={"optimizer_state_ratio": profile.optimizer_state_ratio + 1})
    recomputing = thrifty(plan)
    ways: list[tuple[Mode, Mode, bool]] = [(mode, mode, False), *([(mode, mode, True)] if trains else [])]
    if mode == "outputs" and not variant.whole.stateful:
        ways += [("inference", "loss", False), ("inference", "loss", True)]
    planned = only_size or max(plan.microbatch_size, interface.least_rows)
    # Smaller micro-batches would change what BatchNorm computes.
    fixed = only_size or variant.captured.accumulates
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
        for runs, costs, recompute in ways:
            for calls in _overlaps(plan, len(parts)) if runs != "inference" else [1]:
                given = profile.model_copy(update={"mode": costs, "calls_per_step": calls})
                if not (excess := memory_excess(recomputing if recompute else plan, given, parts[0])):
                    break
            if not excess:
                changes = [
                    *([f"micro-batches of {size}"] if size != planned else []),
                    *(["recomputation"] if recompute or runs != mode else []),
                ]
                note = f"A call outgrows the planned memory, so it runs more slowly, with {' and '.join(changes)}."
                same = not changes and _amounts(profile) == _amounts(plan.profile) and mode == plan.profile.mode
                return Fit(parts, runs, recompute, note if changes else None, same, calls)
    device, (needed, offered) = max(excess.items(), key=lambda item: item[1][0] - item[1][1])
    cause = " Gradients from earlier calls are part of that: call `zero_grad()` before the model." * (
        accumulating and trains
    )
    raise InfeasibleError(
        f"This call would need {format_bytes(needed)} on {device}, which offers {format_bytes(offered)}, so it was not "
        f"run.{cause} Make the first call with the largest batch, so that the plan fits it, or use smaller inputs."
    )
