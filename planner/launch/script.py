"""Runs what the user has named, as a shell would: a script or a module in this process, another command as a child."""

from __future__ import annotations

import builtins
import importlib.util
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil
import torch

from planner import patches
from planner.errors import ConfigError
from planner.frontend.refusals import shorten, without
from planner.launch.process_tree import STARTUP, VARIABLE

_PACKAGE = Path(__file__).parents[1]
_INTERRUPTED = 130
_LOOK_AGAIN_S = 1.0
_ISOLATING = frozenset({"-I", "-E", "-S"})


class Target(NamedTuple):
    """What is launched."""

    kind: Literal["script", "module", "command"]
    name: str
    arguments: Sequence[str]


def find_target(name: str, arguments: Sequence[str], *, module: bool) -> Target:
    """Tell what a name means. A console script of this Python is a script like any other."""
    if module:
        return Target("module", name, arguments)
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if (file := name if Path(name).is_file() else shutil.which(name, path=path)) is None:
        raise ConfigError(
            f"There is no file or command {name}. After planner's own flags, name a Python script, a command on the "
            "PATH, or `-m MODULE`."
        )
    with open(file, "rb") as opened:
        first = opened.readline(1024)
    interpreter = Path(os.fsdecode(first[2:]).strip()) if first.startswith(b"#!") else None
    if file != name or os.access(file, os.X_OK):
        ours = interpreter and interpreter.parent == Path(sys.executable).parent and "python" in interpreter.name
        if not (ours or file.endswith(".py")) and (interpreter or b"\0" in first):
            return Target("command", os.path.abspath(file), arguments)
    return Target("script", file, arguments)


def seed_all(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch. A seed that the script sets takes over."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def run_target(target: Target, say: Callable[[str], None]) -> int:
    """Run a target, show its uncaught exception, and return its exit status.

    A script or a module remains `__main__` afterwards, for its threads and exit handlers.
    """
    if target.kind == "command":
        return _run_command([target.name, *target.arguments], say)
    main, is_module = ModuleType("__main__"), target.kind == "module"
    vars(main).update(__builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = main, ["-m" if is_module else target.name, *target.arguments]
    first = Path.cwd() if is_module else Path(target.name).resolve().parent
    sys.path[: not getattr(sys.flags, "safe_path", False)] = [str(first)]
    if str(_PACKAGE.parent) not in sys.path:  # Under `python -m planner` in a clone, local workers need it.
        sys.path.append(str(_PACKAGE.parent))
    try:
        with _watching_isolated_children(say):
            exec((_module_code if is_module else _script_code)(target.name, vars(main)), vars(main))
    except SystemExit as ended:
        if ended.code is None or isinstance(ended.code, int):
            return ended.code or 0
        say(str(ended.code))
        return 1
    except BaseException as error:
        shorten(error).with_traceback(without([_PACKAGE / "launch", _PACKAGE / "patches.py"], error.__traceback__))
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _script_code(name: str, variables: dict[str, Any]) -> CodeType:
    file = Path(name).absolute()
    variables.update(__file__=str(file), __loader__=SourceFileLoader("__main__", str(file)))
    return compile(file.read_bytes(), str(file), "exec", dont_inherit=True)


def _module_code(name: str, variables: dict[str, Any]) -> CodeType:
    """The code of a module, or of a package's `__main__`. Its packages are imported first."""
    spec: Any = None
    try:
        spec = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One of its packages lacks another module.
            raise
    if spec and spec.submodule_search_locations is not None:
        return _module_code(f"{name}.__main__", variables)
    if spec is None or (code := spec.loader.get_code(name)) is None:
        sys.exit(f"Error: There is no module {name}. Give -m a name that `python -m` finds from this folder.")
    variables.update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader, __spec__=spec)
    variables["__package__"], sys.argv[0] = spec.parent, spec.origin
    return code


def _run_command(words: list[str], say: Callable[[str], None]) -> int:
    try:
        process = subprocess.Popen(words)
    except OSError as error:
        raise ConfigError(f"Cannot start {words[0]}: {error.strerror}. Check that it runs without planner.") from None
    _watch_for_strays(process.pid, say)
    interrupted = False
    while process.returncode is None:
        try:
            with suppress(subprocess.TimeoutExpired):  # A signal that another thread takes would not end the wait.
                process.wait(_LOOK_AGAIN_S)
        except KeyboardInterrupt:
            if not _is_in_the_foreground():  # A terminal has sent it to the command too.
                interrupted = True
                process.send_signal(signal.SIGTERM)
    return _INTERRUPTED if interrupted else process.returncode if process.returncode >= 0 else 128 - process.returncode


def _is_in_the_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _watching_isolated_children(say: Callable[[str], None]) -> AbstractContextManager[Any]:
    """A context in which a child that ignores Python's variables is named, should it use torch."""

    def start(plain: Any, process: Any, *args: Any, **kwargs: Any) -> None:
        plain(process, *args, **kwargs)
        if isinstance(words := process.args, (list, tuple)) and _ISOLATING.intersection(words[1:2]):
            _watch_for_strays(process.pid, say)

    return patches.wrap(subprocess.Popen, "__init__", start, "launch", "Such a child trains without the cluster.")


def _watch_for_strays(pid: int, say: Callable[[str], None]) -> None:
    """Start a thread that looks at a child and its descendants for as long as that child runs."""

    def watch() -> None:
        told = set[int]()
        with suppress(psutil.Error):
            child = psutil.Process(pid)
            while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_LOOK_AGAIN_S)
                _tell_of_strays([child, *child.children(recursive=True)], told, say)

    threading.Thread(target=watch, name="planner-stray", daemon=True).start()


def _tell_of_strays(processes: Sequence[psutil.Process], told: set[int], say: Callable[[str], None]) -> None:
    """Name the processes that use torch, and that were started without the variables which launch them."""
    for process in processes:
        with suppress(psutil.Error):
            words, variables = process.cmdline(), process.environ()
            launched = VARIABLE in variables and STARTUP in variables.get("PYTHONPATH", "")
            if "planner-worker" in words or process.ppid() in told:
                told.add(process.pid)
            elif process.pid not in told and (not launched or _ISOLATING.intersection(words[1:2])):
                files = process.memory_maps() if psutil.LINUX else ()
                if any("libtorch" in each.path for each in files):
                    told.add(process.pid)
                    say(
                        f"Warning: `{shlex.join(words)}` uses torch without the cluster. Start it without -I, -E and "
                        "-S, and with planner's variables: write `PYTHONPATH=$PYTHONPATH:DIR` to add a folder."
                    )
