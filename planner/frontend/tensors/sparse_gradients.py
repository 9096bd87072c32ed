"""Sparse gradients, which travel and are copied as dense tensors beside the indices of their entries."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from planner import patches
from planner.errors import ConfigError
from planner.program.known_libraries import is_known_library
from planner.program.torch_internals import RAW_SPARSE_ACCESSORS


def _guard_entries(shapes: set[torch.Size]) -> Iterator[patches.Patch]:
    """Refuse a look at the raw entries of gradients of these shapes, and of their copies, which the workers summed."""

    def look(plain: Any, tensor: Tensor) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_globals is vars(patches) or frame.f_globals is globals():
            frame = frame.f_back
        by_the_script = not is_known_library(str(frame.f_globals.get("__name__")))
        if by_the_script and tensor.is_sparse and tensor.shape in shapes and not tensor.is_coalesced():
            raise ConfigError(
                f"`{plain.__name__}()` of a sparse gradient would show an entry for each use of a row, and the workers "
                "have summed those. Call `coalesce()` first, as in `p.grad = p.grad.coalesce()`."
            )
        return plain(tensor)

    for name in RAW_SPARSE_ACCESSORS:
        yield patches.wrap(Tensor, name, look, "tensors", "A sparse gradient from the workers has its entries summed.")


class SparseGradients:
    """What the driver knows of which gradients are sparse."""

    def __init__(self) -> None:
        self.indices: dict[str, Tensor | None] = {}
        """Those of each gradient that was fetched or written since the workers last changed it. None if it is dense."""
        self.made_dense: set[str] = set()
        """The gradients to which the script has given a dense value."""
        self._tensors: dict[str, tuple[Tensor, Tensor]] = {}
        """The sparse tensors on which the script's operators run, each with a copy of what it was last seen to hold."""
        self._shapes: set[torch.Size] = set()
        self.guard = patches.Shared(partial(_guard_entries, self._shapes))

    def as_sparse(self, dense: Tensor, indices: Tensor | None) -> Tensor:
        """The gradient that has these entries, or without any indices the dense one."""
        if indices is None:
            return dense
        values = dense[tuple(indices)]
        gradient = torch.sparse_coo_tensor(indices, values, dense.shape, check_invariants=True, is_coalesced=False)
        self._shapes.add(dense.shape)
        weakref.finalize(gradient, self.guard().release)
        return gradient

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
