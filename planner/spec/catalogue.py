"""Datasheet figures of devices and links, for planning without the hardware."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import PositiveFloat

from planner.spec.files import Document, Record
from planner.spec.mistakes import MistakeError, suggest


class Sheet(Record):
    """An entry of the catalogue, with the source of its figures."""

    kind: str
    aliases: tuple[str, ...] = ()
    description: str
    source: str
    checked: str
    """Which figures were compared with a published copy, and where; all others are unchecked."""


class DeviceSheet(Sheet):
    """The peak arithmetic, memory bandwidth and memory of a kind of device."""

    fp32_tflops: PositiveFloat
    tf32_tflops: PositiveFloat | None = None
    """Given where it is higher than that of fp32."""
    fp16_tflops: PositiveFloat
    """Dense, on tensor cores with 32-bit accumulation where the device has them."""
    memory_bandwidth: str
    memory: str


class LinkSheet(Sheet):
    """The bandwidth and latency of a kind of link."""

    bandwidth: str
    latency: str


class Catalogue(Document):
    """All kinds of device and link that are known by name."""

    device_kinds: tuple[DeviceSheet, ...]
    link_kinds: tuple[LinkSheet, ...]


S = TypeVar("S", bound=Sheet)


@functools.cache
def catalogue() -> Catalogue:
    """Load the catalogue that ships with the package, once."""
    package = Path(__file__).parents[1]
    # A wheel holds the folder inside the package, and a checkout beside it.
    root = package if (package / "profiles").is_dir() else package.parent
    return Catalogue.load(root / "profiles" / "datasheets" / "catalogue.jsonc")


def device_sheet(kind: str) -> DeviceSheet:
    """Find a kind of device by its name or an alias, or raise `MistakeError` with the nearest."""
    return _find(kind, catalogue().device_kinds, "device")


def link_sheet(kind: str) -> LinkSheet:
    """Find a kind of link by its name or an alias, or raise `MistakeError` with the nearest."""
    return _find(kind, catalogue().link_kinds, "link")


def _find(kind: str, sheets: Sequence[S], noun: str) -> S:
    for sheet in sheets:
        if _plain(kind) in map(_plain, (sheet.kind, *sheet.aliases)):
            return sheet
    known = [sheet.kind for sheet in sheets]
    raise MistakeError(f"the catalogue has no {noun} of kind {kind!r}. {suggest(kind, known)}", "kind")


def _plain(kind: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", kind.lower())
