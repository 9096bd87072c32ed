"""Makes an error of this package an instance of the class that plain PyTorch raises too, so that a loop catches it."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import torch

E = TypeVar("E", bound=Exception)

_CLASSES: dict[str, type[Exception]] = {
    "OutOfMemoryError": torch.cuda.OutOfMemoryError,
    "LinAlgError": torch.linalg.LinAlgError,
    **{cls.__name__: cls for cls in (NotImplementedError, RuntimeError, IndexError, KeyError, ValueError, TypeError)},
    **{cls.__name__: cls for cls in (AssertionError, ZeroDivisionError, OverflowError, FloatingPointError)},
}
"""All that a worker can name, each before its base class. Nothing is looked up by a name anywhere else."""


def class_name(error: BaseException) -> str:
    """The name of the nearest class of an error that `also` knows, or an empty one."""
    return next((name for name, cls in _CLASSES.items() if isinstance(error, cls)), "")


def also(error: E, name: str) -> E:
    """Make an error an instance of the class of this name too, in place. An unknown name changes nothing."""
    if name in _CLASSES and not class_name(error):
        error.__class__ = _both(type(error), name)  # type: ignore[arg-type]
    return error


@functools.lru_cache(maxsize=None)
def _both(own: type[Exception], name: str) -> Any:
    def reduce(error: Exception) -> Any:
        """A pool of processes hands its errors on, and could not find this class by its name."""
        (plain := own.__new__(own, *error.args)).__dict__.update(vars(error))
        return also, (plain, name)

    members = {"__module__": own.__module__, "__str__": Exception.__str__, "__reduce__": reduce}
    return type(own.__name__, (own, _CLASSES[name]), members)
