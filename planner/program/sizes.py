"""Arithmetic on the sizes of a call's inputs, as data.

An expression is a number, the name of a symbol, or a list of a function's name and its arguments.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Expression = Any

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "CeilDiv": lambda a, b: -(-a // b),
    "ToFloat": float,
    "TruncToFloat": lambda a: float(math.trunc(a)),
    "Identity": lambda a: a,
    "Where": lambda condition, a, b: a if condition else b,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "OpaqueUnaryFn_log": math.log,
    "OpaqueUnaryFn_log2": math.log2,
    "OpaqueUnaryFn_exp": math.exp,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    **dict.fromkeys(("RoundToInt", "RoundDecimal"), round),
    "TruncToInt": math.trunc,
}
"""The functions of sizes, under the names that sympy and torch give them."""
_INFIX = {"Add": "+", "Mul": "*"}


def evaluate(expression: Expression, symbols: Mapping[str, int]) -> Any:
    """The value of an expression under these symbols."""
    if isinstance(expression, str):
        return symbols[expression]
    if isinstance(expression, (list, tuple)):
        return FUNCTIONS[expression[0]](*(evaluate(item, symbols) for item in expression[1:]))
    return expression


def evaluator(expressions: Iterable[Expression]) -> Callable[[Mapping[str, int]], tuple[Any, ...]]:
    """A function that does what `evaluate` does for each of these, many times as fast."""
    known: dict[str, Any] = {"__builtins__": {}}

    def named(value: Any) -> str:
        """Nothing of an expression becomes code but its structure."""
        name = f"k{len(known)}"
        known[name] = value
        return name

    def code(expression: Expression) -> str:
        if not isinstance(expression, (list, tuple)):
            return f"s[{named(expression)}]" if isinstance(expression, str) else named(expression)
        name, arguments = expression[0], [code(item) for item in expression[1:]]
        if name in _INFIX and len(arguments) > 1:
            return f"({_INFIX[name].join(arguments)})"
        return f"{named(FUNCTIONS[name])}({', '.join(arguments)})"

    return eval(f"lambda s: ({''.join(f'{code(each)}, ' for each in expressions)})", known)


def holds(condition: Expression, symbols: Mapping[str, int]) -> bool:
    """Whether a condition is true. One that cannot be computed is not."""
    try:
        return bool(evaluate(condition, symbols))
    except (ArithmeticError, ValueError):
        return False


def symbols_in(expression: Expression) -> set[str]:
    """The symbols that an expression mentions."""
    if isinstance(expression, str):
        return {expression}
    if isinstance(expression, (list, tuple)):
        return set().union(*(symbols_in(item) for item in expression[1:]))
    return set()
