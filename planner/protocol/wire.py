"""Values as bytes, with nothing in them that can run.

    message = prefix (magic, size of the tree, size of the data) | tree | data

The tree is JSON. None, booleans, strings and ordinary numbers stand for themselves, and every other value is an array
that starts with a tag. The data is the memory of each tensor and byte string, in the order of the tree.
"""

from __future__ import annotations

import ctypes
import io
import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import torch

from planner.protocol.errors import WireError
from planner.spec.units import format_bytes

MAX_TREE_BYTES = 64 * 2**20
MAX_TENSOR_BYTES = 32 * 2**30
MAX_MESSAGE_BYTES = 128 * 2**30
MAX_DEPTH = 100
MAX_DIMENSIONS = 64

_MAGIC = b"PLW1"
_PREFIX = struct.Struct("<4sIQ")
_PLAIN = frozenset({type(None), bool, float, str})
_ATOMS = _PLAIN | {int}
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
        tree = json.dumps(self._node(value, 0), separators=(",", ":"), check_circular=False).encode()
        _check_size("The structure of a message", len(tree), MAX_TREE_BYTES)
        self._head = _PREFIX.pack(_MAGIC, len(tree), self._data_bytes) + tree

    def pieces(self) -> Iterator[memoryview]:
        """The bytes of the message. Each piece is valid for as long as this object lives."""
        yield memoryview(self._head)
        for blob in self._blobs:
            yield memoryview(blob) if isinstance(blob, bytes) else _memory(blob)

    def _node(self, value: Any, depth: int) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, int):
            # Python refuses to convert very long integers to and from decimal.
            return int(value) if abs(value) < _MAX_INT else ["int", hex(value)]
        if depth >= MAX_DEPTH:
            raise WireError(f"A value is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")
        if isinstance(value, (list, tuple)):
            plain = _PLAIN.issuperset(map(type, value))
            items = value if plain else [self._node(item, depth + 1) for item in value]
            return ["l" if isinstance(value, list) else "t", *items]
        if isinstance(value, dict):
            node = ["d"]
            for key, item in value.items():
                if not isinstance(key, (str, int)):
                    raise WireError(f"The dictionary key {key!r} cannot be sent. Use strings or integers as keys.")
                node += (self._node(key, depth + 1), self._node(item, depth + 1))
            return node
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.dtype):
            return ["dtype", self._dtype(value)]
        if isinstance(value, (bytes, bytearray)):
            self._reserve(len(value))
            self._blobs.append(bytes(value))
            return ["bytes", len(value)]
        if isinstance(value, complex):
            return ["complex", float(value.real), float(value.imag)]
        if isinstance(value, (float, str)):
            return value
        raise WireError(
            f"A value of type {type(value).__qualname__} cannot be sent to another process. "
            "Use tensors, numbers, strings, and lists, tuples and dictionaries of those."
        )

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
        return ["T", dtype, list(tensor.shape), list(tensor.stride())]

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
    for stride, size in sorted(zip(strides, shape, strict=True)):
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

    def value(self, node: Any, depth: int) -> Any:
        if type(node) in _ATOMS:
            return node
        if depth > MAX_DEPTH:
            raise _malformed(f"it is nested more than {MAX_DEPTH} deep")
        match node:
            case ["l", *items]:
                return self._items(items, depth)
            case ["t", *items]:
                return tuple(self._items(items, depth))
            case ["d", *items] if len(items) % 2 == 0:
                items = self._items(items, depth)
                if not all(isinstance(key, (str, int)) for key in items[::2]):
                    raise _malformed("a key is neither a string nor an integer")
                return dict(zip(items[::2], items[1::2], strict=True))
            case ["T", str(dtype), list(shape), list(strides)]:
                return self._tensor(self._dtype(dtype), shape, strides)
            case ["dtype", str(dtype)]:
                return self._dtype(dtype)
            case ["bytes", int(size)] if size >= 0:
                self._spend(size)
                return bytes(_read(self._fill, size))
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["int", str(digits)]:
                return int(digits, 16)
        raise _malformed("it holds a value of no known type")

    def _items(self, nodes: list[Any], depth: int) -> list[Any]:
        return nodes if _ATOMS.issuperset(map(type, nodes)) else [self.value(node, depth + 1) for node in nodes]

    def _dtype(self, name: str) -> torch.dtype:
        if name not in DTYPES:
            raise WireError(f"torch {torch.__version__} has no dtype {name[:40]!r}. Use another dtype, or upgrade it.")
        return DTYPES[name]

    def _tensor(self, dtype: torch.dtype, shape: list[Any], strides: list[Any]) -> torch.Tensor:
        tensor = allocate(dtype, shape, strides, torch.device("cpu"), self._spend)
        if tensor.numel():
            self._fill(_memory(tensor))
        return tensor

    def _spend(self, size: int) -> None:
        _check_size("A tensor", size, MAX_TENSOR_BYTES)
        if size > self.data_bytes:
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
    if magic != _MAGIC:
        raise _malformed("it does not start as one should")
    _check_size("The structure of a message", tree_bytes, MAX_TREE_BYTES)
    _check_size("A message", data_bytes, MAX_MESSAGE_BYTES)
    decoder = _Decoder(fill, data_bytes)
    try:
        value = decoder.value(json.loads(_read(fill, tree_bytes).decode()), 0)
    except (ValueError, RecursionError):
        raise _malformed("its structure cannot be parsed") from None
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


def dumps(value: Any) -> bytes:
    encoded = Encoded(value)
    return b"".join(encoded.pieces())


def loads(data: bytes) -> Any:
    try:
        return load(io.BytesIO(data))
    except EOFError:
        raise _malformed("it is empty") from None
