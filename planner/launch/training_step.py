"""Runs a module's `training_step` as a call of the module, so that all the children that it calls are pipelined.

A captured function's Python runs once. So this is done only for a step that visibly does nothing but compute.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torch import nn

from planner.launch.choice import MOST, size

_STATEMENTS = (ast.FunctionDef, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.For, ast.Return)
_READS_OR_STEPS = {"item", "tolist", "numpy", "backward", "forward"}


@functools.cache
def _names_read(step: Callable[..., Any]) -> set[str] | None:
    """The variables that a step reads. None if it branches, stores, logs, reads values or calls the module itself."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(step))).body[0]
    except (OSError, SyntaxError, TypeError):
        return None
    if not isinstance(function, ast.FunctionDef) or function.decorator_list or not function.args.args:
        return None
    for node in ast.walk(function):
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) | ast.IfExp():
                return None
            case ast.Attribute(attr=name) if name in _READS_OR_STEPS:
                return None
            case ast.Call(func=ast.Name(id=name)) if name in (function.args.args[0].arg, "float", "int", "super"):
                return None
            case ast.stmt() if not isinstance(node, _STATEMENTS):
                return None
    return {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}


def only_computes(step: Callable[..., Any]) -> bool:
    """Whether a step visibly does nothing but compute."""
    return _names_read(step) is not None


def runs_whole(module: nn.Module, step: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether a step can be captured as one call, and no child is large enough to stand for the module."""
    if (read := _names_read(step)) is None or max(map(_called_size, module.children()), default=0) >= MOST * size(
        module
    ):
        return False
    # A library's base class, such as Lightning's, has properties that change where no check can see it.
    bases = [base for base in type(module).__mro__ if not base.__module__.startswith(("torch.", "builtins", "abc"))]
    if any(isinstance(value, property) for base in bases for value in vars(base).values()):
        return False
    given = inspect.signature(step).bind(module, *args, **kwargs).arguments
    return not any(isinstance(value, (int, float)) for name, value in given.items() if name in read)


def _called_size(child: nn.Module) -> int:
    return 0 if type(child).forward is nn.Module.forward else size(child)


def run_forward_or_step(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stand in front of a module's forward, and run a step in its place when `call_step` hands over one."""
    step = kwargs.pop("training_step", None)
    return forward(*args, **kwargs) if step is None else step(module, *args, **kwargs)


def call_step(module: nn.Module, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a step through the module's forward. As an argument, the function is watched with all that it reads."""
    call, read = inspect.signature(step).bind(module, *args, **kwargs), _names_read(step) or set()
    for name, value in call.arguments.items():
        if isinstance(value, int) and name not in read:  # The batch's index would mean a capture at every call.
            call.arguments[name] = 0
    return module.forward(*call.args[1:], **call.kwargs, training_step=step)
