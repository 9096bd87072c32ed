"""Where a worker's process begins. `protocol/process.py` starts it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
import time
from typing import IO, NoReturn

from planner.errors import PlannerError
from planner.protocol.process import Heartbeat, Listening, StartFailed, WorkerSettings
from planner.protocol.timeouts import start_thread
from planner.spec.files import Record

_PR_SET_PDEATHSIG = 1


def main() -> NoReturn:
    """Read the settings from the parent, and serve."""
    # A terminal or a scheduler signals all processes at once, and the driver then needs its workers to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _die_with(int(sys.argv[2]))
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        _serve(WorkerSettings.model_validate_json(input()), parent)
    except PlannerError as error:
        _tell(parent, StartFailed(error=str(error)))
    except BaseException:
        logging.getLogger(__name__).exception("The worker failed.")
    # An ordinary exit would wait for the threads of open streams.
    os._exit(1)


def _serve(settings: WorkerSettings, parent: IO[str]) -> NoReturn:
    from planner.protocol.transport import Listener

    if not settings.local:
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        logging.getLogger("planner").setLevel(logging.INFO)
    listener = None if settings.calls_as else Listener(settings.host, settings.port, settings.credentials)

    # torch is imported only now, so that callers find the port open during those seconds, and wait.
    from planner.protocol import machine
    from planner.protocol.calling_out import keep_calling
    from planner.worker.devices import open_device
    from planner.worker.server import Server

    device = open_device(settings.device)
    if settings.early:
        import torch

        import planner.worker.job  # noqa: F401

        torch.optim.SGD([torch.zeros(1)], lr=1).step()  # The first step imports torch's compiler.
    machine.keep_freed_memory()
    # Cutting and joining chunks needs the interpreter lock, which a computing thread would keep for 5 ms at a time.
    sys.setswitchinterval(0.0005)
    # What is loaded by now stays for good, and collections between jobs need not walk it.
    gc.freeze()
    server = Server(settings, lambda seconds: None if settings.local else _tell(parent, Heartbeat(patience_s=seconds)))
    if listener:
        listener.start(server.accept)
    else:
        driver = settings.host, settings.port
        start_thread("call-out", keep_calling, driver, settings.calls_as, settings.credentials, server.admit)
    _tell(parent, Listening(port=listener.port if listener else settings.port, device=str(device.torch)))
    server.serve()


def _tell(parent: IO[str], message: Record) -> None:
    with contextlib.suppress(OSError):
        parent.write(f"\n{message.model_dump_json()}\n")
        parent.flush()


def _die_with(parent_pid: int) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        # The kernel's signal also ends a process that is stopped, or stuck with the interpreter lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    start_thread("parent-watch", watch)
