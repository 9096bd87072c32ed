"""Follows two parts of a batch through the operators inside a custom Function or operator, to see whether they meet.

Beside each storage lie *marks*: for each element, one bit for each part that it depends on. Unlike a trial on values,
that also shows a maximum or a threshold which only other numbers would bring into play.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from planner.capture.compiled import compiled_package, is_extension
from planner.capture.outside import profiled
from planner.program.nested import map_tensors
from planner.program.torch_internals import TorchDispatchMode, call_kernel, custom_operator_module, leaves, schema

_PARTS, _BOTH = (1, 2), 3
_BY_ELEMENT = frozenset(
    {"to_copy", "clone", "copy", "fill", "zero", "where", "masked_fill", "bernoulli", "native_dropout", "floor_divide"}
    | {"gelu", "gelu_backward", "hardtanh", "hardtanh_backward", "leaky_relu", "leaky_relu_backward", "softplus"}
)
"""Besides those that torch calls pointwise. Underscores at the ends are left out."""
_ALONG = frozenset(
    {"sum", "mean", "prod", "amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "any", "all", "var", "std"}
    | {"var_mean", "std_mean", "linalg_vector_norm", "logsumexp", "cumsum", "cumprod", "sort", "topk", "median"}
    | {"softmax", "log_softmax", "softmax_backward_data", "log_softmax_backward_data", "gather", "scatter"}
    | {"scatter_add"}
)
"""Those that mix what lies along `dim`, and nothing else."""
_MOVING = frozenset(
    {"cat", "stack", "repeat", "flip", "roll", "tril", "triu", "constant_pad_nd", "slice_backward", "select_backward"}
)
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_SUMMING = frozenset({"sum", "add", "sub", "neg", "to_copy", "clone", "copy", *_MOVING})
_EXITS = frozenset({"numpy", "tolist", "data_ptr", "const_data_ptr", "_to_dlpack", "_to_dlpack_versioned"})


def _merged(marks: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, marks)


def _along(marks: Tensor, dims: Any) -> Tensor:
    return _merged([(marks & part).amax(() if dims is None else dims, keepdim=True) for part in _PARTS])


class RowMarks(TorchDispatchMode):
    """The marks of one run."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self.followed = True
        """Whether all that was done is known."""
        self.mixed = False
        """Whether the parts were seen to meet in more than a sum, which a weight's gradient is."""

    def of(self, tensor: Tensor) -> Tensor:
        """A tensor's marks, which can be written to."""
        storage = tensor.untyped_storage()
        count = storage.nbytes() // tensor.itemsize
        if storage not in self._marks:
            self._marks[storage] = torch.zeros(count, dtype=torch.uint8, device="cpu")
        if len(self._marks[storage]) != count:
            raise ValueError("The memory is viewed as another dtype.")
        return self._marks[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def mark(self, tensor: Tensor, dim: int, first: int) -> None:
        """Say that the `first` elements along a dimension are of one part, and the others of the other."""
        for part, marks in zip(_PARTS, self.of(tensor).tensor_split([first], dim), strict=True):
            marks.fill_(part)

    def is_apart(self, tensor: Tensor, dim: int, first: int) -> bool:
        """Whether each of those two parts of a result depends on its own rows alone."""
        pieces = self.of(tensor).tensor_split([first], dim)
        return not any((marks & (_BOTH - part)).any() for part, marks in zip(_PARTS, pieces, strict=True))

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """The context of the run. Values that go to NumPy or to compiled code are lost sight of."""

        def hear(_: FrameType, event: str, function: Any) -> None:
            if event == "c_call":
                exits = function.__name__ in _EXITS and compiled_package(function) == "torch"
                self.followed &= not (exits or is_extension(function))

        with torch.autograd.set_multithreading_enabled(False), self, profiled(hear):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        given = [each for each in leaves((args, kwargs)) if torch.is_tensor(each)]
        with self:
            if func.namespace != "aten" and given and custom_operator_module(schema(func).name):
                return call_kernel(func, given[0].device, args, kwargs)
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        self.followed &= name not in ("local_scalar_dense", "equal")  # Python may branch on it.
        same_memory = func.is_view or torch.Tag.inplace_view in func.tags or name == "unsafe_view"
        if not same_memory and not name.endswith("_like") and not name.startswith("new_"):
            try:
                if any(each.untyped_storage() in self._marks for each in given):
                    self._follow(func, name, args, kwargs, [each for each in leaves(result) if torch.is_tensor(each)])
            except (RuntimeError, ValueError, LookupError):
                self.followed = False
        return result

    def _follow(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        arguments = schema(func).arguments
        named = {each.name: each.default_value for each in arguments if each.has_default_value()}
        named |= dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        unread = {each.name for each in arguments if each.is_out} | ({"self"} if name in ("copy", "zero") else set())
        read = [value for key, value in named.items() if key not in unread]
        marks = [self.of(each) for each in leaves(read) if torch.is_tensor(each)]
        if not any(each.any() for each in marks):
            found = torch.zeros((), dtype=torch.uint8, device="cpu")
        elif func.namespace != "aten":
            raise LookupError(name)
        elif name in _PRODUCTS:
            found = _merged([*marks[:-2], _along(marks[-2], -1), _along(marks[-1], -2)])
        elif name in _MOVING:
            found = func(*map_tensors(self.of, args[: 2 if name == "constant_pad_nd" else None]))
        elif name in _BY_ELEMENT or torch.Tag.pointwise in func.tags:
            found = _merged(marks)
        elif name in _ALONG:
            found = _merged([_along(each, named.get("dim")) for each in marks])
        else:
            raise LookupError(name)
        self.mixed |= bool((found == _BOTH).any()) and not _stays_a_sum(name, marks)
        for result in results:
            self.of(result).copy_(found.reshape(result.shape) if found.dim() > result.dim() else found)


def _stays_a_sum(name: str, marks: Sequence[Tensor]) -> bool:
    """Whether what an operator makes of both parts is the sum of what it makes of each."""
    marked = [bool(each.any()) for each in marks]
    if name in _PRODUCTS:
        return not all(marked[-2:]) or not any((each == _BOTH).any() for each in marks[-2:])
    return name in _SUMMING or (name == "mul" and sum(marked) == 1) or (name == "div" and not any(marked[1:]))
