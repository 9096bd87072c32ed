"""Keeps a quantized parameter true while the tensors inside it are handles.

Such a wrapper works on its inner tensors with subclasses switched off, and would read the handles' placeholders.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from planner.capture.quantized import wrappers
from planner.frontend.tensors.handles import locked, target_of
from planner.frontend.tensors.host_backed import ABOUT_THE_TENSOR
from planner.program.nested import map_tensors
from planner.program.torch_internals import OWN_CLASS, inside, unhandled


def _guarded(cls: type[torch.Tensor]) -> type[torch.Tensor]:
    return _subclass(getattr(cls, OWN_CLASS, cls))


@functools.cache
def _subclass(cls: type[torch.Tensor]) -> type[torch.Tensor]:
    def function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ABOUT_THE_TENSOR:
            with unhandled():
                return func(*args, **kwargs or {})
        return _on_real_values(func, args, kwargs or {})

    def dispatch(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_real_values(func, args, kwargs or {})

    handlers: dict[str, Any] = {
        "__torch_function__": classmethod(function),
        "__torch_dispatch__": classmethod(dispatch),
    }
    return type(cls.__name__, (cls,), {**handlers, OWN_CLASS: cls, "__module__": cls.__module__})


def _on_real_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call with each wrapper of its own class, around memory that stays true to the workers' values."""
    found: dict[int, torch.Tensor] = {}
    map_tensors(lambda t: hasattr(type(t), OWN_CLASS) and found.setdefault(id(t), t), [args, kwargs])
    with locked([inside(wrapper) for wrapper in found.values()]):
        return _with_memory([(wrapper, inside(wrapper)) for wrapper in found.values()], lambda: func(*args, **kwargs))


def _with_memory(before: list[tuple[torch.Tensor, dict[str, torch.Tensor]]], call: Callable[[], Any]) -> Any:
    lent = [{name: t.share() for name, x in tensors.items() if (t := target_of(x))} for _, tensors in before]
    try:
        for (wrapper, _), values in zip(before, lent, strict=True):
            vars(wrapper).update(values)
            wrapper.__class__ = getattr(type(wrapper), OWN_CLASS)
        return call()
    finally:
        for (wrapper, tensors), values in zip(before, lent, strict=True):
            for name, value in values.items():  # One that the call has replaced stays, and is captured anew.
                if vars(wrapper).get(name) is value:
                    vars(wrapper)[name] = tensors[name]
            wrapper.__class__ = _guarded(type(wrapper))


def guard_wrappers(model: nn.Module) -> None:
    """Guard the model's wrappers that hold a handle, and no others."""
    for wrapper in wrappers(model).values():
        cls = getattr(type(wrapper), OWN_CLASS, type(wrapper))
        wrapper.__class__ = _guarded(cls) if any(map(target_of, inside(wrapper).values())) else cls
