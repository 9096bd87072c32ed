"""Reads into the host's memory the large files of tensors that a script loads onto a GPU which workers may fill."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

import safetensors.torch
import torch
from torch import nn

from planner import patches
from planner.capture.call import weights_of
from planner.capture.on_host import named_gpu
from planner.frontend.tensors.gpu_room import DRIVERS_SHARE_BYTES
from planner.frontend.tensors.host_backed import show
from planner.program.torch_internals import leaves, storage_id

_PLAIN = (torch.Tensor, nn.Parameter)


@patches.Shared
def keep_files_off_the_gpus() -> Iterator[patches.Patch]:
    """The patches that a launch and each open pipeline hold."""
    reason = "A large file of tensors must not fill a GPU whose memory belongs to a worker."
    yield patches.wrap(torch, "load", _load, "pipeline", reason)
    yield patches.wrap(safetensors.torch, "load_file", _load_file, "pipeline", reason)


def _stays_off(file: Any) -> bool:
    named = isinstance(file, (str, os.PathLike)) and os.path.isfile(file)
    return named and os.path.getsize(file) > DRIVERS_SHARE_BYTES and torch.cuda.is_available()


def _load_file(read: Any, filename: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
    if (gpu := named_gpu(device)) is None or not _stays_off(filename):
        return read(filename, device, *args, **kwargs)
    return {name: show(tensor.clone(), gpu) for name, tensor in read(filename, "cpu", *args, **kwargs).items()}


def _load(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A file whose tensors are not all in plain containers or modules is loaded as ever."""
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
    return loaded
