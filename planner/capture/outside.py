"""Finds the calls by which a forward reaches beyond Python's objects: to a file, the clock or compiled code.

They would happen only in the capture. So each call of a built-in function is refused, unless it is known to depend on
its arguments alone.
"""

from __future__ import annotations

import builtins
import gc
import io
import itertools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn

from torch import nn

from planner import patches
from planner.capture.compiled import UnheardCode, compiled_package, is_extension, is_pure, package_of
from planner.capture.source import LIBRARIES
from planner.errors import CaptureError
from planner.program.known_libraries import is_known_library
from planner.program.torch_internals import OPERATORS_MODULE, compiled_namespace

_HOUSEKEEPING = frozenset(
    {"torch", "planner", "sympy", "triton", "importlib", "importlib_metadata", "pkgutil", "platform", "sysconfig"}
    | {"warnings", "py_warnings", "logging", "inspect", "linecache", "traceback", "psutil", "mpmath"}
)
"""The packages that use files and the clock for their own ends, which no value of a forward depends on."""
_TORCHS_FILES = ("torch.serialization", "torch.hub")
_CALL_KERNELS = ("torch.autograd.function", OPERATORS_MODULE)
"""The callers of custom Functions and operators, whose kernels a worker calls too."""
_RUN_THE_MODEL = tuple(f"planner.capture.{name}" for name in ("call", "check", "functions.outputs", "functions.probe"))
_PASSING_ON = frozenset({"numpy", *sys.stdlib_module_names})
_PURE_KERNELS = "PLANNER_PURE_KERNELS"


def refuse_outside(what: str, line: str) -> NoReturn:
    """Raise for a use of something that no capture can follow."""
    raise CaptureError(
        f"The code at {line} uses `{what}`, which reaches beyond Python's objects, and would do so only when the model "
        "is captured. Do that in the training loop, and pass the result to the model or keep it in an attribute."
    )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _keeps_house(module: str) -> bool:
    return package_of(module) in _HOUSEKEEPING and module not in _TORCHS_FILES


def _frames_of_the_forward(innermost: FrameType) -> list[FrameType]:
    """The frames up to that which runs the model, if any does."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(innermost):
        if _module(frame) in _RUN_THE_MODEL:
            return frames
        frames.append(frame)
    return []


def model_frame(innermost: FrameType) -> FrameType | None:
    """The frame of the model's own code for which a call is made. None if it is housekeeping, such as an import,
    or part of a known library's custom operator."""
    frames = [] if _keeps_house(_module(innermost)) else _frames_of_the_forward(innermost)
    for frame in frames:
        if _keeps_house(module := _module(frame)):
            return None
        if module.partition(".")[0] not in _PASSING_ON and module not in _TORCHS_FILES:
            outer = set(map(_module, frames))
            imports = any("importlib" in package_of(each) for each in outer)
            return None if imports or (OPERATORS_MODULE in outer and is_known_library(module)) else frame
    return None


def _line(frame: FrameType) -> str:
    [summary] = traceback.extract_stack(frame, 1)
    return f"{summary.filename}:{summary.lineno}: {summary.line}"


@contextmanager
def profiled(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """A context in which `hook` hears of this thread's calls. No collection runs other code's finalizers meanwhile."""
    before: Any = sys.getprofile()
    collects = gc.isenabled()
    gc.disable()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # It is cProfile's.
            before.enable()
        if collects:
            gc.enable()


@contextmanager
def watching_calls(functions: dict[CodeType, dict[str, Any]] | None = None) -> Iterator[None]:
    """Refuse what the block does beyond Python's objects. `functions` gets those that run, each with its globals.

    Without it this may be the code's first run, in which a known library may set itself up.
    """
    is_first, ran = functions is None, {} if functions is None else functions
    trusted: dict[int, CodeType] = {}  # A code object's hash is computed anew each time.
    found: list[CaptureError] = []
    vouched, unheard = _named_as_pure(), UnheardCode()

    def refuse(how: Callable[[str, str], NoReturn], what: str, own: FrameType) -> None:
        try:
            how(what, _line(own))
        except CaptureError as error:
            found.append(error)
            raise

    def hear_of_kernel(package: str, frame: FrameType) -> None:
        """A backward has no module around it, so what a library's forward has chosen is remembered.

        A package's name also covers a separate extension that it calls, as `flash_attn` does `flash_attn_2_cuda`.
        """
        is_vouched = package in vouched or package_of(_module(frame)) in vouched or is_known_library(package)
        if not is_vouched and (own := _kernel_caller(frame)):
            if is_known_library(_module(own)):
                vouched.add(package)
            else:
                refuse(_refuse_kernel, package, own)

    def hear(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if id(code := frame.f_code) not in trusted and code.co_name != "<module>":
                module = _module(frame)
                passes_on = module.partition(".")[0] in _PASSING_ON
                if not (is_first or passes_on or is_known_library(module)) and model_frame(frame) is frame:
                    for package in unheard.packages(frame):
                        hear_of_kernel(package, frame)
                ran[code] = frame.f_globals
                if _keeps_house(_module(frame)):
                    trusted[id(code)] = code
        elif event == "c_call" and not is_first and _module(frame) == OPERATORS_MODULE:
            if namespace := compiled_namespace(frame):
                hear_of_kernel(namespace, frame)
        elif event == "c_call" and id(frame.f_code) not in trusted:
            reaches_out = _module(frame) in _TORCHS_FILES or not is_pure(function)
            own = model_frame(frame) if reaches_out else None
            if own and not (_is_excused(function, own) or (is_first and is_known_library(_module(own)))):
                if is_extension(function):
                    refuse(_refuse_bare_kernel, compiled_package(function), own)
                refuse(refuse_outside, function.__qualname__, own)
            if own and not is_first and is_extension(function) and not is_known_library(_module(own)):
                hear_of_kernel(compiled_package(function), frame)

    with profiled(hear):
        yield
    for error in found:  # The forward has caught it.
        raise error


def _kernel_caller(innermost: FrameType) -> FrameType | None:
    """The forward of the innermost module, which has chosen a kernel; or else the outermost function that has."""
    frames = itertools.takewhile(lambda f: _module(f) != nn.Module.__module__, _frames_of_the_forward(innermost))
    callers = [frame for frame in frames if not _keeps_house(_module(frame))]
    return callers[-1] if callers else None


def _named_as_pure() -> set[str]:
    return {name.strip() for name in os.environ.get(_PURE_KERNELS, "").split(",")} - {""}


def _setting_with(package: str) -> str:
    """The setting that names one more package as pure."""
    return f"the environment variable {_PURE_KERNELS}={','.join(sorted(_named_as_pure() | {package}))}"


def _refuse_kernel(package: str, line: str) -> NoReturn:
    raise CaptureError(
        f"The code at {line} calls compiled code of `{package}`, which may keep state that no worker would have. If "
        f"its results depend on its arguments alone, set {_setting_with(package)}."
    )


def _refuse_bare_kernel(package: str, line: str) -> NoReturn:
    raise CaptureError(
        f"The code at {line} calls compiled code of `{package}`, which would run only when the model is captured. Do "
        "that in the training loop. Or, if its results depend on its arguments alone, call it in a custom "
        f"`autograd.Function` and set {_setting_with(package)}."
    )


def _is_excused(function: Any, frame: FrameType) -> bool:
    """Whether a call is of a kernel, or draws from the `random` module, which has a check of its own."""
    if not is_extension(function):
        return compiled_package(function) == "random"
    return is_known_library(_module(frame)) or any(_module(f) in _CALL_KERNELS for f in _frames_of_the_forward(frame))


def watching_doors(variables: set[str | None]) -> AbstractContextManager[Any]:
    """A context that stops the commonest side effects before they happen, in every run of the model.

    `variables` gets the names that the model reads of the environment, and None if it reads all. A library may log.
    """

    def caller() -> FrameType | None:
        frame: Any = sys._getframe(3)
        while package_of(_module(frame)) == "logging" or _module(frame) == patches.__name__:
            frame = frame.f_back
        return model_frame(frame)

    def door(plain: Any, *args: Any, **kwargs: Any) -> Any:
        if frame := caller():
            refuse_outside(plain.__name__, _line(frame))
        return plain(*args, **kwargs)

    def log(plain: Any, logger: logging.Logger, level: int) -> bool:
        emits = logger.getEffectiveLevel() <= level and not logger.disabled  # An export switches all logging off.
        if emits and (frame := caller()) and not frame.f_code.co_filename.startswith(LIBRARIES):
            refuse_outside("logging", _line(frame))
        return plain(logger, level)

    def look_up(plain: Any, environment: Any, *key: str) -> Any:
        if environment is os.environ and caller():
            variables.add(key[0] if key else None)
        return plain(environment, *key)

    reason = "What a forward does beyond Python's objects would happen only in its capture."
    doors = [(builtins, "print"), (builtins, "open"), (io, "open"), (os, "system"), (os, "putenv")]
    wrapped: list[tuple[Any, str, Any]] = [(owner, name, door) for owner, name in doors]
    wrapped += [(logging.Logger, "isEnabledFor", log)]
    wrapped += [(type(os.environ), name, look_up) for name in ("__getitem__", "__iter__")]
    return patches.together(patches.wrap(*each, "thread", reason) for each in wrapped)
