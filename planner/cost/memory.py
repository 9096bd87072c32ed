"""The peak memory of each device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from planner.cost.devices import Machine
from planner.cost.layout import Layout, Setting
from planner.cost.ranges import Ranges, Stack, split_batch
from planner.schedule.orders import deal, in_flight, shares_of, windows
from planner.schedule.reduction import BUCKET_BYTES
from planner.schedule.topology import Floats
from planner.spec.plan import Plan
from planner.spec.profile import Profile


class Footprint(NamedTuple):
    """A device's memory for each range of layers. Its peak is `fixed + in flight * each`."""

    fixed_bytes: Floats
    each_bytes: Floats


def footprint(ranges: Ranges, kind: str, size: int, turns: int, *, recompute: bool, replicated: bool) -> Footprint:
    """The memory of a device that runs `turns` micro-batches of a step."""
    profile = ranges.profile
    fixed = (
        ranges.weight_bytes + ranges.trainable_bytes * (1 + profile.optimizer_state_ratio) - ranges.resting_bytes(kind)
    )
    fixed = fixed + 2 * np.minimum(ranges.trainable_bytes if replicated else ranges.tied_bytes, BUCKET_BYTES)
    if not turns:
        return Footprint(fixed, np.zeros_like(fixed))
    received, sent = ranges.received_bytes * size, ranges.sent_bytes * size
    # The driver sends all inputs at once, and a message from each neighbour may wait in the mailbox.
    fixed += ranges.work(kind, size).temporary_bytes + turns * size * ranges.input_bytes + received + sent
    live = (ranges.saved_bytes + ranges.result_bytes) * size + sent
    if not ranges.trains:
        # Nothing holds back a quicker stage before this one.
        return Footprint(fixed + live + (turns - 1) * received, np.zeros_like(fixed))
    if turns == 1:
        fixed = fixed - ranges.freed_bytes(size)
    return Footprint(fixed + live, received) if recompute else Footprint(fixed, live)


def stacking_bytes(ranges: Ranges, kind: str, size: int, turns: int, stack: Stack) -> Floats:
    """What to add to the sum of its stages' footprints, for a device that runs several. It is mostly negative."""
    repeated, trainable, tied = ranges.overlap(stack)
    buckets = np.minimum(tied, BUCKET_BYTES) - sum(np.minimum(ranges.tied_bytes[at], BUCKET_BYTES) for at in stack)
    temporary = np.array([ranges.work(kind, size).temporary_bytes[at] for at in stack])
    change = 2 * buckets - repeated - trainable * (1 + ranges.profile.optimizer_state_ratio)
    if offloaded := ranges.profile.hardware_of(kind)[1]:  # What is held once also rests only once.
        state_ratio = min(offloaded.state_ratio, ranges.profile.optimizer_state_ratio)
        change = change + offloaded.share * (repeated + trainable * (state_ratio - 1))
    if turns == 1 and ranges.trains:
        # One stage's gradients are made while the others still hold their activations.
        freed = ranges.freed_bytes(size)
        change = change + sum(freed[at] for at in stack)
    return change + temporary.max(axis=0) - temporary.sum(axis=0)


def stage_windows(setting: Setting, layout: Layout) -> list[int]:
    """How many micro-batches each stage, all replicas together, may have in flight."""
    profile = setting.profile
    count, _ = split_batch(profile, layout.microbatch_size)
    return windows(layout.stages, layout.schedule, count, profile.mode, profile.calls)


def held_microbatches(setting: Setting, layout: Layout) -> list[list[int]]:
    """For each stage and replica, the most micro-batches in flight."""
    count, _ = split_batch(setting.profile, layout.microbatch_size)
    return [
        in_flight(deal(shares_of(stage), count), len(stage.devices), [window])[0].tolist()
        if len(stage.devices) > 1
        else [window]
        for stage, window in zip(layout.stages, stage_windows(setting, layout), strict=True)
    ]


def layout_memory(setting: Setting, layout: Layout) -> dict[str, int]:
    """The peak bytes of each device of a layout."""
    count, size = split_batch(setting.profile, layout.microbatch_size)
    ranges, held = setting.ranges(layout), held_microbatches(setting, layout)
    sizes = stage_windows(setting, layout)
    footprints: dict[tuple[str, int, bool, bool], Footprint] = {}
    memory = dict.fromkeys(layout.devices, 0.0)
    for index, stage in enumerate(layout.stages):
        turns = Counter(deal(shares_of(stage), count))
        # A deeper warm-up before this stage lets more messages wait here.
        ahead = 0
        if index and layout.stages[index - 1].warmup:
            ahead = math.ceil(max(sizes[index - 1] - sizes[index] - 1, 0) / len(stage.devices))
        for replica, name in enumerate(stage.devices):
            key = (setting.machines[name].kind, turns[replica], stage.recompute, len(stage.devices) > 1)
            if key not in footprints:
                footprints[key] = footprint(ranges, key[0], size, key[1], recompute=key[2], replicated=key[3])
            fixed, each = footprints[key]
            waiting = min(ahead, turns[replica]) * ranges.received_bytes[index] * size
            live = held[index][replica] * each[index]
            if stage.defer is not None and ranges.trains and turns[replica]:
                # Each backward leaves its weights' work behind, and towards the end no forward follows it.
                done = np.arange(turns[replica])
                holding = np.minimum(held[index][replica], turns[replica] - done) * each[index]
                owing = np.minimum(done, stage.defer) * ranges.deferred_bytes[index] + ranges.growth_bytes[index]
                live = (holding + owing * size).max() + (ranges.freed_bytes(size)[index] if len(done) == 1 else 0)
            memory[name] += fixed[index] + live + waiting
    for name, stack in layout.stacks.items():
        if len(stack) > 1:
            memory[name] += float(stacking_bytes(ranges, setting.machines[name].kind, size, count, stack))
    return {name: math.ceil(nbytes) for name, nbytes in memory.items()}


def resting_bytes(plan: Plan) -> dict[str, float]:
    """What each device of a plan offloads, at most."""
    setting, layout = Setting(plan.profile, plan.cluster, plan.devices), Layout.of(plan)
    ranges, count = setting.ranges(layout), len(layout.stages)
    return {
        name: float(np.broadcast_to(ranges.resting_bytes(setting.machines[name].kind), count)[stack].sum())
        for name, stack in layout.stacks.items()
    }


def thrifty(plan: Plan) -> Plan:
    """The plan as it runs a call that would not fit: every stage recomputes, and none defers."""
    stages = tuple(stage.model_copy(update={"recompute": True, "defer": None}) for stage in plan.stages)
    return plan.model_copy(update={"stages": stages})


def excess(machines: Mapping[str, Machine], memory: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """The bytes needed and offered, for each device or pool that is too small for `memory`."""
    over = {}
    pools: dict[str, list[Machine]] = {}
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


def memory_excess(
    plan: Plan, profile: Profile | None = None, microbatch_size: int | None = None
) -> dict[str, tuple[int, int]]:
    """The bytes needed and offered, for each device or pool that is too small; if need be for another batch."""
    setting = Setting(profile or plan.profile, plan.cluster, plan.devices)
    layout = Layout(plan.stages, microbatch_size or plan.microbatch_size, plan.schedule)
    return excess(setting.machines, layout_memory(setting, layout))
