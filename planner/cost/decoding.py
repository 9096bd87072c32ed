"""Into how many micro-batches to split a call that fills a cache, as each token of `generate()` does.

No profile has such a call. A stage is taken to cost a fixed time, in which it reads its weights and starts its
operators, and a time for each position. Each micro-batch pays the fixed time again, so a few rows are quickest whole.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from planner.spec.plan import Plan


class _FixedCost(NamedTuple):
    """Assumptions for a type of device."""

    positions: int
    """Reading a weight takes as long as multiplying it with so many positions."""
    products: float
    """Starting an operator takes as long as so many multiplications."""


_CPU, _GPU = _FixedCost(16, 2e5), _FixedCost(256, 2.5e8)
_MESSAGE = 100
"""A message between two stages takes as long as starting so many operators."""
_LEAST_GAIN = 1.05


def microbatches(plan: Plan, rows: int, positions: int, *, operators: int, weights: int, on_gpus: bool) -> int:
    """The quickest number of micro-batches for a call with so many positions in all its rows together.

    Its program has so many `operators`, and so many numbers in its `weights`.
    """
    times = [cost.forward_s for cost in plan.predicted.stages] or [len(range(*each.layers)) for each in plan.stages]
    busy: Counter[str] = Counter()
    for stage, seconds in zip(plan.stages, times, strict=False):
        busy[stage.devices[0]] += seconds  # type: ignore[assignment]
    depth = sum(busy.values()) / (max(busy.values()) or 1)
    cost = _GPU if on_gpus else _CPU
    fixed = cost.positions + cost.products * (operators + _MESSAGE * len(plan.stages)) / max(weights, 1)

    def time(count: int) -> float:
        return (max(depth, 1) + count - 1) * (fixed + positions / count) * (_LEAST_GAIN if count > 1 else 1)

    return min(range(1, min(rows, 4 * len(busy)) + 1), key=time)
