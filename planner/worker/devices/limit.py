"""The `memory` that the cluster declares for a worker, and a way to hold a CPU's trial to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from planner.program import torch_internals
from planner.program.nested import map_tensors


class MemoryLimit:
    """What the jobs of one worker may take together. Where they declare several figures, the largest counts."""

    def __init__(self) -> None:
        self.declared: dict[str, float] = {}
        """The memory that each job has declared."""
        self.holders: list[Callable[[], int]] = []
        """Each counts the bytes that a job keeps between its calls."""
        self.own_bytes: int | None = None
        """What a GPU's allocator had reserved before the first job, for cuBLAS."""
        self.enforced_bytes = math.inf

    @property
    def nbytes(self) -> float:
        return max(self.declared.values(), default=math.inf)

    def held_bytes(self) -> int:
        """What all jobs keep between their calls."""
        return sum(count() for count in self.holders)


class Ceiling(torch_internals.TorchDispatchMode):
    """Raises `MemoryError` in place of an operator whose outputs would not fit, as a GPU's allocator does."""

    def __init__(self, used_bytes: Callable[[], int], room_bytes: float) -> None:
        super().__init__()
        self._used_bytes, self._most_bytes = used_bytes, used_bytes() + room_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._used_bytes() + _new_bytes(func, args, kwargs or {}) > self._most_bytes:
            raise MemoryError(f"{func} would take the worker beyond its `memory`.")
        return func(*args, **(kwargs or {}))


def _new_bytes(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """The bytes of an operator's outputs. Where shapes do not tell, they are counted once they exist."""

    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    schema = torch_internals.schema(func)
    sizes: list[int] = []
    if any(output.alias_info for output in schema.returns):
        return 0
    elsewhere = {"device": "meta"} if any(each.name == "device" for each in schema.arguments) else {}
    try:
        outputs = func(*map_tensors(hollow, args), **{**map_tensors(hollow, kwargs), **elsewhere})
        map_tensors(lambda tensor: sizes.append(tensor.nbytes), outputs)
    except Exception:
        return 0
    return sum(sizes)
