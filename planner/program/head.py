"""Cross-entropy over a vocabulary whose logits never exist all at once.

Any part of the vocabulary gives two *terms* for each position: the log of the sum of `exp(logit)` over its words other
than the label, and the label's logit if it has that word. The terms of two parts can be joined, and those of the
whole give the loss, `log(1 + exp(others - label))`. With the label kept apart, no gradient is a difference of two
nearly equal numbers, which half precision would lose.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Sequence

import torch
from torch import Tensor

CHUNKS = 32
HEAD_TERMS = "python.head_terms"

Steps = Sequence[Sequence[Any]]
"""What lies between the product and the loss: `["to", dtype]`, `["mul", number]`, `["div", number]` or `["tanh"]`."""

_NONE, _MEAN = 0, 1


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the terms, for a product of this one."""
    return torch.promote_types(dtype, torch.float32)


class _Chunk:
    """The logits of some words, with the label's taken out. It may overwrite `product`, of `[positions, words]`."""

    def __init__(self, product: Tensor, labels: Tensor, steps: Steps) -> None:
        logits, dtype = product, wide(product.dtype)
        self._slope: Any = 1.0
        for name, *arguments in steps:
            logits = getattr(logits, name)(*arguments)
            if name == "tanh":
                self._slope = self._slope * (1 - logits.to(dtype).square())
            elif name != "to":
                self._slope = self._slope * arguments[0] if name == "mul" else self._slope / arguments[0]
        self.values = logits.to(dtype)
        self._at = labels.clamp(0, logits.shape[1] - 1)
        self._has_label = self._at == labels
        there = self.values.gather(1, self._at)
        self.label = there.masked_fill(~self._has_label, 0)
        self.values.scatter_(1, self._at, there.masked_fill(self._has_label, -math.inf))

    def label_slope(self) -> Tensor:
        """The derivative of `label` with respect to the product."""
        slope = self._slope.gather(1, self._at) if torch.is_tensor(self._slope) else self._slope
        return self._has_label.to(self.values.dtype) * slope

    def sloped(self, gradient: Tensor) -> Tensor:
        """Take a gradient of the logits back to the product, in place."""
        return gradient if isinstance(self._slope, float) and self._slope == 1 else gradient.mul_(self._slope)

    def gradient(self, of_others: Tensor, of_label: Tensor) -> Tensor:
        """The gradient of the product, from those of the others' logits, which it overwrites, and of the label's."""
        there = torch.where(self._has_label, of_label, of_others.gather(1, self._at))
        return self.sloped(of_others.scatter_(1, self._at, there))


class _Sum:
    """A sum of exponentials, kept as `total * exp(top)`. With nothing in it, its log is still finite."""

    def __init__(self, like: Tensor) -> None:
        self._limits = torch.finfo(like.dtype)
        self.top, self.total = torch.full_like(like, self._limits.min / 4), torch.full_like(like, self._limits.tiny)

    def add(self, logits: Tensor) -> Tensor:
        """Make the logits `exp(logit - top)` in place, and add them. Returns by how much the earlier ones shrank."""
        top = torch.maximum(self.top, logits.amax(1, keepdim=True))
        shrink, self.top = (self.top - top).exp_(), top
        self.total = self.total * shrink + logits.sub_(top).exp_().sum(1, keepdim=True)
        return shrink

    def log(self) -> Tensor:
        """The log of the sum."""
        return self.top + self.total.log()


class _LogitTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Tensor, labels: Tensor, steps: Steps) -> Tensor:
        chunk = _Chunk(product.clone(), labels, steps)
        (others := _Sum(chunk.label)).add(chunk.values)
        ctx.save_for_backward(chunk.values, others.total)
        del chunk.values
        ctx.chunk = chunk
        return torch.cat([others.log(), chunk.label], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        exponentials, total = ctx.saved_tensors
        return ctx.chunk.gradient(exponentials * (gradient[:, :1] / total), gradient[:, 1:]), None, None


def logit_terms(product: Tensor, labels: Tensor, start: int, steps: Steps) -> Tensor:
    """The terms of the words from `start` on, whose part of the head's product is given."""
    with torch.autocast("cpu" if product.is_meta else product.device.type, enabled=False):
        terms = _LogitTerms.apply(product.reshape(-1, product.shape[-1]), labels.reshape(-1, 1) - start, steps)
    return terms.view(*labels.shape, 2)


def _chunks(
    rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, steps: Steps
) -> Iterator[tuple[slice, Tensor, _Chunk]]:
    size = -(-len(weight) // CHUNKS)
    for start in range(0, len(weight), size):
        words = slice(start, start + size)
        part = weight[words].to(rows.dtype)
        product = torch.nn.functional.linear(rows, part, None if bias is None else bias[words].to(rows.dtype))
        yield words, part, _Chunk(product, labels - start, steps)


class _HeadTerms(torch.autograd.Function):
    """The forward also finds how the terms change with the rows, as attention finds its mean of the values. So a frozen
    head costs no product more than in plain PyTorch. One that trains computes its logits a second time."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, steps: Steps, how: Any
    ) -> Tensor:
        for_rows, ctx.target = how
        label = rows.new_zeros((len(rows), 1), dtype=wide(rows.dtype))
        others, label_slope = _Sum(label), torch.zeros_like(label)
        mean = torch.zeros_like(rows, dtype=label.dtype) if for_rows else None
        for _, part, chunk in _chunks(rows, weight, bias, labels, steps):
            shrink = others.add(chunk.values)
            label += chunk.label
            if mean is not None:
                label_slope += chunk.label_slope()
                mean.mul_(shrink).add_(chunk.sloped(chunk.values).to(rows.dtype) @ part)
        mean = None if mean is None else mean.div_(others.total)
        again = rows if any(ctx.needs_input_grad[1:3]) else None
        ctx.save_for_backward(again, weight, bias, labels, others.top, others.total, mean, label_slope)
        ctx.steps, ctx.dtype = steps, rows.dtype
        return torch.cat([others.log(), label], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, labels, top, total, mean, label_slope = ctx.saved_tensors
        of_others, of_label, (_, for_weight, for_bias, *_) = gradient[:, :1], gradient[:, 1:], ctx.needs_input_grad
        of_rows = of_weight = None
        if mean is not None:
            of_labels = weight.index_select(0, labels.view(-1).clamp(0, len(weight) - 1)).to(ctx.dtype)
            of_rows = (mean * of_others).addcmul_(of_labels, of_label * label_slope)
        if for_weight and ctx.target is not None and ctx.target.grad is not None:
            of_weight = ctx.target.grad = ctx.target.grad.to_dense()
        elif for_weight:
            of_weight = torch.zeros_like(weight)
        of_bias = torch.zeros_like(bias) if for_bias else None
        for words, _, chunk in () if rows is None else _chunks(rows, weight, bias, labels, ctx.steps):
            of_product = chunk.gradient(chunk.values.sub_(top).exp_().mul_(of_others / total), of_label).to(rows.dtype)
            if of_bias is not None:
                of_bias[words] = of_product.sum(0)
            if of_weight is not None and of_weight.dtype == rows.dtype:
                of_weight[words].addmm_(of_product.t(), rows)
            elif of_weight is not None:
                of_weight[words].add_(of_product.t() @ rows)
        if for_weight and ctx.target is not None:
            ctx.target.grad, of_weight = of_weight, None
        return of_rows, of_weight, of_bias, None, None, None


def head_terms(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    start: int,
    steps: Steps,
    dtype: torch.dtype,
    *,
    in_place: bool = False,
) -> Tensor:
    """The terms of the words from `start` on, whose rows of the head are `weight`, a chunk at a time.

    `dtype` is the product's. With `in_place`, the backward adds straight into `weight.grad`.
    """
    with torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False):
        rows = hidden.reshape(-1, hidden.shape[-1]).to(dtype)
        how = rows.requires_grad and torch.is_grad_enabled(), weight if in_place else None
        own = None if bias is None else bias[start : start + len(weight)]
        terms = _HeadTerms.apply(rows, weight, own, labels.reshape(-1, 1) - start, steps, how)
    return terms.view(*labels.shape, 2)


def join_terms(one: Tensor, other: Tensor) -> Tensor:
    """The terms of two parts of the vocabulary together."""
    return torch.stack([torch.logaddexp(one[..., 0], other[..., 0]), one[..., 1] + other[..., 1]], -1)


def terms_loss(terms: Tensor, labels: Tensor, words: int, ignored: int, reduction: int, dtype: torch.dtype) -> Tensor:
    """What `cross_entropy` gives, from the terms of all `words`."""
    counts = labels != ignored
    try:  # On a GPU this fails as the loss's own kernel would, and the host does not wait.
        terms.new_zeros(words).index_select(0, (labels * counts).reshape(-1))
    except (IndexError, RuntimeError):
        if not len(wrong := labels[counts & ((labels < 0) | (labels >= words))]):
            raise
        raise IndexError(f"Target {int(wrong[0])} is out of bounds.") from None
    gap = terms[..., 0] - terms[..., 1]
    each = torch.logaddexp(gap, torch.zeros_like(gap)).masked_fill(~counts, 0)
    return (each if reduction == _NONE else each.sum() / counts.sum() if reduction == _MEAN else each.sum()).to(dtype)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "head_terms": head_terms,
    "logit_terms": logit_terms,
    "join_terms": join_terms,
    "terms_loss": terms_loss,
}
