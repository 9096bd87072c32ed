"""What differs between kinds of device. To add a kind, subclass `Accelerator` and name it in `_KINDS`."""

from __future__ import annotations

import torch

from planner.errors import ConfigError
from planner.program.accelerators import gpu_count, kind_of, local_gpus
from planner.spec.builds import device_name
from planner.worker.devices.base import Device as Device
from planner.worker.devices.vendors import CudaDevice, MpsDevice, RocmDevice, XpuDevice

_KINDS = {"cuda": CudaDevice, "rocm": RocmDevice, "xpu": XpuDevice, "mps": MpsDevice}
_BUILDS = {
    "cuda": "a CUDA build of torch that suits the driver, or ROCm's for an AMD card",
    "xpu": "the XPU build of torch 2.9 or later",
    "mps": "torch 2.9 or later on a Mac with Apple silicon",
}


def _usable(device_type: str) -> int:
    """The number of devices of a type, unless their driver does not suit this torch."""
    return (count := gpu_count(device_type)) and count * getattr(torch, device_type).is_available()


def open_device(text: str | None) -> Device:
    """The device of that name. By default the first GPU, if there is one."""
    try:
        name = (
            next((each for each in local_gpus() if _usable(each.partition(":")[0])), "cpu")
            if text is None
            else device_name(text)
        )
    except ValueError as error:
        raise ConfigError(f"{error}.") from None
    if name == "cpu":
        return Device(torch.device("cpu"))
    device_type, _, index = name.partition(":")
    if int(index) >= (count := _usable(device_type)):
        remedy = f"Count from {device_type}:0." if count else f"Use cpu, or install {_BUILDS[device_type]}."
        raise ConfigError(f"There is no {text}: torch {torch.__version__} sees {count} GPUs on this machine. {remedy}")
    return _KINDS[kind_of(where := torch.device(name))](where)
