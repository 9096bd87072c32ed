"""Counts each layer's arithmetic and memory traffic, on tensors without data."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from planner.profiling.layers import Layers
from planner.profiling.profiler import ProfileTarget
from planner.program.nested import map_tensors
from planner.program.operators import anything
from planner.program.torch_internals import TorchDispatchMode
from planner.worker.measuring.trial import Trial

_META = torch.device("meta")


class _Counter(TorchDispatchMode):
    flops = moved_bytes = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        if not func.is_view and "view" not in func.__name__ and "empty" not in func.__name__:
            # A lookup reads only the rows that it returns.
            looked_up = func.overloadpacket in (torch.ops.aten.embedding, torch.ops.aten.index)
            map_tensors(self._add, [result if looked_up else args, result])
        return result

    def _add(self, tensor: torch.Tensor) -> None:
        self.moved_bytes += tensor.numel() * tensor.element_size()


def count_work(target: ProfileTarget, layers: Layers, microbatch_size: int) -> list[tuple[float, float, float, float]]:
    """For each layer: FLOPs and bytes of the forward, then of the backward."""
    size = min(microbatch_size, target.rows)
    batch, own = target.batch(layers, size), layers.program.interface.with_rows(target.captured.symbols, size)
    counted: dict[str, tuple[float, float, float, float]] = {}
    work = []
    for index in range(len(layers.program.stages)):
        key, make_request = layers.trial(index, batch, own, target.read, train=target.optimizer is not None)
        if key not in counted:
            trial = Trial(make_request(), _META, anything)
            with _Counter() as forward:
                _, activation = trial.forward()
            seeds = trial.seeds(activation)
            with _Counter() as backward:
                trial.loaded.backward(activation, seeds)
            counted[key] = forward.flops, forward.moved_bytes, backward.flops, backward.moved_bytes
        work.append(counted[key])
    return work
