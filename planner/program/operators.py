"""The operators that a program may name."""

from __future__ import annotations

import functools
import importlib
import math
import operator
from typing import Any, Callable

import torch

from planner.errors import ConfigError
from planner.program import backports, head, stacking, torch_internals
from planner.program.graph import Node

MayImport = Callable[[str], bool]

PYTHON: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "pos", "and_", "or_")
    },
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_float": float,
    "sym_int": int,
    **head.OPERATORS,
    **backports.OPERATORS,
    **stacking.OPERATORS,
}
"""Arithmetic on sizes that depend on the data, the unpacking of an operator's several results, a loss in parts, and
the stacks of merged calls."""

IMPORT_REMEDY = "Install the driver's version on the worker, and start it with `--allow-import {}`."

_DENIED = frozenset({"from_file", "save", "load", "_print", "set", "set_", "set_data", "_reshape_alias"})
_ATEN: dict[str, Callable[..., Any]] = {}
"""torch's own operators that have been found to be allowed, by name."""


def anything(module: str) -> bool:
    """The `MayImport` that allows every module."""
    return True


def import_allowed(module: str, may_import: MayImport, purpose: str) -> Any:
    """Import a module if that is allowed, or raise `ConfigError` about `purpose`."""
    remedy = IMPORT_REMEDY.format(module.partition(".")[0])
    if not may_import(module):
        raise ConfigError(f"{purpose} comes from {module}, which the worker may not import. {remedy}")
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise ConfigError(f"{purpose} comes from {module}, which fails to import ({error}). {remedy}") from None


def registering_module(namespace: str, name: str) -> str:
    """The module whose import defines an operator from outside torch."""
    return torch_internals.custom_operator_module(f"{namespace}::{name}") or namespace


def resolve(node: Node, may_import: MayImport = anything) -> Callable[..., Any]:
    """The function behind a node. Of `aten`, only tensor kernels count: TorchScript's built-ins, such as `save`,
    share that namespace."""
    if (known := _ATEN.get(node.op)) is not None:
        return known
    namespace, name, *overload = node.op.split(".")
    refusal = ConfigError(f"The operator {node.op} is not allowed in a program. Leave it out of the model's forward.")
    if namespace == "python":
        if name not in PYTHON:
            raise refusal
        return PYTHON[name]
    if namespace != "aten":
        if node.package is None:
            raise refusal
        import_allowed(node.package, may_import, f"The operator {node.op}")
        if not may_import(registering_module(namespace, name)):
            raise refusal
    try:
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload[0])
        schema = torch_internals.schema(op)
    except (AttributeError, IndexError, RuntimeError, AssertionError):
        raise ConfigError(
            f"torch {torch.__version__} has no operator {node.op}. Upgrade torch on this machine."
        ) from None
    if name in _DENIED or "Storage" in str(schema) or not torch_internals.has_kernel(op):
        raise refusal
    if namespace == "aten":
        _ATEN[node.op] = op
    return op


@functools.lru_cache(maxsize=4096)
def _parameters(op: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of an operator's arguments, and their defaults."""
    items = torch_internals.schema(op).arguments
    return [item.name for item in items], {item.name: item.default_value for item in items if item.has_default_value()}


def named_arguments(node: Node) -> dict[str, Any]:
    """A node's arguments under the names of its schema, defaults included."""
    if node.op.startswith("python.") or node.function:
        return {}
    names, defaults = _parameters(resolve(node))
    return {**defaults, **dict(zip(names, node.args)), **node.kwargs}


def normalises_over_batch(node: Node) -> bool:
    """Whether a node is a BatchNorm in training mode."""
    return "batch_norm" in base_name(node) and bool(named_arguments(node).get("training"))


def takes_batch_statistics(node: Node) -> bool:
    """Whether a node normalises over the batch, or moves running statistics by it as InstanceNorm can."""
    named = named_arguments(node) if base_name(node) == "instance_norm" else {}
    return normalises_over_batch(node) or bool(named.get("use_input_stats") and named.get("running_mean"))


def is_pointwise(node: Node) -> bool:
    """Whether each element of a node's value follows from the elements in the same place."""
    return not node.function and torch.Tag.pointwise in getattr(resolve(node), "tags", ())


def with_argument(node: Node, name: str, value: Any) -> Node:
    """Copy a node with another value for the argument of this name."""
    position = [item.name for item in torch_internals.schema(resolve(node)).arguments].index(name)
    if position < len(node.args):
        return node.replace(args=(*node.args[:position], value, *node.args[position + 1 :]))
    return node.replace(kwargs={**node.kwargs, name: value})


def base_name(node: Node) -> str:
    """An operator's name without namespace and overload: `linear` for `aten.linear.default`."""
    return node.op.split(".")[1]
