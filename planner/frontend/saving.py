"""Gathers a job's whole state from wherever its parts are, and puts one back."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from planner.capture.check import weights_of
from planner.driver.checkpoint import Checkpoint, write_checkpoint
from planner.driver.recovery import Engine
from planner.errors import ConfigError, warn
from planner.frontend.optimizers.adoption import Adopted
from planner.frontend.optimizers.saved import SavedOptimizer, saved_optimizers
from planner.frontend.randomness import random_state, set_random_state
from planner.frontend.tensors.weights import Weights
from planner.program.nested import outline
from planner.program.torch_internals import own_tensors, unsaved_buffers
from planner.worker.store import Entry


def all_names(model: nn.Module, *, persistent_only: bool) -> dict[int, list[str]]:
    """For the id of each parameter and buffer, every name that it has in the model."""
    names: dict[int, list[str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (item for table in own_tensors(module) for item in table.items()):
            if tensor is not None and not (persistent_only and name in unsaved_buffers(module)):
                names.setdefault(id(tensor), []).append(f"{prefix}.{name}".lstrip("."))
    return names


def names_in_state_dict(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """For each weight: several names if it is tied, none if it is a buffer that is not saved."""
    every = all_names(model, persistent_only=True)
    return {key: tuple(every.get(id(tensor), ())) for key, tensor in weights_of(model).items()}


def _entry_of(tensor: torch.Tensor) -> Entry:
    return {"weight": tensor.detach(), "grad": None if tensor.grad is None else tensor.grad.to_dense(), "state": {}}


def _fill(tensor: torch.Tensor, entry: Entry) -> None:
    with torch.no_grad():
        tensor.copy_(entry["weight"])
    if isinstance(tensor, nn.Parameter):
        tensor.grad = None if entry["grad"] is None else entry["grad"].to(tensor.device, tensor.dtype, copy=True)


class Saver:
    """Writes and reads the checkpoints of one job."""

    def __init__(self, model: nn.Module, weights: Weights, engine: Engine) -> None:
        self._model, self._weights, self._engine = model, weights, engine
        self._unclaimed: list[SavedOptimizer] = []
        """What was loaded for optimizers that have not stepped yet, and so are not known."""

    def _keys(self) -> dict[int, str]:
        return {id(tensor): key for key, tensor in weights_of(self._model).items()}

    def save(self, folder: Path, adopted: Adopted, step: int, extra: dict[str, Any] | None, *, strict: bool) -> None:
        """Write a checkpoint. Unless it is `strict`, an optimizer that cannot be stored is only named in it."""
        self._weights.flush()
        tensors, keys = weights_of(self._model), self._keys()
        remote = [key for key, tensor in tensors.items() if self._weights.key_of(tensor)]
        local = {key: _entry_of(tensor) for key, tensor in tensors.items() if not self._weights.key_of(tensor)}
        saved = []
        for optimizer, stepper in adopted:
            stepper.state.follow(optimizer)
            saved.append(SavedOptimizer.of(optimizer, keys, stepper.state.only_remote(), _entry_of, strict=strict))
        saved += self._unclaimed
        local |= {key: entry for number, each in enumerate(saved) for key, entry in each.entries(number).items()}
        facts = {"step": step, "optimizers": [each.facts for each in saved], "random": random_state()}
        entries = itertools.chain(local.items(), self._engine.stream(remote))
        outlines = outline(local) | self._engine.outlines(remote)
        write_checkpoint(folder, outlines, entries, names_in_state_dict(self._model), facts | {"extra": extra or {}})

    def load(self, checkpoint: Checkpoint, adopted: Adopted) -> None:
        """Restore a checkpoint. Nothing is changed unless all of it fits."""
        tensors = weights_of(self._model)
        stored = {key: shape for key, shape in checkpoint.shapes.items() if ":" not in key or key in tensors}
        for key in stored.keys() | tensors.keys():
            shape = list(tensors[key].shape) if key in tensors else None
            if stored.get(key) != shape:
                raise ConfigError(
                    f"{key} is {stored.get(key, 'absent')} in the checkpoint {checkpoint.folder}, and "
                    f"{'absent' if shape is None else shape} here. Load it into the model that it was saved from."
                )
        self.load_optimizers(checkpoint, adopted)
        for key, tensor in tensors.items():
            _fill(tensor, checkpoint.entry(key))
        self._weights.flush()
        set_random_state(checkpoint.facts["random"])

    def load_optimizers(self, checkpoint: Checkpoint, adopted: Adopted) -> None:
        """Give each optimizer what the checkpoint has of it, or no state if it had taken no step by then."""
        unclaimed, keys = saved_optimizers(checkpoint), self._keys()
        claims = [(optimizer, stepper, _claim(unclaimed, optimizer, keys)) for optimizer, stepper in adopted]
        if unclaimed and any(saved is None and optimizer in adopted.given for optimizer, _, saved in claims):
            raise ConfigError(
                f"The checkpoint {checkpoint.folder} was saved with {unclaimed[0].name} and its own parameter "
                f"groups. Use the same, or load {checkpoint.folder / 'model.safetensors'} alone."
            )
        for optimizer, stepper, saved in claims:
            stepper.state.forget(self._weights.tensors)
            dict.clear(optimizer.state)
            if saved is not None:
                saved.restore(optimizer, _fill)
        self._unclaimed = unclaimed

    def resume(self, optimizer: Optimizer) -> None:
        """Give an optimizer at its first step what a loaded checkpoint has of it, unless it has state already."""
        if not self._unclaimed:
            return
        name, remaining = type(optimizer).__name__, list(self._unclaimed)
        saved = _claim(remaining, optimizer, self._keys())
        if saved is None:
            warn(f"The loaded checkpoint has no state for this {name} and its parameter groups, so it starts afresh.")
        elif saved.outside:
            raise ConfigError(
                f"{name} also trains parameters outside the model, which `pipe.load` could not restore without it. "
                "Pass it to `parallelize`."
            )
        elif saved.is_blank(optimizer):
            saved.restore(optimizer, _fill)
        self._unclaimed = remaining


def _claim(unclaimed: list[SavedOptimizer], optimizer: Optimizer, keys: dict[int, str]) -> SavedOptimizer | None:
    index = next((index for index, saved in enumerate(unclaimed) if saved.fits(optimizer, keys)), None)
    if index is not None and unclaimed[index].state_dict is None:
        raise ConfigError(
            f"The state of {unclaimed[index].name} could not be stored in this checkpoint. Load its model.safetensors "
            "alone, with `model.load_state_dict`."
        )
    return None if index is None else unclaimed.pop(index)
