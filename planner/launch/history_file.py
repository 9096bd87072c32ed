"""The file of a script's history. Each step is a line of JSON, and then the bytes of the tensors that it names."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import weakref
from math import prod
from pathlib import Path
from typing import IO, Any

import torch

from planner.driver.checkpoint import Checkpoint, extend_copy, new_history_name
from planner.errors import ConfigError
from planner.program.files import from_json, tensor_bytes, to_json
from planner.program.tagged import torch_name, torch_value
from planner.spec.folders import cache_folder


def _path_in(checkpoint: Checkpoint) -> Path:
    return checkpoint.folder / Path(checkpoint.facts["history"]["file"]).name


def refuse_incomplete(checkpoint: Checkpoint) -> None:
    """Raise unless a checkpoint has all the history that it names."""
    path = _path_in(checkpoint)
    if not path.is_file() or path.stat().st_size < checkpoint.facts["history"]["bytes"]:
        raise ConfigError(f"{path} is missing or cut short. Put it back, or start over with `--from-weights`.")


class HistoryFile:
    """A file without a name, which snapshots copy as it grows."""

    def __init__(self, earlier: Checkpoint | None) -> None:
        """The file begins with the history of an `earlier` run, from whose start `read` goes on."""
        self._name, self._read_bytes = new_history_name(), 0
        self.nbytes = earlier.facts["history"]["bytes"] if earlier else 0
        try:
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=cache_folder("recovery"), buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close).atexit = False
            if earlier:
                with _path_in(earlier).open("rb") as old, self._at(0) as new:
                    shutil.copyfileobj(old, new)
                    new.truncate(self.nbytes)
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {cache_folder('recovery')}: {error.strerror}. Free some space there, or set "
                "PLANNER_CACHE_DIR."
            ) from None

    def _at(self, offset: int) -> IO[bytes]:
        os.lseek(self._file.fileno(), offset, os.SEEK_SET)
        return open(self._file.fileno(), "r+b", closefd=False)

    def append(self, step: Any) -> None:
        """Add a step."""
        data: list[memoryview] = []

        def name_of(tensor: torch.Tensor) -> str:
            data.extend([tensor_bytes(tensor)] if tensor.numel() else [])
            return " ".join([torch_name(tensor.dtype), *map(str, tensor.shape)])

        line = json.dumps(to_json(step, name_of), separators=(",", ":")).encode()
        with self._at(self.nbytes) as file:
            file.writelines([line, b"\n", *data])
            end = file.tell()
        self.nbytes = end

    def read(self) -> Any:
        """The next step of the earlier run."""

        def named(name: str) -> torch.Tensor:
            kind, *sizes = name.split()
            dtype, shape = torch_value("dtype", kind), list(map(int, sizes))
            if not prod(shape):
                return torch.empty(shape, dtype=dtype, device="cpu")
            data = bytearray(file.read(prod(shape) * dtype.itemsize))
            return torch.frombuffer(data, dtype=dtype).view(shape).clone()

        with self._at(self._read_bytes) as file, torch.inference_mode(False):
            try:
                step = from_json(json.loads(file.readline()), named)
            except (ValueError, RuntimeError) as error:
                raise ConfigError(f"The checkpoint's history is damaged ({error}). Use `--from-weights`.") from None
            self._read_bytes = file.tell()
        return step

    def copy_to(self, folder: Path) -> str:
        """Bring a snapshot's copy up to date, and give its name."""
        with self._at(0) as file:
            extend_copy(file, folder / self._name)
        return self._name
