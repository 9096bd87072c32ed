"""Where the package keeps files of its own."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """The path of a named cache, under `PLANNER_CACHE_DIR` or the user's cache folder. It is not created."""
    return Path(os.environ.get("PLANNER_CACHE_DIR") or platformdirs.user_cache_dir("planner")) / name
