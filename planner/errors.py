"""The errors that the package raises. Each message names a cause and a remedy."""

from __future__ import annotations

import inspect
import warnings
from pathlib import Path


class PlannerError(Exception):
    """Base of every error of this package."""


class ConfigError(PlannerError):
    """A file, an option or a call cannot be used as given."""


class CaptureError(PlannerError):
    """The model, or this use of it, cannot be run as a pipeline with the same result."""


class InfeasibleError(PlannerError):
    """No plan fits the cluster."""


class WorkerError(PlannerError):
    """A worker raised, died or cannot be reached.

    `device` names it, where one is to blame. `checkpoint` is the folder that holds the last recoverable step, where
    the job cannot go on.
    """

    def __init__(self, message: str, *, device: str | None = None, checkpoint: Path | None = None) -> None:
        super().__init__(message)
        self.device = device
        self.checkpoint = checkpoint


class PlannerWarning(UserWarning):
    """Training goes on, but in a way that the user should know of."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in this package or in torch the cause lies."""
    frame, level, machinery = inspect.currentframe(), 1, ("planner", "torch", "contextlib")
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in machinery:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PlannerWarning, stacklevel=level)
