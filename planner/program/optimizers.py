"""An optimizer as data, and the real one made from that on a worker."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Dict, List, Literal, Optional, Tuple

import numpy as np
import torch
from torch.optim import Optimizer

from planner.compat import zip_strict
from planner.errors import ConfigError
from planner.program.files import to_json
from planner.program.integrations import bitsandbytes
from planner.program.operators import MayImport, anything, import_allowed

StepOn = Optional[Literal["workers", "driver"]]
Description = Dict[str, Any]
Changes = List[Tuple[Optional[int], str, Any]]
"""What a step wrote outside its state: the index of a group, or None for the optimizer itself; a name; the value."""

_SEPARABLE = (
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop"),
    *("Rprop", "SGD", "SparseAdam"),
)
_NOT_ELEMENTWISE = ("Adafactor", "Muon", "SparseAdam")
_PART_BYTES = 2**25
_REBUILT = "_planner_rebuilt"
_BOOKKEEPING = ("state", "param_groups", "defaults", "step", "_opt_called", "_zero_grad_profile_name", _REBUILT)


def is_separable(cls: type) -> bool:
    """Whether a class is known to step each parameter by itself, and to keep all that it learns in `state`.

    A subclass is not: it may do anything.
    """
    torchs = cls.__name__ in _SEPARABLE and cls is vars(torch.optim).get(cls.__name__)
    return torchs or bitsandbytes.is_separable(cls)


def is_elementwise(description: Description) -> bool:
    """Whether an optimizer is known to step a part of a parameter as it would within the whole."""
    name = description["name"]
    return _is_torchs(description["module"]) and name in _SEPARABLE and name not in _NOT_ELEMENTWISE


def usual_state_ratio(description: Description) -> int:
    """The size of an optimizer's state over that of its parameters, or more, where it was not measured."""
    groups = description["groups"]
    if _is_torchs(description["module"]) and description["name"] == "SGD":
        return int(any(group["momentum"] for group in groups))
    return 2 + any(group.get("amsgrad") or group.get("centered") for group in groups)


def refuse_unimportable(cls: type) -> None:
    """Raise unless another process can find an optimizer's class by its name."""
    if cls.__module__ == "__main__" or getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is not cls:
        raise ConfigError(
            f"Other processes cannot import the optimizer {cls.__qualname__}. Define it in a module of its own."
        )


def plain(value: Any, tensor: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Any:
    """A copy of a value in the types that can travel. Raises TypeError, with the type's name, for any other."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor):
        return tensor(value.detach())
    if value is None or isinstance(value, (bool, int, float, complex, str, torch.dtype)):
        return value
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(plain(item, tensor) for item in value)
    if isinstance(value, dict) and all(isinstance(key, (str, int)) for key in value):
        return {key: plain(item, tensor) for key, item in value.items()}
    raise TypeError(type(value).__name__)


def _settings(owner: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for name, value in settings.items():
        try:
            result[name] = plain(value)
        except TypeError as error:
            raise ConfigError(
                f"The setting `{name}` of {owner} holds a {error}, which cannot be sent to a worker. "
                "Use numbers, strings and tensors."
            ) from None
    return result


def _group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        _settings(type(optimizer).__name__, {k: v for k, v in group.items() if k not in ("params", "param_names")})
        for group in optimizer.param_groups
    ]


def describe(optimizer: Optimizer, key_of: Callable[[torch.Tensor], str | None]) -> Description:
    """An optimizer as data, without its state. Parameters that have no key are left out."""
    cls = type(optimizer)
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _BOOKKEEPING and not name.endswith("_hooks") and not inspect.ismethod(value)
    }
    if bitsandbytes.is_separable(cls):
        attributes = bitsandbytes.attributes(optimizer, key_of)
    keys = [[key for p in group["params"] if (key := key_of(p)) is not None] for group in optimizer.param_groups]
    return {
        "module": cls.__module__,
        "name": cls.__qualname__,
        "defaults": _settings(cls.__name__, optimizer.defaults),
        "attributes": _settings(cls.__name__, attributes),
        "groups": [{**settings, "params": own} for settings, own in zip_strict(_group_settings(optimizer), keys)],
    }


def _is_torchs(module: str) -> bool:
    return f"{module}.".startswith("torch.optim.")


def find_class(description: Description, may_import: MayImport = anything) -> type[Optimizer]:
    """The class that a description names."""
    module, name = description["module"], description["name"]
    if _is_torchs(module):
        cls = vars(torch.optim).get(name)
    else:
        cls = vars(import_allowed(module, may_import, f"The optimizer {name}")).get(name)
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise ConfigError(
            f"There is no optimizer {module}.{name} here (torch {torch.__version__}). Upgrade, or use another."
        )
    return cls


def rebuild(cls: type[Optimizer], description: Description, weights: Mapping[str, torch.Tensor]) -> Optimizer:
    """An optimizer without state, over those of `weights` that the description names."""
    groups = [
        {**plain(group), "params": [weights[key] for key in group["params"] if key in weights]}
        for group in description["groups"]
    ]
    # The constructor's arguments are not known, and it has already done its work on the original.
    optimizer = cls.__new__(cls)
    Optimizer.__init__(optimizer, groups, description["defaults"])
    vars(optimizer).update(plain(description["attributes"]), **{_REBUILT: True})
    if bitsandbytes.is_separable(cls):
        bitsandbytes.complete(optimizer, weights)
    return optimizer


def is_rebuilt(optimizer: Optimizer) -> bool:
    """Whether `rebuild` made this optimizer."""
    return _REBUILT in vars(optimizer)


def step(
    description: Description,
    weights: Mapping[str, torch.Tensor],
    states: dict[str, dict[str, Any]],
    may_import: MayImport = anything,
) -> Changes:
    """Take one step on those of `weights` that the optimizer has, from their `.grad`. `states` is updated."""
    cls = find_class(description, may_import)
    keys = [key for group in description["groups"] for key in group["params"] if key in weights]
    if not keys:
        return []
    decouples = any(group.get("decoupled_weight_decay") for group in description["groups"])
    if decouples and cls is not torch.optim.AdamW and is_separable(cls):  # noqa: SIM102
        if "decoupled_weight_decay" not in inspect.signature(cls).parameters:
            raise ConfigError(f"{cls.__name__} of torch {torch.__version__} cannot decouple weight decay. Use AdamW.")
    optimizer = rebuild(cls, description, weights)
    optimizer.state.update({weights[key]: states[key] for key in keys if key in states})
    optimizer.param_groups = [_fused(cls, group, optimizer.state) for group in optimizer.param_groups]
    if is_separable(cls):
        optimizer.param_groups = [part for group in optimizer.param_groups for part in _in_parts(group)]
    optimizer.step()
    for state in optimizer.state.values() if cls is torch.optim.SGD and torch.__version__ < "2.5" else ():
        if state.get("momentum_buffer") is None:  # Without momentum, a current SGD has no such entry.
            state.pop("momentum_buffer", None)
    states.update({key: optimizer.state.pop(weights[key], {}) for key in dict.fromkeys(keys)})
    if optimizer.state:
        raise ConfigError(
            f"{cls.__name__} keeps state that is no parameter's, so it cannot be rebuilt for each step. Use it with "
            "`parallelize` or `planner run`, and leave `step_on` out."
        )
    return [] if is_separable(cls) else _changes(description, describe(optimizer, lambda _: None))


def _in_parts(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a group. torch's `foreach` steps, the default on a GPU, make temporaries as large as a whole group.

    A plan does not count them, so they must fit in the twentieth of a device's memory that it leaves.
    """
    parts: list[list[torch.Tensor]] = [[]]
    room_bytes = part_bytes = min(max(sum(weight.nbytes for weight in group["params"]) // 16, 2**21), _PART_BYTES)
    for weight in group["params"]:
        if parts[-1] and weight.nbytes > room_bytes and not group.get("fused"):
            parts.append([])
            room_bytes = part_bytes
        parts[-1].append(weight)
        room_bytes -= weight.nbytes
    return [{**group, "params": part} for part in parts]


def _differ(one: Any, other: Any) -> bool:
    return repr(to_json(one)) != repr(to_json(other))


def _changes(before: Description, after: Description) -> Changes:
    tables: list[tuple[int | None, Any, Any]] = [(None, before["attributes"], after["attributes"])]
    tables += [(index, *pair) for index, pair in enumerate(zip_strict(before["groups"], after["groups"]))]
    return [
        (index, name, value)
        for index, old, new in tables
        for name, value in new.items()
        if name != "params" and (name not in old or _differ(old[name], value))
    ]


def agreed(description: Description, changes: Iterable[Changes]) -> Changes:
    """Join what the steps on several machines wrote. Raises if they wrote different values in one place."""
    found: dict[tuple[int | None, str], Any] = {}
    for index, name, value in (change for each in changes for change in each):
        if _differ(found.setdefault((index, name), value), value):
            raise ConfigError(
                f"The `{name}` of {description['name']} comes out differently on each worker, so its step for one "
                "parameter depends on the others. The step was not taken. Leave `step_on` out."
            )
    return [(index, name, value) for (index, name), value in found.items()]


def _fused(cls: type[Optimizer], group: dict[str, Any], state: Mapping[Any, Any]) -> dict[str, Any]:
    """Adam in one pass over memory and with no temporaries, unless the user chose how it runs."""
    if torch.__version__ < "2.5":  # It may have no fused kernels for a CPU, which the Trainer asks for by default.
        return {**group, "fused": False} if group.get("fused") and any(w.is_cpu for w in group["params"]) else group
    if cls not in (torch.optim.Adam, torch.optim.AdamW):
        return group
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    numbers = all(isinstance(value, float) for value in (group["lr"], *group["betas"]))
    if chosen or group.get("capturable") or group.get("differentiable") or not numbers:
        return group
    stepped = [weight for weight in group["params"] if weight.grad is not None]
    if len(set(stepped)) < len(stepped):  # The loop counts a step for each time that a weight is listed.
        return group
    for weight in stepped:
        moments = [value for name, value in state.get(weight, {}).items() if name != "step"]
        # The kernel walks memory, whatever the strides. In half precision it would round otherwise than the loop.
        if weight.dtype not in (torch.float32, torch.float64) or not all(
            torch.is_tensor(t) and t.layout == torch.strided and t.dtype == weight.dtype and t.is_contiguous()
            for t in (weight, weight.grad, *moments)
        ):
            return group
    return {**group, "fused": True} if all(weight.is_cpu for weight in stepped) else group
