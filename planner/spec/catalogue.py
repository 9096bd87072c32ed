"""Datasheet figures of devices and links, for planning without the hardware."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, Field, field_validator
from typing_extensions import Annotated

from planner.spec.files import Document, Record
from planner.spec.mistakes import MistakeError, suggest
from planner.spec.units import parse_bandwidth, parse_bytes

Teraflops = Annotated[float, Field(gt=0, le=100_000)]


class Sheet(Record):
    """An entry of the catalogue, with the source of its figures."""

    kind: str
    aliases: tuple[str, ...] = ()
    description: str
    source: str
    checked: str
    """Which figures were compared with a published copy, and where; all others are unchecked."""


class Figures(Record):
    """The peak arithmetic, memory bandwidth and memory of a kind of device."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    fp32_tflops: Teraflops
    tf32_tflops: Teraflops | None = None
    """Given where it is higher than that of fp32."""
    fp16_tflops: Teraflops | None = None
    """Dense, on tensor cores with 32-bit accumulation where the device has them. By default that of fp32."""
    bf16_tflops: Teraflops | None = None
    """Left out for a device without bf16 arithmetic."""
    memory_bandwidth: str
    memory: str

    @field_validator("memory_bandwidth")
    @classmethod
    def _bandwidth(cls, text: str) -> str:
        parse_bandwidth(text)
        if not re.search(r"B/s|[Bb]yte|Bps", text):
            raise ValueError(f'{text!r} is in bits. Give the bytes of the whole bus, as in "360GB/s"')
        return text

    @field_validator("memory")
    @classmethod
    def _memory(cls, text: str) -> str:
        if parse_bytes(text) < 10**6:
            raise ValueError(f'{text!r} is too little memory. Give it with its unit, as in "12GiB"')
        return text


class DeviceSheet(Sheet, Figures):
    """The figures of a kind of device, with their source."""


class LinkSheet(Sheet):
    """The bandwidth and latency of a kind of link."""

    bandwidth: str
    latency: str


class Catalogue(Document):
    """All kinds of device and link that are known by name."""

    device_kinds: tuple[DeviceSheet, ...]
    link_kinds: tuple[LinkSheet, ...]


S = TypeVar("S", bound=Sheet)


@functools.lru_cache(maxsize=None)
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
        if plain_name(kind) in map(plain_name, (sheet.kind, *sheet.aliases)):
            return sheet
    kinds = {plain_name(name): sheet.kind for sheet in sheets for name in (sheet.kind, *sheet.aliases)}
    close = difflib.get_close_matches(plain_name(kind), kinds, n=len(kinds))
    # Of two names that are as alike, the one that begins as the user's does is the nearer.
    close.sort(
        key=lambda name: (-_likeness(name, plain_name(kind)), -len(os.path.commonprefix([name, plain_name(kind)])))
    )
    close.sort(key=lambda name: sorted(name) != sorted(plain_name(kind)))  # Swapped characters come first.
    nearest = list(dict.fromkeys(kinds[name] for name in close))[:3]
    offer = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else suggest(kind, [s.kind for s in sheets])
    raise MistakeError(f"the catalogue has no {noun} of kind {kind!r}. {offer}", "kind")


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def plain_name(kind: str) -> str:
    """What is left of a kind's name without case, separators and brand."""
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", kind.lower())
