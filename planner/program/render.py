"""A graph as Python that a person can read, and run."""

from __future__ import annotations

import keyword
from typing import Any

from planner.program import head
from planner.program.graph import Graph, Node

_HEADER = "import math\nimport operator\n\nimport torch\n\naten = torch.ops.aten\n"
_CUSTOM = """

def custom(device, description):
    # A custom autograd Function: its name, and the module that has it or the operators that it was traced to.
    from planner.program.graph import FUNCTION, Function, Node
    from planner.program.interpret import load_node

    return load_node(Node(name="node", op=FUNCTION, function=Function.model_validate_json(description)), device)
"""
_BUILT_IN = {"sym_max": "max", "sym_min": "min", "sym_not": "operator.not_", "sym_float": "float", "sym_int": "int"}
_RESERVED = frozenset(
    {"math", "operator", "torch", "aten", "device", "max", "min", "float", "int", "complex", "getattr", "custom"}
    | {"planner"}
)


def _variable(name: str) -> str:
    return f"{name}__" if keyword.iskeyword(name) or name in _RESERVED else name


def _argument(argument: Any) -> str:
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(map(_argument, argument))}]"
    if not isinstance(argument, dict):
        return ascii(argument)
    [(kind, value)] = argument.items()
    if kind == "ref":
        return _variable(value)
    if kind == "int":
        return str(int(value, 16))
    if kind in ("float", "complex"):
        return f"{kind}({value!a})"
    return "device" if kind == "device" else f"torch.{value}"


def _function(node: Node) -> str:
    if node.function:
        return f"custom(device, {node.function.model_dump_json(exclude_defaults=True)!a})"
    namespace, name, *overload = node.op.split(".")
    if namespace == "python" and name in head.OPERATORS:
        return f"planner.program.head.{name}"
    if namespace == "python":
        return _BUILT_IN.get(name) or f"{'math' if name in ('ceil', 'floor', 'trunc') else 'operator'}.{name}"
    packet = f"aten.{name}" if namespace == "aten" else f"torch.ops.{namespace}.{name}"
    return f"getattr({packet}, {overload[0]!a})" if keyword.iskeyword(overload[0]) else f"{packet}.{overload[0]}"


def _statement(node: Node) -> list[str]:
    arguments = [*map(_argument, node.args), *(f"{key}={_argument(value)}" for key, value in node.kwargs.items())]
    line = f"{_variable(node.name)} = {_function(node)}({', '.join(arguments)})"
    regions = [] if node.grad else ["torch.no_grad()"]
    if node.autocast is not None:
        regions.append(
            f"torch.autocast(device.type, {'enabled=False' if node.autocast == 'off' else f'torch.{node.autocast}'})"
        )
    return [f"with {', '.join(regions)}:", f"    {line}"] if regions else [line]


def _comment(text: str) -> str:
    """Write a comment. It is escaped, so that a name with a line break in it stays a comment."""
    return f"# {ascii(text)[1:-1]}"


def render_function(name: str, graph: Graph, origins: dict[str, str]) -> str:
    """Write a graph as a Python function. `origins` say where each input comes from."""
    lines = [f"def {name}(", "    *,", "    device,"]
    lines += [f"    {_variable(item)},  {_comment(origins.get(item, ''))}".rstrip("# ") for item in graph.inputs]
    lines.append("):")
    module = None
    for node in graph.nodes:
        if node.module != module:
            module = node.module
            lines.append(f"    {_comment(module or 'the model itself')}")
        lines += [f"    {line}" for line in _statement(node)]
    lines.append(f"    return {{{', '.join(f'{item!a}: {_variable(item)}' for item in graph.outputs)}}}")
    return "\n".join(lines) + "\n"


def render_module(title: str, graphs: dict[str, Graph], origins: dict[str, str]) -> str:
    """Write a Python module with one function for each graph."""
    packages = sorted({node.package for graph in graphs.values() for node in graph.nodes if node.package})
    imports = "".join(f"__import__({package!a})\n" for package in packages)
    if any(_function(node).startswith("planner.") for graph in graphs.values() for node in graph.nodes):
        imports += "import planner.program.head\n"
    imports += _CUSTOM if any(node.function for graph in graphs.values() for node in graph.nodes) else ""
    heading = f"{_comment(title)}\n# A rendering for people. What runs is the JSON file of the same name.\n\n"
    return "\n\n".join([heading + _HEADER + imports, *(render_function(n, g, origins) for n, g in graphs.items())])
