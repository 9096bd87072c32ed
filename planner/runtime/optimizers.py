"""An optimizer as data, and the real one made from that on a worker."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from planner.errors import ConfigError
from planner.program.compare import pattern
from planner.program.operators import MayImport, anything, import_allowed

Description = dict[str, Any]

_BOOKKEEPING = ("state", "param_groups", "defaults", "step", "_opt_called", "_zero_grad_profile_name", "_step_count")


def _plain(value: Any) -> Any:
    """Raises TypeError for what cannot travel."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if value is None or isinstance(value, (bool, int, float, complex, str, torch.dtype)):
        return value
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    raise TypeError(type(value).__name__)


def _settings(owner: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for name, value in settings.items():
        try:
            result[name] = _plain(value)
        except TypeError as error:
            raise ConfigError(
                f"The setting `{name}` of {owner} holds a {error}, which cannot be sent to a worker. "
                "Use numbers, strings and tensors."
            ) from None
    return result


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        _settings(type(optimizer).__name__, {k: v for k, v in group.items() if k not in ("params", "param_names")})
        for group in optimizer.param_groups
    ]


def describe(optimizer: Optimizer, key_of: Callable[[torch.Tensor], str | None]) -> Description:
    """All but the state. Parameters without a key are left out."""
    cls = type(optimizer)
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _BOOKKEEPING and not name.endswith("_hooks") and not inspect.ismethod(value)
    }
    keys = [[key for p in group["params"] if (key := key_of(p)) is not None] for group in optimizer.param_groups]
    return {
        "module": cls.__module__,
        "name": cls.__qualname__,
        "defaults": _settings(cls.__name__, optimizer.defaults),
        "attributes": _settings(cls.__name__, attributes),
        "groups": [settings | {"params": own} for settings, own in zip(group_settings(optimizer), keys, strict=True)],
    }


def _is_torchs(module: str) -> bool:
    return f"{module}.".startswith("torch.optim.")


def _find_class(description: Description, may_import: MayImport) -> type[Optimizer]:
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


def step(
    description: Description,
    weights: Mapping[str, torch.Tensor],
    states: dict[str, dict[str, Any]],
    may_import: MayImport = anything,
) -> None:
    """One step on those of `weights` that the optimizer has and that have a `.grad`. `states` is updated."""
    cls = _find_class(description, may_import)
    groups = [
        group | {"params": own}
        for group in description["groups"]
        if (own := [weights[key] for key in group["params"] if key in weights])
    ]
    if not groups:
        return
    if cls is not torch.optim.AdamW and _is_torchs(cls.__module__):
        known = inspect.signature(cls).parameters
        if "decoupled_weight_decay" not in known and any(group.get("decoupled_weight_decay") for group in groups):
            raise ConfigError(f"{cls.__name__} of torch {torch.__version__} cannot decouple weight decay. Use AdamW.")
    keys = [key for group in description["groups"] for key in group["params"] if key in weights]
    state_of = {id(weights[key]): states[key] for key in keys if key in states}
    groups = [_fused(cls, group, state_of) for group in groups]
    # The constructor's arguments are not known, and it has already done its work on the driver.
    optimizer = cls.__new__(cls)
    Optimizer.__init__(optimizer, groups, description["defaults"])
    vars(optimizer).update(description["attributes"])
    for key in keys:
        if key in states:
            optimizer.state[weights[key]] = states[key]
    optimizer.step()
    states.update({key: optimizer.state[weights[key]] for key in keys if weights[key] in optimizer.state})


def _fused(cls: type[Optimizer], group: dict[str, Any], state_of: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    """Adam in one pass over memory and with no temporaries, unless the user chose how it runs."""
    if cls not in (torch.optim.Adam, torch.optim.AdamW) or torch.__version__ < "2.5":
        return group
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    numbers = all(isinstance(value, float) for value in (group["lr"], *group["betas"]))
    if chosen or group.get("capturable") or group.get("differentiable") or not numbers:
        return group
    stepped = [weight for weight in group["params"] if weight.grad is not None]
    for weight in stepped:
        moments = [value for name, value in state_of.get(id(weight), {}).items() if name != "step"]
        # The kernel walks memory, whatever the strides. In half precision it would round otherwise than the loop.
        if weight.dtype not in (torch.float32, torch.float64) or not all(
            torch.is_tensor(t) and t.layout == torch.strided and t.dtype == weight.dtype and t.is_contiguous()
            for t in (weight, weight.grad, *moments)
        ):
            return group
    return group | {"fused": True} if all(weight.is_cpu for weight in stepped) else group


def refuse_unless_separable(optimizer: Optimizer) -> None:
    """Each worker steps its own parameters, so a step must treat each by itself and keep all it learns in `state`."""
    cls = type(optimizer)
    remedy = "Use another optimizer, or train on one device."
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ConfigError(f"LBFGS searches along all parameters at once, and they are on several workers. {remedy}")
    if _is_torchs(cls.__module__):
        return
    if cls.__module__ == "__main__" or getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is not cls:
        raise ConfigError(
            f"Workers cannot import the optimizer {cls.__qualname__}. Define it at the top of a module of its own."
        )
    whole, apart = _trial(optimizer)
    if not all(torch.allclose(a, b, rtol=1e-9, atol=1e-12) for a, b in zip(whole, apart, strict=True)):
        raise ConfigError(
            f"A step of {cls.__name__} for one parameter depends on the others, or on values kept outside its "
            f"`state`, so it cannot be shared among workers. {remedy}"
        )


def _trial(optimizer: Optimizer) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Three steps on two small parameters: by a copy of the optimizer, and as two workers would take them."""
    like = torch.empty(0, dtype=torch.float64)
    start = pattern((2, 4, 3), like) * torch.tensor([1.0, 30.0]).view(2, 1, 1)
    whole, apart = ([part.clone().requires_grad_() for part in start] for _ in range(2))
    description = describe(optimizer, lambda _: None)
    description["groups"] = [description["groups"][0] | {"params": ["0", "1"], "lr": 0.1}]
    reference = type(optimizer).__new__(type(optimizer))
    Optimizer.__init__(reference, [description["groups"][0] | {"params": whole}], description["defaults"])
    vars(reference).update(copy.deepcopy(description["attributes"]))
    states: dict[str, dict[str, Any]] = {}
    try:
        for count in range(1, 4):
            for parameter in (*whole, *apart):
                parameter.grad = (parameter.detach() * count).sin() * parameter.detach().abs().max()
            reference.step()
            for index, parameter in enumerate(apart):
                step(copy.deepcopy(description), {str(index): parameter}, states)
    except (RuntimeError, KeyError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"{type(optimizer).__name__} cannot be rebuilt on a worker from its settings ({error!r}). "
            "Use an optimizer that creates its state in `step`."
        ) from error
    return whole, apart
