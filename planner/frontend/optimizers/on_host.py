"""Lets optimizers work on parameters that report a GPU and have the host's memory."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.optim import Optimizer

from planner.frontend.tensors.host_backed import HostBacked, empty_like, not_shown, show, shown_device
from planner.program.nested import map_tensors
from planner.program.torch_internals import around_grouping_by_device


def adapt_optimizers() -> None:
    """Change two functions for good, since such parameters outlive their pipeline. Other tensors fare as before."""
    _wrap_grouping()
    _wrap_loading(Optimizer)
    if library := sys.modules.get("bitsandbytes.optim.optimizer"):
        _wrap_loading(library.Optimizer8bit)


@functools.cache
def _wrap_grouping() -> None:
    """Fused and `foreach` steps sort their tensors by device in C++, which sees the host."""

    def group(plain: Any, lists: list[list[Any]], with_indices: bool = False) -> Any:
        if not any(isinstance(tensor, HostBacked) for tensors in lists for tensor in tensors):
            return plain(lists, with_indices)
        return {
            key: ([[own[i] for i in indices] if own else [] for own in lists], indices if with_indices else [])
            for key, (_, indices) in plain(map_tensors(empty_like, lists), True).items()
        }

    around_grouping_by_device(group)


def _copy(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return show(tensor.to("cpu", copy=True), device)


@functools.cache
def _wrap_loading(cls: Any) -> None:
    """`load_state_dict` would really put all state on the GPU."""
    plain = cls.load_state_dict

    @functools.wraps(plain)
    def load_state_dict(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        shown = {p: device for group in optimizer.param_groups for p in group["params"] if (device := shown_device(p))}
        with not_shown(shown):
            result = plain(optimizer, *args, **kwargs)
        for parameter, device in shown.items():
            state = optimizer.state.get(parameter, {})
            for name in state.keys() - {"step"}:  # A copy, as on a real GPU: the script may go on using its own.
                state[name] = map_tensors(functools.partial(_copy, device), state[name])
        return result

    cls.load_state_dict = load_state_dict
