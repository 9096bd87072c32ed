"""A graph as plain data: a list of operators whose arguments are JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from pydantic import Field, StringConstraints
from typing_extensions import Annotated

from planner.errors import ConfigError
from planner.program import tagged
from planner.spec.files import Record

MAX_NODES = 200_000
MAX_NESTING = 8
FUNCTION = "function.apply"
"""The operator of a node that calls a custom `autograd.Function`. Its value is a list of tensors."""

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
    call: int = 0
    """In a stage of merged calls, the one whose seed it draws from."""
    package: str | None = None
    """The module that registers an operator from outside torch."""
    function: Function | None = None

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(references([*self.args, *self.kwargs.values()])))

    def replace(self, **changes: Any) -> Node:
        """Copy the node with other fields. Unlike `model_copy`, this does not carry `reads` over."""
        return Node(**{**{field: getattr(self, field) for field in Node.model_fields}, **changes})


class Graph(Record):
    """Nodes in the order in which they run, and the values to return."""

    nodes: Annotated[tuple[Node, ...], Field(max_length=MAX_NODES)] = ()
    outputs: tuple[Name, ...] = ()

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return free_names(self.nodes, self.outputs)


class Size(Record):
    """A size of a Function's output: `factor` times the product of some sizes of its arguments, plus `offset`."""

    of: tuple[tuple[int, int | None], ...] = ()
    """Each an argument's position and a dimension; or None, where the argument is itself a size."""
    factor: int = 1
    offset: int = 0


class Output(Record):
    """A tensor that a Function must return."""

    dtype: str
    shape: tuple[Size, ...]


class Named(Record):
    """A Function that a worker imports."""

    module: str
    arguments: list[Any]
    """The arguments of `apply`, with references to the node's own."""
    state: dict[str, str]
    """The Python state that it reads, as the driver has it."""
    outputs: tuple[Output | None, ...] = ()


class Traced(Record):
    """A Function as two lists of operators. The backward may read whatever the forward reads or returns."""

    forward: Graph
    backward: Graph
    outputs: tuple[Name, ...]
    gradients: tuple[Name | None, ...]
    """For each of the node's arguments."""


class Function(Record):
    """A custom `autograd.Function`."""

    name: str
    body: Named | Traced
    dirty: tuple[int, ...] = ()
    """The arguments that it changes in place, and so gets copies of."""
    writes_gradients: bool = False
    """Whether the backward changes the gradients that it is given, and so gets copies of them."""
    linear: bool = False
    """Whether the backward was shown to be linear in those gradients, so what follows from them may be scaled
    afterwards."""


for _record in (Node, Graph, Traced, Function):
    _record.model_rebuild()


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


def renamed(argument: Any, names: Mapping[str, str]) -> Any:
    """An argument with other names for its values."""
    if isinstance(argument, (list, tuple)):
        return [renamed(item, names) for item in argument]
    return ref(names[argument["ref"]]) if isinstance(argument, dict) and "ref" in argument else argument


def encode_constant(value: Any) -> Any:
    """An operator's argument as JSON. Raises TypeError for a value that cannot travel."""
    return tagged.encode(value, {torch.device: ("device", lambda _: None)})


def decode_argument(argument: Any, device: Any, read: Callable[[str], Any]) -> Any:
    """The value of an operator's argument. Every device that the capture saw becomes `device`."""
    try:
        return tagged.decode(argument, {"device": (type(None), lambda _: device), "ref": (str, read)})
    except ValueError:
        raise ConfigError(f"{argument!r:.80} is not an operator's argument. Emit the program again.") from None
