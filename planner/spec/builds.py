"""The names of devices, whether a build of torch has kernels for a card, and which build has."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Tuple

Capability = Tuple[int, int]

_ARCHITECTURE = re.compile(r"(?P<form>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[a-z]?)")
_OWN_KERNELS = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}
"""Jetsons. Before CUDA 13, what is built for the cards of their generation does not serve them."""
_CUDA_13_ON_ARM = "sm_110"
"""An architecture that only the builds for CUDA 13 on Arm have."""
_DRIVER_FOR = {"cu126": 525, "cu130": 580}
_ROCM_BUILDS = {(2, 9): "rocm6.4", (2, 10): "rocm7.1", (2, 11): "rocm7.2", (2, 14): "rocm7.14"}
"""Each build, by the first release of torch that has it."""
ROCM_ARCHITECTURES = frozenset(
    {"gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1101", "gfx1102"}
    | {"gfx1150", "gfx1151", "gfx1200", "gfx1201"}
)
"""The AMD chips that pytorch.org builds for. The small GPUs inside most Ryzens are not among them."""


def device_name(text: str) -> str:
    """The full name of a device that a worker can serve. Raises `ValueError` for any other."""
    match = re.fullmatch(r"cpu|(cuda|xpu|mps)(?::([0-9]{1,3}))?", text.strip().lower())
    if not match:
        raise ValueError(
            f'{text[:40]!r} is not a device that a worker can use. Write "cpu" or "cuda:0", also for an AMD card; '
            '"xpu:0" for an Intel one; or "mps" on a Mac'
        )
    return f"{match[1]}:{int(match[2] or 0)}" if match[1] else "cpu"


def why_no_kernels(
    card: str,
    capability: tuple[int, int],
    architectures: Sequence[str],
    torch_version: str,
    *,
    integrated: bool = False,
) -> str | None:
    """Say that this torch has no kernels for the card, and what to install; None if it has.

    `architectures` is `torch.cuda.get_arch_list()`. A list that names no CUDA architecture, as ROCm's, gives None.
    """
    built = [match for name in architectures if (match := _ARCHITECTURE.fullmatch(name))]
    exact = capability in _OWN_KERNELS and _CUDA_13_ON_ARM not in architectures
    if not built or any(_serves(code, capability, exact) for code in built):
        return None
    return (
        f"torch {torch_version} has no kernels for {card} (compute capability {capability[0]}.{capability[1]}): "
        f"it was built for {', '.join(architectures)}. {_remedy(capability, integrated)}"
    )


def build_for(capabilities: Sequence[Capability], driver: int) -> str:
    """The build of torch that serves all these cards, under this major version of NVIDIA's driver.

    Raises `ValueError` with a remedy if there is none.
    """
    if not capabilities:
        return "cpu"
    old, new = min(capabilities) < (7, 5), max(capabilities) >= (10, 0)
    if min(capabilities) < (5, 0) or (old and new):
        raise ValueError("No current build of torch has kernels for that. Start a worker by hand for what it can use.")
    if driver < (least := _DRIVER_FOR["cu130" if new else "cu126"]):
        raise ValueError(f"Its driver, {driver}, is too old for torch. Install NVIDIA's driver {least} or later.")
    return "cu126" if old or driver < _DRIVER_FOR["cu130"] else "cu130"


def rocm_build_for(release: tuple[int, ...]) -> str:
    """The build of this release of torch for AMD cards."""
    return _ROCM_BUILDS[max((first for first in _ROCM_BUILDS if first <= release), default=min(_ROCM_BUILDS))]


def _serves(code: re.Match[str], capability: Capability, exact: bool) -> bool:
    target = int(code["major"]), int(code["minor"])
    if code["suffix"] == "a":  # It uses features of that one chip.
        return capability == target
    if code["form"] == "compute" and not code["suffix"]:  # PTX, which the driver compiles for any later card.
        return capability >= target
    if exact or target in _OWN_KERNELS:
        return capability == target
    return capability[0] == target[0] and capability >= target


def _remedy(capability: Capability, integrated: bool) -> str:
    """Name a build, by the support matrices in torch's RELEASE.md."""
    if capability[0] > 12:
        return "The card is newer than the builds that planner knows. Install the newest CUDA build from pytorch.org."
    if capability < (5, 0):
        return "No build of a current torch has them. Use another card, or this machine's CPU."
    if capability[0] == 11 or capability == (10, 1):
        return "On JetPack 7, install the CUDA 13.0 build (cu130) of torch 2.9 or later from pytorch.org."
    if capability >= (10, 0):
        return "Install the CUDA 13.0 build (cu130) of torch 2.9 or later from pytorch.org."
    if not integrated and capability not in _OWN_KERNELS:
        return "Install the CUDA 12.6 build (cu126) of torch 2.6 to 2.14 from pytorch.org."
    if capability >= (8, 0):
        return (
            "On JetPack 6, install NVIDIA's torch for that JetPack release. "
            "On JetPack 7.2, install the CUDA 13.2 build (cu132) from pytorch.org."
        )
    if capability >= (7, 0):
        return "This board ends at JetPack 5. Install NVIDIA's torch 2.1 for that release, under its Python 3.8."
    return "This board ends at JetPack 4, whose CUDA 10.2 is too old for torch 2.1. Use another board, or its CPU."
