"""Keeps what a forward computes in the script's process off its GPU, whose memory belongs to a worker."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from planner.frontend.tensors.host_backed import show
from planner.program.torch_internals import leaves, storage_users


class OffTheCard(TorchFunctionMode):
    """Moves each new tensor from the GPU to the host at once. It still reports the GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) is not Tensor or not (result.is_cuda and result.dim() and result.layout == torch.strided):
            return result
        is_old = getattr(func, "__name__", "") == "__get__" or any(result is each for each in leaves((args, kwargs)))
        if is_old or storage_users(result) > 1:
            return result
        moved = result.detach().cpu().requires_grad_() if result.is_leaf and result.requires_grad else result.cpu()
        return show(moved, result.device)
