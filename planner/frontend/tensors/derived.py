"""Stands for a weight that a hook has derived on a worker, such as a pruned one, and fetches it when it is read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from planner.capture.derived import DerivedWeight
from planner.frontend.tensors.future import Future, FutureTensor, Tape, remote_future
from planner.frontend.tensors.host_backed import on_host, real_device, show

BEFORE_CHANGE = "_planner_before_change"
"""The attribute of a buffer with what to call before the workers next change it."""


class _ThroughHook(torch.autograd.Function):
    """Passes a future's gradient to the hook's result on the driver, which `computed` gets at the first read."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: list[Tensor], computed: list[Tensor]) -> Tensor:
        ctx.computed = computed
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.computed[0].backward(gradient.cpu(), retain_graph=True)
        return None, None, None


class _Latest(Future):
    """The value of the latest call, which the workers are about to overwrite in the next."""

    renew: Callable[[], None]
    """Has the module let go of it."""


def _renew(tape: Tape, weight: DerivedWeight, requires_grad: bool, tensor: Callable[[], Tensor | None]) -> None:
    if vars(weight.module).get(weight.name) is tensor() and remote_future(tensor()):
        vars(weight.module)[weight.name] = latest_value(tape, weight, requires_grad)


def _keep(reference: Callable[[], _Latest | None]) -> None:
    """Fetch a value if the script holds it, which shows once the module no longer does."""
    if future := reference():
        future.renew()
    del future
    if future := reference():
        future.get()


def latest_value(tape: Tape, weight: DerivedWeight, requires_grad: bool) -> Tensor:
    """What the attribute holds after a call: that call's value, even once an optimizer has stepped."""
    computed: list[Tensor] = []

    def fetch() -> Tensor:
        if requires_grad:
            with torch.enable_grad():
                computed.append(weight.compute().cpu())
        return on_host(weight.buffer.clone()).contiguous()

    like = torch.empty(weight.buffer.shape, dtype=weight.buffer.dtype, device="meta")
    tensor = FutureTensor.of(like, future := _Latest(tape, fetch), real_device(weight.buffer))
    tensor = _ThroughHook.apply(torch.empty(0, requires_grad=requires_grad), [tensor], computed)
    future.renew = functools.partial(_renew, tape, weight, requires_grad, weakref.ref(tensor))
    vars(weight.buffer)[BEFORE_CHANGE] = functools.partial(_keep, weakref.ref(future))
    return show(tensor, weight.device if weight.device.type == "cuda" else None)
