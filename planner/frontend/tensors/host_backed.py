"""Tensors that a script sees on its GPU, and whose memory is the host's. That GPU's memory belongs to a worker.

To torch's kernels and to autograd such a tensor is an ordinary one on the CPU, so views, gradients and mapped files
work as ever. Its class, which is changed in place, reports the GPU. An operator on such tensors alone runs on the host,
and gives more of them. One that also has a tensor that really is on the GPU runs there, on copies that last as long as
it does, unless the GPU has no room.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from planner import patches
from planner.capture.memory import size_bytes
from planner.capture.on_host import accessor_of, answers_of, cast_as_on_cuda, named_gpu
from planner.errors import warn
from planner.frontend.tensors.gpu_room import RESULT_BYTES, has_room
from planner.frontend.tensors.saved_copies import saving_on_the_host
from planner.program.files import tensor_bytes
from planner.program.nested import map_tensors
from planner.program.torch_internals import (
    TorchDispatchMode,
    around_grouping_by_device,
    in_graph,
    is_operator,
    leaves,
    schema,
    storage_users,
    unhandled,
)

SHOWN, _HOLD = "_planner_device", "_planner_hold"
"""The attributes with the GPU that a tensor in the host's memory reports, and with its hold on the patches for that."""
MUST_WAIT = "_planner_must_wait"
"""On the class of a tensor that is being captured, a function that tells whether this thread has to wait."""

ABOUT_THE_TENSOR = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "is_signed"}
    | {"__len__", "__hash__", "__dir__", "requires_grad_", "get_device", "is_inference", "is_shared", "is_pinned"}
    | {"_has_compatible_shallow_copy_type", "__get__", "__set__", "is_conj", "has_names", "_is_view"}
)
VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "double", "half", "bfloat16"})
_ACROSS_DEVICES = frozenset({"copy_", "is_set_to", "is_same_size", "view_as", "expand_as", "reshape_as"})
_LOOKUPS = frozenset({"embedding", "index_select", "__getitem__"})
_READ_ONLY = frozenset({"linear", "matmul", "__matmul__", "addmm", "conv1d", "conv2d", "conv3d"})
_AUGMENTED = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
)
_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_NOTABLE_BYTES = 2**24
_CPU = torch.device("cpu")
_DATA: Any = Tensor.data


def shown_device(tensor: Tensor) -> torch.device | None:
    """The GPU that a tensor reports, if its memory is not there."""
    return vars(tensor).get(SHOWN) if type(tensor) is not Tensor else None


def real_device(tensor: Tensor) -> torch.device:
    """The device that torch's kernels see."""
    with unhandled():
        return tensor.device


def own_class(tensor: Any) -> Any:
    """The class that a tensor would have if it really were on its GPU."""
    if not issubclass(cls := type(tensor), HostBacked):  # It is read once, since another thread may change it.
        return cls
    # `nn.Parameter(tensor)` keeps a subclass, and only marks it.
    return nn.Parameter if cls.own_class is Tensor and isinstance(tensor, nn.Parameter) else cls.own_class


def show(tensor: Tensor, device: torch.device | None) -> Tensor:
    """Make a tensor on the host report a GPU, in place; or with None, the device that it is on."""
    if device != shown_device(tensor) or isinstance(tensor, HostBacked) != (device is not None):
        recast(tensor, own_class(tensor), device)
    return tensor


def recast(tensor: Tensor, cls: type[Tensor], device: torch.device | None, *, dropping: str = "") -> None:
    """Give a tensor another class and the GPU to report, and drop an attribute before another thread can look."""
    own = vars(tensor)
    if device is not None:
        own.update({SHOWN: device, _HOLD: _adaptations()})
    tensor.__class__ = cls if device is None else _host_backed(cls)
    own.pop(dropping, None)
    if device is None:
        _pop_shown(tensor)


def _pop_shown(tensor: Tensor) -> dict[str, Any]:
    return {name: vars(tensor).pop(name) for name in (SHOWN, _HOLD) if name in vars(tensor)}


def on_host(tensor: Tensor) -> Tensor:
    """An ordinary, detached tensor on the same memory."""
    with unhandled():
        return tensor.detach()


def beside(like: Tensor, value: Tensor) -> Tensor:
    """A value where `like` is, for the script and in fact. It is not copied if its memory is there already."""
    return show(on_host(value).to(real_device(like)), shown_device(like))


def assign(tensor: Tensor, value: Tensor) -> None:
    """Do `tensor.data = value`, after which the tensor reports the value's device."""
    with unhandled():
        _DATA.__set__(tensor, value)
    show(tensor, shown_device(value))


def leave_gpu(tensor: Tensor, *, shared: bool = False) -> bool:
    """Move a tensor's memory from its GPU to the host, unless something else has it. Returns whether it moved.

    With `shared`, the caller knows that other tensors in the same storage need not follow it.
    """
    if real_device(tensor).type != "cuda" or tensor.layout != torch.strided or in_graph(tensor):
        return False
    grad = tensor.grad if tensor.is_leaf else None
    if (storage_users(tensor) > 1 and not shared) or (grad is not None and (grad.is_sparse or storage_users(grad) > 1)):
        return False
    with torch.inference_mode(False):
        for each in (tensor, grad) if grad is not None else (tensor,):
            assign(each, show(each.data.cpu(), each.device))
    return True


@contextmanager
def not_shown(tensors: Iterable[Tensor]) -> Iterator[None]:
    """A context in which these tensors report the devices that they are on."""
    shown = {id(tensor): (tensor, type(tensor), own_class(tensor)) for tensor in tensors if shown_device(tensor)}
    attributes = {}
    try:
        for number, (tensor, _, cls) in shown.items():
            tensor.__class__, attributes[number] = cls, _pop_shown(tensor)
        yield
    finally:
        for number, own in attributes.items():
            tensor, cls, _ = shown[number]
            vars(tensor).update(own)
            if issubclass(cls, HostBacked):
                show(tensor, own[SHOWN])


def needs_no_values(func: Any) -> bool:
    """Whether a function that `__torch_function__` was given only asks about a tensor, or sets a flag of it."""
    return getattr(func, "__name__", "") in ABOUT_THE_TENSOR and accessor_of(func) not in (*VIEW_PROPERTIES, "data")


def ask_about(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Answer a question that needs no values."""
    with unhandled():
        answer = func(*args, **kwargs)
    if not args or (device := shown_device(args[0])) is None:
        return answer
    return answers_of(device).get(accessor_of(func) or func.__name__, answer)


class HostBacked(Tensor):
    """A tensor in the host's memory that reports a GPU."""

    own_class: type[Tensor]

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A library's class may build a new tensor even where nothing changes, and that would report the CPU."""
        if changes_nothing(Tensor.to, self, *args, **kwargs):
            return self
        return own_class(self).to(self, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        device = self.device
        with _hosts_own(self) as plain:
            return show(copy.deepcopy(plain, memo), device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        device = self.device
        with _hosts_own(self) as plain:
            vars(on_host(plain).untyped_storage()).update({SHOWN: device, _HOLD: _adaptations()})
            return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        device = self.device
        with _hosts_own(self) as plain:
            return f"{repr(plain)[:-1]}, device='{device}')"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, accessor = kwargs or {}, getattr(func, "__name__", ""), accessor_of(func)
        if hasattr(cls, MUST_WAIT) and getattr(cls, MUST_WAIT)():
            return cls.own_class.__torch_function__(func, types, args, kwargs)
        if name == "__set__" and accessor == "data":
            return assign(*args)
        if accessor in ("grad", "_grad"):
            return _set_grad(*args) if name == "__set__" else _grad(args[0])
        if needs_no_values(func):
            return ask_about(func, args, kwargs)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        backed = [tensor for tensor in tensors if isinstance(tensor, HostBacked) and shown_device(tensor)]
        if any(hasattr(each, "has_no_values") or hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # Such a class calls the function again, with values.
        if not backed:  # Perhaps another thread has just made a handle of it.
            is_handle = any(hasattr(each, "has_no_values") for each in tensors) and cls not in map(type, tensors)
            with nullcontext() if is_handle else unhandled():
                return func(*args, **kwargs)
        if func in _BACKWARDS:
            return _backward(func, args, kwargs, backed)
        if name == "register_hook":
            args = (args[0], on_shown_gradients(args[1], args[0].device))
        if name in ("to", "cpu", "cuda", "type", "type_as"):
            return _converted(func, args, kwargs)
        return _Operation(func, args, kwargs, tensors, backed).run()


@contextmanager
def _hosts_own(tensor: Tensor) -> Iterator[Tensor]:
    """A context with the tensor as one that reports the host.

    For a leaf that is a twin on the same memory: meanwhile another thread may make a handle of the leaf itself.
    """
    if not tensor.is_leaf:
        with not_shown([tensor]):
            yield tensor
        return
    twin, grad, cls = on_host(tensor.detach()).requires_grad_(tensor.requires_grad), tensor.grad, own_class(tensor)
    if hasattr(cls, "has_no_values"):
        cls = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
    elif grad is not None:
        with unhandled():
            twin.grad = grad
    vars(twin).update({name: item for name, item in vars(tensor).copy().items() if not name.startswith("_planner_")})
    twin.__class__ = cls.__base__ if hasattr(cls, MUST_WAIT) else cls
    yield twin


@patches.Shared
def _adaptations() -> Iterator[AbstractContextManager[Any]]:
    """The patches that host-backed tensors need. Each such tensor holds them. Other tensors fare as before."""

    def loading(cls: type) -> Iterator[patches.Patch]:
        yield patches.wrap(cls, "load_state_dict", _load_state, "tensors", "It would put all state on the GPU.")

    reason = "`torch.save` must note the GPU, so that the file is the one that it would have been."
    yield patches.wrap(torch.serialization, "location_tag", _location, "tensors", reason)
    yield around_grouping_by_device(_grouped, "Fused and `foreach` steps sort tensors in C++, which sees the host.")
    yield from loading(torch.optim.Optimizer)
    yield patches.after_import("bitsandbytes.optim.optimizer", lambda own: loading(own.Optimizer8bit), "tensors")


def _location(plain: Any, storage: Any) -> str:
    return str(device) if (device := getattr(storage, SHOWN, None)) else plain(storage)


def _grouped(plain: Any, lists: list[list[Any]], with_indices: bool = False) -> Any:
    if not any(shown_device(tensor) for tensors in lists for tensor in tensors if tensor is not None):
        return plain(lists, with_indices)
    return {
        key: ([[own[i] for i in indices] if own else [] for own in lists], indices if with_indices else [])
        for key, (_, indices) in plain(map_tensors(empty_like, lists), True).items()
    }


def _load_state(plain: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    shown = {p: device for group in optimizer.param_groups for p in group["params"] if (device := shown_device(p))}
    with not_shown(shown):
        result = plain(optimizer, *args, **kwargs)
    for parameter, device in shown.items():
        state = optimizer.state.get(parameter, {})
        for name in state.keys() - {"step"}:  # A copy, as on a real GPU: the script may go on using its own.
            state[name] = map_tensors(lambda t: show(t.to("cpu", copy=True), device), state[name])  # noqa: B023
    return result


@functools.cache
def _host_backed(cls: type[Tensor]) -> type[Tensor]:
    """Libraries tell their own parameters by `isinstance`, and some by the class's name."""
    bases = (HostBacked,) if cls is Tensor else (HostBacked, cls)
    return type(cls.__name__, bases, {"own_class": cls, "__module__": cls.__module__})


def empty_like(tensor: Tensor) -> Tensor:
    """A tensor of no elements that really is on the device which this one reports."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def changes_nothing(convert: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> bool:
    """Whether a conversion, such as `Tensor.to`, would give the tensor itself."""
    probe = empty_like(tensor)
    return "memory_format" not in kwargs and convert(probe, *map_tensors(empty_like, args), **kwargs) is probe


def _converted(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Convert an empty tensor that really is on the GPU, and then make the same of the values."""
    tensor, others = args[0], map_tensors(empty_like, args[1:])
    if not shown_device(tensor):
        return func(tensor, *others, **map_tensors(empty_like, kwargs))
    layout = {name: kwargs[name] for name in kwargs.keys() & {"memory_format"}}
    probe = empty_like(tensor)
    like = func(probe, *others, **{name: value for name, value in kwargs.items() if name not in layout})
    if not isinstance(like, Tensor):
        return like
    with unhandled():
        result = Tensor.to(tensor, _CPU if like.is_cuda else like.device, like.dtype, copy=like is not probe, **layout)
    return show(result, like.device if like.is_cuda else None)


def _grad(tensor: Tensor) -> Tensor | None:
    with unhandled():
        grad = tensor.grad
    return None if grad is None else show(grad, shown_device(tensor))


def _set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    """A tensor and its gradient must be on one device. Where the gradient cannot leave the GPU, the tensor goes."""
    if grad is not None and real_device(grad) == shown_device(tensor) and not leave_gpu(grad):
        assign(tensor, on_host(tensor).to(grad.device))
    with unhandled():
        tensor.grad = grad


def on_shown_gradients(hook: Callable[[Tensor], Tensor | None], device: torch.device) -> Callable[..., Any]:
    """A gradient hook for a host-backed tensor. It is given a gradient that reports the GPU."""
    return functools.partial(_call_hook, hook, device)


def _call_hook(hook: Callable[[Tensor], Tensor | None], device: torch.device, grad: Tensor) -> Tensor | None:
    if grad.is_cuda:  # It reports the GPU already, or its parameter has gone there since.
        return hook(grad)
    changed = hook(show(grad.detach(), device))
    # The hook may keep what it saw. That is a view, which autograd would not notice before it made this memory `.grad`.
    return (grad if changed is None else on_host(changed).cpu()).clone()


def _backward(func: Any, args: Any, kwargs: dict[str, Any], backed: Sequence[Tensor]) -> Any:
    """Run autograd with handles still handled, since the backward of a pipeline's call needs that."""
    device, roots = backed[0].device, [root for root in leaves(args[0]) if isinstance(root, Tensor)]
    for name in kwargs.keys() & {"gradient", "grad_tensors", "grad_outputs"} if len(roots) == 1 else ():
        kwargs = kwargs | {name: map_tensors(lambda grad: grad.to(real_device(roots[0])), kwargs[name])}
    with not_shown(backed):
        result = func(*args, **kwargs)
    return map_tensors(lambda grad: show(grad, device) if grad.is_cpu else grad, result)


class _Operation:
    """One call of a torch function, among whose tensors some are host-backed."""

    def __init__(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor], backed: Sequence[Tensor]
    ) -> None:
        self._func, self._args, self._kwargs, self._name = func, args, kwargs, getattr(func, "__name__", "")
        self._tensors, self._backed = tensors, backed
        self._on_gpu = [tensor for tensor in tensors if real_device(tensor).type == "cuda"]
        self._gpu = (self._on_gpu or backed)[0].device
        in_place = self._name in (*_AUGMENTED, "__setitem__") or (self._name[-1:] == "_" and self._name[-2:] != "__")
        written = kwargs.get("out") if kwargs.get("out") is not None else tensors[0] if in_place else None
        self._written: Tensor | None = None if written is None else leaves(written)[0]

    def run(self) -> Any:
        """The function's result."""
        if self._name in _ACROSS_DEVICES:
            with unhandled():
                result = self._func(*self._args, **self._kwargs)
            return show(result, shown_device(self._args[0])) if isinstance(result, Tensor) else result
        if self._kwargs.get("generator") is not None or _draws(self._name):
            return self._run_on_gpu() if self._asked_for() else self._run_on_host()
        if self._wants_gpu():
            with suppress(torch.OutOfMemoryError) if self._written is None else nullcontext():  # For a large result.
                return self._run_on_gpu()
        try:
            with nullcontext() if isinstance(self._func, _BUILT_IN) else _StopAtDraw():
                return self._run_on_host()
        except NotImplementedError:  # The CPU lacks a kernel, or the script expects the draws of the GPU's generator.
            return self._run_on_gpu()

    def _wants_gpu(self) -> bool:
        if self._written is not None:
            beside_gpus = real_device(self._written).type == "cuda"
        else:  # An index must not turn a view into one of a copy.
            beside_gpus = self._name not in _LOOKUPS and any(tensor.dim() for tensor in self._on_gpu)
        return beside_gpus and has_room(self._gpu, size_bytes(self._backed))

    def _asked_for(self) -> torch.device | None:
        """The GPU on which the result is to be, if on any."""
        device = self._kwargs.get("device")
        return self._gpu if device is None else named_gpu(device)

    def _run_on_gpu(self) -> Any:
        if size_bytes(self._backed) >= _NOTABLE_BYTES and self._name in _READ_ONLY:
            warn(
                "A model runs in the script's own process, and its weights are copied from the host's memory to the "
                "GPU for each use. That is exact, but slow. Once no worker needs that GPU, `model.cpu().cuda()` "
                "after `pipe.close()` moves them there for good."
            )
        return self._call(self._func, self._args, self._kwargs, self._backed, self._gpu, lambda result: result)

    def _run_on_host(self) -> Any:
        device, kwargs = self._asked_for(), self._kwargs
        kwargs = kwargs | {"device": _CPU} if named_gpu(kwargs.get("device")) else kwargs

        def func(*args: Any, **kwargs: Any) -> Any:
            casts = torch.is_autocast_enabled("cuda")
            with torch.autocast("cpu", torch.get_autocast_dtype("cuda"), casts, False) if casts else nullcontext():
                args, kwargs = cast_as_on_cuda(self._name, args, kwargs)
                return self._func(*args, **kwargs)

        def placed(result: Tensor) -> Tensor:
            """New numbers, and small results of the script's own tensors, really go to the GPU."""
            nbytes = size_bytes([result])
            small = result.layout == torch.strided and (result.dim() == 0 or (self._on_gpu and nbytes <= RESULT_BYTES))
            if device and small and storage_users(result) == 1 and has_room(device, nbytes):
                return result.to(device)
            return show(result, device)

        return self._call(func, self._args, kwargs, self._on_gpu, _CPU, placed)

    def _call(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        moving: Sequence[Tensor],
        device: torch.device,
        placed: Callable[[Tensor], Tensor],
    ) -> Any:
        """Call with copies of some tensors on a device, and write back what that changes in them."""
        with unhandled():
            copies = {id(tensor): Tensor.to(tensor, device) for tensor in moving}
            originals = {id(copies.get(id(tensor), tensor)): tensor for tensor in self._tensors}
            if copies:
                args, kwargs = map_tensors(lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
            with saving_on_the_host(moving, copies, self._on_gpu) if device.type == "cuda" else nullcontext():
                result = func(*args, **kwargs)
            for tensor in () if self._only_reads() else moving:
                # Schemas and version counters both miss writes, such as those to BatchNorm's statistics.
                if tensor is self._written or differ(copies[id(tensor)], tensor):
                    with torch.set_grad_enabled(torch.is_grad_enabled() and not tensor.is_leaf):
                        tensor.copy_(copies[id(tensor)])
            return _map_result(lambda each: originals[id(each)] if id(each) in originals else placed(each), result)

    def _only_reads(self) -> bool:
        custom = is_operator(self._func) and self._func.namespace != "aten"
        return self._written is None and (self._name in _READ_ONLY or (custom and not schema(self._func).is_mutable))


class _StopAtDraw(TorchDispatchMode):
    """Stops a function that is written in Python before its first random draw."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotImplementedError
        return func(*args, **kwargs or {})


@functools.cache
def _draws(name: str) -> bool:
    """Whether torch has a random operator of this name."""
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def differ(one: Tensor, other: Tensor) -> bool:
    """Whether two dense tensors have other bytes."""
    return one.layout == torch.strided and tensor_bytes(on_host(one)) != tensor_bytes(on_host(other))


def _map_result(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    if isinstance(result, Tensor):
        return function(result)
    if isinstance(result, (list, tuple)) and any(isinstance(each, (Tensor, tuple)) for each in result[:2]):
        return type(result)([_map_result(function, each) for each in result])
    return result
