"""An optimizer as a checkpoint holds it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from planner.driver.checkpoint import Checkpoint
from planner.errors import ConfigError
from planner.frontend.optimizers.state import put_state
from planner.frontend.optimizers.stepping import parameters_of
from planner.program import optimizers
from planner.program.nested import map_tensors
from planner.protocol.job_messages import WeightParts


def _layout(optimizer: Optimizer, keys: Mapping[int, str]) -> list[list[str | None]]:
    return [[keys.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def _state_dict(optimizer: Optimizer, keys: Mapping[int, str], remote: Collection[str]) -> dict[str, Any]:
    """What torch's own `state_dict` gives, less the state that is on the workers alone."""
    numbers = {id(p): number for number, p in enumerate(parameters_of(optimizer)) if keys.get(id(p)) not in remote}
    state = {numbers.get(id(key)) if torch.is_tensor(key) else key: value for key, value in optimizer.state.items()}
    state.pop(None, None)
    return {"state": state, "param_groups": [group | {"params": []} for group in optimizer.param_groups]}


@dataclass(frozen=True, eq=False)
class SavedOptimizer:
    """An optimizer's settings and state, and the parameters that it trains outside the model."""

    name: str
    groups: list[list[str | None]]
    """The key of each parameter, or None for one outside the model."""
    outside: dict[int, WeightParts]
    """The parameters outside the model, by their place among all of the optimizer's."""
    state_dict: dict[str, Any] | None
    """The optimizer's `state_dict`, or None if it could not be stored."""
    label: str = ""
    custom: bool = False
    """The class has a `state_dict` of its own, which only its `load_state_dict` can read."""
    remote: Collection[str] = ()
    """The parameters whose state is not in `state_dict`, but beside their weights."""

    @classmethod
    def of(
        cls,
        optimizer: Optimizer,
        label: str,
        keys: Mapping[int, str],
        remote: Collection[str],
        entry_of: Callable[[torch.Tensor], WeightParts],
        *,
        strict: bool,
    ) -> SavedOptimizer:
        """Take what the driver has of an optimizer. `keys` names the model's tensors by their ids."""
        kind = type(optimizer)
        name, custom = kind.__name__, kind.state_dict is not Optimizer.state_dict and not optimizers.is_separable(kind)
        try:
            state = optimizer.state_dict() if custom else _state_dict(optimizer, keys, remote)
            state_dict = optimizers.plain(state, torch.Tensor.to_dense)
        except Exception as error:  # A snapshot must not stop the training, whatever the class does.
            if strict:
                raise ConfigError(
                    f"The state of {name} cannot be stored ({error!r}): a checkpoint holds numbers, strings, lists, "
                    "dicts and tensors. Save `model.state_dict()` and the optimizer by other means."
                ) from error
            state_dict = None
        outside = {number: entry_of(p) for number, p in enumerate(parameters_of(optimizer)) if id(p) not in keys}
        return cls(name, _layout(optimizer, keys), outside, state_dict, label, custom, () if custom else sorted(remote))

    @property
    def facts(self) -> dict[str, Any]:
        """The part that goes into a checkpoint's metadata."""
        return {name: vars(self)[name] for name in ("name", "groups", "label", "custom", "remote")}

    def entries(self, number: int) -> dict[str, WeightParts]:
        """The part that goes among a checkpoint's tensors, as its optimizer `number`."""
        outside = {f"outside:{number}:{place}": entry for place, entry in self.outside.items()}
        return {f"optimizer:{number}": {"state_dict": self.state_dict}, **outside}

    def fits(self, optimizer: Optimizer, keys: Mapping[int, str]) -> bool:
        """Whether an optimizer has this class, and the same parameters in the same groups."""
        parameters = parameters_of(optimizer)
        return (self.name, self.groups) == (type(optimizer).__name__, _layout(optimizer, keys)) and all(
            parameters[place].shape == entry["weight"].shape for place, entry in self.outside.items()
        )

    def restore(self, optimizer: Optimizer, fill: Callable[[torch.Tensor, WeightParts], None]) -> None:
        """Put all of it into an optimizer that it fits."""
        assert self.state_dict is not None
        parameters, separable = parameters_of(optimizer), optimizers.is_separable(type(optimizer))
        for place, entry in self.outside.items():
            fill(parameters[place], entry)
        # State that is on its way to the workers stays mapped, since it may not fit here.
        state_dict = self.state_dict if separable else map_tensors(torch.clone, self.state_dict)
        if self.custom:
            optimizer.load_state_dict(state_dict)
            return
        # torch's own `load_state_dict` would convert the state to the parameters' dtype.
        for group, settings in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
            for name in () if separable else group.keys() - settings.keys() - {"param_names"}:
                del group[name]
            group.update(settings | {"params": group["params"]})
        for key, state in state_dict["state"].items():
            if isinstance(key, int):
                put_state(optimizer.state, parameters[key], state)
            else:
                optimizer.state[key] = state


def saved_optimizers(checkpoint: Checkpoint) -> list[SavedOptimizer]:
    """The optimizers of a checkpoint, each with all its state in `state_dict`."""
    if checkpoint.version == 1:
        return [_of_version_1(checkpoint)] if checkpoint.facts["optimizer"] else []
    found = []
    for number, facts in enumerate(checkpoint.facts["optimizers"]):
        keys, remote = [key for group in facts["groups"] for key in group], set(facts["remote"])
        state_dict = checkpoint.entry(f"optimizer:{number}")["state_dict"]
        if remote and state_dict is not None:
            state_dict["state"] |= {i: checkpoint.held(key)["state"] for i, key in enumerate(keys) if key in remote}
        outside = {i: checkpoint.entry(f"outside:{number}:{i}") for i, key in enumerate(keys) if key is None}
        found.append(
            SavedOptimizer(facts["name"], facts["groups"], outside, state_dict, facts["label"], facts["custom"])
        )
    return found


def _of_version_1(checkpoint: Checkpoint) -> SavedOptimizer:
    """The one optimizer of a checkpoint of version 1, whose state is all beside the weights."""
    groups = checkpoint.facts["groups"]
    entries = [(key, checkpoint.entry(key)) for group in groups for key in group["params"]]
    return SavedOptimizer(
        checkpoint.facts["optimizer"],
        [[None if key.startswith("outside:") else key for key in group["params"]] for group in groups],
        {place: entry for place, (key, entry) in enumerate(entries) if key.startswith("outside:")},
        {"state": {place: entry["state"] for place, (_, entry) in enumerate(entries)}, "param_groups": groups},
    )


def match(
    saved: list[SavedOptimizer], labels: Mapping[Optimizer, str], keys: Mapping[int, str]
) -> dict[Optimizer, SavedOptimizer]:
    """Take out of `saved` what belongs to each optimizer: by its label, or else the one that fits and stepped last."""
    found: dict[Optimizer, SavedOptimizer] = {}
    for by_label in (True, False):
        for each in list(saved):
            fitting = [o for o in labels if o not in found and each.fits(o, keys)]
            fitting = [optimizer for optimizer in fitting if labels[optimizer] == each.label or not by_label]
            if len(fitting) > 1:
                raise ConfigError(
                    f"Several {each.name} have the same parameters, so it is not known whose state the checkpoint "
                    "has. Pass them to `parallelize` in a list, both when you save and when you load."
                )
            if fitting and each.state_dict is None:
                raise ConfigError(
                    f"The state of {each.name} could not be stored in this checkpoint. Load its model.safetensors "
                    "alone, with `model.load_state_dict`."
                )
            if fitting:
                found[fitting[0]] = each
                saved.remove(each)
    return found
