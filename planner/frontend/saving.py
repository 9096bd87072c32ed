"""Gathers a job's whole state from wherever its parts are, and puts one back."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from planner.capture.call import weights_of, weights_to_load
from planner.capture.quantized import wrappers
from planner.driver.checkpoint import MODEL_FILE, Checkpoint, place_in, remove_frozen, write_checkpoint
from planner.driver.interrupts import uninterrupted
from planner.driver.randomness import random_state
from planner.errors import ConfigError, WorkerError
from planner.frontend.frozen import already_loaded, frozen_sources
from planner.frontend.job import JobState
from planner.frontend.moves import return_to_gpus
from planner.frontend.optimizers.adoption import Adopted
from planner.frontend.optimizers.saved import SavedOptimizer, match, saved_optimizers
from planner.frontend.tensors.host_backed import beside
from planner.frontend.tensors.wrappers import guard_wrappers
from planner.program import optimizers
from planner.program.files import to_json
from planner.program.integrations import bitsandbytes
from planner.program.nested import outline
from planner.program.torch_internals import inside, own_tensors, unhandled, unsaved_buffers
from planner.protocol.errors import RemoteError
from planner.protocol.job_messages import PARTS, WeightParts

_DATA: Any = torch.Tensor.data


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
    for key, parameter in model.named_parameters(remove_duplicate=False):
        for name, tensor in (bitsandbytes.state_tensors(parameter) | inside(parameter)).items():
            every.setdefault(id(tensor), []).extend([f"{key}.{name}"] * (name != bitsandbytes.PACKED_IN_SETTINGS))
    return {key: tuple(every.get(id(tensor), ())) for key, tensor in weights_of(model).items()}


def parameter_layout(model: nn.Module) -> dict[str, object]:
    """The names, shapes and dtypes of the parameters. A plan is made for one layout."""
    with unhandled():
        return {key: None if nn.parameter.is_lazy(p) else (p.shape, p.dtype) for key, p in model.named_parameters()}


def _forget_old_shape(parameter: nn.Parameter) -> None:
    """Drop a gradient that no backward could add to, and the accumulator that an earlier capture may keep alive.

    torch makes a new accumulator when `.data` changes its dtype, but not when it changes its shape.
    """
    if parameter.grad is not None and parameter.grad.shape != parameter.shape:
        parameter.grad = None
    if parameter.is_floating_point():
        with unhandled():
            data = _DATA.__get__(parameter)
            _DATA.__set__(parameter, data.new_empty(0, dtype=torch.complex64))
            _DATA.__set__(parameter, data)


def _quantization_settings(model: nn.Module) -> dict[str, torch.Tensor]:
    """What `state_dict` has that is no weight."""
    return {
        f"{key}.{name}": tensor
        for key, parameter in model.named_parameters(remove_duplicate=False)
        if bitsandbytes.state_tensors(parameter)
        for name, tensor in bitsandbytes.settings_entry(parameter).items()
    }


def _extra_states(model: nn.Module, *, strict: bool) -> dict[str, Any]:
    """What `get_extra_state` gives, by the module's name. Unless `strict`, what cannot be stored is left out."""
    states = {}
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            try:
                to_json(state := module.get_extra_state())
                states[name] = state
            except ConfigError as error:
                if strict:
                    raise ConfigError(f"In `get_extra_state` of {name or 'the model'}: {error}") from None
    return states


def _entry_of(tensor: torch.Tensor) -> WeightParts:
    return {"weight": tensor.detach(), "grad": None if tensor.grad is None else tensor.grad.to_dense(), "state": {}}


def _fill(tensor: torch.Tensor, entry: WeightParts) -> None:
    with torch.no_grad():
        tensor.copy_(entry["weight"])
    if isinstance(tensor, nn.Parameter):
        tensor.grad = None if entry["grad"] is None else beside(tensor, entry["grad"].to(tensor.dtype, copy=True))


class Saver:
    """Writes and reads the checkpoints and snapshots of one job, and brings its weights back to the driver."""

    def __init__(self, job: JobState, adopted: Adopted) -> None:
        self._job, self._adopted = job, adopted
        self._model, self._weights, self._driver = job.model, job.weights, job.driver
        self._layout = parameter_layout(job.model)
        job.checkpointer.state, job.weights.release_all = self, self.release_all

    def _keys(self) -> dict[int, str]:
        return {id(tensor): key for key, tensor in (weights_of(self._model) | wrappers(self._model)).items()}

    def flush(self) -> None:
        """Send the workers what was changed on the driver."""
        self._follow_layout()
        self._weights.flush()

    def _follow_layout(self) -> None:
        """Bring everything back once parameters were added, removed or resized, since another plan will place them."""
        if (layout := parameter_layout(self._model)) != self._layout:
            before, self._layout = self._layout, layout
            self.release_all()
            for key, parameter in self._model.named_parameters():
                if layout[key] and layout[key] != before.get(key) and not inside(parameter):
                    _forget_old_shape(parameter)

    def write_snapshot(self, folder: Path, facts: dict[str, Any]) -> None:
        """Write the state, and only name the frozen weights."""
        self._write(folder, facts, strict=False)

    def save(self, folder: Path, extra: dict[str, Any]) -> None:
        """Write a checkpoint for the user."""
        self.release_replaced()
        self._adopted.drop_dead()
        self._write(place := place_in(folder), {"extra": extra, "random": random_state()}, strict=True)
        self._job.checkpointer.note_saved(folder)
        if place != folder:
            self._job.tell(f"{folder / MODEL_FILE} is not planner's, so it stays, and the checkpoint is in {place}.")
        if self._adopted.missed_checkpoint and not any(self._adopted):
            self._job.tell("No optimizer has taken the loaded checkpoint's state, so this one has the weights alone.")

    def _write(self, folder: Path, facts: dict[str, Any], *, strict: bool) -> None:
        """Unless it is `strict`, frozen weights and an optimizer that cannot be stored are only named."""
        self._weights.flush()
        tensors = {key: each for key, each in weights_of(self._model).items() if not nn.parameter.is_lazy(each)}
        keys = self._keys()
        remote = [key for key, tensor in tensors.items() if self._weights.key_of(tensor)]
        local = {key: _entry_of(tensor) for key, tensor in tensors.items() if not self._weights.key_of(tensor)}
        saved = []
        for optimizer, stepper in self._adopted:
            remote_state = self._adopted.states.only_remote(optimizer)
            saved.append(SavedOptimizer.of(optimizer, stepper.label, keys, remote_state, _entry_of, strict=strict))
        local |= {key: entry for number, each in enumerate(saved) for key, entry in each.entries(number).items()}
        names = names_in_state_dict(self._model)
        for name, tensor in _quantization_settings(self._model).items():
            local[f"settings:{name}"], names[f"settings:{name}"] = _entry_of(tensor), (name,)
        facts = facts | {"step": self._job.checkpointer.steps, "optimizers": [each.facts for each in saved]}
        for optimizer in filter(optimizers.is_rebuilt, self._adopted.given):  # An emitted folder's.
            if not optimizers.is_separable(type(optimizer)):
                facts["attributes"] = optimizers.describe(optimizer, lambda _: None)["attributes"]
        facts["module_states"] = _extra_states(self._model, strict=strict)
        outlines = outline(local) | self._driver.outlines(remote)
        durable = strict or self._driver.last_snapshot is not None  # The first snapshot holds no work yet.
        sources = {} if strict else frozen_sources(self._job, tensors, outlines, durable=durable)
        for key in sources:
            del outlines[key]["weight"]
            local.get(key, {}).pop("weight", None)
        entries = itertools.chain(
            local.items(),
            self._driver.stream([key for key in remote if key not in sources]),
            self._driver.stream([key for key in remote if key in sources and outlines[key]["state"]], ["state"]),
        )
        write_checkpoint(folder, outlines, entries, names, facts, durable=durable, private=not strict, sources=sources)
        remove_frozen(folder, sources.values())

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore a checkpoint. Nothing is changed unless all of it fits."""
        if "random" not in checkpoint.facts:
            raise ConfigError(
                f"{checkpoint.folder} is from an emitted folder of an earlier release, which kept only weights. Pass "
                f"{checkpoint.folder / MODEL_FILE} to `safetensors.torch.load_file`, and that to "
                "`model.load_state_dict` with `strict=False`."
            )
        self._follow_layout()
        tensors = weights_to_load(self._model, checkpoint.shapes)
        checkpoint.refuse_other_model({key: list(tensor.shape) for key, tensor in tensors.items()})
        self._weights.flush()
        same = already_loaded(self._job, tensors, checkpoint)
        self._load_optimizers(checkpoint)
        for key in (key for key in tensors if key not in same):
            entry = checkpoint.entry(key)
            _fill(tensors[key], entry | {"grad": None} if checkpoint.facts.get("drop_gradients") else entry)
        states = checkpoint.facts.get("module_states", {})
        for name, module in self._model.named_modules():
            if name in states and type(module) is not nn.Module:  # An emitted folder's has no code that would read it.
                module.set_extra_state(states[name])
        self._weights.flush()
        self._job.checkpointer.note_loaded(checkpoint)

    def _load_optimizers(self, checkpoint: Checkpoint) -> None:
        """Give each optimizer what the checkpoint has of it, or no state if it had taken no step by then."""
        unclaimed, keys = saved_optimizers(checkpoint), self._keys()
        self._adopted.drop_dead()
        found = match(unclaimed, {optimizer: stepper.label for optimizer, stepper in self._adopted}, keys)
        if unclaimed and any(optimizer not in found for optimizer in self._adopted.given):
            raise ConfigError(
                f"The checkpoint {checkpoint.folder} was saved with {unclaimed[0].name} and its own parameter "
                f"groups. Use the same, or load {checkpoint.folder / 'model.safetensors'} alone."
            )
        others = dict.fromkeys(self._adopted.others() if unclaimed else (), "")
        for optimizer, saved in match(unclaimed, others, keys).items():
            self._adopted.adopt(optimizer)
            found[optimizer] = saved
        for optimizer, _ in self._adopted:
            optimizer.state.clear()
            if optimizer in found:
                found[optimizer].restore(optimizer, _fill)
                vars(optimizer).update(checkpoint.facts.get("attributes", {}))  # An emitted folder's one optimizer's.
        self._adopted.missed_checkpoint = bool(unclaimed)

    def release_replaced(self, also: Collection[object] = ()) -> None:
        """Bring back to the driver what the model no longer has under that name, and `also` these tensors."""
        self._follow_layout()
        tensors, named = weights_of(self._model), set(map(id, also))
        held = self._weights.tensors.items()
        self._withdraw([key for key, tensor in held if tensors.get(key) is not tensor or id(tensor) in named])

    def release_all(self) -> None:
        """Bring all training state back to the driver. The next call of the model sends it again."""
        with self._driver.lock:
            self._withdraw(list(self._weights.tensors))

    def _withdraw(self, keys: list[str]) -> None:
        if keys:
            self._weights.flush(all_of_them=False)
            entries = self._driver.read(keys, (*PARTS, "sparse_indices"))
            with uninterrupted():
                self._driver.forget(keys)
                self._release(entries)
                self._job.graphs.keep(0)
            self._job.checkpointer.snapshot()
            self._driver.keys.difference_update(keys)

    def _release(self, entries: dict[str, WeightParts]) -> None:
        with uninterrupted():
            self._adopted.states.release({key: entry["state"] for key, entry in entries.items()})
            for key, entry in entries.items():
                self._weights.release(key, entry)
            guard_wrappers(self._model)

    def close(self) -> None:
        """Leave an ordinary model and optimizers. If the workers are lost, they get the last snapshot's values."""
        driver, failed_before = self._driver, self._driver.failure is not None
        unheard = None
        try:
            if self._weights.tensors and not failed_before:
                try:
                    self._hand_in()
                except RemoteError as error:  # That of a call which nothing has waited for.
                    unheard = error
                    self._hand_in()
                self._fetch_all()
        except WorkerError:
            if driver.failure is None:
                raise
        if (snapshot := driver.last_snapshot) and self._weights.tensors:
            self._weights.take_from_driver()
            self._release({key: snapshot.entry(key) for key in self._weights.tensors})
            if driver.failure is not None:
                with contextlib.suppress(ConfigError):
                    self._load_optimizers(snapshot)
        self._job.driver.values_changed()
        adopted = [optimizer for optimizer, _ in self._adopted]
        self._adopted.close()
        driver.close()
        return_to_gpus(self._model, adopted)
        if driver.failure is not None and not failed_before:
            raise driver.failure
        if unheard is not None:
            raise unheard

    def _hand_in(self) -> None:
        self._driver.barrier()
        self._weights.flush(all_of_them=False)
        self._driver.barrier()

    def _fetch_all(self) -> None:
        entries = self._driver.read(list(self._weights.tensors), (*PARTS, "sparse_indices"))
        self._driver.disconnect()
        self._release(entries)
