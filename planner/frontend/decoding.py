"""What is worked out once for a capture that fills a cache, since `generate()` calls it for every token."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from planner.cost.decoding import microbatches
from planner.driver.interface import JobDriver
from planner.frontend.guarded_graph import GuardedGraph
from planner.program.sizes import evaluator


class Decoding:
    """The sizes of what such a call leaves on the workers, and its micro-batches. It keeps no capture alive."""

    def __init__(self, guarded: GuardedGraph) -> None:
        program, values = guarded.whole, guarded.trace.values
        self._kept = [(name, values[name].dtype or torch.float32) for name in sorted(guarded.resident_results)]
        shapes = {repr(values[name].shape): values[name].shape or () for name, _ in self._kept}
        places = {text: at for at, text in enumerate(shapes)}
        self._shapes = [evaluator(shape) for shape in shapes.values()]
        self._shape_at = [places[repr(values[name].shape)] for name, _ in self._kept]
        joined = all(program.results[name].merge == "concat" for name, _ in self._kept)
        self._splits = bool(program.interface.batch_symbols) and joined and guarded.splits_freely
        stage = program.stages[0]
        self._operators = len(stage.graph.nodes)
        self._weights = sum(math.prod(values[name].size({})) for name in stage.weights)
        products = (node for node in stage.graph.nodes if node.op in ("aten.linear.default", "aten.addmm.default"))
        outputs = [values[node.name] for node in products]
        self._typical = outputs[len(outputs) // 2] if outputs else None
        """The result of a matrix product in the middle of the model, which has a row for each position."""

    def kept(self, symbols: dict[str, int]) -> Iterator[tuple[str, tuple[int, ...], torch.dtype]]:
        """The name, the shape and the dtype of each result that stays on its worker."""
        shapes = [tuple(map(int, shape(symbols))) for shape in self._shapes]
        return ((name, shapes[at], dtype) for (name, dtype), at in zip(self._kept, self._shape_at, strict=True))

    def parts(self, guarded: GuardedGraph, symbols: dict[str, int], driver: JobDriver) -> list[int]:
        """The rows of each micro-batch. Several keep several stages busy."""
        interface, plan = guarded.whole.interface, driver.plan
        rows = interface.rows(symbols)
        if not (self._splits and self._typical and plan and len(plan.stages) > 1):
            return [rows]
        on_gpus = any(info.device_type != "cpu" for info in driver.workers.values())
        positions = math.prod(self._typical.size(symbols)[:-1])
        count = microbatches(plan, rows, positions, operators=self._operators, weights=self._weights, on_gpus=on_gpus)
        parts = interface.split(symbols, -(-rows // count))
        return parts if all(interface.admits(symbols, each) for each in set(parts)) else [rows]
