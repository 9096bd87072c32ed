"""Captures a model on the host, wherever the script has it. Only code that cannot run there is captured on a GPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from planner.capture.call import ModuleCall, weights_of
from planner.capture.capture import Captured, capture
from planner.capture.memory import size_bytes
from planner.capture.on_host import NeedsTheGpu
from planner.capture.quantized import wrappers
from planner.errors import CaptureError, PlannerError
from planner.frontend.moves import move_wrappers
from planner.frontend.tensors.gpu_room import has_room
from planner.frontend.tensors.host_backed import not_shown
from planner.program.torch_internals import own_tensors, without_memory

_CPU = torch.device("cpu")
_OF_A_DEVICE = re.compile("cuda|cpu|gpu|triton|device", re.IGNORECASE)


def capture_off_the_gpu(call: ModuleCall, *, microbatch_size: int | None, skip: str | None) -> Captured:
    """Capture a call whose tensors are on the host. The result has the device on which the script sees the model."""
    device = call.device
    if device.type != "cuda":
        return capture(call, microbatch_size=microbatch_size, skip=skip)
    try:
        with _really_on(call.model, _CPU, lambda tensor: tensor.cpu()):
            return replace(capture(call, microbatch_size=microbatch_size, skip=skip, gpu=device), device=device)
    except Exception as error:
        fits = has_room(device, size_bytes(weights_of(call.model).values()), 2)  # For the gradients too.
        if not _may_need_a_gpu(error, fits=fits):
            raise
    tensors = [tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in call.tensors]
    call = replace(call, tensors=tensors, guesses=replace(call.guesses, weights_at_hand=fits and skip is None))
    try:
        with _really_on(call.model, device, _mover(call.model, device, fits=fits, compares=skip is None)):
            captured = capture(call, microbatch_size=microbatch_size, skip=skip)
    except torch.OutOfMemoryError as error:
        raise CaptureError(
            f"The model's code runs only on a GPU, and {device} has no room to check its capture. That takes a few "
            "times its largest weight. Give that device a lower `memory` in the cluster, or leave it out."
        ) from error
    constants = captured.chain.trace.constants
    constants.update({name: tensor.cpu() for name, tensor in constants.items()})
    return captured


def _mover(model: nn.Module, device: torch.device, *, fits: bool, compares: bool) -> Callable[[Tensor], Tensor]:
    """How weights get to a GPU. If they do not fit, the matrices of each dtype share the largest one's values.

    The model and its program then compute with the same made-up weights, which compares them as well as true ones.
    """
    shared = {id(each): each for each in model.parameters() if not compares or (not fits and each.dim() > 1)}
    largest = {each.dtype: each for each in sorted(shared.values(), key=Tensor.numel)}
    pools: dict[torch.dtype, Tensor] = {}

    def moved(tensor: Tensor) -> Tensor:
        if id(tensor) not in shared:
            return tensor.to(device)
        if compares and tensor.dtype not in pools:
            pools[tensor.dtype] = largest[tensor.dtype].detach().to(device).contiguous()
        return without_memory(tensor, device, pools.get(tensor.dtype))

    return moved


def _may_need_a_gpu(error: BaseException, *, fits: bool) -> bool:
    """Whether the model's code, and not a check of it, may have raised for being on the host.

    A model that does not fit there needs a sign of that. An index out of range would break CUDA's context.
    """
    if isinstance(error, NeedsTheGpu):
        return True
    while error.__cause__ is not None:
        error = error.__cause__
    named = isinstance(error, AssertionError) or _OF_A_DEVICE.search(str(error))
    return (fits or bool(named)) and not isinstance(error, (PlannerError, IndexError))


@contextmanager
def _really_on(model: nn.Module, device: torch.device, moved: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """A context in which a model's weights are ordinary tensors on a device, with the values that `moved` gives."""
    tables = [(table, dict(table)) for table in (own_tensors(module)[0] for module in model.modules()) if table]
    with not_shown(weights_of(model).values()):
        move_wrappers(model, device)
        before = [(tensor, tensor.data) for tensor in weights_of(model).values() if tensor.device != device]
        try:
            for tensor, _ in before:
                tensor.data = moved(tensor).detach()
            yield
        finally:
            for tensor, data in before:
                tensor.data = data
            for table, own in tables if wrappers(model) else ():
                table.update(own)
            del moved  # It may hold memory of the GPU.
            if device.type == "cuda":
                torch.cuda.empty_cache()
