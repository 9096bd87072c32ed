"""Turns the steps of calls in pieces, which hold under any plan, into tasks for the devices of one.

A value stays where it was made, as one part for each micro-batch. It goes straight to the device that reads it next.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from planner.driver.entries import ACTIVATIONS, Made, PieceBackward, PieceForward, PieceOperator, PieceStep
from planner.protocol import piece_messages as messages
from planner.protocol.job_messages import CommitGradients, DeviceProgram, FinishBackward, OnDevice, StageProgram
from planner.protocol.link_messages import Message
from planner.schedule.orders import deal, shares_of

if TYPE_CHECKING:
    from planner.driver.driver import Driver

ValueKey = tuple[int, str]
"""The number of a step, and the name of one of its values."""


class _Spread(NamedTuple):
    """A value as its parts on the workers."""

    dim: int | None
    """The dimension along which they are joined."""
    rows: Sequence[int]
    numbers: Sequence[int]


class _Held(NamedTuple):
    """A forward whose activations the workers hold."""

    step: PieceForward
    owners: dict[int, list[str]]
    """For each stage that has work, the device of each micro-batch."""


def _lengths(size: int, rows: Sequence[int]) -> list[int]:
    return [size * each // sum(rows) for each in rows]


class PieceDispatcher:
    """Knows which values of pieces the workers of one plan have, and queues the tasks that make more."""

    def __init__(self, driver: Driver, wanted: Container[ValueKey]) -> None:
        """`wanted` are the values that a replay leaves on the workers."""
        self._driver, self._wanted, self._numbers = driver, wanted, itertools.count()
        self._aborts = 0
        self._values: dict[ValueKey, _Spread] = {}
        self._holders: dict[int, list[str]] = {}
        self._held: dict[int, _Held] = {}
        self._tasks: dict[str, list[tuple[int, Message]]] = defaultdict(list)
        self._dropped: dict[str, list[int]] = defaultdict(list)

    def placed(self) -> set[ValueKey]:
        """The values that the workers have, or will. An abort takes them all."""
        if self._aborts != (aborts := self._driver.queue.aborts()):
            self._aborts = aborts
            for table in (self._values, self._holders, self._held, self._tasks, self._dropped):
                table.clear()
        return set(self._values)

    def send(self, steps: Iterable[PieceStep], *, fresh: bool = False, keep: Container[ValueKey] = ()) -> None:
        """Start steps, and free all values but the wanted ones and those to `keep`. With `fresh`, the pending gradients
        are dropped first."""
        queue = self._driver.queue
        try:
            for step in steps:
                match step:
                    case PieceForward():
                        self._forward(step)
                    case PieceBackward():
                        self._backward(step)
                    case PieceOperator():
                        self._operator(step)
            for key in [key for key in self._values if key not in self._wanted and key not in keep]:
                self._drop(key)
            for device in self._driver.plan.devices:
                if fresh or device in self._tasks or device in self._dropped:
                    work = messages.PieceWork(self._tasks.pop(device, []), self._dropped.pop(device, []), fresh)
                    queue.add(device, work)
            queue.send_all()
        except BaseException:
            queue.interrupt()
            raise

    def read(self, keys: Sequence[ValueKey]) -> list[tuple[int | None, Sequence[int], list[Any]]]:
        """Wait for all tasks. Give each value as the dimension along which its parts join, their rows, and those."""
        asked: dict[str, list[int]] = {device: [] for device in self._driver.plan.devices}
        for number in (number for key in keys for number in self._values[key].numbers):
            asked[self._holders[number][0]].append(number)
        answers = self._driver.queue.ask_one({device: messages.ReadValues(own) for device, own in asked.items()})
        parts = {n: value for device, own in asked.items() for n, value in zip(own, answers[device], strict=True)}
        return [(dim, rows, [parts[n] for n in numbers]) for dim, rows, numbers in map(self._values.__getitem__, keys)]

    def spread_buffers(self, step: PieceForward) -> None:
        """Give every holder the buffers that a forward has changed."""
        for key, index in self._driver.programs[step.call.program].updates.items():
            self._driver.placement.spread(key, self._driver.plan.stages[index].devices[:1])

    def finish(self, steps: Iterable[PieceStep]) -> list[str]:
        """Wait for these steps' backwards and for the sums of their gradients, and name the weights that have one."""
        driver, calls = self._driver, [step.call for step in steps if isinstance(step, PieceBackward)]
        if not (trainable := {key for call in calls for key in call.trainable}):
            return []
        programs = [driver.programs[number] for number in dict.fromkeys(call.program for call in reversed(calls))]
        number, buckets = next(driver.dispatcher.numbers), driver.layout.buckets(programs, trainable)
        answers = driver.queue.ask_one({d: FinishBackward(number, buckets.get(d, [])) for d in driver.plan.devices})
        return sorted(driver.outcome({}, answers.values()).pending)

    def replay(self, steps: Sequence[PieceStep]) -> None:
        """Carry out an entry of the journal."""
        self.placed()
        self.send(steps, fresh=any(isinstance(step, PieceBackward) and step.call.trainable for step in steps))
        if keys := self.finish(steps):
            self._driver.apply(CommitGradients(1, keys))
        self.read([])
        for step in steps:
            if isinstance(step, PieceForward) and not step.call.repeat:
                self.spread_buffers(step)

    # Values

    def _new(self, device: str) -> int:
        self._holders[number := next(self._numbers)] = [device]
        return number

    def _free(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for device in self._holders.pop(number):
                self._dropped[device].append(number)

    def _drop(self, key: ValueKey) -> None:
        self._free(self._values.pop(key).numbers)
        if key[1] == ACTIVATIONS:
            del self._held[key[0]]

    def _place(self, key: ValueKey, spread: _Spread) -> None:
        if key in self._values:
            self._drop(key)
        self._values[key] = spread

    def _on(self, device: str, number: int, turn: int) -> int:
        """Bring a value to a device."""
        if device not in (holders := self._holders[number]):
            for end in (holders[0], device):
                self._tasks[end].append((turn, messages.MoveValue(number, holders[0], device)))
            holders.append(device)
        return number

    def _joined(self, device: str, numbers: Sequence[int], turn: int, dim: int | None, lengths: list[int]) -> int:
        sources, number = [self._on(device, each, turn) for each in numbers], self._new(device)
        self._tasks[device].append((turn, messages.JoinValues(number, sources, dim, lengths)))
        return number

    def _parts(
        self, value: Any, dim: int | None, rows: Sequence[int], devices: Sequence[str], scratch: list[int]
    ) -> list[Any]:
        """An input for each micro-batch, on its device: its rows along `dim`, or else all of it. `scratch` gets the
        values that are made only for this."""
        if isinstance(value, list):
            return value
        lengths = [] if dim is None or len(rows) == 1 else _lengths(value.shape[dim], rows)
        if not isinstance(value, Made):
            return list(value.split(lengths, dim)) if lengths else [value] * len(devices)
        own = self._values[value.step, value.name]
        own_lengths = _lengths(value.shape[own.dim], own.rows) if own.dim is not None and len(own.numbers) > 1 else []
        if lengths and (own.dim, own_lengths) == (dim, lengths):
            return [OnDevice(self._on(d, n, at)) for at, (d, n) in enumerate(zip(devices, own.numbers, strict=True))]
        whole = own.numbers[0]
        if own_lengths:
            scratch.append(whole := self._joined(devices[0], own.numbers, 0, own.dim, own_lengths))
        if not lengths:
            return [OnDevice(self._on(device, whole, 0)) for device in devices]
        assert dim is not None
        source, starts = self._holders[whole][0], [0, *itertools.accumulate(lengths)]
        scratch += (slices := [self._new(source) for _ in lengths])
        for at, number in enumerate(slices):
            self._tasks[source].append((at, messages.SliceValue(number, whole, dim, starts[at], lengths[at])))
        return [OnDevice(self._on(d, n, at)) for at, (d, n) in enumerate(zip(devices, slices, strict=True))]

    # Steps

    def _forward(self, step: PieceForward) -> None:
        driver, rows = self._driver, step.parts
        program, plan, scratch = driver.programs[step.call.program], driver.plan, list[int]()
        call = replace(step.call, trainable=driver.layout.shards.of(step.call.trainable), wanted=[])
        owners = {
            index: [placed.devices[0 if program.updates else at] for at in deal(shares_of(placed), len(rows))]
            for index, (stage, placed) in enumerate(zip(program.stages, plan.stages, strict=True))
            if stage.graph.nodes or stage.graph.outputs
        }
        made: dict[str, list[int]] = {}
        activations: list[int] = []
        for index, devices in owners.items():
            stage, passes = program.stages[index], defaultdict(list)
            fed = {
                n: self._parts(step.inputs[n], program.split_dims.get(n), rows, devices, scratch) for n in stage.feeds
            }
            for name in stage.receives:
                fed[name] = [OnDevice(self._on(device, made[name][at], at)) for at, device in enumerate(devices)]
            new = {name: [self._new(device) for device in devices] for name in stage.graph.outputs}
            for at, device in enumerate(devices):
                activations += [self._new(device)] if step.keeps else []
                inputs, outputs = [(n, each[at]) for n, each in fed.items()], {n: each[at] for n, each in new.items()}
                passes[device].append(messages.StagePass(at, inputs, outputs, activations[-1] if step.keeps else None))
            for device, own in passes.items():
                offloaded = plan.profile.offloaded.get(device)
                recomputed = driver.dispatcher.recomputed(device, index, thriftily=step.thrifty) if step.keeps else 0
                spills = bool(offloaded and offloaded.activation_bytes)
                how = StageProgram(index, len(own), None, None, len(own), recomputed, None, spills)
                task = messages.ForwardPiece(DeviceProgram(step.number, call, step.keeps, [how], {}, joins=True), own)
                self._tasks[device].append((0, task))
            made |= new
            for name, numbers in new.items():
                result = program.results[name] if name in stage.results else None
                count = 0 if result is None else 1 if result.merge == "first" else len(rows)
                scratch += numbers[count:]
                if result:
                    dim = result.dim if result.merge == "concat" else None
                    self._place((step.number, name), _Spread(dim, rows, numbers[:count]))
        if step.keeps:
            self._place((step.number, ACTIVATIONS), _Spread(None, rows, activations))
            self._held[step.number] = _Held(step, owners)
        self._free(scratch)

    def _backward(self, step: PieceBackward) -> None:
        driver, (forward, owners) = self._driver, self._held[step.forward]
        program, rows, scratch = driver.programs[step.call.program], forward.parts, list[int]()
        counted, activations = driver.layout.shards.of(step.call.trainable), self._values[step.forward, ACTIVATIONS]
        flowing: dict[str, list[int]] = {}
        of_feeds: dict[str, list[list[int]]] = defaultdict(list)
        for place, (index, devices) in reversed(list(enumerate(owners.items()))):
            stage, passes = program.stages[index], defaultdict(list)
            given = [
                (name, [OnDevice(self._on(device, numbers[at], at)) for at, device in enumerate(devices)])
                for name, numbers in flowing.items()
            ]
            for name in (name for name in stage.results if name in step.inputs):
                if (result := program.results[name]).merge == "first" and not isinstance(step.inputs[name], list):
                    parts = self._parts(step.inputs[name], None, rows, devices[:1], scratch) + [None] * (len(rows) - 1)
                else:
                    dim = result.dim if result.merge == "concat" else None
                    parts = self._parts(step.inputs[name], dim, rows, devices, scratch)
                given.append((name, parts))
            names = [name for name in stage.differentiable if name in stage.receives or name in step.call.wanted]
            new = {name: [self._new(device) for device in devices] for name in names}
            for at, device in enumerate(devices):
                inputs, outputs = [(n, each[at]) for n, each in given], {n: each[at] for n, each in new.items()}
                passes[device].append(
                    messages.StagePass(at, inputs, outputs, activations.numbers[place * len(rows) + at])
                )
            for device, own in passes.items():
                self._tasks[device].append((0, messages.BackwardPiece(counted, own)))
            flowing = {name: numbers for name, numbers in new.items() if name in stage.receives}
            scratch += [number for numbers in flowing.values() for number in numbers]
            for name in new.keys() - flowing.keys():
                of_feeds[name].append(new[name])
        for name, by_stage in of_feeds.items():
            dim = program.split_dims.get(name)
            terms: Any = zip(*by_stage, strict=True) if dim is not None else [[n for each in by_stage for n in each]]
            sums = [self._sum(numbers, at, scratch) for at, numbers in enumerate(terms)]
            self._place((step.number, name), _Spread(dim, rows, sums))
        self._drop((step.forward, ACTIVATIONS))
        self._free(scratch)

    def _sum(self, numbers: Sequence[int], turn: int, scratch: list[int]) -> int:
        if len(numbers) == 1:
            return numbers[0]
        scratch += numbers
        return self._joined(self._holders[numbers[-1]][0], numbers, turn, None, [])

    def _operator(self, step: PieceOperator) -> None:
        made = [value for value in step.inputs.values() if isinstance(value, Made)]
        latest, scratch = max(made, key=lambda each: each.step, default=None), list[int]()
        dim, rows, numbers = self._values[latest.step, latest.name] if latest else (None, [1], [])
        devices = [self._holders[number][0] for number in numbers] or list(self._driver.plan.devices[:1])
        dim, rows = (dim, rows) if len(devices) > 1 else (None, [1])
        args = [
            self._parts(
                value, dim if tuple(getattr(value, "shape", ())) == step.shape else None, rows, devices, scratch
            )
            for value in step.inputs.values()
        ]
        new = [self._new(device) for device in devices]
        for at, device in enumerate(devices):
            shape = [_lengths(size, rows)[at] if each == dim else size for each, size in enumerate(step.shape)]
            task = messages.ComputeValue(
                new[at], step.op, [each[at] for each in args], step.kwargs, (shape, step.dtype)
            )
            self._tasks[device].append((at, task))
        self._place((step.number, step.op), _Spread(dim, rows, new))
        self._free(scratch)


def joined(made: Made, dim: int | None, rows: Sequence[int], parts: Sequence[Any]) -> torch.Tensor:
    """A value from the parts that were read. Zeros stand for a gradient of None."""
    if dim is None or len(parts) == 1:
        return torch.zeros(made.shape, dtype=made.dtype, device="cpu") if parts[0] is None else parts[0].to(made.dtype)
    whole = torch.empty(made.shape, dtype=made.dtype, device="cpu")
    for place, part in zip(whole.split(_lengths(made.shape[dim], rows), dim), parts, strict=True):
        place.zero_() if part is None else place.copy_(part)
    return whole
