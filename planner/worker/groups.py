"""Process groups of two workers, made with `torch.distributed` but without its global state.

A wait of Gloo's cannot be interrupted, so each has a deadline and runs on a thread that nothing else waits for.
"""

from __future__ import annotations

import datetime
import socket
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from planner.program.torch_internals import abort_group, gloo_options

_POLL_S = 1e-4
ONE_AT_A_TIME = ("nccl",)
"""The backends of which a process may have only one operation under way, over all its groups."""


class Rendezvous(NamedTuple):
    """Where two workers find each other."""

    host: str
    port: int
    guest: str
    """The address at which the host reaches the other."""


def backends() -> tuple[str, ...]:
    """The backends of `torch.distributed` that this torch was built with."""
    if not dist.is_available():
        return ()
    return ("gloo",) * dist.is_gloo_available() + ("nccl",) * dist.is_nccl_available()


def host_meeting(endpoint: tuple[str, int], patience_s: float) -> tuple[Rendezvous, Any]:
    """Open a store only on the interface that leads to `endpoint`, whatever this machine's name resolves to."""
    family, _, _, _, address = socket.getaddrinfo(*endpoint, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # This sends nothing.
        host, guest = probe.getsockname()[0], probe.getpeername()[0]
    listener = socket.create_server((host, 0), family=family)
    meeting, timeout = Rendezvous(host, listener.getsockname()[1], guest), datetime.timedelta(seconds=patience_s)
    store = dist.TCPStore(
        host, meeting.port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return meeting, store


def attend(meeting: Rendezvous, patience_s: float) -> Any:
    """Connect to the store of a meeting that the other worker hosts."""
    return dist.TCPStore(meeting.host, meeting.port, timeout=datetime.timedelta(seconds=patience_s))


class Lane:
    """Carries tensors between two workers. Only one thread may use it."""

    def __init__(
        self, backend: str, store: Any, rank: int, number: int, address: str, device: torch.device, patience_s: float
    ) -> None:
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._other, self._patience_s = 1 - rank, patience_s
        store, timeout = dist.PrefixStore(f"lane {number}", store), datetime.timedelta(seconds=patience_s)
        self._group: Any
        if backend == "nccl":
            self._group = dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options())
        else:
            gloo: Any = dist.ProcessGroupGloo
            self._group = gloo(store, rank, 2, gloo_options(address, timeout))

    def move(self, tensor: torch.Tensor, *, sends: bool) -> None:
        """Send the tensor, or fill it. Raises RuntimeError if that fails or takes too long."""
        work = (self._group.send if sends else self._group.recv)([tensor], self._other, 0)
        # NCCL's `wait` would return at once, and hold up the stream that computes instead.
        deadline = time.monotonic() + self._patience_s
        while tensor.is_cuda and not work.is_completed():
            if time.monotonic() > deadline:
                abort_group(self._group)
                raise RuntimeError(f"NCCL moved nothing for {self._patience_s:.3g} s")
            time.sleep(_POLL_S)
        work.wait()
