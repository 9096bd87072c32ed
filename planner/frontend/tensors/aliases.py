"""Finds the tensors that share memory.

A script may hold a weight's memory through views, `.data` and arrays that it made before planner saw the model. None
of those is registered anywhere, so the use count of the storage is the only sign of them. A user too many, such as an
autograd graph, costs only time: the memory is then kept true though the script never reads it.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

from planner.program.mapped import mapped_files
from planner.program.torch_internals import drop_base, is_fake, owns_memory, storage_id, storage_users, unhandled

K = TypeVar("K")


def _has_memory(tensor: torch.Tensor) -> bool:
    lazy = isinstance(tensor, nn.UninitializedParameter)
    return (
        not lazy and tensor.layout == torch.strided and tensor.numel() > 0 and not (tensor.is_meta or is_fake(tensor))
    )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size()


def overlaps(tensors: Mapping[K, torch.Tensor]) -> Iterator[tuple[K, K]]:
    """The pairs of tensors whose stretches of memory overlap."""
    spans = sorted(((_span(t), name) for name, t in tensors.items() if _has_memory(t)), key=lambda item: item[0])
    reaching: list[tuple[int, K]] = []
    for (start, end), name in spans:
        reaching = [(stop, other) for stop, other in reaching if start < stop]
        yield from ((other, name) for _, other in reaching)
        reaching.append((end, name))


def held(tensors: Mapping[K, torch.Tensor], known: Iterable[torch.Tensor] = ()) -> set[K]:
    """The keys of the tensors whose memory some other tensor has too, apart from the `known` ones.

    Pieces of one vector do not hold each other, unless they overlap.
    """
    with unhandled():
        storages = {key: storage_id(tensor) for key, tensor in tensors.items() if _has_memory(tensor)}
        own = Counter([*storages.values(), *map(storage_id, known)])
        found = {key for key, storage in storages.items() if storage_users(tensors[key]) > own[storage]}
        return found.union(*overlaps({key: tensors[key] for key, storage in storages.items() if own[storage] > 1}))


def borrowed(tensors: Mapping[K, torch.Tensor]) -> set[K]:
    """The keys of the tensors that were made from an array or a buffer, which the script may hold for all we know."""
    with unhandled():
        foreign = {key: tensor for key, tensor in tensors.items() if _has_memory(tensor) and not owns_memory(tensor)}
        return foreign.keys() - mapped_files(foreign)


def aliased(tensors: Mapping[K, torch.Tensor]) -> set[K]:
    """The keys of the script's own tensors whose memory it may also reach in another way."""
    with unhandled():
        for tensor in tensors.values():
            drop_base(tensor)  # That of `torch.arange(n).expand(1, -1)` would count as a user.
    if held(tensors):
        gc.collect()  # What the script has dropped must not count.
    return held(tensors) | borrowed(tensors)
