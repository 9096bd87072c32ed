"""Models built on the meta device."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.errors import ConfigError
from planner.frontend.saving import all_names
from planner.frontend.stand_ins import swapped
from planner.program.files import TensorFiles


def map_weights(model: nn.Module, source: str | os.PathLike[str]) -> None:
    """Give a model the tensors of safetensors files. They are mapped, so the model need not fit in memory."""
    path = Path(source)
    paths = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not paths:
        raise ConfigError(f"{path} holds no .safetensors file. Give such a file, or a folder of them.")
    files, every = TensorFiles(paths), all_names(model, persistent_only=False)
    found = []
    for key, tensor in weights_of(model).items():
        # A file may hold any one name of a tied weight, and may lack the prefix that a head adds to its base model.
        own = every.get(id(tensor), [key])
        names = [*own, *(name.partition(".")[2] for name in own)]
        name = next((name for name in names if name in files.shapes), None)
        if name is None and tensor.is_meta:
            raise ConfigError(
                f"{key} is on the meta device, and {path} does not hold it. Give it a value first; "
                "`accelerate.init_empty_weights()` builds a model whose buffers keep theirs."
            )
        if name is not None and files.shapes[name] != list(tensor.shape):
            raise ConfigError(
                f"{key} is {list(tensor.shape)}, but {files.shapes[name]} in {path}. Give this model's files."
            )
        if name is not None:
            found.append((tensor, name))
    for tensor, name in found:
        value = files[name].to(tensor.dtype)
        if tensor.is_meta:
            fill_meta(tensor, value)
        else:
            tensor.detach().copy_(value)


def fill_meta(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Give a tensor on the meta device a value's memory, in place, so that what holds it keeps holding it."""
    value = value.detach()
    filled = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    torch.utils.swap_tensors(tensor, filled)


def hollow(model: nn.Module) -> AbstractContextManager[bool]:
    """Put memory that is never touched in place of what is on the meta device. Yields whether there was any."""

    def make(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(torch.empty_like(tensor, device="cpu"), tensor.requires_grad)
        return torch.zeros_like(tensor, device="cpu")

    return swapped(model, lambda tensor: tensor.is_meta, make)
