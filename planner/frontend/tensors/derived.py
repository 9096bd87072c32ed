"""Stands for a weight that a hook has derived on a worker, such as a pruned one, and fetches it when it is read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from planner.capture.derived import DerivedWeight
from planner.errors import ConfigError
from planner.frontend.tensors.future import Future, FutureTensor, Tape
from planner.frontend.tensors.host_backed import on_host, real_device, show

_LATEST_CALL = "_planner_latest_call"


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


def latest_value(tape: Tape, weight: DerivedWeight, requires_grad: bool) -> Tensor:
    """What the attribute holds after a call: that call's value, even once an optimizer has stepped."""
    call = vars(weight.buffer)[_LATEST_CALL] = object()
    computed: list[Tensor] = []

    def fetch() -> Tensor:
        if vars(weight.buffer).get(_LATEST_CALL) is not call:
            raise ConfigError(
                f"This `{weight.name}` is what a hook computed in an earlier call of the model, and the workers keep "
                "only the latest. To keep it, take a `.clone()` before the next call."
            )
        if requires_grad:
            with torch.enable_grad():
                computed.append(weight.compute().cpu())
        return on_host(weight.buffer.clone()).contiguous()

    like = torch.empty(weight.buffer.shape, dtype=weight.buffer.dtype, device="meta")
    tensor = FutureTensor.of(like, Future(tape, fetch), real_device(weight.buffer))
    tensor = _ThroughHook.apply(torch.empty(0, requires_grad=requires_grad), [tensor], computed)
    return show(tensor, weight.device if weight.device.type == "cuda" else None)
