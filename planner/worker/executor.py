"""Runs the actions of one call on one stage."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, Dict

import torch

from planner.program.batch import Values
from planner.program.interpret import Draws, failed_node
from planner.program.nested import map_tensors
from planner.program.operators import normalises_over_batch
from planner.program.weight_gradients import WeightGradients
from planner.protocol.job_messages import DeviceProgram, Neighbour, StageProgram
from planner.protocol.link_messages import CutTag
from planner.schedule.actions import Action, Kind
from planner.worker import compression
from planner.worker.batch_norm import ReplicatedBatchNorm
from planner.worker.context import JobContext
from planner.worker.measuring.meter import Meter
from planner.worker.recomputation import LayerActivations, forward_by_layer
from planner.worker.stage import Activation, LoadedStage
from planner.worker.store import Store

Downloads = Dict[int, Callable[[], Values]]
"""For each micro-batch, a function that waits for values on their way to the host."""


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Another package's code may do with a tensor what one from inference mode refuses."""
    return tensor.clone() if tensor.is_inference() else tensor


class Execution:
    """One call on one of this worker's stages, from its `DeviceProgram` until its gradients are pending."""

    def __init__(
        self,
        program: DeviceProgram,
        own: StageProgram,
        loaded: LoadedStage,
        store: Store,
        context: JobContext,
        meter: Meter,
        shared: Collection[str],
    ) -> None:
        """`shared` are the keys of the weights that another stage of this worker has too."""
        self.program, self.own, self._loaded, self._context, self._meter = program, own, loaded, context, meter
        self._stage, self._store, call = loaded.stage, store, program.call
        self.keys = loaded.stage.weights.values()
        weights = {name: store.weights[key] for name, key in loaded.stage.weights.items()}
        self._weights = loaded.with_buffers_copied(weights) if call.repeat else weights
        for name, key in loaded.stage.weights.items() if call.buffers else ():
            if key in call.buffers:
                self._weights[name] = context.device.upload(call.buffers[key])
        self._before = {name: self._weights[name].clone() for name in loaded.stage.once}
        self._offloader = store.offloader if store.offloader.share else None
        self.activations: dict[int, Activation | LayerActivations] = {}
        self._going_back: LayerActivations | None = None
        self.forwards_left, self.failed = own.microbatches, False
        self.keeps = program.train
        """Whether a backward may follow."""
        self.way = [(each.recompute, each.defer) for each in program.stages]
        """How it uses the device's memory."""
        self.results: Downloads = {}
        self.input_gradients: Downloads = {}
        self._device = device = context.device
        last = {name for name, key in loaded.stage.weights.items() if key in shared} if shared else set()
        self.weight_gradients = WeightGradients(
            loaded.separable, defers=own.defer is not None, least_flops=device.least_apart_flops, lookups_last=last
        )
        self._apart = program.train and bool(own.defer is not None or own.microbatches > 1 or program.joins or last)

    def _neighbour(self, kind: Kind, microbatch: int, *, sending: bool) -> tuple[Neighbour | None, CutTag]:
        after, position = sending == (kind is Kind.FORWARD), self.program.first + microbatch
        tag = CutTag(self.program.number, self.own.index - (not after), position, backward=kind is Kind.BACKWARD)
        return self.own.after if after else self.own.before, tag

    def awaits(self, action: Action) -> tuple[str, CutTag] | None:
        """The sender and the tag of the message that an action needs, if any."""
        sender, tag = self._neighbour(action.kind, action.microbatch, sending=False)
        return None if sender is None else (sender.owners[action.microbatch], tag)

    @contextmanager
    def placing_errors(self, action: Action) -> Iterator[None]:
        """Give an exception the place where it happened."""
        try:
            yield
        except Exception as error:
            self.failed, node = True, failed_node(error)
            where = f"{node.op} of module {node.module or '(the model)'}, " if node else ""
            if error.args and isinstance(error.args[0], str):
                place = f"in {where}stage {action.stage}, the {action.kind.value} of micro-batch {action.microbatch}"
                error.args = (f"{error.args[0]} [{place}]", *error.args[1:])
            raise

    def forward(self, microbatch: int, feeds: Values) -> None:
        """Run a micro-batch's forward, and pass its outputs on."""
        program = self.program
        residence = program.resident.get(self.own.index)
        here = self._store.resident.take(residence, microbatch) if residence else {}
        received = self._receive(Kind.FORWARD, microbatch)
        inputs = {**here, **self._device.upload({**feeds, **received})}
        if residence and self._loaded.only_computes and not (program.train or self._offloader or self.own.replicas):
            outputs = self._infer(microbatch, inputs)
        else:
            outputs = self.compute_forward(microbatch, map_tensors(_ordinary, inputs) if residence else inputs)
        self._send(Kind.FORWARD, microbatch, {name: outputs[name] for name in self._stage.sends})
        if residence:
            self._store.resident.leave(residence, microbatch, outputs)
        if (kept := self._store.kept.get(program.call.number)) is not None:
            kept.setdefault(microbatch, {}).update({n: outputs[n] for n in self._stage.results if n in program.kept})
        if results := {name: outputs[name] for name in self._stage.results if name in program.call.wanted}:
            self.results[microbatch] = self._device.download(results)

    def _infer(self, microbatch: int, inputs: Values) -> Values:
        """Run a forward that fills a cache. Only other such calls read what it leaves here."""
        with self._meter.timing("forward", self.own.index, self.program.first + microbatch, like_the_last=True):
            outputs = self._loaded.infer(inputs, self._weights, Draws(self.program.call.seed, microbatch))
        self.forwards_left -= 1
        return outputs

    def compute_forward(self, microbatch: int, inputs: Values) -> Values:
        """Run a micro-batch's forward on inputs that are on the device, and give its outputs."""
        with self._meter.timing("forward", self.own.index, self.program.first + microbatch):
            weights = {**self._weights, **{name: value.clone() for name, value in self._before.items() if microbatch}}
            try:
                draws = Draws(self.program.call.seed, microbatch, self.program.seeds)
                outputs, activation = self._run(inputs, weights, draws)
            except Exception:  # The buffers are left as far as this forward got, not as an earlier one left them.
                for name in self._before:
                    self._weights[name].copy_(weights[name])
                raise
        self.forwards_left -= 1
        if self.keeps:
            self.activations[microbatch] = activation
        return outputs

    def _run(self, inputs: Values, weights: Values, draws: Draws) -> tuple[Values, Activation | LayerActivations]:
        own, loaded = self.own, self._loaded
        how: Any = {"weight_gradients": self.weight_gradients if self._apart else None, "offloader": self._offloader}
        if own.replicas:
            norms = (node.name for node in self._stage.graph.nodes if normalises_over_batch(node))
            how["operators"] = {
                n: ReplicatedBatchNorm(self.program.number, n, own.replicas, self._context) for n in norms
            }
        if own.recompute > 0 and loaded.stage.layers:
            return forward_by_layer(
                loaded, inputs, weights, draws, self._device, recomputed=own.recompute, spills=own.spills, **how
            )
        return loaded.forward(inputs, weights, draws, train=self.program.train, recompute=bool(own.recompute), **how)

    def owes(self, weight: torch.Tensor) -> bool:
        """Whether a part of this weight's gradient is still to come: a deferred piece, or an earlier layer's."""
        return self.weight_gradients.owes(weight) or bool(self._going_back and self._going_back.owes(weight))

    def backward(self, microbatch: int, seeds: Values, *, summed_meanwhile: bool) -> None:
        """Run a micro-batch's backward, and pass the gradients of its inputs on."""
        given = self._device.upload([*self._receive(Kind.BACKWARD, microbatch).items(), *seeds.items()])
        gradients = self.compute_backward(microbatch, given, summed_meanwhile=summed_meanwhile)
        self._send(Kind.BACKWARD, microbatch, {n: g for n, g in gradients.items() if n in self._stage.receives})
        if of_feeds := {name: gradient for name, gradient in gradients.items() if name in self._stage.feeds}:
            self.input_gradients[microbatch] = self._device.download(of_feeds)

    def compute_backward(
        self, microbatch: int, given: list[tuple[str, torch.Tensor]], *, summed_meanwhile: bool
    ) -> dict[str, torch.Tensor]:
        """Run a micro-batch's backward from gradients that are on the device, and give those of its inputs."""
        # A wait for other replicas lets the worker's other jobs compute only if it is on this thread.
        here = torch.autograd.set_multithreading_enabled(False) if self.own.replicas else nullcontext()
        with here, self._meter.timing("backward", self.own.index, self.program.first + microbatch):
            activation = self.activations.pop(microbatch)
            if isinstance(activation, LayerActivations):
                self._going_back = activation
                try:
                    return activation.backward(given, summed_meanwhile=summed_meanwhile)
                finally:
                    self._going_back = None
            return self._loaded.backward(activation, given, summed_meanwhile=summed_meanwhile)

    def _receive(self, kind: Kind, microbatch: int) -> Values:
        sender, tag = self._neighbour(kind, microbatch, sending=False)
        if sender is None:
            return {}
        values = self._context.peers.receive(sender.owners[microbatch], tag)
        return compression.unpack(values) if sender.compress else values

    def _send(self, kind: Kind, microbatch: int, values: Values) -> None:
        target, tag = self._neighbour(kind, microbatch, sending=True)
        if target is not None:
            pack = partial(compression.pack, how=target.compress, gradients=tag.backward) if target.compress else None
            self._context.peers.send(target.owners[microbatch], tag, values, pack)

    def drop(self) -> None:
        """Free the activations, and keep none from now on."""
        self.keeps = False
        self.activations.clear()

    def restore_buffers(self) -> None:
        """Take back what an unfinished call did to buffers. On one device, it would not have got to this stage."""
        if self.forwards_left:
            self.forwards_left = 0
            for name, value in self._before.items():
                self._weights[name].copy_(value)
