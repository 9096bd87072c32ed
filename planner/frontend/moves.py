"""Lets a script that was written for one GPU move its model and its batches as it always did.

The model's own device says only where the script sees its tensors, and where the model is captured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.capture.memory import device_of, free_bytes, size_bytes
from planner.capture.state import Unwatched
from planner.errors import ConfigError
from planner.frontend.tensors.handles import Handle
from planner.frontend.tensors.later import ordinary
from planner.program.torch_internals import MODULE_CONVERSION, convert_module, in_graph, storage_users

_SHARE_OF_A_GPU = 0.175
"""The rest is for comparing the model with its capture, and for a worker that shares the GPU."""


class Conversion(Unwatched):
    """Takes the place of what `model.to`, `model.cuda` and `model.cpu` end in."""

    def __init__(
        self,
        model: nn.Module,
        release: Callable[[], None],
        tell: Callable[[str], None],
        fits: Callable[[list[torch.Tensor], torch.device], bool] = lambda *_: False,
    ) -> None:
        """`release` makes all of the model's tensors ordinary ones again. `fits` may let weights move to a GPU that
        has no room to compare them with a capture."""
        self._model, self._release, self._tell, self._fits = model, release, tell, fits

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        def converted(like: torch.Tensor) -> torch.Tensor:
            return convert(torch.empty(0, dtype=like.dtype, device=like.device))

        weights = list(weights_of(self._model).values())
        here, there = device_of(weights), device_of(map(converted, weights))
        to_gpu = there != here and there.type == "cuda"
        if to_gpu and size_bytes(weights) > _SHARE_OF_A_GPU * free_bytes(there) and not self._fits(weights, there):
            self._tell(
                f"The model stays on {here}, since {there} has too little room for it. The workers compute all the "
                f"same, and batches on {there} give outputs there."
            )
            return convert_module(self._model, lambda tensor: tensor.to(converted(tensor).dtype), *args, **kwargs)
        if there != here:
            self._release()
        return convert_module(self._model, convert, *args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self._model, MODULE_CONVERSION)


class NoReplicas(Unwatched):
    """Takes the place of what `DataParallel` copies a module with."""

    def __call__(self) -> NoReturn:
        raise ConfigError(
            "`DataParallel` cannot copy a model that runs as a pipeline. Leave it out, and list the GPUs in the "
            "cluster. If Hugging Face's Trainer has added it, call `parallelize` before you make the Trainer."
        )


class Batches:
    """Brings the tensors of one call to the model's device, and its outputs back to theirs."""

    def __init__(self, model: nn.Module) -> None:
        self._home = device_of(model.parameters())
        self._origin: torch.device | None = None

    def inward(self, tensor: torch.Tensor) -> torch.Tensor:
        """An argument as an ordinary tensor that the model can take."""
        tensor = tensor.clone() if isinstance(tensor, Handle) else ordinary(tensor)
        if not tensor.is_cuda or tensor.device == self._home:
            return tensor
        self._origin = self._origin or tensor.device
        return tensor.to(self._home)

    def outward(self, value: Any) -> Any:
        """An output on the device that the arguments came from."""
        return value.to(self._origin) if self._origin and torch.is_tensor(value) else value


@contextmanager
def off_the_gpu(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.device]]:
    """Keep weights in the host's memory while workers are measured and filled, since one may share their GPU.

    Yields the device of each that was moved. Those that have not become handles by the end go back there.
    """
    homes: dict[str, torch.device] = {}
    torch.clear_autocast_cache()  # It holds the weights, and a copy of each.
    try:
        for key, tensor in tensors.items():
            on_gpu = not isinstance(tensor, Handle) and tensor.is_cuda
            if on_gpu and tensor.grad is None and storage_users(tensor) == 1 and not in_graph(tensor):
                homes[key], tensor.data = tensor.device, tensor.data.cpu()
        torch.cuda.empty_cache()
        yield homes
    finally:
        for key, device in homes.items():
            if not isinstance(tensors[key], Handle):
                tensors[key].data = tensors[key].data.to(device)
        torch.cuda.empty_cache()
