"""Hugging Face's Trainer."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn


def attributes(model: nn.Module) -> dict[str, Any]:
    """What to hang on a model, so that the Trainer behaves as on one GPU where it sees several.

    It would wrap the model in `DataParallel` and multiply the batch size, unless a device map has several entries.
    """
    several = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    if "transformers" not in sys.modules or torch.cuda.device_count() < 2 or several:
        return {}
    return {"hf_device_map": {f"stage {index}": index for index in range(torch.cuda.device_count())}}
