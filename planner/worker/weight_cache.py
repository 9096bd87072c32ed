"""Weights that a worker has been sent before, on its disk under their hashes."""

from __future__ import annotations

import contextlib
import logging
import re
from pathlib import Path

import torch

from planner.errors import PlannerError
from planner.program.files import digest
from planner.protocol import wire
from planner.spec.files import replacing

logger = logging.getLogger(__name__)


class WeightCache:
    """Weights on disk. The least recently used go first, and a fault of the disk costs a transfer, never the job."""

    def __init__(self, folder: Path | None, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes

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
                path.touch()
                return tensor
        return None

    def put(self, name: str, tensor: torch.Tensor) -> None:
        """Keep a weight under its hash, if room can be made."""
        room_bytes = self._limit_bytes - tensor.numel() * tensor.element_size() - 4096
        if (path := self._path(name)) is None or room_bytes < 0:
            return
        try:
            held = [(entry.stat(), entry) for entry in path.parent.glob("*.weight")]
            for status, entry in sorted(held, key=lambda pair: -pair[0].st_mtime_ns):
                room_bytes -= status.st_size
                if room_bytes < 0:
                    entry.unlink(missing_ok=True)
            with replacing(path) as scratch, scratch.open("wb") as file:
                wire.dump(tensor, file)
        except (OSError, PlannerError) as error:
            logger.warning("A weight was not cached: %s", error)
