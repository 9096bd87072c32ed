"""What a job needs on the driver's disk to come back from a fault: a snapshot, and the commands since."""

from __future__ import annotations

import os
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from planner.driver.checkpoint import Checkpoint, make_whole
from planner.driver.entries import JournalEntry, RunBackward, RunCall, RunCalls
from planner.driver.sources import Sources
from planner.errors import ConfigError
from planner.protocol import wire
from planner.protocol.machine import free_memory_bytes
from planner.spec.folders import cache_folder

_SHARE_OF_TIME = 0.04
"""Leaves room under 5% for a snapshot that takes longer than the one before."""
_LEAST_INTERVAL_S = 5.0
_LOG_LIMIT_BYTES = 2**30
_LARGE_GRADIENTS_BYTES = 2**20
"""An entry with more waits for the next snapshot in memory, and is never written."""
_HELD_BYTES = 2**26
"""With so much in memory, a snapshot comes as soon as it can be afforded."""
_SHARE_OF_MEMORY = 0.25
"""And with so much of what was free, in any case."""
_FIRST_GUESS = 6
"""How much dearer than the first the next snapshot is taken to be: it has optimizer state, and crosses the network."""


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A DataLoader's forked child must not.
        shutil.rmtree(folder, ignore_errors=True)


def _remove_orphans(root: Path, host: str) -> None:
    for folder in root.glob(f"job-{host}-*"):
        pid = folder.name.split("-")[-2]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


def _gradient_bytes(entry: JournalEntry) -> int:
    if isinstance(entry, RunCalls):
        return sum(map(_gradient_bytes, entry.calls))
    gradients = entry.gradients.values() if isinstance(entry, (RunCall, RunBackward)) else ()
    return sum(piece.nbytes for pieces in gradients for piece in pieces if piece is not None)


class Journal:
    """The last snapshot of a job and the entries since, in a folder that goes when the job ends."""

    def __init__(self, host: str, *, replays: bool) -> None:
        """`host` tells this machine's folders from those of others that share the disk."""
        root = cache_folder("recovery")
        _remove_orphans(root, host)
        self._folder = root / f"job-{host}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._log_path = self._folder / "commands.log"
        self.replays = replays
        self.snapshot: Checkpoint | None = None
        self.sources = Sources(self._folder / "snapshot")
        self._held: list[JournalEntry] = []
        """The log has their numbers. They own their tensors, which nothing changes."""
        self._held_bytes = 0
        self.spent_s = 0.0
        self._began_s = self._snapshot_at_s = time.monotonic()
        self._next_cost_s = 0.0
        self._written_bytes = self._log_bytes = self._changes = 0
        self._distrusted, self._excused_s = False, 0.0
        self.close = weakref.finalize(self, _remove, self._folder, os.getpid())

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start_s = time.monotonic() - self._excused_s
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {self._folder}: {error.strerror}. Free some space, or set PLANNER_CACHE_DIR."
            ) from None
        finally:
            self.spent_s += time.monotonic() - self._excused_s - start_s

    def write(self, entry: JournalEntry) -> None:
        """Log an entry before it is carried out, so that a full disk stops it. It counts once it is confirmed."""
        if self.replays:
            with self._timed(), self._log_path.open("r+b") as file:
                file.seek(self._log_bytes)  # Over anything that was never confirmed.
                if (nbytes := _gradient_bytes(entry)) > _LARGE_GRADIENTS_BYTES:
                    wire.dump(len(self._held), file)
                    self._held.append(entry)
                    self._held_bytes += nbytes
                else:
                    wire.dump(entry, file)
                self._written_bytes = file.tell()

    @property
    def complete(self) -> bool:
        """Whether the snapshot and the log hold all that the workers have done."""
        return self.replays or not self._changes

    def confirm(self) -> None:
        """Count the entry that was written last."""
        self._changes += 1
        self._log_bytes = self._written_bytes

    def distrust(self) -> None:
        """Make a snapshot due at once, since the workers did something that no replay would."""
        self._distrusted = True

    def excuse(self, seconds: float) -> None:
        """Leave time that was spent on a fault out of the cost of the snapshot that it interrupted."""
        self._excused_s += seconds

    def entries(self) -> Iterator[JournalEntry]:
        """Read the confirmed entries since the snapshot."""
        with self._log_path.open("rb") as file:
            while file.tell() < self._log_bytes:
                yield self._held[entry] if isinstance(entry := wire.load(file), int) else entry

    def due(self, transfer_s: float) -> bool:
        """Whether it is time for a snapshot. `transfer_s` is the least that the links allow for one."""
        now_s = time.monotonic()
        affordable = self.spent_s + max(self._next_cost_s, transfer_s) <= _SHARE_OF_TIME * (now_s - self._began_s)
        wanted = now_s - self._snapshot_at_s >= _LEAST_INTERVAL_S or self._held_bytes > _HELD_BYTES
        return (
            (self._changes > 0 and affordable and wanted)
            or self._distrusted
            or self.overfull()
            or self.sources.disturbed()
        )

    def overfull(self) -> bool:
        """Whether the log takes too much of the disk or of the memory."""
        if self._held_bytes <= _HELD_BYTES:
            return self._log_bytes > _LOG_LIMIT_BYTES
        return self._held_bytes > min(_SHARE_OF_MEMORY * (free_memory_bytes() + self._held_bytes), 4 * _LOG_LIMIT_BYTES)

    def take_snapshot(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill the snapshot's folder, and begin the log anew."""
        spent_s, first = self.spent_s, self.snapshot is None
        with self._timed():
            write(self._folder / "snapshot")
            self.snapshot, self._written_bytes, self._log_bytes = Checkpoint(self._folder / "snapshot"), 0, 0
            self._changes, self._distrusted, self._held, self._held_bytes = 0, False, [], 0
            self._log_path.write_bytes(b"")
        self._next_cost_s = (self.spent_s - spent_s) * (_FIRST_GUESS if first else 1)
        self._snapshot_at_s = time.monotonic()

    def hand_over(self) -> Path | None:
        """Move the snapshot to where no cleaning reaches it. If there is room, it gets its frozen weights too."""
        if self.snapshot is None:
            return None
        with suppress(ConfigError):
            make_whole(self.snapshot)
        kept = self._folder.with_name(f"checkpoint-{time.strftime('%Y%m%d-%H%M%S')}-{self._folder.name[-8:]}")
        self.snapshot.folder.rename(kept)
        self.snapshot = Checkpoint(kept)
        return kept
