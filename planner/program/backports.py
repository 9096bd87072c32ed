"""The operators of current transformers that torch 2.1 lacks, written with those that it has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from planner.program.graph import Graph, Node, ref

if TYPE_CHECKING:
    from planner.program.model import Stage

_ATTENTION, _RMS_NORM = "aten.scaled_dot_product_attention.default", "aten.rms_norm.default"
_HAS_ALL = (2, 5)
"""The release of torch from which attention takes `enable_gqa`. `rms_norm` came in the one before."""


def repeat_heads(grouped: Tensor, query: Tensor) -> Tensor:
    """Keys or values with a head for each of the query's."""
    return grouped.repeat_interleave(query.shape[-3] // grouped.shape[-3], -3)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`aten.rms_norm`, which computes half precision in float32."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean = wide.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    wide = wide * torch.rsqrt(mean + (torch.finfo(wide.dtype).eps if eps is None else eps))
    result = wide if weight is None else wide * weight
    return result if input.is_cuda and torch.is_autocast_enabled() else result.to(input.dtype)


OPERATORS: dict[str, Callable[..., Tensor]] = {"repeat_heads": repeat_heads, "rms_norm": rms_norm}


def _older_nodes(node: Node) -> Iterator[Node]:
    if node.op == _ATTENTION and "enable_gqa" in node.kwargs:
        args, kwargs = list(node.args), dict(node.kwargs)
        for at in (1, 2) if kwargs.pop("enable_gqa") else ():
            name = f"{node.name}__repeated_{at}"
            yield node.replace(name=name, op="python.repeat_heads", args=(args[at], args[0]), kwargs={}, draw=None)
            args[at] = ref(name)
        yield node.replace(args=tuple(args), kwargs=kwargs)
    else:
        yield node.replace(op="python.rms_norm") if node.op == _RMS_NORM else node


def for_this_torch(stage: Stage) -> Stage:
    """A stage that computes the same, in operators that this torch has. The worker's proof of each layer checks it."""
    if torch.__version__ >= _HAS_ALL:  # type: ignore[operator]
        return stage
    nodes = tuple(each for node in stage.graph.nodes for each in _older_nodes(node))
    return stage.model_copy(update={"graph": Graph(nodes=nodes, outputs=stage.graph.outputs)})
