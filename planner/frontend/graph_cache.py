"""Finds the capture that holds for a call."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable

import torch

from planner.capture.call import ModuleCall
from planner.errors import ConfigError
from planner.frontend.guarded_graph import GuardedGraph, Match, signature

_MAX_VARIANTS = 32
_MISSES_IN_A_ROW = 5
_NEW_STATES = 8


class GraphCache:
    """The captures that the workers have. The one that was used least recently goes first."""

    def __init__(self, retire: Callable[[int], None], tell: Callable[[str], None]) -> None:
        self._retire, self._tell = retire, tell
        self._graphs: list[GuardedGraph] = []
        self._misses: Counter[object] = Counter()
        self._new_states: Counter[str] = Counter()
        """For each attribute, how often it had a value that no capture was made for."""

    def find(self, call: ModuleCall, read: Callable[[str], torch.Tensor]) -> Match | None:
        """The capture that holds for a call."""
        wanted = signature(call)
        for index, guarded in enumerate(self._graphs):
            if guarded.signature == wanted and (found := guarded.match(call, read)):
                self._graphs.insert(0, self._graphs.pop(index))
                self._misses[call.forward] = 0
                return found
        return None

    def note_miss(self, call: ModuleCall) -> None:
        """Count a call that has to be captured, and tell the user if that keeps happening."""
        self._misses[call.forward] += 1
        if self._misses[call.forward] == _MISSES_IN_A_ROW and self._graphs:
            latest = self._graphs[0]
            cause = "a plain argument, or a size that the model's code fixes, changes"
            remedy = "Pass changing numbers as tensors, and pad to a few lengths."
            if changed := latest.watch.change():
                cause = f"`{changed}` changes"
            elif others := latest.branches.by_chance or latest.branches.late:
                cause = f"it takes ever new ways at {latest.branches.lines[others[0]]}"
                remedy = "Choose with `torch.where`; if it is LayerDrop, lower its rate."
            self._tell(f"The model is captured again at every call, which is slow, because {cause}. {remedy}")
        elif self._misses[call.forward] == 1:
            self._note_new_state(call)

    def _note_new_state(self, call: ModuleCall) -> None:
        """What changes once a step or once an epoch never makes many misses in a row."""
        wanted = signature(call)
        changes = [guarded.watch.change() for guarded in self._graphs if guarded.signature == wanted]
        if changes and changes[0] and all(changes):
            self._new_states[name := re.sub(r"\.\d+$", "", changes[0])] += 1
            if self._new_states[name] == _NEW_STATES:
                self._tell(
                    f"The model is captured again whenever `{name}` changes, which is slow. Pass changing numbers as "
                    "tensors, or keep them in buffers."
                )

    def add(self, guarded: GuardedGraph) -> None:
        """Take a new capture in."""
        self._graphs.insert(0, guarded)
        self.keep(_MAX_VARIANTS)

    def keep(self, count: int) -> None:
        """Drop all but the `count` that were used last."""
        while len(self._graphs) > count:
            self._retire(self._graphs.pop().number)

    def numbered(self, number: int) -> GuardedGraph:
        """The capture of that number, for a backward that runs its call again."""
        for guarded in self._graphs:
            if guarded.number == number:
                return guarded
        raise ConfigError("This backward comes too long after its call of the model. Call the model again.")
