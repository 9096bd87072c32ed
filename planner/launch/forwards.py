"""Puts a function around one module's forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from planner.capture.state import Unwatched


class ForwardWrapper(Unwatched):
    """Takes the place of a module's forward, and calls `around(forward, *args, **kwargs)`.

    A copy of the module, deep or pickled, gets the ordinary forward back.
    """

    def __init__(self, module: nn.Module, around: Callable[..., Any]) -> None:
        self._module, self._around, self.__wrapped__ = module, around, module.forward
        self._own = "forward" in vars(module)
        vars(module)["forward"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Give the module its forward back."""
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._own:
                vars(self._module)["forward"] = self.__wrapped__

    def __reduce__(self) -> Any:
        return getattr, (self._module, "forward")
