"""What each maker's devices do otherwise than an `Accelerator`."""

from __future__ import annotations

import os
from typing import Any

import torch

from planner.errors import ConfigError
from planner.protocol import machine
from planner.spec.builds import why_no_kernels
from planner.worker.devices.accelerator import Accelerator, AsAccelerator
from planner.worker.devices.streams import StreamedAccelerator

_APART_FLOPS_FOR_EACH_MULTIPROCESSOR = 2**28
_MPS_USUAL_FRACTION = 1.7
"""The share of the recommended memory that torch allows by default."""


class CudaDevice(StreamedAccelerator):
    """An NVIDIA GPU. NVML, which fails on Jetsons, is not used."""

    def _choose_runtime(self) -> Any:
        """`torch.cuda` is the same in every release, so a Jetson's torch 2.1 runs the code that others do."""
        return AsAccelerator(self._module)

    def _shares_host_memory(self) -> bool:
        return bool(getattr(self._properties(), "is_integrated", False))

    def _identity(self) -> str:
        # Old versions of torch give no UUID, and an index means something only with the list of visible devices.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        physical = visible[self.torch.index or 0].strip() if visible[0] else str(self.torch.index)
        return str(getattr(self._properties(), "uuid", physical))

    def _sleeping_event(self) -> Any:
        return self._module.Event(blocking=True)

    def activate(self) -> None:
        card, built = self._properties(), self._module.get_arch_list()
        capability, integrated = (card.major, card.minor), self._shares_host_memory()
        if reason := why_no_kernels(card.name, capability, built, torch.__version__, integrated=integrated):
            raise ConfigError(reason)
        self.least_apart_flops = card.multi_processor_count * _APART_FLOPS_FOR_EACH_MULTIPROCESSOR
        super().activate()

    def lacks_bf16(self) -> bool:
        return self._properties().major < 8


class RocmDevice(CudaDevice):
    """An AMD GPU, which ROCm's build of torch serves as `cuda`."""

    def _architecture(self) -> str:
        return getattr(self._properties(), "gcnArchName", "").partition(":")[0]

    def activate(self) -> None:
        built, own = self._module.get_arch_list(), self._architecture()
        if built and own and not any(each.partition(":")[0] == own or "generic" in each for each in built):
            raise ConfigError(
                f"torch {torch.__version__} has no kernels for {self.description()} ({own}): it was built for "
                f"{', '.join(built)}. Install a ROCm build that has them, or use this machine's CPU."
            )
        super().activate()

    def lacks_bf16(self) -> bool:
        return self._architecture().startswith(("gfx900", "gfx906", "gfx10"))


class XpuDevice(StreamedAccelerator):
    """An Intel GPU."""

    def _shares_host_memory(self) -> bool:
        return bool(getattr(self._properties(), "is_integrated_gpu", False))

    def lacks_bf16(self) -> bool:
        return not self._module.is_bf16_supported(including_emulation=False)


class MpsDevice(Accelerator):
    """An Apple GPU. It has one queue, and the host's memory."""

    def _shares_host_memory(self) -> bool:
        return True

    def _reserved_bytes(self) -> int:
        return self._module.driver_allocated_memory()

    def _unreserved_bytes(self) -> int:
        return min(super()._unreserved_bytes(), self._module.recommended_max_memory() - self._reserved_bytes())

    def _cap_allocator(self, nbytes: float) -> None:
        fraction = nbytes / self._module.recommended_max_memory()
        self._module.set_per_process_memory_fraction(min(fraction, _MPS_USUAL_FRACTION))

    def _enter(self) -> None:
        """There is only one."""

    def description(self) -> str:
        return f"the GPU of {machine.processor()}"

    def used_bytes(self) -> int:
        return self._module.current_allocated_memory()

    def take_peak_bytes(self) -> int | None:
        return None

    def empty_cache(self) -> None:
        self._module.empty_cache()

    def wait(self) -> None:
        self._module.synchronize()
