"""A worker's side of one job: the requests that it answers."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

from planner.errors import ConfigError
from planner.program.model import Stage, decode
from planner.program.nested import outline
from planner.program.optimizers import Changes
from planner.program.settings import apply_settings, current_settings
from planner.worker.context import JobContext
from planner.worker.executor import Execution
from planner.worker.measuring import stopwatch, trial
from planner.worker.measuring.layer_timer import Bench
from planner.worker.measuring.meter import Meter
from planner.worker.stage import LoadedStage
from planner.worker.store import Store
from planner.worker.weight_cache import WeightCache


class Job:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._store = store = Store(context.device)
        self._cache = WeightCache(context.cache_dir, context.cache_limit_bytes)
        self._settings = current_settings()
        self._stages: dict[int, LoadedStage] = {}
        self._executions: dict[bool, Execution] = {}
        """By whether it trains: a call under `no_grad` may come between a forward and its backward."""
        self._applied = 0
        self._changes: Changes = []
        bench = Bench(context)
        self._handlers: dict[str, Callable[..., Any]] = {
            "speed": lambda: stopwatch.speed(context.device),
            "measure": bench.add,
            "time": bench.time,
            "prove": lambda request: trial.sketch(request, context.device, context.may_import),
            "load": self._load,
            "unload": lambda program: self._stages.pop(program, None) and None,
            "recall": self._recall,
            "write": self._write,
            "read": store.read,
            "outline": lambda wanted: outline(store.read(wanted)),
            "forget": store.forget,
            "begin": self._begin,
            "act": lambda train, *action: self._executions[train].act(*action),
            "results": lambda train: self._executions[train].take_results(),
            "finish": lambda: self._executions.pop(True).finish_backward(),
            "restore": self._restore,
            "commit": store.commit,
            "edit": store.edit_grads,
            "norms": store.norms,
            "step": self._step,
            "report": lambda: self._meter.take() | {"transfers": context.peers.take_transfers()},
            "changes": lambda: self._changes,
        }

    @cached_property
    def _meter(self) -> Meter:
        """Made with the first stage, so that neither profiling nor imports count as the plan's memory."""
        importlib.import_module("torch._dynamo")  # The first optimizer step would.
        return Meter(self._context.device)

    def handle(self, kind: str, body: Any) -> list[Any]:
        """`body` is a list of (serial, name, arguments). A command with a serial changes the training state. The
        driver sends it again after an interruption, and it runs only once."""
        answers: list[Any] = []
        for serial, name, arguments in body:
            if name not in self._handlers:
                raise ConfigError(f"This worker knows no command {name!r:.40}. Use one release everywhere.")
            if serial is not None and serial <= self._applied:
                answers.append(None)
                continue
            self._applied = serial or self._applied
            answers.append(self._handlers[name](*arguments))
            self._context.tick()
        return answers

    def _load(self, program: int, stage: Any, constants: Any, precision: str | None) -> None:
        device, may_import = self._context.device, self._context.may_import
        self._stages[program] = LoadedStage(decode(Stage, stage), constants, precision, device, may_import)
        self._meter.take()

    def _recall(self, digests: dict[str, str]) -> list[str]:
        """Take weights from the cache, and name those that are not there."""
        missing = []
        for key, digest in digests.items():
            if (weight := self._cache.get(digest)) is None:
                missing.append(key)
            else:
                self._store.write({key: {"weight": weight}})
        return missing

    def _write(self, entries: dict[str, Any], digests: dict[str, str]) -> None:
        self._store.write(entries)
        for key, digest in digests.items():
            self._cache.put(digest, entries[key]["weight"])

    def _begin(self, order: dict[str, Any]) -> None:
        apply_settings(order["settings"])
        train = order["train"]
        if earlier := self._executions.pop(train, None):
            earlier.cancel()
        if train:
            self._store.drop_pending()
            trainable = set(order["trainable"])
            for key, weight in self._store.weights.items():
                weight.requires_grad_(key in trainable)
        self._executions[train] = Execution(
            order, self._stages[order["program"]], self._store, self._context, self._meter
        )

    def _restore(self, train: bool) -> None:
        if train in self._executions:
            self._executions[train].restore_buffers()

    def _step(self, description: Any) -> None:
        self._end_executions()
        with self._meter.timing("optimizer"):
            self._changes = self._store.step(description, self._context.may_import)

    def _end_executions(self) -> None:
        while self._executions:
            self._executions.popitem()[1].cancel()

    def close(self) -> None:
        self._end_executions()
        self._handlers.clear()
        apply_settings(self._settings)
