"""The precision in which a model is captured and checked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from planner.capture.on_host import gpu_as_host
from planner.program.interpret import autocast
from planner.program.settings import without_tf32


@contextmanager
def precision_of_a_capture(device: torch.device, dtype: str | None, gpu: torch.device | None = None) -> Iterator[None]:
    """Autocast to `dtype` where the model is, and otherwise round as little as the device can.

    A model on the host follows CUDA's rules if the script has it on a `gpu`, or has only CUDA's autocast on.
    """
    with ExitStack() as stack:
        if device.type == "cuda":  # cuDNN chooses by the batch size whether it uses TF32.
            stack.enter_context(without_tf32())
        elif gpu or (torch.is_autocast_enabled("cuda") and not torch.is_autocast_enabled("cpu")):
            stack.enter_context(gpu_as_host(gpu))
        stack.enter_context(autocast(device, dtype))
        yield
