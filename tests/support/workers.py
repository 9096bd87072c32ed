"""Listening workers to start, kill and freeze, and a relay that cuts or slows the way to one."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tests.support import warm

ROOT = Path(__file__).resolve().parents[2]
START_S = 120

# The command's own function, without the rest of the command line, which needs more than a worker does.
_COMMAND = """
import sys, typer
from planner.cli.worker import worker
from planner.errors import PlannerError
try:
    typer.run(worker)
except PlannerError as error:
    sys.exit(str(error))
"""


def until(condition, timeout_s=30, what="the condition"):
    """Poll until `condition()` is true, and return it."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Worker:
    """`planner worker` in a process group of its own. It keeps its port across restarts."""

    def __init__(
        self, key, *, host="127.0.0.1", port=0, options=(), prefix=(), python=sys.executable, env=None, calls_as=None
    ):
        """With `calls_as`, the host and the port are its driver's."""
        self.key, self.host, self.port, self.calls_as = Path(key), host, port, calls_as
        self.options = ("--threads", "1", "--allow-import", "tests", "--allow-import", "transformers", *options)
        self.prefix, self.python, self.env = tuple(prefix), str(python), env or {}
        self.process = None
        self.entry = None
        self._log = tempfile.NamedTemporaryFile(prefix="planner-worker-", suffix=".log")  # noqa: SIM115

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def address(self):
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    @property
    def child(self):
        """The process that computes, as opposed to its supervisor."""
        return until(lambda: psutil.Process(self.process.pid).children(), what="the worker's child")[0]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def start(self, *, wait=True):
        assert not self.alive
        way = ["--connect", self.address, "--name", self.calls_as] if self.calls_as else ["--listen", self.address]
        command = [self.python, "-c", _COMMAND, *way, "--key", str(self.key), *self.options]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.entry = None
        self.process = (subprocess.Popen if self.env else warm.Popen)(
            [*self.prefix, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": path, warm.SUPERVISOR: "1", **self.env},
            start_new_session=True,
        )
        return self.wait_until_ready() if wait else self

    def wait_until_ready(self):
        if self.entry is None:
            ready = select.select([self.process.stdout], [], [], START_S)[0]
            line = self.process.stdout.readline() if ready else b""
            if not line:
                self.kill()
                raise RuntimeError(f"The worker did not start:\n{self.log}")
            self.entry = json.loads(line)
            self.port = int(self.entry.get("address", self.address).rpartition(":")[2])
        return self

    def kill(self):
        """End supervisor and child at once, as a power cut does."""
        if self.alive:
            children = psutil.Process(self.process.pid).children()
            self._signal(signal.SIGKILL)
            self.process.wait(30)
            until(lambda: not any(is_running(child.pid) for child in children), what="the worker to die")
        if self.process is not None:
            self.process.stdout.close()

    def crash(self):
        """End the child alone. The supervisor starts another."""
        self.child.kill()

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def restart(self, *, wait=True):
        self.kill()
        return self.start(wait=wait)

    def _signal(self, number):
        if self.alive:
            os.killpg(self.process.pid, number)


def revive(workers):
    """Have all of `workers` running, starting those that need it side by side."""
    for worker in workers:
        if worker.alive:
            worker.thaw()
        else:
            worker.restart(wait=False)
    for worker in workers:
        worker.wait_until_ready()


@contextlib.contextmanager
def own_workers(count):
    """For a benchmark: a folder, which becomes this process's cache, and running workers whose key is in it."""
    from planner.protocol.credentials import Credentials  # `benchmarks.loops` chooses its planner after importing this.

    with tempfile.TemporaryDirectory() as folder:
        os.environ["PLANNER_CACHE_DIR"] = folder
        Credentials.generate().save(key := Path(folder, "cluster.key"))
        workers = [Worker(key) for _ in range(count)]
        try:
            revive(workers)
            yield Path(folder), workers
        finally:
            for worker in workers:
                worker.kill()


def cluster_of(workers, **device_fields):
    devices = [{"name": f"w{i}", "address": worker.address, **device_fields} for i, worker in enumerate(workers)]
    return {"key": str(workers[0].key), "devices": devices}


class Relay:
    """Forwards TCP from a port of its own to a port on loopback. Use its `address` in place of the worker's.

    A cut connection stays open and carries nothing, as when a cable is pulled.
    """

    def __init__(self, port, *, bytes_per_s=None):
        self.bytes_per_s = bytes_per_s
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._flowing = []
        self._whole = True
        self._closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def connections(self):
        """How many were accepted so far. The first of a job is its driver's; those of its peers follow."""
        return len(self._flowing)

    def cut(self, connections=None):
        """Cut everything, new connections included, or only the connections with these numbers."""
        self._whole = self._whole and connections is not None
        for number in range(self.connections) if connections is None else connections:
            self._flowing[number].clear()

    def mend(self):
        self._whole = True
        for flowing in self._flowing:
            flowing.set()

    def close(self):
        self._closed = True
        self.mend()
        for connection in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self):
        while not self._closed:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(self._target, 10)
            except OSError:
                near.close()
                continue
            far.settimeout(None)
            flowing = threading.Event()
            self._flowing.append(flowing)
            if self._whole:
                flowing.set()
            self._sockets += (near, far)
            for source, target in ((near, far), (far, near)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=(source, target, flowing), daemon=True).start()

    def _pump(self, source, target, flowing):
        free_at = 0.0
        with contextlib.suppress(OSError):
            while data := source.recv(2**13 if self.bytes_per_s else 2**18):
                flowing.wait()
                if self.bytes_per_s:
                    free_at = max(free_at, time.monotonic() - 0.005) + len(data) / self.bytes_per_s
                    time.sleep(max(0.0, free_at - time.monotonic()))
                target.sendall(data)
        flowing.wait()
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
