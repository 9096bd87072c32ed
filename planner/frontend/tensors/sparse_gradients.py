"""Sparse gradients, which travel and are copied as dense tensors beside the indices of their entries."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor


def as_sparse(dense: Tensor, indices: Tensor | None) -> Tensor:
    """The gradient that has these entries, or without any indices the dense one."""
    if indices is None:
        return dense
    return torch.sparse_coo_tensor(indices, dense[tuple(indices)], dense.shape, check_invariants=True)


class SparseGradients:
    """What the driver knows of which gradients are sparse."""

    def __init__(self) -> None:
        self.indices: dict[str, Tensor | None] = {}
        """Those of each gradient that was fetched or written since the workers last changed it. None if it is dense."""
        self.made_dense: set[str] = set()
        """The gradients to which the script has given a dense value."""
        self._tensors: dict[str, tuple[Tensor, Tensor]] = {}
        """The sparse tensors on which the script's operators run, each with a copy of what it was last seen to hold."""

    def tensor(self, key: str) -> Tensor | None:
        """The sparse tensor that is a gradient's true value for now, if there is one."""
        return self._tensors[key][0] if key in self._tensors else None

    def keep(self, key: str, gradient: Tensor) -> None:
        """Note a gradient's new value, whose dense copy the caller sees to."""
        self.forget([key])
        self.indices[key] = None
        if gradient.is_sparse:
            self._tensors[key] = gradient, gradient.detach().clone().coalesce()
            self.indices[key] = self._tensors[key][1].indices()
        else:
            self.made_dense.add(key)

    def written(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The sparse tensors that the script has changed since this was last asked."""
        found: dict[str, Tensor] = {}
        for key in self._tensors.keys() & keys if self._tensors else ():
            tensor, before = self._tensors[key]
            now = tensor.detach().coalesce()
            if not (torch.equal(now.indices(), before.indices()) and torch.equal(now.values(), before.values())):
                self.keep(key, found.setdefault(key, tensor))
        return found

    def forget(self, keys: Iterable[str]) -> None:
        """Drop what is known of gradients that are about to change."""
        for key in keys if self.indices else ():
            self.indices.pop(key, None)
            self._tensors.pop(key, None)
