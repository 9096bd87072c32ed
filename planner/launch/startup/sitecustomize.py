"""Runs first in each Python process that a launched command starts, since `PYTHONPATH` begins with this folder.

It imports neither torch nor most of planner: that waits until the process has imported torch itself. Any Python
from 3.6 on may run this file.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any, Callable  # noqa: UP035

_HERE = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = ("torch", "accelerate", "bitsandbytes", "diffusers", "safetensors", "transformers", "trl")
"""Those that `launch` patches. None may be half imported by then."""


class _AfterTorch:
    """Calls `then` once torch is imported, and so is the module of a library that has asked for it."""

    def __init__(self, then: Callable[[], object]) -> None:
        self._then: Any = then
        self._busy = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if self._busy or self._then is None or name.partition(".")[0] not in _LIBRARIES:
            return None
        self._busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._busy = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Any, module: Any) -> None:
        nested, self._busy = self._busy, True
        try:
            execute(module)
        finally:
            self._busy = nested
        if not nested and self._then is not None and "torch" in sys.modules:
            then, self._then = self._then, None
            then()


def _tell_at_the_first_step() -> None:
    def tell(*_: object) -> None:
        if not told:
            told.append(True)
            sys.stderr.write(
                "Warning: " + sys.argv[0] + " trains without the cluster, since it runs under another Python, "
                + sys.executable + ". Install planner there, and launch the command with that one.\n"
            )  # fmt: skip

    told: Any = []
    hooks: Any = sys.modules.get("torch.optim.optimizer")
    if hasattr(hooks, "register_optimizer_step_pre_hook"):
        hooks.register_optimizer_step_pre_hook(tell)


def _follow() -> None:
    importlib.import_module("planner.cli.launched").follow_child()


def _join(description: Any) -> Callable[[], object]:
    if description["prefix"] != sys.prefix:
        return _tell_at_the_first_step
    sys.path.insert(0, description["package"])  # The launcher's planner, and no other that is installed.
    try:
        from planner.launch.child import join
    finally:
        del sys.path[0]
    return join(description, _follow)


def _run_the_hidden_one() -> None:
    """Python runs only the first module of this name."""
    spec: Any = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    _run_the_hidden_one()
finally:
    if "PLANNER_LAUNCH" in os.environ:
        sys.meta_path.insert(0, _AfterTorch(_join(json.loads(os.environ["PLANNER_LAUNCH"]))))
