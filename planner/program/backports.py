"""The operators of current transformers that torch 2.1 lacks or gets wrong, written with those that it has."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from planner import patches
from planner.program.graph import Graph, Node, ref

if TYPE_CHECKING:
    from planner.program.model import Stage

_ATTENTION, _RMS_NORM = "aten.scaled_dot_product_attention.default", "aten.rms_norm.default"
_HAS_ALL = (2, 5)
"""The release of torch from which attention takes `enable_gqa`, and gives zeros where all is masked. `rms_norm` came in
the one before."""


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


def _attends(mask: Tensor) -> Tensor:
    """For each query, whether the mask leaves it any key."""
    return (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)


def open_rows(mask: Tensor) -> Tensor:
    """A mask that hides nothing from a query from which it hid all, as left padding does. That would give NaN."""
    return mask.masked_fill(~_attends(mask), mask.dtype == torch.bool)


def zero_rows(attended: Tensor, mask: Tensor) -> Tensor:
    """Attention's result with zeros for those queries."""
    return attended * _attends(mask)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "repeat_heads": repeat_heads,
    "rms_norm": rms_norm,
    "open_rows": open_rows,
    "zero_rows": zero_rows,
}


def _older_attention(node: Node) -> Iterator[Node]:
    def beside(suffix: str, function: str, *args: Any) -> Node:
        return node.replace(name=node.name + suffix, op=f"python.{function}", args=args, kwargs={}, draw=None)

    args, kwargs = list(node.args), dict(node.kwargs)
    for at in (1, 2) if kwargs.pop("enable_gqa", False) else ():
        yield (repeated := beside(f"__repeated_{at}", "repeat_heads", args[at], args[0]))
        args[at] = ref(repeated.name)
    if (mask := args[3] if len(args) > 3 else kwargs.pop("attn_mask", None)) is None:
        yield node.replace(args=tuple(args), kwargs=kwargs)
        return
    yield (opened := beside("__mask", "open_rows", mask))
    args[3:4] = [ref(opened.name)]
    yield (attended := node.replace(name=f"{node.name}__open", args=tuple(args), kwargs=kwargs))
    yield beside("", "zero_rows", ref(attended.name), mask)


def _older_nodes(node: Node) -> Iterable[Node]:
    if node.op == _ATTENTION:
        return _older_attention(node)
    return [node.replace(op="python.rms_norm") if node.op == _RMS_NORM else node]


def for_this_torch(stage: Stage) -> Stage:
    """A stage that computes the same, in operators that this torch has. The worker's proof of each layer checks it."""
    if torch.__version__ >= _HAS_ALL:  # type: ignore[operator]
        return stage
    nodes = tuple(each for node in stage.graph.nodes for each in _older_nodes(node))
    return stage.model_copy(update={"graph": Graph(nodes=nodes, outputs=stage.graph.outputs)})


@functools.lru_cache(maxsize=None)
def mend_gelu() -> None:
    """Replace the CPU's backward of `gelu`, if it misreads a transposed gradient as that of torch 2.1 does. A layer's
    proof need not show that, since the next layer decides the gradient's layout."""
    backward, x = torch.ops.aten.gelu_backward, torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    transposed = x.view(3, 2).t()
    if torch.allclose(backward(transposed, x), backward(transposed.contiguous(), x), atol=1e-3):
        return

    def kernel(gradient: Tensor, input: Tensor, *, approximate: str = "none") -> Tensor:
        result = input.new_empty(0, dtype=torch.result_type(gradient, input))
        return backward.grad_input(gradient.contiguous(), input, approximate=approximate, grad_input=result)

    held = [torch.library.Library("aten", "IMPL")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it takes the place of a kernel.
        held[0].impl("gelu_backward", kernel, "CPU")
    patches.register("the CPU's kernel of gelu_backward", held.clear, "worker", "It misreads a transposed gradient.")
