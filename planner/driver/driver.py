"""Commands the workers of one plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import torch

from planner.cost.links import link_lookup
from planner.cost.memory import thrifty
from planner.driver.command_queue import Commands
from planner.driver.placement import Placement
from planner.errors import ConfigError
from planner.program.model import Program
from planner.program.optimizers import Changes, Description, agreed
from planner.protocol.errors import RemoteError
from planner.schedule.actions import Kind, Mode, Schedule
from planner.schedule.orders import build_schedule
from planner.schedule.validate import validate
from planner.spec.plan import Plan
from planner.worker.store import Entry

Pieces = dict[str, list[Any]]
"""For each value, its part in each micro-batch."""

_MESSAGE_BYTES = 2**18
"""Feeds go out in messages of about this size, so that the first micro-batch does not wait for the last one's."""


class Work(TypedDict):
    """One call, in terms that hold under any plan."""

    program: int
    mode: Mode
    """`outputs` stops after the forwards, and `Driver.backward` goes on from there."""
    microbatches: int
    feeds: Pieces
    gradients: Pieces
    """Of the results, in mode `loss`."""
    wanted: list[str]
    trainable: list[str]
    seed: int
    settings: dict[str, Any]
    recompute: bool
    """On every stage, and with nothing deferred, whatever the plan says."""
    repeat: bool
    """The call has run before, so buffers stay as they are."""
    buffers: dict[str, torch.Tensor]
    """For a repeat, the values that some had the first time."""


class Outcome(NamedTuple):
    results: Pieces
    pending: frozenset[str] = frozenset()
    """The weights that have a gradient waiting to be committed."""
    input_gradients: Mapping[str, list[tuple[int, torch.Tensor]]] = {}


class Driver:
    def __init__(self, commands: Commands, plan: Plan) -> None:
        self.commands, self.plan = commands, plan
        self.placement = Placement(self.commands)
        self.programs: dict[int, Program] = {}
        self._stage_of = {device: index for index, stage in enumerate(plan.stages) for device in stage.devices}
        self._calls = itertools.count()
        self._buckets: dict[tuple[int, tuple[str, ...]], dict[str, Any]] = {}
        self._schedules: dict[tuple[int, Mode, bool], Schedule] = {}
        self._held: Schedule | None = None

    def load(
        self, number: int, program: Program, constants: Mapping[str, torch.Tensor], source: Callable[[str], Entry]
    ) -> None:
        """Send a program's stages, and the weights that are not yet where it needs them."""
        for key, index in program.updates.items():
            if len(self.plan.stages[index].devices) > 1:
                raise ConfigError(
                    f"The model updates the buffer {key}, which the plan has on replicas. Pass `max_replicas=1`."
                )
        wanted: dict[str, tuple[str, ...]] = {}
        requests: dict[str, tuple[Any, ...]] = {}
        for stage, placed in zip(program.stages, self.plan.stages, strict=True):
            own = {name: constants[name] for name in stage.constants}
            requests |= dict.fromkeys(
                placed.devices, ("load", number, stage.model_dump(exclude_defaults=True), own, program.autocast)
            )
            wanted |= {key: (*wanted.get(key, ()), *placed.devices) for key in stage.weights.values()}
        for key in program.head_weights.values():
            wanted.setdefault(key, self.placement.holders.get(key, self.plan.devices[:1]))
        self.commands.ask_one(requests)
        self._buckets.clear()
        self.placement.place(wanted, source)
        self.programs[number] = program

    def unload(self, number: int) -> None:
        if self.programs.pop(number, None):
            self.commands.change(self.plan.devices, "unload", number)

    def _schedule(self, work: Work) -> Schedule:
        known = work["microbatches"], work["mode"], work["recompute"]
        if known not in self._schedules:
            self._schedules[known] = build_schedule(thrifty(self.plan) if work["recompute"] else self.plan, *known[:2])
            validate(self._schedules[known])
        return self._schedules[known]

    def _sync(self, work: Work) -> dict[str, Any]:
        known = work["program"], tuple(work["trainable"])
        if known not in self._buckets:
            used = dict.fromkeys(key for stage in self.programs[known[0]].stages for key in stage.weights.values())
            trainable = set(work["trainable"])
            keys = [key for key in reversed(used) if key in trainable]
            self._buckets[known] = self.placement.buckets(keys, link_lookup(self.plan))
        return self._buckets[known]

    def run(self, work: Work) -> Outcome:
        program, mode = self.programs[work["program"]], work["mode"]
        schedule, train = self._schedule(work), mode != "inference"
        buckets = self._sync(work) if train else {}
        shared = {
            name: work[name] for name in ("program", "wanted", "trainable", "seed", "settings", "repeat", "buffers")
        }
        shared |= {"call": next(self._calls), "train": train}
        owners, stages = [(), *schedule.owners, ()], self.plan.stages
        orders = {
            device: shared
            | {
                "stage": index,
                "before": owners[index],
                "after": owners[index + 2],
                "backwards": owners[index + 1].count(device),
                "recompute": train and (work["recompute"] or stages[index].recompute),
                "defers": any(action.kind is Kind.WEIGHT for action in schedule.actions[device]),
                "compress": {"before": stages[index - 1].compress, "after": stages[index].compress},
                "buckets": buckets.get(device),
            }
            for device, index in self._stage_of.items()
        }
        self._held = schedule if mode == "outputs" else self._held
        kinds = {Kind.FORWARD: work["feeds"]} | (_backwards(work["gradients"]) if mode == "loss" else {})
        self._dispatch(program, schedule, kinds, train, orders)
        questions = [("results", train), *([("finish",)] if mode == "loss" else [])]
        try:
            answers = self.commands.ask(dict.fromkeys(self._stage_of, questions))
        except RemoteError as error:
            if program.updates and not error.out_of_memory:
                later = [
                    device for device, index in self._stage_of.items() if index > self._stage_of[str(error.device)]
                ]
                self.commands.ask_one(dict.fromkeys(later, ("restore", train)))
                self._spread_buffers(program)
            raise
        results: Pieces = {name: [None] * work["microbatches"] for name in work["wanted"]}
        for made, *_ in answers.values():
            for microbatch, values in made.items():
                for name, value in values.items():
                    results[name][microbatch] = value
        self._spread_buffers(program)
        return _outcome(results, [answer[1] for answer in answers.values() if len(answer) > 1])

    def _spread_buffers(self, program: Program) -> None:
        for key, index in program.updates.items():
            self.placement.spread(key, self.plan.stages[index].devices[0])

    def backward(self, program: int, gradients: Pieces) -> Outcome:
        """The second half of the latest call in mode `outputs`."""
        assert self._held is not None
        self._dispatch(self.programs[program], self._held, _backwards(gradients), True, {})
        return _outcome({}, self.commands.ask_one(dict.fromkeys(self._stage_of, ("finish",))).values())

    def _dispatch(
        self, program: Program, schedule: Schedule, kinds: Mapping[Kind, Pieces], train: bool, orders: Mapping[str, Any]
    ) -> None:
        try:
            for device, index in self._stage_of.items():
                stage, queued_bytes = program.stages[index], 0
                if device in orders:
                    self.commands.queue(device, "begin", orders[device])
                for kind, microbatch in schedule.actions[device]:
                    if kind not in kinds:
                        continue
                    names = stage.feeds if kind is Kind.FORWARD else stage.results
                    pieces = {name: kinds[kind][name][microbatch] for name in names if name in kinds[kind]}
                    values = {name: piece for name, piece in pieces.items() if piece is not None}
                    self.commands.queue(device, "act", train, kind.value, microbatch, values)
                    queued_bytes += sum(value.nbytes for value in values.values() if torch.is_tensor(value))
                    if queued_bytes >= _MESSAGE_BYTES:
                        self.commands.send(device)
                        queued_bytes = 0
        except BaseException:
            self.commands.interrupt()
            raise

    def commit(self, scale: float, keys: Collection[str]) -> None:
        self.commands.change(self._stage_of, "commit", scale, list(keys))

    def edit(self, edit: str, arguments: Sequence[Any], keys: Sequence[str]) -> None:
        self.commands.change(self._stage_of, "edit", edit, arguments, keys)

    def write(self, entries: Mapping[str, Entry]) -> None:
        self.placement.write(entries)

    def forget(self, keys: Sequence[str]) -> None:
        self.placement.forget(keys)

    def step(self, description: Description, own: Changes) -> tuple[dict[str, Any], Changes]:
        """Take an optimizer step. Returns each worker's report, and what they and the driver's `own` part wrote."""
        self.commands.change(self._stage_of, "step", description)
        answers = self.commands.ask(dict.fromkeys(self._stage_of, (("report",), ("changes",))))
        reports = {device: report for device, (report, _) in answers.items()}
        return reports, agreed(description, [own, *(changes for _, changes in answers.values())])

    def report(self) -> dict[str, Any]:
        return self.commands.ask_one(dict.fromkeys(self._stage_of, ("report",)))


def _backwards(gradients: Pieces) -> dict[Kind, Pieces]:
    return {Kind.BACKWARD: gradients, Kind.WEIGHT: {}}


def _outcome(results: Pieces, finished: Iterable[Any]) -> Outcome:
    pending: set[str] = set()
    input_gradients: dict[str, list[tuple[int, torch.Tensor]]] = {}
    for keys, gradients in finished:
        pending.update(keys)
        for microbatch, values in gradients.items():
            for name, gradient in values.items():
                input_gradients.setdefault(name, []).append((microbatch, gradient))
    return Outcome(results, frozenset(pending), input_gradients)
