"""Refuses the tensors of a model that workers cannot take."""

from __future__ import annotations

import torch
from torch import nn

from planner.errors import CaptureError, ConfigError
from planner.frontend.tensors.aliases import overlaps
from planner.frontend.tensors.handles import Handle
from planner.frontend.tensors.weights import Weights


def refuse_unusable_tensors(tensors: dict[str, torch.Tensor], owner: Weights | None) -> None:
    """Raise for tensors with which no call can run: another pipeline's, and empty ones."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Handle) and (owner is None or owner.key_of(tensor) is None):
            raise ConfigError(f"{name} already belongs to another pipeline. Call `close()` on that one first.")
        if tensor.is_meta:
            raise ConfigError(
                f"{name} is on the meta device. Pass `weights=` to `parallelize` with its safetensors files, or load "
                "its values before the first call."
            )


def refuse_foreign_tensors(tensors: dict[str, torch.Tensor], owner: Weights | None) -> None:
    """Raise for tensors that workers cannot take: unusable ones, and those that share memory."""
    refuse_unusable_tensors(tensors, owner)
    for pair in overlaps({name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Handle)}):
        if any(isinstance(tensors[name], nn.Parameter) for name in pair):
            raise CaptureError(
                f"{pair[0]} and {pair[1]} are different tensors in the same memory, which workers cannot share. To tie "
                "them, assign the same Parameter to both; otherwise clone one."
            )
