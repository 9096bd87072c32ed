"""Tensors on the driver whose values are on the workers.

A handle keeps its shape, dtype and device, and one NaN for storage. Whatever is done with it runs on a fetched value,
and what that changes is written back. A view of a handle is a handle. Clipping and scaling gradients moves no data.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from planner.errors import CaptureError, ConfigError
from planner.program.nested import map_tensors
from planner.runtime.store import GRADIENT_EDITS

LINK = "_planner_link"
unhandled = torch._C.DisableTorchFunctionSubclass

_ABOUT_THE_TENSOR = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "is_signed"}
    | {"__len__", "__hash__", "__dir__", "requires_grad_", "get_device", "is_inference", "is_shared", "is_pinned"}
    | {"_has_compatible_shallow_copy_type", "__get__", "__set__", "is_conj", "is_neg", "has_names", "_is_view"}
)
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "double", "half", "bfloat16"})
_RAW_MEMORY = frozenset(
    {"data_ptr", "untyped_storage", "storage", "_typed_storage", "numpy", "__array__", "__dlpack__"}
)
_EDITS = {"__imul__": "mul_", "__itruediv__": "div_", "__idiv__": "div_", "clip_": "clamp_"} | {
    e: e for e in GRADIENT_EDITS
}
_LAYERS = frozenset({"linear", "embedding", "conv1d", "conv2d", "conv3d", "addmm"})


class Owner(Protocol):
    def fetch(self, key: str, part: str, *, pin: bool = False) -> torch.Tensor: ...
    def store(self, key: str, part: str, value: torch.Tensor) -> None: ...
    def rebind(self, key: str, part: str, value: torch.Tensor | None) -> None: ...
    def grad_of(self, key: str) -> torch.Tensor | None: ...
    def edit_grad(self, edit: str, arguments: tuple[Any, ...], key: str) -> None: ...
    def grad_norm(self, key: str, order: float) -> float: ...
    def alias(self, link: Link, like: torch.Tensor) -> torch.Tensor: ...
    def tell(self, message: str) -> None: ...


class Link(NamedTuple):
    owner: Owner
    key: str
    part: str
    """`weight` or `grad`."""
    view: tuple[Sequence[int], Sequence[int], int] | None = None
    """Size, stride and offset within the contiguous value."""

    def of(self, value: torch.Tensor) -> torch.Tensor:
        return value if self.view is None else value.as_strided(*self.view)


def link_of(value: Any) -> Link | None:
    return vars(value)[LINK] if isinstance(value, Handle) else None


def placeholder(like: torch.Tensor) -> torch.Tensor:
    fill = math.nan if like.is_floating_point() else 0
    with torch.inference_mode(False):
        return torch.full((), fill, dtype=like.dtype, device=like.device).expand(like.shape)


def make_handle(tensor: torch.Tensor, link: Link) -> torch.Tensor:
    """In place, so that optimizers and everything else that holds `tensor` keep holding it."""
    tensor.data = placeholder(tensor)
    return _linked(tensor, link)


def new_handle(like: torch.Tensor, link: Link) -> torch.Tensor:
    """A loop makes one for each gradient in each step, so it shares another's placeholder where it can."""
    if isinstance(like, Handle) and not torch.is_inference_mode_enabled():
        with unhandled():
            return _linked(torch.Tensor.data.__get__(like), link)  # type: ignore[attr-defined]
    return make_handle(placeholder(like).detach(), link)


def _linked(tensor: torch.Tensor, link: Link) -> torch.Tensor:
    vars(tensor)[LINK] = link
    tensor.__class__ = ParameterHandle if isinstance(tensor, nn.Parameter) else Handle
    return tensor


def make_ordinary(handle: torch.Tensor, value: torch.Tensor, cls: type[torch.Tensor] = torch.Tensor) -> None:
    handle.__class__ = cls
    del vars(handle)[LINK]
    handle.data = value


class _Fetch(torch.autograd.Function):
    """A gradient through a fetched parameter collects on the driver, and its owner sends it on."""

    @staticmethod
    def forward(ctx: Any, handle: torch.Tensor, value: list[torch.Tensor]) -> torch.Tensor:
        return value[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class Handle(torch.Tensor):
    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        link = vars(self)[LINK]
        if link_of(value) != link:
            link.owner.rebind(link.key, link.part, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), copy.deepcopy(self._ordinary()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def _ordinary(self) -> torch.Tensor:
        link = vars(self)[LINK]
        value = link.of(link.owner.fetch(link.key, link.part))
        return nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = link_of(args[0]) if args else None
        if name in _ABOUT_THE_TENSOR and not (name == "__get__" and func.__self__.__name__ in _VIEW_PROPERTIES):
            with unhandled():
                return func(*args, **kwargs)
        _refuse_unservable(func, name)
        if first and name == "detach":
            return first.owner.alias(first, args[0])
        if first and name in _CONVERSIONS and not any(map(torch.is_tensor, args[1:])):
            probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if "memory_format" not in kwargs and func(probe, *args[1:], **kwargs) is probe:
                return args[0]
        if first and name in _RAW_MEMORY:
            return func(first.of(first.owner.fetch(first.key, first.part, pin=True)), *args[1:], **kwargs)
        if (served := _on_workers(name, args, kwargs)) is not NotImplemented:
            return served
        return _on_fetched_values(func, name, args, kwargs)


class ParameterHandle(Handle, nn.Parameter):
    @property
    def grad(self) -> torch.Tensor | None:
        link = vars(self)[LINK]
        return link.owner.grad_of(link.key)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        link = vars(self)[LINK]
        if value is None or link_of(value) != link._replace(part="grad"):
            link.owner.rebind(link.key, "grad", value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


def _refuse_unservable(func: Any, name: str) -> None:
    if func in (torch.autograd.grad, torch.autograd.backward):
        raise CaptureError(
            "Gradients for chosen parameters cannot be computed on the workers. Call `loss.backward()` without "
            "`inputs`, and read `parameter.grad`."
        )
    if name in ("register_hook", "register_post_accumulate_grad_hook"):
        raise CaptureError(
            "A gradient hook cannot run on a worker. Change `parameter.grad` after `backward()` instead."
        )
    if name in ("share_memory_", "set_", "resize_", "resize_as_", "t_", "transpose_", "squeeze_", "unsqueeze_"):
        raise ConfigError(f"`{name}` cannot be applied to a tensor that is on a worker. Call `pipe.close()` first.")


def _number(value: Any) -> Any:
    """Raises TypeError for what is more than a number."""
    if type(value) is torch.Tensor and value.dim() == 0:
        return value.item()
    if value is None or isinstance(value, (int, float)):
        return value
    raise TypeError


def _on_workers(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Norms and scalar edits of whole gradients."""
    each = name.startswith("_foreach_")
    name, targets = name.removeprefix("_foreach_"), args[0] if each else args[:1]
    links = [link for link in map(link_of, targets) if link and link.part == "grad" and link.view is None]
    if not links or len(links) != len(targets):
        return NotImplemented
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    try:
        if name in ("linalg_vector_norm", "norm") and len(args) <= 2 and options.keys() <= {"p", "ord"}:
            order = next(iter([*args[1:], *options.values(), 2]))
            order = float(_number(2 if order in ("fro", None) else order))
            norms = [
                torch.tensor(link.owner.grad_norm(link.key, order), dtype=target.dtype.to_real(), device=target.device)
                for link, target in zip(links, targets, strict=True)
            ]
            return norms if each else norms[0]
        if name not in _EDITS or (options and not (_EDITS[name] == "clamp_" and len(args) == 1)):
            return NotImplemented
        arguments = tuple(map(_number, [options.get("min"), options.get("max")] if options else args[1:]))
    except TypeError:
        return NotImplemented
    for link in links:
        link.owner.edit_grad(_EDITS[name], arguments, link.key)
    return args[0]


def _on_fetched_values(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    fetched: dict[Link, tuple[torch.Tensor, int]] = {}
    stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        if (link := link_of(tensor)) is None:
            return tensor
        whole = link._replace(view=None)
        if whole not in fetched:
            overwritten = name == "copy_" and tensor is args[0] and link.view is None and link_of(args[1]) is None
            with torch.inference_mode(False):
                value = (
                    placeholder(tensor).contiguous().clone() if overwritten else link.owner.fetch(link.key, link.part)
                )
            fetched[whole] = value, value._version
        value = link.of(fetched[whole][0])
        if tensor.requires_grad and torch.is_grad_enabled():
            value = _Fetch.apply(tensor, [value.detach()])
        if name in _LAYERS:
            link.owner.tell(
                "A part of the model was called by itself, so it runs on the driver and fetches each weight that it "
                "reads. That is correct but slow. Call the wrapped model, or `pipe.close()` first."
            )
        stand_ins.append((value, tensor))
        return value

    def returned(result: torch.Tensor) -> torch.Tensor:
        handle = next((handle for value, handle in stand_ins if value is result), None)
        if handle is not None or result.requires_grad or result.layout != torch.strided:
            return result if handle is None else handle
        for link, (value, _) in fetched.items():
            if result.untyped_storage() is value.untyped_storage():
                if result.dtype != value.dtype:  # No handle can stand for this view, so it stands on a pinned value.
                    pinned = link.owner.fetch(link.key, link.part, pin=True)
                    return func(vars(args[0])[LINK].of(pinned), *args[1:], **kwargs)
                view = tuple(result.shape), result.stride(), result.storage_offset()
                return link.owner.alias(link._replace(view=view), result)  # type: ignore[arg-type]
        return result

    result = func(*map_tensors(fetch, args), **map_tensors(fetch, kwargs))
    statistics = name in (
        "batch_norm",
        "instance_norm",
        "_amp_foreach_non_finite_check_and_unscale_",
    )  # They write unseen.
    for link, (value, version) in fetched.items():
        if value._version != version or (
            statistics and not any(h.requires_grad for _, h in stand_ins if link_of(h) == link)
        ):
            link.owner.store(link.key, link.part, value)
    return map_tensors(returned, result) if type(result) in (torch.Tensor, list, tuple) else result


class NotKept(torch.Tensor):
    """Stands for a large output that a training call left on the worker."""

    @staticmethod
    def of(name: str, shape: Sequence[int], dtype: torch.dtype | None, device: torch.device) -> torch.Tensor:
        tensor = torch.zeros((), dtype=dtype, device=device).expand(*shape).as_subclass(NotKept)
        vars(tensor)["output"] = name
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{vars(self)['output']} of shape {list(self.shape)}, not kept>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ABOUT_THE_TENSOR and not (
            name == "__get__" and func.__self__.__name__ in {*_VIEW_PROPERTIES, "data"}
        ):
            with unhandled():
                return func(*args, **(kwargs or {}))
        names: list[str] = []
        map_tensors(lambda t: names.append(vars(t)["output"]) if isinstance(t, NotKept) else None, [args, kwargs or {}])
        raise ConfigError(
            f"The output `{names[0]}` is large, so this training call did not bring it back from the workers. Pass "
            "`keep_outputs=True` to `parallelize`, or call the model under `torch.no_grad()`."
        )
