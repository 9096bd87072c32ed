"""What can go wrong between machines."""

from __future__ import annotations

from planner.errors import PlannerError, WorkerError

KERNEL_ASSERT = "device-side assert"
"""CUDA's words."""
LACKS_MEMORY, STEP_FAILS = "it needs more memory than the device has for it", "its optimizer's step fails"
"""The reasons for which a layer is unfit that the driver tells from the others."""


class WireError(PlannerError):
    """A value cannot be encoded, or bytes cannot be decoded."""


class LinkDown(PlannerError):
    """A connection ended. The message is a clause, for the session to put in a sentence."""


class Aborted(PlannerError):
    """Raised inside a job when the driver gave up the request, or the job is over."""


class UnfinishedStep(PlannerError):
    """Raised inside a job whose optimizer raised in a step that the driver did not wait for."""


class RemoteError(WorkerError):
    """A request raised on a worker. The session is usable again after `abort()`, unless the device is `broken`."""

    def __init__(
        self,
        message: str,
        *,
        device: str | None = None,
        error_type: str = "",
        out_of_memory: bool = False,
        broken: bool = False,
    ) -> None:
        super().__init__(message, device=device)
        self.error_type = error_type
        self.out_of_memory, self.broken = out_of_memory, broken


class KernelAssert(RemoteError):
    """A GPU's kernel has refused the data that it was given."""


class LostError(WorkerError):
    """A worker (`device`) or the link between two (`link`) is gone, and the session with it."""

    restarts = False
    """A GPU's process has ended while its machine answered, so a new one is probably starting."""

    def __init__(self, message: str, *, device: str | None = None, link: tuple[str, str] | None = None) -> None:
        super().__init__(message, device=device)
        self.link = link
