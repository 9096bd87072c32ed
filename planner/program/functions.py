"""Runs a custom `autograd.Function`: the class itself, found by its name, or the operators that it was traced to."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, Callable, Dict

import torch
from torch import Tensor

from planner.compat import zip_strict
from planner.errors import ConfigError
from planner.program import tagged
from planner.program.function_state import function_state
from planner.program.graph import Function, Graph, Named, Size, Traced
from planner.program.operators import IMPORT_REMEDY, MayImport, import_allowed

Run = Callable[[Dict[str, Any]], Dict[str, Any]]


def argument_name(position: int) -> str:
    """What a Function's record calls one of its node's arguments."""
    return f"argument_{position}"


def gradient_name(position: int) -> str:
    """What a traced backward calls the gradient of one of the outputs."""
    return f"gradient_{position}"


def size_of(size: Size, args: Sequence[Any]) -> Any:
    """The value of an output's size for these arguments."""
    return size.factor * prod(args[i] if dim is None else args[i].shape[dim] for i, dim in size.of) + size.offset


def find_class(module: str, name: str, may_import: MayImport, purpose: str) -> type:
    """The class of that name, which must be defined in an allowed package, and not just imported there."""
    found = import_allowed(module, may_import, purpose)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or not may_import(found.__module__):
        raise ConfigError(f"{module} defines no class {name} here. {IMPORT_REMEDY.format(module.partition('.')[0])}")
    return found


def is_record(cls: type) -> bool:
    """Whether an instance is no more than its attributes, so that making and dropping one runs no code."""
    members = [member for base in cls.__mro__[:-1] for member in vars(base).items()]
    # A capture lends some classes a `__getattribute__`, which only takes notes.
    own = [name for name, value in members if getattr(value, "__module__", None) != "planner.capture.reads"]
    return "__dict__" in own and not {"__new__", "__del__", "__call__", "__slots__", "__getattribute__"} & set(own)


class NamedFunction:
    """A Function of an allowed package, ready to be called with a node's arguments."""

    def __init__(self, name: str, named: Named, device: torch.device, may_import: MayImport) -> None:
        self._name, self._named, self._device, self._may_import = name, named, device, may_import
        cls = find_class(named.module, name, may_import, f"The autograd Function {name}")
        if not issubclass(cls, torch.autograd.Function):
            raise ConfigError(f"{named.module}.{name} is no autograd Function. Emit the program again.")
        self.apply, here = cls.apply, function_state(cls)
        for label, value in named.state.items():
            if here.get(label) != value:
                raise ConfigError(
                    f"The autograd Function {name} reads `{label}`, which is {value} in the script and "
                    f"{here.get(label)} on this worker. Pass it to `apply` as an argument, or install the same version."
                )

    def arguments(self, args: Sequence[Any]) -> list[Any]:
        """What `apply` is given."""
        values = {argument_name(position): value for position, value in enumerate(args)}
        readers: tagged.Readers = {
            "ref": (str, values.__getitem__),
            "device": (type(None), lambda _: self._device),
            "record": (list, self._record),
        }
        return tagged.decode(self._named.arguments, readers)

    def _record(self, content: list[Any]) -> object:
        module, name, attributes = content
        cls = find_class(module, name, self._may_import, f"An argument of {self._name}")
        if not is_record(cls):
            raise ConfigError(f"{module}.{name} is more than data, so no program may make one. Emit the program again.")
        record: object = object.__new__(cls)
        vars(record).update(attributes)
        return record

    def __call__(self, *args: Any) -> list[Tensor]:
        """Call the Function. All that follows was captured for the outputs that it promised, so they are checked."""
        result = self.apply(*self.arguments(args))
        outputs = result if isinstance(result, tuple) else (result,)
        found = [list(x.shape) if torch.is_tensor(x) else x for x in outputs]
        expected = [x and [size_of(size, args) for size in x.shape] for x in self._named.outputs]
        if found != expected:
            raise ConfigError(
                f"The autograd Function {self._name} returns sizes {found}, where its capture expects {expected}. Its "
                "outputs' sizes must follow from those of its inputs: pad them, or call it outside the wrapped model."
            )
        return [output for output in outputs if output is not None]


class _Operators(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: Traced, forward: Run, backward: Run, *args: Any) -> tuple[Tensor, ...]:
        values = {argument_name(position): value for position, value in enumerate(args)}
        values.update(forward(values))
        kept = {name: values[name] for name in traced.backward.inputs if name in values}
        ctx.names = [name for name, value in kept.items() if torch.is_tensor(value)]
        ctx.save_for_backward(*map(kept.pop, ctx.names))
        ctx.others, ctx.traced, ctx.run = kept, traced, backward
        return tuple(values[name] for name in traced.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values = {**ctx.others, **dict(zip_strict(ctx.names, ctx.saved_tensors))}
        found = ctx.run({**values, **{gradient_name(position): value for position, value in enumerate(gradients)}})
        return None, None, None, *(None if name is None else found[name] for name in ctx.traced.gradients)


def _copy(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone()


def load_function(
    function: Function, device: torch.device, may_import: MayImport, load_graph: Callable[[Graph], Run]
) -> Callable[..., Sequence[Tensor]]:
    """What to call with the arguments of a Function's node. It changes none of them."""
    body, call = function.body, None
    if isinstance(body, Named):
        call = NamedFunction(function.name, body, device, may_import)
    else:
        graphs = body, load_graph(body.forward), load_graph(body.backward)

    def run(*args: Any) -> Sequence[Tensor]:
        own = [value.clone() if position in function.dirty else value for position, value in enumerate(args)]
        outputs = call(*own) if call else _Operators.apply(*graphs, *own)
        for output in outputs if function.writes_gradients else ():
            if output.requires_grad:
                output.register_hook(_copy)
        return outputs

    return run
