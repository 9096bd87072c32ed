"""One call of a model, as a function of its tensors."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from planner.capture import effects, tree
from planner.capture.memory import device_of
from planner.capture.quantized import inner_tensors
from planner.capture.reads import Reads
from planner.capture.state import StateSnapshot
from planner.program.function_state import function_state
from planner.program.tagged import torch_name
from planner.program.torch_internals import inside, version


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """A model's parameters, its buffers and the tensors inside its quantized parameters, by name."""
    own = [(key, parameter) for key, parameter in model.named_parameters() if not inside(parameter)]
    return dict([*own, *model.named_buffers()]) | inner_tensors(model)


class _WiderWatch(StateSnapshot):
    """Also follows what the Functions that workers import read, and which tensors quantized parameters have."""

    def __init__(
        self, call: ModuleCall, others: Mapping[str, Any], reads: Reads | None, functions: Sequence[type]
    ) -> None:
        super().__init__(call.model, others, reads, [(module, name) for module, name, _ in call.kept])
        self._inner = inner_tensors(call.model)
        self._function_states = {cls: function_state(cls) for cls in functions}

    def change(self) -> str | None:
        changed = (function_state(cls).items() ^ state.items() for cls, state in self._function_states.items())
        inner = inner_tensors(self._model) if self._inner else {}
        replaced = next((key for key, tensor in self._inner.items() if inner.get(key) is not tensor), None)
        return super().change() or replaced or next((min(each)[0] for each in changed if each), None)


@dataclass(frozen=True)
class BranchGuesses:
    """What is known of the way that a call takes at each `if` on a tensor."""

    answers: tuple[bool, ...] = ()
    settled: int = 0
    """So many of them are certain: the workers have said so."""
    weights_at_hand: bool = False
    """The weights have their values, so the driver can work the others out."""


@dataclass(frozen=True)
class ModuleCall:
    """A model and the arguments of one call of it."""

    model: nn.Module
    forward: Callable[..., Any]
    """The model's, or that of a part of it."""
    tensors: Sequence[torch.Tensor]
    shape: tree.TreeSpec
    """Of `(args, kwargs, the values of what is kept)`."""
    autocast: str | None = None
    kept: tuple[effects.TensorAttribute, ...] = ()
    overwritten: frozenset[int] = frozenset()
    """The tensors that the forward is known to write to. It gets copies."""
    guesses: BranchGuesses = field(default_factory=BranchGuesses)

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return device_of(itertools.chain(self.model.parameters(), self.tensors))

    def watch(self, outside: Sequence[torch.Tensor | type] = (), reads: Reads | None = None) -> StateSnapshot:
        """Note the Python state of the model, of the arguments, and of the `outside` tensors and Functions."""
        others = {"an argument": tuple(tree.opaque(self.shape)), "a tensor outside the model": tuple(outside)}
        return _WiderWatch(self, others, reads, [item for item in outside if isinstance(item, type)])

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Call the forward with these tensors in place of the call's own. If it changes anything, give `Effects`."""
        tensors = [tensor.clone() if number in self.overwritten else tensor for number, tensor in enumerate(tensors)]
        args, kwargs, values = arguments = tree.unflatten(self.shape, tensors)
        containers = tree.containers(arguments)
        held = set() if torch.is_grad_enabled() else set(map(id, tree.flatten(effects.objects_among(containers))[0]))
        versions = {number: version(tensor) for number, tensor in enumerate(tensors) if id(tensor) in held}
        with effects.tracked(containers) as in_arguments, effects.lent(self.kept, values) as in_modules:
            output = self.forward(*args, **kwargs)
        written = frozenset(number for number, before in versions.items() if version(tensors[number]) != before)
        if not written <= self.overwritten:
            raise effects.Overwrites(written | self.overwritten)
        changes = in_arguments | in_modules | {effects.EffectTarget("values", n): tensors[n] for n in sorted(written)}
        if not changes:
            return output
        leaves, shape = tree.flatten(effects.Effects(output, changes), given=containers)
        return tree.unflatten(shape, leaves)


def call_of(
    model: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plain: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    kept: tuple[effects.TensorAttribute, ...] = (),
    counters: Collection[tree.Counter] = (),
) -> ModuleCall:
    """Describe a call under the autocast that is now on. `plain` may put another tensor in the place of each.

    CUDA's autocast counts for a model on the CPU too: the script means it for wherever the model computes.
    """
    tensors, shape = tree.flatten((args, kwargs, effects.kept_values(kept)), counters=counters)
    call = ModuleCall(model, forward, [plain(tensor) for tensor in tensors], shape, kept=kept)
    kind = next(
        (kind for kind in (call.device.type, "cuda") if kind != "meta" and torch.is_autocast_enabled(kind)), None
    )
    return replace(call, autocast=torch_name(torch.get_autocast_dtype(kind))) if kind else call


@contextmanager
def untouched(call: ModuleCall) -> Iterator[None]:
    """A context that puts back attributes, buffers and every random state."""
    model = call.model
    watch, python, numpy = call.watch(), random.getstate(), np.random.get_state()
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    gpus = {tensor.device for tensor in weights_of(model).values() if tensor.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        watch.restore()
        random.setstate(python)
        np.random.set_state(numpy)
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)
