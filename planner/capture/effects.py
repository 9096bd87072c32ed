"""What a forward does besides returning: it fills a cache, adds keys to its argument, or writes Python state.

Each such change becomes one more output, which the driver then puts in its place. A write to Python state takes one
of two ways:

    once, as a cache is filled         the next call finds other state than the capture did, and is captured anew
    at every call, as a log is kept    the slot is *kept*: its old value is an input, so one capture serves all calls
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import nn

from planner.capture import tree
from planner.capture.losses import loss_in
from planner.capture.slots import ABSENT, StateSlot
from planner.capture.source import current_line
from planner.errors import CaptureError
from planner.program.torch_internals import own_tensors, storage_id

STATE_REMEDY = "Compute it in the training loop and pass it to the model as a tensor, or return it as an output."
DRIVER_BUFFER_BYTES = 4 * 2**20
"""Larger buffers are weights in all but name: neither the driver nor a second stage should need a copy."""
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


class EffectTarget(NamedTuple):
    """Where a change goes."""

    kind: Literal["item", "attribute", "list", "values", "state", "append"]
    number: int
    """Among the arguments' containers, or for `values` among the tensors."""
    key: Any = None
    """For `state` and `append`, a `StateSlot`."""

    def __str__(self) -> str:
        return self.kind if self.key is None else str(self.key)


@dataclass
class Effects:
    """The output of a forward that also changed something."""

    output: Any
    changes: dict[EffectTarget, Any]

    @property
    def loss(self) -> Any:
        return loss_in(self.output)


@dataclass
class StoredValue:
    """A value for a slot, as its tensors and a function that builds it from those and the arguments' containers."""

    tensors: tuple[torch.Tensor, ...]
    build: partial[Any]


def stored(value: Any, containers: Sequence[Any], original: Callable[[Any], Any]) -> StoredValue:
    """Describe what a slot was given. Numbers travel as tensors, and an object that has an `original` is that."""

    def is_leaf(each: Any) -> bool:
        return type(each) in _NUMBERS or (not isinstance(each, tuple) and original(each) is not None)

    leaves, shape = tree.flatten(value, given=containers, is_leaf=is_leaf)
    old = {place: own for place, leaf in enumerate(leaves) if (own := original(leaf)) is not None}
    numbers = {place for place, leaf in enumerate(leaves) if type(leaf) in _NUMBERS}
    new = (tree.as_tensor(leaf) if i in numbers else leaf for i, leaf in enumerate(leaves) if i not in old)
    return StoredValue(tuple(new), partial(_build, shape, old, numbers))


def _build(
    shape: tree.TreeSpec, old: dict[int, Any], numbers: set[int], tensors: Sequence[Any], containers: Sequence[Any]
) -> Any:
    new, places = iter(tensors), range(len(tensors) + len(old))
    leaves = [old[i] if i in old else next(new).item() if i in numbers else next(new) for i in places]
    return tree.unflatten(shape, leaves, containers)


def texts_in(shape: tree.TreeSpec) -> list[tuple[str, str]]:
    """The strings in a forward's output and in what it stores, each with its path."""
    if isinstance(shape.value, partial) and shape.value.func is _build:
        return texts_in(shape.value.args[0])
    children = [*(shape.items or ()), *(shape.attributes or ())]
    inner = [
        (str(key) if isinstance(key, EffectTarget) else path, text)
        for key, each in children
        for path, text in texts_in(each)
    ]
    return [("", shape.value)] if isinstance(shape.value, str) else inner


def made_after_the_call(make: Callable[[], Any]) -> StoredValue:
    """A value for a slot that needs no output."""
    return StoredValue((), partial(lambda *_: make()))


class KeptSlot(NamedTuple):
    """A slot that the forward writes at every call."""

    slot: StateSlot
    use: Literal["write", "read", "append", "buffer"]
    """With `read` its old value is an input too. With `append` it holds a list that the forward only adds to. A
    `buffer` stays on the driver, which alone sees the whole batch: it is an input, and its new value an output."""


class _InPlace(StateSlot):
    """A buffer's slot, whose tensor gets the values that are put there."""

    def put(self, value: Any) -> None:
        with torch.no_grad():
            self.get().copy_(value)


def kept_buffer(model: nn.Module, buffer: torch.Tensor, outside: Sequence[Any]) -> KeptSlot | None:
    """How the driver keeps a buffer. It can if that is small, and the forward finds it in one place alone."""
    slots = [
        StateSlot(own_tensors(module)[1], name, f"{path or type(model).__name__}.{name}")
        for path, module in model.named_modules()
        for name, each in own_tensors(module)[1].items()
        if each is not None and each.layout == torch.strided and storage_id(each) == storage_id(buffer)
    ]
    elsewhere = any(torch.is_tensor(each) and storage_id(each) == storage_id(buffer) for each in outside)
    plain = len(slots) == 1 and isinstance(slots[0].holder, dict) and not (elsewhere or buffer.requires_grad)
    return KeptSlot(slots[0], "buffer") if plain and buffer.nbytes <= DRIVER_BUFFER_BYTES else None


class WritesState(CaptureError):
    """A forward writes these slots at every call."""

    def __init__(self, message: str, found: Sequence[KeptSlot]) -> None:
        super().__init__(message)
        self.found = found


class Overwrites(CaptureError):
    """A forward writes in place to these of its tensors, which objects such as caches hold."""

    def __init__(self, numbers: frozenset[int]) -> None:
        super().__init__("The model's forward writes to a tensor of an object that it is given. Pass a new object.")
        self.numbers = numbers


class _AppendOnly:
    """Stands in for a list that grows at every call. What the forward does cannot then depend on its contents."""

    def __init__(self, label: str) -> None:
        self.label, self.added = label, list[Any]()
        self.append, self.extend = self.added.append, self.added.extend

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __iadd__(self, values: Iterable[Any]) -> _AppendOnly:
        self.extend(values)
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise CaptureError(
            f"The model's forward adds to `{self.label}` at every call, and also uses it ({current_line()}), but its "
            f"Python code runs only when it is captured. {STATE_REMEDY}"
        )

    __len__ = __iter__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = __eq__ = __repr__ = _refuse
    pop = popleft = clear = insert = copy = _refuse
    __hash__ = None  # type: ignore[assignment]


def kept_values(kept: Sequence[KeptSlot]) -> list[Any]:
    """What the forward will find in each kept slot. For a list that it adds to, that is the class `_AppendOnly`."""

    def found(slot: StateSlot, use: str) -> Any:
        if use == "append" and isinstance(slot.get(), (list, deque)):
            return _AppendOnly
        return ABSENT if use == "write" else tree.Numbers(slot.get())

    return [found(*each) for each in kept]


@contextmanager
def lent(kept: Sequence[KeptSlot], values: Sequence[Any]) -> Iterator[dict[EffectTarget, Any]]:
    """Put `values` in the kept slots for a while. Yields a dict, which then gets what the block left there."""
    slots = [slot for slot, _ in kept]
    before = [slot.get() for slot in slots]
    given: list[Any] = [
        _AppendOnly(slot.label) if value is _AppendOnly else value.value if type(value) is tree.Numbers else value
        for slot, value in zip(slots, values, strict=True)
    ]
    copied = {
        slot for (slot, use), value in zip(kept, given, strict=True) if use == "buffer" and torch.is_tensor(value)
    }
    given = [value.clone() if slot in copied else value for slot, value in zip(slots, given, strict=True)]
    changes: dict[EffectTarget, Any] = {}
    for slot, value in zip(slots, given, strict=True):
        slot.put(value)
    try:
        yield changes
    finally:
        for slot, value, old in zip(slots, given, before, strict=True):
            if type(value) is _AppendOnly and value.added:
                changes[EffectTarget("append", 0, slot)] = value.added
            if slot.get() is not value:
                changes[EffectTarget("state", 0, slot)] = slot.get()
            elif slot in copied:
                changes[EffectTarget("state", 0, _InPlace(slot.holder, slot.key, slot.label))] = value
            slot.put(old)


def refuse_new_weights(slot: StateSlot, original: Callable[[Any], Any]) -> None:
    """Raise if the forward has put a parameter in a slot, or a module with parameters of its own making."""
    value = slot.get()
    made = isinstance(value, nn.Module) and any(original(each) is None for each in value.parameters())
    if made or isinstance(slot.holder, torch.jit.ScriptModule) or isinstance(value, nn.Parameter):
        raise CaptureError(
            f"The model's forward replaces `{slot}`, which a worker cannot do. Call the model once before "
            "`parallelize`, or make that change in the training loop."
        )


def _differences(before: dict[Any, Any] | None, after: dict[Any, Any] | None) -> dict[Any, Any]:
    before, after = before or {}, after or {}
    changed = {key: value for key, value in after.items() if key not in before or before[key] is not value}
    return changed | dict.fromkeys(before.keys() - after.keys(), ABSENT)


@contextmanager
def tracked(containers: Sequence[Any]) -> Iterator[dict[EffectTarget, Any]]:
    """Yields a dict, which then gets what the block changed in these containers."""
    before = list(map(tree.members, containers))
    changes: dict[EffectTarget, Any] = {}
    yield changes
    for number, (container, old) in enumerate(zip(containers, before, strict=True)):
        items, attributes = map(_differences, old, tree.members(container))
        if items and isinstance(container, list):
            changes[EffectTarget("list", number)] = tuple(container)
        else:
            changes |= {EffectTarget("item", number, key): value for key, value in items.items()}
        changes |= {EffectTarget("attribute", number, key): value for key, value in attributes.items()}


def objects_among(containers: Sequence[Any]) -> list[Any]:
    """The containers that outlive a call, as a cache does, unlike the sequences and mappings of a batch."""
    return [each for each in containers if not isinstance(each, (tuple, list, Mapping))]


def counters_in(changes: Collection[EffectTarget], containers: Sequence[Any]) -> set[tree.Counter]:
    """The whole numbers among the attributes that have changed, such as a cache's length."""
    attributes = [(containers[number], key) for kind, number, key in changes if kind == "attribute"]
    return {(type(owner), key) for owner, key in attributes if type(getattr(owner, key, None)) is int}


def refuse_aliases(
    changes: Collection[EffectTarget], containers: Sequence[Any], tensors: Sequence[torch.Tensor]
) -> None:
    """Raise if what is changed is among the arguments a second time, where the capture would not see the change."""
    uses = Counter(map(id, containers))
    memory = [storage_id(tensor) if type(tensor) is torch.Tensor else id(tensor) for tensor in tensors]
    counts = [uses[id(containers[number])] for kind, number, _ in changes if kind in ("item", "attribute", "list")]
    counts += [memory.count(memory[number]) for kind, number, _ in changes if kind == "values"]
    if max(counts, default=1) > 1:
        raise CaptureError("The model's forward changes an object or a tensor that it is given twice. Pass a copy.")


def carry_out(
    changes: dict[EffectTarget, Any], containers: Sequence[Any], overwrite: Callable[[int, torch.Tensor], None]
) -> None:
    """Make the changes to the real arguments and the real state."""
    for (kind, number, key), value in changes.items():
        if kind == "values":
            overwrite(number, value)
        elif kind == "state":
            key.put(value.build(value.tensors, containers))
        elif kind == "append":
            key.get().extend(value.build(value.tensors, containers))
        elif kind == "list":
            containers[number][:] = value
        elif kind == "item":
            StateSlot(containers[number], key).put(value)
        elif value is ABSENT:
            object.__delattr__(containers[number], key)
        else:
            object.__setattr__(containers[number], key, value)
