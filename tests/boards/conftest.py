"""A worker on a Jetson Xavier's Python and torch, which `make test-boards` provides and `planner up` installs on."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from planner.hosts import agent
from tests.support.workers import ROOT, Worker, until

PYTHON = os.environ.get("PLANNER_TEST_BOARD")

# It runs the remote command here, in the board's home, and has the worker listen on loopback alone.
_SSH = """#!/bin/sh
[ "$1" = -G ] && exec echo hostname 127.0.0.1
for command; do :; done
cd {home} && unset PYTHONPATH XDG_DATA_HOME PLANNER_CACHE_DIR
sed 's/0\\.0\\.0\\.0:{{port}}/127.0.0.1:{{port}}/' | HOME={home} PATH={path} sh -c "$command"
"""


@pytest.fixture(scope="session")
def board(tmp_path_factory):
    """The board's folder and cluster file, what `up` has said, and a way to run more of planner's commands."""
    if not PYTHON:
        pytest.skip("`make test-boards` runs it")
    folder = tmp_path_factory.mktemp("board")
    home, tools, client = (folder / name for name in ("home", "tools", "client"))
    for each in (home, tools, client):
        each.mkdir()
    for program in Path("/usr/bin").iterdir():  # All but this machine's own Pythons and cards.
        if not program.name.startswith(("python", "nvidia")):
            (tools / program.name).symlink_to(program)
    scripts = {
        tools / "python3": f'#!/bin/sh\nexec {shlex.quote(PYTHON)} "$@"\n',
        client / "ssh": _SSH.format(home=shlex.quote(str(home)), path=shlex.quote(str(tools))),
    }
    for path, text in scripts.items():
        path.write_text(text)
        path.chmod(0o755)

    def run(*words):
        environment = os.environ | {"PATH": f"{client}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        options = {"cwd": folder, "env": environment, "capture_output": True, "text": True, "timeout": 280}
        done = subprocess.run([sys.executable, "-m", "planner", *words], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    try:
        said = run("up", "xavier")
        [entry] = [each for each in json.loads((folder / "cluster.json").read_text())["devices"] if "ssh" in each]
        [python], [record] = (list(home.glob(f".local/share/planner/{x}")) for x in ("env-*/bin/python", "on-*/*.json"))
        supervisor = psutil.Process(json.loads(record.read_text())["cpu"]["pid"])
        yield SimpleNamespace(
            folder=folder,
            said=said,
            run=run,
            python=python,
            address=entry["address"],
            crash=lambda: until(supervisor.children)[0].kill(),
        )
    finally:
        for record in home.glob(".local/share/planner/on-*/workers.json"):
            for worker in json.loads(record.read_text()).values():
                agent._stop(worker)


@pytest.fixture(scope="session")
def current(board):
    with Worker(board.folder / "cluster.up.key") as worker:
        yield worker


@pytest.fixture
def mixed(board, current):
    """A cluster of the board, `old`, and a worker on this Python and torch, `new`."""
    devices = {"old": board.address, "new": current.address}
    entries = [{"name": name, "address": address, "threads": 1} for name, address in devices.items()]
    return {"key": str(current.key), "devices": entries}
