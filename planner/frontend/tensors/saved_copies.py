"""Keeps an autograd graph from holding, on a GPU, the copies that one operator was given there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from planner.program.torch_internals import storage_id, unhandled


def saving_on_the_host(
    originals: Sequence[Tensor], copies: Mapping[int, Tensor], own: Sequence[Tensor]
) -> AbstractContextManager[Any]:
    """A context in which a backward gets each of the `copies` anew from its original, whose id is its key.

    What else is saved, such as autocast's cast of a copy, waits on the host too; all but the script's `own` tensors.
    """
    if not torch.is_grad_enabled() or any(each.layout != torch.strided for each in (*originals, *own)):
        return nullcontext()
    sources = {storage_id(copies[id(each)]): each.detach() for each in originals}
    on_card = set(map(storage_id, own))

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        device, layout = tensor.device, (tensor.shape, tensor.stride(), tensor.storage_offset())
        with unhandled():
            if (source := sources.get(storage_id(tensor))) is not None and source.dtype == tensor.dtype:
                return lambda: source.to(device).as_strided(*layout)
            kept = tensor.detach() if storage_id(tensor) in on_card else tensor.detach().cpu()
        return lambda: kept.to(device)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
