"""A worker's side of one job: it carries out the commands of `protocol/job_messages.py`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from planner.errors import ConfigError
from planner.program.mapped import is_mapped
from planner.program.merging import merge_calls
from planner.program.model import Stage
from planner.program.nested import outline
from planner.program.optimizers import Changes
from planner.program.settings import apply_settings, current_settings
from planner.protocol import job_messages as messages
from planner.protocol import machine, piece_messages
from planner.protocol.errors import UnfinishedStep
from planner.protocol.link_messages import CutTag, Message
from planner.spec.folders import cache_folder
from planner.worker.calls import Calls
from planner.worker.context import JobContext
from planner.worker.measuring import stopwatch
from planner.worker.measuring.footprint import storages
from planner.worker.measuring.layer_timer import LayerTimer
from planner.worker.measuring.meter import Meter
from planner.worker.measuring.proving import ROOM_TO_SPARE, in_memory, sketch_beside
from planner.worker.model_files import ModelFiles
from planner.worker.offload import Offloader
from planner.worker.pieces import PieceTasks
from planner.worker.stage import LoadedStage
from planner.worker.store import Store
from planner.worker.weight_cache import WeightCache

_BESIDE_QUEUED_WORK = (
    messages.Act,
    messages.DeviceProgram,
    messages.TakeResults,
    messages.FinishBackward,
    messages.EditGradients,
)
"""The commands that need not wait. Any other waits for the forwards and backwards before it."""


class Job:
    """The stages, weights and running calls that one driver has on this worker."""

    def __init__(self, context: JobContext) -> None:
        # The first step imports torch's compiler, whose memory must not be offered to the plan.
        torch.optim.SGD([torch.zeros(1)], lr=1).step()
        self._context, self._timer = context, LayerTimer(context)
        self._folder = context.cache_dir or cache_folder("offload")
        self._store = Store(Offloader(context.device, self._folder))
        context.device.limit.holders.append(self._held_bytes)
        self._cache = WeightCache(context.cache_dir, context.cache_limit_bytes)
        self._model_files = ModelFiles(context.cache_dir)
        self._settings = current_settings()
        self._stages: dict[int, dict[int, LoadedStage]] = {}
        """The loaded stages, by program and index."""
        self._sources: dict[int, dict[int, messages.LoadStage]] = {}
        self._merged_stages: dict[int, dict[tuple[int, bool], dict[int, LoadedStage]]] = {}
        """Those that were made from them, by program, number of calls and `with_logits`, and index."""
        self._failed_step: Exception | None = None
        self._applied = 0
        self._changes: Changes = []

    def _held_bytes(self) -> int:
        store = self._store
        held = in_memory(
            [store.weights, store.grads, store.states, store.resident, store.kept, store.between_pieces],
            self._context.device,
        )
        return sum(storages(held).values()) + self._context.retained.nbytes

    @cached_property
    def _meter(self) -> Meter:
        """Made with the first stage, so that profiling does not count as the plan's memory."""
        meter, store = Meter(self._context.device), self._store
        held = store.weights, store.grads, store.states
        self._context.on_switch.append(partial(meter.switch, lambda: sum(storages(held).values())))
        return meter

    @cached_property
    def _calls(self) -> Calls:
        return Calls(self._context, self._store, self._meter)

    @cached_property
    def _pieces(self) -> PieceTasks:
        return PieceTasks(self._context, self._store, self._meter, self._stages)

    @property
    def busy(self) -> bool:
        """Whether there is work for `advance`."""
        return bool(self._stages) and (self._calls.busy or self._pieces.busy)

    def advance(self, called_away: Callable[[], bool]) -> None:
        """Do a little of the work that is queued. A wait ends when the worker is `called_away`."""
        (self._pieces if self._pieces.busy else self._calls).advance(called_away)

    def abort(self) -> None:
        """Forget the work that is queued."""
        if self._stages:
            self._calls.abort()
            self._pieces.abort()

    def handle(self, request: messages.CommandList) -> list[Any]:
        """Carry out the commands that have not run before, and return their results."""
        if self._failed_step:
            raise UnfinishedStep(f"The optimizer's step raised {self._failed_step!r}") from self._failed_step
        answers: list[Any] = []
        for serial, command in request.commands:
            repeated = serial is not None and serial <= self._applied
            self._applied = max(serial or 0, self._applied)
            answers.append(None if repeated else self._carry_out(command))
            self._context.tick()
        return answers

    def _carry_out(self, command: Message) -> Any:
        store, device = self._store, self._context.device
        if self._stages and not isinstance(command, (piece_messages.PieceWork, messages.EditGradients)):
            self._pieces.catch_up()
        if self._stages and not isinstance(command, _BESIDE_QUEUED_WORK):
            self._calls.catch_up()
        if isinstance(command, messages.Act):
            self._calls.add(command)
        elif isinstance(command, messages.DeviceProgram):
            self._calls.begin(command, self._merged(command) if command.seeds else self._stages[command.call.program])
        elif isinstance(command, messages.TakeResults):
            return self._calls.take_results(command.call)
        elif isinstance(command, messages.ReadKept):
            return store.kept.get(command.number, {})
        elif isinstance(command, messages.FinishBackward):
            return self._calls.finish_backward(command)
        elif isinstance(command, messages.RestoreBuffers):
            return self._calls.restore_buffers(command.call, command.after)
        elif isinstance(command, piece_messages.PieceWork):
            if command.fresh:
                self._calls.end()
                store.drop_pending()
            self._pieces.add(command)
        elif isinstance(command, piece_messages.ReadValues):
            return self._pieces.read(command.numbers)
        elif isinstance(command, messages.OnDevice):
            return store.resident.whole(command.number)
        elif isinstance(command, messages.SelectOnDevice):
            index = device.upload(command.index)
            for number, source in zip(command.numbers, command.sources):
                store.resident[number] = store.resident.whole(source).index_select(command.dim, index)
                if source in command.last:
                    del store.resident[source]
        elif isinstance(command, messages.DropOnDevice):
            for number in command.numbers:
                store.resident.pop(number, None)
        elif isinstance(command, messages.CommitGradients):
            store.commit(command.scale, command.keys)
        elif isinstance(command, messages.EditGradients):
            store.edit_grads(command.operator, command.arguments, command.keys)
        elif isinstance(command, messages.MeasureNorms):
            return store.norms(command.order, command.keys)
        elif isinstance(command, messages.StepOptimizer):
            self._step(command)
        elif isinstance(command, messages.TakeReport):
            return self._report()
        elif isinstance(command, messages.ExpectMemory):
            device.expect(command.pool_bytes, command.own_bytes)
        elif isinstance(command, messages.LoadStage):
            self._stages.setdefault(command.program, {})[command.index] = self._loaded(command, command.stage)
            self._sources.setdefault(command.program, {})[command.index] = command
            self._meter.take()
        elif isinstance(command, messages.Offload):
            store.offloader.expect(command.share, command.trainable, command.anchored)
            store.bring_back(command.anchored)
        elif isinstance(command, messages.UnloadStage):
            for table in (self._stages, self._sources, self._merged_stages):
                table.pop(command.program, None)
        elif isinstance(command, messages.KeepRetained):
            return self._context.retained.keep_only(command.keys)
        elif isinstance(command, messages.ReuseRetained):
            store.write(found := {key: self._context.retained.take(key, own) for key, own in command.digests.items()})
            return {key: list(parts) for key, parts in found.items()}
        elif isinstance(command, messages.LoadCachedWeights):
            return [key for key, digest in command.digests.items() if not self._load(key, self._cache.get(digest))]
        elif isinstance(command, messages.FindInFiles):
            files = self._model_files
            return files.challenge, [key for key, mark in command.marks.items() if files.may_have(mark)]
        elif isinstance(command, messages.LoadFromFiles):
            return [key for key, proof in command.proofs.items() if self._load(key, self._model_files.get(*proof))]
        elif isinstance(command, messages.WriteWeights):
            store.write(command.entries)
            for key, digest in command.digests.items():
                self._cache.put(digest, command.entries[key]["weight"])
        elif isinstance(command, messages.ReadWeights):
            read = store.read(command.keys, command.parts)
            return outline(read) if command.outline else read
        elif isinstance(command, messages.ForgetWeights):
            store.forget(command.keys)
        elif isinstance(command, messages.MeasureSpeed):
            return stopwatch.speed(device)
        elif isinstance(command, messages.MeasureBacking):
            return store.offloader.measure()
        elif isinstance(command, messages.AddLayer):
            self._context.retained.make_room(ROOM_TO_SPARE * command.estimated_bytes)
            return self._timer.add(command)
        elif isinstance(command, messages.TimeLayers):
            return self._timer.time(command.seconds)
        elif isinstance(command, messages.ProveLayer):
            return sketch_beside(command.layer, [store.weights, store.grads, store.states], self._context, self._folder)
        else:
            raise ConfigError(f"A job cannot carry out a {type(command).__name__}. Use one release everywhere.")
        return None

    def _loaded(self, source: messages.LoadStage, stage: Stage) -> LoadedStage:
        device, may_import = self._context.device.torch, self._context.may_import
        return LoadedStage(stage, source.constants, source.autocast, device, may_import)

    def _merged(self, program: messages.DeviceProgram) -> dict[int, LoadedStage]:
        """The stages for merged calls, which are made when they are first needed."""
        known, count = self._merged_stages.setdefault(program.call.program, {}), len(program.seeds)
        if (way := (count, program.with_logits)) not in known:
            known[way] = {
                index: self._loaded(
                    own, merge_calls((program.with_logits and own.stage.with_logits) or own.stage, count)
                )
                for index, own in self._sources[program.call.program].items()
            }
        return known[way]

    def _load(self, key: str, weight: torch.Tensor | None) -> bool:
        self._context.tick()
        if weight is not None:
            self._store.write({key: {"weight": weight}})
        return weight is not None

    def _step(self, command: messages.StepOptimizer) -> None:
        self._calls.end()
        try:
            with self._meter.timing("optimizer"):
                self._changes = self._store.step(command.optimizer, self._context.may_import)
        except Exception as error:
            if command.awaited:
                raise
            self._failed_step = error
            raise UnfinishedStep(f"The optimizer's step raised {error!r}") from error

    def _report(self) -> messages.WorkerReport:
        (events, memory_bytes), mail = self._meter.take(), self._context.peers.take_transfers()
        crossed = [
            (sender, tag.microbatch, sent, came)
            for sender, tag, sent, came in mail
            if isinstance(tag, CutTag) and sender != self._context.name
        ]
        return messages.WorkerReport(events, crossed, memory_bytes, self._changes)

    def close(self) -> None:
        """Stop what still runs, and put torch's settings back."""
        self._context.device.limit.holders.remove(self._held_bytes)
        self.abort()
        store, offloaded = self._store, self._store.offloader.offloaded_state
        store.offloader.reader.close()
        awake = [key for key, weight in store.weights.items() if not (is_mapped(weight) or key in offloaded)]
        self._context.retained.leave(store.read(awake, ["weight", "state"]), self._context.device)
        apply_settings(self._settings)
        machine.keep_freed_memory()
