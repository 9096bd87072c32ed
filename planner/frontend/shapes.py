"""Binds a call's shapes to a capture's symbols, in a time that a cache of many tensors can afford at every token."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import torch

from planner.program.model import Interface
from planner.program.sizes import evaluator


class ShapeBinder:
    """Does what `Interface.bind` does, for tensors that are known to have the right numbers of dimensions."""

    def __init__(self, interface: Interface) -> None:
        dimensions = list(chain.from_iterable(interface.shapes))
        self._symbols = [each for each in dimensions if isinstance(each, str)]
        self._fixed = [each for each in dimensions if not isinstance(each, str)]
        self._free_at = [at for at, each in enumerate(dimensions) if isinstance(each, str)]
        self._fixed_at = [at for at, each in enumerate(dimensions) if not isinstance(each, str)]
        self._guards = evaluator(guard.condition for guard in interface.guards)

    def bind(self, tensors: Sequence[torch.Tensor]) -> dict[str, int] | None:
        """The symbols' values, or None where the capture is not valid for these tensors."""
        size_at = [size for tensor in tensors for size in tensor.shape].__getitem__
        free = list(map(size_at, self._free_at))
        if list(map(size_at, self._fixed_at)) != self._fixed or min(free, default=2) < 2:
            return None
        symbols = dict(zip(self._symbols, free, strict=True))
        try:
            return symbols if all(self._guards(symbols)) else None
        except (ArithmeticError, ValueError):
            return None
