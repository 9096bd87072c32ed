"""Finds a model's loss, and the reductions over a batch that can be put together from those over its micro-batches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from planner.capture.trace import Trace, Value
from planner.program.graph import Node, ref, references
from planner.program.operators import base_name, named_arguments, with_argument

_MEAN, _SUM = 1, 2
_BY_LABEL = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"})
_ELEMENTWISE = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"}
    | {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
)


def reduction_of(node: Node, trace: Trace) -> Literal["sum", "mean"] | None:
    """How a reduction over the batch merges. A mean can go by rows only where each row counts the same."""
    reduction = named_arguments(node).get("reduction")
    if base_name(node) in ("sum", "nansum", "count_nonzero") or reduction == _SUM or _counts(node, trace):
        return "sum"
    if (base_name(node) == "mean" or reduction == _MEAN) and not any(trace.values[name].ragged for name in node.reads):
        return "mean"
    return None


def _counts(node: Node, trace: Trace) -> bool:
    """Whether a node adds its rows into fixed bins that start at zero, as a router counts the tokens of each expert."""
    name, named = base_name(node).rstrip("_"), named_arguments(node)
    if name == "histc":  # Equal bounds stand for those of the data.
        return not any(references([named["min"], named["max"]])) and named["min"] != named["max"]
    if name not in ("scatter_add", "index_add") or (bins := trace.by_name.get(named["self"]["ref"])) is None:
        return False
    readers = [other for other in trace.nodes if bins.name in other.reads]
    return base_name(bins) in ("zeros", "new_zeros", "zeros_like") and readers == [node]


def additive_losses(trace: Trace) -> Trace:
    """Write each mean whose rows count unequally as a sum over a count, and each `any` and `all` as a count.

    The count comes from the loss's own target, after whatever shifting or masking the model applies to the labels.
    """
    nodes: list[Node] = []
    values = dict(trace.values)

    def add(like: Node, suffix: str, op: str, args: list[Any], value: Value) -> dict[str, str]:
        name = f"{like.name}_{suffix}_"
        nodes.append(Node(name=name, op=f"aten.{op}", args=tuple(args), module=like.module, grad=like.grad))
        values[name] = replace(value, storages=frozenset(), source=values[like.name].source)
        return ref(name)

    def count_labels(node: Node, named: dict[str, Any]) -> dict[str, str]:
        labels = values[named["target"]["ref"]]
        valid = add(
            node, "valid", "ne.Scalar", [named["target"], named["ignore_index"]], replace(labels, dtype=torch.bool)
        )
        dtype: torch.dtype | None = torch.int64
        if named["weight"] is not None:
            dtype = values[named["weight"]["ref"]].dtype
            classes = add(node, "classes", "mul.Tensor", [named["target"], valid], labels)
            weights = add(node, "weights", "take.default", [named["weight"], classes], replace(labels, dtype=dtype))
            valid = add(node, "counted", "mul.Tensor", [weights, valid], replace(labels, dtype=dtype))
        return add(node, "count", "sum.default", [valid], Value((), dtype))

    for node in trace.nodes:
        name = base_name(node)
        named = named_arguments(node) if name in _BY_LABEL | _ELEMENTWISE else {}
        mean = named.get("reduction") == _MEAN
        ragged = any(values[read].ragged for read in node.reads)
        if mean and name in _BY_LABEL and not values[named["target"]["ref"]].floating:
            total, count = with_argument(node, "reduction", _SUM), count_labels(node, named)
        elif (node.op == "aten.mean.default" or (mean and name in _ELEMENTWISE)) and ragged:
            total = with_argument(node, "reduction", _SUM) if mean else node.replace(op="aten.sum.default")
            count = add(node, "count", "sym_numel.default", [node.args[0]], Value())
        elif node.op in ("aten.any.default", "aten.all.default"):
            tested = node.args[0]
            if name == "all":
                flags = replace(values[tested["ref"]], dtype=torch.bool)
                tested = add(node, "fails", "logical_not.default", [tested], flags)
            count = add(node, "count", "count_nonzero.default", [tested], Value((), torch.int64))
            test = node.replace(op="aten.eq.Scalar" if name == "all" else "aten.ne.Scalar", args=(count, 0))
            nodes.append(test if values[node.name].dtype == torch.bool else node)
            continue
        else:
            nodes.append(node)
            continue
        nodes.append(total.replace(name=f"{node.name}_sum_"))
        values[nodes[-1].name] = replace(values[node.name], storages=frozenset())
        nodes.append(node.replace(op="aten.div.Tensor", args=(ref(nodes[-1].name), count), kwargs={}))
    return replace(trace, nodes=tuple(nodes), values=values)


def loss_in(output: Any, *, first_of_tuple: bool = False) -> Any:
    """What stands in the place of a loss in a model's output: its `loss`, or else all of it."""
    if isinstance(output, Mapping):
        return output.get("loss")
    return getattr(
        output, "loss", output[0] if first_of_tuple and isinstance(output, tuple | list) and output else output
    )
