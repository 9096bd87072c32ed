"""Keeps the comparison of a large model within the driver's memory and patience.

Its inputs are shortened, each gradient is condensed as soon as it is made, and what the backward needs waits on the
disk. So the driver holds about one layer's values at a time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from planner.capture import tree
from planner.capture.branches import steered
from planner.capture.call import ModuleCall, untouched
from planner.capture.cuts import Chain
from planner.capture.divide import lowest_precision
from planner.capture.memory import free_bytes, size_bytes
from planner.program.batch import PrePostGraph
from planner.program.compare import NoRandomness
from planner.program.mapped import MappedMemory
from planner.program.torch_internals import storage_id
from planner.program.widening import HALF, unrounded
from planner.spec.folders import cache_folder

SAMPLE_ROWS = (3, 4)
_LENGTHS = (8, 64)
_PLACES = (1, 0, 0.5)
_QUICK_WEIGHT_BYTES = 2**30
_WORTH_A_FILE_BYTES = 2**18


def _widening(chain: Chain) -> int:
    """The factor by which values grow when they have a copy in float32 beside them."""
    return 3 if lowest_precision(chain.trace) in HALF else 1


def _activation_bytes(chain: Chain, symbols: dict[str, int]) -> int:
    one_row = chain.division.program.interface.with_rows(symbols, 1)
    return _widening(chain) * max(SAMPLE_ROWS) * sum(chain.trace.values[n.name].nbytes(one_row) for n in chain.nodes)


def shortened(call: ModuleCall, chain: Chain, symbols: dict[str, int]) -> tuple[ModuleCall, dict[str, int]]:
    """The call to compare on, with its symbols: for a large one, the ends, starts or middles of its rows.

    They must take the same branches. Padding, or a prompt without labels, will not do: its loss is NaN or 0, and any
    capture would agree with that.
    """
    interface, weights = chain.division.program.interface, call.weights
    quick = size_bytes(weights.values()) <= _QUICK_WEIGHT_BYTES
    if quick and _activation_bytes(chain, symbols) <= free_bytes(call.device) / 4:
        return call, symbols
    for length in _LENGTHS:
        short = dict(symbols)
        for size in {size for name, size in symbols.items() if name not in interface.batch_symbols and size > length}:
            alike = {name: length for name in symbols if symbols[name] == size and name not in interface.batch_symbols}
            short |= {} if interface.broken_guard(short | alike) else alike
        for place in () if short == symbols else _PLACES:
            if _is_telling(sample := _window(call, chain, short, place), chain, short):
                return sample, short
    return call, symbols


def _window(call: ModuleCall, chain: Chain, symbols: dict[str, int], place: float) -> ModuleCall:
    """The call at these smaller sizes. `place` is the share of what is left out that lies before each window."""
    tensors = []
    for tensor, shape in zip(call.tensors, chain.division.program.interface.shapes, strict=True):
        part = tensor.detach()
        for dim, size in enumerate(shape):
            if isinstance(size, str):
                part = part.narrow(dim, int(place * (part.shape[dim] - symbols[size])), symbols[size])
        tensors.append(part.clone().requires_grad_(tensor.requires_grad))
    return replace(call, tensors=tensors)


def _is_telling(call: ModuleCall, chain: Chain, symbols: dict[str, int]) -> bool:
    """Whether the first rows, which are those that are compared, run and have something to compare."""
    program = chain.division.program
    rows, pre_post = program.interface.rows(symbols), PrePostGraph(program, chain.trace.constants, call.device)
    for count in (*(n for n in SAMPLE_ROWS if n < rows and program.interface.admits(symbols, n)), rows):
        sizes = program.interface.with_rows(symbols, count)
        tensors = _window(call, chain, sizes, 0).tensors
        try:
            if pre_post.start(tensors, sizes, call.weights.__getitem__) is None:
                continue
            with untouched(call), torch.no_grad(), NoRandomness(), steered(chain.trace.branches, []):
                outputs = tree.flatten(call.run([tensor.detach().clone() for tensor in tensors]))[0]
        except (RuntimeError, IndexError, ValueError):
            continue
        has_loss = program.loss is None or bool(outputs[program.outputs.index(program.loss)])
        return has_loss and not any(output.isnan().any() for output in outputs if torch.is_tensor(output))
    return False


@contextlib.contextmanager
def saving_within_memory(call: ModuleCall, chain: Chain, symbols: dict[str, int]) -> Iterator[None]:
    """A context in which what autograd saves goes to the disk, if it might not fit."""
    weights = call.weights.values()
    if _activation_bytes(chain, symbols) + _widening(chain) * size_bytes(weights) <= free_bytes(call.device) / 2:
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(_Spill(weights).pack, lambda packed: packed[0].to(*packed[1:])):
        yield


class _Spill:
    def __init__(self, weights: Collection[torch.Tensor]) -> None:
        self._weights, self._memory = set(map(storage_id, weights)), MappedMemory(cache_folder("spill"))

    def pack(self, tensor: torch.Tensor) -> tuple[Any, torch.device, torch.dtype]:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if plain and tensor.nbytes >= _WORTH_A_FILE_BYTES and storage_id(tensor) not in self._weights:
            return self._memory.store(unrounded(tensor)), tensor.device, tensor.dtype
        return tensor if tensor.is_leaf else tensor.detach(), tensor.device, tensor.dtype
