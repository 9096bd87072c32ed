"""The one rule for the order of a device's actions. Workers run by it, and the simulator and the validator play it.

1. A stage runs its forwards in order, and its backwards too. A forward waits while the stage holds a full window of
   micro-batches. So the oldest micro-batch can always go on.
2. A stage that has deferred more weight gradients than the plan has memory for computes the oldest.
3. Otherwise, of the actions whose input has come, forwards go first, then earlier micro-batches, then earlier stages.
4. While there is none, a device that `fills` its waits computes deferred weight gradients.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

from planner.schedule.actions import Kind


class Task(Protocol):
    """An action, with whatever its runner attaches. Micro-batches are numbered through the step."""

    @property
    def stage(self) -> int: ...
    @property
    def kind(self) -> Kind: ...
    @property
    def microbatch(self) -> int: ...


T = TypeVar("T", bound=Task)


class StageQueue(Generic[T]):
    """The actions that one stage has yet to run on one device. Whoever runs one takes it out, and updates `held`."""

    def __init__(self, window: float = 1, defer: int | None = None) -> None:
        self.forwards: deque[T] = deque()
        self.backwards: deque[T] = deque()
        self.weights: deque[T] = deque()
        self.held = 0
        """The number of micro-batches whose activations the stage has."""
        self.window, self.defer = window, defer

    def allowed(self) -> list[T]:
        """The forward and the backward that may run once their input has come."""
        tasks = [self.forwards[0]] if self.forwards and self.held < self.window else []
        if self.held and self.backwards:
            tasks.append(self.backwards[0])
        return tasks

    @property
    def overdue(self) -> bool:
        """Whether more weight gradients wait than the plan has memory for."""
        return len(self.weights) > (self.defer or 0)


def next_action(queues: Iterable[StageQueue[T]], has_input: Callable[[T], bool], *, fills: bool) -> T | None:
    """What a free device with these stages runs now, or None if it must wait."""
    ready: list[T] = []
    deferred: list[T] = []
    for queue in queues:
        if queue.weights:
            if queue.overdue:
                return queue.weights[0]
            deferred.append(queue.weights[0])
        for task in queue.allowed():
            if has_input(task):
                ready.append(task)
    tasks = ready or (deferred if fills else ready)
    return min(tasks, key=_precedence) if len(tasks) > 1 else tasks[0] if tasks else None


def _precedence(task: Task) -> tuple[bool, int, int]:
    return task.kind is not Kind.FORWARD, task.microbatch, task.stage
