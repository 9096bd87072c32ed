"""Keeps the script's other threads from seeing a tensor change under them."""

from __future__ import annotations

import dis
import functools
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from planner import patches
from planner.capture.on_host import accessor_of
from planner.capture.source import LIBRARIES
from planner.frontend.tensors.host_backed import MUST_WAIT, HostBacked, own_class, recast, shown_device
from planner.program.torch_internals import in_backward, unhandled

_NO_TENSORS = frozenset({"planner", "grpc", *sys.stdlib_module_names})
"""The packages that apply no operator to a parameter, or only under its lock."""
_WAITS = frozenset({"sleep", "wait", "acquire", "select", "poll", "recv", "accept", "read", "readline", "input"})
_POOLS = ("threading", "concurrent.futures.thread")
_HANDLE_OTHERS = ("has_no_values", "own_class", "__tensor_flatten__")
"""The attributes of the classes of tensors that serve a function first, and call it again."""
_SERVES_HOST_BACKED = HostBacked.__torch_function__.__code__


class Position(NamedTuple):
    """The instruction at which a thread was. An operator that it had begun has ended once it is elsewhere."""

    thread: int
    code: CodeType
    instruction: int


@functools.lru_cache(maxsize=256)
def _may_run_an_operator(code: CodeType, line: int) -> bool:
    """False for a line that only calls a function which waits."""
    spans = [range(start, stop) for start, stop, own in code.co_lines() if own == line]
    steps = [step for step in dis.get_instructions(code) if any(step.offset in span for span in spans)]
    calls = sum(step.opname.startswith("CALL") for step in steps)
    return calls != 1 or _WAITS.isdisjoint(step.argval for step in steps if step.opcode in dis.hasname)


def _is_of_torch(value: object) -> bool:
    """Whether it is a tensor, a method of one, or one of torch's modules, classes or functions."""
    if type(value) is ModuleType:
        return value.__name__.partition(".")[0] == "torch"
    if type(value) is BuiltinFunctionType or type(value) is MethodType:
        return str(value.__module__).partition(".")[0] == "torch" or _is_of_torch(value.__self__)
    return any(cls.__module__.partition(".")[0] == "torch" for cls in type(value).__mro__)


def _has_torch_at_hand(frame: FrameType) -> bool:
    """Whether a frame's module knows torch, or it was given a tensor or an operator, as that of a pool may be."""
    own = frame.f_locals
    task = getattr(own.get("self"), "__dict__", {})
    return any(map(_is_of_torch, (*frame.f_globals.values(), *own.values(), *task.values())))


def _may_compute(frame: FrameType) -> bool:
    code = frame.f_code
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _NO_TENSORS:
        return code.co_name == "run" and frame.f_globals.get("__name__") in _POOLS and _has_torch_at_hand(frame)
    is_library = code.co_filename.startswith(LIBRARIES)
    return _may_run_an_operator(code, frame.f_lineno) and (not is_library or _has_torch_at_hand(frame))


def operators_under_way() -> set[Position]:
    """Where other threads are that may be in the middle of an operator."""
    tops = ((thread, top) for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    frames = ((thread, _operators_caller(top)) for thread, top in tops)
    return {Position(thread, frame.f_code, frame.f_lasti) for thread, frame in frames if frame}


def _operators_caller(top: FrameType) -> FrameType | None:
    """The frame of a stack whose operator may be running. That of a host-backed tensor has frames of its own."""
    serving = [frame for frame, _ in traceback.walk_stack(top) if frame.f_code is _SERVES_HOST_BACKED]
    return serving[-1].f_back if serving else top if _may_compute(top) else None


def still_at(positions: set[Position]) -> set[Position]:
    """The positions that their threads have not left."""
    tops = sys._current_frames() if positions else {}
    tops.pop(threading.get_ident(), None)
    stacks = ((thread, frame) for thread, top in tops.items() for frame, _ in traceback.walk_stack(top))
    return positions & {Position(thread, frame.f_code, frame.f_lasti) for thread, frame in stacks}


class Turns:
    """Has other threads than this one, and than those that it starts, take a lock to look into a model."""

    def __init__(self, lock: AbstractContextManager[None]) -> None:
        self._lock, self._own, self._over = lock, {threading.current_thread()}, False
        self._thread = threading.get_ident()
        self._classes: dict[type, Any] = {cls: self._subclass(cls) for cls in (torch.Tensor, nn.Parameter)}

    def _must_wait(self) -> bool:
        return not self._over and threading.current_thread() not in self._own and not in_backward()

    def waiting_class(self, cls: type[torch.Tensor]) -> type[torch.Tensor]:
        """A class for a tensor at whose every function they wait. A library's class, of frozen weights, stays."""
        return self._classes.get(cls, cls)

    @contextmanager
    def taken(self, model: nn.Module, tensors: Collection[torch.Tensor]) -> Iterator[None]:
        """A context, under the lock, in which they wait at the model's modules and at these ordinary tensors."""
        modules, own = set(map(id, model.modules())), self._thread

        def start(plain: Any, thread: threading.Thread) -> None:
            if threading.current_thread() in self._own:
                self._own.add(thread)
            plain(thread)

        def look_up(module: nn.Module, name: str) -> Any:
            if threading.get_ident() != own and id(module) in modules and self._must_wait():
                with self._lock:
                    return object.__getattribute__(module, name)
            return object.__getattribute__(module, name)

        reason = "A capture puts stand-ins in the place of the weights, and its tracer has its own `__getattr__`."
        with (
            patches.wrap(threading.Thread, "start", start, "pipeline", reason),
            patches.replace(nn.Module, "__getattribute__", look_up, "pipeline", reason),
        ):
            try:
                for tensor in tensors:
                    _recast(tensor, self.waiting_class(own_class(tensor)))
                yield
            finally:
                self._over = True
                for tensor in tensors:
                    _recast(tensor, plain_class(tensor))

    def _subclass(self, cls: type) -> type:
        def __torch_function__(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if self._must_wait():
                with self._lock:  # By then it may be a handle, which has properties of its own.
                    if accessor := accessor_of(func):
                        return (getattr if func.__name__ == "__get__" else setattr)(args[0], accessor, *args[1:])
                    return func(*args, **kwargs or {})
            if any(hasattr(each, name) for each in types for name in _HANDLE_OTHERS):
                return NotImplemented
            if func is torch.autograd.grad and not kwargs.get("materialize_grads"):
                # Checkpoints run forwards in it, in which a library's tensors must still serve their functions.
                outputs = [each.view_as(each) if hasattr(each, MUST_WAIT) else each for each in args[0]]
                inputs = [get_gradient_edge(each) if hasattr(each, MUST_WAIT) else each for each in args[1]]
                return func(outputs, inputs, **kwargs)
            with unhandled():
                return func(*args, **kwargs or {})

        members = {"__torch_function__": classmethod(__torch_function__), "__module__": cls.__module__}
        return type(cls.__name__, (cls,), members | {MUST_WAIT: staticmethod(self._must_wait)})


def plain_class(tensor: torch.Tensor) -> Any:
    """The class that a tensor has by itself, also while other threads wait at it."""
    return cls.__base__ if hasattr(cls := own_class(tensor), MUST_WAIT) else cls


def _recast(tensor: torch.Tensor, cls: type[torch.Tensor]) -> None:
    if cls is not own_class(tensor):
        recast(tensor, cls, shown_device(tensor))
