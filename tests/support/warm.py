"""Starts Python processes with torch already imported, which otherwise takes most of a test's time.

`Popen` and `run` are those of `subprocess`. A server that has made the imports forks twice, and this process adopts the
orphan. So that is a real child, with its own pipes, environment and signals, and it ends as any interpreter does.
"""

import atexit
import ctypes
import gc
import inspect
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path
from subprocess import Popen as ColdPopen
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
SUPERVISOR = "PLANNER_TEST_SUPERVISOR"
"""The variable that marks a `planner worker`, whose children can be forks of itself."""
_PR_SET_CHILD_SUBREAPER = 36
_READ_AT_IMPORT = ("PYTHON", "OMP_", "MKL_", "TORCH_", "CUDA_", "GRPC_", "LD_", "EMULATED_", "CXX")

_lock = threading.Lock()
_servers = {}
"""The way to a server for each environment that imports may depend on."""


def _with_root(env):
    paths = [str(ROOT), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    return {**env, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


def _server(env):
    key = os.getpid(), *sorted(item for item in env.items() if item[0].startswith(_READ_AT_IMPORT))
    if key not in _servers:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far:
            command = [sys.executable, "-c", "from tests.support import warm; warm.main()"]
            env = {"MALLOC_ARENA_MAX": "1", **env}  # As a worker has it.
            process = ColdPopen(command, stdin=far, stdout=subprocess.DEVNULL, env=env)
        near.settimeout(300)
        atexit.register(lambda: (near.close(), process.kill(), process.wait()))
        _servers[key] = near
    return _servers[key]


def _can_fork(args, env):
    on_cards = "EMULATED_GPUS" in env or "PLANNER_TEST_DEVICE" in env
    plain = len(args) > 1 and (args[1] in ("-c", "-m") or not args[1].startswith("-"))
    return sys.platform == "linux" and args[0] == sys.executable and plain and not on_cards


class Popen(ColdPopen):
    """Forks `python -c`, `python -m` and `python script.py`. Anything else starts as usual."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        args, env = list(map(os.fspath, given["args"])), _with_root(given["env"] or os.environ)
        if not _can_fork(args, env):
            return super()._execute_child(*arguments)
        request = {"args": args[1:], "env": env, "cwd": os.path.abspath(given["cwd"] or "."), "parent": os.getpid()}
        request["new_session"] = given["start_new_session"]
        streams = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        self.pid = self._spawn(request, [own if fd < 0 else fd for own, fd in enumerate(streams)])
        self._child_created = True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))

    def _spawn(self, request, streams):
        with _lock:
            server = _server(request["env"])
            socket.send_fds(server, [json.dumps(request).encode()], streams)
            return int(server.recv(32))


class _OwnFork(Popen):
    """For a process that is warm itself and has used neither torch nor gRPC, as a worker's supervisor."""

    def _spawn(self, request, streams):
        if pid := os.fork():
            return pid
        try:
            _become(request, streams)
        finally:
            os._exit(1)


def run(command, **options):
    with mock.patch.object(subprocess, "Popen", Popen):
        return subprocess.run(command, **options)


def use_for_workers(popen=Popen):
    """Have the workers that planner starts in this process come up warm."""
    from planner.protocol import process

    process.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": popen})


def _become(request, streams):
    """Take on what a new interpreter would have been started with, and run its program."""
    if request["new_session"]:
        os.setsid()
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
    os.closerange(3, 256)
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.__stdin__, sys.__stdout__, sys.__stderr__ = sys.stdin, sys.stdout, sys.stderr
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.modules["torch"].seed()
    way, *rest = request["args"]
    if way == "-c":
        sys.argv = [way, *rest[1:]]
        program = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(program))
    elif way == "-m":
        sys.argv, sys.path[0] = rest, os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = request["args"], os.path.dirname(os.path.abspath(way))
        runpy.run_path(os.path.abspath(way), run_name="__main__")


def main():
    """Serve until the socket on stdin closes."""
    import torch

    import planner.frontend.pipeline
    import planner.worker.job  # noqa: F401

    torch.optim.SGD([torch.zeros(1)], lr=1).step()  # The first step imports torch's compiler.
    gc.freeze()
    server = socket.socket(fileno=os.dup(0))
    while (message := socket.recv_fds(server, 2**20, 3))[0]:
        request, streams = json.loads(message[0]), message[1]
        answer, tell = os.pipe()
        if not (between := os.fork()):
            if pid := os.fork():
                os.write(tell, str(pid).encode())
                os._exit(0)
            server.close()
            deadline = time.monotonic() + 60
            while os.getppid() != request["parent"] and time.monotonic() < deadline:
                time.sleep(0.001)
            if request["env"].pop(SUPERVISOR, None):
                use_for_workers(_OwnFork)
            return _become(request, streams)
        os.waitpid(between, 0)
        server.send(os.read(answer, 32))
        for fd in (answer, tell, *streams):
            os.close(fd)
    return os._exit(0)
