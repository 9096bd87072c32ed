"""What a host is given: this very release, the torch that its cards need, and the libraries that jobs call."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import re
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from planner.errors import ConfigError, WorkerError
from planner.spec.builds import ROCM_ARCHITECTURES, Capability, build_for, rocm_build_for, why_no_kernels
from planner.spec.files import Record

_PACKAGE = Path(__file__).parents[1]
REQUIREMENTS = (
    *("cryptography>=42", "eval-type-backport>=0.4; python_version < '3.10'", "grpcio>=1.62", "numpy>=1.24"),
    *("platformdirs>=4", "psutil>=5.9", "pydantic>=2.7,<3", "rich>=13", "typer>=0.15.4", "typing-extensions>=4.10"),
)
"""What a worker needs beside torch."""
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_LIBRARIES = ("bitsandbytes", "torchao", "transformers", "peft", "trl", "liger-kernel", "timm", "torch-geometric")
"""The libraries that define autograd Functions, operators or optimizers, which a worker calls by name. Each comes after
those that it depends on."""
_OLDEST_TORCH, _FOR_NUMPY_2 = (2, 1), (2, 3)
_CURRENT_PYTHON = (3, 10)
_LAST_L4T_OF_JETPACK_4 = 32


class Card(Record):
    """A GPU, as nvidia-smi lists it."""

    name: str
    capability: Capability
    driver: int


def _release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


class OwnTorch(Record):
    """The torch that a host's Python has already."""

    version: str
    installed_as: str
    """The version that pip knows it by, which may differ from `version`."""
    folder: str
    beside: tuple[str, ...] = ()
    """That Python's folders of packages. What a torch in the user's folder imports may be in the system's."""
    kind: str = "cuda"
    """The kind of GPU that it is built for, if any."""
    gpus: int
    architectures: tuple[str, ...]

    @property
    def release(self) -> tuple[int, ...]:
        return _release_of(self.version)


class Python(Record):
    """One of a host's Pythons."""

    path: str
    version: str
    torch: OwnTorch | None = None

    @property
    def release(self) -> tuple[int, ...]:
        return _release_of(self.version)


class Machine(Record):
    """What the agent has found on a host."""

    jetson: bool = False
    l4t: int | None = None
    """A Jetson's release of NVIDIA's Linux."""
    cards: tuple[Card, ...] = ()
    amd_chips: tuple[str, ...] = ()
    may_use_amd: bool = True
    pythons: tuple[Python, ...]


class Setup(NamedTuple):
    """What a host is to run."""

    python: Python
    devices: list[str]
    own: OwnTorch | None
    """The host's torch, where that serves."""
    build: str = "cpu"
    """Otherwise, the build from pytorch.org."""
    note: str = ""
    """Why a GPU gets no worker."""
    jetson: bool = False

    @property
    def _takes_any_torch(self) -> bool:
        """Whether the driver's torch may have no wheel for the host's Python, or for a board's C library."""
        return self.jetson or self.python.release < _CURRENT_PYTHON

    def request(self) -> dict[str, Any]:
        """The `python`, the `torch` and the `requirements` of the agent's request."""
        requirements, driver = list(REQUIREMENTS), _drivers_torch()
        torch: dict[str, Any] = {"index": f"https://download.pytorch.org/whl/{self.build}"}
        if own := self.own:
            requirements += ["numpy<2"] * (own.release < _FOR_NUMPY_2 or self.jetson)
            torch = {"folder": own.folder, "beside": own.beside, "requirement": f"torch=={own.installed_as}"}
        elif self._takes_any_torch:  # What it imports comes from the usual index, which knows what suits each Python.
            torch |= {"requirement": f"torch>=2.3,<={driver}", "alone": True}
            requirements.append(torch["requirement"])
        else:
            torch["requirement"] = f"torch=={driver}"
        return {"python": self.python.model_dump(exclude={"torch"}), "torch": torch, "requirements": requirements}

    def can_have(self, library: str) -> bool:
        """Whether the host's Python is new enough for this machine's version of a library."""
        needed = metadata.metadata(_NAME.findall(library)[0]).json.get("requires_python", "")
        least = re.search(r">=\s*(3\.\d+)", str(needed))
        return least is None or _release_of(least[1]) <= self.python.release


def _drivers_torch() -> str:
    return metadata.version("torch").partition("+")[0]


def _own_torch(python: Python, kind: str | None = None, gpus: int = 0) -> OwnTorch | None:
    """A Python's torch, if a worker can use it for so many GPUs of a kind."""
    own = python.torch
    return own if own and own.release >= _OLDEST_TORCH and own.gpus >= gpus and kind in (None, own.kind) else None


def _on_the_cpu(python: Python, note: str = "", *, jetson: bool = False) -> Setup:
    return Setup(python, ["cpu"], _own_torch(python), note=note and f"{note} It joins with its CPU.", jetson=jetson)


def _for_jetson(machine: Machine, usual: Python) -> Setup:
    for python in machine.pythons:
        if own := _own_torch(python, "cuda", 1):
            return Setup(python, ["cuda:0"], own, jetson=True)
    remedy = "Install NVIDIA's torch, 2.1 or later, for its JetPack release."
    if machine.l4t is not None and machine.l4t <= _LAST_L4T_OF_JETPACK_4:
        note = "Its GPU needs torch 2.1, for which JetPack 4 is too old. A Xavier can move to JetPack 5; others cannot."
    elif old := [each.torch.version for each in machine.pythons if each.torch and each.torch.gpus]:
        note = f"Its torch {old[0]} is too old for a worker on its GPU. {remedy}"
    else:
        raise WorkerError(f"It is a Jetson whose python3 has no torch for its GPU. {remedy}")
    return _on_the_cpu(next(filter(_own_torch, machine.pythons), usual), note, jetson=True)


def _for_nvidia(cards: Sequence[Card], python: Python) -> Setup:
    devices, own = [f"cuda:{index}" for index in range(len(cards))], _own_torch(python, "cuda", len(cards))
    if own and not any(why_no_kernels(card.name, card.capability, own.architectures, own.version) for card in cards):
        return Setup(python, devices, own)
    try:
        build = build_for([card.capability for card in cards], min(card.driver for card in cards))
    except ValueError as error:
        raise WorkerError(f"It has {', '.join(card.name for card in cards)}. {error}") from None
    return Setup(python, devices, None, build)


def _for_amd(machine: Machine, python: Python) -> Setup:
    chips, own = machine.amd_chips, _own_torch(python, "rocm", len(machine.amd_chips))
    built = {each.partition(":")[0] for each in own.architectures} if own else set()
    own, served = (own, built) if not built.isdisjoint(chips) else (None, set(ROCM_ARCHITECTURES))
    devices = [f"cuda:{index}" for index, chip in enumerate(chips) if chip in served]
    lacking = ", ".join(dict.fromkeys(chip for chip in chips if chip not in served))
    note = lacking and f"torch has no kernels for its AMD GPU ({lacking})."
    if devices and not machine.may_use_amd:
        devices, note = [], "Its user may not open /dev/kfd, and so its AMD GPU. Add it to the group `render`."
    if not devices:
        return _on_the_cpu(python, note)
    return Setup(python, devices, own, rocm_build_for(_release_of(_drivers_torch())), note)


def setup_for(machine: Machine) -> Setup:
    """Choose a host's Python, devices and torch. One build of torch serves one maker's cards, NVIDIA's first."""
    pythons = machine.pythons
    python = next((each for each in pythons if each.release >= _CURRENT_PYTHON), pythons[0])
    if machine.jetson:
        return _for_jetson(machine, python)
    if machine.cards:
        setup = _for_nvidia(machine.cards, python)
    elif own := _own_torch(python, "xpu", 1):
        setup = Setup(python, [f"xpu:{index}" for index in range(own.gpus)], own)
    else:
        setup = _for_amd(machine, python) if machine.amd_chips else _on_the_cpu(python)
    if setup.devices != ["cpu"] and not setup.own and python.release < _CURRENT_PYTHON:
        raise WorkerError(
            f"Its Python {python.version.split()[0]} has no torch for its GPU, and is too old for the driver's. "
            "Install Python 3.10 or later, or torch 2.1 or later for its python3."
        )
    return setup


def _as_installed(name: str) -> str:
    """The requirement for what this machine has of a distribution."""
    distribution = metadata.distribution(name)
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if (checkout := origin.get("vcs_info")) and not origin["url"].startswith("file:"):
        folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{name} @ {checkout['vcs']}+{origin['url']}@{checkout['commit_id']}{folder}"
    return f"{name}=={distribution.version.partition('+')[0]}"


def libraries() -> list[str]:
    """The requirements for this machine's libraries whose code a worker may have to run."""
    found = []
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(_as_installed(name))
    return found


def extras(packages: Sequence[str]) -> list[str]:
    """The requirements of `--with`. A bare name gets the version that this machine has."""
    found = []
    for package in map(str.strip, packages):
        if not re.fullmatch(rf"{_NAME.pattern}(\[[\w,. -]*\])?\s*([<>=!~][\w.*+!<>=~, -]+|@\s*\S+)?", package):
            raise ConfigError(f"--with {package} names no package. Write it as for pip, as in bitsandbytes==0.51.0.")
        with contextlib.suppress(metadata.PackageNotFoundError):
            package = _as_installed(package) if _NAME.fullmatch(package) else package
        found.append(package)
    return found


def release() -> str:
    """The package that is running here, as a zip file in base 64. Equal sources give equal text."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in sorted(_PACKAGE.rglob("*.py")):
            entry = zipfile.ZipInfo(f"planner/{path.relative_to(_PACKAGE).as_posix()}")
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return base64.b64encode(packed.getvalue()).decode()
