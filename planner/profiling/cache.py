"""Measurements of layers, kept on disk."""

from __future__ import annotations

import hashlib
import json
import logging
from typing import Any

from planner.errors import PlannerError
from planner.spec.files import write_text
from planner.spec.folders import cache_folder

logger = logging.getLogger(__name__)

_VERSION = 5
_SPEEDS_KEPT = 6
_ALIKE = 1.2
_SCALABLE = 1.5
"""Up to this change of speed, times are scaled. A machine wanders so much, and a job's first steps correct them."""


def alike(speed: float, other: float) -> bool:
    """Whether two speeds are close enough to share measurements."""
    return max(speed, other) <= _ALIKE * min(speed, other)


class LayerCache:
    """The measurements of one kind of device. Each counts only while the device is about as fast as it was then."""

    def __init__(self, hardware: str, speed: float, *, refresh: bool) -> None:
        self._hardware, self._speed, self._refresh = hardware, speed, refresh

    def _entries(self, key: str) -> tuple[Any, list[dict[str, Any]]]:
        name = hashlib.sha256(f"{_VERSION} {self._hardware} {key}".encode()).hexdigest()
        path = cache_folder("layers") / f"{name}.json"
        try:
            entries = [
                {"speed": float(entry["speed"]), "figures": {k: float(v) for k, v in entry["figures"].items()}}
                for entry in json.loads(path.read_text(encoding="utf-8"))
                if entry["speed"] > 0
            ]
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            entries = []
        return path, entries

    def get(self, key: str) -> dict[str, Any] | None:
        """A layer's figures, or None if it has to be measured."""
        if self._refresh:
            return None
        ratios = [(entry["speed"] / self._speed, entry["figures"]) for entry in self._entries(key)[1]]
        ratio, figures = min(ratios, key=lambda pair: max(pair[0], 1 / pair[0]), default=(0, {}))
        if not 1 / _SCALABLE <= ratio <= _SCALABLE:
            return None
        factor = 1 if alike(ratio, 1) else ratio
        return {name: value * factor if name.endswith("_s") else value for name, value in figures.items()}

    def put(self, key: str, figures: dict[str, Any]) -> None:
        """Keep a layer's figures. A fault of the disk is only logged."""
        path, entries = self._entries(key)
        others = [entry for entry in entries if not alike(entry["speed"], self._speed)]
        try:
            write_text(path, json.dumps([{"speed": self._speed, "figures": figures}, *others][:_SPEEDS_KEPT]))
        except PlannerError as error:
            logger.warning("A measurement was not cached: %s", error)
