"""Stands for the outputs that a training call left on the workers, and fetches them when they are read."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from planner.capture.on_host import accessor_of
from planner.frontend.tensors.handles import placeholder
from planner.frontend.tensors.host_backed import (
    ABOUT_THE_TENSOR,
    CONVERSIONS,
    SHOWN,
    VIEW_PROPERTIES,
    ask_about,
    show,
    shown_device,
)
from planner.program.torch_internals import leaves, unhandled

PENDING = "_planner_pending"
"""The attribute with a name, a function that fetches the values, and the tensors that were converted from it."""


class _Converted(torch.autograd.Function):
    """A placeholder of another dtype or on another device, whose gradient goes back to the original."""

    @staticmethod
    def forward(ctx: Any, original: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        ctx.dtype, ctx.device = original.dtype, original.device
        return placeholder(like.new_empty(()).expand(original.shape)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(ctx.device, ctx.dtype), None


class NotKept(torch.Tensor):
    """An output with its place in the autograd graph, and no values yet. Reading makes it an ordinary tensor.

    Converting does not count as reading, since libraries do that to all outputs.
    """

    has_no_values = True

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str, fetch: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Make one of a placeholder, in place."""
        vars(tensor)[PENDING] = name, fetch, []
        tensor.__class__ = cls
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{vars(self)[PENDING][0]} of shape {list(self.shape)}, not fetched yet>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return filled(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return filled(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ABOUT_THE_TENSOR and accessor_of(func) not in {*VIEW_PROPERTIES, "data"}:
            return ask_about(func, args, kwargs)
        plainly = not any(map(torch.is_tensor, args[1:])) and kwargs.keys() <= {"dtype", "device", "non_blocking"}
        if name in {*CONVERSIONS, "detach"} and plainly:
            return _converted(args[0], lambda tensor: func(tensor, *args[1:], **kwargs), detaches=name == "detach")
        for leaf in leaves((args, kwargs)):
            filled(leaf)
        return func(*args, **kwargs)


def also_shown(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Let an output that has no values yet report a GPU. Its values will be in the host's memory."""
    vars(tensor).update({SHOWN: device} if device else {})
    return tensor


def _converted(
    original: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor], *, detaches: bool
) -> torch.Tensor:
    probe = torch.empty(0, dtype=original.dtype, device=original.device)
    if (like := convert(probe)) is probe:
        return original
    shown = like.is_cuda and shown_device(original) is not None
    with unhandled():
        tensor = original.detach() if detaches else _Converted.apply(original, like.cpu() if shown else like)
    also_shown(tensor, like.device if shown else None)
    name, _, followers = vars(original)[PENDING]
    followers.append(weakref.ref(tensor))
    return NotKept.of(tensor, name, lambda: convert(filled(original).detach()))


def filled(tensor: Any) -> Any:
    """Give an output its values, and with it those that were made from it: it may be written to next."""
    if isinstance(tensor, NotKept):
        _, fetch, followers = vars(tensor)[PENDING]
        with torch.inference_mode(False), torch.no_grad():
            value = fetch()
        if vars(tensor).pop(PENDING, None):  # Its original may have filled it meanwhile.
            tensor.__class__ = torch.Tensor  # type: ignore[assignment]
            tensor.data = value
            show(tensor, vars(tensor).get(SHOWN))
            for follower in followers:
                filled(follower())
    return tensor
