"""Tensors on the driver whose values are on the workers.

A handle keeps its shape, dtype and device, and has a sealed placeholder for storage. Whatever is done with it runs on a
fetched value, under its job's lock, and what that changes is written back. Clipping or scaling gradients moves no data.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from planner import patches
from planner.errors import CaptureError, ConfigError
from planner.frontend.tensors.copies import Slot
from planner.frontend.tensors.host_backed import (
    CONVERSIONS,
    ask_about,
    changes_nothing,
    differ,
    needs_no_values,
    on_host,
    own_class,
    real_device,
    recast,
    show,
    shown_device,
)
from planner.frontend.tensors.threads import plain_class
from planner.program.nested import map_tensors
from planner.program.torch_internals import (
    before_transforms,
    handled,
    in_transform,
    intercept_sealed,
    is_sealed,
    leaves,
    outside_transforms,
    seal,
    storage_id,
    unhandled,
    unscale_gradients,
)
from planner.protocol.job_messages import GRADIENT_EDITS

if TYPE_CHECKING:
    from planner.frontend.tensors.weights import Weights

TARGET = "_planner_target"
_DATA: Any = torch.Tensor.data

_RAW_MEMORY = frozenset({"data_ptr", "untyped_storage", "numpy", "__array__", "__dlpack__"})
_EDITS = {"__imul__": "mul_", "__itruediv__": "div_", "__idiv__": "div_", "clip_": "clamp_"}
_EDITS |= {name: name for name in GRADIENT_EDITS}
RESHAPING = frozenset(
    {"share_memory_", "set_", "resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_"}
    | {"t_", "transpose_", "swapaxes_", "swapdims_"}
)
_LAYERS = frozenset({"linear", "embedding", "conv1d", "conv2d", "conv3d", "addmm"})


class Target(NamedTuple):
    """What a handle stands for."""

    owner: Weights
    slot: Slot
    detached: bool = False
    """Whether the handle is not the parameter or its gradient, but another tensor on that memory."""

    def fetch(self) -> torch.Tensor:
        """The value, for reading."""
        return self.owner.fetch([self.slot])[self.slot]

    def sparse(self) -> torch.Tensor | None:
        """A sparse gradient as such a tensor, for reading and writing. None for any other value."""
        return self.owner.sparse_grad(self.slot.key) if self.slot.part == "grad" else None

    def share(self, *, addressed: bool = False) -> torch.Tensor:
        """Memory that stays true to the value, for reading and writing."""
        return self.owner.copies.share(self.slot, self.fetch(), addressed=addressed)


def target_of(value: Any) -> Target | None:
    """A handle's target; None for anything else."""
    return vars(value).get(TARGET) if isinstance(value, Handle) else None


def placeholder(like: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A tensor of this shape and dtype that has one element of memory, by default on the same device."""
    blank = math.nan if like.is_floating_point() else 0
    with torch.inference_mode(False):
        empty = torch.full((), blank, dtype=like.dtype, device=device or real_device(like)).expand(like.shape)
    return show(empty, shown_device(like))


def sealed_placeholder(like: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A placeholder that no operator can read. It needs the patches of `guard_handles`."""
    with unhandled(), torch.inference_mode(False):
        sealed = seal(placeholder(like, device).detach())
    return show(sealed, shown_device(like))


def make_handle(tensor: torch.Tensor, target: Target) -> torch.Tensor:
    """Change a tensor's class in place, so that optimizers and all else that holds it keep holding it."""
    cls: type[Handle] = Handle
    if isinstance(tensor, nn.Parameter):
        cls = ParameterHandle if plain_class(tensor) is nn.Parameter else SubclassHandle
    return give_target(tensor, cls, target)


def give_target(tensor: torch.Tensor, cls: type[Valueless], target: object) -> torch.Tensor:
    """Give a tensor its target and its class. Python does not change threads between the two."""
    vars(tensor)[TARGET], tensor.__class__ = target, cls
    return tensor


def make_ordinary(handle: torch.Tensor, value: torch.Tensor, cls: type[torch.Tensor] = torch.Tensor) -> None:
    """Turn a handle back into a tensor of class `cls`, on the memory of `value`."""
    fill(handle, value)
    recast(handle, cls, shown_device(value), dropping=TARGET)


def fill(handle: torch.Tensor, value: torch.Tensor) -> None:
    """Give a handle the memory of `value`. It stays a handle, so that no thread finds a placeholder unguarded."""
    with unhandled():
        if not (handle.is_neg() == value.is_neg() and handle.dtype == value.dtype and _place(handle) == _place(value)):
            _DATA.__set__(handle, value)


def _place(tensor: torch.Tensor) -> object:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def locked(value: Any) -> AbstractContextManager[Any]:
    """A context with the locks of the handles in a nested value. Some may have become ordinary during the wait."""
    locks = {id(target.owner): target.owner.lock for target in map(target_of, leaves(value)) if target}
    return locks.popitem()[1] if len(locks) == 1 else patches.together(locks[number] for number in sorted(locks))


def _attribute(name: str, read: Callable[[Any, Target], Any], write: Callable[[Any, Target, Any], None]) -> Any:
    """A property of handles. Unlike `__torch_function__`, it also works inside other subclasses' code."""

    def get(handle: torch.Tensor) -> Any:
        target = target_of(handle)
        with target.owner.lock if target else nullcontext():
            return read(handle, target) if (target := target_of(handle)) else getattr(handle, name)

    def put(handle: torch.Tensor, value: torch.Tensor | None = None) -> None:
        with locked([handle, value]):
            write(handle, target, value) if (target := target_of(handle)) else setattr(handle, name, value)

    return property(get, put, put if name == "grad" else None)


def _data(handle: torch.Tensor, target: Target) -> torch.Tensor:
    return handle.detach() if target.slot.part == "grad" else target.owner.copies.lend(target.slot)


def _set_data(handle: torch.Tensor, target: Target, value: torch.Tensor) -> None:
    if target.detached:
        make_ordinary(handle, _viewable(value))
    elif target.slot.part == "weight" and (value.shape, value.dtype) != (handle.shape, handle.dtype):
        target.owner.release_all()
        handle.data = value
    else:
        target.owner.rebind(target.slot, value, same_tensor=True)


def _layout(handle: torch.Tensor) -> torch.layout:
    if (target := target_of(handle)) is None or target.slot.part != "grad":
        return torch.strided
    with target.owner.lock:
        sparse = target.sparse()
    if sparse is None and target.slot.key in target.owner.densified:
        raise ConfigError(
            f"The sparse gradient of {target.slot.key} has become dense in a snapshot, as the job moved or recovered. "
            "Call `zero_grad()`, as it is, right after each step."
        )
    return torch.strided if sparse is None else sparse.layout


class _Fetch(torch.autograd.Function):
    """A gradient through a fetched parameter collects on the driver, and its owner sends it on."""

    @staticmethod
    def forward(ctx: Any, handle: torch.Tensor, value: list[torch.Tensor]) -> torch.Tensor:
        ctx.handle = handle
        return value[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        with locked(ctx.handle):
            target = target_of(ctx.handle)
            is_parameter = target and not target.detached and ctx.handle.requires_grad
            adds = target and is_parameter and not (target.owner.is_choosing or torch.is_grad_enabled())
            if target and adds and Slot(target.slot.key, "grad") in target.owner.copies:
                ctx.handle.grad.add_(gradient)  # The script may be looking at that memory.
                return None, None
        return gradient.to(real_device(ctx.handle)), None


class Valueless(torch.Tensor):
    """A tensor that has a sealed placeholder for memory. Each subclass can give the memory of its true value."""

    has_no_values = True

    def true_memory(self) -> torch.Tensor:
        """Memory that stays true to the value. The tensor has it too, for code that reads behind its back."""
        raise NotImplementedError

    def _ordinary(self) -> torch.Tensor:
        return self.true_memory()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), copy.deepcopy(_as_ordinary(self)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_ordinary(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_as_ordinary(self))


def _as_ordinary(tensor: Any) -> torch.Tensor:
    """Another thread may make a tensor ordinary at any time, so its class is read once."""
    return cls._ordinary(tensor) if issubclass(cls := type(tensor), Valueless) else tensor


class Handle(Valueless):
    """A buffer, a gradient, or another name for a value on the workers."""

    data = _attribute("data", _data, _set_data)
    layout: Any = property(_layout)
    is_sparse: Any = property(lambda handle: _layout(handle) == torch.sparse_coo)

    def numel(self) -> int:
        """The Trainer counts all parameters at each call, so this does not go through `__torch_function__`."""
        with unhandled():
            return torch.Tensor.numel(self)

    def true_memory(self) -> torch.Tensor:
        with locked(self), handled():  # A copy that is made without its class would not report the GPU.
            if (target := target_of(self)) is None:
                return self
            fill(self, memory := target.share())
            target.owner.copies.note_handle(target.slot, self)
            return memory

    def storage(self) -> Any:
        return torch.TypedStorage(wrap_storage=self.untyped_storage(), dtype=self.dtype)

    def _ordinary(self) -> torch.Tensor:
        with locked(self):
            if (target := target_of(self)) is None:
                return self
            value = (target.fetch() if (sparse := target.sparse()) is None else sparse).clone()
            cls: Any = target.owner.class_of(target.slot.key)
            attributes = {name: item for name, item in vars(self).items() if name != TARGET}
        device, value = shown_device(value), on_host(value)
        if isinstance(self, nn.Parameter):
            value = nn.Parameter(value, self.requires_grad)
            value.__class__ = cls
        vars(value).update(attributes)
        return show(value, device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if needs_no_values(func):
            return ask_about(func, args, kwargs)
        if name == "backward" or func is torch.autograd.grad:
            return _differentiate(func, args, kwargs)
        if in_transform():
            args, kwargs = map_tensors(for_transforms, (args, kwargs))
            return func(*args, **kwargs)
        with locked((args, kwargs)):
            return _serve(func, name, args, kwargs)


def _serve(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    first = target_of(args[0]) if args else None
    if first and name in ("register_hook", "register_post_accumulate_grad_hook"):
        first.owner.hooked.add(first.slot.key)
        with unhandled():
            return func(*args, **kwargs)
    if first and name in RESHAPING:
        make_ordinary(args[0], first.share()) if first.detached else first.owner.release_all()
        return func(*args, **kwargs)
    if name == "set_":
        args, kwargs = map_tensors(_viewable, (args, kwargs))
        return func(*args, **kwargs)
    if first and name == "detach":
        if first.slot.part == "grad" or first.detached:  # `nn.Parameter` insists that the class is kept.
            return first.owner.alias(first._replace(detached=True))
        return first.owner.detach(first.slot)
    if first and name in CONVERSIONS and changes_nothing(func, *args, **kwargs):
        return args[0]
    if first and name in _RAW_MEMORY:
        memory = func(first.share(addressed=True), *args[1:], **kwargs)
        return memory[:] if name == "untyped_storage" else memory  # Only a slice counts as a user of the storage.
    if (served := _on_workers(name, args, kwargs)) is not NotImplemented:
        return served
    sparse = {id(each): target.sparse() for each in leaves((args, kwargs)) if (target := target_of(each))}
    if sparse := {number: tensor for number, tensor in sparse.items() if tensor is not None}:
        given, options = map_tensors(lambda tensor: sparse.get(id(tensor), tensor), (args, kwargs))
        result = func(*given, **options)
        return args[0] if first and name.endswith("_") and result is given[0] else result
    return _on_fetched_values(func, name, args, kwargs)


class ParameterHandle(Handle, nn.Parameter):
    """A parameter whose value and gradient are on the workers."""

    grad = _grad = _attribute(
        "grad",
        lambda _, target: target.owner.grad_of(target.slot.key),
        lambda _, target, value: target.owner.rebind(Slot(target.slot.key, "grad"), value, same_tensor=False),
    )


class SubclassHandle(ParameterHandle):
    """A parameter of a library's own class. `isinstance` still says so, since libraries tell packed weights by that."""

    @property
    def __class__(self) -> type:
        target = vars(self)[TARGET]
        return target.owner.class_of(target.slot.key)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, cls)


@patches.Shared
def guard_handles() -> Iterator[AbstractContextManager[Any]]:
    """The patches that handles need where torch does not ask their class."""
    yield intercept_sealed(_readable, _viewable, _before_assignment)
    yield before_transforms(for_transforms, "`torch.func` would wrap a placeholder.")
    reason = "They read a tensor's class and attributes bit by bit, while another thread may make a handle of it."
    for cls, name in itertools.product((torch.Tensor, nn.Parameter), ("__deepcopy__", "__reduce_ex__")):
        yield patches.wrap(cls, name, _whole_copy, "pipeline", reason)


def _whole_copy(plain: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Copy or pickle an ordinary tensor, and begin again if it has not stayed that."""
    [argument] = *args, *kwargs.values()  # A memo or a protocol.
    if not issubclass(cls := type(tensor), Valueless):
        try:
            result = plain(tensor, argument)
            if type(result) is tuple and len(result) == 2:  # The pickler reads the attributes only later.
                result = result[0], tuple(each.copy() if each is vars(tensor) else each for each in result[1])
            if type(tensor) is cls:
                return result
        except Exception:
            if type(tensor) is cls:
                raise
    if isinstance(argument, dict):
        argument.pop(id(tensor), None)
    return getattr(tensor, plain.__name__)(argument)


def _viewable(tensor: Any) -> torch.Tensor:
    return cls.true_memory(tensor) if issubclass(cls := type(tensor), Valueless) else tensor


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    if (memory := _viewable(tensor)) is tensor and is_sealed(tensor) and not isinstance(tensor, Valueless):
        raise CaptureError(
            "Compiled code, such as TorchScript, has made a view of a tensor that is on a worker, and cannot read it. "
            "Give that code a `.clone()` of the tensor, or call `pipe.close()` first."
        )
    return memory


def _before_assignment(target: torch.Tensor, source: torch.Tensor) -> None:
    """Let `target.data = source` find true memory, and keep the GPU that this reports."""
    if device := shown_device(_viewable(source)):
        show(target, device)


def for_transforms(tensor: Any) -> Any:
    """A tensor with real memory on the device that this one reports, since `torch.func` hides a tensor's class."""
    if not isinstance(tensor, Valueless) and not (torch.is_tensor(tensor) and shown_device(tensor)):
        return tensor
    with outside_transforms():
        tensor = tensor.view_as(tensor) if isinstance(tensor, Valueless) else tensor
        device = shown_device(tensor)
        with unhandled():
            return torch.Tensor.to(tensor, device) if device else tensor


def _differentiate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `backward` or `grad`, without the lock: on CUDA they run on another thread, which may need it."""

    def edge(tensor: Any) -> Any:
        with unhandled():
            return torch.autograd.graph.get_gradient_edge(tensor) if target_of(tensor) else tensor

    def values(given: Any) -> Any:
        return map_tensors(lambda tensor: tensor.clone() if target_of(tensor) else tensor, given)

    if func is not torch.autograd.grad:
        inputs = kwargs.get("inputs")
        edges = {"inputs": tuple(map(edge, inputs))} if isinstance(inputs, tuple) else {"inputs": inputs}
        return func(*values(args), **values({k: v for k, v in kwargs.items() if k != "inputs"}), **edges)
    found = func(values(args[0]), tuple(map(edge, args[1])), **values(kwargs) | {"materialize_grads": False})
    if not kwargs.get("materialize_grads"):
        return found
    zeros = functools.partial(torch.zeros_like, requires_grad=kwargs["create_graph"])
    return tuple(zeros(tensor) if each is None else each for tensor, each in zip(args[1], found, strict=True))


def _number(value: Any) -> Any:
    """Raises TypeError for what is more than a number."""
    if own_class(value) is torch.Tensor and value.dim() == 0 and not value.is_complex():
        return value.item()
    if value is None or isinstance(value, (int, float)):
        return value
    raise TypeError


def _on_workers(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Norms and scalar edits of whole gradients."""
    if name == "_amp_foreach_non_finite_check_and_unscale_" and not kwargs:
        return _unscale(*args)
    each = name.startswith("_foreach_")
    name, tensors = name.removeprefix("_foreach_"), args[0] if each and args else args[:1]
    targets = [target for target in map(target_of, tensors) if target and target.slot.part == "grad"]
    if not targets or len(targets) != len(tensors):
        return NotImplemented
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    try:
        if name in ("linalg_vector_norm", "norm") and len(args) <= 2 and options.keys() <= {"p", "ord"}:
            order = next(iter([*args[1:], *options.values(), 2]))
            order = float(_number(2 if order in ("fro", None) else order))
            norms = [
                torch.tensor(target.owner.grad_norm(target.slot.key, order), dtype=t.dtype.to_real(), device=t.device)
                for target, t in zip(targets, tensors, strict=True)
            ]
            return norms if each else norms[0]
        if name not in _EDITS or (options and not (_EDITS[name] == "clamp_" and len(args) == 1)):
            return NotImplemented
        arguments = tuple(map(_number, [options.get("min"), options.get("max")] if options else args[1:]))
    except TypeError:
        return NotImplemented
    # What a worker would raise only later, and halfway through the gradients, is raised here.
    GRADIENT_EDITS[_EDITS[name]](torch.empty(0, dtype=tensors[0].dtype), *arguments)
    for target in targets:
        target.owner.edit_grad(_EDITS[name], arguments, target.slot.key)
    return args[0]


def _unscale(gradients: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> Any:
    """What `GradScaler` does to gradients. One is finite if its largest element is."""
    targets = [target for target in map(target_of, gradients) if target]
    if any(target.slot.part != "grad" for target in targets) or target_of(found_inf) or target_of(inverse_scale):
        return NotImplemented
    if torch.cuda.is_initialized():  # For gradients on the CPU, the scaler has only begun to copy its numbers there.
        torch.cuda.synchronize()
    if not all(math.isfinite(target.owner.grad_norm(target.slot.key, math.inf)) for target in targets):
        found_inf.fill_(1)
    if (factor := inverse_scale.item()) != 1:
        for target in targets:
            target.owner.edit_grad("mul_", (factor,), target.slot.key)
    if ordinary := [gradient for gradient in gradients if not isinstance(gradient, Handle)]:
        unscale_gradients(ordinary, found_inf, inverse_scale)
    return None


def _on_fetched_values(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on clones of the values, and keep each that it has changed.

    Comparing finds every write. Schemas and version counters both miss some, those of fused kernels among them.
    """
    targets: dict[tuple[Weights, Slot], Target] = {}
    map_tensors(lambda t: (target := target_of(t)) and targets.setdefault(target[:2], target), [args, kwargs])
    first = target_of(args[0]) if args else None
    blank = first[:2] if first and name == "copy_" and len(args) > 1 and not isinstance(args[1], Handle) else None
    before: dict[tuple[Weights, Slot], torch.Tensor] = {}
    for owner in {owner for owner, _ in targets}:
        wanted = [slot for other, slot in targets if other is owner and (owner, slot) != blank]
        before |= {(owner, slot): value for slot, value in owner.fetch(wanted).items()}
        if name in _LAYERS:
            owner.tell(
                "A part of the model was called by itself, so it runs on the driver and fetches each weight that it "
                "reads. That is correct but slow. Call the wrapped model, or `pipe.close()` first."
            )
    with torch.inference_mode(False):
        values = {at: (placeholder(args[0]) if at == blank else before[at]).clone() for at in targets}
    result = _call_on(values, func, args, kwargs)
    if any(values[at].shape != old.shape for at, old in before.items()):
        raise ConfigError(f"`{name}` cannot resize a tensor that is on a worker. Give it an `out=` of the right shape.")
    changed = [at for at in targets if at == blank or differ(values[at], before[at])]
    for owner, slot in changed:
        owner.copies.update(slot, values[owner, slot])
    if not changed and (viewed := _viewed(values, result)):  # A view must be of memory that stays true.
        values |= {(owner, slot): owner.copies.share(slot, before[owner, slot]) for owner, slot in viewed}
        return _call_on(values, func, args, kwargs)
    return result


def _call_on(values: dict[tuple[Weights, Slot], torch.Tensor], func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call with a value in the place of each handle. Where the value itself comes back, its handle does."""
    handles: dict[int, torch.Tensor] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if (target := target_of(tensor)) is None:
            return tensor
        value = values[target[:2]].detach()
        if tensor.requires_grad and torch.is_grad_enabled():
            value = _Fetch.apply(tensor, [value])
        handles[id(value)] = tensor
        return value

    args, kwargs = map_tensors(stand_in, (args, kwargs))
    result = func(*args, **kwargs)
    if own_class(result) in (torch.Tensor, list, tuple):
        return map_tensors(lambda tensor: handles.get(id(tensor), tensor), result)
    return result


def _viewed(values: dict[tuple[Weights, Slot], torch.Tensor], result: Any) -> list[tuple[Weights, Slot]]:
    with unhandled():
        tensors = (leaf for leaf in leaves(result) if torch.is_tensor(leaf) and leaf.layout == torch.strided)
        storages = {storage_id(tensor) for tensor in tensors if tensor.numel()}
        return [at for at, value in values.items() if storage_id(value) in storages]
