"""Finds how coarsely a run of `--verify` has really computed. On most devices, allowing TF32 does nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.nn import functional as F

from planner.program.compare import least_tolerance_of, pattern, tolerance_of
from planner.program.settings import current_settings

TOLERANCES = {
    "float32": tolerance_of(torch.float32),
    "TF32": tolerance_of(torch.float16),
    "float16": least_tolerance_of(torch.float16),
    "bfloat16": least_tolerance_of(torch.bfloat16),
}
"""The tolerance of each arithmetic, by name. Libraries compute some parts in float32 even in a float64 model."""
HALF = ("float16", "bfloat16")
"""Those in which a tensor may differ further, if a run in float32 shows that it is rounded so much."""
_CUDNN = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase)


def has_tf32(device: torch.device) -> bool:
    """Whether a device of this process can round float32 to TF32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def uses_tf32(models: Iterable[nn.Module]) -> bool:
    """Whether a GPU that can would do so for these models. For convolutions and RNNs that is torch's default."""
    settings = current_settings()
    products = (
        settings.get("matmul_precision", "highest") != "highest" or settings.get("cuda.matmul.fp32_precision") == "tf32"
    )
    cudnn = settings.get("cudnn.allow_tf32", settings.get("cudnn.conv.fp32_precision") == "tf32")
    return products or (cudnn and any(isinstance(each, _CUDNN) for model in models for each in model.modules()))


def arithmetic_of_the_cpu() -> str:
    """What this processor makes of float32 under torch's switches, by a trial. A few can round it as a GPU does."""
    matrix = pattern([128, 128], torch.empty(0, dtype=torch.float32, device="cpu"))

    def error(function: Callable[[torch.Tensor], torch.Tensor]) -> float:
        exact = function(matrix.double())
        return float((function(matrix) - exact).norm() / exact.norm())

    with torch.autocast("cpu", enabled=False):
        worst = max(map(error, (lambda x: x @ x, lambda x: F.conv2d(x.view(4, 16, 16, 16), x.view(64, 16, 4, 4)))))
    return "float32" if worst < 1e-5 else "TF32" if worst < 1e-3 else "bfloat16"
