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
from typing import Any

from planner.errors import ConfigError, WorkerError
from planner.spec.builds import Capability, build_for, why_no_kernels
from planner.spec.files import Record

_PACKAGE = Path(__file__).parents[1]
_NOT_FOR_WORKERS = ("ortools", "safetensors", "torch")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_LIBRARIES = ("bitsandbytes", "torchao", "transformers", "peft", "trl", "liger-kernel", "timm", "torch-geometric")
"""The libraries that define autograd Functions, operators or optimizers, which a worker calls by name. Each comes after
those that it depends on."""
_OLDEST_TORCH, _FOR_NUMPY_2 = (2, 1), (2, 3)


class Card(Record):
    """A GPU, as nvidia-smi lists it."""

    name: str
    capability: Capability
    driver: int


class OwnTorch(Record):
    """The torch that a host's Python has already."""

    version: str
    installed_as: str
    """The version that pip knows it by, which may differ from `version`."""
    folder: str
    beside: tuple[str, ...] = ()
    """That Python's folders of packages. What a torch in the user's folder imports may be in the system's."""
    gpus: int
    architectures: tuple[str, ...]

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


class Machine(Record):
    """What the agent has found on a host."""

    jetson: bool
    cards: tuple[Card, ...]
    torch: OwnTorch | None

    @property
    def devices(self) -> list[str]:
        """The devices that get a worker."""
        return [f"cuda:{index}" for index in range(len(self.cards) or self.jetson)] or ["cpu"]

    def usable_torch(self) -> OwnTorch | None:
        """The host's own torch, if that serves all its cards."""
        own = self.torch
        if own is None or own.release < _OLDEST_TORCH or own.gpus < (len(self.cards) or self.jetson):
            return None
        lacking = (why_no_kernels(card.name, card.capability, own.architectures, own.version) for card in self.cards)
        return None if any(lacking) else own


def for_machine(machine: Machine) -> dict[str, Any]:
    """The `torch` and the `requirements` of the agent's request."""
    listed = [each for each in metadata.requires("pipeline-planner") or () if "extra ==" not in each]
    requirements = [each for each in listed if not each.startswith(_NOT_FOR_WORKERS)]
    if own := machine.usable_torch():
        requirements += ["numpy<2"] * (own.release < _FOR_NUMPY_2 or machine.jetson)
        return {
            "torch": {"folder": own.folder, "beside": own.beside, "requirement": f"torch=={own.installed_as}"},
            "requirements": requirements,
        }
    if machine.jetson:
        raise WorkerError(
            "It is a Jetson whose python3 has no torch for its GPU. Install NVIDIA's torch, 2.1 or later, for its "
            "JetPack release."
        )
    try:
        build = build_for(
            [card.capability for card in machine.cards], min((c.driver for c in machine.cards), default=0)
        )
    except ValueError as error:
        raise WorkerError(f"It has {', '.join(card.name for card in machine.cards)}. {error}") from None
    wanted = f"torch=={metadata.version('torch').partition('+')[0]}"
    torch = {"index": f"https://download.pytorch.org/whl/{build}", "requirement": wanted}
    return {"torch": torch, "requirements": requirements}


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
