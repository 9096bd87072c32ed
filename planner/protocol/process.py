"""Starts a worker's process, for a driver or a supervisor.

The parent writes its import path and the settings to the child's stdin, so that no key shows in a command line. The
child answers on what was its stdout, in lines of JSON.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
from concurrent import futures
from typing import IO, Union

from pydantic import TypeAdapter

from planner.errors import ConfigError
from planner.protocol.credentials import Credentials
from planner.protocol.errors import KERNEL_ASSERT
from planner.protocol.timeouts import in_thread, start_thread
from planner.spec.files import Record

_BOOTSTRAP = (
    "import sys; sys.path[:] = bytes.fromhex(input()).decode(errors='surrogateescape').split(chr(0)); "
    "from planner.worker.main import main; main()"
)
START_S = 300.0
"""Importing torch from a cold SD card or a network file system takes minutes."""


class WorkerSettings(Record):
    """What a worker is started with."""

    host: str
    port: int
    credentials: Credentials
    calls_as: str | None = None
    """With this name it opens no port, and `host` and `port` are its driver's."""
    local: bool = False
    """Started by its driver, for that driver alone."""
    device: str | None = None
    threads: int | None = None
    allowed_imports: tuple[str, ...] | None = ()
    cache_dir: str | None = None
    cache_bytes: int = 0
    after_assert: bool = False
    """The process before this one died of a device-side assert."""
    early: bool = False
    """Whether the driver has other work for now, so that the worker may take the time to import all that a job
    needs."""


class Listening(Record):
    """Tells the parent that the worker is ready."""

    port: int
    device: str


class StartFailed(Record):
    """Tells the parent why the worker will not serve."""

    error: str


class Heartbeat(Record):
    """Tells the parent that Python code still runs, and for how long that may stop."""

    patience_s: float


_FROM_CHILD: TypeAdapter[Record] = TypeAdapter(Union[Listening, StartFailed, Heartbeat])


class WorkerProcess:
    """Starts a worker, which dies with this process however that ends."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.port = settings.port
        self.device = ""
        self.heartbeats = 0
        self.patience_s = START_S
        """For how long the worker says that its heartbeat may stop."""
        self.exited = threading.Event()
        self.asserted = False
        """Whether it has told of a device-side assert. torch may meet one in a destructor, and then aborts."""
        self._settled = threading.Event()
        self._error: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._spawned = threading.Event()
        # Linux sends the signal for a dead parent when the thread that forked ends, so that thread stays.
        start_thread("worker-process", self._keep, settings)

    def wait_until_ready(self) -> None:
        """Wait until the worker listens, or raise `ConfigError` with why it does not."""
        if not self._settled.wait(START_S):
            raise ConfigError(f"The worker did not start within {START_S:.0f} s. Check that `import torch` works.")
        if not self.device:
            raise ConfigError(self._error or f"The worker {self.fate} as it started. Its error output says why.")

    @property
    def fate(self) -> str:
        code = self._process.returncode if self._process else None
        if self.asserted:
            return f"died of a {KERNEL_ASSERT}"
        if code is not None and code < 0:
            hint = ", as happens when the machine runs out of memory" if code == -9 else ""
            return f"was ended by signal {-code}{hint}"
        return f"exited with status {code}"

    def kill(self) -> None:
        """Kill the process, and wait for its end."""
        self._spawned.wait(10)
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)

    def _keep(self, settings: WorkerSettings) -> None:
        try:
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, "planner-worker", str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # glibc would unmap the arenas of threads, and fault them in again, at every large message.
                env={"MALLOC_ARENA_MAX": "1", **os.environ},
                # Ctrl-C and Ctrl-Z are for the driver. A supervisor's child stays in the supervisor's group.
                start_new_session=settings.local,
            )
            self._spawned.set()
            assert process.stdin is not None and process.stdout is not None
            relayed = in_thread("worker-output", self._relay, process.stderr)
            path = "\0".join(entry for entry in sys.path if isinstance(entry, str))
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(f"{os.fsencode(path).hex()}\n{settings.model_dump_json()}\n".encode())
            with process.stdout:
                for line in process.stdout:
                    self._hear(line)
            process.wait()
            futures.wait([relayed], 1)
        except OSError as error:
            self._error = f"Cannot start {sys.executable}: {error.strerror}. Check the limits on processes and memory."
        finally:
            for event in (self._spawned, self._settled, self.exited):
                event.set()

    def _relay(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self.asserted |= KERNEL_ASSERT.encode() in line
                with contextlib.suppress(OSError):
                    os.write(2, line)

    def _hear(self, line: bytes) -> None:
        with contextlib.suppress(ValueError):  # A site hook may print before the child can redirect its output.
            said = _FROM_CHILD.validate_json(line)
            if isinstance(said, Listening):
                self.port, self.device = said.port, said.device
                self._settled.set()
            elif isinstance(said, StartFailed):
                self._error = said.error
            elif isinstance(said, Heartbeat):
                self.patience_s = said.patience_s
                self.heartbeats += 1
