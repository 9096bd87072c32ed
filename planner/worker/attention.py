"""Attention on a GPU with one copy of its mask, which for a long row is the largest tensor of all."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

ATTENTION = "aten.scaled_dot_product_attention.default"
_ALIGNMENT = 16


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    """`scaled_dot_product_attention`. That makes a mask of truth values into one to add, and then copies it to rows
    that its fused kernel can read. Here it is made with such rows at once."""
    keeps_dtype = query.dtype.itemsize == 2 or not torch.is_autocast_enabled()
    if attn_mask is not None and attn_mask.dtype == torch.bool and attn_mask.dim() > 1 and keeps_dtype:
        *rows, length = attn_mask.shape
        if length == key.shape[-2] and length % _ALIGNMENT:
            padded = query.new_full([*rows, length + -length % _ALIGNMENT], -math.inf)
            attn_mask = padded[..., :length].masked_fill_(attn_mask, 0)
    return torch.ops.aten.scaled_dot_product_attention.default(query, key, value, attn_mask, *args, **kwargs)
