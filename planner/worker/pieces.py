"""Runs the tasks of calls in pieces, each as soon as its inputs are there.

Earlier micro-batches go first, so one passes through all of a device's pieces before the next, as through one stage.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from planner.compat import zip_strict
from planner.errors import ConfigError
from planner.program.graph import Node
from planner.program.operators import resolve
from planner.program.settings import apply_settings
from planner.protocol import piece_messages as messages
from planner.protocol.job_messages import DeviceProgram, OnDevice
from planner.protocol.link_messages import CutTag, Message
from planner.schedule.actions import Action, Kind
from planner.worker.context import JobContext
from planner.worker.executor import Execution
from planner.worker.measuring.meter import Meter
from planner.worker.stage import LoadedStage
from planner.worker.store import Store

_AT_ONCE = -1
"""The turn of a transfer, for which another device may be waiting."""


@dataclass(eq=False)
class _Task:
    turn: int
    needs: Sequence[int]
    run: Callable[[], Mapping[int, Any]]
    """Gives the values that it makes."""
    after: _Task | None = None
    mail: tuple[str, CutTag] | None = None
    done: bool = False


def _numbers(values: Sequence[Any]) -> list[int]:
    return [value.number for value in values if isinstance(value, OnDevice)]


class PieceTasks:
    """The queued tasks of one job, and the values that they have made."""

    def __init__(
        self, context: JobContext, store: Store, meter: Meter, stages: Mapping[int, Mapping[int, LoadedStage]]
    ) -> None:
        self._context, self._store, self._meter, self._stages = context, store, meter, stages
        self._values = store.between_pieces
        self._queued: list[_Task] = []
        self._readers: Counter[int] = Counter()
        self._dropped: set[int] = set()

    @property
    def busy(self) -> bool:
        """Whether there is work for `advance`."""
        return bool(self._queued)

    def add(self, work: messages.PieceWork) -> None:
        """Queue tasks, and free what is no longer needed."""
        for turn, message in work.tasks:
            for task in self._tasks(turn, message):
                self._queued.append(task)
                self._readers.update(task.needs)
        self._queued.sort(key=lambda task: task.turn)
        self._dropped.update(work.dropped)
        self._free(work.dropped)

    def _free(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number in self._dropped and number in self._values and not self._readers[number]:
                del self._values[number], self._readers[number]
                self._dropped.remove(number)

    def advance(self, called_away: Callable[[], bool]) -> None:
        """Run one task, or wait until one is ready or the worker is `called_away`."""
        peers = self._context.peers
        self._context.tick()
        for index, task in enumerate(self._queued):
            arrived = task.mail is None or peers.has(*task.mail)
            if arrived and (task.after is None or task.after.done) and all(map(self._values.__contains__, task.needs)):
                del self._queued[index]
                self._values.update(made := task.run())
                task.done, task.after, task.run = True, None, dict
                self._readers.subtract(task.needs)
                return self._free([*task.needs, *made])
        if not (mail := [task.mail for task in self._queued if task.mail]):
            raise ConfigError("A piece needs a value that no task makes. Use one release everywhere.")
        return peers.wait_for_any(mail, called_away)

    def catch_up(self) -> None:
        """Run all tasks."""
        while self._queued:
            self.advance(lambda: False)

    def read(self, numbers: Sequence[int]) -> list[Any]:
        """These values. A kernel's error shows only once the host waits."""
        arrived = self._context.device.download([self._values[number] for number in numbers])
        self._context.device.wait()
        self._context.peers.flush()
        return arrived()

    def abort(self) -> None:
        """Forget all tasks and values."""
        for table in (self._queued, self._values, self._readers, self._dropped):
            table.clear()

    def _given(self, value: Any) -> Any:
        return self._values[value.number] if isinstance(value, OnDevice) else self._context.device.upload(value)

    def _tasks(self, turn: int, message: Message) -> Iterator[_Task]:
        if isinstance(message, messages.ForwardPiece):
            forward = partial(self._forward, message.program, [])
            yield from self._in_order(message.passes, forward, needs_activation=False)
        elif isinstance(message, messages.BackwardPiece):
            backward = partial(self._backward, set(message.counted))
            yield from self._in_order(message.passes, backward, needs_activation=True)
        elif isinstance(message, messages.MoveValue):
            yield self._move(turn, message)
        elif isinstance(message, messages.JoinValues):
            number, sources = message.number, message.sources
            yield _Task(turn, sources, lambda: {number: _joined([self._values[n] for n in sources], message)})
        elif isinstance(message, messages.SliceValue):
            number, source = message.number, message.source
            yield _Task(turn, [source], lambda: {number: _sliced(self._values[source], message)})
        elif isinstance(message, messages.ComputeValue):
            yield _Task(turn, _numbers(message.args), lambda: {message.number: self._compute(message)})
        else:
            raise ConfigError(f"A {type(message).__name__} is no task of a piece. Use one release everywhere.")

    def _move(self, turn: int, move: messages.MoveValue) -> _Task:
        peers, number, mail = self._context.peers, move.number, (move.source, CutTag(move.number, -1, turn, False))

        def send() -> dict[int, Any]:
            peers.send(move.target, mail[1], self._values[number])
            return {}

        if move.source == self._context.name:
            return _Task(_AT_ONCE, [number], send)
        return _Task(turn, [], lambda: {number: self._given(peers.receive(*mail))}, mail=mail)

    def _in_order(
        self, passes: Sequence[messages.StagePass], run: Callable[..., Mapping[int, Any]], *, needs_activation: bool
    ) -> Iterator[_Task]:
        task = None
        for each in passes:
            needs = _numbers([value for _, value in each.inputs])
            needs += [each.activation] if needs_activation and each.activation is not None else []
            yield (task := _Task(each.microbatch, needs, partial(run, each), after=task))

    def _ready_for(self, execution: Execution) -> None:
        """Set what another call may have set otherwise since."""
        call = execution.program.call
        apply_settings(call.torch_settings)
        if execution.program.train:
            self._store.bring_back(call.trainable if self._store.offloader.share else ())
            for key in execution.keys:
                self._store.weights[key].requires_grad_(key in call.trainable)

    def _forward(self, program: DeviceProgram, begun: list[Execution], each: messages.StagePass) -> dict[int, Any]:
        [own] = program.stages
        if not begun:
            self._store.bring_back(program.call.trainable if program.train and self._store.offloader.share else ())
            loaded = self._stages[program.call.program][own.index]
            begun.append(Execution(program, own, loaded, self._store, self._context, self._meter, ()))
        self._ready_for(execution := begun[0])
        inputs = {name: self._given(value) for name, value in each.inputs}
        with execution.placing_errors(Action(own.index, Kind.FORWARD, each.microbatch)):
            outputs = execution.compute_forward(each.microbatch, inputs)
        held = {} if each.activation is None else {each.activation: execution}
        return {**held, **{number: outputs[name] for name, number in each.outputs.items()}}

    def _backward(self, counted: set[str], each: messages.StagePass) -> dict[int, Any]:
        assert each.activation is not None
        self._ready_for(execution := self._values[each.activation])
        given = [(name, gradient) for name, value in each.inputs if (gradient := self._given(value)) is not None]
        spared = [(weight := self._store.weights[key], weight.grad) for key in execution.keys if key not in counted]
        for weight, _ in spared:
            weight.grad = None
        try:
            with execution.placing_errors(Action(execution.own.index, Kind.BACKWARD, each.microbatch)):
                gradients = execution.compute_backward(each.microbatch, given, summed_meanwhile=False)
        finally:
            for weight, pending in spared:
                weight.grad = pending
        return {number: gradients.get(name) for name, number in each.outputs.items()}

    def _compute(self, message: messages.ComputeValue) -> torch.Tensor:
        (shape, dtype), device = message.blank, self._context.device.torch
        args = [
            torch.zeros(shape, dtype=dtype, device=device) if value is None and each is not None else value
            for each, value in zip_strict(message.args, map(self._given, message.args))
        ]
        with torch.no_grad():
            return resolve(Node(name="value", op=message.op), self._context.may_import)(*args, **message.kwargs)


def _joined(values: Sequence[torch.Tensor | None], message: messages.JoinValues) -> torch.Tensor | None:
    if not (known := [value for value in values if value is not None]):
        return None
    if (dim := message.dim) is None:
        return reduce(torch.add, known)
    blanks = ([*known[0].shape[:dim], length, *known[0].shape[dim + 1 :]] for length in message.lengths)
    return torch.cat([known[0].new_zeros(s) if v is None else v for v, s in zip_strict(values, blanks)], dim)


def _sliced(value: torch.Tensor | None, message: messages.SliceValue) -> torch.Tensor | None:
    return None if value is None else value.narrow(message.dim, message.start, message.length)
