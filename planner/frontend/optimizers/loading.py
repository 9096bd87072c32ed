"""Keeps the state that an optimizer loads off the GPU that its parameters only report."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.optim import Optimizer

from planner.frontend.tensors.host_backed import not_shown, show, shown_device
from planner.program.nested import map_tensors


def keep_loaded_state_on_the_host() -> None:
    """Change `load_state_dict`, which would put all state on that GPU. It does as before for other parameters."""
    _wrap_loading(Optimizer)
    if library := sys.modules.get("bitsandbytes.optim.optimizer"):
        _wrap_loading(library.Optimizer8bit)


def _copy(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return show(tensor.to("cpu", copy=True), device)


@functools.cache
def _wrap_loading(cls: Any) -> None:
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
