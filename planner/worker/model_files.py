"""Finds a job's weights in the safetensors files that this machine already has, so that they need not be sent.

The driver names no file. It gives each weight's `mark`, and then proves that it has all of the weight, by a hash that
begins with this worker's random challenge. So it can have the worker load nothing that it could not have sent.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import secrets
import struct
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch

from planner.program.files import DTYPE_CODES, LEAST_HASHED_BYTES, MARKED_BYTES, digest, kind_of, mark_of, tensor_bytes

_MOST_HEADER_BYTES = 2**26
_DTYPES = {code: getattr(torch, name) for name, code in DTYPE_CODES.items() if hasattr(torch, name)}


class _Stretch(NamedTuple):
    """Where a file has a tensor."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def fill(self, tensor: torch.Tensor) -> bool:
        """Read its first bytes into a tensor. Returns whether there were enough."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(self.offset)
            return file.readinto(tensor_bytes(tensor)) == tensor.numel() * tensor.element_size()
        return False


def _hub_cache() -> Path:
    """The folder into which Hugging Face's libraries download."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or os.path.join(caches, "huggingface")
    return Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub")))


def _stretches(path: Path) -> Iterator[_Stretch]:
    """The large tensors of a file, up to the first that is damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, struct.error):
        with path.open("rb") as file:
            [length] = struct.unpack("<Q", file.read(8))
            header, file_bytes = json.loads(file.read(min(length, _MOST_HEADER_BYTES))), path.stat().st_size
        for entry in (entry for name, entry in header.items() if name != "__metadata__" and entry["dtype"] in _DTYPES):
            dtype, shape = _DTYPES[entry["dtype"]], tuple(map(int, entry["shape"]))
            offset, nbytes = 8 + length + int(entry["data_offsets"][0]), prod(shape) * dtype.itemsize
            if min(offset, *shape, 1) > 0 and LEAST_HASHED_BYTES <= nbytes <= file_bytes - offset:
                yield _Stretch(path, offset, dtype, shape)


class ModelFiles:
    """The tensors in Hugging Face's cache, and in the folders under `models` in the worker's own."""

    def __init__(self, cache_dir: Path | None) -> None:
        """Without a cache folder, no file is read."""
        self._cache_dir, self.challenge = cache_dir, secrets.token_hex(16)
        self._unread: dict[str, list[_Stretch]] | None = None
        """The tensors whose marks are not known yet, by dtype and shape."""
        self._marked: dict[str, list[_Stretch]] = {}

    def _paths(self) -> set[Path]:
        models = [(_hub_cache(), "models--*/snapshots/*"), (self._cache_dir, "models/*")] if self._cache_dir else []
        found: set[Path] = set()
        for root, folder in models:
            for pattern in (f"{folder}/*.safetensors", f"{folder}/*/*.safetensors"):
                with contextlib.suppress(OSError):
                    found.update(path.resolve() for path in root.glob(pattern) if path.is_file())
        return found

    def may_have(self, mark: str) -> bool:
        """Whether a file has a tensor with this mark."""
        if self._unread is None:
            self._unread = {}
            for stretch in (each for path in sorted(self._paths()) for each in _stretches(path)):
                self._unread.setdefault(kind_of(stretch.dtype, stretch.shape), []).append(stretch)
        for stretch in self._unread.pop(mark.partition(":")[0], ()):
            if stretch.fill(start := torch.empty(MARKED_BYTES, dtype=torch.uint8, device="cpu")):
                self._marked.setdefault(mark_of(stretch.dtype, stretch.shape, start), []).append(stretch)
        return mark in self._marked

    def get(self, mark: str, proof: str) -> torch.Tensor | None:
        """The tensor with this mark whose digest, after the challenge, is `proof`."""
        for stretch in self._marked.get(mark, ()):
            tensor = torch.empty(stretch.shape, dtype=stretch.dtype, device="cpu")
            if stretch.fill(tensor) and hmac.compare_digest(digest(tensor, self.challenge).encode(), proof.encode()):
                return tensor
        return None
