"""The operators that a stage of merged calls has beside those of its model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from planner.program.head import wide

STACK, CROSS_ENTROPY = "python.stack_calls", "python.stacked_cross_entropy"


def stack_calls(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors, and keep the order of their dimensions in memory. A random mask is drawn in that order."""
    first = tensors[0]
    if first.is_contiguous():
        return torch.stack(list(tensors))
    order = sorted(range(first.dim()), key=torch.empty_like(first, device="meta").stride, reverse=True)
    stacked = torch.stack([tensor.permute(order) for tensor in tensors])
    return stacked.permute(0, *(order.index(dim) + 1 for dim in range(first.dim())))


def stacked_cross_entropy(logits: Tensor, labels: Tensor, ignored: int, mean: bool) -> Tensor:
    """Each call's own mean or sum, of `[calls, positions, words]`, with no copy of the logits or of their gradient."""
    each = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=ignored, reduction="none"
    )
    total = each.view(labels.shape).sum(1, dtype=wide(each.dtype))
    return (total / (labels != ignored).sum(1) if mean else total).to(each.dtype)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "stack_calls": stack_calls,
    "stacked_cross_entropy": stacked_cross_entropy,
}
