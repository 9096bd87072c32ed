"""Finds the trainable modules that lie outside a model and that its layers call: through a patched forward, or a hook.

A capture takes only its module's own parameters for weights. So a pipeline is made of a container of all of them.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from planner.capture.state import Unwatched
from planner.frontend.stand_ins import Forward
from planner.program.torch_internals import MODULE_HOOKS

_DEPTH = 5
"""How many references may lie between a layer and its adapter."""


class Adapted(nn.Module):
    """A model with its adapters. The script never sees it, and goes on calling the model."""

    def __init__(self, model: nn.Module, adapters: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.adapters = model, nn.ModuleList(adapters)


def called_module(module: nn.Module) -> nn.Module:
    """The module that the script calls."""
    return module.model if isinstance(module, Adapted) else module


def with_adapters(model: nn.Module) -> nn.Module:
    """A model with the adapters that it calls, or the model itself if there are none."""
    patched = [own for module in model.modules() for own in _patches_of(module, hooks=module is not model)]
    if not patched or isinstance(model, Adapted):
        return model
    seen: dict[int, Any] = {id(module): module for module in model.modules()}
    own, found = set(map(id, model.parameters())), list[nn.Module]()
    waiting, model_size = [(each, 0) for each in patched], _size(model, set())
    for value, depth in waiting:  # It grows.
        if id(value) in seen or depth > _DEPTH:
            continue
        seen[id(value)] = value
        if isinstance(value, nn.Module):
            # Anything larger is another model, and one that has this inside is its owner.
            if any(each is model for each in value.modules()) or _size(value, own) >= model_size:
                continue
            found += [value] * any(p.requires_grad and id(p) not in own for p in value.parameters())
            depth = 0
        waiting += [(each, depth + 1) for each in _referred_to(value)]
    inner = {id(part) for each in found for part in each.modules() if part is not each}
    return Adapted(model, [each for each in found if id(each) not in inner]) if found else model


def _size(module: nn.Module, without: set[int]) -> int:
    return sum(p.numel() for p in module.parameters() if id(p) not in without and not nn.parameter.is_lazy(p))


def _patches_of(module: nn.Module, *, hooks: bool) -> Iterator[Any]:
    """What a call of a module runs beside its class's code. The model's own hooks run in the script's process."""
    own = vars(module)
    if "forward" in own:
        yield own["forward"]
    for table in MODULE_HOOKS if hooks else ():
        yield from own[table].values()


def _referred_to(value: Any) -> Iterator[Any]:
    """The objects through which a function, or what it belongs to, may reach a module."""
    if isinstance(value, Forward):
        yield value.own
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.FunctionType):
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        yield from (each for each in named if isinstance(each, nn.Module))
    elif isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        yield from (each for each in items if isinstance(each, (nn.Module, types.MethodType)))
    elif not isinstance(value, (type, types.ModuleType, Unwatched)):
        yield from (each for each in getattr(value, "__dict__", {}).values() if callable(each))
