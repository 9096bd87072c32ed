"""Tensors inside lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Copy a nested value with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map_tensors(function, item) for item in value)
    return value


def outline(value: Any) -> Any:
    """`value` with a tensor of no elements, and the same other sizes, in place of each tensor."""
    return map_tensors(lambda tensor: torch.empty(0, *tensor.shape, dtype=tensor.dtype, device="cpu"), value)
