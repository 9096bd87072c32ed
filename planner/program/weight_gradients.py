"""Takes the gradients of matrix, convolution and embedding weights out of autograd's backward.

The stage before waits only for the gradients of the inputs, so those of the weights can be computed later, in time that
would be idle. And a product that is added straight into `.grad` needs no temporary of the weight's size.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.errors import CaptureError
from planner.program.bindings import quickest
from planner.program.graph import Node, references
from planner.program.head import HEAD_TERMS
from planner.program.model import Stage
from planner.program.operators import resolve
from planner.program.torch_internals import version

_WORTH_FUSING_BYTES = 2**18
"""Below this, a call into Python costs more than the temporary that it saves."""
_LOOKUP = "aten.embedding.default"
_WEIGHT_POSITION = {
    "aten.linear.default": 1,
    "aten.addmm.default": 2,
    "aten.conv2d.default": 1,
    _LOOKUP: 0,
    HEAD_TERMS: 1,
}


class Piece(NamedTuple):
    """One operator's part of a weight's gradient."""

    add: Callable[[Tensor, Tensor, Tensor], None]
    weight: Tensor
    x: Tensor
    gradient: Tensor
    version: int


class Separable(NamedTuple):
    """An operator whose backward can be taken apart."""

    node: Node
    plain: Callable[..., Tensor]
    weight: str
    may_wait: bool
    """False if autograd adds to the weight by itself too, so that how it rounds would depend on the plan."""


def separable_operators(stage: Stage) -> list[Separable]:
    """The operators of a stage whose weight gradient can be computed apart."""
    weights = {node.name: _weight_of(node, stage) for node in stage.graph.nodes}
    mixed = {name for node in stage.graph.nodes for name in node.reads if name != weights[node.name]}
    mixed |= {weights[node.name] or "" for node in stage.graph.nodes if node.op == HEAD_TERMS}  # It never waits.
    return [
        Separable(node, quickest(node.op, resolve(node), node.args, node.kwargs), weight, weight not in mixed)
        for node in stage.graph.nodes
        if (weight := weights[node.name])
    ]


class WeightGradients:
    """The pieces that backwards have left, oldest first. Each weight gets its own in the order of the micro-batches."""

    def __init__(
        self,
        separable: Sequence[Separable],
        *,
        defers: bool,
        least_flops: int = 0,
        lookups_last: Collection[str] = (),
        hand_over: Callable[[Tensor], None] | None = None,
    ) -> None:
        """Take over these operators' weight gradients, where an operator does at least `least_flops`. Unless it
        `defers`, each piece is added at once.

        Lookups in the weights `lookups_last` wait for `settle`. That fixes the order in which two stages of a device
        add to a tied embedding, and so how it rounds. With `hand_over` no piece waits, and that hears of its weight.
        """
        self._hand_over, self._listed = hand_over, separable
        self._defers, self._least_flops = defers, least_flops
        self._pieces: deque[deque[Piece]] = deque()
        self._lookups_last = lookups_last
        self._last: deque[Piece] = deque()
        self._owed: Counter[int] = Counter()

    @cached_property
    def _separable(self) -> dict[str, Separable]:
        return {each.node.name: each for each in self._listed}

    def operators(self) -> dict[str, Callable[..., Tensor]]:
        """What to call in place of the operators' own, whatever their weights."""
        return {name: self._operator(*each) for name, each in self._separable.items()}

    def operators_for(self, among: Sequence[Separable], weights: Mapping[str, Tensor]) -> dict[str, Callable[..., Any]]:
        """Those of a stage, or of one of its layers, less the ones that would only call the operator's own."""
        training = (self._separable.get(each.node.name) for each in among if weights[each.weight].requires_grad)
        return {
            each.node.name: self._operator(*each)
            for each in training
            if each and (self._defers or each.node.op in (_LOOKUP, HEAD_TERMS) or _is_large(weights[each.weight]))
        }

    def _operator(self, node: Node, plain: Callable[..., Tensor], weight: str, may_wait: bool) -> Callable[..., Tensor]:
        if node.op == _LOOKUP:
            return partial(self._look_up, plain, self._defers and may_wait, weight in self._lookups_last)
        if node.op == HEAD_TERMS:
            return partial(plain, in_place=True)
        return partial(self._call, node.op, plain, self._defers and may_wait)

    def begin_backward(self) -> None:
        """Start to collect the pieces of another backward."""
        if self._defers:
            self._pieces.append(deque())

    def owes(self, weight: Tensor) -> bool:
        """Whether a piece of this weight's gradient still waits."""
        return self._owed[id(weight)] > 0

    def held(self) -> list[Tensor]:
        """The tensors that the waiting pieces keep alive."""
        return [tensor for pieces in self._pieces for piece in pieces for tensor in (piece.x, piece.gradient)]

    def settle_next(self) -> Tensor | None:
        """Add one piece of the oldest backward, and give its weight. None says that this backward is done with."""
        if self._pieces[0]:
            return self._settle(self._pieces[0])
        self._pieces.popleft()
        return None

    def settle(self) -> None:
        """Add all pieces that wait."""
        while self._pieces:
            self.settle_next()
        while self._last:
            self._settle(self._last)

    def _settle(self, pieces: deque[Piece]) -> Tensor:
        _add(piece := pieces.popleft())
        self._owed[id(piece.weight)] -= 1
        return piece.weight

    def _take(
        self, later: bool, add: Callable[..., None], weight: Tensor, x: Tensor, gradient: Tensor, *, last: bool = False
    ) -> None:
        piece = Piece(add, weight, x.detach(), gradient, version(x) + version(gradient))
        if self._hand_over:
            _add(piece)
            self._hand_over(weight)
        elif later or last:
            (self._last if last else self._pieces[-1]).append(piece)
            self._owed[id(weight)] += 1
        else:
            _add(piece)

    def _look_up(self, plain: Callable[..., Tensor], later: bool, last: bool, *args: Any) -> Tensor:
        weight, indices, padding, *_ = *args, -1
        worth_it = later or last or (_adds_rows_in_place(weight) and _is_large(weight))
        if not (worth_it and weight.requires_grad and torch.is_grad_enabled()):
            return plain(*args)
        return _Lookup.apply(partial(self._take, later, last=last), weight, indices, padding)

    def _call(self, op: str, plain: Callable[..., Tensor], later: bool, *args: Any) -> Tensor:
        position = _WEIGHT_POSITION[op]
        x, weight = args[position - 1 : position + 1]
        convolves = op == "aten.conv2d.default"
        worth_it = later or (not convolves and _is_large(weight))
        if not worth_it or (self._least_flops and _flops(x, weight, convolves) < self._least_flops):
            return plain(*args)
        if not (weight.requires_grad and torch.is_grad_enabled() and _is_usual(x, weight, convolves)):
            return plain(*args)
        take = partial(self._take, later)
        if convolves:
            settings = (*args[3:], *([1, 1], [0, 0], [1, 1], 1)[len(args[3:]) :])
            return _Convolution.apply(take, x, weight, args[2] if len(args) > 2 else None, settings)
        bias = args[0] if position == 2 else args[2] if len(args) > 2 else None
        if bias is not None and bias.shape != (weight.shape[position - 1],):
            return plain(*args)
        return _Product.apply(take, x, weight, bias, position == 2)


def _weight_of(node: Node, stage: Stage) -> str | None:
    """The weight of an operator whose backward can be taken apart."""
    position = _WEIGHT_POSITION.get(node.op)
    if position is None or node.kwargs or position >= len(node.args):
        return None
    if node.op == _LOOKUP and any(node.args[3:]):  # It scales by frequency, or is sparse.
        return None
    name = next(references(node.args[position]), None)
    alone = list(references(node.args)).count(name or "") == 1
    return name if alone and name in stage.weights and name not in stage.overwrites else None


def _is_large(weight: Tensor) -> bool:
    return weight.nbytes >= _WORTH_FUSING_BYTES


def _flops(x: Tensor, weight: Tensor, convolves: bool) -> int:
    """Roughly: a convolution's stride is left out."""
    return 2 * weight.numel() * x.numel() // max(x.shape[-3 if convolves else -1], 1)


def _is_usual(x: Tensor, weight: Tensor, convolves: bool) -> bool:
    shaped = x.dim() == weight.dim() == 4 if convolves else x.dim() >= 2 and weight.dim() == 2
    return shaped and weight.is_floating_point() and x.layout == torch.strided and x.numel() > 0


def _add(piece: Piece) -> None:
    if version(piece.x) + version(piece.gradient) != piece.version:
        raise CaptureError(
            "A value was overwritten before its weight's gradient was computed. Pass `defer=False`, or in a plan of "
            "your own, remove `defer` from the stages."
        )
    with torch.no_grad():
        x = piece.x.to(piece.gradient.dtype) if piece.x.is_floating_point() else piece.x
        piece.add(piece.weight, x, piece.gradient)


def _accumulate(weight: Tensor, gradient: Tensor) -> None:
    if weight.grad is None or weight.grad.is_sparse:
        if (gradient.dtype, gradient.stride()) != (weight.dtype, weight.stride()):
            gradient = torch.empty_like(weight).copy_(gradient)
        weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)
    else:
        weight.grad.add_(gradient)


def _add_product(transposed: bool, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
    rows = x.reshape(-1, x.shape[-1])
    left, right = (rows.t(), gradient) if transposed else (gradient.t(), rows)
    if weight.grad is not None and not weight.grad.is_sparse and weight.dtype == gradient.dtype:
        weight.grad.addmm_(left, right)
    else:
        _accumulate(weight, left @ right)


class _Product(torch.autograd.Function):
    """`linear`, or with a `transposed` weight `addmm`. Under autocast the gradient has the dtype that was computed in,
    and autograd casts what is returned."""

    @staticmethod
    def forward(ctx: Any, take: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        output = torch.nn.functional.linear(x, weight.t() if transposed else weight, bias)
        ctx.save_for_backward(x.to(output.dtype), weight)
        ctx.take, ctx.weight, ctx.transposed = take, weight, transposed
        ctx.set_materialize_grads(False)
        return output.detach()  # A view could not be written to afterwards.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        x, weight = ctx.saved_tensors
        rows, (_, for_x, _, for_bias, _) = gradient.reshape(-1, gradient.shape[-1]), ctx.needs_input_grad
        of_x = (rows @ (weight.t() if ctx.transposed else weight).to(rows.dtype)).view(x.shape) if for_x else None
        ctx.take(partial(_add_product, ctx.transposed), ctx.weight, x, rows)
        return None, of_x, None, rows.sum(0) if for_bias else None, None


def _adds_rows_in_place(weight: Tensor) -> bool:
    """A GPU's `index_add_` adds in no fixed order, and half precision would lose a token that occurs often."""
    return weight.device.type == "cpu" and weight.dtype in (torch.float32, torch.float64)


def _add_rows(padding: int, weight: Tensor, indices: Tensor, gradient: Tensor) -> None:
    if weight.grad is None or weight.grad.is_sparse or not _adds_rows_in_place(weight):
        dense = torch.ops.aten.embedding_dense_backward(gradient, indices, len(weight), padding, False)
        return _accumulate(weight, dense)
    indices, rows = indices.reshape(-1), gradient.reshape(indices.numel(), weight.shape[1])
    if padding >= 0:
        indices, rows = indices[indices != padding], rows[indices != padding]
    weight.grad.index_add_(0, indices, rows)
    return None


class _Lookup(torch.autograd.Function):
    """`embedding`, whose own backward fills a whole table with zeros for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, take: Any, weight: Tensor, indices: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.take, ctx.weight, ctx.padding = take, weight, padding
        ctx.set_materialize_grads(False)
        return torch.embedding(weight, indices).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:  # A copy, since autograd may hand the same tensor to a weight that is added to it.
            ctx.take(partial(_add_rows, ctx.padding), ctx.weight, *ctx.saved_tensors, gradient.clone())
        return (None,) * 4


def _convolution_backward(settings: Any, weight: Tensor, x: Tensor, gradient: Tensor, wanted: list[bool]) -> Any:
    stride, padding, dilation, groups = settings
    return torch.ops.aten.convolution_backward(
        gradient, x, weight.to(x.dtype), None, stride, padding, dilation, False, [0, 0], groups, wanted
    )


def _add_convolution(settings: Any, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
    _accumulate(weight, _convolution_backward(settings, weight, x, gradient, [False, True, False])[1])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, take: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Any) -> Tensor:
        output = torch.conv2d(x, weight, bias, *settings)
        ctx.save_for_backward(x.to(output.dtype), weight)
        ctx.take, ctx.weight, ctx.settings = take, weight, settings
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        (x, weight), (_, for_x, _, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        of_x = _convolution_backward(ctx.settings, weight, x, gradient, [True, False, False])[0] if for_x else None
        ctx.take(partial(_add_convolution, ctx.settings), ctx.weight, x, gradient)
        return None, of_x, None, gradient.sum((0, 2, 3)) if for_bias else None, None
