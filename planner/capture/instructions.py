"""Compares the bytecode instructions that an export and a plain run of a forward execute.

Code can tell that it is traced in ways that nobody can answer for it, such as `type(x) is torch.Tensor`. What it then
does otherwise need not show in the values of a few rows.
"""

from __future__ import annotations

import dis
import functools
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from planner.capture.handovers import HandoverLog
from planner.capture.source import LIBRARIES
from planner.program.known_libraries import is_known_library

Instructions = dict[CodeType, set[int]]
"""For each function, the offsets of the instructions that it has executed."""
_WITHOUT_TENSORS = frozenset({"numpy", "sympy", *sys.stdlib_module_names})
_ACCESSORS = ("__getattr__", "__getattribute__", "__setattr__")
"""An export calls these for its own ends too."""


@contextmanager
def noting_instructions(executed: Instructions, log: HandoverLog, *, spares_known: bool = False) -> Iterator[None]:
    """Note what the user's code executes in the block, and the modules of packages that are not known libraries.

    With `spares_known`, this thread's profile hook is on only while some function runs that is not a known library's.
    """
    trusted: dict[int, CodeType] = {}
    profile, outermost = sys.getprofile(), list[FrameType]()

    def leave(frame: FrameType, event: str, _: Any) -> Any:
        if event == "return" and outermost and frame is outermost[0]:
            outermost.clear()
            sys.setprofile(None)
        return leave

    def step(frame: FrameType, event: str, result: Any) -> Any:
        if event == "opcode":
            executed[frame.f_code].add(frame.f_lasti)
            log.step(frame.f_lasti)
        elif event == "return":
            log.leave(result)
            leave(frame, event, result)
        return step

    def enter(frame: FrameType, *_: Any) -> Any:
        log.called(frame)
        if id(code := frame.f_code) in trusted:
            return None
        module, installed = str(frame.f_globals.get("__name__")), code.co_filename.startswith(LIBRARIES)
        if is_known_library(module) or (installed and module.partition(".")[0] in _WITHOUT_TENSORS):
            trusted[id(code)] = code
            return None
        if starts := spares_known and not outermost:
            outermost.append(frame)
            sys.setprofile(profile)
        caller = frame.f_back
        if caller and caller.f_trace is not step:
            of_a_module = code.co_name == "forward" or caller.f_globals.get("__name__") == nn.Module.__module__
            if code.co_name in _ACCESSORS or (installed and not of_a_module):
                frame.f_trace_lines &= not starts
                return leave if starts else None
        executed.setdefault(code, set())
        log.enter(frame)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = step, False, True
        return step

    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame has asked beforehand.
    before = sys.gettrace()
    sys.settrace(enter)
    if spares_known:
        sys.setprofile(None)
    try:
        yield
    finally:
        sys.settrace(before)
        if spares_known:
            sys.setprofile(profile)


class UnwatchedOperators(TorchFunctionMode):
    """Runs torch's functions without this thread's hooks on calls and instructions, which would slow an export."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hooks = _swap_hooks(None, None)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            _swap_hooks(*hooks)


class Unhooked:
    """Enters and leaves a context of planner's own without those hooks. The block within it has them."""

    def __init__(self, context: AbstractContextManager[Any]) -> None:
        self._context = context

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        hooks = _swap_hooks(None, None)
        try:
            return method(*args)
        finally:
            _swap_hooks(*hooks)

    def __enter__(self) -> Any:
        return self._call(self._context.__enter__)

    def __exit__(self, *error: Any) -> Any:
        return self._call(self._context.__exit__, *error)


def _swap_hooks(profile: Any, trace: Any) -> tuple[Any, Any]:
    before = sys.getprofile(), sys.gettrace()
    sys.settrace(trace)
    sys.setprofile(profile)
    return before


@functools.lru_cache(maxsize=1024)
def has_handler(code: CodeType) -> bool:
    """Whether a function may catch an error. A `with` block counts only for `contextlib.suppress`."""
    counts = Counter(step.opname for step in dis.get_instructions(code))
    tries = counts["SETUP_FINALLY"] or counts["PUSH_EXC_INFO"] > counts["WITH_EXCEPT_START"]
    return bool(tries) or "suppress" in code.co_names


def first_divergence(one: Instructions, other: Instructions) -> str | None:
    """The line at which a function that both runs have called first executes otherwise in one."""
    for code, offsets in one.items():
        if code in other and (apart := offsets ^ other[code]):
            lines = (line for _, end, line in code.co_lines() if line and end > min(apart))
            number = next(lines, code.co_firstlineno)
            return f"{code.co_filename}:{number}: {linecache.getline(code.co_filename, number).strip()}"
    return None
