"""The driver's copies of values that the workers hold.

A copy is the true value until the workers next change theirs, and what is written to it reaches them first. Its memory
may be shared with the script, as a view or an array. For as long as that lives, the copy is checked for writes before
the workers use the value, and filled again after they have changed it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from planner.driver.interrupts import uninterrupted
from planner.errors import CaptureError, PlannerError
from planner.frontend.tensors.aliases import borrowed, held, overlaps
from planner.frontend.tensors.host_backed import on_host, own_class
from planner.frontend.tensors.threads import Position, operators_under_way, still_at
from planner.program.files import checksum
from planner.program.torch_internals import in_graph, storage_id, unhandled
from planner.spec.units import format_bytes

if TYPE_CHECKING:
    from planner.frontend.tensors.weights import Weights

_IDLE_BYTES = 64 * 2**20
"""How much may gather in copies that the script no longer holds."""
_NOTABLE_BYTES = 2**20


class Slot(NamedTuple):
    """One value on the workers."""

    key: str
    part: str
    """`weight` or `grad`."""

    def __str__(self) -> str:
        return self.key if self.part == "weight" else f"{self.key}.grad"


@dataclass
class _Copy:
    value: torch.Tensor
    checksum: int | None
    """The checksum of what the workers have, or None if this value has yet to be sent."""
    shared: bool = False
    """The script may have written to it, which through `.data` or NumPy leaves no other trace."""
    idle: bool = False
    """Whether only a graph held it when the copies were last settled."""
    cached: bool = False
    """Whether the copy is kept though nothing holds it, since the next step on the driver will need it."""
    addressed: bool = False
    """Whether its address was given out, which no count of references shows."""
    borrowed: bool = False
    """Whether its memory is an array's, which counts as held for good."""
    handles: dict[int, torch.Tensor] = field(default_factory=dict)
    """The handles that were given this memory in place of a placeholder, by their ids."""
    readers: set[Position] = field(default_factory=set)
    """The threads that may have been in an operator on a tensor with this memory when that became a handle."""
    lent: list[weakref.ref[torch.Tensor]] = field(default_factory=list)

    def backed(self) -> list[torch.Tensor]:
        """The entries of `handles` that still are handles, and still have this memory."""
        with unhandled():
            own = (each for each in self.handles.values() if hasattr(each, "has_no_values"))
            return [each for each in own if storage_id(each) == storage_id(self.value)]


class Copies:
    """The copies of one job."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._copies: dict[Slot, _Copy] = {}
        self._added_bytes = 0
        self._told = False

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._copies

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._copies)

    def __len__(self) -> int:
        return len(self._copies)

    def fetch(self, slots: Collection[Slot]) -> dict[Slot, torch.Tensor]:
        """The current values, for reading."""
        if self._added_bytes > _IDLE_BYTES:
            self._added_bytes = 0
            idle = self._unheld(slot for slot, copy in self._copies.items() if not copy.addressed and slot not in slots)
            self.write_back(idle)
            self._forget(idle)
        fetched = self._weights.read([slot for slot in slots if slot not in self._copies])
        return {slot: fetched[slot] if slot in fetched else self._copies[slot].value for slot in slots}

    def share(self, slot: Slot, current: torch.Tensor, *, addressed: bool = False) -> torch.Tensor:
        """The memory of a slot's copy, for the script to hold. `current` is its value, and becomes the copy."""
        if (copy := self._copies.get(slot)) is None:
            copy = self._add(slot, _Copy(current.data, checksum(on_host(current))))
            copy.borrowed = bool(borrowed({slot: current}))
        copy.shared, copy.idle, copy.addressed = True, False, copy.addressed or addressed
        return copy.value.data

    def note_handle(self, slot: Slot, handle: torch.Tensor) -> None:
        """Note that a handle has the memory of a slot's copy. It gets its placeholder back when the copy goes."""
        self._copies[slot].handles[id(handle)] = handle
        self._copies[slot].readers |= operators_under_way()

    def lend(self, slot: Slot) -> torch.Tensor:
        """Share the whole value. If the script goes on holding much that was lent, that becomes handles."""
        tensor = self.share(slot, self.fetch([slot])[slot])
        self._copies[slot].lent.append(weakref.ref(tensor))
        return tensor

    def update(self, slot: Slot, value: torch.Tensor) -> None:
        """Change a value in place. The caller gives `value` up."""
        if (copy := self._copies.get(slot)) is None:
            self._add(slot, _Copy(value.data, None))
        else:
            copy.checksum = None
            copy.value.copy_(value.detach())
            _invalidate_graphs(copy)

    def replace(self, slot: Slot, value: torch.Tensor, *, cached: bool = False) -> None:
        """Let the script's own tensor be the value from now on. A `cached` one is sent without a look for changes."""
        old = self._copies.get(slot)
        self.pop(slot)
        copy = _Copy(value.data, old.checksum if old and not cached else None, shared=True, cached=cached)
        same = old is not None and cached and on_host(value).is_set_to(on_host(old.value))
        self._add(slot, copy).borrowed = old.borrowed if old and same else bool(borrowed({slot: value}))

    def pop(self, slot: Slot, *, for_good: bool = False) -> torch.Tensor | None:
        """Give a copy up unsent, and return its memory. `for_good`, its handles are about to become ordinary."""
        if (copy := self._copies.pop(slot, None)) is None:
            return None
        if not for_good:
            _invalidate_graphs(copy)
        for handle in () if for_good else copy.backed():
            self._weights.empty(handle, slot.key)
        return copy.value

    def write_back(self, slots: Iterable[Slot] | None = None) -> None:
        """Send what was written to these copies, or to any."""
        copies = self._copies if slots is None else {slot: self._copies[slot] for slot in slots if slot in self._copies}
        now = {
            slot: checksum(on_host(copy.value)) for slot, copy in copies.items() if copy.shared or copy.checksum is None
        }
        if changed := [slot for slot in now if now[slot] != copies[slot].checksum]:
            self._weights.write({slot: copies[slot].value for slot in changed})
            for slot in changed:
                copies[slot].checksum = now[slot]

    def settle(self) -> None:
        """Send what was written, and drop the copies that nothing needs."""
        if not self._copies:
            self._added_bytes = 0
            return
        for copy in self._copies.values():
            copy.lent, copy.idle = [reference for reference in copy.lent if reference() is not None], False
        if sum(copy.value.nbytes for copy in self._copies.values() if copy.lent) >= _NOTABLE_BYTES:
            for slot, copy in self._copies.items():
                while copy.lent:
                    if (tensor := copy.lent.pop()()) is not None and _is_untouched(tensor, copy.value):
                        self.note_handle(slot, self._weights.make_alias(tensor, slot))
        unheld = self._unheld(self._copies)  # Before the sending, during which another thread may write and let go.
        self.write_back()
        self._forget(unheld)
        self._added_bytes = 0

    @contextmanager
    def changing(self, slots: Iterable[Slot], *, perhaps: Iterable[Slot] = ()) -> Iterator[None]:
        """Surround a change of these values by the workers. The copies must be settled."""
        if not self._copies:
            yield
            return
        certain = self._copies.keys() & slots
        for pair in overlaps({slot: copy.value for slot, copy in self._copies.items()}) if certain else ():
            if certain & set(pair):
                raise CaptureError(
                    f"{pair[0]} and {pair[1]} share memory since an assignment to `.data` or `.grad`, which workers "
                    "cannot do. Assign a `.clone()`."
                )
        shared = []
        for slot in certain | (self._copies.keys() & perhaps):
            _invalidate_graphs(copy := self._copies[slot])
            shared.append(slot) if copy.shared and not copy.idle else self.pop(slot)
        try:
            yield
        except BaseException:
            with contextlib.suppress(PlannerError):
                self._refresh(shared)
            raise
        if shared:
            with uninterrupted():
                self._refresh(shared)

    def _refresh(self, slots: Collection[Slot]) -> None:
        for slot, value in self._weights.read(slots).items():
            copy, now = self._copies[slot], checksum(on_host(value))
            if copy.checksum != now:
                copy.value.copy_(value)
                copy.checksum = now
        slots = [] if self._told else self._held().intersection(slots)  # One that is only pinned soon goes.
        if (nbytes := sum(self._copies[slot].value.nbytes for slot in slots)) >= _NOTABLE_BYTES:
            self._told = True
            self._weights.tell(
                f"The script holds the memory of {min(slots)}: through a view or an array, or a `state_dict()`, a "
                "`.data` or an output from before the first call. Keeping such references true fetches "
                f"{format_bytes(nbytes)} after each change. Delete them, or use a `.clone()`."
            )

    def _add(self, slot: Slot, copy: _Copy) -> _Copy:
        self._copies[slot] = copy
        self._added_bytes += copy.value.nbytes
        return copy

    def _held(self) -> set[Slot]:
        """The slots whose memory the script can reach."""
        shared = {slot: copy for slot, copy in self._copies.items() if copy.shared}
        handles = {id(each): each for copy in shared.values() for each in copy.backed()}
        arrays = {slot for slot, copy in self._copies.items() if copy.borrowed}
        return arrays.union(held({slot: copy.value for slot, copy in shared.items()}, handles.values()))

    def _unheld(self, slots: Iterable[Slot]) -> list[Slot]:
        """The slots whose memory neither the script nor an operator on another thread can reach."""
        readers = still_at(set().union(*(copy.readers for copy in self._copies.values())))
        for copy in self._copies.values():
            copy.readers &= readers
        holding = self._held()  # Only now, since an operator that has just ended may have made a view.
        return [slot for slot in slots if slot not in holding and not self._copies[slot].readers]

    def _forget(self, slots: Iterable[Slot]) -> None:
        """Drop copies that are not held. While a handle has one's memory, compiled code can view that unseen."""
        for slot in slots:
            copy = self._copies[slot]
            if any(map(in_graph, handles := copy.backed())):
                copy.idle = True
            elif copy.cached:
                copy.shared = False
                for handle in handles:
                    self._weights.empty(handle, slot.key)
            else:
                self.pop(slot)


def _invalidate_graphs(copy: _Copy) -> None:
    """Have a graph that has saved one of a copy's handles raise in its backward, as it does after any write."""
    with unhandled():
        for handle in filter(in_graph, copy.backed()):
            torch.autograd.graph.increment_version(handle)


def _is_untouched(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether a lent tensor is still no more than another name for the value."""
    return (
        own_class(tensor) is torch.Tensor
        and tensor.is_set_to(value)
        and not tensor.requires_grad
        and not in_graph(tensor)
    )
