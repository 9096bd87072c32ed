"""One call of a model, as a function of its tensors."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from planner.capture import effects, tree
from planner.capture.derived import DerivedWeight, derived_weights
from planner.capture.instructions import Unhooked
from planner.capture.memory import device_of
from planner.capture.quantized import InnerTensorWatch, inner_tensors
from planner.capture.reads import Reads
from planner.capture.slots import StateSlot
from planner.capture.state import StateSnapshot
from planner.program.function_state import function_state
from planner.program.tagged import torch_name
from planner.program.torch_internals import inside, version


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """A model's parameters, its buffers, the tensors inside its quantized parameters and its derived weights."""
    own = [(key, parameter) for key, parameter in model.named_parameters() if not inside(parameter)]
    return dict([*own, *model.named_buffers()]) | unlisted_tensors(model)


def weights_to_load(model: nn.Module, stored: Collection[str]) -> dict[str, torch.Tensor]:
    """The weights that a checkpoint with these keys must fill. It need not have those that the next call derives."""
    derived = derived_weights(model)
    return {key: tensor for key, tensor in weights_of(model).items() if key in stored or key not in derived}


def unlisted_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The weights that no module lists, by name."""
    return inner_tensors(model) | {key: weight.buffer for key, weight in derived_weights(model).items()}


class _WiderWatch(StateSnapshot):
    """Also follows what the Functions that workers import read, and which tensors quantized parameters have."""

    def __init__(self, call: ModuleCall, outside: Sequence[torch.Tensor | type], *, only_read: bool) -> None:
        others = {"an argument": tuple(tree.opaque(call.shape)), "a tensor outside the model": tuple(outside)}
        # The forward may use a derived weight before its hook has run, and so as an earlier call has left it.
        carried = [slot for slot in call.carried() if not any(slot.get() is each for each in outside)]
        super().__init__(call.model, others, call.reads, carried, only_read=only_read)
        functions = [each for each in outside if isinstance(each, type)]
        self._inner = InnerTensorWatch(call.model)
        self._function_states = {cls: function_state(cls) for cls in functions}

    def change(self) -> str | None:
        changed = (function_state(cls).items() ^ state.items() for cls, state in self._function_states.items())
        return super().change() or self._inner.replaced() or next((min(each)[0] for each in changed if each), None)


@dataclass(frozen=True)
class BranchGuesses:
    """What is known of the way that a call takes at each `if` on a tensor."""

    answers: tuple[bool, ...] = ()
    settled: int = 0
    """The number of answers that the workers have confirmed."""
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
    """The structure of `(args, kwargs, the values of what is kept)`."""
    autocast: str | None = None
    kept: tuple[effects.KeptSlot, ...] = ()
    overwritten: frozenset[int] = frozenset()
    """The tensors that the forward is known to write to. It gets copies."""
    guesses: BranchGuesses = field(default_factory=BranchGuesses)
    reads: Reads = field(default_factory=Reads)
    derived_value: Callable[[DerivedWeight, bool], torch.Tensor] | None = None
    """Makes what a derived weight's attribute holds after a call. Without it, the capture is for a program that runs
    without the model's Python objects, and its outputs have none of the state that the forward writes once."""
    traced: Any = None
    """The `Trace` of a like module's call, which then only has to be checked."""

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return device_of(itertools.chain(self.model.parameters(), self.tensors))

    @functools.cached_property
    def weights(self) -> dict[str, torch.Tensor]:
        """`weights_of` the model when this was first asked. It is for one capture, which has a copy of the call."""
        return weights_of(self.model)

    def carried(self) -> set[StateSlot]:
        """The slots that the forward writes at every call, and that a capture does not freeze."""
        return {*(slot for slot, _ in self.kept), *self.derived}

    @functools.cached_property
    def derived(self) -> dict[StateSlot, DerivedWeight]:
        """The model's derived weights, by the slot that each is left in."""
        return {StateSlot(vars(each.module), each.name): each for each in derived_weights(self.model).values()}

    def watch(self, outside: Sequence[torch.Tensor | type] = (), *, only_read: bool = False) -> StateSnapshot:
        """Note the Python state of the model, of the arguments, and of the `outside` tensors and Functions."""
        return _WiderWatch(self, outside, only_read=only_read)

    def run(
        self,
        tensors: Sequence[torch.Tensor],
        state: StateSnapshot | None = None,
        slots: Sequence[StateSlot] | None = None,
    ) -> Any:
        """Call the forward with these tensors in place of the call's own. If it changes anything, give `Effects`.

        They include its writes to `state`, or else the values that it leaves in `slots`.
        """
        tensors = [tensor.clone() if number in self.overwritten else tensor for number, tensor in enumerate(tensors)]
        args, kwargs, values = arguments = tree.unflatten(self.shape, tensors)
        containers = tree.containers(arguments)
        held = set() if torch.is_grad_enabled() else set(map(id, tree.flatten(effects.objects_among(containers))[0]))
        versions = {number: version(tensor) for number, tensor in enumerate(tensors) if id(tensor) in held}
        finds = state is not None and slots is None and self.derived_value is not None
        writes: AbstractContextManager[Any] = Unhooked(state.writes()) if state and finds else nullcontext({})
        self.reads.begin_run()
        with (
            writes as in_state,
            effects.tracked(containers) as in_arguments,
            effects.lent(self.kept, values) as in_kept,
        ):
            output = self.forward(*args, **kwargs)
        written = frozenset(number for number, before in versions.items() if version(tensors[number]) != before)
        if not written <= self.overwritten:
            raise effects.Overwrites(written | self.overwritten)
        slots = [*in_state, *self.reads.blind_assignments()] if finds else slots or ()
        changes = in_arguments | self._stored(in_kept, slots, containers, state.original if state else lambda _: None)
        for slot, old in in_state.items():  # Export's own undoing would give a new module the old one's attributes.
            slot.put(old)
        changes |= {effects.EffectTarget("values", n): tensors[n] for n in sorted(written)}
        if not changes:
            return output
        leaves, shape = tree.flatten(effects.Effects(output, changes), given=containers)
        return tree.unflatten(shape, leaves)

    def _stored(
        self,
        in_kept: dict[effects.EffectTarget, Any],
        slots: Sequence[StateSlot],
        containers: Sequence[Any],
        original: Callable[[Any], Any],
    ) -> dict[effects.EffectTarget, effects.StoredValue]:
        changes = {target: effects.stored(value, containers, original) for target, value in in_kept.items()}
        kept = {slot for slot, _ in self.kept}
        for slot in (slot for slot in slots if slot not in kept):
            if slot in self.derived and self.derived_value:
                make = functools.partial(self.derived_value, self.derived[slot], slot.get().requires_grad)
                changes[effects.EffectTarget("state", 0, slot)] = effects.made_after_the_call(make)
            else:
                effects.refuse_new_weights(slot, original)
                changes[effects.EffectTarget("state", 0, slot)] = effects.stored(slot.get(), containers, original)
        return changes


def call_of(
    model: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plain: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    kept: tuple[effects.KeptSlot, ...] = (),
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
def untouched(call: ModuleCall) -> Iterator[StateSnapshot]:
    """A context that puts back attributes, buffers and every random state. It yields the state that it found."""
    watch, python, numpy = call.watch(), random.getstate(), np.random.get_state()
    with untouched_tensors(call):
        try:
            with watch.sealed():
                yield watch
        finally:
            watch.restore()
            random.setstate(python)
            np.random.set_state(numpy)


@contextmanager
def untouched_tensors(call: ModuleCall) -> Iterator[None]:
    """A context that puts back buffers and torch's random states."""
    changing = [*call.model.buffers(), *(weight.buffer for weight in call.derived.values())]
    buffers = [(buffer, buffer.detach().clone()) for buffer in changing]
    gpus = {tensor.device for tensor in call.weights.values() if tensor.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)
