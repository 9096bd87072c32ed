"""Tensors in safetensors files, and the structures around them in JSON."""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, List, Tuple

import torch

from planner.errors import ConfigError
from planner.program import tagged
from planner.program.nested import map_tensors
from planner.program.tagged import torch_name, torch_value
from planner.spec.files import replacing

TensorType = Tuple[torch.dtype, List[int]]

LEAST_HASHED_BYTES = 2**18
"""A smaller weight is sent without asking whether the worker has it."""
MARKED_BYTES = 2**12
DTYPE_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "complex64": "C64",
    "bool": "BOOL",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes in row-major order, copied only where need be."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)
    return flat.view(torch.uint8).numpy().data


def checksum(tensor: torch.Tensor) -> int:
    """A quick hash of a tensor's bytes, to notice a change."""
    return zlib.crc32(tensor_bytes(tensor))


def kind_of(dtype: torch.dtype, shape: Iterable[int]) -> str:
    """A dtype and a shape, as the first part of a mark."""
    return f"{dtype}{tuple(shape)}"


def mark_of(dtype: torch.dtype, shape: Iterable[int], start: torch.Tensor) -> str:
    """What a weight is looked for by in files: its kind, and a hash of the first bytes, which `start` has."""
    return f"{kind_of(dtype, shape)}:{hashlib.sha256(tensor_bytes(start)[:MARKED_BYTES]).hexdigest()}"


def digest(tensor: torch.Tensor, challenge: str = "") -> str:
    """A hash of a tensor's layout and bytes, under which workers cache it. One with a `challenge` takes the bytes."""
    hashed = hashlib.sha256(f"{challenge}{tensor.dtype}{tuple(tensor.shape)}{tensor.stride()}".encode())
    hashed.update(tensor_bytes(tensor))
    return hashed.hexdigest()


def digest_of_all(value: Any) -> str:
    """A hash of a value that may have tensors inside it."""
    return hashlib.sha256(repr(map_tensors(digest, value)).encode()).hexdigest()


class TensorWriter:
    """Writes a safetensors file whose tensors come one at a time, in any order. The library wants them all at once."""

    def __init__(self, path: Path, layouts: Mapping[str, TensorType], metadata: Mapping[str, str]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
        self._offsets: dict[str, int] = {}
        offset = 0
        # The widest dtypes come first, which keeps all aligned.
        for name, (dtype, shape) in sorted(layouts.items(), key=lambda item: -item[1][0].itemsize):
            if torch_name(dtype) not in DTYPE_CODES:
                raise ConfigError(f"{name} is {dtype}, which safetensors cannot store. Use another dtype.")
            end = offset + prod(shape) * dtype.itemsize
            header[name] = {"dtype": DTYPE_CODES[torch_name(dtype)], "shape": shape, "data_offsets": [offset, end]}
            self._offsets[name], offset = offset, end
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._start = 8 + len(text)
        self._file = path.open("wb")
        self._file.write(struct.pack("<Q", len(text)) + text)

    def write(self, name: str, tensor: torch.Tensor) -> int:
        """Write one of the tensors that the header names, and return where it begins in the file."""
        offset = self._file.seek(self._start + self._offsets.pop(name))
        self._file.write(tensor_bytes(tensor))
        return offset

    def __enter__(self) -> TensorWriter:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._file.close()
        assert failure or not self._offsets, "a tensor of the header was never written"


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write a safetensors file, whole or not at all."""
    layouts = {name: (tensor.dtype, list(tensor.shape)) for name, tensor in tensors.items()}
    with replacing(path) as scratch, TensorWriter(scratch, layouts, {}) as writer:
        for name, tensor in tensors.items():
            writer.write(name, tensor)


class TensorFiles:
    """The tensors of several files. Each is mapped, so it takes memory only as it is read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.metadata: dict[str, str] = {}
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        self._mappings: dict[Path, tuple[Any, set[str]]] = {}
        """Each open file, with the names that it has given. Opening takes as long as there are names."""
        for path in paths:
            self._mappings[path] = (file := self._open(path)), set()
            self.metadata.update(file.metadata() or {})
            for name in file.keys():  # noqa: SIM118
                self._paths[name], self.shapes[name] = path, file.get_slice(name).get_shape()

    @staticmethod
    def _open(path: Path) -> Any:
        from safetensors import SafetensorError, safe_open  # A worker does not need the library.

        try:
            return safe_open(str(path), framework="pt")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Give a whole safetensors file.") from None

    def __getitem__(self, name: str) -> torch.Tensor:
        path = self._paths[name]
        if name in self._mappings[path][1]:  # It would share its memory with the tensor that was given before.
            self._mappings[path] = self._open(path), set()
        file, given = self._mappings[path]
        given.add(name)
        return file.get_tensor(name)


def to_json(value: Any, name_of: Callable[[torch.Tensor], str] | None = None) -> Any:
    """A value as JSON for a file. Tensors are given by the names that `name_of` has for them, or else in full."""
    in_full = "values", lambda tensor: [torch_name(tensor.dtype), tensor.tolist()]
    try:
        return tagged.encode(value, {torch.Tensor: ("tensor", name_of) if name_of else in_full})
    except TypeError as error:
        raise ConfigError(f"A {error} cannot be stored. Use numbers, strings, lists, dicts and tensors.") from None


def from_json(data: Any, named: Callable[[str], Any] | None = None) -> Any:
    """The value that `to_json` was given. `named` gives the tensor of a name."""
    in_full = list, lambda content: torch.tensor(content[1], dtype=torch_value("dtype", content[0]))
    return tagged.decode(data, {"tensor": (str, named)} if named else {"values": in_full})
