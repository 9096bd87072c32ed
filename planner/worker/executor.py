"""Runs one worker's list of actions for one call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from planner.program.interpret import Draws, failed_node
from planner.program.weight_gradients import WeightGradients
from planner.worker import compression
from planner.worker.context import JobContext
from planner.worker.measuring.meter import Meter
from planner.worker.reducer import Reducer
from planner.worker.stage import Activation, LoadedStage, Values
from planner.worker.store import Store


class Execution:
    """`order` names the call, this worker's neighbours for each micro-batch, and what the driver wants back."""

    def __init__(
        self, order: Mapping[str, Any], loaded: LoadedStage, store: Store, context: JobContext, meter: Meter
    ) -> None:
        self._order, self._loaded, self._context, self._meter = order, loaded, context, meter
        self._stage, self._store = loaded.stage, store
        weights = {name: store.weights[key] for name, key in loaded.stage.weights.items()}
        self._weights = loaded.with_buffers_copied(weights) if order["repeat"] else weights
        for name, key in loaded.stage.weights.items():
            if key in order["buffers"]:
                self._weights[name] = order["buffers"][key].to(context.device)
        self._before = {name: self._weights[name].clone() for name in loaded.stage.once}
        self._activations: dict[int, Activation] = {}
        self._forwards_left = self._backwards_left = order["backwards"]
        self._results: dict[int, Values] = {}
        self._input_gradients: dict[int, Values] = {}
        self._backlog = backlog = WeightGradients(loaded.separable, defers=order["defers"])
        self._reducer = Reducer(order, store.weights, backlog, context.peers) if order["buckets"] else None

    def act(self, kind: str, microbatch: int, values: Values) -> None:
        """`values` come from the driver: a forward's feeds, or the gradients of a backward's results."""
        try:
            {"forward": self._forward, "backward": self._backward, "weight": self._weight}[kind](microbatch, values)
        except Exception as error:
            node = failed_node(error)
            where = f"{node.op} of module {node.module or '(the model)'}, " if node else ""
            if error.args and isinstance(error.args[0], str):
                place = f"in {where}stage {self._order['stage']}, the {kind} of micro-batch {microbatch}"
                error.args = (f"{error.args[0]} [{place}]", *error.args[1:])
            raise
        self._context.tick()

    def _forward(self, microbatch: int, feeds: Values) -> None:
        order = self._order
        received = self._receive("before", "forward", microbatch)
        with self._meter.timing("forward", microbatch):
            weights = self._weights | {name: value.clone() for name, value in self._before.items() if microbatch}
            draws = Draws(order["seed"], microbatch)
            backlog = self._backlog if order["train"] and (order["defers"] or order["backwards"] > 1) else None
            try:
                outputs, activation = self._loaded.forward(
                    feeds | received,
                    weights,
                    draws,
                    train=order["train"],
                    recompute=order["recompute"],
                    backlog=backlog,
                )
            except Exception:  # The buffers are left as far as this forward got, not as an earlier one left them.
                for name in self._before:
                    self._weights[name].copy_(weights[name])
                raise
        self._forwards_left -= 1
        self._send("after", "forward", microbatch, {name: outputs[name] for name in self._stage.sends})
        self._results[microbatch] = {name: outputs[name] for name in self._stage.results if name in order["wanted"]}
        if order["train"]:
            self._activations[microbatch] = activation

    def _backward(self, microbatch: int, seeds: Values) -> None:
        received = self._receive("after", "backward", microbatch)
        self._backwards_left -= 1
        if self._reducer and not self._backwards_left:
            self._reducer.start()
        with self._meter.timing("backward", microbatch):
            gradients = self._loaded.backward(self._activations.pop(microbatch), [*received.items(), *seeds.items()])
        self._send("before", "backward", microbatch, {n: g for n, g in gradients.items() if n in self._stage.receives})
        self._input_gradients[microbatch] = {n: g for n, g in gradients.items() if n in self._stage.feeds}

    def _weight(self, microbatch: int, _: Values) -> None:
        with self._meter.timing("weight", microbatch):
            for weight in self._backlog.settle_oldest():
                if self._reducer and not self._backwards_left:
                    self._reducer.offer(weight)

    def _receive(self, side: str, kind: str, microbatch: int) -> Values:
        if not self._order[side]:
            return {}
        message = self._context.peers.receive(self._order[side][microbatch], (kind, self._order["call"], microbatch))
        return compression.unpack(message, self._context.device)

    def _send(self, side: str, kind: str, microbatch: int, values: Values) -> None:
        if self._order[side]:
            message = compression.pack(values, self._order["compress"][side], gradients=kind == "backward")
            self._context.peers.send(self._order[side][microbatch], (kind, self._order["call"], microbatch), message)

    def take_results(self) -> dict[int, Values]:
        results, self._results = self._results, {}
        return results

    def finish_backward(self) -> tuple[list[str], dict[int, dict[str, torch.Tensor]]]:
        """The weights that now have a pending gradient, and the gradients of the feeds."""
        if self._reducer:
            self._reducer.finish()
            self._meter.record("sync", self._reducer.started_s)
        return [key for key, weight in self._store.weights.items() if weight.grad is not None], self._input_gradients

    def restore_buffers(self) -> None:
        """Take back what an unfinished call did to buffers. On one device, it would not have got to this stage."""
        if self._forwards_left:
            self._forwards_left = 0
            for name, value in self._before.items():
                self._weights[name].copy_(value)

    def cancel(self) -> None:
        if self._reducer:
            self._reducer.finish(cancel=True)
