"""The weights that one worker holds, with their gradients and optimizer state.

A weight's own `.grad` collects the *pending* gradient of the latest call. Only `commit` adds that to the gradient that
the user sees, so a loss that is dropped leaves no trace.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from planner.errors import ConfigError
from planner.program import optimizers
from planner.program.mapped import is_mapped
from planner.program.operators import MayImport
from planner.protocol.job_messages import GRADIENT_EDITS, WeightParts
from planner.worker.offload import Offloader
from planner.worker.residents import ResidentStore


def _sparse_indices(grad: torch.Tensor | None) -> torch.Tensor | None:
    return grad.coalesce().indices() if grad is not None and grad.is_sparse else None


class Store:
    """This worker's weights, committed gradients and optimizer state, by key."""

    def __init__(self, offloader: Offloader) -> None:
        self.offloader, self._device, self._put = offloader, offloader.device, offloader.device.put
        self.weights: dict[str, torch.Tensor] = {}
        self.grads: dict[str, torch.Tensor] = {}
        self.states: dict[str, dict[str, Any]] = {}
        self.resident = ResidentStore()
        """What calls have left here for later ones."""
        self.between_pieces: dict[int, Any] = {}
        """The values of calls in pieces."""
        self.kept: dict[int, dict[int, dict[str, torch.Tensor]]] = {}
        """Under the latest call's number, the results of each micro-batch that the loop may yet read."""

    def write(self, entries: Mapping[str, WeightParts]) -> None:
        """Set the parts that each entry gives. A gradient of None is removed."""
        for key, entry in entries.items():
            if "start" in entry:
                self.weights[key].detach().narrow(0, entry["start"], len(entry["weight"])).copy_(entry["weight"])
            elif "weight" in entry and key in self.weights:
                self.weights[key].detach().copy_(entry["weight"])
            elif "weight" in entry:
                self.weights[key] = self.offloader.place(key, entry["weight"])
            if entry.get("grad") is not None and (indices := entry.get("sparse_indices")) is not None:
                values = self._put(entry["grad"][tuple(indices)])
                self.grads[key] = torch.sparse_coo_tensor(
                    self._put(indices), values, entry["grad"].shape, check_invariants=True
                )
            elif entry.get("grad") is not None:
                self.bring_back([key])
                self.grads[key] = torch.empty_like(self.weights[key], requires_grad=False).copy_(entry["grad"])
            elif "grad" in entry:
                self.grads.pop(key, None)
            if "state" in entry and key in self.offloader.offloaded_state:
                self.states[key] = self.offloader.offload_state(entry["state"], self.states.get(key, {}))
            elif "state" in entry:
                # torch keeps the count of steps on the CPU, so that reading it needs no synchronisation.
                self.states[key] = {name: v if name == "step" else self._put(v) for name, v in entry["state"].items()}

    def bring_back(self, keys: Iterable[str]) -> None:
        """Keep these weights on the device from now on, if they rest."""
        for key in self.weights.keys() & set(keys):
            if is_mapped(self.weights[key]):
                self.weights[key] = self.offloader.bring_back(self.weights[key])

    def read(self, keys: Iterable[str], parts: Sequence[str]) -> dict[str, WeightParts]:
        """The named parts of each weight's entry."""
        entries = {}
        for key in keys:
            grad = self.grads.get(key) if "grad" in parts else None
            entry = {
                "weight": self.weights[key].detach(),
                "grad": None if grad is None else grad.to_dense(),
                "state": self.states.get(key, {}),
                "sparse_indices": _sparse_indices(self.grads.get(key)) if "sparse_indices" in parts else None,
            }
            entries[key] = {part: entry[part] for part in parts}
        return entries

    def forget(self, keys: Iterable[str]) -> None:
        """Drop these weights, with their gradients and state."""
        for key in keys:
            for table in (self.weights, self.grads, self.states):
                table.pop(key, None)

    def drop_pending(self) -> None:
        """Drop every pending gradient."""
        for weight in self.weights.values():
            weight.grad = None

    def commit(self, scale: float, keys: Iterable[str]) -> None:
        """Add the pending gradients, times `scale`, to those that the user sees."""
        for key in self.weights.keys() & set(keys):
            pending, self.weights[key].grad = self.weights[key].grad, None
            if pending is None:
                raise ConfigError(f"The pending gradient of {key} is gone. Call the model again before `backward()`.")
            if key not in self.grads:
                self.grads[key] = pending if scale == 1 else pending.mul_(scale)
            elif self.grads[key].is_sparse:
                self.grads[key] = pending.mul_(scale) + self.grads[key]
            else:
                self.grads[key].add_(pending, alpha=scale)

    def edit_grads(self, operator: str | None, arguments: Sequence[Any], keys: Iterable[str]) -> None:
        """Apply one of `GRADIENT_EDITS` to each gradient, or with None remove it."""
        for key in self.grads.keys() & set(keys):
            if operator is None:
                del self.grads[key]
            else:
                GRADIENT_EDITS[operator](self.grads[key], *arguments)

    def norms(self, order: float, keys: Iterable[str]) -> dict[str, float]:
        """The norm of each gradient, after one wait for all. One without elements has 0."""
        grads = {key: self.grads[key].to_dense() for key in keys}
        norms = {key: torch.linalg.vector_norm(grad, order if grad.numel() else 2) for key, grad in grads.items()}
        return {key: norm.item() for key, norm in self._device.download(norms)().items()}

    def step(self, description: optimizers.Description, may_import: MayImport) -> optimizers.Changes:
        """Step the described optimizer on the committed gradients, and drop the pending ones."""
        for key, weight in self.weights.items():
            weight.grad = self.grads.get(key)
        offloaded = self.offloader.offloaded_state & self.weights.keys()
        turns = [list(self.weights)]
        if offloaded and optimizers.is_separable(optimizers.find_class(description, may_import)):
            turns = [[key for key in self.weights if key not in offloaded], *([key] for key in offloaded)]
        try:
            return [change for keys in turns for change in self._step(description, keys, may_import)]
        finally:
            self.drop_pending()

    def _step(self, description: optimizers.Description, keys: list[str], may_import: MayImport) -> optimizers.Changes:
        offloaded = self.offloader.offloaded_state.intersection(keys)
        states = {key: self.states[key] for key in keys if key in self.states}
        states.update({key: self.offloader.fetch_state(states[key]) for key in offloaded & states.keys()})
        if any(group.get("fused") or group.get("capturable") for group in description["groups"]):
            states, description = self._put((states, description))
        changes = optimizers.step(description, {key: self.weights[key] for key in keys}, states, may_import)
        for key, state in states.items():
            self.states[key] = (
                self.offloader.offload_state(state, self.states.get(key, {})) if key in offloaded else state
            )
        return changes
