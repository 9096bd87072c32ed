"""What a job needs on the driver's disk to come back from a fault: a snapshot, and the commands since."""

from __future__ import annotations

import io
import math
import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
import torch

from planner.driver.checkpoint import Checkpoint, copy_checkpoint, make_whole
from planner.driver.entries import JournalEntry, RunBackward, RunCall, RunCalls, RunPieces
from planner.driver.sources import Sources
from planner.errors import ConfigError, warn
from planner.program.torch_internals import leaves
from planner.protocol import exiting, wire
from planner.protocol.machine import free_memory_bytes
from planner.spec.folders import cache_folder
from planner.spec.status import STATUS_FILE

_SNAPSHOT, _COPIED = "snapshot", "copied"
_SHARE_OF_TIME = 0.03
"""Leaves room under 4% for a snapshot that takes longer than the one before."""
_LEAST_INTERVAL_S, _LONGEST_INTERVAL_S = 1.0, 600.0
"""The longest holds whatever a snapshot costs."""
_LOG_LIMIT_BYTES = 2**30
_LARGE_GRADIENTS_BYTES = 2**20
"""An entry with more waits for the next snapshot in memory, and is never written."""
_HELD_BYTES = 2**26
"""The bytes of entries in memory from which a snapshot comes as soon as it can be afforded."""
_SHARE_OF_MEMORY = 0.25
"""The share of the free memory from which a snapshot comes in any case."""
_FIRST_GUESS = 6
"""How much dearer than the first the next snapshot is taken to be: it has optimizer state, and crosses the network."""


def _refuse_unwritable(root: Path) -> None:
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise _cannot_write(root, error) from None


def _cannot_write(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write to {folder}: {error.strerror}. Free some space there, or set PLANNER_CACHE_DIR.")


def _set_aside(job: Path, *, copy: bool = False) -> Path:
    """Move a job's snapshot to where no cleaning reaches it. With `copy`, the job keeps it too."""
    taken = time.strftime("%Y%m%d-%H%M%S", time.localtime((job / _SNAPSHOT).stat().st_mtime))
    target = job.with_name(f"checkpoint-{taken}-{job.name[-8:]}")
    (job / _SNAPSHOT).chmod(0o700)
    if copy:
        return shutil.copytree(job / _SNAPSHOT, target, copy_function=os.link, dirs_exist_ok=True)
    return (job / _SNAPSHOT).rename(target)


def _clear_orphans(root: Path, host: str) -> None:
    """Remove the folders of dead drivers, but for snapshots that hold work which is nowhere else."""
    for folder in root.glob(f"job-{host}-*"):
        pid, news = folder.name.split("-")[-2], None
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            with suppress(ConfigError, OSError):
                if (facts := Checkpoint(folder / _SNAPSHOT).facts).get("trained", facts["step"]) and not (
                    folder / _COPIED
                ).exists():
                    news = f"An earlier run was killed. Its step {facts['step']} is kept in {_set_aside(folder)}"
            shutil.rmtree(folder, ignore_errors=True)
        if news:
            warn(f"{news}: `pipe.load` or `--checkpoint` resumes from that folder, which is yours to delete.")


def _gradient_bytes(entry: JournalEntry) -> int:
    if isinstance(entry, RunCalls):
        return sum(map(_gradient_bytes, entry.calls))
    if isinstance(entry, RunPieces):  # Its inputs are activations, and as large as gradients.
        return sum(leaf.nbytes for step in entry.steps for leaf in leaves(step.inputs) if torch.is_tensor(leaf))
    gradients = entry.gradients.values() if isinstance(entry, (RunCall, RunBackward)) else ()
    return sum(piece.nbytes for pieces in gradients for piece in pieces if piece is not None)


class Journal:
    """The last snapshot of a job and the entries since, in a folder that goes when the job ends."""

    def __init__(self, host: str, *, replays: bool) -> None:
        """`host` tells this machine's folders from those of others that share the disk."""
        root = cache_folder("recovery")
        self._folder = root / f"job-{host}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        _refuse_unwritable(root)
        _clear_orphans(root, host)
        self._log_path, self.status_path = self._folder / "commands.log", self._folder / STATUS_FILE
        self.recovers = replays
        self._dropped = False
        """Whether the log was given up, for want of room, until the next snapshot."""
        self.snapshot: Checkpoint | None = None
        self.sources = Sources(self._folder / _SNAPSHOT)
        self._held: list[JournalEntry] = []
        """The log has their numbers. They own their tensors, which nothing changes."""
        self._held_bytes = 0
        self._overflow: list[bytes] = []
        """The confirmed entries for which the disk had no room. They follow those of the log."""
        self._unconfirmed: bytes | None = None
        self.spent_s = 0.0
        """The time spent on snapshots and their copies. The log costs the same however often they are taken."""
        self._began_s = self._snapshot_at_s = time.monotonic()
        self._next_cost_s = 0.0
        self._written_bytes = self._log_bytes = self._changes = self._logged = 0
        self._distrusted, self._excused_s = False, 0.0
        self._lent: Path | None = None
        self._files = ExitStack()
        self._log: IO[bytes]
        """The log's file. It stays open, and so outlasts the deletion of its folder."""
        folder, files, owner = self._folder, self._files, os.getpid()

        def remove() -> None:
            exiting.unregister(remove)
            files.close()
            if os.getpid() == owner:  # A DataLoader's forked child must not.
                shutil.rmtree(folder, ignore_errors=True)

        exiting.register(remove)
        self.close = weakref.finalize(self, remove)
        self.close.atexit = False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _cannot_write(self._folder, error) from None
        except ConfigError as error:
            if isinstance(cause := error.__context__, OSError) and str(self._folder) in str(error):
                raise _cannot_write(self._folder, cause) from None
            raise

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start_s = time.monotonic() - self._excused_s
        try:
            with self._writing():
                yield
        finally:
            self.spent_s += time.monotonic() - self._excused_s - start_s

    def write(self, entry: JournalEntry) -> None:
        """Log an entry before it is carried out: on the disk, or else in memory. It counts once it is confirmed."""
        if not self.replays:
            return
        record: JournalEntry | int = entry
        if (nbytes := _gradient_bytes(entry)) > _LARGE_GRADIENTS_BYTES:
            record, self._held_bytes = len(self._held), self._held_bytes + nbytes
            self._held.append(entry)
        if not self._overflow:
            with suppress(OSError):
                with open(self._log.fileno(), "r+b", closefd=False) as file:
                    file.seek(self._log_bytes)  # Over anything that was never confirmed.
                    wire.dump(record, file)
                    end = file.tell()
                self._written_bytes, self._unconfirmed = end, None
                return
        wire.dump(record, memory := io.BytesIO())
        self._written_bytes, self._unconfirmed = self._log_bytes, memory.getvalue()

    @property
    def replays(self) -> bool:
        """Whether entries are logged."""
        return self.recovers and not self._dropped

    @property
    def complete(self) -> bool:
        """Whether the snapshot and the log hold all that the workers have done."""
        return self.replays or not self._changes

    @property
    def why_incomplete(self) -> str:
        """Why a fault cannot be recovered from, if so."""
        return "the disk had no room for a snapshot" if self.recovers else "`recover=False` keeps no way back"

    def confirm(self) -> None:
        """Count the entry that was written last."""
        self._changes += 1
        self._logged += self._log_bytes != self._written_bytes or self._unconfirmed is not None
        self._log_bytes = self._written_bytes
        if self._unconfirmed is not None:
            self._overflow.append(self._unconfirmed)
            self._held_bytes, self._unconfirmed = self._held_bytes + len(self._unconfirmed), None

    def note_unlogged_change(self) -> None:
        """Count a change that only the driver has, so that a snapshot falls due."""
        self._changes += 1

    def distrust(self) -> None:
        """Make a snapshot due at once, since the workers did something that no replay would."""
        self._distrusted = True

    def excuse(self, seconds: float) -> None:
        """Leave time that was spent on a fault out of the cost of the snapshot that it interrupted."""
        self._excused_s += seconds

    @property
    def mark(self) -> tuple[float, int]:
        """The present state, as the time of the snapshot and the number of entries since."""
        return self._snapshot_at_s, self._logged

    def entries(self) -> Iterator[JournalEntry]:
        """Read the confirmed entries since the snapshot."""
        with open(self._log.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            while file.tell() < self._log_bytes:
                yield self._load(file)
        yield from map(self._load, map(io.BytesIO, self._overflow))

    def _load(self, file: IO[bytes]) -> JournalEntry:
        return self._held[entry] if isinstance(entry := wire.load(file), int) else entry

    def due(self, transfer_s: float) -> bool:
        """Whether it is time for a snapshot. `transfer_s` is the least that the links allow for one. With infinity,
        only one that cannot wait is due."""
        now_s = time.monotonic()
        affordable = self.spent_s + max(self._next_cost_s, transfer_s) <= _SHARE_OF_TIME * (now_s - self._began_s)
        wanted = now_s - self._snapshot_at_s >= _LEAST_INTERVAL_S or self._held_bytes > _HELD_BYTES
        overdue = now_s - self._snapshot_at_s >= _LONGEST_INTERVAL_S and transfer_s < math.inf
        return (
            (self._changes > 0 and ((affordable and wanted) or overdue))
            or self._distrusted
            or self.overfull()
            or self.sources.disturbed()
            or not (self._log_path.exists() and self.sources.folder.exists())
        )

    def postpone(self) -> None:
        """Wait before the next attempt at a snapshot that has failed. A log that cannot go on without is dropped."""
        self._snapshot_at_s = time.monotonic()
        if self._distrusted or self.overfull():
            self._forget_log()
            self._dropped, self._changes = True, 1

    def _forget_log(self) -> None:
        self._written_bytes = self._log_bytes = self._changes = self._logged = self._held_bytes = 0
        self._held, self._overflow, self._unconfirmed = [], [], None
        self._distrusted = self._dropped = False

    def overfull(self) -> bool:
        """Whether the log takes too much of the disk or of the memory."""
        if self._held_bytes <= _HELD_BYTES:
            return self._log_bytes > _LOG_LIMIT_BYTES
        return self._held_bytes > min(_SHARE_OF_MEMORY * (free_memory_bytes() + self._held_bytes), 4 * _LOG_LIMIT_BYTES)

    def take_snapshot(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill the snapshot's folder, and begin the log anew."""
        spent_s, first = self.spent_s, self.snapshot is None
        with self._timed():
            for folder in (self._folder.parent, self._folder, self._folder / _SNAPSHOT):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write(self._folder / _SNAPSHOT)
            self.snapshot = Checkpoint(self._folder / _SNAPSHOT)
            self._forget_log()
            log = self._log_path.open("w+b", buffering=0)
            self._files.close()
            self._log = self._files.enter_context(log)
        self._next_cost_s = (self.spent_s - spent_s) * (_FIRST_GUESS if first else 1)
        self._snapshot_at_s = time.monotonic()
        if first:  # The job's start earns no snapshots, and owes none.
            self._began_s = self._snapshot_at_s - self.spent_s / _SHARE_OF_TIME

    def copy_to(self, folder: Path) -> None:
        """Make the snapshot the checkpoint of a folder."""
        spent_s = self.spent_s
        with self._timed():
            copy_checkpoint(self._folder / _SNAPSHOT, folder)
            (self._folder / _COPIED).touch()
        self._next_cost_s += self.spent_s - spent_s

    def lend(self) -> tuple[Path, int] | None:
        """Give the folder and the step of a copy of the snapshot, which outlives the job unless it is taken back."""
        if self.snapshot and self.snapshot.facts["step"]:
            with suppress(ConfigError):
                self._lent = self.hand_over(whole=False, copy=True)
        return (self._lent, self.snapshot.facts["step"]) if self._lent and self.snapshot else None

    def take_back(self) -> None:
        """Remove the copy that was lent."""
        if self._lent:
            shutil.rmtree(self._lent, ignore_errors=True)
            self._lent = None

    def hand_over(self, *, whole: bool = True, copy: bool = False) -> Path | None:
        """Leave the snapshot, or a `copy`, to the user. To be `whole`, it gets its frozen weights if there is room."""
        if self.snapshot is None or not self.sources.folder.exists():
            return None
        self.take_back()
        if whole:
            with suppress(ConfigError):
                make_whole(self.snapshot)
        with self._writing():
            folder = _set_aside(self._folder, copy=copy)
        self.snapshot = self.snapshot if copy else Checkpoint(folder)
        return folder
