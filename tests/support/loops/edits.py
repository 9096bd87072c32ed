"""The operations that edit weights, gradients and buffers, or hold references to them."""

import numpy as np
import torch
from torch import nn

from tests.support.device import ON_A_CARD
from tests.support.loops.registry import SKIPPED, operation
from tests.support.loops.state import numbers

TARGETS = ["grad"] * 4 + ["weight"] * 4 + ["buffer"]
WHICH = ["all", "all", "a.weight", "b.weight", "b.bias", "vectors"]


def _each(function):
    return lambda tensors: [function(tensor) for tensor in tensors]


def _view_with_gradients(tensor):
    with torch.enable_grad():
        return tensor.view(-1)[1:]


EDITS = {
    "scale": _each(lambda t: t.mul_(0.75)),
    "div_twice": lambda tensors: [t.div_(2) for _ in range(2) for t in tensors],
    "add_then_scale": _each(lambda t: t.add_(0.125).mul_(0.5)),
    "clamp": _each(lambda t: t.clamp_(-0.2, 0.3)),
    "copy": _each(lambda t: t.copy_(0.5 * numbers(7, *t.shape))),
    "foreach": lambda tensors: torch._foreach_mul_(tensors, 0.75),
    "out": _each(lambda t: torch.mul(t, 0.75, out=t)),
    "data": _each(lambda t: t.data.add_(0.125)),
    "item": _each(lambda t: t.__setitem__(0, 0.25)),
    "view": _each(lambda t: t.view(-1)[::2].mul_(0.5)),
    "view_with_gradients": _each(lambda t: _view_with_gradients(t).mul_(0.5)),
    "numpy": _each(lambda t: np.multiply(t.detach().numpy(), 0.75, out=t.detach().numpy())),
    "assign_data": _each(lambda t: setattr(t, "data", t.data * 0.75)),
}
REFERENCES = {
    "itself": lambda t: t,
    "data": lambda t: t.data,
    "detach": lambda t: t.detach(),
    "view": lambda t: t.detach()[1:],
    "view_with_gradients": _view_with_gradients,
    "numpy": lambda t: t.detach().numpy(),
}
if ON_A_CARD:  # Its tensors have no arrays.
    del EDITS["numpy"], REFERENCES["numpy"]


@operation(50, EDITS, TARGETS, WHICH)
@torch.no_grad()
def edit(side, form, target, which):
    tensors = side.tensors(target, which)
    if not tensors:
        return SKIPPED
    side.will_change(target)
    EDITS[form](tensors)


@operation(10, ["grad", "data", "no_grad"], WHICH, ["held", "let_go"])
def assign(side, attribute, which, keep):
    side.will_change("weight" if attribute == "data" else "grad")
    for p in side.parameters(which):
        value = None if attribute == "no_grad" else 0.5 * numbers(side.batches + 500, *p.shape)
        setattr(p, attribute.removeprefix("no_"), value)
        if keep == "held" and value is not None:
            side.hold("assigned", "weight" if attribute == "data" else "grad", value)


@operation(3, ["held", "let_go"])
def vector_to_parameters(side, keep):
    side.losses.clear()
    vector = nn.utils.parameters_to_vector(side.parameters()).detach() * 0.75
    nn.utils.vector_to_parameters(vector, side.parameters())
    if keep == "held":
        side.hold("vector", "weight", vector)


@operation(10, ["norm", "value"], [None, True])
def clip(side, by, foreach):
    if not side.tensors("grad", "all"):
        return SKIPPED
    function = nn.utils.clip_grad_norm_ if by == "norm" else nn.utils.clip_grad_value_
    return function(side.parameters("with_outside"), 0.1, foreach=foreach)


@operation(8, [0.1, 1e3], [1, 2, float("inf")])
def clip_the_model(side, max_norm, order):
    return nn.utils.clip_grad_norm_(side.model.parameters(), max_norm, order)


@operation(15, [*REFERENCES, "state_dict"], TARGETS, WHICH)
def hold(side, form, target, which):
    if form == "state_dict":
        return side.hold(form, "weight", list(side.model.state_dict().values()))
    tensors = side.tensors(target, which)
    return side.hold(form, target, [REFERENCES[form](tensor) for tensor in tensors]) if tensors else SKIPPED


@operation(15, ["write", "write", "read", "let_go"], range(4))
@torch.no_grad()
def use_reference(side, how, index):
    if not side.references:
        return SKIPPED
    index %= len(side.references)
    _, target, held = side.references[index]
    tensors = held if isinstance(held, list) else [held]
    if how == "read":
        return [tensor * 1 for tensor in tensors]
    if how == "let_go":
        del side.references[index]
    else:
        side.will_change(target)
        for tensor in tensors:
            tensor *= 0.75
