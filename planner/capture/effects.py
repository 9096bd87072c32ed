"""What a forward does besides returning: it fills a cache, adds keys to its argument, or keeps tensors on a module.

Each such change becomes one more output, which the driver then puts in its place.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from planner.capture import tree
from planner.capture.losses import loss_in
from planner.errors import CaptureError
from planner.program.torch_internals import derived_attributes, storage_id

_INTERNAL = frozenset(vars(nn.Module()))


class _Gone(enum.Enum):
    GONE = "gone"


class EffectTarget(NamedTuple):
    """Where a change goes."""

    kind: Literal["item", "attribute", "list", "module", "values"]
    number: int
    """Among the arguments' containers; for `module` among the kept attributes, and for `values` among the tensors."""
    key: Any = None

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


class TensorAttribute(NamedTuple):
    """An attribute in which a module keeps tensors from one call to the next."""

    module: nn.Module
    name: str
    read: bool = False
    """The forward also reads it, so it is an input too."""


class KeepsTensors(CaptureError):
    """A forward stores new tensors in these attributes at every call."""

    def __init__(self, message: str, found: Sequence[TensorAttribute]) -> None:
        super().__init__(message)
        self.found = found


class Overwrites(CaptureError):
    """A forward writes in place to these of its tensors, which objects such as caches hold."""

    def __init__(self, numbers: frozenset[int]) -> None:
        super().__init__("The model's forward writes to a tensor of an object that it is given. Pass a new object.")
        self.numbers = numbers


def kept_values(kept: Sequence[TensorAttribute]) -> list[Any]:
    """What the forward will find in each kept attribute."""
    return [vars(module).get(name, _Gone.GONE) if read else _Gone.GONE for module, name, read in kept]


def _store(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _Gone.GONE:
        table.pop(key, None)
    else:
        table[key] = value


@contextmanager
def lent(kept: Sequence[TensorAttribute], values: Sequence[Any]) -> Iterator[dict[EffectTarget, Any]]:
    """Put `values` in the kept attributes for a while. Yields a dict, which then gets what the block left there."""
    before = kept_values([each._replace(read=True) for each in kept])
    changes: dict[EffectTarget, Any] = {}
    for (module, name, _), value in zip(kept, values, strict=True):
        _store(vars(module), name, value)
    try:
        yield changes
    finally:
        for number, (module, name, _) in enumerate(kept):
            if (now := vars(module).get(name, _Gone.GONE)) is not values[number]:
                changes[EffectTarget("module", number, name)] = now
            _store(vars(module), name, before[number])


def _differences(before: dict[Any, Any] | None, after: dict[Any, Any] | None) -> dict[Any, Any]:
    before, after = before or {}, after or {}
    changed = {key: value for key, value in after.items() if key not in before or before[key] is not value}
    return changed | dict.fromkeys(before.keys() - after.keys(), _Gone.GONE)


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
    """Those that have a life of their own, as a cache has, unlike the sequences and mappings that make up a batch."""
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
    counts = [uses[id(containers[number])] for kind, number, _ in changes if kind not in ("module", "values")]
    counts += [memory.count(memory[number]) for kind, number, _ in changes if kind == "values"]
    if max(counts, default=1) > 1:
        raise CaptureError("The model's forward changes an object or a tensor that it is given twice. Pass a copy.")


def carry_out(
    changes: dict[EffectTarget, Any],
    containers: Sequence[Any],
    kept: Sequence[TensorAttribute],
    overwrite: Callable[[int, torch.Tensor], None],
) -> None:
    """Make the changes to the real arguments and modules."""
    for (kind, number, key), value in changes.items():
        if kind == "values":
            overwrite(number, value)
        elif kind == "module":
            _store(vars(kept[number].module), key, value)
        elif kind == "list":
            containers[number][:] = value
        elif kind == "item":
            _store(containers[number], key, value)
        elif value is _Gone.GONE:
            object.__delattr__(containers[number], key)
        else:
            object.__setattr__(containers[number], key, value)


def renewed_by(run: Callable[[], object], model: nn.Module) -> list[TensorAttribute]:
    """The plain attributes in which `run` puts other tensors, and changes nothing else."""

    def look() -> dict[TensorAttribute, tuple[list[Any], tree.TreeSpec]]:
        found = {}
        for module in model.modules():
            for name in sorted(vars(module).keys() - _INTERNAL - {*derived_attributes(module)}):
                if isinstance(value := vars(module)[name], (torch.Tensor, tuple, list, dict)):
                    with suppress(CaptureError):
                        found[TensorAttribute(module, name)] = tree.flatten(value)
        return found

    before = look()
    run()
    return [
        kept
        for kept, (tensors, shape) in look().items()
        if kept in before and before[kept][1] == shape and [*map(id, tensors)] != [*map(id, before[kept][0])]
    ]
