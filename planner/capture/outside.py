"""Finds the calls by which a forward reaches beyond Python's objects: to a file, the clock or compiled code.

They would happen only in the capture. So each call of a built-in function is refused, unless it is known to depend on
its arguments alone.
"""

from __future__ import annotations

import builtins
import functools
import gc
import io
import itertools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import BuiltinFunctionType, CodeType, FrameType, MethodType
from typing import Any, NoReturn

from torch import nn

from planner import patches
from planner.capture.source import LIBRARIES
from planner.errors import CaptureError
from planner.program.known_libraries import is_known_library
from planner.program.torch_internals import OPERATORS_MODULE, compiled_namespace

_PURE = frozenset(
    {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "heapq", "bisect", "struct"}
    | {"re", "sre", "string", "codecs", "unicodedata", "json", "ast", "opcode", "typing", "types", "abc", "weakref"}
    | {"decimal", "statistics", "datetime", "hashlib", "blake2", "zlib", "binascii", "array", "pickle", "stat", "gc"}
    | {"sys", "thread", "contextvars", "warnings", "torch", "numpy", "scipy", "optree", "pydantic_core"}
)
"""The compiled modules whose functions read and change only what they are given, or what a snapshot follows."""
_EXCEPTIONS = frozenset(
    {"builtins.print", "builtins.input", "builtins.breakpoint", "torch.from_file", "torch.cuda_memoryStats"}
    | {
        "datetime.now",
        "datetime.utcnow",
        "datetime.today",
        "numpy.fromfile",
        "numpy.tofile",
        "numpy.load_from_filelike",
    }
    | {"posix.fspath", "posix.getpid", "posix.path_normpath", "posix.cpu_count"}
)
"""The functions that are unlike the rest of their module."""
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
_UNHEARD = ("cython_function_or_method", "fused_cython_function", "nb_func", "nb_method")
_CTYPES = ("CDLL", "CFuncPtr")
_ATTRIBUTE_DEPTH, _TABLE_ENTRIES = 3, 64


def refuse_outside(what: str, line: str) -> NoReturn:
    """Raise for a use of something that no capture can follow."""
    raise CaptureError(
        f"The code at {line} uses `{what}`, which reaches beyond Python's objects, and would do so only when the model "
        "is captured. Do that in the training loop, and pass the result to the model or keep it in an attribute."
    )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")


def _keeps_house(module: str) -> bool:
    return _package(module) in _HOUSEKEEPING and module not in _TORCHS_FILES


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
            imports = any("importlib" in _package(each) for each in outer)
            return None if imports or (OPERATORS_MODULE in outer and is_known_library(module)) else frame
    return None


def _line(frame: FrameType) -> str:
    [summary] = traceback.extract_stack(frame, 1)
    return f"{summary.filename}:{summary.lineno}: {summary.line}"


@functools.lru_cache(maxsize=4096)
def _defining_module(cls: type, name: str) -> str:
    """The module of the compiled class from which a class has a method."""
    own = (base for base in cls.__mro__ if hasattr(vars(base).get(name), "__objclass__"))
    owner = next(own, next((base for base in cls.__mro__ if name in vars(base)), cls))
    return "builtins" if owner in (io.StringIO, io.BytesIO) or name == "__new__" else owner.__module__


def compiled_package(function: Any) -> str:
    """The package, without a leading underscore, that defines a built-in function or method."""
    if isinstance(module := function.__module__, str):
        return _package(module)
    cls = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
    known = hasattr(cls, function.__name__) and (cls is not function.__self__ or not hasattr(type, function.__name__))
    return _package(_defining_module(cls, function.__name__)) if known else "builtins"


def is_pure(function: Any) -> bool:
    """Whether a built-in function depends on its arguments alone, and changes nothing else."""
    package = compiled_package(function)
    return (package in _PURE) != (f"{package}.{function.__name__.lstrip('_')}" in _EXCEPTIONS)


def is_extension(function: Any) -> bool:
    """Whether a built-in function is another package's than Python's own, torch or NumPy."""
    package = compiled_package(function)
    return package not in _PURE and sys.stdlib_module_names.isdisjoint((package, f"_{package}"))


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
    vouched = _named_as_pure()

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
        is_vouched = package in vouched or _package(_module(frame)) in vouched or is_known_library(package)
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
                    for package in _unheard_packages(frame) - _PURE:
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


def _unheard_packages(frame: FrameType) -> set[str]:
    """The packages of the Cython, nanobind and ctypes functions that a function names. No hook hears of their calls."""
    names, scope = set(frame.f_code.co_names), frame.f_globals
    latest = [*frame.f_locals.values(), *(table.get(name) for table in (scope, sys.modules) for name in names)]
    named: dict[int, Any] = {}
    for _ in range(_ATTRIBUTE_DEPTH + 1):
        new = {id(each): each for each in latest if id(each) not in named}
        named |= new
        latest = [member for each in new.values() for member in _members(each, names)]
    packages = {_package(str(each.__module__)) for each in named.values() if type(each).__name__ in _UNHEARD}
    bound = [each.func for each in named.values() if type(each) is functools.partial]  # It calls from C.
    packages |= {compiled_package(each) for each in bound if type(each) is BuiltinFunctionType and is_extension(each)}
    foreign = any(base.__name__ in _CTYPES for cls in set(map(type, named.values())) for base in cls.__mro__)
    return packages | {"ctypes"} if foreign else packages


def _members(value: Any, names: set[str]) -> list[Any]:
    """What code with these names may reach from a value in one step. None of the value's own code runs."""
    cls = type(value)
    if cls in (dict, list, tuple):
        return list(itertools.islice(value.values() if cls is dict else value, _TABLE_ENTRIES))
    if cls is functools.partial:
        return [value.func]
    if cls in (MethodType, staticmethod):
        return [value.__func__]
    tables = [vars(base) for base in (value if issubclass(cls, type) else cls).__mro__]
    with suppress(AttributeError, TypeError):
        tables.append(object.__getattribute__(value, "__dict__"))
    return [table[name] for table in tables for name in names if name in table]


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
        while _package(_module(frame)) == "logging" or _module(frame) == patches.__name__:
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
