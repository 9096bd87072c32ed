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
from planner.capture.call import Call, untouched, weights_of
from planner.capture.cuts import Chain
from planner.capture.memory import free_bytes, size_bytes
from planner.program.batch import Ends
from planner.program.compare import NoRandomness
from planner.program.mapped import MappedMemory
from planner.program.torch_internals import storage_id
from planner.spec.folders import cache_folder

SAMPLE_ROWS = (3, 4)
_LENGTHS = (8, 64)
_QUICK_WEIGHT_BYTES = 2**30
_WORTH_A_FILE_BYTES = 2**18


def _activation_bytes(chain: Chain, symbols: dict[str, int]) -> int:
    one_row = chain.division.program.interface.with_rows(symbols, 1)
    return max(SAMPLE_ROWS) * sum(chain.trace.values[node.name].nbytes(one_row) for node in chain.nodes)


def shortened(call: Call, chain: Chain, symbols: dict[str, int]) -> tuple[Call, dict[str, int]]:
    """The call to compare on, with its symbols: for a large one, the ends or the starts of its rows.

    They must take the same branches, and give finite outputs, which padding or a prompt without labels may not.
    """
    interface, weights = chain.division.program.interface, weights_of(call.model)
    quick = size_bytes(weights.values()) <= _QUICK_WEIGHT_BYTES
    if quick and _activation_bytes(chain, symbols) <= free_bytes(call.device) / 4:
        return call, symbols
    for length in _LENGTHS:
        short = dict(symbols)
        for size in {size for name, size in symbols.items() if name not in interface.batch_symbols and size > length}:
            alike = {name: length for name in symbols if symbols[name] == size and name not in interface.batch_symbols}
            short |= {} if interface.broken_guard(short | alike) else alike
        for from_end in () if short == symbols else (True, False):
            tensors = []
            for tensor, shape in zip(call.tensors, interface.shapes, strict=True):
                sizes = [short[size] if isinstance(size, str) else size for size in shape]
                part = tensor.detach()[tuple(slice(-n, None) if from_end else slice(n) for n in sizes)]
                tensors.append(part.clone().requires_grad_(tensor.requires_grad))
            if _runs(sample := replace(call, tensors=tensors), chain, short):
                return sample, short
    return call, symbols


def _runs(call: Call, chain: Chain, symbols: dict[str, int]) -> bool:
    ends = Ends(chain.division.program, chain.trace.constants, call.device)
    try:
        if ends.start(call.tensors, symbols, weights_of(call.model).__getitem__) is None:
            return False
        with untouched(call), torch.no_grad(), NoRandomness(), steered(chain.trace.branches, []):
            outputs = tree.flatten(call.run([tensor.detach().clone() for tensor in call.tensors]))[0]
    except (RuntimeError, IndexError, ValueError):
        return False
    return not any(output.isnan().any() for output in outputs if torch.is_tensor(output))


@contextlib.contextmanager
def saving_within_memory(call: Call, chain: Chain, symbols: dict[str, int]) -> Iterator[None]:
    """A context in which what autograd saves goes to the disk, if it might not fit."""
    weights = weights_of(call.model).values()
    if _activation_bytes(chain, symbols) + size_bytes(weights) <= free_bytes(call.device) / 2:
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(_Spill(weights).pack, lambda packed: packed[0].to(packed[1])):
        yield


class _Spill:
    def __init__(self, weights: Collection[torch.Tensor]) -> None:
        self._weights, self._memory = set(map(storage_id, weights)), MappedMemory(cache_folder("spill"))

    def pack(self, tensor: torch.Tensor) -> tuple[Any, torch.device]:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if plain and tensor.nbytes >= _WORTH_A_FILE_BYTES and storage_id(tensor) not in self._weights:
            return self._memory.store(tensor), tensor.device
        return tensor if tensor.is_leaf else tensor.detach(), tensor.device
