"""Watches the Python state that a capture freezes: attributes, configs, hooks, and what the user's code refers to."""

from __future__ import annotations

import dis
import enum
import functools
import logging
import operator
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from planner.capture.quantized import unwatched_tensors
from planner.capture.reads import Reads
from planner.program import torch_internals

_SIMPLE = (bool, int, float, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_PLAIN_DATA = (list, dict, deque, set, tuple, torch.Tensor, np.ndarray)
LIBRARIES = (*map(sysconfig.get_path, ("purelib", "stdlib")), str(Path(torch.__file__).parents[1]), "<frozen")
_MAX_DEPTH = 4
_MAX_ITEMS = 10_000
_MAX_COMPARED_ELEMENTS = 2**24
_INTERNAL = frozenset(vars(nn.Module())) - {"training"}
_MISSING = object()


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, (tuple, list)):  # `save_pretrained` puts an equal list in the config.
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, functools.partial):
        return _same((a.func, a.args, *a.keywords.items()), (b.func, b.args, *b.keywords.items()))
    return isinstance(a, _SIMPLE) and a == b


def _frozen(value: Any) -> Any:
    """TorchScript gives a new copy of a list or a dict at each reading, so they are compared as tuples."""
    if isinstance(value, (list, tuple, dict)):
        return tuple(map(_frozen, value.items() if isinstance(value, dict) else value))
    return value


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that a function uses; and every name that it could look up as an attribute."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    used = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    named = frozenset([*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))])
    return used.union(*(own for own, _ in inner)), named.union(*(own for _, own in inner))


def _is_users(owner: Any) -> bool:
    """Whether a class or a Python module comes from outside the installed libraries."""
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
    file = vars(module).get("__file__") if module else None
    return not file.startswith(LIBRARIES) if file else module is None or module.__name__ == "__main__"


class _Place:
    """A dict, a list, a set, a closure's cell, or some names of a class or a Python module, with what it held."""

    __slots__ = ("holder", "ignored", "keys", "label", "saved", "unread")

    def __init__(
        self, label: str, holder: Any, keys: Collection[str] | None = None, ignored: Collection[str] = ()
    ) -> None:
        self.label, self.holder, self.keys, self.ignored = label, holder, keys, ignored
        self.saved = dict(self._contents())
        self.unread: Callable[[Any], bool] = lambda key: False

    @property
    def is_whole_dict(self) -> bool:
        return type(self.holder) in (dict, OrderedDict) and self.keys is None and not self.ignored

    def _contents(self) -> dict[Any, Any]:
        if self.keys is not None:
            table = self.holder if isinstance(self.holder, dict) else vars(self.holder)
            return {key: table[key] for key in self.keys if key in table}
        if isinstance(self.holder, torch.jit.ScriptModule):
            return {key: _frozen(value) for key, value in torch_internals.script_attributes(self.holder).items()}
        if isinstance(self.holder, set):
            return dict.fromkeys(self.holder)
        if isinstance(self.holder, types.CellType):
            try:
                return {"": self.holder.cell_contents}
            except ValueError:
                return {}
        return self.holder if isinstance(self.holder, dict) else dict(enumerate(self.holder))

    def change(self) -> str | None:
        now, saved = self._contents(), self.saved
        for key, value in saved.items():
            current = now.get(key, _MISSING)
            if current is not value and not _same(current, value) and not self._excuses(key):
                return f"{self.label}.{key}".strip(".")
        added = (key for key in now.keys() - saved.keys() if not self._excuses(key))
        return next((f"{self.label}.{key}".strip(".") for key in added), None)

    def _excuses(self, key: Any) -> bool:
        return key in self.ignored or self.unread(key)

    def restore(self) -> None:
        """Put back the very objects that it held. Export leaves equal copies of lists, which no alias follows."""
        if isinstance(self.holder, torch.jit.ScriptModule):
            return
        now = self._contents()
        if len(now) == len(self.saved) and all(now.get(key, _MISSING) is value for key, value in self.saved.items()):
            return
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = self.saved.get("")
        elif isinstance(self.holder, dict):
            for key in [key for key in self._contents() if key not in self.saved]:
                del self.holder[key]
            self.holder.update(self.saved)
        elif self.keys is not None:
            for key, value in self.saved.items():
                setattr(self.holder, key, value)
        else:
            self.holder.clear()
            self.holder.update(self.saved) if isinstance(self.holder, set) else self.holder.extend(self.saved.values())


class StateSnapshot:
    """The state of a model at one moment. The values of its own parameters and buffers are not part of it.

    From each module it follows attributes, and the user's functions with the globals that they read. Of classes and
    Python modules it takes only the names that one of those functions mentions. With `reads`, it leaves out the plain
    attributes that the forward has not looked at.
    """

    def __init__(
        self,
        model: nn.Module,
        others: Mapping[str, Any],
        reads: Reads | None = None,
        carried: Collection[tuple[nn.Module, str]] = (),
    ) -> None:
        """`carried` are attributes that the capture does not freeze."""
        self._model, self._reads, self._carried = model, reads, carried
        self._places: list[_Place] = []
        self._tensors: list[tuple[str, torch.Tensor, int, torch.Tensor | None]] = []
        self._arrays: list[tuple[str, np.ndarray, bytes]] = []
        self._trainable = [(name, p, p.requires_grad) for name, p in model.named_parameters()]
        self._seen = {id(item): item for item in (*model.parameters(), *model.buffers(), *unwatched_tensors(model))}
        self._mentioned = {"forward", "__call__", "backward", "vjp", "setup_context"}
        self._namespaces: list[tuple[Any, set[str]]] = []
        self._visit(type(model).__name__, model, 0)
        for label, value in others.items():
            self._visit(label, value, 0)
        while pending := [entry for entry in self._namespaces if vars(entry[0]).keys() & self._mentioned - entry[1]]:
            for owner, taken in pending:
                names = (vars(owner).keys() & self._mentioned) - taken
                taken |= names
                self._add(_Place(owner.__name__, owner, names), 0)
        self._dicts = [place for place in self._places if place.is_whole_dict]
        self._others = [place for place in self._places if not place.is_whole_dict]
        self._held = _flat([place.saved for place in self._dicts])

    def _add(self, place: _Place, depth: int) -> None:
        self._places.append(place)
        for key, item in place.saved.items():
            self._visit(f"{place.label}.{key}".strip("."), item, depth)

    def _visit_script(self, label: str, module: torch.jit.ScriptModule) -> None:
        self._add(_Place(label, module), 0)
        self._add(_Place(label, vars(module), torch_internals.MODULE_HOOKS * (module is not self._model)), 0)
        for key, child in module.named_children():
            self._visit(f"{label}.{key}", child, 0)

    def _visit_module(self, label: str, module: nn.Module) -> None:
        own, derived = vars(module), {name for owner, name in self._carried if owner is module}
        derived.update(torch_internals.derived_attributes(module))
        self._places.append(place := _Place(label, own, ignored=derived))
        if self._reads:
            place.unread = functools.partial(self._reads.unread, module)
        for key in torch_internals.MODULE_MEMBERS:
            self._add(_Place(label, own[key]), 0)
        for key, value in own.items():
            # The wrapped model's own hooks run on the driver, as they always did.
            hooks = key in torch_internals.MODULE_HOOKS and module is not self._model
            # That an object's name was not read is not enough: a library's closure may hold it too.
            untouched = self._reads is not None and self._reads.untouched(value)
            idle = (isinstance(value, _PLAIN_DATA) or untouched) and place.unread(key)
            if hooks or (key not in _INTERNAL and key not in derived and not idle):
                self._visit(f"{label}.{key}", value, 0)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._visit("", vars(function).get("__wrapped__"), 0)
        code = function.__code__
        if not code.co_filename.startswith(LIBRARIES):
            used, named = _names(code)
            self._mentioned |= named
            self._add(_Place("", function.__globals__, used), 0)
            self._visit(function.__name__, function.__defaults__, 0)
            for place in map(_Place, code.co_freevars, function.__closure__ or ()):
                self._add(place, 0)

    def _visit(self, label: str, value: Any, depth: int) -> None:
        if isinstance(value, (*_SIMPLE, logging.Logger, Unwatched)) or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if not value.is_inference():
                small = value.numel() <= _MAX_COMPARED_ELEMENTS and value.layout == torch.strided and not value.is_meta
                copy = value.detach().clone() if small else None
                self._tensors.append((label, value, torch_internals.version(value), copy))
        elif isinstance(value, np.ndarray):
            self._arrays += [(label, value, value.tobytes())] if value.size <= _MAX_COMPARED_ELEMENTS else []
        elif isinstance(value, (type, types.ModuleType)):
            for owner in value.__mro__[1:] if isinstance(value, type) else ():
                self._visit(label, owner, 0)
            self._namespaces += [(value, set())] if _is_users(value) else []
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod, property)):
            self._visit(
                label, tuple(getattr(value, name, None) for name in ("__self__", "__func__", "fget")), depth - 1
            )
        elif isinstance(value, functools.partial):
            self._visit(label, (value.func, *value.args, *value.keywords.values()), depth - 1)
        elif isinstance(value, tuple):
            for index, item in enumerate(value[:_MAX_ITEMS]):
                self._visit(f"{label}.{index}", item, depth + 1)
        elif isinstance(value, (dict, list, deque, set)):
            if len(value) <= _MAX_ITEMS:
                self._add(_Place(label, value), depth + 1)
        elif isinstance(value, torch.jit.ScriptModule):
            self._visit_script(label, value)
        elif isinstance(value, nn.Module):
            self._visit_module(label, value)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._add(_Place(label, vars(value)), depth + 1)
        if not isinstance(value, type):
            self._visit(label, type(value), 0)

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        # Every call asks, so the thousands of dicts are first compared all at once.
        lengths, items = _flat([place.holder for place in self._dicts])
        untouched = lengths == self._held[0] and all(map(operator.is_, items, self._held[1]))
        for place in self._others if untouched else self._places:
            if (changed := place.change()) is not None:
                return changed
        with torch_internals.unhandled():
            for name, parameter, trainable in self._trainable:
                if parameter.requires_grad != trainable:
                    return f"{name}.requires_grad"
        for label, tensor, version, copy in self._tensors:
            if torch_internals.version(tensor) != version if copy is None else not _equal(tensor.detach(), copy):
                return label
        return next((label for label, array, data in self._arrays if array.tobytes() != data), None)

    def restore(self) -> None:
        """Put back the attributes and the tensors that have changed."""
        for place in self._places:
            place.restore()
        for _, tensor, _, copy in self._tensors:
            if copy is not None and not _equal(tensor.detach(), copy):
                tensor.data = copy.clone()


def _flat(dicts: list[dict[Any, Any]]) -> tuple[list[int], list[Any]]:
    filled = list(filter(None, dicts))
    return list(map(len, dicts)), [*chain.from_iterable(filled), *chain.from_iterable(d.values() for d in filled)]


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


class Unwatched:
    """Base of the objects that the pipeline itself hangs on a model."""
