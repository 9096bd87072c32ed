"""Scores for a plan, whether the solver made it or a person did."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Mapping
from typing import Any

from planner.cost.layout import Layout, Setting
from planner.cost.memory import held_microbatches, layout_memory
from planner.cost.objective import layout_value
from planner.cost.ranges import split_batch
from planner.cost.step import SimulatedStep
from planner.errors import ConfigError
from planner.spec.plan import Plan, Predicted, SolverResult, StageCost, row_shares
from planner.spec.timeline import Event, Timeline

PlanSource = Plan | str | os.PathLike[str] | Mapping[str, Any]


def simulate(plan: PlanSource) -> Timeline:
    """Play one step of the plan. What the plan itself predicts is ignored, and it need not fit its devices."""
    setting, layout = _open(Plan.load(plan))
    step, names = SimulatedStep(setting, layout), setting.network.names
    events = tuple(
        Event(
            device=names[device],
            kind=kind,
            start_s=start_s,
            end_s=end_s,
            microbatch=microbatch,
            stage=stage,
            peer=None if peer is None else names[peer],
        )
        for device, kind, start_s, end_s, microbatch, peer, stage in sorted(step.events, key=lambda e: e.start_s)
    )
    return Timeline(source="simulated", step_s=step.step_s, events=events, memory_bytes=layout_memory(setting, layout))


def rescore(plan: PlanSource) -> Plan:
    """Renew the predictions. A plan that was changed after solving keeps only those claims that still hold."""
    plan = Plan.load(plan)
    setting, layout = _open(plan)
    predicted, old = predict(setting, layout, SimulatedStep(setting, layout)), plan.solver
    problem, solution = fingerprint(plan).split("-")
    if old.fingerprint == f"{problem}-{solution}":
        return plan.model_copy(update={"predicted": predicted})
    by_formula = old.objective != "step" or old.best_value_s is not None
    value_s = layout_value(setting, layout, old.objective) if by_formula else predicted.step_s
    # A value below the bound shows an edit beyond the choices that the bound covers.
    if (old.fingerprint or "").startswith(problem) and old.bound_s and old.bound_s <= value_s * (1 + 1e-9):
        gap = max(1 - old.bound_s / value_s, 0.0)
        solver = old.model_copy(update={"status": "edited", "value_s": value_s, "gap": gap, "fingerprint": problem})
    else:
        status = "retimed" if (old.fingerprint or "").endswith(f"-{solution}") else "edited"
        solver = SolverResult(status=status, gap=1.0, seconds=old.seconds, objective=old.objective, value_s=value_s)
        if status == "retimed":
            solver = solver.model_copy(update={"fingerprint": f"{problem}-{solution}"})
    return plan.model_copy(update={"predicted": predicted, "solver": solver, "explanation": None})


def fingerprint(plan: Plan) -> str:
    """A digest of the problem, a dash, and a digest of the plan's choices."""
    problem = [part.model_dump_json(exclude_defaults=True) for part in (plan.profile, plan.cluster, plan.options)]
    # Stored digests must still match, so fields that older plans lack count only where they are set.
    later = ("recomputed_layers", "defer", "compress")
    stages = [s.model_dump_json(exclude={f for f in later if getattr(s, f) is None}) for s in plan.stages]
    choices = [plan.microbatch_size, plan.schedule, *stages]
    return "-".join(hashlib.sha256(repr(part).encode()).hexdigest()[:12] for part in (problem, choices))


def predict(setting: Setting, layout: Layout, step: SimulatedStep) -> Predicted:
    """Gather the times and memory that a plan stores from its simulated step."""
    count, size = split_batch(setting.profile, layout.microbatch_size)
    ranges, net, held = setting.ranges(layout), setting.network, held_microbatches(setting, layout)
    costs = []
    for index, stage in enumerate(layout.stages):
        kinds = {setting.machines[name].kind for name in stage.devices}
        works = [ranges.work(kind, size) for kind in kinds]
        following = [net.index[name] for later in layout.stages[index + 1 : index + 2] for name in later.devices]
        transfers_s = [
            net.latency_s[pair] + net.byte_s[pair] * setting.sent_bytes(layout)[index] * size
            for pair in step.wire_s
            if pair[1] in following and pair[0] != net.driver and net.names[pair[0]] in stage.devices
        ]
        again_s = [setting.recomputing_s(stage, kind, size) for kind in kinds]
        costs.append(
            StageCost(
                forward_s=max(work.forward_s[index] for work in works),
                backward_s=max(work.backward_s[index] + s for work, s in zip(works, again_s, strict=True)),
                transfer_s=max(transfers_s, default=0),
                sync_s=max(step.sync_s[net.index[name]] for name in stage.devices),
                optimizer_s=max(work.optimizer_s[index] for work in works),
                in_flight=max(held[index]) if ranges.trains else 1,
            )
        )
    offered = {name: setting.machines[name].memory_bytes for name in layout.devices}
    return Predicted(
        step_s=step.step_s,
        memory_bytes=layout_memory(setting, layout),
        offered_bytes={name: int(limit) for name, limit in offered.items() if math.isfinite(limit)},
        busy_s={name: step.busy_s[net.index[name]] for name in layout.devices},
        microbatches=count,
        stages=tuple(costs),
    )


def unfit_layer(setting: Setting, layout: Layout, *, summing: bool = True) -> str | None:
    """Say which layer, if any, cannot run where the layout puts it. `summing` lets replicas sum batch statistics."""
    _, size = split_batch(setting.profile, layout.microbatch_size)
    for stage in layout.stages:
        layers = setting.profile.layers[slice(*stage.layers)]
        for kind, name in {setting.machines[name].kind: name for name in stage.devices}.items():
            unfit = setting.tables.work(kind, size)[4, slice(*stage.layers)]
            if unfit.any():
                return f"{name} cannot run layer {layers[unfit.argmax()].name} at micro-batch size {size}"
        single = next((layer for layer in layers if not layer.replicable), None)
        if single and len(stage.devices) > 1 and not (summing and row_shares(setting.profile, layout.stages) > 1):
            return f"layer {single.name} updates buffers, so it cannot run on several devices"
    return None


def _open(plan: Plan) -> tuple[Setting, Layout]:
    setting, layout = Setting(plan.profile, plan.cluster, plan.devices, plan.options.compress), Layout.of(plan)
    if reason := unfit_layer(setting, layout):
        raise ConfigError(f"The plan cannot run: {reason}. Move that layer, or solve again.")
    return setting, layout
