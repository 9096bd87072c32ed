"""Tensors whose memory is a file. The system keeps in RAM as much of them as there is room for, and no more."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import torch

from planner.errors import ConfigError
from planner.program.files import tensor_bytes

K = TypeVar("K")

_OWN_MAPS = Path("/proc/self/maps")
_FILE_BYTES = 2**28
"""Tensors share files of this size, since each file that is mapped takes a descriptor."""
_RELEASE = "_planner_release"


class MappedMemory:
    """Copies tensors into files without names. Each file goes with its last tensor, or with the process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: tuple[IO[bytes], mmap.mmap] | None = None
        self._used_bytes = 0

    def store(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a tensor on the host, with its dimensions in the same order in memory."""
        if not tensor.numel():
            return tensor.detach().cpu()
        order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
        walked = tensor.detach().permute(order)
        try:
            file, mapping, start = self._room(tensor.nbytes)
            file.seek(start)
            file.write(tensor_bytes(walked))  # Through the mapping, a full disk would end the process.
            file.flush()
        except OSError as error:
            raise ConfigError(
                f"Cannot keep tensors in {self._folder}: {error.strerror}. Free some space, or set PLANNER_CACHE_DIR."
            ) from None
        flat = torch.frombuffer(mapping, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        copy = flat.view(walked.shape).permute([order.index(dim) for dim in range(tensor.dim())]).detach()
        vars(copy)[_RELEASE] = partial(mapping.madvise, mmap.MADV_DONTNEED, start, tensor.nbytes)
        return copy

    def _room(self, nbytes: int) -> tuple[IO[bytes], mmap.mmap, int]:
        if self._latest is None or self._used_bytes + nbytes > len(self._latest[1]):
            self._folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            try:
                file.truncate(max(nbytes, _FILE_BYTES))
                mapping = mmap.mmap(file.fileno(), 0)
            except OSError:
                file.close()
                raise
            weakref.finalize(mapping, file.close)
            self._latest, self._used_bytes = (file, mapping), 0
        start = self._used_bytes
        self._used_bytes += -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        return *self._latest, start


def is_mapped(tensor: object) -> bool:
    """Whether `store` gave this very tensor."""
    return isinstance(tensor, torch.Tensor) and _RELEASE in vars(tensor)


def mapped_files(tensors: Mapping[K, torch.Tensor]) -> dict[K, tuple[str, int]]:
    """The path and the offset of each tensor whose memory is a file's, whoever has mapped it."""
    if not (tensors and _OWN_MAPS.exists()):
        return {}
    lines = [os.fsdecode(line).split(maxsplit=5) for line in _OWN_MAPS.read_bytes().splitlines()]
    starts, found = [int(words[0].partition("-")[0], 16) for words in lines], {}
    for key, tensor in tensors.items():
        at = bisect_right(starts, tensor.data_ptr()) - 1
        if tensor.is_cpu and lines[at][-1].startswith("/"):
            found[key] = lines[at][-1], int(lines[at][2], 16) + tensor.data_ptr() - starts[at]
    return found


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """An alias of a mapped tensor. When it goes, the pages leave this process; the file keeps their values."""
    release: Callable[[], None] = vars(tensor)[_RELEASE]
    weakref.finalize(alias := tensor.detach(), release)
    return alias


def read_in(tensor: torch.Tensor) -> None:
    """Touch each page of a mapped tensor, and so wait for the disk. Other threads run meanwhile."""
    tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()[:: mmap.PAGESIZE].max()
