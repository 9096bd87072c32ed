"""The process of a worker, seen from inside (`main`) and from its parent (`WorkerProcess`).

The parent writes its import path and the settings to the child's stdin, so that no key shows in a command line. The
child answers on what was its stdout, in lines of JSON.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO, Any, NoReturn

from planner.errors import ConfigError, PlannerError
from planner.protocol.credentials import Credentials
from planner.protocol.timeouts import start_thread
from planner.spec.files import Record

_BOOTSTRAP = (
    "import sys; sys.path[:] = bytes.fromhex(input()).decode(errors='surrogateescape').split(chr(0)); "
    "from planner.protocol.process import main; main()"
)
_PR_SET_PDEATHSIG = 1
START_S = 300.0
"""Importing torch from a cold SD card or a network file system takes minutes."""


class Settings(Record):
    host: str
    port: int
    credentials: Credentials
    local: bool = False
    """Started by its driver, for one job."""
    device: str | None = None
    threads: int | None = None
    allowed_imports: tuple[str, ...] | None = ()
    cache_dir: str | None = None
    cache_bytes: int = 0


class WorkerProcess:
    """Starts a worker, which dies with this process however that ends."""

    def __init__(self, settings: Settings) -> None:
        self.port = settings.port
        self.device = ""
        self.pulses = 0
        self.pulse_patience_s = START_S
        """For how long the worker says that its pulse may stop."""
        self.exited = threading.Event()
        self._settled = threading.Event()
        self._error: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._spawned = threading.Event()
        # Linux sends the signal for a dead parent when the thread that forked ends, so that thread stays.
        start_thread("worker-process", self._keep, settings)

    def wait_until_ready(self) -> None:
        if not self._settled.wait(START_S):
            raise ConfigError(f"The worker did not start within {START_S:.0f} s. Check that `import torch` works.")
        if not self.device:
            raise ConfigError(self._error or f"The worker {self.fate} as it started. Its error output says why.")

    @property
    def fate(self) -> str:
        code = self._process.returncode if self._process else None
        if code is not None and code < 0:
            hint = ", as happens when the machine runs out of memory" if code == -9 else ""
            return f"was ended by signal {-code}{hint}"
        return f"exited with status {code}"

    def kill(self) -> None:
        self._spawned.wait(10)
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)

    def _keep(self, settings: Settings) -> None:
        try:
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, "planner-worker", str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # glibc would unmap the arenas of threads, and fault them in again, at every large message.
                env={"MALLOC_ARENA_MAX": "1", **os.environ},
                # Ctrl-C and Ctrl-Z are for the driver. A supervisor's child stays in the supervisor's group.
                start_new_session=settings.local,
            )
            self._spawned.set()
            assert process.stdin is not None and process.stdout is not None
            path = "\0".join(entry for entry in sys.path if isinstance(entry, str))
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(f"{os.fsencode(path).hex()}\n{settings.model_dump_json()}\n".encode())
            with process.stdout:
                for line in process.stdout:
                    self._hear(line)
            process.wait()
        except OSError as error:
            self._error = f"Cannot start {sys.executable}: {error.strerror}. Check the limits on processes and memory."
        finally:
            for event in (self._spawned, self._settled, self.exited):
                event.set()

    def _hear(self, line: bytes) -> None:
        with contextlib.suppress(ValueError):  # A site hook may print before the child can redirect its output.
            match json.loads(line):
                case ["ready", int(port), str(device)]:
                    self.port, self.device = port, device
                    self._settled.set()
                case ["error", str(message)]:
                    self._error = message
                case ["pulse", float(patience_s)]:
                    self.pulse_patience_s = patience_s
                    self.pulses += 1


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _die_with(int(sys.argv[2]))
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        _serve(Settings.model_validate_json(input()), parent)
    except PlannerError as error:
        _tell(parent, "error", str(error))
    except BaseException:
        logging.getLogger(__name__).exception("The worker failed.")
    # An ordinary exit would wait for the threads of open streams.
    os._exit(1)


def _serve(settings: Settings, parent: IO[str]) -> NoReturn:
    from planner.protocol.transport import Listener, join_address

    if not settings.local:
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        logging.getLogger("planner").setLevel(logging.INFO)
    try:
        listener = Listener(settings.host, settings.port, settings.credentials)
    except RuntimeError:
        problem = _why_not_listening(settings.host, settings.port)
        raise ConfigError(f"Cannot listen on {join_address(settings.host, settings.port)}: {problem}") from None

    # torch is imported only now, so that callers find the port open during those seconds, and wait.
    from planner.protocol import machine
    from planner.worker.server import Server

    device = machine.choose_device(settings.device)
    machine.keep_freed_memory()
    # Cutting and joining chunks needs the interpreter lock, which a computing thread would keep for 5 ms at a time.
    sys.setswitchinterval(0.0005)
    # What is loaded by now stays for good, and collections between jobs need not walk it.
    gc.freeze()
    server = Server(settings, lambda patience_s: None if settings.local else _tell(parent, "pulse", patience_s))
    listener.start(server.accept)
    _tell(parent, "ready", listener.port, str(device))
    server.serve()


def _why_not_listening(host: str, port: int) -> str:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (socket.gaierror, UnicodeError):
        return f"the name does not resolve. Use an address of this machine, or 0.0.0.0:{port} for all of them."
    except OSError as error:
        return f"{os.strerror(error.errno or 0).lower()}. Choose a free port above 1023 and an address of this machine."
    return "the port was in use a moment ago. Try again."


def _tell(parent: IO[str], *message: Any) -> None:
    with contextlib.suppress(OSError):
        parent.write(f"\n{json.dumps(message)}\n")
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
