"""A graph's nodes as calls of Python functions, which is the form that is simplified and run."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from planner.program.graph import Node


class Ref(str):
    """An argument that stands for the value of this name."""

    __slots__ = ()


class Step(NamedTuple):
    """One call, with its constant arguments decoded."""

    name: str
    op: str
    """The operator that `function` is, or nothing if it stands for several."""
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    node: Node
    """What an error is put down to. It also has the step's random draw, and its grad and autocast modes."""

    def reads(self) -> list[Ref]:
        """The values among the arguments, each as often as it occurs."""
        return refs_in([*self.args, *self.kwargs.values()] if self.kwargs else self.args)


def refs_in(arguments: list[Any]) -> list[Ref]:
    """The values in a list, and in the lists inside it."""
    found = []
    for argument in arguments:
        if type(argument) is Ref:
            found.append(argument)
        elif type(argument) is list:
            found += refs_in(argument)
    return found
