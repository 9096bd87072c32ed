"""The accelerators that this process's torch sees, and their kinds."""

from __future__ import annotations

import torch


def gpu_count(device_type: str) -> int:
    """The number of devices of a type. A type that this torch does not know has none."""
    # Before `torch.accelerator`, torch lacks much of what a worker asks of the other types.
    known = device_type == "cuda" or hasattr(torch, "accelerator")
    # `is_available` would start CUDA, which a fork of this process could then not use.
    return getattr(torch, device_type).device_count() if known else 0


def local_gpus() -> list[str]:
    """The GPUs that get a worker unasked. Apple's has no float64, and so serves only where it is named."""
    found = torch.accelerator.current_accelerator() if hasattr(torch, "accelerator") else None
    device_type = "xpu" if found is not None and found.type == "xpu" else "cuda"
    return [f"{device_type}:{index}" for index in range(gpu_count(device_type))]


def kind_of(device: torch.device) -> str:
    """A device's type, or `rocm` for an AMD card, which torch presents as `cuda`."""
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type
