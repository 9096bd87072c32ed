"""The quickest way to call an operator.

`torch.ops` converts each argument by way of TorchScript's values, which takes longer than a small kernel. The functions
in `torch` parse theirs directly, but choose the overload by themselves. So only those are listed that take their
operator's own arguments, and choose that overload for them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, Callable

import torch
from torch import Tensor

from planner.program.torch_internals import is_operator

_FUNCTIONS = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar neg abs rsqrt sqrt exp log sin cos tanh sigmoid relu
    relu_ erf square mean.dim sum.dim_IntList softmax.int log_softmax.int eq.Tensor ne.Tensor lt.Tensor le.Tensor
    gt.Tensor ge.Tensor eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar where.self masked_fill.Scalar
    matmul mm bmm addmm baddbmm conv1d conv2d layer_norm group_norm batch_norm max_pool2d embedding dropout cat stack
    reshape transpose.int t permute unsqueeze squeeze.dim select.int flatten.using_ints chunk detach clone
"""
_METHODS = "add_.Tensor mul_.Tensor view expand contiguous"
_LAYERS = "linear gelu scaled_dot_product_attention"
_KEYWORDS = frozenset({"alpha", "beta", "dtype", "approximate", "memory_format", "scale", "enable_gqa"})
_CONVERSION = torch.ops.aten.to.dtype

OWNERS = {
    f"aten.{name}" if "." in name else f"aten.{name}.default": owner
    for owner, names in ((torch, _FUNCTIONS), (Tensor, _METHODS), (torch.nn.functional, _LAYERS))
    for name in names.split()
}
"""For each operator that has a binding, where that is found under the operator's name."""


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else _CONVERSION(tensor, dtype)


def quickest(op: str, operator: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What to call in the place of `operator`, whose name is `op`, with these arguments."""
    if not is_operator(operator):
        return operator
    if op == "aten.to.dtype" and len(args) == 2 and not kwargs:
        return _converted
    if op not in OWNERS or not _KEYWORDS.issuperset(kwargs):
        return operator
    binding = getattr(OWNERS[op], op.split(".")[1])
    native = isinstance(binding, (BuiltinFunctionType, MethodDescriptorType))  # A library may have put its own there.
    return binding if native else operator
