"""The facts of a plan in words, the same for the terminal and the page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planner.cost.memory import offloaded_bytes
from planner.cost.ranges import split_batch
from planner.spec.plan import Limit, Plan, PlannedStage
from planner.spec.profile import Profile
from planner.spec.units import format_bytes, format_seconds

ESTIMATED = (
    "Estimated from FLOPs, bytes and peak figures: no layer was timed. Profile the real devices before you rely on it."
)
STAGE_COLUMNS = ("Stage", "Devices", "Layers", "Forward", "Backward", "Send", "Memory")
PARTS = {
    "compute_s": "Compute",
    "link_s": "Waiting for a link",
    "stage_s": "Waiting for another stage",
    "sync_s": "Gradient sync",
    "driver_s": "Waiting for data",
}


class Rival(NamedTuple):
    """A baseline, and how the plan compares."""

    name: str
    step_s: float | None
    verdict: str


def is_estimated(profile: Profile) -> bool:
    """Whether the profile's times were computed and not measured."""
    return "estimated" in profile.provenance


def time_word(plan: Plan) -> str:
    """The word for the plan's times: `Estimated` or `Predicted`."""
    return "Estimated" if is_estimated(plan.profile) else "Predicted"


def listed(names: Sequence[str], most: int = 4) -> str:
    """Join names as in `a, b and c`. Beyond `most`, the rest are counted."""
    shown = list(names) if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if len(shown) > 1 else "".join(shown)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in `2 micro-batches`."""
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def overview(plan: Plan) -> str:
    """Sum up the plan's stages, devices, micro-batches and schedule in one line."""
    calls = plan.profile.calls
    microbatches = counted(split_batch(plan.profile, plan.microbatch_size)[0], "micro-batch")
    devices = counted(len(plan.cluster.devices), "device")
    if len(plan.devices) < len(plan.cluster.devices):
        devices = f"{len(plan.devices)} of {devices}"
    return (
        f"{counted(len(plan.stages), 'stage')} on {devices}, "
        f"{microbatches} of {plan.microbatch_size}{f' from {calls} calls' * (calls > 1)}, "
        f"{'1F1B' if plan.schedule == '1f1b' else 'GPipe'}"
    )


def layer_names(plan: Plan, stage: PlannedStage) -> str:
    """Name the stage's first and last layer."""
    start, end = stage.layers
    first, last = plan.profile.layers[start].name, plan.profile.layers[end - 1].name
    return first if end - start == 1 else f"{first} to {last}"


def memory_of(plan: Plan, device: str) -> str:
    """Write a device's predicted peak, and what it offers if that is known."""
    used = format_bytes(plan.predicted.memory_bytes.get(device, 0))
    offered = plan.predicted.offered_bytes.get(device)
    return used if offered is None else f"{used} of {format_bytes(offered)}"


def overflows(plan: Plan) -> list[str]:
    """Give a sentence for each of the first few devices that lack memory, as in a plan that was edited by hand."""
    over = [
        name for name, cap in plan.predicted.offered_bytes.items() if plan.predicted.memory_bytes.get(name, 0) > cap
    ]
    remedy = "Give it fewer layers, recomputation, smaller micro-batches or a shallower 1F1B warm-up."
    return [f"The plan does not fit: {name} needs {memory_of(plan, name)}. {remedy}" for name in over[:4]]


def memory_warnings(plan: Plan) -> list[str]:
    """Give the `overflows`, and a warning for the devices whose memory is not known."""
    unknown = [name for name in plan.devices if name not in plan.predicted.offered_bytes]
    if not unknown:
        return overflows(plan)
    doubt = f'No memory limit is known for {listed(unknown)}, so the plan may not fit. Give "memory" in the cluster.'
    return [*overflows(plan), doubt]


def stage_rows(plan: Plan) -> list[tuple[str, ...]]:
    """One row of `STAGE_COLUMNS` for each stage. Times are for a micro-batch, and memory is of the fullest replica.

    A device with several stages has its memory, which is for them all, beside the first.
    """
    rows = []
    first: dict[str, int] = {}
    predicted = plan.predicted
    for index, stage in enumerate(plan.stages):
        times = ["", "", ""]
        if len(predicted.stages) == len(plan.stages):
            cost = predicted.stages[index]
            times = [format_seconds(s) if s else "-" for s in (cost.forward_s, cost.backward_s, cost.transfer_s)]
        fullest = max(
            stage.devices,
            key=lambda name: predicted.memory_bytes.get(name, 0) / (predicted.offered_bytes.get(name) or 2**60),
        )
        layers = f"[{stage.layers[0]}, {stage.layers[1]}) {layer_names(plan, stage)}"
        if again := len(stage.recomputed):
            layers += f", {again} recomputed" if stage.recomputed_layers else ", recomputed"
        layers += f", sent as {stage.compress}" if stage.compress else ""
        memory = (
            memory_of(plan, fullest) if first.setdefault(fullest, index) == index else f"with stage {first[fullest]}"
        )
        rows.append((str(index), listed(stage.devices), layers, *times, memory))
    return rows


def limit_text(limit: Limit, article: str = "The") -> str:
    """Say what the bottleneck is. `article` opens the sentence."""
    opening = {
        "device": "a device:",
        "link": "the network.",
        "sync": "gradient sync.",
        "memory": "memory.",
        "bubble": "the pipeline's bubble.",
    }[limit.kind]
    return f"{article} bottleneck is {opening} {limit.text}"


def proof(plan: Plan) -> str:
    """Say how the search ended, what its bound is, and what that covers."""
    solver = plan.solver
    how = {
        "optimal": "proved optimal",
        "ranked": "the search finished, and the simulator chose among its best plans",
        "feasible": "the search ended at its limit of effort or time",
        "edited": "the plan was changed after solving",
    }.get(solver.status, solver.status)
    if solver.status == "retimed":
        return "The solver chose this plan from other timings than it has now, so no lower bound is known for these."
    if solver.status == "edited" and not solver.bound_s:
        return "The plan was changed after solving, so no lower bound is known."
    text = f"Gap {solver.gap:.1%}: {how} ({format_seconds(solver.seconds)} of solving)."
    if solver.bound_s and solver.value_s:
        objective = "step" if solver.objective == "step" else "slowest stage or link"
        value, bound = format_seconds(solver.value_s), format_seconds(solver.bound_s)
        judge = "In the simulator" if solver.best_value_s is None else "By the solver's formula"
        text += f" {judge}, the {objective} takes {value}, and no plan gets below {bound}."
    if solver.covers:
        text += f" The bound covers {solver.covers.rstrip('.')}."
    return text


def rivals(plan: Plan) -> list[Rival]:
    """Compare the plan with each of its baselines."""
    rows = []
    for baseline in plan.explanation.baselines if plan.explanation else ():
        name = baseline.name.capitalize()
        if baseline.name == "single device":
            name = "Best single device" + (f" ({baseline.stages[0].devices[0]})" if baseline.stages else "")
        if baseline.step_s is None:
            verdict = baseline.reason or "not possible"
        else:
            verdict = f"the plan is {baseline.step_s / (plan.predicted.step_s or 1):.2f}x as fast"
            verdict += "" if baseline.allowed else "; ruled out by the options"
        rows.append(Rival(name, baseline.step_s, verdict))
    return rows


def rewrites(plan: Plan) -> list[str]:
    """Say what the plan chunks, splits and offloads."""
    form, offloaded = plan.profile.form, offloaded_bytes(plan) if plan.profile.offloaded else {}
    shards = [f"{key} into {counted(len(bounds) - 1, 'shard')}" for key, bounds in form.split.items()]
    amounts = [f"{format_bytes(nbytes)} from {name}" for name, nbytes in offloaded.items() if nbytes]
    spilling = [name for name, each in plan.profile.offloaded.items() if each.activation_bytes and name in offloaded]
    amounts += [f"the inputs of recomputed layers from {name}" for name in spilling]
    return [
        *["The head and its loss run in chunks."] * form.chunk_loss,
        *([f"Split: {listed(shards)}."] if shards else []),
        *([f"Offloaded: {listed(amounts)}."] if amounts else []),
    ]


def left_out(plan: Plan, most: int = 8) -> list[str]:
    """Why devices are not used, with one line for all that share a reason."""
    groups: dict[str, list[str]] = {}
    for name, reason in plan.explanation.unused.items() if plan.explanation else ():
        groups.setdefault(reason, []).append(name)
    lines = [f"Not used: {listed(names)}. {reason}" for reason, names in list(groups.items())[:most]]
    return lines + [f"The plan's file gives {len(groups) - most} more reasons."] * (len(groups) > most)
