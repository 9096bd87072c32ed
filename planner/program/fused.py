"""What runs in the place of several operators that models commonly spell out.

A graph has no shapes or dtypes. So each function looks at its tensors, and where its shorter way might give something
else, it runs the operators that it stands for.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_WIDE = (torch.float32, torch.float64)
HAS_RECENT_KERNELS = torch.__version__ >= "2.9"
"""From then on, a GPU has one kernel for RMSNorm, and a CPU's fused attention takes grouped queries."""


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and value.dtype.is_floating_point


def rms_normalized(x: Tensor, epsilon: float) -> Tensor:
    """`x * rsqrt(mean(x ** 2) + epsilon)`, over the last dimension, for which a GPU has one kernel."""
    if _is_plain(x) and x.dtype in _WIDE and x.ndim and x.numel() and x.is_contiguous():
        return torch.rms_norm(x, x.shape[-1:], None, epsilon)
    return x.mul(x.pow(2).mean([-1], True).add(epsilon).rsqrt())


def _first_negated(table: Tensor, count: int) -> Tensor:
    return torch.cat([table.narrow(-1, 0, count).neg(), table.narrow(-1, count, count)], -1)


def signed_table(table: Any, half: int) -> tuple[Any, bool]:
    """A factor for `rotated_times`: the table with its first half negated if it has two such halves, and whether so."""
    if _is_plain(table) and table.ndim and table.shape[-1] == 2 * half:
        return _first_negated(table, half), True
    return table, False


def rotated_times(x: Tensor, dim: int, half: int, factor: tuple[Any, bool]) -> Tensor:
    """`cat([-x[half:], x[:half]], -1) * table`, as in rotary positions, with the slices taken along `dim`.

    With the signs in the table that is a roll, whose backward fills no tensors with zeros.
    """
    table, signed = factor
    if signed:
        if _is_plain(x) and dim in (-1, x.ndim - 1) and x.shape[-1] == 2 * half and x.stride(-1) == 1:
            return x.roll(half, -1).mul(table)
        table = _first_negated(table, half)
    cut = torch.ops.aten.slice.Tensor
    return torch.cat([cut(x, dim, half).neg(), cut(x, dim, 0, half)], -1).mul(table)


def _is_repeat(query: Tensor, x: Tensor, wide: list[int], flat: list[int]) -> bool:
    if not (_is_plain(x) and x.ndim == query.ndim == 4 and len(wide) == 5):
        return False
    rows, heads, length, width = x.shape
    count = query.shape[1]
    # The kernel's backward gives each thread whole groups.
    fits = heads >= torch.get_num_threads() and count == heads * wide[2] and rows == query.shape[0]
    return fits and wide == [rows, heads, wide[2], length, width] and flat == [rows, count, length, width]


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, shapes: list[Any], *args: Any, **kwargs: Any) -> Tensor:
    """A CPU's attention, for keys and values whose heads are each repeated for a group of queries. It copies neither.

    `shapes` has, for both, what they are expanded to after `unsqueeze(2)`, and what that is reshaped to.
    """
    of_key, of_value = shapes
    if _is_repeat(query, key, *of_key) and _is_repeat(query, value, *of_value) and key.shape == value.shape:
        return _ATTENTION(query, key, value, *args, **kwargs, enable_gqa=True)
    key, value = (x.unsqueeze(2).expand(wide).reshape(flat) for x, (wide, flat) in zip((key, value), shapes))
    return _ATTENTION(query, key, value, *args, **kwargs)
