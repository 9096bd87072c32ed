"""Compares what the user's code hands to torch and to libraries in an export and in a plain run.

Code can compute otherwise for a trace without any branch, as `x * (type(x) is torch.Tensor)` does. It then makes
another call, or passes another number or tensor. A tensor is known by the instruction that made it, so the comparison
does not depend on the values of the rows that are tried.
"""

from __future__ import annotations

import functools
import inspect
import linecache
import math
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from planner.program.torch_internals import FUNCTION_MODULES, is_fake, leaves

_PASSING_ON = ("torch.overrides", "torch.functional", "torch.nn.functional", *FUNCTION_MODULES)
_UNLIKE = re.compile(r"planner\.|sympy|weakref|torch\.(_|fx|export|utils\.(_|weak|checkpoint)|nn\.modules\.module$)")
"""The modules that only one of the runs calls, or that are called back when an object goes."""
_BACKWARDS = ("backward", "vjp")
_BY_A_LIBRARY = "by a library"
"""Marks a tensor in whose place a plain run may have None: a mask that hides nothing is made only for an export."""


@dataclass
class _Place:
    """Where a running function of the user's is. Equal keys stand for the same moment in both runs."""

    frame: FrameType
    base: int
    listens: bool
    offset: int = -1
    visits: Counter[int] = field(default_factory=Counter)

    @property
    def key(self) -> int:
        return hash((self.base, self.offset, self.visits[self.offset]))


@dataclass
class Handovers:
    """The calls of one run."""

    sizes: list[Any] = field(default_factory=list)
    """Those of the inputs, as numbers or as expressions."""
    calls: dict[int, tuple[str, int, dict[Any, list[Any]]]] = field(default_factory=dict)
    """For each moment: the file, the line, and what each callee was given."""

    def first_difference(self, traced: Handovers) -> str | None:
        """The first line at which this plain run hands over something else than the export did."""
        sizes = {symbol: sympy.Integer(size) for symbol, size in zip(traced.sizes, self.sizes, strict=True)}
        binding = {symbol: size for symbol, size in sizes.items() if isinstance(symbol, sympy.Symbol)}
        evaluate = functools.cache(lambda expression: expression.xreplace(binding))
        for key, (file, line, own) in self.calls.items():
            other = traced.calls[key][2] if key in traced.calls else {}
            replaced = own.keys() - other.keys() and other.keys() - own.keys()
            pairs = (pair for name in own.keys() & other.keys() for pair in zip(own[name], other[name], strict=False))
            if replaced or not all(_agree(*pair, evaluate) for pair in pairs):
                return f"{file}:{line}: {linecache.getline(file, line).strip()}"
        return None


def _agree(plain: Any, traced: Any, evaluate: Callable[[Any], Any]) -> bool:
    """Whether two descriptions may be of one value. `...` stands for what cannot be told."""
    if isinstance(traced, sympy.Basic):
        value = evaluate(traced)
        if not value.free_symbols:  # torch 2.9 leaves the truth value in `size + False`.
            value = value.xreplace({sympy.true: sympy.S.One, sympy.false: sympy.S.Zero})
        traced = float(value) if value.is_Number else ...
    if plain is ... or traced is ...:
        return True
    if plain is None or traced is None:
        return plain is traced or (isinstance(traced, frozenset) and _BY_A_LIBRARY in traced)
    if isinstance(plain, (int, float)) and isinstance(traced, (int, float)):
        return math.isclose(plain, traced) or repr(plain) == repr(traced)
    if type(plain) is not type(traced):  # A stand-in has made a tensor of a number, say.
        return True
    if isinstance(plain, frozenset):
        return bool(plain & traced - {_BY_A_LIBRARY})
    if isinstance(plain, weakref.ref):
        return plain() is None or traced() is None or plain() is traced()
    if isinstance(plain, list):
        return len(plain) == len(traced) and all(_agree(*pair, evaluate) for pair in zip(plain, traced, strict=True))
    return plain == traced


class HandoverLog(TorchFunctionMode):
    """Fills `Handovers` from a trace function's events. As a mode, it is on only while the user's code runs."""

    def __init__(self, found: Handovers, model: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._found, self._places = found, list[_Place]()
        self._labels: dict[int, tuple[weakref.ref[Any], frozenset[Any]]] = {}
        self._entries: Counter[tuple[int, int]] = Counter()
        self._contexts: dict[int, tuple[Any, int]] = {}
        """The `ctx` of each Function, with the base of its forward. A trace runs the backward at another moment."""
        self._named = [
            *model.named_modules(remove_duplicate=False),
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
            *enumerate(inputs),
        ]
        found.sizes[:] = [self._described(size) for tensor in inputs for size in tensor.shape]
        found.calls.clear()

    def _label(self, value: Any, *labels: Any) -> None:
        """An operator may return its argument in one run and a copy in the other, so a value can have several."""
        self._labels[id(value)] = weakref.ref(value), self._labels_of(value).union(labels)

    def _labels_of(self, value: Any) -> frozenset[Any]:
        held, labels = self._labels.get(id(value), (None, frozenset()))
        return labels if held and held() is value else frozenset()

    def _described(self, value: Any, depth: int = 0) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, float, torch.dtype):
            return value
        if cls is str:
            return value if value.isidentifier() else ...  # A message may name a size.
        if cls in (torch.SymInt, torch.SymFloat, torch.SymBool):
            return value.node.expr
        if labels := self._labels_of(value):
            return labels
        if issubclass(cls, torch.Tensor):
            return ... if is_fake(value) else weakref.ref(value)
        if depth < 4 and cls in (tuple, list, dict, slice, torch.Size):
            items = (value.start, value.stop, value.step) if cls is slice else value.values() if cls is dict else value
            return [self._described(item, depth + 1) for item in items]
        return ...

    def _note(self, callee: Any, described: Any) -> None:
        frame, key = self._places[-1].frame, self._places[-1].key
        _, _, calls = self._found.calls.setdefault(key, (frame.f_code.co_filename, frame.f_lineno, {}))
        calls.setdefault(callee, []).append(described)

    def called(self, frame: FrameType) -> None:
        """Note a Python function that the user's code calls, itself or as a module's forward."""
        code, place = frame.f_code, self._places[-1] if self._places else None
        if not (place and (frame.f_back is place.frame or code.co_name == "forward")):
            return
        if code.co_name.startswith("__") or _UNLIKE.match(_module(frame)):
            return
        if code.co_name != "forward":
            self._note(id(code), ... if code.co_flags & inspect.CO_GENERATOR else self._described(_arguments(frame)))
        elif place.key not in self._found.calls or "forward" not in self._found.calls[place.key][2]:
            self._note("forward", self._described(_arguments(frame)))

    def enter(self, frame: FrameType) -> None:
        """Note that a function of the user's begins."""
        while self._named:
            name, value = self._named.pop()
            self._label(value, name)
        code = frame.f_code
        self._entries[origin := (self._places[-1].key if self._places else 0, id(code))] += 1
        base = hash((origin, self._entries[origin]))
        if code.co_argcount and code.co_name in ("forward", "setup_context", *_BACKWARDS):
            context = frame.f_locals[code.co_varnames[0]]
            if code.co_name in _BACKWARDS:
                base = hash((self._contexts.get(id(context), (None, base))[1], id(code)))
            elif not torch.is_tensor(context):
                self._contexts[id(context)] = context, base
        listens = (not self._places or code.co_name in _BACKWARDS) and _is_balanced(code)
        self._places.append(_Place(frame, base, listens))
        if listens:
            self.__enter__()

    def step(self, offset: int) -> None:
        """Note the instruction that the innermost of those functions is about to execute."""
        place = self._places[-1]
        place.offset = offset
        place.visits[offset] += 1

    def leave(self, result: Any) -> None:
        """Note that this function returns."""
        self._note("return", self._described(result))
        if self._places.pop().listens:
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: Any = sys._getframe(1)
        while _module(frame) in _PASSING_ON:
            frame = frame.f_back
        name, place = getattr(func, "__name__", ""), self._places[-1]
        given = self._described([args, kwargs or {}]) if frame is place.frame else None
        result = func(*args, **(kwargs or {}))
        ours = getattr(func, "namespace", "") == "planner" or _module(frame).startswith("planner.")
        made = [] if ours else [each for each in leaves(result) if torch.is_tensor(each)]
        if given is not None and (made or name == "__setitem__"):
            self._note(name, given)
        for number, tensor in enumerate(made):
            self._label(tensor, *([(place.key, number)] if given else [place.key, _BY_A_LIBRARY]))
        return result


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _arguments(frame: FrameType) -> list[Any]:
    code, values = frame.f_code, frame.f_locals
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return [values.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]]


def _is_balanced(code: CodeType) -> bool:
    """Whether a function leaves torch's stack of modes as it found it."""
    return not code.co_flags & inspect.CO_GENERATOR and code.co_name not in ("__enter__", "__exit__")
