"""Keeps activations as matrices from one product to the next.

`linear` views a batch as a matrix, multiplies, and views the result as a batch. Autograd takes as long for those views
as for a small product. Here products of one input share the first view, and the second waits until it is needed:

    x ──rows──┬─ linear ── silu ──┐
              └─ linear ───────── mul ── linear ──batch──▶
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from planner.program.steps import Ref, Step

_LINEAR, _RESHAPE = "aten.linear.default", "aten.reshape.default"
_ELEMENTWISE = frozenset(
    {"aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.div.Tensor", "aten.pow.Tensor_Scalar"}
    | {"aten.silu.default", "aten.gelu.default", "aten.relu.default", "aten.tanh.default", "aten.sigmoid.default"}
    | {"aten.to.dtype"}
)


def _leading_sizes(x: Tensor) -> torch.Size | None:
    """The sizes that a value's rows stand for, or None where it is left as it is."""
    return x.shape[:-1] if x.ndim > 2 and x.layout is torch.strided else None


def _as_rows(x: Tensor, leading: torch.Size | None) -> Tensor:
    return x if leading is None else x.flatten(0, -2)


def _as_batch(rows: Tensor, leading: torch.Size | None) -> Tensor:
    return rows if leading is None else rows.view(*leading, rows.shape[1])


def flattened(
    steps: list[Step], kept: Collection[str], written: Collection[str], ranks: Mapping[str, int]
) -> list[Step]:
    """The steps, with the results of products flat unless they are `kept`. `ranks` has each weight's dimensions."""
    made: dict[str, Step] = {}
    leading: dict[str, Ref] = {}
    """For each value that is flat, the one that has its leading sizes."""

    def once(name: str, function: Any, args: list[Any], like: Step) -> Ref:
        if name not in made:  # No node has a name with a space.
            made[name] = Step(name, "", function, args, {}, like.node)
        return Ref(name)

    def whole(argument: Any) -> Any:
        if type(argument) is list:
            return list(map(whole, argument))
        if type(argument) is Ref and argument in leading:
            return once(f"{argument} batch", _as_batch, [argument, leading[argument]], made[argument])
        return argument

    for step in steps:
        reads = step.reads()
        flat = {leading.get(name) for name in reads}
        may_be_flat = step.name not in kept and step.node.grad and step.node.draw is None
        if may_be_flat and _is_product(step, ranks) and (x := step.args[0]) not in written:
            if x in leading:
                leading[step.name] = leading[x]
            else:
                leading[step.name] = sizes = once(f"{x} leading", _leading_sizes, [x], step)
                step = step._replace(args=[once(f"{x} rows", _as_rows, [x, sizes], step), *step.args[1:]])
        elif may_be_flat and step.op in _ELEMENTWISE and len(flat) == 1 and (shared := flat.pop()):
            leading[step.name] = shared
        elif not (leading.keys().isdisjoint(reads) or step.op == _RESHAPE):
            step = step._replace(args=whole(step.args), kwargs={key: whole(each) for key, each in step.kwargs.items()})
        made[step.name] = step
    return list(made.values())


def _is_product(step: Step, ranks: Mapping[str, int]) -> bool:
    """Whether a step is a `linear` of an activation, with a matrix and perhaps a vector."""
    if step.op != _LINEAR or step.kwargs or not step.args or type(step.args[0]) is not Ref or step.args[0] in ranks:
        return False
    return [ranks.get(each, -1) if type(each) is Ref else each for each in step.args[1:]] in ([2], [2, None], [2, 1])
