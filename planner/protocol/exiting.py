"""Ends this process's jobs only after all its exit handlers have run, since the script's own may still save weights."""

from __future__ import annotations

import atexit
import logging
import os
from collections.abc import Callable

logger = logging.getLogger(__name__)

_ACTIONS: dict[Callable[[], object], tuple[bool, int]] = {}
"""For each, whether it needs workers, and the process that it belongs to."""


def register(action: Callable[[], object], *, needs_workers: bool = False) -> None:
    """Have `action` called at the very end. Those that `needs_workers` come first."""
    _ACTIONS[action] = needs_workers, os.getpid()


def unregister(action: Callable[[], object]) -> None:
    """Take an action back."""
    _ACTIONS.pop(action, None)


class _AfterAllHandlers:
    """`atexit` calls the earliest handler last, but drops their arguments only once all have run."""

    def __del__(self) -> None:
        while _ACTIONS:
            action = max(_ACTIONS, key=lambda each: _ACTIONS[each][0])
            if _ACTIONS.pop(action)[1] == os.getpid():
                try:
                    action()
                except (Exception, KeyboardInterrupt) as error:
                    logger.error("At the end of the process: %s", error)


atexit.register(id, _AfterAllHandlers())
