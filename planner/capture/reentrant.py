"""Reentrant activation checkpointing, whose backward runs a backward of its own.

A trace has the checkpointed code inline, since a plan recomputes by itself. What sets the reentrant kind apart is kept:
nothing inside gets a gradient unless an argument needs one, and only tensors that are returned as such have one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from planner.capture import tree
from planner.errors import CaptureError
from planner.program.torch_internals import intercepted_functions, version

RUNS_TWICE = (
    "under reentrant checkpointing, which runs that code again in the backward. Turn checkpointing off: the plan "
    "recomputes activations by itself where memory needs that."
)


def _trains(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(torch.is_tensor(arg) and arg.requires_grad for arg in args)


def _as_returned(output: Any) -> Any:
    """One output as autograd would hand it on."""
    if torch.is_tensor(output):
        # It may be all that tells the next checkpoint to pass gradients.
        return output.detach().requires_grad_() if output.is_floating_point() and not output.requires_grad else output
    leaves, shape = tree.flatten(output)
    if not _trains(leaves):
        return output
    return tree.unflatten(shape, [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in leaves])


def inline(model: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
    """What a trace has in the place of `CheckpointFunction.apply`."""
    if not _trains(args):
        with torch.no_grad():
            return function(*args)
    before = [(name, buffer, version(buffer)) for name, buffer in model.named_buffers()]
    outputs = function(*args)
    for name in (name for name, buffer, count in before if version(buffer) != count):
        raise CaptureError(f"The model changes `{name}` {RUNS_TWICE}")
    return tuple(map(_as_returned, outputs)) if isinstance(outputs, tuple) else _as_returned(outputs)


class _Recomputed(torch.autograd.Function):
    """Runs its code twice, as `CheckpointFunction` does, but returns the gradients that this adds to `.grad`."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], count: int, *args_and_leaves: Any) -> Any:
        ctx.function, ctx.args, ctx.leaves = function, args_and_leaves[:count], args_and_leaves[count:]
        kind = ctx.leaves[0].device.type
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return function(*ctx.args)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        args = [arg.detach().requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg for arg in ctx.args]
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            outputs = ctx.function(*args)
        pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), incoming, strict=True)
        roots, seeds = zip(*(pair for pair in pairs if torch.is_tensor(pair[0]) and pair[0].requires_grad), strict=True)
        sources = [each if torch.is_tensor(each) and each.requires_grad else None for each in (*args, *ctx.leaves)]
        wanted = [each for each in sources if each is not None]
        found = iter(torch.autograd.grad(roots, wanted, seeds, retain_graph=True, allow_unused=True))
        return None, None, *(None if each is None else next(found) for each in sources)


def recomputed(leaves: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """A context in which `autograd.grad` for these leaves works through the plain model's reentrant checkpoints."""
    trainable = [leaf for leaf in leaves if leaf.requires_grad]

    def apply(cls: Any, args: tuple[Any, ...], plain: Callable[[], Any]) -> Any:
        if cls is CheckpointFunction and trainable and _trains(args):
            return _Recomputed.apply(args[0], len(args) - 2, *args[2:], *trainable)
        return plain()

    return intercepted_functions(apply)
