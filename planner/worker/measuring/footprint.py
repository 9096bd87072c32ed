"""Measures the memory that a layer takes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from planner.program.nested import map_tensors
from planner.program.torch_internals import TorchDispatchMode
from planner.program.weight_gradients import WeightGradients
from planner.worker.devices import Device
from planner.worker.measuring.trial import Trial


def storages(value: Any) -> dict[int, int]:
    """The bytes of each storage under a value's tensors, by address."""
    found: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided:
            found[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    map_tensors(note, value)
    return found


class _Allocations(TorchDispatchMode):
    """The peak of the bytes that operators return. Of what kernels use inside, it knows only `_scratch_bytes`."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, tuple[int, list[weakref.ref[torch.Tensor]]]] = {}
        self.peak_bytes = 0
        self.fused_attention = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._live = {at: entry for at, entry in self._live.items() if any(ref() is not None for ref in entry[1])}
        result, known = func(*args, **(kwargs or {})), storages(args)
        self.fused_attention |= "_scaled_dot_product_" in (name := func.__name__) and "math" not in name

        def note(tensor: torch.Tensor) -> None:
            for address, nbytes in storages(tensor).items():
                if address in self._live or address not in known:
                    self._live.setdefault(address, (nbytes, []))[1].append(weakref.ref(tensor))

        map_tensors(note, result)
        live_bytes = sum(nbytes for nbytes, _ in self._live.values())
        self.peak_bytes = max(self.peak_bytes, live_bytes + _scratch_bytes(func, args))
        return result


def _scratch_bytes(func: Any, args: Any) -> int:
    """A CPU's convolution copies its input and its weight into a layout of its own."""
    first = {torch.ops.aten.convolution.default: 0, torch.ops.aten.convolution_backward.default: 1}.get(func)
    return 0 if first is None else sum(tensor.nbytes for tensor in args[first : first + 2])


def _total(storages: Mapping[int, int], among: Iterable[int]) -> int:
    return sum(storages.get(address, 0) for address in among)


def layer_bytes(trial: Trial, device: Device) -> dict[str, int]:
    """Measure what a layer saves and needs, in one run as it runs from a step's second micro-batch on."""
    saved: dict[int, int] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.update(storages(tensor))
        return tensor.detach()

    for operator in trial.loaded.separable:
        weight = trial.weights[operator.weight]
        if weight.requires_grad and trial.train and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    device.take_peak_bytes()
    before_bytes = device.used_bytes()
    with _Allocations() as allocations:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            apart = WeightGradients(trial.loaded.separable, defers=False, least_flops=device.least_apart_flops)
            outputs, activation = trial.forward(apart)
        received = storages([trial.inputs[name] for name in trial.loaded.stage.receives])
        made = storages(outputs).keys() - received.keys()
        del outputs
        trial.loaded.backward(activation, trial.seeds(activation))
    counted_bytes = device.take_peak_bytes()
    peak_bytes = allocations.peak_bytes if counted_bytes is None else counted_bytes - before_bytes
    shared = storages([trial.weights, [trial.inputs[name] for name in trial.loaded.stage.feeds]])
    saved_bytes = _total(saved, saved.keys() - shared.keys())
    return {
        "saved_bytes": saved_bytes,
        "fused_attention": allocations.fused_attention,
        "saved_input_bytes": _total(saved, received),
        "saved_output_bytes": _total(saved, made),
        # A weight's new gradient counts, unless it is added in place: it stands beside the sum so far.
        "temporary_bytes": max(peak_bytes - saved_bytes + _total(saved, received), 0),
    }
