"""Lets a script that was written for one GPU move its model and its batches as it always did.

The model's own device says only where the script sees its tensors. Their memory is the host's, and so is that of a
call's inputs and large outputs.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from planner.capture.call import weights_of
from planner.capture.memory import device_of, size_bytes
from planner.capture.quantized import wrappers
from planner.capture.state import Unwatched
from planner.errors import CaptureError, ConfigError
from planner.frontend.stand_ins import swapped
from planner.frontend.tensors.aliases import aliased
from planner.frontend.tensors.future import ordinary, remote_future
from planner.frontend.tensors.gpu_room import DRIVERS_SHARE_BYTES, RESULT_BYTES, has_room, may_stay
from planner.frontend.tensors.handles import Handle, Valueless
from planner.frontend.tensors.host_backed import (
    HostBacked,
    assign,
    leave_gpu,
    on_host,
    on_shown_gradients,
    real_device,
    show,
    shown_device,
)
from planner.frontend.tensors.resident import is_resident
from planner.program.integrations.bitsandbytes import awaits_quantization, state_tensors
from planner.program.torch_internals import (
    MODULE_CONVERSION,
    MutedHook,
    convert_module,
    free_cublas_workspaces,
    gradient_hooks,
    in_graph,
    inside,
    leaves,
    own_tensors,
    unhandled,
)
from planner.spec.units import format_bytes


def _unwrapped_weights(model: nn.Module) -> list[torch.Tensor]:
    """All weights but lazy ones, and those inside quantized wrappers, which work with subclasses switched off."""
    wrapped = {id(tensor) for wrapper in wrappers(model).values() for tensor in inside(wrapper).values()}
    return [tensor for tensor in weights_of(model).values() if not (id(tensor) in wrapped or is_lazy(tensor))]


def _states(optimizers: Iterable[torch.optim.Optimizer]) -> list[torch.Tensor]:
    return [leaf for each in optimizers for leaf in leaves(list(each.state.values())) if torch.is_tensor(leaf)]


def move_wrappers(model: nn.Module, device: torch.device) -> None:
    """Really move a model's quantized wrappers. They are frozen, so nothing needs them to stay the same objects."""
    moved = {
        id(wrapper): nn.Parameter(wrapper.to(device), requires_grad=False)
        for wrapper in wrappers(model).values()
        if wrapper.device != device and not wrapper.requires_grad
    }
    for table in (own_tensors(module)[0] for module in model.modules()) if moved else ():
        table.update({name: moved[id(each)] for name, each in table.items() if id(each) in moved})


def show_weights(model: nn.Module, device: torch.device) -> None:
    """Let the weights that a model has in the host's memory report a GPU."""
    for tensor in _unwrapped_weights(model):
        if real_device(tensor).type == "cpu" and not isinstance(tensor, Handle):
            show(tensor, device)


def vacate_gpus(model: nn.Module, optimizers: Iterable[torch.optim.Optimizer] = ()) -> list[torch.Tensor]:
    """Move weights and optimizer state from GPUs to the host's memory, and give them. The script sees no change.

    One stays whose memory the script also has through another tensor, or which an autograd graph needs.
    """
    if not any(real_device(tensor).type == "cuda" for tensor in weights_of(model).values()):
        return []
    torch.clear_autocast_cache()  # It holds the weights, and a copy of each.
    move_wrappers(model, torch.device("cpu"))
    tensors = [*_unwrapped_weights(model), *_states(optimizers)]
    own = {id(t): t for t in tensors if t.is_cuda and not (shown_device(t) or isinstance(t, Valueless))}
    held = aliased(own)
    moved = [tensor for number, tensor in own.items() if number not in held and leave_gpu(tensor, shared=True)]
    for tensor in moved:
        hooks = gradient_hooks(tensor)[0]
        hooks.update(
            {
                number: on_shown_gradients(hook, tensor.device)
                for number, hook in hooks.items()
                if not isinstance(hook, MutedHook)
            }
        )
    free_cublas_workspaces()  # transformers loads into one large segment, which a workspace inside it would pin.
    torch.cuda.empty_cache()
    return moved


def _enter_gpus(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        for each in (tensor, tensor.grad) if tensor.grad is not None else (tensor,):
            assign(each, on_host(each).to(each.device))


def return_to_gpus(model: nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Really put a small model, and its optimizers' state, on the GPUs that they report."""
    backed = [each for each in (*weights_of(model).values(), *_states(optimizers)) if isinstance(each, HostBacked)]
    if backed and may_stay(backed[0].device, size_bytes(backed)):
        if any(map(in_graph, backed)):
            gc.collect()  # The graph of a second derivative may be garbage by now.
        held = aliased(dict(enumerate(backed)))
        _enter_gpus(each for number, each in enumerate(backed) if number not in held and not in_graph(each))
    if backed and has_room(backed[0].device, size_bytes(weights_of(model).values())):
        move_wrappers(model, backed[0].device)


def really_move_to_gpus(model: nn.Module) -> None:
    """Put a model's weights on the GPUs that they report, for an exporter. Raises if there is no room."""
    if backed := [each for each in weights_of(model).values() if shown_device(each)]:
        if not has_room(device := backed[0].device, nbytes := size_bytes(backed), 2):
            raise CaptureError(
                f"An exporter needs the model on one device, and {device} has no room for {format_bytes(nbytes)} of "
                "weights. Call `model.cpu()` first, and give it inputs on the CPU."
            )
        _enter_gpus(backed)


@contextmanager
def off_the_gpu(model: nn.Module) -> Iterator[None]:
    """Keep a model's weights in the host's memory for a while, since a worker may share their GPU."""
    device, moved = device_of(wrappers(model).values()), vacate_gpus(model)
    try:
        yield
    finally:
        _enter_gpus(moved)
        move_wrappers(model, device)


def quantize_for(gpu: torch.device, parameter: nn.Parameter, move: Callable[..., Any]) -> nn.Parameter:
    """Quantize a 4-bit weight in place, by its class's `move`, and leave it in the host's memory.

    The GPU does the work if it has room: it is quicker, and may round otherwise than the CPU.
    """
    move(parameter, gpu if has_room(gpu, size_bytes([parameter])) else "cpu")
    for tensor in (parameter, *state_tensors(parameter).values()):
        leave_gpu(tensor, shared=True)
    show_weights(nn.ParameterList([parameter]), gpu)
    return parameter


def _move_in_name_only(model: nn.Module, device: torch.device) -> None:
    """Do what moving a model to a GPU does, but leave its memory on the host."""
    for parameter in filter(awaits_quantization, model.parameters()):
        quantize_for(device, parameter, type(parameter).to)
    vacate_gpus(model)
    # A real move copies. What the script has taken from the model before must not follow its training.
    for table in (own_tensors(module)[1] for module in model.modules()):
        table.update({name: each.clone() for name, each in table.items() if each is not None and each.is_cpu})
    parameters = [each for each in model.parameters() if each.is_cpu and not (inside(each) or is_lazy(each))]
    for number in aliased(dict(enumerate(parameters))):
        parameters[number].data = parameters[number].data.clone()
    show_weights(model, device)


class Conversion(Unwatched):
    """Takes the place of what `model.to`, `model.cuda` and `model.cpu` end in."""

    def __init__(self, model: nn.Module, release: Callable[[], None] | None) -> None:
        """`release` makes the tensors of a model that runs as a pipeline ordinary ones again. Any other module really
        goes to a GPU if it may stay there."""
        self._model, self._release = model, release

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        weights = _unwrapped_weights(self._model) or list(wrappers(self._model).values())
        here = {tensor.device for tensor in weights}
        there = {convert(torch.empty(0, device=device)).device for device in here}
        if there != here:
            [device] = there
            if self._release is not None:
                self._release()
            frozen = not any(weight.requires_grad for weight in weights)
            if device.type == "cuda" and (self._release or not may_stay(device, size_bytes(weights), frozen=frozen)):
                _move_in_name_only(self._model, device)
        # A wrapper cannot be on a GPU in name only. It goes there if there is room, and is to be called here.
        gpu = next((each for each in there if each.type == "cuda"), None)
        stay = gpu and (self._release or not has_room(gpu, size_bytes(weights_of(self._model).values())))
        with swapped(self._model, lambda tensor: bool(stay and inside(tensor)), lambda _: None):
            return convert_module(self._model, convert, *args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self._model, MODULE_CONVERSION)


def apply_on_gpu(function: Any, args: tuple[Any, ...], plain: Callable[[], Any]) -> Any:
    """Apply a custom Function. Its backward makes gradients on the GPU, so the tensors that get them must be there."""
    shown = [arg for arg in args if isinstance(arg, (HostBacked, Handle)) and shown_device(arg) and arg.requires_grad]
    if not (shown and torch.is_grad_enabled()) or function.__module__.startswith("planner."):
        return plain()
    if fetched := {id(tensor): tensor.clone() for tensor in shown if isinstance(tensor, Handle)}:
        return function.apply(*(fetched.get(id(arg), arg) for arg in args))
    devices = {id(tensor): tensor.device for tensor in shown}
    with unhandled():
        moved = [torch.Tensor.to(arg, devices[id(arg)]) if id(arg) in devices else arg for arg in args]
    return function.apply(*moved)


class NoReplicas(Unwatched):
    """Takes the place of what `DataParallel` copies a module with."""

    def __call__(self) -> NoReturn:
        raise ConfigError(
            "`DataParallel` cannot copy a model that runs as a pipeline. Leave it out, and list the GPUs in the "
            "cluster. If Hugging Face's Trainer has added it, call `parallelize` before you make the Trainer."
        )


class BatchMover:
    """Brings the tensors of one call to the host, and its outputs back to the GPU that they came from."""

    def __init__(self, model: nn.Module) -> None:
        home = device_of(model.parameters())
        self._home = home if home.type == "cuda" else None
        self._origin: torch.device | None = None
        self._room_bytes = 4 * RESULT_BYTES
        if self._home and torch.cuda.memory_reserved(home) - torch.cuda.memory_allocated(home) > DRIVERS_SHARE_BYTES:
            torch.cuda.empty_cache()  # What the script has freed is of no use to a worker until then.

    def inward(self, tensor: torch.Tensor) -> torch.Tensor:
        """An argument as an ordinary tensor on the host. One that stands for a cache on the workers stays that."""
        resident = is_resident(tensor)
        tensor = tensor.clone() if isinstance(tensor, Handle) else tensor if resident else ordinary(tensor)
        self._home = None
        if not tensor.is_cuda:
            return tensor
        self._origin = self._origin or tensor.device
        return tensor if resident else tensor.cpu()

    def outward(self, value: Any) -> Any:
        """An output on the GPU of the arguments, or else of the model. A large one is there in name only, unless the
        script is to compute a loss from it and there is room."""
        if (device := self._origin or self._home) is None or not torch.is_tensor(value) or value.is_cuda:
            return value
        nbytes = size_bytes([value])
        if not is_resident(value):
            if value.layout != torch.strided or nbytes <= min(RESULT_BYTES, self._room_bytes):
                self._room_bytes -= nbytes
                return value.to(device)
            if value.requires_grad and not remote_future(value) and has_room(device, nbytes):
                return value.to(device)
        return show(value.view_as(value) if value.is_leaf and not remote_future(value) else value, device)
