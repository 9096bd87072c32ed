"""Plays a schedule by the workers' rule, to prove that it runs to its end and to show its order."""

from __future__ import annotations

import math

from planner.errors import ConfigError
from planner.schedule.actions import Action, Kind, Schedule
from planner.schedule.rule import StageQueue, next_action


def validate(schedule: Schedule) -> dict[str, list[Action]]:
    """Each device's actions, in their order if all took equally long. Raises `ConfigError` on a deadlock.

    Other speeds give other orders, but no deadlock: an action that has become ready stays so.
    """
    queues, last = _queues(schedule), len(schedule.owners) - 1
    done: set[Action] = set()

    def has_input(action: Action) -> bool:
        stage, kind, microbatch = action
        if kind is Kind.FORWARD:
            return not stage or Action(stage - 1, kind, microbatch) in done
        if stage < last:
            return Action(stage + 1, kind, microbatch) in done
        together = range(start := microbatch - microbatch % schedule.together, start + schedule.together)
        return all(Action(last, Kind.FORWARD, each) in done for each in together if each < len(schedule.owners[last]))

    order: dict[str, list[Action]] = {device: [] for device in queues}
    while turn := {d: a for d, own in queues.items() if (a := next_action(own.values(), has_input, fills=True))}:
        for device, action in turn.items():
            _run(queues[device][action.stage], action)
            order[device].append(action)
        done.update(turn.values())
    stuck = [
        f"{device} waits at {(queue.forwards or queue.backwards)[0]}"
        for device, own in queues.items()
        for queue in own.values()
        if queue.forwards or queue.backwards
    ]
    if stuck:
        raise ConfigError(f"The schedule deadlocks: {', '.join(stuck)}. Solve the plan again.")
    return order


def show(schedule: Schedule) -> str:
    """A line of actions for each device. Where one has several stages, each action begins with its stage."""
    order = validate(schedule)
    width, folded = max(map(len, order)), len(order) < len(schedule.windows)
    lines = {name: [f"{action.stage if folded else ''}{action}" for action in todo] for name, todo in order.items()}
    return "\n".join(f"{name:<{width}}  {' '.join(words)}" for name, words in lines.items())


def _queues(schedule: Schedule) -> dict[str, dict[int, StageQueue[Action]]]:
    queues: dict[str, dict[int, StageQueue[Action]]] = {}
    for (device, stage), window in schedule.windows.items():
        queue = StageQueue[Action](window if schedule.trains else math.inf, schedule.defers[stage])
        queues.setdefault(device, {})[stage] = queue
    for stage, owners in enumerate(schedule.owners):
        for microbatch, device in enumerate(owners):
            queues[device][stage].forwards.append(Action(stage, Kind.FORWARD, microbatch))
            queues[device][stage].backwards += [Action(stage, Kind.BACKWARD, microbatch)] * schedule.trains
    return queues


def _run(queue: StageQueue[Action], action: Action) -> None:
    {Kind.FORWARD: queue.forwards, Kind.BACKWARD: queue.backwards, Kind.WEIGHT: queue.weights}[action.kind].popleft()
    queue.held += (action.kind is Kind.FORWARD) - (action.kind is Kind.BACKWARD)
    if action.kind is Kind.BACKWARD and queue.defer is not None:
        queue.weights.append(action._replace(kind=Kind.WEIGHT))
