"""What `planner up` and `planner down` do on a host. Its source is sent there, so it imports nothing of planner.

All lies in one folder. Machines that share a home folder may need unlike builds of torch, so each has an environment
of its own there, and a folder for the key and the workers' logs.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ANSWER = "planner-answer "
"""Marks the one line that counts, since a login may print others."""
INSTALL_S, START_S = 3600, 300
PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(13, 7, -1)))
_QUICK_S, _STOP_S, _FIRST_PORT = 120, 10, 7070
_GOOD_PIP = "pip>=23.2.1"
"""An older one takes `typing_extensions` on pytorch.org's index for another project than `typing-extensions`."""
_WSL_TOOLS = "/usr/lib/wsl/lib"
"""WSL's folder of NVIDIA's tools, which is not on the PATH of a login over SSH."""

_JETSON_RELEASE, _AMD_NODES, _AMD_DEVICE = map(
    Path, ("/etc/nv_tegra_release", "/sys/class/kfd/kfd/topology/nodes", "/dev/kfd")
)

_DESCRIBE_PYTHON = """
import json, sys
assert sys.version_info >= (3, 8)
print(json.dumps({"path": sys.executable, "version": sys.version}))
"""
_DESCRIBE_TORCH = """
import importlib.metadata, json, os, sys, torch
kind = "rocm" if torch.version.hip else "xpu" if getattr(torch.version, "xpu", None) else "cuda"
module = torch.xpu if kind == "xpu" else torch.cuda
print(json.dumps({"version": torch.__version__, "folder": os.path.dirname(os.path.dirname(torch.__file__)),
    "beside": [each for each in sys.path if each.endswith("-packages")], "kind": kind,
    "installed_as": importlib.metadata.version("torch"), "gpus": module.device_count() if module.is_available() else 0,
    "architectures": torch.cuda.get_arch_list()}))
"""
_IMPORT_NAMES = """
import importlib.metadata as m, json, re, sys
def plain(name): return re.sub(r"[-_.]+", "-", name).lower()
names = set()
for each in m.distributions():  # Beside the package of its own name, one may ship a `test` or a `benchmarks`.
    if (wanted := plain(each.metadata["Name"] or "")) in sys.argv[1:]:
        files = (file.parts[0].partition(".")[0] for file in each.files or () if file.suffix in (".py", ".so"))
        own = (each.read_text("top_level.txt") or "").split() or list(files)
        names.update([name for name in own if plain(name) == wanted] or own)
print(json.dumps(sorted(names)))
"""


class HostError(Exception):
    """A cause and its remedy."""


def _run(command: Sequence[object], timeout_s: float, problem: str) -> str:
    try:
        done = subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            cwd="/",
        )
    except subprocess.TimeoutExpired:
        raise HostError(f"{problem} It did not end in {timeout_s} s.") from None
    if done.returncode:
        raise HostError(f"{problem} It said:\n{_last_lines(done.stderr or done.stdout)}")
    return done.stdout


def _last_lines(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines()[-6:])


def _name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _cards(smi: str) -> list[dict[str, Any]]:
    remedy = "Install NVIDIA's driver, 525 or later, and reboot."
    query = [smi, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    said, cards = _run(query, _QUICK_S, f"nvidia-smi fails. {remedy}"), []
    for line in said.splitlines():
        if card := re.fullmatch(r"(.+), (\d+)\.(\d+), (\d+)[\d.]*", line.strip()):
            cards.append({"name": card[1], "capability": [int(card[2]), int(card[3])], "driver": int(card[4])})
        elif line.count(",") >= 2 and not line.startswith("WARNING"):  # To skip a card would misnumber the others.
            raise HostError(f"nvidia-smi cannot describe a card. {remedy} It said:\n{_last_lines(line)}")
    return cards


def _amd_chips() -> list[str]:
    """The architecture of each AMD GPU, in the order in which ROCm counts them. The kernel tells, without ROCm."""
    chips = []
    for node in sorted(_AMD_NODES.glob("*/properties"), key=lambda path: int(path.parent.name)):
        with contextlib.suppress(PermissionError):  # A cgroup hides it, from ROCm too.
            found = re.search(r"^gfx_target_version (\d+)", node.read_text(), re.MULTILINE)
            if number := int(found[1]) if found else 0:
                chips.append(f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}")
    return chips


def _pythons() -> list[dict[str, Any]]:
    """Each Python that will do, with its torch if it has one. The one that runs this comes first."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for path in filter(None, [sys.executable, *map(shutil.which, PYTHONS)]):
        with contextlib.suppress(HostError):
            python = json.loads(_run([path, "-c", _DESCRIBE_PYTHON], _QUICK_S, "").splitlines()[-1])
            if found.setdefault((os.path.dirname(python["path"]), python["version"]), python) is python:
                python["torch"] = json.loads(_run([path, "-c", _DESCRIBE_TORCH], _QUICK_S, "").splitlines()[-1])
    return list(found.values())


def probe() -> dict[str, Any]:
    """The host's cards and Pythons."""
    jetson, l4t, cards = _JETSON_RELEASE.exists(), None, []
    if jetson:
        l4t = re.search(r"\bR(\d+)", _JETSON_RELEASE.read_text(errors="replace"))
    elif smi := shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_WSL_TOOLS):
        cards = _cards(smi)
    amd = {"amd_chips": _amd_chips(), "may_use_amd": os.access(_AMD_DEVICE, os.R_OK | os.W_OK)}
    return {"jetson": jetson, "l4t": l4t and int(l4t[1]), "cards": cards, "pythons": _pythons(), **amd}


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, value: object) -> None:
    scratch = path.with_name(f".{path.name}.tmp")
    with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="ascii") as file:
        json.dump(value, file)
    scratch.replace(path)


def _identity(pid: int) -> str | None:
    """Tells a process from a later one with its id. None once it has ended."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{int(rest[18])}"


def _is_alive(worker: dict[str, Any]) -> bool:
    return (now := _identity(worker["pid"])) is not None and now == worker["identity"]


def _stop(worker: dict[str, Any]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if _is_alive(worker):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker["pid"], number)
        deadline = time.monotonic() + _STOP_S
        while _is_alive(worker) and time.monotonic() < deadline:
            time.sleep(0.05)
    if _is_alive(worker):
        raise HostError(f"Its worker, process {worker['pid']}, does not end. Reboot it.")


def _free_port(first: int, taken: set[int]) -> int:
    for port in (port for port in itertools.chain([first], range(_FIRST_PORT, 2**16)) if port not in taken):
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            return port
    raise HostError("It has no free port. Stop what holds them.")


class Installation:
    """planner's folder on this host."""

    def __init__(self) -> None:
        self._root = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "planner"
        self._env, self._own = (self._root / f"{kind}-{socket.gethostname()}" for kind in ("env", "on"))
        self._python, self._key, self._list = self._env / "bin/python", self._own / "key", self._own / "workers.json"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl

        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self._root / "lock").open("w") as lock:
            for _ in range(INSTALL_S):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(1)
            else:
                raise HostError("Another `planner up` is still at work there. End it, and try again.")
            yield

    def _running(self) -> dict[str, Any]:
        return {device: worker for device, worker in _read(self._list).items() if _is_alive(worker)}

    def up(self, key: dict[str, Any], ports: dict[str, int | None], **wanted: Any) -> dict[str, Any]:
        """Have a worker run for each device. Gives their ports, which were started now, and the libraries refused."""
        with self._locked():
            workers = self._running()
            if workers and _read(self._key) != key:
                raise HostError("Its workers hold another cluster's key. `planner down` for this host stops them.")
            installed, refused = self._install(**wanted)
            self._own.mkdir(mode=0o700, exist_ok=True)
            _write(self._key, key)
            for device in [device for device in workers if device not in ports or workers[device]["of"] != installed]:
                _stop(workers.pop(device))
            started = {}
            for device in sorted(ports.keys() - workers.keys()):
                port = _free_port(ports[device] or _FIRST_PORT, {worker["port"] for worker in workers.values()})
                started[device] = process = self._start(device, port, installed["imports"])
                workers[device] = {
                    "pid": process.pid,
                    "identity": _identity(process.pid),
                    "port": port,
                    "of": installed,
                }
                _write(self._list, workers)
            for device, process in started.items():
                self._wait_until_ready(device, process)
            ports = {device: worker["port"] for device, worker in workers.items()}
            return {"ports": ports, "started": list(started), "refused": refused}

    def _install(
        self,
        python: dict[str, str],
        torch: dict[str, Any],
        requirements: list[str],
        libraries: list[str],
        extras: list[str],
        release: str,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Do what is not done yet. Gives what is installed, and pip's words for each library that it has refused.

        The record is written last, so an attempt that was cut short is made again.
        """
        record, base = self._env / "installed.json", [os.path.realpath(python["path"]), python["version"], torch]
        if (old := _read(record)).get("base") != base:
            self._make_environment(python["path"], torch)
            _write(record, old := {"base": base, "extras": old.get("extras", [])})
        by_name = {_name(each): each for each in (*old["extras"], *extras)}
        for each in libraries:  # `--with` has pinned a library to the driver's version, which may have moved on.
            if (pinned := by_name.get(_name(each))) in old.get("drivers", ()) and pinned not in extras:
                by_name[_name(each)] = each
        wanted = [each for each in libraries if _name(each) not in by_name]
        new: dict[str, Any] = {"base": base, "requirements": requirements, "extras": sorted(by_name.values())}
        new.update(drivers=libraries, libraries=wanted)
        refused: dict[str, str] = {}
        if "imports" not in old or any(old.get(name) != new[name] for name in new):
            (kept := self._env / "constraints.txt").write_text(torch["requirement"])  # No package may replace it.
            needed = ["--constraint", kept, "--", *requirements, *new["extras"]]
            remedy = "pip cannot install what a worker needs. Check the names after --with, its network and its disk."
            self._pip(needed, remedy)
            new["libraries"] = []
            for library in wanted:  # One that does not suit this host's torch must not keep the others away.
                try:
                    self._pip([*needed, *new["libraries"], library], f"pip cannot install {library}.")
                    new["libraries"].append(library)
                except HostError as problem:
                    refused[library] = str(problem)
            distributions = [*by_name, *map(_name, new["libraries"])]
            names = _run([self._python, "-c", _IMPORT_NAMES, *distributions], _QUICK_S, "Its environment is damaged.")
            old["imports"] = [name for name in json.loads(names) if name.isidentifier()]
        new.update(imports=old["imports"], release=hashlib.sha256(release.encode()).hexdigest())
        if old.get("release") != new["release"]:
            _write(record, {**new, "release": None})
            shutil.rmtree(self._packages() / "planner", ignore_errors=True)
            zipfile.ZipFile(io.BytesIO(base64.b64decode(release))).extractall(self._packages())
        _write(record, new)
        return new, refused

    def _make_environment(self, python: str, torch: dict[str, Any]) -> None:
        remedy = f"Python cannot make an environment. On Debian and Ubuntu, install {Path(python).name}-venv."
        _run([python, "-m", "venv", "--clear", self._env], INSTALL_S, remedy)
        with contextlib.suppress(HostError):  # A folder of wheels may lack it, and is read by any pip.
            self._pip([_GOOD_PIP], "")
        if "folder" in torch:
            # The old one that comes with an environment would hide the one that this torch was installed with.
            _run([self._python, "-m", "pip", "uninstall", "--yes", "setuptools"], _QUICK_S, remedy)
            folders = dict.fromkeys([torch["folder"], *torch["beside"]])
            (self._packages() / "own-torch.pth").write_bytes(b"\n".join(map(os.fsencode, folders)))
        else:
            remedy = "pip cannot install torch. Check its network and disk, or install torch for its python3."
            alone = ["--no-deps"] if torch.get("alone") else []
            self._pip([*alone, "--index-url", torch["index"], torch["requirement"]], remedy)

    def _pip(self, arguments: Sequence[object], problem: str) -> None:
        # A board would take hours to compile a release that has no wheel for its old Python.
        _run([self._python, "-m", "pip", "install", "--quiet", "--prefer-binary", *arguments], INSTALL_S, problem)

    def _packages(self) -> Path:
        return next(self._env.glob("lib/python*/site-packages"))

    def _start(self, device: str, port: int, imports: Sequence[str]) -> subprocess.Popen[bytes]:
        flags = ["--listen", f"0.0.0.0:{port}", "--key", str(self._key), "--device", device]
        flags += [word for name in imports for word in ("--allow-import", name)]
        # nvidia-smi counts the cards in this order.
        environment = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ, "PYTHONPATH": ""}
        with (self._own / f"{device}.entry").open("wb") as entry, (self._own / f"{device}.log").open("wb") as log:
            return subprocess.Popen(
                [self._python, "-m", "planner", "worker", *flags],
                stdin=subprocess.DEVNULL,
                stdout=entry,
                stderr=log,
                cwd=self._own,
                env=environment,
                start_new_session=True,
            )

    def _wait_until_ready(self, device: str, process: subprocess.Popen[bytes]) -> None:
        deadline, log = time.monotonic() + START_S, self._own / f"{device}.log"
        while not (self._own / f"{device}.entry").stat().st_size:
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                said = _last_lines(log.read_text(errors="replace"))
                raise HostError(f"Its worker for {device} does not start. {log} says:\n{said}")
            time.sleep(0.1)

    def down(self, remove_weights: bool = False) -> dict[str, Any]:
        """Stop the workers, remove the key, and give the size of the cached weights. The environment stays."""
        workers = {}
        if self._own.exists():
            with self._locked():
                for worker in (workers := self._running()).values():
                    _stop(worker)
                shutil.rmtree(self._own)
        caches = Path(os.environ.get("XDG_CACHE_HOME", "").strip() or Path.home() / ".cache")
        cache, nbytes = Path(os.environ.get("PLANNER_CACHE_DIR") or caches / "planner") / "weights", 0
        for path in (*cache.glob("*.weight"), *cache.glob(".*.weight.*.tmp")):
            with contextlib.suppress(FileNotFoundError):  # Hosts may share the folder.
                nbytes += path.stat().st_size
                if remove_weights:
                    path.unlink()
        return {"stopped": len(workers), "cache": str(cache), "weight_bytes": nbytes}


def serve(action: str, arguments: dict[str, Any]) -> None:
    """Carry one request out, and print its answer."""
    try:
        if sys.platform != "linux":
            raise HostError("It does not run Linux, which `planner up` needs. On Windows, use the sshd of WSL 2.")
        answer = probe() if action == "probe" else getattr(Installation(), action)(**arguments)
    except HostError as problem:
        answer = {"problem": str(problem)}
    except OSError as error:
        answer = {"problem": f"{error}. Check its disk, and the rights to its home folder or to $XDG_DATA_HOME."}
    sys.stdout.write(f"\n{ANSWER}{json.dumps(answer)}\n")
