"""Frozen weights that a snapshot names and does not hold: each is a stretch of a file, with a checksum."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path

import torch
from pydantic import NonNegativeInt

from planner.errors import ConfigError
from planner.program.files import checksum
from planner.program.mapped import mapped_files
from planner.program.tagged import torch_name, torch_value
from planner.spec.files import Record


class WeightSource(Record):
    """Where the bytes of a weight are. A relative path starts at the snapshot's folder."""

    path: str
    offset: NonNegativeInt
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    checksum: int

    @classmethod
    def of(cls, tensor: torch.Tensor, path: str, offset: int) -> WeightSource:
        """The source of a tensor whose bytes are taken to be there."""
        dtype, shape = torch_name(tensor.dtype), tuple(tensor.shape)
        return cls(path=path, offset=offset, dtype=dtype, shape=shape, checksum=checksum(tensor))

    def has_values_of(self, other: WeightSource) -> bool:
        """Whether both stand for the same tensor, wherever they find it."""
        return (self.dtype, self.shape, self.checksum) == (other.dtype, other.shape, other.checksum)

    def mapped(self, folder: Path) -> torch.Tensor:
        """Map the weight, without reading it. Writing to the tensor leaves the file as it is."""
        dtype = torch_value("dtype", self.dtype)
        end = self.offset + prod(self.shape) * dtype.itemsize
        storage = torch.UntypedStorage.from_file(str(folder / self.path), False, end)[self.offset : end]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(self.shape).detach()

    def read(self, key: str, folder: Path) -> torch.Tensor:
        """Map the weight, and check it."""
        with contextlib.suppress(OSError, RuntimeError):  # It is gone, or too short.
            if checksum(tensor := self.mapped(folder)) == self.checksum:
                return tensor
        raise ConfigError(
            f"The frozen weight {key} came from {folder / self.path}, which has changed or gone since. Put that file "
            "back."
        )


def mapped_sources(tensors: Mapping[str, torch.Tensor]) -> dict[str, WeightSource]:
    """The sources of those tensors that are mapped from a file and still equal it, as `from_pretrained` leaves them."""
    found = {}
    for key, place in mapped_files(tensors).items():
        if tensors[key].is_contiguous():
            source = WeightSource.of(tensors[key], *place)
            with contextlib.suppress(ConfigError):
                source.read(key, Path())
                found[key] = source
    return found


def _state_of(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Sources:
    """The weights of one job that are still what a file has."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sources: dict[str, WeightSource] = {}
        self._files: dict[str, tuple[int, int, int] | None] = {}
        self.changing: set[str] = set()
        """The weights that a program trains or writes to. They never have a source."""

    def add(self, sources: Mapping[str, WeightSource]) -> None:
        """Note sources that were just found or written."""
        self._sources |= sources
        self._files |= {path: _state_of(self.folder / path) for path in {source.path for source in sources.values()}}

    def forget(self, keys: Iterable[str]) -> None:
        """Note that these weights may change."""
        for key in keys:
            self._sources.pop(key, None)

    def disturbed(self) -> bool:
        """Whether one of the files has changed since it was noted."""
        return any(_state_of(self.folder / path) != state for path, state in self._files.items())

    def valid(self) -> dict[str, WeightSource]:
        """The sources whose weights and files are as they were."""
        whole = {path for path, state in self._files.items() if _state_of(self.folder / path) == state}
        return {key: each for key, each in self._sources.items() if each.path in whole and key not in self.changing}

    def valid_for(self, key: str) -> WeightSource | None:
        """The source of one weight, if it is among the valid ones."""
        source = None if key in self.changing else self._sources.get(key)
        return source if source and _state_of(self.folder / source.path) == self._files[source.path] else None

    def keep(self, sources: Mapping[str, WeightSource]) -> None:
        """Drop all but these, and the notes of other files."""
        self._sources, used = dict(sources), {source.path for source in sources.values()}
        self._files = {path: state for path, state in self._files.items() if path in used}
