"""The folder in which one job, and no other, keeps its latest checkpoint."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

from planner.driver.checkpoint import MODEL_FILE, Checkpoint, has_checkpoint, place_in
from planner.errors import ConfigError
from planner.spec.files import check_folders

_LOCK_FILE = ".planner-lock"
_HELD: dict[Path, CheckpointFolder] = {}
"""The system's locks do not tell the jobs of one process apart."""


class CheckpointFolder:
    """A locked folder. The lock ends with the process, however that ends, and its children do not inherit it."""

    def __init__(self, path: Path) -> None:
        """An earlier job of this process saves and gives the folder up, so that a notebook's cell can run again."""
        self.path, self._real = path, path.resolve()
        self.on_taken: Callable[[], None] = lambda: None
        """Called before another job of this process gets the folder."""
        check_folders(path)
        if earlier := _HELD.get(self._real):
            try:
                earlier.on_taken()
            finally:
                earlier.release()
        self._lock: int | None = None
        self.hold()
        _HELD[self._real] = self

    def hold(self) -> None:
        """Lock the folder, or do so again if it was deleted. Raises if another job has it."""
        if self._lock is not None and os.fstat(self._lock).st_nlink:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.path / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}. Choose another path.") from None
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other says that the file system has no locks.
                os.close(lock)
                raise ConfigError(
                    f"Another job, which is still running, keeps its checkpoint in {self.path}. Give this one another "
                    "folder, or end that job first."
                ) from None
        if self._lock is not None:
            os.close(self._lock)
        self._lock = lock

    @property
    def held(self) -> bool:
        """Whether it is still this job's."""
        return self._lock is not None

    def checkpoint(self) -> Checkpoint | None:
        """The one that is there now."""
        return Checkpoint(self.path) if has_checkpoint(self.path) else None

    def is_intact(self) -> bool:
        """Whether a checkpoint that was written is still there. The script may have saved its own model over it."""
        return (place_in(self.path) / MODEL_FILE).exists()

    def release(self) -> None:
        """Let other jobs have it."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
            del _HELD[self._real]
