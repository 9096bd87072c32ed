"""Watches the Python state that a capture freezes: attributes, configs, hooks, and what the user's code refers to."""

from __future__ import annotations

import builtins
import dis
import functools
import gc
import logging
import operator
import os
import sys
import types
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from planner.capture import opaque
from planner.capture.identities import IdentityWatch
from planner.capture.outside import refuse_outside
from planner.capture.places import SIMPLE, Place, PlaceWatch, same_value
from planner.capture.quantized import unwatched_tensors
from planner.capture.reads import Reads
from planner.capture.slots import ABSENT, StateSlot
from planner.capture.source import LIBRARIES
from planner.capture.torch_globals import TorchGlobals
from planner.errors import CaptureError
from planner.program import torch_internals
from planner.program.compare import condensed

_PLAIN_DATA = (list, dict, deque, set, tuple, torch.Tensor, np.ndarray)
_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_SIMPLEST = frozenset({bool, int, float, str, type(None)})
_VIEWS: tuple[type, ...] = (
    weakref.ref,
    types.MappingProxyType,
    *(type(view({})) for view in (dict.keys, dict.values, dict.items)),
)
_NOT_THE_USERS = (*LIBRARIES, f"{Path(__file__).parents[1]}{os.sep}")
_WHOLE_DEPTH = 4
"""The depth to which all attributes are followed. Below it, only the attributes that the code mentions are followed."""
_MAX_COPIED_ELEMENTS = 2**24
"""A larger tensor or array is compared by a checksum."""
_MACHINERY = frozenset({"torch", "planner", "numpy", "sympy", *sys.stdlib_module_names})
"""The packages whose globals are not followed, apart from those that the model's code names."""
_INTERNAL = frozenset(vars(nn.Module())) - {"training"}
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that a function uses; and every name that it could look up as an attribute."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    used = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    named = frozenset([*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))])
    return used.union(*(own for own, _ in inner)), named.union(*(own for _, own in inner))


@functools.lru_cache(maxsize=1024)
def _imports(code: types.CodeType) -> frozenset[str]:
    """The Python modules that a function imports as it runs."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
    return frozenset(names | {name.partition(".")[0] for name in names})


def _package(owner: Any) -> str:
    return str(owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__).partition(".")[0]


def _is_users(owner: Any) -> bool:
    """Whether a class or a Python module comes from outside the installed libraries."""
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
    file = vars(module).get("__file__") if module else None
    return not file.startswith(LIBRARIES) if file else module is None or module.__name__ == "__main__"


def _is_simple(value: Any) -> bool:
    """`isinstance` would ask a module for its `__class__` once for each class, and a capture hears of every lookup."""
    return not issubclass(type(value), nn.Module) and isinstance(value, SIMPLE)


def _is_skipped(value: Any) -> bool:
    return issubclass(type(value), (logging.Logger, Unwatched, opaque.Tripwire)) or _is_simple(value)


def _table(holder: Any) -> Mapping[str, Any]:
    return vars(holder) if isinstance(holder, type) else holder


def _slot_names(cls: type) -> list[str]:
    own = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base) and _package(base) not in _MACHINERY)
    return [name for name, member in chain.from_iterable(own) if isinstance(member, types.MemberDescriptorType)]


class StateSnapshot:
    """The state of a model at one moment. The values of its own parameters and buffers are not part of it.

    From each module it follows attributes, and the user's functions with the globals that they read. So it does with
    the libraries' functions that `reads` has seen run. Of classes, Python modules and distant objects it takes only
    the names that one of those functions mentions.
    """

    def __init__(
        self,
        model: nn.Module,
        others: Mapping[str, Any],
        reads: Reads,
        carried: Collection[StateSlot] = (),
        *,
        only_read: bool = False,
    ) -> None:
        """A capture freezes no `carried` slot. `only_read` leaves out the attributes that nothing has looked at."""
        self._model, self._reads = model, reads if only_read else None
        self._carried: dict[int, set[Any]] = {}
        for slot in carried:
            self._carried.setdefault(id(slot.holder), set()).add(slot.key)
        self._stand_ins: dict[int, tuple[torch.Tensor, Any]] = {}
        self._places: list[Place] = []
        self._found_in: dict[int, tuple[Place, Any]] = {}
        """For each list, deque and dict, the place and the key under which it was found."""
        self._tensors: list[tuple[str, torch.Tensor, int, torch.Tensor | None]] = []
        self._arrays: list[tuple[str, np.ndarray, bytes | int]] = []
        self._readings: list[tuple[str, Callable[[], Any], Any]] = []
        self._caches: list[tuple[str, Any, dict[Any, Any]]] = []
        self._opaque: list[tuple[Place, Any]] = []
        self._unstoppable: list[str] = []
        """The iterators and random generators that are in no slot, such as a function's defaults."""
        self._globals, self._identities = TorchGlobals(_MACHINERY), IdentityWatch()
        self._parameters = dict(model.named_parameters())
        self._trainable = self._trainable_now()
        own = (*self._parameters.values(), *model.buffers(), *unwatched_tensors(model))
        self._seen: dict[int, Any] = {id(item): item for item in own}
        self._mentioned = {"forward", "__call__", "backward", "vjp", "setup_context"}
        self._namespaces: list[tuple[str, Any, set[str], int]] = []
        self._waiting = deque([(type(model).__name__, model, 0), *((label, each, 0) for label, each in others.items())])
        self._walk()
        self._add_libraries(reads.functions)
        self._walk()
        variables = {name for name in reads.variables if name}
        if not self._mentioned.isdisjoint(("environ", "getenv")):
            variables.update(filter(str.isupper, self._mentioned))
        if None in reads.variables:
            self._readings.append(("os.environ", lambda: [*os.environ.items()], [*os.environ.items()]))
        self._places += [Place("os.environ", os.environ, variables)] if variables else []
        self._tables = [_table(holder) for _, holder, _, _ in self._namespaces]
        self._sizes = list(map(len, self._tables))
        if only_read:
            self._globals.note_modules(model)

    def _walk(self) -> None:
        while True:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            for label, holder, taken, depth in self._namespaces:
                if names := (self._mentioned & _table(holder).keys()) - taken:
                    taken |= names
                    self._add(Place(label, holder, names), depth)
            if not self._waiting:
                return

    def _add_libraries(self, functions: Mapping[types.CodeType, dict[str, Any]]) -> None:
        used: dict[int, tuple[dict[str, Any], set[str]]] = {}
        for code, table in functions.items():
            module = str(table.get("__name__"))
            library = module.partition(".")[0] not in _MACHINERY
            if self._reads and (library or module.startswith("torch.nn.")):
                self._globals.note(table, *_names(code))
            if library:
                if not code.co_filename.startswith(_NOT_THE_USERS):
                    self._visit_code(code, table)
                own, named = _names(code)
                used.setdefault(id(table), (table, set()))[1].update(own)
                self._mentioned |= named
        for table, names in used.values():
            self._add(Place(str(table.get("__name__")), table, names), _WHOLE_DEPTH + 1)

    def _add(self, place: Place, depth: int) -> None:
        self._places.append(place)
        place.ignored = self._carried.get(id(place.holder), ())
        if not all(issubclass(cls, SIMPLE) for cls in set(map(type, place.saved.values()))):
            for key in place.saved:
                self._follow(place, key, depth)

    def _follow(self, place: Place, key: Any, depth: int) -> None:
        if not _is_simple(value := place.saved[key]) and key not in place.ignored:
            if opaque.is_opaque(value) and opaque.reader_of(value) is None:
                self._opaque += [(place, key)] if depth <= _WHOLE_DEPTH and not isinstance(place.holder, set) else []
                return
            self._waiting.append((f"{place.label}.{key}".strip("."), value, depth))
            if issubclass(type(value), (list, deque)) or type(value) is dict:
                self._found_in.setdefault(id(value), (place, key))

    def _visit_script(self, label: str, module: torch.jit.ScriptModule) -> None:
        self._add(Place(label, module), 0)
        self._add(Place(label, vars(module), torch_internals.MODULE_HOOKS * (module is not self._model)), 0)
        self._waiting += [(f"{label}.{key}", child, 0) for key, child in module.named_children()]

    def _visit_module(self, label: str, module: nn.Module) -> None:
        own = vars(module)
        self._identities.add_object(label, module)
        self._places.append(place := Place(label, own))
        place.module, place.ignored = module, self._carried.get(id(own), ())
        if self._reads:
            place.unread = functools.partial(self._reads.unread, module)
        for key in torch_internals.MODULE_MEMBERS:
            self._add(Place(label, own[key]), 0)
        for key, value in own.items():
            if (key in _INTERNAL and key not in torch_internals.MODULE_HOOKS) or type(value) in _SIMPLEST:
                continue
            # The wrapped model's own hooks run on the driver, as they always did.
            hooks = key in torch_internals.MODULE_HOOKS and module is not self._model
            # That an object's name was not read is not enough: a library's closure may hold it too.
            untouched = self._reads is not None and self._reads.untouched(value)
            idle = (isinstance(value, _PLAIN_DATA) or untouched) and place.unread(key)
            if hooks or (key not in _INTERNAL and not idle):
                self._follow(place, key, 0)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._waiting.append(("", vars(function).get("__wrapped__"), 0))
        code = function.__code__
        if not code.co_filename.startswith(_NOT_THE_USERS):
            self._identities.add_function(function)
            self._visit_code(code, function.__globals__)
            self._namespaces.append((function.__name__, vars(function), set(), 0))
            self._waiting.append((function.__name__, (function.__defaults__, function.__kwdefaults__), 0))
            for place in map(Place, code.co_freevars, function.__closure__ or ()):
                self._add(place, 0)

    def _visit_code(self, code: types.CodeType, table: dict[str, Any]) -> None:
        """Follow what the user's code reads of its globals, and of the Python modules that it names."""
        if id(code) in self._seen:
            return
        self._seen[id(code)], (used, named) = code, _names(code)
        self._mentioned |= named
        self._add(Place("", table, used), 0)
        imported = {name: sys.modules[name] for name in _imports(code) & sys.modules.keys()}
        self._waiting += [(name, module, 0) for name, module in imported.items()]
        scope = {name: table[name] for name in used & table.keys()} | imported | {"__builtins__": builtins}
        for module in self._globals.modules(scope, scope.keys(), named):
            data = [name for name in named & vars(module).keys() if _is_a_setting(module, name)]
            if data:
                self._add(Place(module.__name__, vars(module), data), 0)
            if self._reads:
                self._globals.note_all(module, named)

    def _visit_cache(self, label: str, function: Any, depth: int) -> None:
        self._caches.append((label, function, results := opaque.cached_results(function)))
        self._waiting += [(f"{label}()", each, depth) for each in results.values() if depth <= _WHOLE_DEPTH]
        self._waiting.append((label, function.__wrapped__, depth))

    def _visit_tensor(self, label: str, tensor: torch.Tensor) -> None:
        if not tensor.is_inference():
            self._tensors.append((label, tensor, torch_internals.version(tensor), _fingerprint(tensor, copy=True)))

    def _visit(self, label: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or _is_skipped(value):
            return
        self._seen[id(value)] = value
        if (cls := type(value)) in _CONTAINERS:  # These two cases only spare the commonest values the tests below.
            self._add(Place(label, value), depth + 1)
        elif issubclass(cls, nn.Module) and not issubclass(cls, (torch.jit.ScriptModule, *_PLAIN_DATA)):
            self._visit_module(label, value)
        elif type(value) is opaque.CACHED:
            self._visit_cache(label, value, depth)
        elif type(value) in _VIEWS:
            inner = [value()] if callable(value) else gc.get_referents(value)
            self._waiting += [(label, each, depth + 1) for each in inner]
        elif isinstance(value, torch.Tensor):
            self._visit_tensor(label, value)
        elif isinstance(value, np.ndarray):
            mapped = isinstance(value, np.memmap) and value.mode == "r"
            self._arrays += [] if mapped else [(label, value, _array_fingerprint(value))]
        elif isinstance(value, (type, types.ModuleType)):
            self._waiting += [(label, base, 0) for base in value.__mro__[1:]] if isinstance(value, type) else []
            if _package(value) not in _MACHINERY:
                holder = value if isinstance(value, type) else vars(value)
                self._namespaces.append((value.__name__, holder, set(), 0 if _is_users(value) else _WHOLE_DEPTH + 1))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod, property)):
            self._waiting += [(label, getattr(value, name, None), depth) for name in ("__self__", "__func__", "fget")]
        elif isinstance(value, types.BuiltinMethodType):  # As `history.append` is.
            self._waiting.append((label, value.__self__, depth))
        elif isinstance(value, functools.partial):
            self._waiting += [(label, each, depth) for each in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, tuple):
            self._waiting += [(f"{label}.{index}", item, depth + 1) for index, item in enumerate(value)]
        elif isinstance(value, (dict, list, deque, set)):
            self._add(Place(label, value), depth + 1)
        elif isinstance(value, torch.jit.ScriptModule):
            self._visit_script(label, value)
        elif isinstance(value, nn.Module):
            self._visit_module(label, value)
        elif not torch_internals.is_operator(value):  # Its attributes are torch's caches.
            self._visit_object(label, value, depth)
        if id(cls) not in self._seen and not issubclass(cls, type):
            self._waiting.append((label, cls, 0))

    def _visit_object(self, label: str, value: Any, depth: int) -> None:
        self._identities.add_object(label, value)
        if read := opaque.reader_of(value):
            self._readings.append((label, read, read()))
            self._waiting.append((label, self._readings[-1][2], depth))
        elif depth <= 2 and opaque.is_opaque(value) and (opaque.draws(value) or isinstance(value, Iterator)):
            self._unstoppable.append(label)
        if names := _slot_names(type(value)):
            self._add(Place(label, value, names), depth + 1)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            if depth <= _WHOLE_DEPTH:
                self._add(Place(label, attributes), depth + 1)
            elif _package(type(value)) not in _MACHINERY or isinstance(value, types.SimpleNamespace):
                self._namespaces.append((label, attributes, set(), depth))

    @functools.cached_property
    def _watch(self) -> PlaceWatch:
        return PlaceWatch(self._places)

    def _trainable_now(self) -> list[bool]:
        with torch_internals.unhandled():
            return list(map(_REQUIRES_GRAD, self._parameters.values()))

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        if (changed := self._watch.change()) is not None:
            return changed
        if (trainable := self._trainable_now()) != self._trainable:
            return f"{next(compress(self._parameters, map(operator.ne, trainable, self._trainable)))}.requires_grad"
        replaced = self._identities.change() or self._new_name()
        return replaced or self._cleared_cache() or self._globals.change() or self.changed_memory()

    def _new_name(self) -> str | None:
        """A name that the code mentions, and that a class, a Python module or a distant object has gained."""
        resized = map(operator.ne, map(len, self._tables), self._sizes)
        for label, holder, taken, _ in compress(self._namespaces, resized):
            if names := (_table(holder).keys() & self._mentioned) - taken:
                return f"{label}.{min(names)}"
        return None

    def _cleared_cache(self) -> str | None:
        for label, function, results in self._caches:
            now = opaque.cached_results(function) if results else {}
            if not all(key in now and same_value(result, now[key]) for key, result in results.items()):
                return f"{label}()"
        return None

    @contextmanager
    def sealed(self) -> Iterator[None]:
        """A context in which a use of an opaque object raises, as does a stand-in that is left in an `lru_cache`.

        It is to end in `restore`.
        """
        for label in self._unstoppable:
            refuse_outside(label, f"the forward of {type(self._model).__name__}")
        uses: list[tuple[str, str]] = []
        for place, key in self._opaque:
            # The standard library's own Python calls built-in functions, which are watched.
            slot, value = place.slot(key), place.saved[key]
            inner = isinstance(key, str) and key and key not in self._mentioned
            if not (inner and _package(type(value)) in sys.stdlib_module_names) or opaque.draws(value):
                slot.put(opaque.Tripwire(slot.label, value, uses))
        try:
            yield
        finally:
            spoilt = [(label, each) for label, each, known in self._caches if _holds_stand_ins(each, known)]
            for _, function in spoilt:
                function.cache_clear()
        for use in uses:  # The forward has caught the error.
            refuse_outside(*use)
        for label, _ in spoilt:
            raise CaptureError(
                f"The model's forward keeps a tensor in the cache of `{label}`, which a capture would compute again at "
                "each call. Keep it in a buffer, or call the model once before `parallelize`."
            )

    def changed_memory(self) -> str | None:
        """The name of a tensor or an array that has been changed in place."""
        for label, tensor, version, before in self._tensors:
            now = _fingerprint(tensor)
            whole = now is not None and tensor.numel() <= _MAX_COPIED_ELEMENTS
            if not whole and torch_internals.version(tensor) != version:
                return label
            if now is not None and before is not None and not _equal(now, before):
                return label
        for label, read, state in self._readings:
            if not same_value(read(), state):
                return label
        return next((label for label, array, data in self._arrays if _array_fingerprint(array) != data), None)

    @contextmanager
    def writes(self) -> Iterator[dict[StateSlot, Any]]:
        """Yields a dict, which then gets the slots that the block has written, each with what it held before."""
        before = [dict(place.contents()) for place in self._places]
        pairs = (
            (now, place.saved.get(key))
            for place, old in zip(self._places, before, strict=True)
            for key, now in old.items()
        )
        self._stand_ins = {
            id(now): (now, real) for now, real in pairs if now is not real and torch_internals.is_fake(now)
        }
        found: dict[StateSlot, Any] = {}
        yield found
        for place, old in zip(self._places, before, strict=True):
            same = (
                same_value if isinstance(place.holder, (torch.jit.ScriptModule, type(os.environ))) else self._unwritten
            )
            found |= {place.slot(key): old.get(key, ABSENT) for key in place.changed(old, same)}

    def _unwritten(self, a: Any, b: Any) -> bool:
        """Whether a slot is as it was. A float that was computed again may be equal by chance."""
        return a is b or (not isinstance(a, float) and same_value(a, b)) or self._refers_alike(a, b)

    def _refers_alike(self, a: Any, b: Any) -> bool:
        """Whether weak references were only made anew for a trace's stand-ins, as an RNN's to its weights are."""
        if type(a) is type(b) is list:
            return len(a) == len(b) and all(map(self._refers_alike, a, b))
        return a is b or (type(a) is type(b) is weakref.ref and a() is not None and self.original(b()) is a())

    def original(self, value: Any) -> Any:
        """The part of the state that an object is, or that it stands for in a trace. None for a new object."""
        return self._stand_ins[id(value)][1] if id(value) in self._stand_ins else self._seen.get(id(value))

    def slot_of(self, sequence: Any) -> StateSlot | None:
        """The slot in which a list, a deque or a dict was found."""
        found = self._found_in.get(id(sequence))
        return found and found[0].slot(found[1])

    def restore(self) -> None:
        """Put back the attributes, the tensors and the arrays that have changed."""
        for place in self._places:
            place.restore()
        for _, tensor, _, copy in self._tensors:
            if copy is not None and tensor.numel() <= _MAX_COPIED_ELEMENTS and not _equal(tensor.detach(), copy):
                tensor.data = copy.clone()
        for _, array, data in self._arrays:
            if isinstance(data, bytes) and not array.dtype.hasobject and array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def _is_a_setting(module: types.ModuleType, name: str) -> bool:
    """Whether a global of torch, NumPy or the standard library is data that a script may have put there."""
    value = vars(module)[name]
    data = isinstance(value, (*SIMPLE, *_PLAIN_DATA, types.SimpleNamespace)) or _is_users(type(value))
    return data and not name.startswith("_") and (module is not sys or name not in ("modules", "path", "stdout"))


def _holds_stand_ins(function: Any, known: Collection[Any]) -> bool:
    new = [result for key, result in opaque.cached_results(function).items() if key not in known]
    return any(map(torch_internals.is_fake, torch_internals.leaves(new)))


def _fingerprint(tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor | None:
    """A tensor's values, or sums of them if it is large. None if only its version can tell of a change."""
    if tensor.layout != torch.strided or tensor.is_meta:
        return None
    if tensor.numel() <= _MAX_COPIED_ELEMENTS:
        return tensor.detach().clone() if copy else tensor.detach()
    return None if getattr(tensor, "has_no_values", False) or torch_internals.inside(tensor) else condensed(tensor)


def _array_fingerprint(array: np.ndarray) -> bytes | int:
    if array.size <= _MAX_COPIED_ELEMENTS or array.dtype.hasobject:
        return array.tobytes()
    return zlib.crc32(np.ascontiguousarray(array).data)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


class Unwatched:
    """Base of the objects that the pipeline itself hangs on a model."""
