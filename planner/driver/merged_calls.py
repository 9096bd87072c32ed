"""Gathers successive calls into micro-batches. Which share one follows from what the loop does, and from no timing."""

from __future__ import annotations

from collections.abc import Iterable

from planner.driver.call import Call, CallState


def are_alike(one: Call, other: Call) -> bool:
    """Whether two calls run the same program at the same sizes, and want the same results."""
    same = (one.settings.program, one.batch.symbols) == (other.settings.program, other.batch.symbols)
    return same and one.settings.wanted == other.settings.wanted and one.entry.mode == other.entry.mode == "loss"


class Gathering:
    """The latest open calls, which are held back until their micro-batch is full or the loop needs them."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def add(self, call: Call) -> None:
        """Take a new call. It lets those before it go, unless it may join them."""
        if self.calls:
            first, last = self.calls[0], self.calls[-1]
            ways = [(each.merges, each.entry.recompute, each.entry.calls, id(each.plan)) for each in (first, call)]
            if not (last.state is CallState.BACKWARD and are_alike(first, call) and ways[0] == ways[1]):
                self.end()
        if call.merges > 1:
            self.calls.append(call)

    def note_backward(self, call: Call) -> None:
        """Let the latest call join, now that it has its gradients. One that lacked a result's would be given zeros,
        which an infinite activation turns into NaN."""
        if self.calls[-1:] == [call]:
            call.is_merged = len(self.calls) > 1 and call.gradients.keys() == self.calls[0].gradients.keys()
            self.calls = self.calls if call.is_merged else [call]
            if len(self.calls) >= call.merges:
                self.end()

    def end(self) -> None:
        """Let the calls go as they are."""
        self.calls = []


def microbatches_of(calls: Iterable[Call]) -> list[list[Call]]:
    """The calls that run together."""
    groups: list[list[Call]] = []
    for call in calls:
        groups[-1].append(call) if call.is_merged and groups else groups.append([call])
    return groups
