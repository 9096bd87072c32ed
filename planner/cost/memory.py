"""The peak memory of each device."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from planner.cost.devices import ResolvedDevice
from planner.cost.layout import Layout, Setting
from planner.cost.offload import spills
from planner.cost.ranges import Ranges, Stack, split_batch
from planner.schedule.orders import deal, in_flight, shares_of, windows
from planner.schedule.reduction import BUCKET_BYTES
from planner.schedule.topology import Floats
from planner.spec.plan import AT_ONCE, Plan, PlannedStage
from planner.spec.profile import MAX_LAYERS, Profile


class Footprint(NamedTuple):
    """A device's memory for each range of layers. Its peak is `fixed + in flight * each`."""

    fixed_bytes: Floats
    each_bytes: Floats


def ways_to_recompute(recompute: bool, layers: int | None = None) -> tuple[int, ...]:
    """The values of `footprint`'s `recompute` that a stage may run with. It takes the one that needs least memory."""
    return (0,) if not recompute else (layers,) if layers else (MAX_LAYERS, AT_ONCE)


def footprint(ranges: Ranges, kind: str, size: int, turns: int, *, recompute: int, replicated: bool) -> Footprint:
    """The memory of a device that runs `turns` micro-batches of a step.

    `recompute` is the number of layers that recompute one at a time, or `AT_ONCE`.
    """
    profile = ranges.profile
    fixed = (
        ranges.weight_bytes
        + ranges.trainable_bytes * (1 + profile.optimizer_state_ratio)
        - ranges.offloaded_bytes(kind)
    )
    fixed = fixed + 2 * np.minimum(ranges.trainable_bytes if replicated else ranges.tied_bytes, BUCKET_BYTES)
    if not turns:
        return Footprint(fixed, np.zeros_like(fixed))
    received, sent = ranges.received_bytes * size, ranges.sent_bytes * size
    # The driver sends all inputs at once, and a message from each neighbour may wait in the mailbox.
    temporary = ranges.work(kind, size).temporary_bytes
    fixed += temporary + turns * size * ranges.input_bytes + received + sent
    live = ranges.saved_bytes(kind, size) + ranges.result_bytes * size + sent
    if not ranges.trains:
        # Nothing holds back a quicker stage before this one.
        return Footprint(fixed + live + (turns - 1) * received, np.zeros_like(fixed))
    if recompute > 0:
        # By the time that a layer recomputes, the backward has freed what the later ones kept.
        inputs, kept, running = ranges.by_layer(kind, size, recompute)
        return Footprint(fixed + np.maximum(running - temporary - kept, 0), kept + inputs * (not spills(profile, kind)))
    if turns == 1:
        fixed = fixed - ranges.freed_bytes(kind, size)
    return Footprint(fixed + live, received) if recompute else Footprint(fixed, live)


def stacking_bytes(ranges: Ranges, kind: str, size: int, turns: int, stack: Stack) -> Floats:
    """What to add to the sum of its stages' footprints, for a device that runs several. It is mostly negative."""
    repeated, trainable, tied = ranges.overlap(stack)
    buckets = np.minimum(tied, BUCKET_BYTES) - sum(np.minimum(ranges.tied_bytes[at], BUCKET_BYTES) for at in stack)
    temporary = np.array([ranges.work(kind, size).temporary_bytes[at] for at in stack])
    change = 2 * buckets - repeated - trainable * (1 + ranges.profile.optimizer_state_ratio)
    if offloaded := ranges.profile.hardware_of(kind)[1]:  # What is held once is also offloaded only once.
        state_ratio = min(offloaded.state_ratio, ranges.profile.optimizer_state_ratio)
        change = change + offloaded.share * (repeated + trainable * (state_ratio - 1))
    if turns == 1 and ranges.trains:
        # One stage's gradients are made while the others still hold their activations.
        freed = ranges.freed_bytes(kind, size)
        change = change + sum(freed[at] for at in stack)
    return change + temporary.max(axis=0) - temporary.sum(axis=0)


def stage_windows(setting: Setting, layout: Layout) -> list[int]:
    """How many micro-batches each stage, all replicas together, may have in flight."""
    profile = setting.profile
    count, _ = split_batch(profile, layout.microbatch_size)
    return windows(layout.stages, layout.schedule, count, profile.mode, profile.calls)


def with_windows(setting: Setting, layout: Layout, sizes: Sequence[int]) -> Layout:
    """Set each stage's warm-up to its size, where it would have another without."""
    profile, stages, depth = setting.profile, list(layout.stages), 0
    count, _ = split_batch(profile, layout.microbatch_size)
    least = -(-count // profile.calls) if profile.mode == "outputs" else 1
    fixed = profile.mode == "inference" or (layout.schedule, profile.mode) == ("gpipe", "loss")
    for at in reversed(range(len(stages))):
        depth += len(stages[at].devices)
        usual = min(max(depth if at < len(stages) - 1 and profile.mode == "loss" else 1, least), count)
        least = min(max(sizes[at], least), count)
        stages[at] = stages[at].model_copy(update={"warmup": None if fixed or least == usual else least})
    return replace(layout, stages=tuple(stages))


def held_microbatches(setting: Setting, layout: Layout) -> list[list[int]]:
    """For each stage and replica, the most micro-batches in flight."""
    count, _ = split_batch(setting.profile, layout.microbatch_size)
    return [
        in_flight(deal(shares_of(stage), count), len(stage.devices), [window])[0].tolist()
        if len(stage.devices) > 1
        else [window]
        for stage, window in zip(layout.stages, stage_windows(setting, layout), strict=True)
    ]


class StageMemory(NamedTuple):
    """The memory of one stage on one of its devices."""

    stage: int
    device: str
    nbytes: float
    host_bytes: float
    """The activations that are offloaded to the host's memory."""
    recompute: int
    """How the stage recomputes, as `footprint` takes it."""


def stage_uses(setting: Setting, layout: Layout) -> Iterator[StageMemory]:
    """The memory of each stage on each of its devices, and the way in which it recomputes there."""
    count, size = split_batch(setting.profile, layout.microbatch_size)
    ranges, held = setting.ranges(layout), held_microbatches(setting, layout)
    sizes, footprints = stage_windows(setting, layout), partial(ranges.once, footprint)
    for index, stage in enumerate(layout.stages):
        turns = Counter(deal(shares_of(stage), count))
        # A deeper warm-up before this stage lets more messages wait here.
        ahead = 0
        if index and layout.stages[index - 1].warmup:
            ahead = math.ceil(max(sizes[index - 1] - sizes[index] - 1, 0) / len(stage.devices))
        for replica, name in enumerate(stage.devices):
            kind, window, uses = setting.machines[name].kind, held[index][replica], []
            waiting = min(ahead, turns[replica]) * ranges.received_bytes[index] * size
            for way in ways_to_recompute(stage.recompute and ranges.trains, stage.recomputed_layers):
                fixed, each = footprints(kind, size, turns[replica], recompute=way, replicated=len(stage.devices) > 1)
                live, host_bytes = window * each[index], 0.0
                if stage.defer is not None and ranges.trains and turns[replica]:
                    # Each backward leaves its weights' work behind, and towards the end no forward follows it.
                    done, deferred = np.arange(turns[replica]), ranges.deferred_bytes[index] * size
                    holding = np.minimum(window, turns[replica] - done) * each[index]
                    growth = deferred if way > 0 else ranges.once(Ranges.growth_bytes, kind, size)[index]
                    live = (holding + np.minimum(done, stage.defer) * deferred + growth).max()
                    live += ranges.freed_bytes(kind, size)[index] if len(done) == 1 and way <= 0 else 0
                if way > 0 and spills(setting.profile, kind):
                    host_bytes = window * ranges.by_layer(kind, size, way).inputs[index]
                uses.append(StageMemory(index, name, fixed[index] + live + waiting, host_bytes, way))
            yield min(uses, key=lambda use: use.nbytes)


def layout_memory(setting: Setting, layout: Layout) -> dict[str, int]:
    """The peak bytes of each device of a layout."""
    count, size = split_batch(setting.profile, layout.microbatch_size)
    ranges, memory = setting.ranges(layout), dict.fromkeys(layout.devices, 0.0)
    for use in stage_uses(setting, layout):
        memory[use.device] += use.nbytes
    for name, stack in layout.stacks.items():
        if len(stack) > 1:
            memory[name] += float(ranges.once(stacking_bytes, setting.machines[name].kind, size, count, tuple(stack)))
    return {name: math.ceil(nbytes) for name, nbytes in memory.items()}


def offloaded_bytes(plan: Plan) -> dict[str, float]:
    """What each device of a plan offloads, at most."""
    setting, layout = Setting(plan.profile, plan.cluster, plan.devices), Layout.of(plan)
    ranges, count = setting.ranges(layout), len(layout.stages)
    return {
        name: float(np.broadcast_to(ranges.offloaded_bytes(setting.machines[name].kind), count)[stack].sum())
        for name, stack in layout.stacks.items()
    }


def excess(machines: Mapping[str, ResolvedDevice], memory: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """The bytes needed and offered, for each device or pool that is too small for `memory`."""
    over = {}
    pools: dict[str, list[ResolvedDevice]] = {}
    for name, needed in memory.items():
        machine = machines[name]
        if needed > machine.memory_bytes:
            over[name] = (needed, int(machine.memory_bytes))
        if machine.pool is not None:
            pools.setdefault(machine.pool, []).append(machine)
    for pool, members in pools.items():
        needed = sum(memory[member.name] for member in members)
        if len(members) > 1 and needed > members[0].pool_bytes:
            over[pool] = (needed, int(members[0].pool_bytes))
    return over


def layout_excess(setting: Setting, layout: Layout) -> dict[str, tuple[int, int]]:
    """The bytes needed and offered, for each device, pool or host that is too small for a layout."""
    over, offloaded = excess(setting.machines, layout_memory(setting, layout)), setting.profile.offloaded
    if any(each.activation_bytes for each in offloaded.values()):
        uses = list(stage_uses(setting, layout))
        for name, each in offloaded.items():
            if (needed := math.ceil(sum(use.host_bytes for use in uses if use.device == name))) > each.activation_bytes:
                over[f"the host of {name}"] = needed, each.activation_bytes
    return over


def memory_excess(
    plan: Plan, profile: Profile | None = None, microbatch_size: int | None = None
) -> dict[str, tuple[int, int]]:
    """The same for a plan; if need be for another batch."""
    setting = Setting(profile or plan.profile, plan.cluster, plan.devices)
    return layout_excess(setting, Layout(plan.stages, microbatch_size or plan.microbatch_size, plan.schedule))


def thrifty(layout: Layout) -> Layout:
    """The layout as it needs least memory: every layer recomputes, and no stage defers."""
    changes = {"recompute": True, "recomputed_layers": None, "defer": None}
    return replace(layout, stages=tuple(stage.model_copy(update=changes) for stage in layout.stages))


def place_of(stage: PlannedStage, device: str) -> str:
    """A name for some layers on a device, which means the same under any plan."""
    return f"{device} {stage.layers[0]}:{stage.layers[1]}"


def recomputation(setting: Setting, layout: Layout) -> dict[str, int]:
    """For each `place_of` a layout, the layers that recompute one at a time, or `AT_ONCE`."""
    return {place_of(layout.stages[use.stage], use.device): use.recompute for use in stage_uses(setting, layout)}


def with_recomputed(layout: Layout, index: int, layers: int) -> Layout:
    """The layout in which so many layers of one stage recompute."""
    some = layers if 0 < layers < len(range(*layout.stages[index].layers)) else None
    return layout.changed(index, recompute=layers > 0, recomputed_layers=some)


def least_recomputation(setting: Setting, layout: Layout, floor: Layout | None = None) -> Layout:
    """A layout that fits, with no more layers recomputing than its memory demands, and no fewer than in `floor`."""
    for index, stage in enumerate(layout.stages):
        counts = range(len(floor.stages[index].recomputed) if floor else 0, len(stage.recomputed))

        def fits(layers: int) -> bool:
            return not layout_excess(setting, with_recomputed(layout, index, layers))  # noqa: B023

        if counts and (at := 0 if fits(counts[0]) else bisect_left(counts, True, 1, key=fits)) < len(counts):
            layout = with_recomputed(layout, index, counts[at])
    return layout
