"""Runs a layer for the driver to compare, on a device that the plan may have filled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from planner.errors import ConfigError
from planner.program.batch import Values
from planner.program.mapped import MappedMemory, is_mapped
from planner.program.nested import map_tensors
from planner.protocol.errors import LACKS_MEMORY
from planner.protocol.job_messages import TrialLayer
from planner.worker.context import JobContext
from planner.worker.devices import Device
from planner.worker.measuring import trial

ROOM_TO_SPARE = 4
"""How many times the size of a trial's weights and inputs is taken to be enough for it."""


def in_memory(value: Any, device: Device) -> list[torch.Tensor]:
    """The tensors of a value that take a device's memory, one for each storage."""
    found: dict[int, torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and tensor.device == device.torch and not is_mapped(tensor):
            found[tensor.untyped_storage().data_ptr()] = tensor

    map_tensors(note, value)
    return list(found.values())


def sketch_beside(layer: TrialLayer, held: Any, context: JobContext, folder: Path) -> Values | str:
    """What `trial.sketch` gives. If memory is short, some of the `held` tensors wait in a file, and then all."""
    device = context.device
    enough_bytes = ROOM_TO_SPARE * sum(math.prod(shape) * dtype.itemsize for dtype, shape in layer.made_up.values())
    context.retained.make_room(enough_bytes)
    try:
        trial.import_libraries(layer, device.torch, context.may_import)
    except ConfigError as error:
        return trial.in_words(error)
    for wanted_bytes in (0, enough_bytes, math.inf):
        if wanted_bytes:
            context.retained.keep_only(())
        with _freeing(wanted_bytes, in_memory(held, device), device, folder) as freed_bytes:
            with device.trying(math.inf, -freed_bytes):
                found = trial.sketch(layer, device.torch, context.may_import)
            if found == LACKS_MEMORY:
                device.release_memory()
        if found != LACKS_MEMORY:
            break
    return found


@contextmanager
def _freeing(nbytes: float, tensors: list[torch.Tensor], device: Device, folder: Path) -> Iterator[int]:
    files, freed_bytes = MappedMemory(folder), 0
    with ExitStack() as stack:
        for tensor in sorted(tensors, key=lambda tensor: -tensor.nbytes):
            if freed_bytes < nbytes and tensor.numel():
                stack.enter_context(device.set_aside(tensor, files))
                freed_bytes += tensor.nbytes
        yield freed_bytes
