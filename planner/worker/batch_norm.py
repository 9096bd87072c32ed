"""BatchNorm on replicas that each have one share of a batch's rows, and together compute what one device would.

    forward     each sends the others its count, mean and variance; all normalise by those of the whole batch
    backward    each sends its sums of the gradient, and of the gradient times the normalised input

Every replica adds the shares in the same order, so their running statistics stay equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from planner.protocol.link_messages import StatisticsTag
from planner.worker.context import JobContext


class _Statistics(NamedTuple):
    """The statistics of the whole batch, for each channel."""

    values: int
    mean: torch.Tensor
    variance: torch.Tensor


class ReplicatedBatchNorm:
    """Stands in for one BatchNorm node, in one call on one replica."""

    def __init__(self, call: int, node: str, replicas: Sequence[str], context: JobContext) -> None:
        self._call, self._node, self._replicas, self._context = call, node, replicas, context
        self._statistics: _Statistics | None = None
        """Kept for a recomputation, which the other replicas may not make."""

    def __call__(
        self,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> torch.Tensor:
        """Takes the arguments of `aten.batch_norm`."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        with torch.no_grad():
            values, mean, variance = self._statistics = self._statistics or self._gather_statistics(x, dtype)
            if running_mean is not None and running_var is not None:
                running_mean.copy_(torch.lerp(running_mean.to(dtype), mean, momentum))
                running_var.copy_(torch.lerp(running_var.to(dtype), variance * (values / (values - 1)), momentum))
        weight = torch.ones_like(mean) if weight is None else weight.to(dtype)
        bias = torch.zeros_like(mean) if bias is None else bias.to(dtype)
        return _Normalise.apply(x, weight, bias, self._statistics, eps, self)

    def _gather_statistics(self, x: torch.Tensor, dtype: torch.dtype) -> _Statistics:
        scratch = x.new_zeros(2, x.shape[1], dtype=dtype)  # Its dtype is the one that the kernel computes in.
        own = torch.stack(torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0))
        shares = self.exchange([x.numel() // x.shape[1], own], backward=False)
        values = sum(count for count, _ in shares)
        mean: Any = sum(each[0] * (count / values) for count, each in shares)
        variance: Any = sum((each[1] + (each[0] - mean).square()) * (count / values) for count, each in shares)
        return _Statistics(values, mean, variance)

    def exchange(self, own: Any, *, backward: bool) -> list[Any]:
        """Send a value to the other replicas, and return those of all, in their order."""
        context, tag = self._context, StatisticsTag(self._call, self._node, backward)
        for name in self._replicas:
            if name != context.name:
                context.peers.send(name, tag, own)
        return [
            own if name == context.name else context.device.upload(context.peers.receive(name, tag))
            for name in self._replicas
        ]


class _Normalise(torch.autograd.Function):
    """Normalises by given statistics, and passes on the gradient that goes through them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        statistics: _Statistics,
        eps: float,
        norm: ReplicatedBatchNorm,
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.statistics, ctx.eps, ctx.norm = statistics, eps, norm
        return F.batch_norm(x, statistics.mean, statistics.variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (values, mean, variance) = ctx.saved_tensors, ctx.statistics
        # In half precision the small second term would be rounded away, so autograd rounds only their difference.
        x, gradient = x.to(mean.dtype), gradient.to(mean.dtype)
        inverse = torch.rsqrt(variance + ctx.eps)
        of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, mean, variance, mean, inverse, False, ctx.eps, [True] * 3
        )
        if ctx.needs_input_grad[0]:
            sums = sum(ctx.norm.exchange(torch.stack([of_weight, of_bias]), backward=True))
            slope, offset = sums * weight * inverse / values
            of_x -= F.batch_norm(x, mean, variance, slope, offset, eps=ctx.eps)
        return of_x, of_weight, of_bias, None, None, None
