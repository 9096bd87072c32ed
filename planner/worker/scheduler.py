"""Chooses a worker's next action, among those of all its stages and of all calls that overlap.

A stage runs its forwards in order, and its backwards too. A forward also waits while the stage holds a full window of
micro-batches. So the oldest micro-batch can always go on, and nothing deadlocks. Of the actions that are ready, the
first by `precedence` runs. While none is, deferred weight gradients are computed, an operator at a time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from planner.program.batch import Values
from planner.schedule.actions import Action, Kind, precedence
from planner.worker.context import JobContext
from planner.worker.executor import Execution
from planner.worker.measuring.meter import Meter
from planner.worker.reducer import Reducer


class _Task(NamedTuple):
    execution: Execution
    action: Action
    values: Values

    @property
    def rank(self) -> tuple[int, ...]:
        return precedence(self.action._replace(microbatch=self.execution.program.first + self.action.microbatch))


@dataclass
class _Lane:
    """What one stage has yet to do."""

    forwards: deque[_Task] = field(default_factory=deque)
    backwards: deque[_Task] = field(default_factory=deque)
    weights: deque[_Task] = field(default_factory=deque)
    held: int = 0
    """The micro-batches whose activations it has."""
    way: object = None
    """The `Execution.way` of those. The plan has no memory for a mix."""

    def _has_room(self, execution: Execution) -> bool:
        return self.held < execution.own.window and (not self.held or self.way == execution.way)

    def allowed(self) -> Iterator[_Task]:
        """The actions that may run once their input is there."""
        if self.forwards and (not (execution := self.forwards[0].execution).keeps or self._has_room(execution)):
            yield self.forwards[0]
        if self.backwards and self.backwards[0].action.microbatch in self.backwards[0].execution.activations:
            yield self.backwards[0]

    def overdue(self) -> bool:
        """Whether more weight gradients wait than the plan has memory for."""
        return bool(self.weights) and len(self.weights) > (self.weights[-1].execution.own.defer or 0)


class ActionScheduler:
    """The actions that one job's driver has sent, and that have not run."""

    def __init__(self, context: JobContext, meter: Meter) -> None:
        self._peers, self._tick, self._meter = context.peers, context.tick, meter
        # The host of a GPU is idle long before the GPU is, and would queue the filling ahead of more urgent work.
        self._fills = not context.device.runs_behind
        self._lanes: dict[tuple[int, bool], _Lane] = {}
        self._owing: dict[Execution, None] = {}
        self._reducer: Reducer | None = None

    def _lane(self, execution: Execution) -> _Lane:
        return self._lanes.setdefault((execution.own.index, execution.program.train), _Lane())

    def add(self, execution: Execution, action: Action, values: Values) -> None:
        """Queue a forward or a backward."""
        lane = self._lane(execution)
        (lane.forwards if action.kind is Kind.FORWARD else lane.backwards).append(_Task(execution, action, values))

    def drop(self, execution: Execution) -> None:
        """Give up the backwards of a call. Its forwards still run."""
        self._lane(execution).held -= len(execution.activations)
        execution.drop()

    def clear(self) -> None:
        """Forget all that is queued."""
        for lane in self._lanes.values():
            lane.forwards.clear()
            lane.backwards.clear()
            lane.weights.clear()
        self._owing.clear()
        if reducer := self._reducer:
            self._reducer = None
            reducer.finish(cancel=True)

    @property
    def queued(self) -> bool:
        """Whether a forward or a backward has yet to run."""
        return any(lane.forwards or lane.backwards for lane in self._lanes.values())

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do."""
        return self.queued or (self._fills and any(lane.weights for lane in self._lanes.values()))

    def owes(self, weight: torch.Tensor) -> bool:
        """Whether a piece of this weight's gradient still waits."""
        return any(execution.owes(weight) for execution in list(self._owing))

    def advance(self, called_away: Callable[[], bool], idles: Callable[[], None]) -> None:
        """Run one action; or fill the time, or wait, until one is ready or the worker is `called_away`.

        `idles` is called before a wait.
        """
        self._tick()
        lanes = self._lanes.values()
        if overdue := next((lane for lane in lanes if lane.overdue()), None):
            return self._add_weight_gradients(overdue, lambda: False)
        tasks = sorted((task for lane in lanes for task in lane.allowed()), key=lambda task: task.rank)
        needs = [task.execution.awaits(task.action) for task in tasks]

        def ready() -> _Task | None:
            return next((t for t, need in zip(tasks, needs, strict=True) if not need or self._peers.has(*need)), None)

        if task := ready():
            return self._run(task)
        if owing := [lane for lane in lanes if lane.weights and self._fills]:
            oldest = min(owing, key=lambda lane: lane.weights[0].rank)
            return self._add_weight_gradients(oldest, lambda: called_away() or ready() is not None)
        idles()
        return self._peers.wait_for_any([need for need in needs if need], called_away)

    def _run(self, task: _Task) -> None:
        execution, action, values = task
        lane = self._lane(execution)
        with execution.placing_errors(action):
            if action.kind is Kind.FORWARD:
                lane.forwards.popleft()
                execution.forward(action.microbatch, values)
                if execution.keeps:
                    lane.held, lane.way = lane.held + 1, execution.way
                return
            lane.backwards.popleft()
            sums = self._reducer is not None and not self.queued
            if self._reducer and sums:
                self._reducer.start()
            self._owing[execution] = None
            try:
                execution.backward(action.microbatch, values, summed_meanwhile=sums)
            finally:
                lane.held -= action.microbatch not in execution.activations
            if execution.own.defer is not None:
                lane.weights.append(_Task(execution, action._replace(kind=Kind.WEIGHT), {}))

    def _add_weight_gradients(self, lane: _Lane, enough: Callable[[], bool]) -> None:
        execution, action, _ = lane.weights[0]
        pieces, microbatch = execution.weight_gradients, execution.program.first + action.microbatch
        with execution.placing_errors(action), self._meter.timing("weight", action.stage, microbatch):
            while (weight := pieces.settle_next()) is not None:
                self._offer(weight)
                if enough():
                    return
        lane.weights.popleft()

    def _offer(self, weight: torch.Tensor) -> None:
        if self._reducer and not self.queued:
            self._reducer.offer(weight)

    def sum_with(self, reducer: Reducer | None) -> None:
        """Say that no more backwards will come, so that `reducer` can start with the last of them."""
        self._reducer = reducer

    def finish(self) -> None:
        """With no forward or backward left, make the pending gradients whole, and wait for their sums."""
        while owing := [lane for lane in self._lanes.values() if lane.weights]:
            self._add_weight_gradients(min(owing, key=lambda lane: lane.weights[0].rank), lambda: False)
        for execution in list(self._owing):
            execution.weight_gradients.settle()
        self._owing.clear()
        if self._reducer:
            self._reducer.finish()
            self._meter.record("sync", self._reducer.started)
        self._reducer = None
