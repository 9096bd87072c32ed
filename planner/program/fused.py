"""What runs in the place of several operators that models commonly spell out.

A graph has no shapes or dtypes. So each function looks at its tensors, and where its shorter way might give something
else, it runs the operators that it stands for.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Tuple

import torch
from torch import Tensor

from planner.program.bindings import quickest

_SDPA = "aten.scaled_dot_product_attention.default"
_ATTENTION = quickest(_SDPA, torch.ops.aten.scaled_dot_product_attention.default, (), {})
_WIDE = (torch.float32, torch.float64)
HAS_RECENT_KERNELS = torch.__version__ >= "2.9"
"""From then on, a GPU has one kernel for RMSNorm, and a CPU's fused attention takes grouped queries."""


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and value.dtype.is_floating_point


class Scalars(Dict[Tuple[float, torch.dtype], Tensor]):
    """Numbers as tensors of a dtype. A CPU's operator makes one of a Python number at every call, and again in its
    backward, which takes longer than a small kernel. In float32 and float64 it then runs the same kernel."""

    def __missing__(self, key: tuple[float, torch.dtype]) -> Tensor:
        with torch.inference_mode(False):
            made = self[key] = torch.tensor(key[0], dtype=torch.float64, device="cpu").to(key[1])
        return made

    def apply(self, operator: Callable[..., Tensor], x: Any, number: float) -> Tensor:
        """`operator(x, number)`, for arithmetic with a number that is not zero, whose sign a key would lose."""
        if type(x) is Tensor and (dtype := x.dtype) in _WIDE and x.layout is torch.strided:
            return operator(x, self[number, dtype])
        return operator(x, number)

    def rms_normalized(self, x: Tensor, epsilon: float) -> Tensor:
        """`rms_normalized` for a CPU, whose mean is a sum and a division."""
        if type(x) is Tensor and (dtype := x.dtype) in _WIDE and x.layout is torch.strided and x.ndim and epsilon:
            count, least = self[x.shape[-1], dtype], self[epsilon, dtype]
            if x.requires_grad:  # A product's backward would give two gradients to add.
                return x.mul(x.pow(2).sum(-1, True).div(count).add(least).rsqrt())
            return x.mul(x.mul(x).sum(-1, True).div_(count).add_(least).rsqrt_())
        return _rms_as_written(x, epsilon)


def rms_normalized(x: Tensor, epsilon: float) -> Tensor:
    """`x * rsqrt(mean(x ** 2) + epsilon)`, over the last dimension, for which a GPU has one kernel."""
    if _is_plain(x) and x.dtype in _WIDE and x.ndim and x.numel() and x.is_contiguous():
        return torch.rms_norm(x, x.shape[-1:], None, epsilon)
    return _rms_as_written(x, epsilon)


def _rms_as_written(x: Tensor, epsilon: float) -> Tensor:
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


class SharedMask(Dict[torch.dtype, Any]):
    """An attention mask as it is added to scores of a dtype. Attention would convert a boolean one in each layer."""

    def __init__(self, mask: Any) -> None:
        self._mask = mask

    def __missing__(self, dtype: torch.dtype) -> Any:
        mask = self._mask
        if type(mask) is Tensor and mask.dtype is torch.bool and dtype.is_floating_point:
            mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=dtype, device=mask.device))
        self[dtype] = mask
        return mask


def _are_repeats(query: Tensor, key: Tensor, value: Tensor, shapes: list[Any]) -> bool:
    if not (_is_plain(key) and _is_plain(value) and len(shape := key.shape) == query.ndim == 4):
        return False
    (rows, heads, length, width), (query_rows, count, _, _), (wide, flat) = shape, query.shape, shapes[0]
    # The kernel's backward gives each thread whole groups.
    if not (heads >= torch.get_num_threads() and len(wide) == 5 and count == heads * wide[2] and rows == query_rows):
        return False
    alike = shapes[0] == shapes[1] and shape == value.shape
    return alike and wide == [rows, heads, wide[2], length, width] and flat == [rows, count, length, width]


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, shapes: list[Any], *args: Any, **kwargs: Any) -> Tensor:
    """A CPU's attention, for keys and values whose heads are each repeated for a group of queries. It copies neither.

    `shapes` has, for both, what they are expanded to after `unsqueeze(2)`, and what that is reshaped to.
    """
    if args and type(args[0]) is SharedMask:
        args = args[0][query.dtype], *args[1:]
    if _are_repeats(query, key, value, shapes):
        return _ATTENTION(query, key, value, *args, **kwargs, enable_gqa=True)
    key, value = (x.unsqueeze(2).expand(wide).reshape(flat) for x, (wide, flat) in zip((key, value), shapes))
    return _ATTENTION(query, key, value, *args, **kwargs)
