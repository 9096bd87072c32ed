"""Lossy packing of what crosses a cut, for plans that ask for it. It looks at values, and so runs on the host."""

from __future__ import annotations

from typing import Any, Dict, Tuple

import torch

from planner.protocol.wire import dense
from planner.spec.compression import BLOCK, Compression, packed_bytes

Packed = Tuple[Dict[str, Any], Dict[str, Any]]
"""The values that travel as they are, and the packed ones."""

_MASK_SIZE = 1e4
"""Attention masks add this much or more. Rounding would drown the values beside them, or make them infinite."""


def pack(values: dict[str, Any], how: Compression, *, gradients: bool) -> Packed:
    """Compress the large floating-point tensors that bear rounding, and leave the other values as they are."""
    limit = torch.finfo(torch.bfloat16).max if gradients else _MASK_SIZE
    large = ((name, dense(value)) for name, value in values.items() if _shrinks(value, how))
    packed = {name: _pack(tensor, how) for name, tensor in large if _bears_rounding(tensor, limit)}
    return {name: value for name, value in values.items() if name not in packed}, packed


def unpack(message: Packed) -> dict[str, Any]:
    """The values that `pack` was given, up to rounding."""
    exact, packed = message
    return {**exact, **{name: _unpack(parts) for name, parts in packed.items()}}


def _shrinks(value: Any, how: Compression) -> bool:
    if not (torch.is_tensor(value) and value.is_floating_point() and value.numel() >= BLOCK):
        return False
    return packed_bytes(how, value.numel()) < value.nbytes


def _bears_rounding(tensor: torch.Tensor, limit: float) -> bool:
    flat = tensor.as_strided([tensor.numel()], [1])
    # A NaN fails the comparison too.
    return all(abs(float(end)) < limit for end in torch.aminmax(flat)) and not _counts(flat)


def _counts(flat: torch.Tensor) -> bool:
    """Whether these are whole numbers, such as positions. A sample settles it for nearly all that are not."""
    return not any(part.frac().any() for part in (flat[:: len(flat) // BLOCK], flat))


def _pack(tensor: torch.Tensor, how: Compression) -> tuple[Any, ...]:
    layout = tensor.dtype, list(tensor.shape), list(tensor.stride())
    flat = tensor.as_strided([tensor.numel()], [1])
    if how == "bf16":
        return *layout, flat.bfloat16(), None
    blocks = flat.new_zeros(-(-len(flat) // BLOCK), BLOCK, dtype=torch.float32)
    blocks.view(-1)[: len(flat)] = flat
    largest = torch.maximum(blocks.amax(1, keepdim=True), -blocks.amin(1, keepdim=True))
    scales = (largest / 127).clamp_min_(torch.finfo(torch.float32).tiny)
    return *layout, blocks.div_(scales).round_().to(torch.int8), scales


def _unpack(parts: tuple[Any, ...]) -> torch.Tensor:
    dtype, shape, strides, numbers, scales = parts
    flat = numbers if scales is None else numbers * scales
    return flat.to(dtype).as_strided(shape, strides)
