"""Finds the capture that holds for a call."""

from __future__ import annotations

import itertools
import re
from collections import Counter, deque
from collections.abc import Callable

import torch

from planner.capture.call import ModuleCall
from planner.errors import ConfigError
from planner.frontend.guarded_graph import GuardedGraph, Match, signature

_MAX_VARIANTS = 32
_MISSES_IN_A_ROW = 5
_NEW_STATES = 8
_WORTH_A_CAPTURE = 64
"""So many calls repay a capture for a new value of Python state."""


class GraphCache:
    """The captures that the workers have. The one that was used least recently goes first."""

    def __init__(self, retire: Callable[[int], None]) -> None:
        self._retire, self.numbers, self._calls = retire, itertools.count(), 0
        self._branches: list[GraphCache] = []
        self._graphs: list[GuardedGraph] = []
        self._misses: Counter[object] = Counter()
        self._new_states: dict[str, deque[int]] = {}
        """For each attribute, the latest calls in which it had a value that no capture was made for."""

    def find(self, call: ModuleCall, read: Callable[[str], torch.Tensor]) -> Match | None:
        """The capture that holds for a call."""
        wanted, self._calls = signature(call), self._calls + 1
        for index, guarded in enumerate(self._graphs):
            if guarded.signature == wanted and (found := guarded.match(call, read)):
                self._graphs.insert(0, self._graphs.pop(index))
                self._misses[call.forward] = 0
                return found
        return None

    def note_miss(self, call: ModuleCall) -> str | None:
        """Count a call that has to be captured. If that keeps happening, say why."""
        self._misses[call.forward] += 1
        wanted, in_a_row = signature(call), self._misses[call.forward]
        changes = [guarded.watch.change() for guarded in self._graphs if guarded.signature == wanted]
        if changes and changes[0] and all(changes):
            calls = self._new_states.setdefault(name := re.sub(r"\.\d+$", "", changes[0]), deque(maxlen=_NEW_STATES))
            calls.append(self._calls)
            often = len(calls) == _NEW_STATES and calls[-1] - calls[0] < _NEW_STATES * _WORTH_A_CAPTURE
            # One change makes captures of several signatures stale, such as those for training and for generating.
            at_once = in_a_row > 1 and len(calls) > 1 and calls[-1] - calls[-2] == 1
            if often or (at_once and self._graphs[0].signature == wanted):
                return f"`{name}` keeps changing. To avoid that, pass it as a tensor, or keep it in a buffer"
        if in_a_row < _MISSES_IN_A_ROW or not self._graphs:
            return None
        branches = self._graphs[0].branches
        if others := branches.by_chance or branches.late:
            return f"It takes ever new ways at {branches.lines[others[0]]}"
        return (
            "A plain argument, or a size that its code fixes, keeps changing. To avoid that, pass numbers as tensors, "
            "and pad to a few lengths"
        )

    def forget_misses(self) -> None:
        """Count anew, since the calls that missed now go another way."""
        self._misses.clear()
        self._new_states.clear()

    def branch(self) -> GraphCache:
        """A cache for the captures of one piece."""
        self._branches.append(branch := GraphCache(self._retire))
        return branch

    def has(self, guarded: GuardedGraph) -> bool:
        """Whether the workers have a capture."""
        return any(guarded in cache._graphs for cache in (self, *self._branches))

    def add(self, guarded: GuardedGraph) -> None:
        """Take a new capture in."""
        self._graphs.insert(0, guarded)
        self._keep(_MAX_VARIANTS)

    def keep(self, count: int) -> None:
        """Drop all but the `count` that were used last, of the model and of each piece."""
        for cache in (self, *self._branches):
            cache._keep(count)

    def _keep(self, count: int) -> None:
        while len(self._graphs) > count:
            self._retire(self._graphs.pop().number)

    def numbered(self, number: int) -> GuardedGraph:
        """The capture of that number, for a backward that runs its call again."""
        for guarded in (each for cache in (self, *self._branches) for each in cache._graphs):
            if guarded.number == number:
                return guarded
        raise ConfigError("This backward comes too long after its call of the model. Call the model again.")
