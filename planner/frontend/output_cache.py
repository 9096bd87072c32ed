"""The key-value cache that a language model returns from a training call, and that nearly no loop reads.

It has tensors for every layer. They stay on the workers, and not even their futures are made until the script looks
into the cache.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from planner.capture import tree
from planner.program.torch_internals import handled, outside_transforms, untraced

MANY_TENSORS = 32
"""A cache with so many is left on the workers however small they are."""
_BUILD = "_planner_build"


class Postponed(NamedTuple):
    """Stands among a call's outputs in the place of the cache's first result. The others have None."""

    results: Callable[[], dict[str, torch.Tensor]]


class OutputCache(NamedTuple):
    """Where a capture's outputs have a cache."""

    shape: tree.TreeSpec
    span: slice
    names: Sequence[str]
    """The outputs in that span."""
    results: frozenset[str]
    """Those of them that come straight from the workers, and go nowhere else."""
    first: int
    """The position among all outputs of the first of those."""
    rest: tree.TreeSpec
    """The outputs, with a reference in each place of the cache."""
    others: Sequence[int]
    """The positions of their tensors."""

    def rebuild(self, outputs: list[Any], outward: Callable[[Any], Any], lock: AbstractContextManager[Any]) -> Any:
        """What the model returns, from outputs that have a `Postponed`. Each tensor goes through `outward`."""
        postponed, own = outputs[self.first], outputs[self.span]

        def build() -> Any:
            with torch.inference_mode(False), torch.enable_grad(), untraced(), outside_transforms(), handled():
                return tree.unflatten(self.shape, map(outward, map(postponed.results().get, self.names, own)))

        cache: Any = object.__new__(_unbuilt(self.shape.cls))
        object.__setattr__(cache, _BUILD, (build, lock))
        return tree.unflatten(self.rest, [outward(outputs[position]) for position in self.others], [cache])


def find_cache(shape: tree.TreeSpec, outputs: Sequence[str], plain: Collection[str]) -> OutputCache | None:
    """The first cache among a capture's outputs, if many of its tensors are `plain` results."""
    cls = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    found = next(_caches(shape, cls, 0), None)
    if found is None or found[0] is shape:
        return None
    cache, start = found
    names, spans = outputs[start : start + len(tree.paths(cache))], []

    def without(each: tree.TreeSpec, at: int) -> tree.TreeSpec:
        if each.cls is cache.cls and outputs[at : at + len(names)] == names and each == cache:
            spans.append(range(at, at + len(names)))
            return tree.TreeSpec(tree.Reference, tree.Reference(0))
        if each.attributes is None:
            return each
        inner = tuple((key, without(child, place)) for key, child, place in _children(each, at))
        count = len(each.items or ())
        return each._replace(items=None if each.items is None else inner[:count], attributes=inner[count:])

    rest = without(shape, 0)
    others = sorted(set(range(len(outputs))).difference(*spans))
    elsewhere = {outputs[position] for position in others}
    results = [name for name in names if name in plain and name not in elsewhere]
    if len(set(results)) < MANY_TENSORS:
        return None
    span = slice(start, start + len(names))
    return OutputCache(cache, span, names, frozenset(results), start + names.index(results[0]), rest, others)


def _children(shape: tree.TreeSpec, start: int) -> Iterator[tuple[Any, tree.TreeSpec, int]]:
    """The items and attributes of a value whose tensors begin at `start`, each with its key and its own start."""
    for key, child in (*(shape.items or ()), *(shape.attributes or ())):
        yield key, child, start
        start += len(tree.paths(child))


def _caches(shape: tree.TreeSpec, cls: Any, start: int) -> Iterator[tuple[tree.TreeSpec, int]]:
    if shape.cls and issubclass(shape.cls, cls) and shape.items is None:
        yield shape, start
    for _, child, place in _children(shape, start):
        yield from _caches(child, cls, place)


@functools.cache
def _unbuilt(cls: Any) -> type:
    """A subclass whose instance gets its attributes, and becomes one of `cls`, at the first use of any."""

    def built(cache: Any) -> Any:
        own = object.__getattribute__(cache, "__dict__")
        if waiting := own.get(_BUILD):
            build, lock = waiting
            with lock:
                if _BUILD in own:
                    own.update(vars(build()))
                    object.__setattr__(cache, "__class__", cls)
                    del own[_BUILD]
        return cache

    methods = {
        "__getattribute__": lambda cache, name: cls if name == "__class__" else getattr(built(cache), name),
        "__setattr__": lambda cache, name, value: setattr(built(cache), name, value),
        "__delattr__": lambda cache, name: delattr(built(cache), name),
    }
    return type(cls.__name__, (cls,), {"__slots__": (), "__module__": cls.__module__, **methods})
