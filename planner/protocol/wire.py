"""Values as bytes, with nothing in them that can run.

    message = prefix (magic with the version, size of the tree, size of the data) | tree | data

The tree is tagged JSON. The data is the memory of each tensor and byte string, in the order of the tree.
"""

from __future__ import annotations

import ctypes
import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import torch

from planner.compat import zip_strict
from planner.errors import ConfigError
from planner.program import tagged
from planner.protocol.errors import WireError
from planner.protocol.link_messages import PROTOCOL_VERSION, Message
from planner.spec.files import Record
from planner.spec.units import format_bytes

MAX_TREE_BYTES = 64 * 2**20
MAX_TENSOR_BYTES = 32 * 2**30
MAX_MESSAGE_BYTES = 128 * 2**30
MAX_DIMENSIONS = 64

_MAGIC = b"PLW" + bytes([ord("0") + PROTOCOL_VERSION])
_PREFIX = struct.Struct("<4sIQ")
_MAX_INT = 2**63
_DTYPE_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_Memory = ctypes.c_ubyte * MAX_TENSOR_BYTES


class Encoded:
    """A message that is ready to be written. It refers to the memory of its tensors, and does not copy it."""

    def __init__(self, value: Any) -> None:
        self.dtypes: set[str] = set()
        self._blobs: list[bytes | torch.Tensor] = []
        self._data_bytes = 0
        writers: tagged.Writers = {
            torch.Tensor: ("tensor", self._tensor),
            Message: ("message", Message.to_list),
            Record: ("record", lambda record: record.model_dump(exclude_defaults=True)),
            torch.dtype: ("dtype", self._dtype),
            bytes: ("bytes", self._bytes),
        }
        try:
            tree = json.dumps(tagged.encode(value, writers), separators=(",", ":"), check_circular=False).encode()
        except TypeError as error:
            raise WireError(
                f"A {error} cannot be sent to another process. "
                "Use tensors, numbers, strings, and lists, tuples and dictionaries of those."
            ) from None
        _check_size("The structure of a message", len(tree), MAX_TREE_BYTES)
        self._head = _PREFIX.pack(_MAGIC, len(tree), self._data_bytes) + tree

    @property
    def nbytes(self) -> int:
        return len(self._head) + self._data_bytes

    def pieces(self) -> Iterator[memoryview]:
        """The bytes of the message. Each piece is valid for as long as this object lives."""
        yield memoryview(self._head)
        for blob in self._blobs:
            yield memoryview(blob) if isinstance(blob, bytes) else _memory(blob)

    def _bytes(self, value: bytes) -> int:
        self._reserve(len(value))
        self._blobs.append(value)
        return len(value)

    def _dtype(self, dtype: torch.dtype) -> str:
        if dtype not in _NAMES:
            raise WireError(f"Tensors of {dtype} cannot be sent. Convert them to an ordinary dtype.")
        self.dtypes.add(_NAMES[dtype])
        return _NAMES[dtype]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            kind = "meta" if tensor.is_meta else "nested" if tensor.is_nested else tensor.layout
            raise WireError(f"A {kind} tensor cannot be sent. Use a dense tensor that holds data.")
        dtype = self._dtype(tensor.dtype)
        if tensor.dim() > MAX_DIMENSIONS:
            raise WireError(f"A tensor has {tensor.dim()} dimensions, and the limit is {MAX_DIMENSIONS}. Reshape it.")
        self._reserve(tensor.numel() * tensor.element_size())
        tensor = dense(tensor).cpu()
        if tensor.numel():
            _memory(tensor)
            self._blobs.append(tensor)
        return [dtype, list(tensor.shape), list(tensor.stride())]

    def _reserve(self, size: int) -> None:
        self._data_bytes += size
        _check_size("A tensor", size, MAX_TENSOR_BYTES)
        _check_size("A message", self._data_bytes, MAX_MESSAGE_BYTES)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        amount = format_bytes(size) if size < _MAX_INT else "too much"
        raise WireError(f"{what} takes {amount}, and the limit is {format_bytes(limit)}. Send it in parts.")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in one run of memory, with the same strides if they already are."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor if _is_dense(tensor.shape, tensor.stride()) else tensor.contiguous()


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill one run of memory, each at a place of its own."""
    if 0 in shape:
        return True
    expected = 1
    for stride, size in sorted(zip_strict(strides, shape)):
        if size > 1:
            if stride != expected:
                return False
            expected *= size
    return True


def _memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a dense CPU tensor. Going through numpy would forbid resizing its storage ever after."""
    size = tensor.numel() * tensor.element_size()
    try:
        storage = tensor.untyped_storage()
        address = tensor.data_ptr()
        whole = storage.device.type == "cpu" and 0 < address <= storage.data_ptr() + storage.nbytes() - size
    except RuntimeError:
        whole = False
    if not whole:
        raise WireError(f"A {type(tensor).__name__} with no memory of its own cannot be sent. Use a plain tensor.")
    return memoryview(_Memory.from_address(address)).cast("B")[:size]


def _malformed(reason: str) -> WireError:
    return WireError(f"A message is malformed: {reason}. Check that both ends run the same version of planner.")


def allocate(
    dtype: torch.dtype,
    shape: list[Any],
    strides: list[Any],
    device: torch.device,
    admit: Callable[[int], None] = lambda size: _check_size("A tensor", size, MAX_TENSOR_BYTES),
) -> torch.Tensor:
    """Room for a tensor that the other end describes. `admit` may refuse its size."""
    if not len(shape) == len(strides) <= MAX_DIMENSIONS:
        raise _malformed("a tensor has too many dimensions, or not one stride for each")
    if not all(type(number) is int and 0 <= number < _MAX_INT for number in shape + strides):
        raise _malformed("a size or a stride is not a natural number")
    if not _is_dense(shape, strides):
        raise _malformed("a tensor has gaps or overlaps")
    admit(size := math.prod(shape) * dtype.itemsize)
    try:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    except RuntimeError:
        if size:
            raise MemoryError from None
        raise _malformed("an empty tensor has impossible sizes") from None


class _Decoder:
    def __init__(self, fill: Callable[[memoryview], None], data_bytes: int) -> None:
        self._fill = fill
        self.data_bytes = data_bytes

    def value(self, tree: Any) -> Any:
        readers: tagged.Readers = {
            "tensor": (list, self._tensor),
            "message": (list, Message.from_list),
            "record": (dict, dict),  # The message that holds it checks it, and makes it.
            "dtype": (str, self._dtype),
            "bytes": (int, self._bytes),
        }
        return tagged.decode(tree, readers)

    def _bytes(self, size: int) -> bytes:
        self._spend(size)
        return bytes(_read(self._fill, size))

    def _dtype(self, name: str) -> torch.dtype:
        if name not in DTYPES:
            raise WireError(f"torch {torch.__version__} has no dtype {name!r:.40}. Use another dtype, or upgrade it.")
        return DTYPES[name]

    def _tensor(self, layout: list[Any]) -> torch.Tensor:
        if [*map(type, layout)] != [str, list, list]:
            raise _malformed("a tensor is not described by a dtype, a shape and strides")
        dtype, shape, strides = layout
        tensor = allocate(self._dtype(dtype), shape, strides, torch.device("cpu"), self._spend)
        if tensor.numel():
            self._fill(_memory(tensor))
        return tensor

    def _spend(self, size: int) -> None:
        _check_size("A tensor", size, MAX_TENSOR_BYTES)
        if not 0 <= size <= self.data_bytes:
            raise _malformed("it describes more data than it holds")
        self.data_bytes -= size


def _read(fill: Callable[[memoryview], None], size: int) -> bytearray:
    """Grow as the bytes come, so that a false size costs no memory."""
    data = bytearray()
    while len(data) < size:
        piece = bytearray(min(size - len(data), 2**20))
        fill(memoryview(piece))
        data += piece
    return data


def decode(fill: Callable[[memoryview], None]) -> Any:
    """Read one message. `fill` writes the next bytes into all of a buffer, or raises."""
    magic, tree_bytes, data_bytes = _PREFIX.unpack(_read(fill, _PREFIX.size))
    if magic != _MAGIC and magic[:3] == _MAGIC[:3]:
        raise WireError("The other end speaks another protocol. Install the same version of planner on both machines.")
    if magic != _MAGIC:
        raise _malformed("it does not start as one should")
    _check_size("The structure of a message", tree_bytes, MAX_TREE_BYTES)
    _check_size("A message", data_bytes, MAX_MESSAGE_BYTES)
    decoder = _Decoder(fill, data_bytes)
    try:
        value = decoder.value(json.loads(_read(fill, tree_bytes).decode()))
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        raise _malformed("its structure cannot be parsed") from None
    except (ValueError, ConfigError) as error:
        raise _malformed(str(error).partition(". ")[0]) from None
    except MemoryError:
        size = format_bytes(data_bytes)
        raise WireError(f"Out of memory for a message of {size}. Lower the device's `memory` in the cluster.") from None
    if decoder.data_bytes:
        raise _malformed("it holds more data than it describes")
    return value


def dump(value: Any, file: IO[bytes]) -> None:
    """Append one value. Nothing is written if it cannot be encoded."""
    encoded = Encoded(value)
    for piece in encoded.pieces():
        while piece:
            piece = piece[file.write(piece) :]


def load(file: IO[bytes]) -> Any:
    """Read the next value. Raises EOFError at the end of the file, and WireError if it ends within a value."""
    started = False

    def fill(buffer: memoryview) -> None:
        nonlocal started
        while buffer:
            count = file.readinto(buffer)  # type: ignore[attr-defined]
            if not count:
                raise _malformed("it is cut short") if started else EOFError
            started, buffer = True, buffer[count:]

    return decode(fill)
