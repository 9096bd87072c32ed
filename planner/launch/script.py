"""Runs a script in this process, as `python script.py` would."""

from __future__ import annotations

import builtins
import random
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from planner.frontend.integrations import hub_kernels
from planner.frontend.refusals import shorten, without

_PACKAGE = Path(__file__).parents[1]
_INTERRUPTED = 130


def seed_all(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch. A seed that the script sets takes over."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def run_as_main(script: str, arguments: Sequence[str], say: Callable[[str], None]) -> int:
    """Run a script, show its uncaught exception, and return its exit status.

    It remains `__main__` afterwards, for its threads and exit handlers.
    """
    file = Path(script).absolute()
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(file))
    vars(main).update(__file__=str(file), __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = main, [script, *arguments]
    sys.path[: not getattr(sys.flags, "safe_path", False)] = [str(file.resolve().parent)]
    if str(_PACKAGE.parent) not in sys.path:  # Under `python -m planner` in a clone, local workers need it.
        sys.path.append(str(_PACKAGE.parent))
    try:
        with hub_kernels.prevent_swaps():
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(main))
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
