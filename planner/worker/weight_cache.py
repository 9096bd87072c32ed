"""Weights that a worker has been sent before, on its disk under their hashes."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections import OrderedDict
from pathlib import Path

import torch

from planner.errors import PlannerError
from planner.program.files import digest
from planner.protocol import wire
from planner.spec.files import replacing

logger = logging.getLogger(__name__)

_SHARE_BETWEEN_LISTINGS = 1 / 16
"""Other workers may fill the folder too, so it is listed again each time that this share of the limit was added."""


def _mark_used(path: Path) -> None:
    os.utime(path, ns=(time.time_ns(),) * 2)  # The file system's own clock is too coarse to order them.


class WeightCache:
    """Weights on disk. The least recently used go first, and a fault of the disk costs a transfer, never the job."""

    def __init__(self, folder: Path | None, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._sizes: OrderedDict[Path, int] = OrderedDict()
        """The sizes of the files, the least recently used first."""
        self._held_bytes = 0
        self._bytes_until_listing = 0.0

    def _path(self, name: str) -> Path | None:
        return self._folder / f"{name}.weight" if self._folder and re.fullmatch("[0-9a-f]{64}", name) else None

    def get(self, name: str) -> torch.Tensor | None:
        """The weight with this hash, or None if it is missing or damaged."""
        if (path := self._path(name)) is None:
            return None
        with contextlib.suppress(OSError, EOFError, PlannerError):
            with path.open("rb") as file:
                tensor = wire.load(file)
            if isinstance(tensor, torch.Tensor) and digest(tensor) == name:
                _mark_used(path)
                if path in self._sizes:
                    self._sizes.move_to_end(path)
                return tensor
        return None

    def put(self, name: str, tensor: torch.Tensor) -> None:
        """Keep a weight under its hash, if room can be made."""
        room_bytes = self._limit_bytes - tensor.numel() * tensor.element_size() - 4096
        if (path := self._path(name)) is None or room_bytes < 0:
            return
        try:
            if self._bytes_until_listing <= 0:
                self._list(path.parent)
            self._held_bytes -= self._sizes.pop(path, 0)
            while self._held_bytes > room_bytes:
                oldest, nbytes = self._sizes.popitem(last=False)
                self._held_bytes -= nbytes
                oldest.unlink(missing_ok=True)
            # The hash shows a file that a power cut has damaged.
            with replacing(path, durable=False, private=True) as scratch, scratch.open("wb") as file:
                wire.dump(tensor, file)
                nbytes = file.tell()
            _mark_used(path)
            self._sizes[path] = nbytes
            self._held_bytes += nbytes
            self._bytes_until_listing -= nbytes
        except (OSError, PlannerError) as error:
            logger.warning("A weight was not cached: %s", error)

    def _list(self, folder: Path) -> None:
        found = []
        for path in folder.glob("*.weight"):
            with contextlib.suppress(OSError):
                found.append(((status := path.stat()).st_mtime_ns, path, status.st_size))
                if status.st_mode & 0o077:
                    path.chmod(0o600)
        self._sizes = OrderedDict((path, nbytes) for _, path, nbytes in sorted(found))
        self._held_bytes = sum(self._sizes.values())
        self._bytes_until_listing = _SHARE_BETWEEN_LISTINGS * self._limit_bytes
