"""Translates between the model's weights and the shards in which a plan has some of them.

All above the `Driver`, the journal included, knows only whole weights. To a worker, a shard is a weight like any other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from planner.errors import ConfigError
from planner.program.optimizers import is_elementwise
from planner.protocol.job_messages import StepOptimizer, WeightParts
from planner.spec.profile import GraphRewrite


class Shards:
    """The shards of one plan."""

    def __init__(self, form: GraphRewrite) -> None:
        self._rows = {key: form.shards(key) for key in form.split}
        self._owners = {shard: key for key, shards in self._rows.items() for shard in shards}

    def of(self, keys: Iterable[str]) -> list[str]:
        """The keys that the workers have for these weights."""
        return [shard for key in keys for shard in self._rows.get(key, [key])] if self._rows else list(keys)

    def wholes(self, keys: Iterable[str]) -> list[str]:
        """The weights to which these keys of the workers belong."""
        return list(dict.fromkeys(self._owners.get(key, key) for key in keys))

    def cut(self, entries: Mapping[str, WeightParts]) -> dict[str, WeightParts]:
        """Entries for the workers."""
        cut: dict[str, WeightParts] = {}
        for key, entry in entries.items():
            shards = self._rows.get(key, {})
            count = max((rows.stop for rows in shards.values()), default=0)
            cut |= {shard: _part(key, entry, rows, count) for shard, rows in shards.items()} or {key: entry}
        return cut

    def joined(self, entries: Mapping[str, WeightParts], dim: int = 0) -> dict[str, WeightParts]:
        """Undo `cut`. Outlines are joined along their dimension 1."""
        return {
            key: _joined([entries[shard] for shard in self._rows[key]], dim) if key in self._rows else entries[key]
            for key in self.wholes(entries)
        }

    def norms(self, order: float, norms: Mapping[str, float]) -> dict[str, float]:
        """The norms of whole gradients, from those that the workers give."""

        def norm(key: str) -> float:
            parts = torch.tensor([norms[shard] for shard in self._rows[key]], dtype=torch.float64, device="cpu")
            return float(torch.linalg.vector_norm(parts, order or 1))  # Order 0 counts.

        return {key: norm(key) if key in self._rows else norms[key] for key in self.wholes(norms)}

    def step(self, step: StepOptimizer) -> StepOptimizer:
        """An optimizer's step for the workers."""
        groups = step.optimizer["groups"]
        if not (split := [key for group in groups for key in group["params"] if key in self._rows]):
            return step
        if not is_elementwise(step.optimizer):
            raise _needs_whole(split[0])
        return replace(
            step, optimizer=step.optimizer | {"groups": [g | {"params": self.of(g["params"])} for g in groups]}
        )


def _needs_whole(key: str) -> ConfigError:
    return ConfigError(
        f"The plan has {key} in shards, but its optimizer does not treat each row by itself. Pass `split=False`, or "
        '`step_on="driver"`.'
    )


def _part(key: str, value: Any, rows: slice, count: int) -> Any:
    if isinstance(value, dict):
        return {name: _part(key, each, rows, count) for name, each in value.items()}
    if torch.is_tensor(value) and value.dim() == 2 and len(value) == count:
        return value[rows]
    if isinstance(value, (list, tuple)) or (torch.is_tensor(value) and value.dim()):
        raise _needs_whole(key)
    return value


def _joined(parts: Sequence[Any], dim: int) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts], dim) for name in first}
    return torch.cat(list(parts), dim) if torch.is_tensor(first) and first.dim() > dim else first
