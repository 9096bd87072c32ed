"""The built-ins of Python 3.10 that workers need on 3.8, which a Jetson Xavier ships with."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, overload

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

_ENDED = object()


@overload
def zip_strict(a: Iterable[A], b: Iterable[B], /) -> Iterator[tuple[A, B]]: ...
@overload
def zip_strict(a: Iterable[A], b: Iterable[B], c: Iterable[C], /) -> Iterator[tuple[A, B, C]]: ...
def zip_strict(*iterables: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """`zip(*iterables, strict=True)`."""
    for items in itertools.zip_longest(*iterables, fillvalue=_ENDED):
        for item in items:
            if item is _ENDED:
                raise ValueError("zip_strict() got arguments of different lengths")
        yield items


def pairwise(items: Iterable[A]) -> Iterator[tuple[A, A]]:
    """`itertools.pairwise(items)`."""
    earlier, later = itertools.tee(items)
    next(later, None)
    return zip(earlier, later)
