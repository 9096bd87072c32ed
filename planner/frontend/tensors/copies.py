"""The driver's copies of values that the workers hold.

A copy is the true value until the workers next change theirs, and what is written to it reaches them first. Its memory
may be shared with the script, as a view or an array. For as long as that lives, the copy is checked for writes before
the workers use the value, and filled again after they have changed it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from planner.driver.interrupts import uninterrupted
from planner.errors import CaptureError, PlannerError
from planner.frontend.tensors.aliases import overlaps
from planner.frontend.tensors.host_backed import on_host, own_class
from planner.program.files import checksum
from planner.program.torch_internals import in_graph, storage_users
from planner.spec.units import format_bytes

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
    """Of what the workers have. None if this value has yet to be sent."""
    shared: bool = False
    """The script may have written to it, which through `.data` or NumPy leaves no other trace."""
    cached: bool = False
    """It stays though nothing holds it, since the next step on the driver will need it."""
    addressed: bool = False
    """Its address was given out, which no count of references shows."""
    lent: list[weakref.ref[torch.Tensor]] = field(default_factory=list)


class Copies:
    """The copies of one job."""

    def __init__(
        self,
        read: Callable[[Collection[Slot]], dict[Slot, torch.Tensor]],
        write: Callable[[Mapping[Slot, torch.Tensor]], None],
        make_handle: Callable[[torch.Tensor, Slot], None],
        tell: Callable[[str], None],
    ) -> None:
        self._read, self._write, self._make_handle, self._tell = read, write, make_handle, tell
        self._copies: dict[Slot, _Copy] = {}
        self._added_bytes = 0
        self._told = False

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._copies

    def __len__(self) -> int:
        return len(self._copies)

    def fetch(self, slots: Collection[Slot]) -> dict[Slot, torch.Tensor]:
        """The current values, for reading."""
        if self._added_bytes > _IDLE_BYTES:
            self._added_bytes = 0
            idle = self._unheld(slot for slot, copy in self._copies.items() if not copy.addressed and slot not in slots)
            self.write_back(idle)
            self._forget(idle)
        fetched = self._read([slot for slot in slots if slot not in self._copies])
        return {slot: fetched[slot] if slot in fetched else self._copies[slot].value for slot in slots}

    def share(self, slot: Slot, current: torch.Tensor, *, addressed: bool = False) -> torch.Tensor:
        """The memory of a slot's copy, for the script to hold. `current` is its value, and becomes the copy."""
        copy = self._copies.get(slot) or self._add(slot, _Copy(current.data, checksum(on_host(current))))
        copy.shared, copy.addressed = True, copy.addressed or addressed
        return copy.value.data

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

    def replace(self, slot: Slot, value: torch.Tensor, *, cached: bool = False) -> None:
        """Let the script's own tensor be the value from now on. A `cached` one is sent without a look for changes."""
        old = self._copies.get(slot)
        self._add(slot, _Copy(value.data, old.checksum if old and not cached else None, shared=True, cached=cached))

    def pop(self, slot: Slot) -> torch.Tensor | None:
        """Give a copy up unsent, and return its memory."""
        copy = self._copies.pop(slot, None)
        return None if copy is None else copy.value

    def write_back(self, slots: Iterable[Slot] | None = None) -> None:
        """Send what was written to these copies, or to any."""
        copies = self._copies if slots is None else {slot: self._copies[slot] for slot in slots if slot in self._copies}
        now = {
            slot: checksum(on_host(copy.value)) for slot, copy in copies.items() if copy.shared or copy.checksum is None
        }
        if changed := [slot for slot in now if now[slot] != copies[slot].checksum]:
            self._write({slot: copies[slot].value for slot in changed})
            for slot in changed:
                copies[slot].checksum = now[slot]

    def settle(self) -> None:
        """Send what was written, and drop the copies that nothing needs."""
        self.write_back()
        for copy in self._copies.values():
            copy.lent = [reference for reference in copy.lent if reference() is not None]
        if sum(copy.value.nbytes for copy in self._copies.values() if copy.lent) >= _NOTABLE_BYTES:
            for slot, copy in self._copies.items():
                while copy.lent:
                    if (tensor := copy.lent.pop()()) is not None and _is_untouched(tensor, copy.value):
                        self._make_handle(tensor, slot)
        self._forget(self._unheld(self._copies))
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
        held = []
        for slot in certain | (self._copies.keys() & perhaps):
            held.append(slot) if self._copies[slot].shared else self.pop(slot)
        try:
            yield
        except BaseException:
            with contextlib.suppress(PlannerError):
                self._refresh(held)
            raise
        if held:
            with uninterrupted():
                self._refresh(held)

    def _refresh(self, slots: Collection[Slot]) -> None:
        for slot, value in self._read(slots).items():
            copy, now = self._copies[slot], checksum(on_host(value))
            if copy.checksum != now:
                copy.value.copy_(value)
                copy.checksum = now
        nbytes = sum(self._copies[slot].value.nbytes for slot in slots)
        if nbytes >= _NOTABLE_BYTES and not self._told:
            self._told = True
            self._tell(
                f"The script holds the memory of {min(slots)}, through a view, an array, or a `state_dict()` or "
                f"`.data` taken before the first call. Keeping such references true fetches {format_bytes(nbytes)} "
                "after each change. Delete them, or keep a `.clone()`."
            )

    def _add(self, slot: Slot, copy: _Copy) -> _Copy:
        self._copies[slot] = copy
        self._added_bytes += copy.value.nbytes
        return copy

    def _unheld(self, slots: Iterable[Slot]) -> list[Slot]:
        """Those whose memory nothing else has. Pieces of one vector do not hold each other, unless they overlap."""
        memory = {slot: copy.value.untyped_storage().data_ptr() for slot, copy in self._copies.items() if copy.shared}
        own = Counter(memory.values())
        held = {slot for slot in memory if storage_users(self._copies[slot].value) > own[memory[slot]]}
        held.update(*overlaps({slot: self._copies[slot].value for slot in memory if own[memory[slot]] > 1}))
        return [slot for slot in slots if slot not in held]

    def _forget(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._copies[slot].shared = False
            if not self._copies[slot].cached:
                del self._copies[slot]


def _is_untouched(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether a lent tensor is still no more than another name for the value."""
    return (
        own_class(tensor) is torch.Tensor
        and tensor.is_set_to(value)
        and not tensor.requires_grad
        and not in_graph(tensor)
    )
