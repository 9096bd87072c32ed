"""What planner puts on a model for a while, in the place of its forwards, its attributes and its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from planner.capture.state import Unwatched
from planner.program.torch_internals import own_tensors


class Forward(Unwatched):
    """Takes the place of a module's `forward`. A copy of the module, deep or pickled, gets the ordinary one back."""

    def __init__(self, module: nn.Module, route: Callable[..., Any] | None) -> None:
        self.module, self.own = module, vars(module).get("forward")
        self.route = route
        """Gets this and the arguments of each call. Without it, this is the ordinary forward."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return type(self.module).forward.__get__(self.module) if self.own is None else self.own

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.route(self, args, kwargs) if self.route else self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self.module, "forward")


class ForwardWrapper(Forward):
    """Calls `around(forward, *args, **kwargs)` in the place of a module's forward, from now on."""

    def __init__(self, module: nn.Module, around: Callable[..., Any]) -> None:
        super().__init__(module, None)
        self.around, vars(module)["forward"] = around, self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Give the module its forward back."""
        if vars(self.module).get("forward") is self:
            vars(self.module).update(forward=self.own) if self.own else vars(self.module).pop("forward")


class StandIns(Unwatched):
    """Hangs attributes on a module. It is also the module's `__getstate__`, so that a pickled or copied module holds
    none of them."""

    def __init__(self, model: nn.Module, attributes: dict[str, Any]) -> None:
        self._model, self._attributes = model, attributes | {"__getstate__": self}
        self._own = {name: vars(model)[name] for name in self._attributes if name in vars(model)}
        vars(model).update(self._attributes)

    def __call__(self) -> Any:
        state = getattr(type(self._model), "__getstate__", vars)(self._model)  # Objects have none before Python 3.11.
        return self.remove_from(dict(state)) if isinstance(state, dict) else state

    def remove_from(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Take the pipeline out of a model's attributes, in place."""
        for name, value in self._attributes.items():
            if attributes.get(name) is value:
                del attributes[name]
                if name in self._own:
                    attributes[name] = self._own[name]
        return attributes

    def __reduce__(self) -> Any:
        return getattr, (self._model, "__getstate__")


@contextmanager
def plain_forwards(model: nn.Module) -> Iterator[None]:
    """A context in which the modules of a model have the forwards that they had before planner stood in for them."""
    tables = [(own, own["forward"]) for own in map(vars, model.modules()) if isinstance(own.get("forward"), Forward)]
    for own, _ in tables:
        while isinstance(forward := own.get("forward"), Forward):
            own.update(forward=forward.own) if forward.own else own.pop("forward")
    try:
        yield
    finally:
        for own, forward in tables:
            own["forward"] = forward


@contextmanager
def swapped(model: nn.Module, chosen: Callable[[Any], bool], make: Callable[[Any], Any]) -> Iterator[bool]:
    """A context in which a model has `make(tensor)` for each `chosen` weight. Yields whether there is any."""
    tables = [table for module in model.modules() for table in own_tensors(module)]
    places = [(table, key, t) for table in tables for key, t in table.items() if t is not None and chosen(t)]
    made = {id(tensor): make(tensor) for _, _, tensor in places}
    try:
        for table, key, tensor in places:
            table[key] = made[id(tensor)]
        yield bool(places)
    finally:
        for table, key, tensor in places:
            table[key] = tensor
