"""A graph as plain data: a list of operators whose arguments are JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any

import torch
from pydantic import Field, StringConstraints

from planner.errors import ConfigError
from planner.program import tagged
from planner.spec.files import Record

MAX_NODES = 200_000
MAX_NESTING = 8

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=1000)]


class Node(Record):
    """One call of an operator. Its value goes by its name."""

    name: Name
    op: Annotated[str, StringConstraints(pattern=r"^\w+\.\w+(\.\w+)?$", max_length=200)]
    """`aten.linear.default`, or `python.getitem`."""
    args: tuple[Any, ...] = ()
    kwargs: dict[Name, Any] = Field(default_factory=dict)
    module: str = ""
    """The user's module that made the call."""
    grad: bool = True
    """False inside the model's own `no_grad` regions."""
    autocast: str | None = None
    """Inside the model's own autocast regions, a dtype or `off`."""
    draw: int | None = None
    """Numbers the operators that draw random values. A seed depends on this, and so on no cut."""
    shared_draw: bool = False
    """The value has no batch dimension, so every micro-batch must draw the same."""
    package: str | None = None
    """The module that registers an operator from outside torch."""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(references([*self.args, *self.kwargs.values()])))

    def replace(self, **changes: Any) -> Node:
        """Copy the node with other fields. Unlike `model_copy`, this does not carry `reads` over."""
        return Node(**{field: getattr(self, field) for field in Node.model_fields} | changes)


class Graph(Record):
    """Nodes in the order in which they run, and the values to return."""

    nodes: Annotated[tuple[Node, ...], Field(max_length=MAX_NODES)] = ()
    outputs: tuple[Name, ...] = ()

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return free_names(self.nodes, self.outputs)


def free_names(nodes: Iterable[Node], outputs: Iterable[str] = ()) -> tuple[str, ...]:
    """The values that are read or returned, and that none of `nodes` makes."""
    made: set[str] = set()
    free: dict[str, None] = {}
    for node in nodes:
        free.update((name, None) for name in node.reads if name not in made)
        made.add(node.name)
    free.update((name, None) for name in outputs if name not in made)
    return tuple(free)


def ref(name: str) -> dict[str, str]:
    """The argument that stands for a value of this name."""
    return {"ref": name}


def references(argument: Any, depth: int = 0) -> Iterator[str]:
    """The names of the values in an argument."""
    if depth > MAX_NESTING:
        raise ConfigError(f"An operator's argument nests deeper than {MAX_NESTING}. Emit the program again.")
    if isinstance(argument, (list, tuple)):
        for item in argument:
            yield from references(item, depth + 1)
    elif isinstance(argument, dict) and isinstance(argument.get("ref"), str):
        yield argument["ref"]


def encode_constant(value: Any) -> Any:
    """An operator's argument as JSON. Raises TypeError for a value that cannot travel."""
    return tagged.encode(value, {torch.device: ("device", lambda _: None)})


def decode_argument(argument: Any, device: Any, read: Callable[[str], Any]) -> Any:
    """The value of an operator's argument. Every device that the capture saw becomes `device`."""
    try:
        return tagged.decode(argument, {"device": (type(None), lambda _: device), "ref": (str, read)})
    except ValueError:
        raise ConfigError(f"{argument!r:.80} is not an operator's argument. Emit the program again.") from None
