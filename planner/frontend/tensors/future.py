"""`FutureTensor`: an output of a call whose value is not on the driver yet.

It is a loss that is still being computed, a large output that its call left on the workers, a key-value cache, or an
activation between two pieces. It has no memory, and acts below autograd, where every operator passes. So the graph of
what the loop does with it is the ordinary one, and no route finds anything but the real value: code that takes its
memory's address gets an error.

Aliases and casts give another future, and so does simple arithmetic on small ones. Anything else waits.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from planner import patches
from planner.program import torch_internals
from planner.program.nested import map_tensors

_ALIASES = {"detach", "alias"}
_VIEWS = {*_ALIASES, "view", "squeeze", "unsqueeze", "expand"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "sum", "mean", "stack", "add_", "sub_", "mul_", "div_"}
_WITHOUT_VALUES = {"ones_like", "zeros_like", "empty_like", "new_ones", "new_zeros", "new_empty"}
_SMALL = 1024
"""An ordinary operand is copied for an operator that runs later, up to so many elements."""
_DATA: Any = Tensor.data


@patches.Shared
def _watching() -> Iterator[patches.Patch]:
    reason = "It shares a tensor's memory without running an operator, and a future has none until it has waited."
    yield torch_internals.before_data_assignments(_with_memory, reason)
    for owner in (torch, torch.utils.dlpack):
        yield patches.wrap(owner, "to_dlpack", _to_dlpack, "tensors", reason)
    for name in ("cond", "while_loop"):
        yield patches.wrap(torch, name, _on_ordinary, "tensors", "It compiles its branches, and takes no future.")


def _on_ordinary(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return plain(*args, **kwargs)
    args, kwargs = map_tensors(ordinary, (args, kwargs))
    result = plain(*args, **kwargs)
    map_tensors(lambda tensor: tensor.requires_grad and tensor.register_hook(ordinary), result)  # Nor in its backward.
    return result


def _to_dlpack(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    map_tensors(_with_memory, (args, kwargs))
    return plain(*args, **kwargs)


class Tape:
    """The small futures of one pipeline that have no value yet, each after those that it is computed from."""

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self.lock, self.futures, self._patches = lock, deque[Future](), _watching()
        self.isolated = True
        """Whether, since the latest call, no arithmetic has joined a future to an ordinary tensor with a gradient."""

    def play(self, until: Future | None = None) -> None:
        """Compute the futures up to one, and as many more as need no wait."""
        with self.lock:
            while self.futures and ((until and until.compute) or self.futures[0].ready()):
                self.futures[0].evaluate()
                self.futures.popleft()


class Future:
    """A value that is computed once. `compute` gives it, or the error that each reading of it is to raise."""

    def __init__(self, tape: Tape, compute: Callable[[], Any], ready: Callable[[], bool] | None = None) -> None:
        """One that will be `ready` by itself is small, and goes on the tape. Any other is fetched when it is read."""
        self.tape, self.on_tape, self.ready = tape, ready is not None, ready or (lambda: False)
        self.compute: Callable[[], Any] | None = compute
        self.value: Any = None
        self.shared = False
        """Whether another future is computed from it, so that the script may only write to a copy."""
        if ready:
            tape.futures.append(self)

    def evaluate(self) -> None:
        """Compute the value, unless that has been done."""
        if self.compute:
            with torch.inference_mode(False), torch.no_grad(), torch_internals.handled():
                self.value = self._for_the_script(self.compute)
            self.compute, self.ready = None, lambda: True

    def _for_the_script(self, compute: Callable[[], Any]) -> Any:
        """The value that is kept. A capture calls `compute` by itself, and what it gets reaches nobody."""
        return compute()

    def get(self) -> Tensor:
        """Wait for the value."""
        with self.tape.lock:
            if self.compute and self.on_tape:
                self.tape.play(self)
            self.evaluate()
        if isinstance(self.value, Exception):
            raise self.value.with_traceback(None)
        return self.value

    def select(self, tensor: FutureTensor, dim: Any, index: Tensor) -> Tensor | None:
        """Do `index_select` where the value is, if that is possible."""

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Apply an operator where the value is, if that is possible."""


@dataclass(eq=False)
class _Memory:
    """What the views of one value share."""

    future: Future
    tensor: Tensor | None = None
    """The real memory, from when something ordinary shares it or writes to it."""


class FutureTensor(Tensor):
    """A tensor that waits for its value when it is read."""

    memory: _Memory | None
    """The value that its views share, or None once the tensor itself has real memory."""
    has_no_values: bool
    """Tells whoever only looks at tensors in passing not to fetch this one."""

    __torch_function__ = torch_internals.no_torch_function()

    @staticmethod
    def of(like: Tensor, source: Future | _Memory, device: torch.device | None = None) -> FutureTensor:
        """A tensor with the sizes and the strides of `like`, which the value must have too."""
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            tensor = torch_internals.without_storage(FutureTensor, like, device or like.device)
        tensor.memory = source if isinstance(source, _Memory) else _Memory(source)
        tensor.has_no_values = not tensor.memory.future.on_tape
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor of shape {list(self.shape)}, not fetched yet>" if remote_future(self) else repr(_copied(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_leaf(self), memo)

    def index_select(self, dim: Any, index: Tensor) -> Tensor:
        """Beam search reorders a cache with this, which need not fetch it."""
        selected = future.select(self, dim, index) if (future := remote_future(self)) else None
        return torch.index_select(self, dim, index) if selected is None else selected

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__ if func.namespace == "aten" else "", kwargs or {}
        if name in _WITHOUT_VALUES:
            return func(*map_tensors(_stand_in, args), **kwargs)
        if not torch.is_inference_mode_enabled() and (future := _deferred(name, func, args, kwargs)) is not None:
            return future
        shares = func.is_view or torch_internals.schema(func).is_mutable or "unsafe" in name
        with enable_reentrant_dispatch():  # The wait may recover from a fault, which needs autograd.
            args_now, kwargs_now = map_tensors(_with_memory if shares else _value, (args, kwargs))
        result = func(*args_now, **kwargs_now)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], FutureTensor):
            _DATA.__set__(args[0], result)
        return result


def _future(tensor: Any) -> Future | None:
    """What a tensor's value comes from, unless it has real memory."""
    memory = tensor.memory if isinstance(tensor, FutureTensor) else None
    return memory.future if memory and memory.tensor is None else None


def remote_future(tensor: Any) -> Future | None:
    """The future of a tensor whose value stays on the workers until it is read, if it has not been."""
    return future if (future := _future(tensor)) and future.compute and not future.on_tape else None


def _stand_in(tensor: Tensor) -> Tensor:
    if isinstance(tensor, FutureTensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return tensor


def _deferred(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an operator as a future, if it need not wait. With floats, no value could make arithmetic raise."""
    first: Any = args[0] if args else None
    future = _future(first)
    if torch_internals.accumulates_a_gradient() and any(map(remote_future, args)):  # A `.grad` is an ordinary tensor.
        return None
    with torch_internals.unhandled():
        if remote_future(first) and func is torch.ops.aten.view.default and list(args[1]) == list(first.shape):
            return FutureTensor.of(first, first.memory)
        if remote := next(filter(None, map(remote_future, args)), None):
            with enable_reentrant_dispatch():
                if (result := remote.apply(func, args, kwargs)) is not None:
                    return result
        if future and name in (_VIEWS if future.on_tape else _ALIASES) and func is not torch.ops.aten.view.dtype:
            meta = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
            return FutureTensor.of(func(meta, *args[1:], **kwargs), first.memory, first.device)
        if kwargs.get("memory_format") not in (None, torch.preserve_format) or "out" in kwargs:
            return None
        if future and future.compute and (name == "_to_copy" or (name == "clone" and future.on_tape)):
            probe = func(torch.empty(0, dtype=first.dtype, device=first.device), **kwargs)
            like = torch.empty(first.shape, dtype=probe.dtype, device="meta")
            return FutureTensor.of(like, _applied(func, args, kwargs, future), probe.device)
        tensors = [leaf for leaf in torch_internals.leaves(args) if isinstance(leaf, Tensor)]
        futures = [each for each in map(_future, tensors) if each]
        if name not in _ARITHMETIC or not futures or not all(_is_operand(each, futures[0].tape) for each in tensors):
            return None
        in_place = name.endswith("_")
        if not ((future and first.is_contiguous()) if in_place else any(each.compute for each in futures)):
            return None
        futures[0].tape.isolated &= not any(each.requires_grad and not _future(each) for each in tensors)
        # A run on any values gives the result's type, and raises what the real one would.
        like = func(*map_tensors(_stand_in, args), **kwargs).contiguous()
        if not in_place:
            return FutureTensor.of(like, _applied(func, args, kwargs, futures[0]))
        first.memory.future = _applied(lambda own, *a, **k: func(own.clone(), *a, **k), args, kwargs, futures[0])
        return first


def computed_later(function: Callable[..., Tensor], like: Tensor, *others: Tensor) -> Tensor | None:
    """A future of `function(like, *others)`, which must be a tensor like the first. None if that would save no wait.

    The function gets the values that these small tensors have now, and must not write to them.
    """
    tensors = (like, *others)
    with torch_internals.unhandled():
        futures = [each for each in map(_future, tensors) if each]
        if not any(each.compute for each in futures) or any(each.requires_grad for each in tensors):
            return None
        if not (like.is_contiguous() and all(_is_operand(each, futures[0].tape) for each in tensors)):
            return None
        return FutureTensor.of(like, _applied(function, tensors, {}, futures[0]))


def _is_operand(tensor: Tensor, tape: Tape) -> bool:
    if future := _future(tensor):
        return future.on_tape and future.tape is tape and tensor.is_floating_point()
    return type(tensor) is Tensor and tensor.numel() <= _SMALL


def _applied(func: Any, args: Any, kwargs: dict[str, Any], beside: Future) -> Future:
    """A future for an operator on the values that its operands have now."""
    sources: list[Future] = []

    def operand(tensor: Tensor) -> Tensor:
        if not (future := _future(tensor)):
            return tensor.clone()
        future.shared = True
        sources.append(future)
        return FutureTensor.of(tensor, future)

    def compute() -> Any:
        if errors := [future.value for future in sources if isinstance(future.value, Exception)]:
            return errors[0]
        values = map_tensors(_value, operands)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return func(*values, **kwargs).contiguous()

    operands = map_tensors(operand, args)
    return Future(beside.tape, compute, (lambda: True) if beside.on_tape else None)


def _value(tensor: Tensor) -> Tensor:
    """Wait for a tensor, and give its value, which must only be read."""
    if future := _future(tensor):
        with torch_internals.unhandled():
            return future.get().as_strided(tensor.shape, tensor.stride())
    return _with_memory(tensor)


def _with_memory(tensor: Tensor) -> Tensor:
    """Wait for a tensor, give it real memory, and return an ordinary tensor in that."""
    if not isinstance(tensor, FutureTensor):
        return tensor
    with torch.inference_mode(False), torch_internals.unhandled():
        if memory := tensor.memory:
            with memory.future.tape.lock:
                if memory.tensor is None:
                    value = memory.future.get()
                    memory.tensor = value.clone() if memory.future.shared else value
                tensor.memory, tensor.has_no_values = None, False
                _DATA.__set__(tensor, memory.tensor.as_strided(tensor.shape, tensor.stride()))
        return torch_internals.undispatched(tensor)


def ordinary(tensor: Tensor) -> Tensor:
    """Wait for a future tensor, and give an ordinary view of it. Any other is given as it is."""
    if not isinstance(tensor, FutureTensor):
        return tensor
    _with_memory(tensor)
    return tensor.view_as(tensor)


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Do what `tensor.copy_(value)` does. Between two like tensors on a worker, nothing travels."""
    future = remote_future(value)
    if future and remote_future(tensor) and (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
        future.shared, tensor.memory.future = True, future  # type: ignore[attr-defined]
    else:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(value)


def _copied(tensor: Tensor) -> Tensor:
    _value(tensor)
    return tensor.clone()


def _leaf(tensor: Tensor) -> Tensor:
    return _value(tensor).detach().requires_grad_(tensor.requires_grad)


def _reading(name: str, prepare: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(prepare(self), name)(*args, **kwargs)


# These read the memory without the dispatcher. `torch.tensor([loss])` switches that off, and then asks for a number.
for _names, _prepare in {
    ("__float__", "__int__", "__index__", "__bool__", "__complex__", "tolist"): _value,
    ("data_ptr", "untyped_storage"): _with_memory,
    ("numpy", "storage", "__array__", "__dlpack__"): ordinary,
    ("__format__",): _copied,
    ("__reduce_ex__",): _leaf,
}.items():
    for _name in _names:
        setattr(FutureTensor, _name, _reading(_name, _prepare))
