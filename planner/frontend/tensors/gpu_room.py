"""What the script's process may really put on a GPU, whose memory belongs to a worker."""

from __future__ import annotations

import torch

from planner.capture.memory import free_bytes

DRIVERS_SHARE_BYTES = 2**25
"""What trains may stay on a GPU while all that this process has there is less."""
RESULT_BYTES = 2**22
"""A larger result of an operator or of a call stays on the host."""
_TINY_BYTES = 2**16


def has_room(device: torch.device, nbytes: int, factor: int = 4) -> bool:
    """Whether so many bytes can be there for a while. The `factor` allows for results and for temporaries."""
    return nbytes <= _TINY_BYTES or factor * nbytes <= free_bytes(device)


def may_stay(device: torch.device, nbytes: int, *, frozen: bool = False) -> bool:
    """Whether weights may be there for good. `frozen` ones, such as a teacher's, may take half of what is free."""
    total_bytes = torch.cuda.memory_allocated(device) + nbytes
    return (frozen or total_bytes <= DRIVERS_SHARE_BYTES) and total_bytes + nbytes <= free_bytes(device)
