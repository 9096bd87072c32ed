"""The memory of the host, and of the GPU on which a script sees its model."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from planner.protocol.machine import free_memory_bytes


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on a device."""
    if device.type != "cuda":
        return free_memory_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def size_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes of all their elements. A lazy one has none yet."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The device of the first tensor, or the CPU."""
    return next((tensor.device for tensor in tensors), torch.device("cpu"))
