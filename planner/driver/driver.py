"""Commands the workers of one plan."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from typing_extensions import assert_never

from planner.driver.command_queue import CommandQueue
from planner.driver.dispatch import Dispatcher, Sent, gather_results
from planner.driver.entries import JournalEntry, Pieces, RunBackward, RunCall, RunCalls, RunPieces, layout_of, merged
from planner.driver.piece_dispatch import PieceDispatcher, ValueKey
from planner.driver.placement import Placement
from planner.driver.recorder import Reports
from planner.driver.residents import Residents
from planner.driver.row_shares import RowShares
from planner.driver.weight_layout import WeightLayout
from planner.errors import ConfigError
from planner.program.collector import few_collections
from planner.program.model import Program
from planner.program.optimizers import Changes, agreed
from planner.protocol import job_messages as messages
from planner.protocol.errors import RemoteError
from planner.protocol.job_messages import WeightParts
from planner.protocol.link_messages import Message
from planner.spec.plan import Plan


class Outcome(NamedTuple):
    """What a call, or its backward, brings back."""

    results: Pieces
    pending: frozenset[str] = frozenset()
    """The weights that have a gradient waiting to be committed."""
    input_gradients: Mapping[str, list[tuple[int, torch.Tensor]]] = {}


def _joined(outcome: Outcome, shares: RowShares) -> Outcome:
    return Outcome(shares.results(outcome.results), outcome.pending, shares.input_gradients(outcome.input_gradients))


class Driver:
    """Turns journal entries, which hold under any plan, into commands for the devices of one."""

    def __init__(self, queue: CommandQueue, plan: Plan, wanted: Container[ValueKey] = ()) -> None:
        """`wanted` are the values of pieces that the script could use."""
        self.queue, self.plan, self.layout = queue, plan, WeightLayout(plan)
        self.placement, self.dispatcher = Placement(queue, self.layout), Dispatcher(queue, plan)
        self.programs: dict[int, Program] = {}
        self.residents, self.pieces = Residents(self), PieceDispatcher(self, wanted)
        self.oddities = 0
        """Counts what could make a step raise that went well the last time: writes, and sparse gradients."""
        self.sparse_keys = frozenset[str]()
        """The weights whose gradient from their latest backward was sparse."""
        self._held: tuple[RowShares, Sent] | None = None

    def load(
        self,
        number: int,
        program: Program,
        constants: Mapping[str, torch.Tensor],
        source: Callable[[str], WeightParts],
        trainable: Iterable[str] = (),
    ) -> None:
        """Send a program's stages, and the weights that are not yet where it needs them."""
        for key, index in program.updates.items():
            if program.batch_statistics and self.plan.consented_size and len(self.plan.stages[index].devices) > 1:
                raise ConfigError(
                    f"The model updates the buffer {key}, which the plan has on replicas. Pass `max_replicas=1`."
                )
        loads: dict[str, list[Message]] = {
            device: [] if self.programs else [self._expectation(device)] for device in self.plan.devices
        }
        for index, (stage, placed) in enumerate(zip(program.stages, self.plan.stages, strict=True)):
            own = {name: constants[name] for name in (stage.with_logits or stage).constants}
            for device in placed.devices:
                loads[device].append(messages.LoadStage(number, stage, own, program.autocast, index))
        anchored = [stage.weights[name] for stage in program.stages for name in stage.anchored]
        for device in loads.keys() & self.plan.profile.offloaded.keys():
            share = self.plan.profile.offloaded[device].share
            loads[device].append(messages.Offload(share, self.layout.shards.of(trainable), anchored))
        with few_collections():  # Encoding makes several objects for each node, and none lasts.
            self.queue.ask(loads)
        self.placement.place(self.layout.wanted_by(program), source)
        self.programs[number] = program

    def _expectation(self, device: str) -> messages.ExpectMemory:
        pools = {name: self.queue.session.workers[name].memory_pool for name in self.plan.devices}
        planned = {
            name: self.plan.predicted.memory_bytes.get(name, 0) for name in pools if pools[name] == pools[device]
        }
        return messages.ExpectMemory(sum(planned.values()), planned[device])

    def unload(self, number: int) -> None:
        """Drop a program's stages."""
        if self.programs.pop(number, None):
            self.queue.change(self.plan.devices, messages.UnloadStage(number))

    def apply(self, entry: JournalEntry) -> Any:
        """Carry out an entry. A call gives an `Outcome`, and a step the reports and what it wrote to its settings."""
        match entry:
            case RunCall():
                return self.run(entry)
            case RunBackward(_, gradients):
                assert self._held is not None
                shares, sent = self._held
                self.dispatcher.backwards(sent, shares.gradients(gradients))
                return _joined(self.finish_backward([shares.run]), shares)
            case RunCalls():
                self._run_together(entry)
            case RunPieces(steps):
                self.pieces.replay(steps)
            case messages.CommitGradients() | messages.EditGradients():
                self.queue.change(self.plan.devices, replace(entry, keys=self.layout.shards.of(entry.keys)))
            case messages.WriteWeights(entries):
                self.oddities += 1
                self.placement.write(entries)
            case messages.ForgetWeights(keys):
                self.placement.forget(keys)
            case messages.StepOptimizer():
                return self._step(entry)
            case _:
                assert_never(entry)
        return None

    def report(self) -> Reports:
        """Ask what each worker did since it was last asked, and do not wait."""
        return self.queue.ask_later(dict.fromkeys(self.plan.devices, messages.TakeReport()))

    def _step(self, step: messages.StepOptimizer) -> tuple[Reports, Changes]:
        self.queue.change(self.plan.devices, self.layout.shards.step(step))
        if not step.awaited:
            return self.report(), []
        reports = self.queue.ask_one(dict.fromkeys(self.plan.devices, messages.TakeReport()))
        return lambda: reports, agreed(step.optimizer, [step.changes, *(each.changes for each in reports.values())])

    def _finishes(self, runs: Sequence[RunCall]) -> dict[str, messages.FinishBackward]:
        programs = [self.programs[number] for number in dict.fromkeys(run.call.program for run in runs)]
        number, buckets = next(self.dispatcher.numbers), self.layout.buckets(programs, runs[0].call.trainable)
        return {device: messages.FinishBackward(number, buckets.get(device, [])) for device in self.plan.devices}

    def finish_backward(self, runs: Sequence[RunCall]) -> Outcome:
        """Wait for the backwards of these calls, and for the sums of their gradients."""
        return self.outcome({}, self.queue.ask_one(self._finishes(runs)).values())

    def _run_together(self, entry: RunCalls) -> None:
        """The plan may be another than they first ran under, so they overlap no further than it has memory for."""
        calls = [replace(run, calls=min(run.calls, self.plan.profile.calls_per_step)) for run in entry.calls]
        if entry.layout == layout_of(self.plan):
            calls = [merged(calls[start:end]) for start, end in pairwise([0, *accumulate(entry.merged)])]
        for turn, run in enumerate(calls):
            program = self.programs[run.call.program]
            self.dispatcher.forwards(run, program, both=True, after=calls[:turn], joins=turn > 0)
        self.apply(messages.CommitGradients(1, list(self.finish_backward(calls).pending)))

    def run(self, run: RunCall) -> Outcome:
        """Run a call alone."""
        self.residents.catch_up()
        program, both = self.programs[run.call.program], run.mode == "loss"
        shares = RowShares(run, program, self.plan.row_shares)
        run = shares.run
        sent = self.dispatcher.forwards(run, program, both=both, summing=shares.summing)
        self._held = (shares, sent) if run.mode == "outputs" else self._held
        finishes, results = self._finishes([run]) if both else {}, messages.TakeResults(sent.number)
        try:
            answers = self.queue.ask({d: [finishes[d], results] if both else [results] for d in self.plan.devices})
        except RemoteError as error:
            if program.updates and not (error.out_of_memory or error.broken):
                [stage] = self.queue.ask_one({str(error.device): messages.RestoreBuffers(sent.number, None)}).values()
                self.queue.ask_one(dict.fromkeys(self.plan.devices, messages.RestoreBuffers(sent.number, stage)))
                # The failed replica's first micro-batch has passed the earlier stages, and its last no later one.
                own = [at for at, name in enumerate(sent.owners[stage]) if name == error.device] or [0]
                self._spread_buffers(sent, [[each[own[-(at > stage)]]] for at, each in enumerate(sent.owners)])
            raise
        self._spread_buffers(sent, [each if shares.summing else each[:1] for each in sent.owners])
        made = gather_results(run, [answer[-1] for answer in answers.values()])
        return _joined(self.outcome(made, [answer[0] for answer in answers.values() if both]), shares)

    def _spread_buffers(self, sent: Sent, current: Sequence[Sequence[str]]) -> None:
        """Give every holder of a changed buffer the value that the `current` devices of its stage have."""
        for key, index in sent.program.updates.items():
            self.placement.spread(key, current[index])

    def outcome(self, results: Pieces, finished: Iterable[Any]) -> Outcome:
        """Take in the workers' answers to `FinishBackward`."""
        pending: set[str] = set()
        input_gradients: dict[str, list[tuple[int, torch.Tensor]]] = {}
        for keys, gradients, sparse in finished:
            self.oddities += bool(sparse)
            self.sparse_keys = self.sparse_keys.difference(keys).union(sparse)
            pending.update(self.layout.shards.wholes(keys))
            for microbatch, values in gradients.items():
                for name, gradient in values.items():
                    input_gradients.setdefault(name, []).append((microbatch, gradient))
        return Outcome(results, frozenset(pending), input_gradients)
