"""Tells when the trace of one module holds for another: a model's blocks mostly differ in their weights alone.

They must have the same classes, so the same code; equal values in all the attributes that the trace has read; and
weights of the same shapes. The shared trace is still compared with each module that takes it.
"""

from __future__ import annotations

import enum
import types
from typing import Any

import torch
from torch import nn

from planner.capture import tree
from planner.capture.call import ModuleCall, weights_of
from planner.capture.reads import Reads
from planner.frontend.guarded_graph import signature
from planner.frontend.pieces.graph import PieceGraph
from planner.frontend.stand_ins import Forward, ForwardWrapper
from planner.program.torch_internals import MODULE_HOOKS, unhandled

_SIMPLE = (bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"__getstate__"}


def layout_of(module: nn.Module) -> object:
    """A value that is equal for modules of the same classes whose weights differ only in their values."""
    numbers: dict[int, int] = {}
    every = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    with unhandled():
        weights = [
            (name, numbers.setdefault(id(each), len(numbers)), each.shape, each.dtype, each.requires_grad)
            for name, each in (*every, *weights_of(module).items())
        ]
    return tuple((path, type(each)) for path, each in module.named_modules(remove_duplicate=False)), tuple(weights)


def serves(donor: PieceGraph, call: ModuleCall) -> bool:
    """Whether the trace of another module's capture is also that of this call."""
    trace, own = donor.own_trace, call.model
    tied_to_donor = any(kind in ("state", "append") for kind, _, _ in donor.changes) or any(
        isinstance(value, nn.Module) for value in tree.opaque(trace.output_shape)
    )
    return (
        not (tied_to_donor or trace.branches.answers or call.kept)
        and donor.module is not own
        and donor.call.overwritten == call.overwritten
        and donor.signature[1:] == signature(call)[1:]
        and trace.interface.bind([tensor.shape for tensor in call.tensors]) is not None
        and layout_of(donor.module) == layout_of(own)
        and _same_state(donor.module, own, donor.call.reads)
        and donor.watch.change() is None
    )


def _same_state(one: nn.Module, other: nn.Module, reads: Reads) -> bool:
    pairs = list(zip(one.modules(), other.modules(), strict=False))
    partners = {id(a): b for a, b in pairs}
    partners |= {id(a): b for a, b in zip(weights_of(one).values(), weights_of(other).values(), strict=True)}  # type: ignore[misc]

    def same(a: Any, b: Any) -> bool:
        if id(a) in partners:
            return partners[id(a)] is b
        if type(a) is not type(b):
            return False
        if isinstance(a, (tuple, list)):
            return len(a) == len(b) and all(map(same, a, b))
        if type(a) is dict:
            return same([*a.items()], [*b.items()])
        if isinstance(a, types.MethodType):
            return a.__func__ is b.__func__ and same(a.__self__, b.__self__)
        return a is b or (isinstance(a, _SIMPLE) and a == b)

    def attributes(module: nn.Module) -> list[tuple[str, Any]]:
        read = {k: v for k, v in vars(module).items() if k not in _BOOKKEEPING and not reads.unread(module, k)}
        return sorted((read | {"forward": _code_of(vars(module).get("forward"))}).items())

    hooked = any(vars(module)[table] for pair in pairs[1:] for module in pair for table in MODULE_HOOKS)
    return not hooked and all(same(attributes(a), attributes(b)) for a, b in pairs)


def _code_of(forward: Any) -> list[Any]:
    """What runs in the place of a class's forward, without planner's own stand-ins."""
    if isinstance(forward, Forward):
        return [*([forward.around] if isinstance(forward, ForwardWrapper) else []), *_code_of(forward.own)]
    return [] if forward is None else [forward]
