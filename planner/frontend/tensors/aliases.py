"""Finds the tensors that share memory."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

from planner.frontend.tensors.host_backed import own_class
from planner.program.torch_internals import is_fake, storage_users, view_base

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


def _has_unnamed_base(tensor: torch.Tensor) -> bool:
    """Whether it is a view of a tensor that nothing else refers to, as `torch.arange(n).expand(1, -1)` is."""
    if view_base(tensor) is None:
        return False
    probe = torch.empty(1).view(1, 1)
    return sys.getrefcount(view_base(tensor)) <= sys.getrefcount(view_base(probe))


def aliased(tensors: Mapping[K, torch.Tensor]) -> set[K]:
    """Those whose memory the script can also reach through another tensor, or an array made from one.

    What an autograd graph alone holds does not count, since torch refuses to use that once it has changed.
    """
    shared = {k: t for k, t in tensors.items() if _has_memory(t) and storage_users(t) > 1 + _has_unnamed_base(t)}
    if not shared:
        return set()
    gc.collect()
    holders: dict[int, list[torch.Tensor]] = defaultdict(list)
    for item in gc.get_objects():
        if own_class(item) in (torch.Tensor, nn.Parameter):
            with contextlib.suppress(RuntimeError):  # Some have no storage.
                holders[item.untyped_storage().data_ptr()].append(item)
    return {
        name
        for name, tensor in shared.items()
        if any(
            other is not tensor and any(overlaps({0: tensor, 1: other}))
            for other in holders[tensor.untyped_storage().data_ptr()]
        )
    }
