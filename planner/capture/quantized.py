"""Makes weights of the tensors that belong to a quantized parameter, and that its module does not list.

bitsandbytes keeps them beside the packed values. A *wrapper*, as torchao makes, has no values but theirs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from planner.capture.dict_watch import DictWatch
from planner.errors import CaptureError
from planner.program.integrations import bitsandbytes
from planner.program.torch_internals import inside, own_tensors, rewrapper

_STATES = ("quant_state", "state2")
"""The attributes that lead from a 4-bit weight to its state, and from that to the nested one."""


def wrappers(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that are wrappers, by name."""
    return {key: parameter for key, parameter in model.named_parameters() if inside(parameter)}


def inner_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors beside and inside a model's parameters, each under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for key, parameter in model.named_parameters():
        for name, tensor in (bitsandbytes.state_tensors(parameter) | inside(parameter)).items():
            found.setdefault(id(tensor), (f"{key}.{name}", tensor))
    return dict(found.values())


class InnerTensorWatch:
    """Tells when a model's quantized parameters, which stay the same objects, have other inner tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._tensors = model, inner_tensors(model)
        tables = [vars(parameter) for parameter in model.parameters()] if self._tensors else []
        for name in _STATES:
            tables += [vars(each[name]) for each in tables if hasattr(each.get(name), "__dict__")]
        self._watch = DictWatch(tables)
        self._sees_all = {id(value) for each in tables for value in each.values()} >= {*map(id, self._tensors.values())}
        self._holders = [(each, name, each[name]) for each in tables for name in _STATES if name in each]

    def replaced(self) -> str | None:
        """The name of an inner tensor that is another one now."""
        if not self._tensors or (not (suspects := self._watch.suspects()) and self._sees_all):
            return None
        now = inner_tensors(self._model)
        replaced = next((key for key, tensor in self._tensors.items() if now.get(key) is not tensor), None)
        if replaced is None and all(table.get(name) is state for table, name, state in self._holders):
            self._watch.clear(suspects)
        return replaced


def unwatched_tensors(model: nn.Module) -> list[Tensor]:
    """The inner tensors that a model's attributes lead to. They are weights, and not Python state."""
    return [tensor for module in model.modules() for tensor in bitsandbytes.state_tensors(module).values()]


class QuantizedParts(nn.Module):
    """Holds the tensors that no module of a model lists, so that export makes inputs of them."""

    def __init__(self, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        bitsandbytes.refuse_8_bit_weights(model)
        for key, wrapper in wrappers(model).items():
            if wrapper.requires_grad or any(map(inside, inside(wrapper).values())):
                raise CaptureError(
                    f"Parameter {key} is a {type(wrapper).__name__} that needs a gradient or wraps another, which a "
                    "worker cannot hold. Freeze it and train adapters beside it, or leave that layer unquantized."
                )
        self.keys = {f"tensor_{number}": key for number, key in enumerate(tensors)}
        wrapped = {id(tensor) for wrapper in wrappers(model).values() for tensor in inside(wrapper).values()}
        for name, key in self.keys.items():
            if id(tensors[key]) in wrapped:  # As parameters, they are places to cut at.
                self.register_parameter(name, nn.Parameter(tensors[key].detach(), requires_grad=False))
            else:
                self.register_buffer(name, tensors[key])
        tables = [own_tensors(module)[0] for module in model.modules()]
        places = [(table, name, p) for table in tables for name, p in table.items() if p is not None]
        self._names = {id(tensors[key]): name for name, key in self.keys.items()}
        packed = [(t, name, p, type(p)) for t, name, p in places if bitsandbytes.state_tensors(p)]
        wrapping = [(t, name, p, rewrapper(p)) for t, name, p in places if inside(p)]
        self._packed, self._wrappers = (lambda: packed), (lambda: wrapping)  # Export would take lists for state.

    def stand_in(self, key: str) -> Tensor:
        """What the traced forward has in the place of a tensor."""
        return getattr(self, next(name for name, own in self.keys.items() if own == key))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """A context for the export, in which the model has only parameters of torch's own class."""
        try:
            for _, _, parameter, _ in self._packed():
                parameter.__class__ = nn.Parameter
            for table, name, _, _ in self._wrappers():
                table[name] = None
            yield
        finally:
            for _, _, parameter, cls in self._packed():
                parameter.__class__ = cls
            for table, name, wrapper, _ in self._wrappers():
                table[name] = wrapper

    @contextmanager
    def attached(self) -> Iterator[None]:
        """A context for the traced forward, in which quantized parameters are made of export's stand-ins."""

        def stand_in(tensor: Tensor) -> Tensor:
            return getattr(self, self._names[id(tensor)])

        for table, name, parameter, _ in self._packed():
            bitsandbytes.give_state(table[name], parameter, stand_in)
        try:
            for table, name, wrapper, rewrap in self._wrappers():
                table[name] = rewrap({own: stand_in(tensor) for own, tensor in inside(wrapper).items()})
            yield
        finally:
            for table, name, _, _ in self._wrappers():
                table[name] = None
