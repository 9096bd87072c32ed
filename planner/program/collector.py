"""Keeps Python's garbage collector from going through the whole heap again and again while a graph is made."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_holder = threading.local()


@contextmanager
def few_collections() -> Iterator[None]:
    """A context in which only `collect_new` collects. A capture makes so many objects that the collector's own
    schedule would take a quarter of its time."""
    if not gc.isenabled():
        yield
        return
    gc.collect(1)
    gc.disable()
    _holder.paused = True
    try:
        yield
    finally:
        collect_new()
        _holder.paused = False
        if not gc.get_freeze_count():  # This makes the survivors old without counting towards a full collection.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def collect_new() -> None:
    """Free the cycles made since the last collection, which may hold the tensors of a whole run."""
    if getattr(_holder, "paused", False):
        gc.collect(0)
