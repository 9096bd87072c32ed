"""Chooses a worker's next action, among those of all its stages and of all calls that overlap.

The choice is that of `schedule/rule.py`. Deferred weight gradients fill a wait an operator at a time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from planner.program.batch import Values
from planner.schedule.actions import Action, Kind
from planner.schedule.rule import StageQueue, next_action
from planner.worker.context import JobContext
from planner.worker.executor import Execution
from planner.worker.measuring.meter import Meter
from planner.worker.reducer import Reducer


class _QueuedAction(NamedTuple):
    execution: Execution
    action: Action
    values: Values

    @property
    def stage(self) -> int:
        return self.action.stage

    @property
    def kind(self) -> Kind:
        return self.action.kind

    @property
    def microbatch(self) -> int:
        return self.execution.program.first + self.action.microbatch


class _Lane(StageQueue[_QueuedAction]):
    """The queue of a stage whose calls each bring their own window."""

    way: object = None
    """The `Execution.way` of the micro-batches that it holds. The plan has no memory for a mix."""

    def allowed(self) -> list[_QueuedAction]:
        if self.forwards:
            execution = self.forwards[0].execution
            mixes = self.held and self.way != execution.way
            self.window = math.inf if not execution.keeps else 0 if mixes else execution.own.window
        tasks = super().allowed()
        return [t for t in tasks if t.kind is Kind.FORWARD or t.action.microbatch in t.execution.activations]


class ActionScheduler:
    """The actions that one job's driver has sent, and that have not run."""

    def __init__(self, context: JobContext, meter: Meter) -> None:
        self._peers, self._tick, self._meter = context.peers, context.tick, meter
        # The host of a GPU is idle long before the GPU is, and would queue the filling ahead of more urgent work.
        self._fills = not context.device.runs_behind
        self._lanes: dict[tuple[int, bool], _Lane] = defaultdict(_Lane)
        self._owing: dict[Execution, None] = {}
        self._reducer: Reducer | None = None

    def _lane(self, execution: Execution) -> _Lane:
        return self._lanes[execution.own.index, execution.program.train]

    def add(self, execution: Execution, action: Action, values: Values) -> None:
        """Queue a forward or a backward."""
        lane = self._lane(execution)
        (lane.forwards if action.kind is Kind.FORWARD else lane.backwards).append(
            _QueuedAction(execution, action, values)
        )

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

        def has_input(task: _QueuedAction) -> bool:
            return not (need := task.execution.awaits(task.action)) or self._peers.has(*need)

        if (task := next_action(lanes, has_input, fills=self._fills)) is None:
            idles()
            needs = [task.execution.awaits(task.action) for lane in lanes for task in lane.allowed()]
            return self._peers.wait_for_any([need for need in needs if need], called_away)
        if task.kind is not Kind.WEIGHT:
            return self._run(task)
        if (lane := self._lane(task.execution)).overdue:
            return self._add_weight_gradients(lane, lambda: False)
        return self._add_weight_gradients(
            lane, lambda: called_away() or next_action(lanes, has_input, fills=False) is not None
        )

    def _run(self, task: _QueuedAction) -> None:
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
                lane.defer = execution.own.defer
                lane.weights.append(_QueuedAction(execution, action._replace(kind=Kind.WEIGHT), {}))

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
        while task := next_action(self._lanes.values(), lambda _: False, fills=True):
            self._add_weight_gradients(self._lane(task.execution), lambda: False)
        for execution in list(self._owing):
            execution.weight_gradients.settle()
        self._owing.clear()
        if self._reducer:
            self._reducer.finish()
            self._meter.record("sync", self._reducer.started)
        self._reducer = None
