"""Runs the agent on a host, with the system's `ssh` and the user's configuration of it.

The remote command is always the same. All that varies, the key included, goes to its standard input as JSON.
"""

from __future__ import annotations

import inspect
import json
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from planner.errors import ConfigError, WorkerError
from planner.hosts import agent

_NO_PYTHON, _SSH_FAILED = 97, 255
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); "  # A random.py in the home folder is not Python's.
    "import json; sent = json.load(sys.stdin); exec(sent.pop('source')); serve(**sent)"
)
_FIND_PYTHON = (
    f"for python in {' '.join(agent.PYTHONS)}; do "
    '"$python" -c "import sys; sys.exit(sys.version_info < (3, 8))" 2>/dev/null && exec "$python" -c "$0"; '
    f"done; exit {_NO_PYTHON}"
)
_COMMAND = shlex.join(["sh", "-c", _FIND_PYTHON, _BOOTSTRAP])
# Hosts are set up side by side, so none may ask for a password.
_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=15", "-oRemoteCommand=none")
_REMEDIES = {
    "Permission denied": "Let it know your key with `ssh-copy-id {}`, and give ssh-agent any passphrase.",
    "Host key verification": "Run `ssh {}` once by hand, and check its fingerprint.",
    "resolve hostname": "Check its spelling, or give its IP address.",
    "Connection refused": "Start sshd there, or give its port in ~/.ssh/config.",
}


def check_destination(host: str) -> str:
    """Refuse what `ssh` would not take for `[USER@]HOST`."""
    if not host or host.startswith("-") or not host.isprintable() or any(map(str.isspace, host)):
        raise ConfigError(f"{host!r} cannot be a host. Write HOST or USER@HOST, as you do for `ssh`.")
    return host


def _ssh(words: Sequence[str], sent: str, timeout_s: float) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["ssh", *words], input=sent, capture_output=True, text=True, errors="replace", timeout=timeout_s
        )
    except FileNotFoundError:
        raise ConfigError("There is no `ssh` on this machine. Install OpenSSH's client.") from None
    except subprocess.TimeoutExpired:
        raise WorkerError(f"It did not finish in {timeout_s:.0f} s. Check its load and its network.") from None


def host_name(host: str) -> str:
    """The name or address to which `ssh` connects for this destination."""
    lines = _ssh(["-G", "--", check_destination(host)], "", 30).stdout.splitlines()
    return next((line.split()[1] for line in lines if line.startswith("hostname ")), host.rpartition("@")[2])


def ask(host: str, action: str, timeout_s: float, **arguments: Any) -> dict[str, Any]:
    """Have the agent do something. A failure raises `WorkerError`, with its remedy."""
    sent = json.dumps({"source": inspect.getsource(agent), "action": action, "arguments": arguments})
    done = _ssh([*_OPTIONS, "--", check_destination(host), _COMMAND], sent, timeout_s)
    if agent.ANSWER in done.stdout:
        answer = json.loads(done.stdout.rpartition(agent.ANSWER)[2].partition("\n")[0])
        if "problem" in answer:
            raise WorkerError(answer["problem"])
        return answer
    if done.returncode == _NO_PYTHON:
        raise WorkerError(
            "It has no Python of 3.8 or later. Install one; on JetPack 4, `sudo apt install python3.8 python3.8-venv`."
        )
    said = (done.stderr.strip().splitlines() or [f"It exited with {done.returncode}"])[-1].rstrip(".")
    remedy = next((text for sign, text in _REMEDIES.items() if sign in said and done.returncode == _SSH_FAILED), None)
    raise WorkerError(f"{said}. {(remedy or 'Check that `ssh {} python3 --version` works.').format(shlex.quote(host))}")
