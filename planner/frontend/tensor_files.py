"""Reads into the host's memory the large files of tensors that a script loads onto a GPU which workers may fill."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

import safetensors.torch
import torch
from torch import nn

from planner.capture.call import weights_of
from planner.capture.on_host import named_gpu
from planner.frontend.moves import DRIVERS_SHARE_BYTES
from planner.frontend.optimizers.on_host import adapt_optimizers
from planner.frontend.tensors.host_backed import show
from planner.program.torch_internals import leaves, storage_id

_PLAIN = (torch.Tensor, nn.Parameter)
_OWNERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""The launch and the pipelines that are open. Without any, the wrapped functions do as before."""


def keep_files_off_the_gpus(owner: object) -> Callable[[], None]:
    """Do so until `owner` is gone, or the result is called."""
    _wrap_loaders()
    _OWNERS.add(owner)
    return functools.partial(_OWNERS.discard, owner)


@functools.cache
def _wrap_loaders() -> None:
    vars(torch)["load"] = _restoring_on_the_host(torch.load)
    vars(safetensors.torch)["load_file"] = _reading_on_the_host(safetensors.torch.load_file)


def _stays_off(file: Any) -> bool:
    named = bool(_OWNERS) and isinstance(file, (str, os.PathLike)) and os.path.isfile(file)
    return named and os.path.getsize(file) > DRIVERS_SHARE_BYTES and torch.cuda.is_available()


def _reading_on_the_host(read: Any) -> Any:
    @functools.wraps(read)
    def reading(filename: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
        if (gpu := named_gpu(device)) is None or not _stays_off(filename):
            return read(filename, device, *args, **kwargs)
        adapt_optimizers()
        return {name: show(tensor.clone(), gpu) for name, tensor in read(filename, "cpu", *args, **kwargs).items()}

    return reading


def _restoring_on_the_host(load: Any) -> Any:
    """Wrap `torch.load`. A file whose tensors are not all in plain containers or modules is loaded as ever."""

    @functools.wraps(load)
    def restoring(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (_stays_off(f) and (map_location is None or named_gpu(map_location))):
            return load(f, map_location, *args, **kwargs)
        gpus: dict[int, torch.device] = {}

        def place(storage: Any, saved_on: str) -> Any:
            if gpu := named_gpu(saved_on if map_location is None else map_location):
                gpus[storage_id(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))] = gpu
            return storage

        loaded = load(f, place, *args, **kwargs)
        found = (weights_of(leaf).values() if isinstance(leaf, nn.Module) else [leaf] for leaf in leaves(loaded))
        tensors = [each for each in chain(*found) if type(each) in _PLAIN and each.layout == torch.strided]
        if gpus.keys() - set(map(storage_id, tensors)):
            return load(f, map_location, *args, **kwargs)
        for tensor in tensors:
            show(tensor, gpus.get(storage_id(tensor)))
        adapt_optimizers()
        return loaded

    return restoring
