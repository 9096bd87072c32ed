"""An emitted folder's optimizer, which is a description and no object, as a checkpoint holds it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from planner.driver.checkpoint import Checkpoint
from planner.errors import ConfigError
from planner.program.optimizers import Description
from planner.protocol.job_messages import WeightParts

States = dict[str, dict[str, Any]]


def stored_optimizer(
    optimizer: Description, states: States, beside: Collection[str]
) -> tuple[dict[str, Any], WeightParts]:
    """A checkpoint's facts, and its entry for the optimizer. The state of the keys `beside` lies with their weights."""
    groups = [group["params"] for group in optimizer["groups"]]
    keys = [key for group in groups for key in group]
    state_dict = {
        "state": {place: states[key] for place, key in enumerate(keys) if key in states and key not in beside},
        "param_groups": [group | {"params": []} for group in optimizer["groups"]],
    }
    name = optimizer["name"].rpartition(".")[2]
    facts = {"name": name, "groups": groups, "label": "given 0", "custom": False, "remote": sorted(beside)}
    return {"optimizers": [facts], "attributes": {} if beside else optimizer["attributes"]}, {"state_dict": state_dict}


def read_optimizer(checkpoint: Checkpoint, optimizer: Description) -> tuple[Description, States]:
    """The optimizer with a checkpoint's settings, and its state for each weight."""
    facts, groups = checkpoint.facts, [group["params"] for group in optimizer["groups"]]
    keys = [key for group in groups for key in group]
    if checkpoint.version == 1:
        saved = [(facts["optimizer"], [group["params"] for group in facts["groups"] or ()], False)]
        state_dict, beside = {"state": {}, "param_groups": facts["groups"]}, keys
    elif saved := [(each["name"], each["groups"], each["custom"]) for each in facts.get("optimizers", ())]:
        state_dict, beside = checkpoint.held("optimizer:0")["state_dict"], facts["optimizers"][0]["remote"]
    if saved != [(optimizer["name"].rpartition(".")[2], groups, False)] or state_dict is None:
        raise ConfigError(
            f"The checkpoint {checkpoint.folder} has no state that this folder's {optimizer['name']} can take: it "
            "was saved with another optimizer or other parameter groups, or by a `state_dict` of the class's own. "
            "Resume it with `planner run --checkpoint`, or give another folder."
        )
    states = {keys[place]: state for place, state in state_dict["state"].items() if isinstance(place, int)}
    states |= {key: state for key in beside if (state := checkpoint.held(key)["state"])}
    settings = [saved | {"params": own} for saved, own in zip(state_dict["param_groups"], groups, strict=True)]
    attributes = optimizer["attributes"] | facts.get("attributes", {})
    return optimizer | {"groups": settings, "attributes": attributes}, states
