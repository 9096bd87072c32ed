"""The ways to shrink activations and their gradients on a link."""

from __future__ import annotations

from typing import Literal

Compression = Literal["bf16", "int8"]

BLOCK = 128
"""Under `int8`, so many neighbours share one scale."""


def packed_bytes(how: Compression, floats: float) -> float:
    """The bytes that so many numbers take once compressed, scales included."""
    return floats * (2 if how == "bf16" else 1 + 4 / BLOCK)
