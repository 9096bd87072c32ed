"""Computes in float32 what the code asks for in half precision, so that two runs can be compared as tightly as in that.

Tensors keep their dtypes, so Python takes the same branches. Beside each storage of half precision lies a *shadow* with
the values before rounding. An operator reads the shadows of its operands, and leaves those of its results.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from planner.program.compare import tolerance_of
from planner.program.nested import map_tensors
from planner.program.torch_internals import TorchDispatchMode, leaves, schema

ROUNDED_TOLERANCE = 0.03
"""The tolerance for runs in which some kernel could only compute in half precision: four units of bf16's last place."""
HALF = (torch.float16, torch.bfloat16)
_MOST_WIDENED_BYTES = 2**26
"""A larger matrix is widened a part at a time."""
_LOOKUPS = ("embedding", "index", "index_select")


def _is_half(value: Any) -> bool:
    ordinary = torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested
    return ordinary and value.dtype in HALF and not value.is_meta


def _like(tensor: Tensor, flat: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return [_mapped(function, item) for item in value] if isinstance(value, (list, tuple)) else function(value)


class Float32Arithmetic(TorchDispatchMode):
    """The context for one run. `tensor.float()` within it gives the values before rounding."""

    def __init__(self) -> None:
        super().__init__()
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self._dtypes: dict[Any, list[torch.dtype] | None] = {}
        self.rounded = False
        """Whether some kernel could only run in half precision."""

    def _wide(self, tensor: Tensor) -> Tensor:
        """A tensor's values before rounding. What has written to it unseen, as a library's own kernel may, counts."""
        if (flat := self._shadows.get(tensor.untyped_storage())) is None:
            return tensor.float()
        shadow = _like(tensor, flat)
        if torch.equal(rounded := shadow.to(tensor.dtype), tensor):
            return shadow
        holds = (rounded == tensor) | (rounded.isnan() & tensor.isnan())
        self.rounded |= not holds.all()
        return torch.where(holds, shadow, tensor.float())

    def _narrow(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in HALF or wide.dtype != torch.float32:
            return wide
        tensor = wide.to(dtype)
        if wide.layout == torch.strided:
            shadow = wide if wide.stride() == tensor.stride() and not wide.storage_offset() else None
            shadow = torch.empty_like(tensor, dtype=torch.float32).copy_(wide) if shadow is None else shadow
            self._shadows[tensor.untyped_storage()] = shadow.as_strided([tensor.numel()], [1])
        return tensor

    def _write(self, tensor: Tensor, wide: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._shadows:
            self._shadows[storage] = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0).float()
        tensor.copy_(_like(tensor, self._shadows[storage]).copy_(wide))

    def _result_dtypes(self, func: Any, args: Any, kwargs: Any) -> list[torch.dtype] | None:
        """The dtypes that the operator gives by itself, if tensors without values can show them."""

        def kind(value: Any) -> Any:
            if torch.is_tensor(value):
                return value.dtype, value.dim() > 0
            return value if isinstance(value, (torch.dtype, bool)) else type(value)

        def hollow(value: Any) -> Any:
            return value.to("meta") if torch.is_tensor(value) else "meta" if isinstance(value, torch.device) else value

        if (key := (func, *map(kind, leaves((args, kwargs))))) not in self._dtypes:
            self._dtypes[key] = None
            with contextlib.suppress(Exception):  # Its sizes follow from the data, say.
                results = leaves(func(*_mapped(hollow, args), **_mapped(hollow, kwargs)))
                self._dtypes[key] = [each.dtype for each in results if torch.is_tensor(each)]
        return self._dtypes[key]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A wrapper goes first, and the operators on the tensors inside it come here. `.data` lists plain classes too.
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "to":  # Another mode's conversions come whole, and would pass for views.
            with self:
                return func.decompose(*args, **kwargs)
        given = leaves((args, kwargs))
        halves = [each.dtype for each in given if _is_half(each)]
        halves += [
            each for each in given if isinstance(each, torch.dtype) and each in HALF and func.namespace == "aten"
        ]
        if not halves or func.is_view or torch.Tag.inplace_view in func.tags or name in ("set_", "_unsafe_view"):
            return func(*args, **kwargs)
        if name in _LOOKUPS and args[0].untyped_storage() not in self._shadows:
            return func(*args, **kwargs)
        if name in ("mm", "addmm") and not kwargs and args[-1].nbytes > _MOST_WIDENED_BYTES:
            return self._narrow(self._product_in_parts(*args), halves[0])
        try:
            return self._widened(func, args, kwargs, halves[0])
        except (RuntimeError, AssertionError, TypeError, ValueError):
            result, self.rounded = func(*args, **kwargs), True
            return result

    def _product_in_parts(self, *args: Tensor) -> Tensor:
        *bias, left, right = args
        left, columns = self._wide(left), max(1, _MOST_WIDENED_BYTES * right.shape[1] // right.nbytes)
        product = torch.cat([left @ self._wide(part) for part in right.split(columns, 1)], 1)
        return product.add_(self._wide(bias[0])) if bias else product

    def _widened(self, func: Any, args: Any, kwargs: Any, half: torch.dtype) -> Any:
        originals: dict[int, Tensor] = {}

        def widen(value: Any) -> Any:
            if _is_half(value):
                originals[id(wide := self._wide(value))] = value
                return wide
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

        wide_args, wide_kwargs = _mapped(widen, args), _mapped(widen, kwargs)
        arguments = schema(func).arguments
        named = {**dict(zip((each.name for each in arguments), wide_args)), **wide_kwargs}
        if named.get("half_to_float"):
            wide_args[-1] = False
        result = func(*wide_args, **wide_kwargs)
        written = [named.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
        written += [named.get("running_mean"), named.get("running_var")]  # Normalisation's schema does not admit to it.
        for wide in leaves(written):
            if id(wide) in originals:
                self._write(originals[id(wide)], wide)
        dtypes = iter(self._result_dtypes(func, args, kwargs) or ())

        def narrow(wide: Tensor) -> Tensor:
            dtype = next(dtypes, half)
            return originals[id(wide)] if id(wide) in originals else self._narrow(wide, dtype)

        return map_tensors(narrow, result)


class Arithmetic:
    """The arithmetic of the runs that are to be compared, where the coarsest dtype is `precision`."""

    def __init__(self, precision: torch.dtype) -> None:
        self._precision, self._rounded = precision, False
        self.widens = precision.itemsize < 4

    @property
    def tolerance(self) -> float:
        """The share of its norm by which a tensor may differ in the runs so far."""
        return ROUNDED_TOLERANCE if self._rounded else tolerance_of(torch.float32 if self.widens else self._precision)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """The context of one run."""
        with Float32Arithmetic() if self.widens else contextlib.nullcontext() as mode:
            yield
        self._rounded |= bool(mode and mode.rounded)


def unrounded(value: Any) -> Any:
    """A result of a run that is under way, as it is to be compared."""
    return value.detach().float() if _is_half(value) else value.detach() if torch.is_tensor(value) else value
