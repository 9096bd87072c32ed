"""What keeps a plan's step from being shorter."""

from __future__ import annotations

from dataclasses import replace

from planner.cost.busy import COMPUTE
from planner.cost.layout import Layout
from planner.cost.memory import excess, layout_memory
from planner.cost.ranges import split_batch
from planner.cost.step import SimulatedStep
from planner.solve.baselines import MOST_ACTIONS, actions
from planner.solve.problem import Problem
from planner.spec.plan import Limit
from planner.spec.units import format_bytes, format_seconds

NOTABLE = 0.1
"""The part of a step that memory must cost to be named."""
BUSY = 0.7
"""The part of a step for which a device or link must work to be the limit by itself."""


def find_limit(problem: Problem, layout: Layout, step: SimulatedStep) -> Limit:
    """Name what limits the simulated step: memory, a link, a device, the gradient sync or the bubble."""
    net, total_s = problem.setting.network, step.step_s or 1.0
    if memory := _memory_limit(problem, layout, step):
        return memory
    device, busy_s = max(step.busy_s.items(), key=lambda item: item[1])
    name = net.names[device]
    wire_s, wire = _busiest_wire(problem, layout, step)
    sync_s = step.synced_s - step.pipeline_s
    if wire_s > busy_s and wire_s > sync_s:
        return wire
    working_s = sum(e.end_s - e.start_s for e in step.events if e.device == device and e.kind in COMPUTE)
    if busy_s >= BUSY * step.step_s and working_s < busy_s / 2:
        text = f"Sending and receiving takes the processor of {name} {(busy_s - working_s) / total_s:.0%} of the step."
        return Limit(kind="link", devices=layout.devices, text=text)
    if busy_s >= BUSY * step.step_s:
        return Limit(kind="device", devices=(name,), text=f"{name} computes for {busy_s / total_s:.0%} of the step.")
    if sync_s > (step.step_s - busy_s) / 2:
        names = tuple(net.names[member] for member, seconds in step.sync_s.items() if seconds)
        part = sync_s / total_s
        text = f"Summing gradients over {len(names)} devices takes {part:.0%} of the step, after the backward."
        return Limit(kind="sync", devices=names, text=text)
    count, _ = split_batch(problem.profile, layout.microbatch_size)
    first = [event for event in step.events if event.microbatch == 0]
    transit_s = sum(event.end_s - event.start_s for event in first if event.kind == "transfer")
    compute_s = sum(event.end_s - event.start_s for event in first if event.kind in COMPUTE)
    idle = f"The busiest device, {name}, computes for {busy_s / total_s:.0%} of the step"
    if waiting := _waiting_limit(problem, layout, step):
        return Limit(kind="bubble", devices=layout.devices, text=f"{idle}: {waiting}.")
    if len(layout.stages) == 1:
        return Limit(kind="link", devices=(name,), text=f"{idle}, and otherwise waits for messages from the driver.")
    if transit_s > compute_s:
        trip = f"a micro-batch spends {format_seconds(transit_s)} on links and {format_seconds(compute_s)} on devices"
        return Limit(kind="link", devices=layout.devices, text=f"{idle}: {trip}.")
    text = f"{idle}: {len(layout.stages)} stages fill and drain with only {count} micro-batch{'es' * (count > 1)}."
    return Limit(kind="bubble", devices=layout.devices, text=text)


def _waiting_limit(problem: Problem, layout: Layout, step: SimulatedStep) -> str | None:
    """Say so if the loop's waiting for each call is what keeps the devices idle."""
    if not problem.gated:
        return None
    eager = problem.setting.with_loop(reads_loss=False, mode="loss")
    step_s = SimulatedStep(eager, layout).step_s
    if step_s > step.step_s * (1 - NOTABLE):
        return None
    what, taken = "loss" if problem.profile.mode == "loss" else "outputs", format_seconds(step_s)
    return f"each call waits for the {what} of the one before, without which the step would take {taken}"


def _busiest_wire(problem: Problem, layout: Layout, step: SimulatedStep) -> tuple[float, Limit]:
    net = problem.setting.network
    pair, wire_s = max(step.wire_s.items(), key=lambda item: item[1])
    queue, queue_s = max(step.queue_s.items(), key=lambda item: item[1])
    if queue_s > wire_s * 1.2:
        host = queue[0] if isinstance(queue, tuple) else None
        names = tuple(name for name in layout.devices if net.host[net.index[name]] == host)
        wire_s, subject = queue_s, f"The network interface of {', '.join(names) or 'the driver'}"
    else:
        source, target = ([*net.names, "the driver"][end] for end in pair)
        names = tuple(net.names[end] for end in pair if end != net.driver)
        subject = f"The link from {source} to {target}"
    text = f"{subject} is busy for {wire_s / (step.step_s or 1):.0%} of the step."
    return wire_s, Limit(kind="link", devices=names, text=text)


def _memory_limit(problem: Problem, layout: Layout, step: SimulatedStep) -> Limit | None:
    """Look for a clearly faster plan that only memory rules out."""
    setting, size = problem.setting, layout.microbatch_size
    fastest = max(problem.devices, key=lambda name: problem.speed(name, size))
    plain = tuple(stage.model_copy(update={"recompute": problem.recomputes[0]}) for stage in layout.stages)
    alone = plain[0].model_copy(update={"devices": (fastest,), "layers": (0, plain[-1].layers[1]), "shares": None})
    ideals = [(replace(layout, stages=(alone,)), f"{fastest} alone")]
    if plain != layout.stages:
        ideals.append((replace(layout, stages=plain), "Without recomputation, the plan"))
    if problem.windowed and len(plain) > 1 and actions(problem, layout) < MOST_ACTIONS:
        ideals.append((replace(layout, stages=plain, schedule="gpipe"), "With all micro-batches in flight, the plan"))
    limits = []
    for ideal, subject in ideals:
        over = excess(setting.machines, layout_memory(setting, ideal))
        step_s = SimulatedStep(setting, ideal).step_s if over and problem.allows(ideal) else step.step_s
        if step_s < step.step_s * (1 - NOTABLE):
            name, (needed, offered) = max(over.items(), key=lambda item: item[1][0] - item[1][1])
            text = (
                f"{subject} would take {format_seconds(step_s)}, not {format_seconds(step.step_s)}, "
                f"but {name} would need {format_bytes(needed)} and offers {format_bytes(offered)}."
            )
            short = tuple(other for other in ideal.devices if other in over or setting.machines[other].pool in over)
            limits.append((needed / max(offered, 1), Limit(kind="memory", devices=short, text=text)))
    return min(limits, key=lambda pair: pair[0])[1] if limits else None
