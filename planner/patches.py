"""The registry of all changes that planner makes to torch, to Python and to other libraries.

A patch is in force from the call that makes it until its `undo()`, or the end of its `with` block:

    def load(plain, file, **options):
        return plain(file, **options | {"map_location": "cpu"})

    with patches.wrap(torch, "load", load, "launch", "The GPU's memory belongs to a worker."):
        ...

Patches on one attribute can be undone in any order, and what others have put there meanwhile stays.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any, Literal

Scope = Literal["thread", "pipeline", "launch", "tensors", "worker"]
"""How long a patch lasts:

- `thread`: for one `with` block, such as a capture. Other threads do not see a function that is wrapped so.
- `pipeline`: while a pipeline is open.
- `launch`: while a script runs under `planner launch`.
- `tensors`: while a tensor lives that needs it, which may be after its pipeline has closed.
- `worker`: while a worker's process lives.
"""

_ABSENT: Any = object()
_active: list[Patch] = []
_stacks: dict[tuple[int, str], list[_AttributePatch]] = {}
"""The patches on each attribute, lowest first, by the owner's id and the name."""
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(eq=False)
class Patch:
    """One change: what it changes, for how long and why."""

    target: str
    scope: Scope
    reason: str
    _restore: Callable[[], object] | None

    def undo(self) -> None:
        """Take the change back, unless that has been done."""
        with _lock:
            if restore := self._restore:
                self._restore = None
                _active.remove(self)
                restore()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


class _AttributePatch(Patch):
    """A patch that puts a value in an attribute of a module, a class or an instance."""

    def __init__(self, owner: Any, name: str, scope: Scope, reason: str) -> None:
        super().__init__(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}", scope, reason, self._put_back)
        self.owner, self.name = owner, name
        self.value, self.previous = _ABSENT, vars(owner).get(name, _ABSENT)
        self.plain: Any = getattr(owner, name, None)
        """What a wrapper calls."""

    def install(self, value: Any) -> Patch:
        setattr(self.owner, self.name, value)
        self.value = value
        _active.append(self)
        _stacks.setdefault((id(self.owner), self.name), []).append(self)
        return self

    def _put_back(self) -> None:
        stack = _stacks[id(self.owner), self.name]
        stack.pop(place := stack.index(self))
        above = stack[place] if place < len(stack) else None
        if not stack:
            del _stacks[id(self.owner), self.name]
        if above and above.previous is self.value:
            above.previous, above.plain = self.previous, self.plain
        elif vars(self.owner).get(self.name, _ABSENT) is not self.value:
            pass  # Somebody else's patch is on top. A wrapper that it calls now only passes the call on.
        elif self.previous is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.previous)


def active() -> list[Patch]:
    """The patches that are in force, oldest first."""
    return list(_active)


def register(target: str, undo: Callable[[], object], scope: Scope, reason: str) -> Patch:
    """Record a change that has just been made in another way, such as a global hook, and that `undo` takes back."""
    _active.append(patch := Patch(target, scope, reason, undo))
    return patch


def replace(owner: Any, name: str, value: Any, scope: Scope, reason: str) -> Patch:
    """Set an attribute, which need not exist yet. All threads see the value. For a function, use `wrap`."""
    with _lock:
        return _AttributePatch(owner, name, scope, reason).install(value)


def wrap(owner: Any, name: str, around: Callable[..., Any], scope: Scope, reason: str) -> Patch:
    """Have a call of a function or a method be `around(plain, *args, **kwargs)`. A method's `args` begin with `self`.

    A reference to the wrapper that outlives the patch, as after `from torch import load`, calls the plain function.
    """
    thread = threading.get_ident() if scope == "thread" else None

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if patch._restore and (thread is None or thread == threading.get_ident()):
            return around(patch.plain, *args, **kwargs)
        return patch.plain(*args, **kwargs)

    with _lock:
        patch, found = _AttributePatch(owner, name, scope, reason), inspect.getattr_static(owner, name, None)
        if isinstance(owner, type) and isinstance(found, (classmethod, staticmethod)):
            patch.plain = found.__func__
            return patch.install(type(found)(functools.wraps(patch.plain)(wrapper)))
        return patch.install(functools.wraps(getattr(owner, name))(wrapper))


def together(patches: Iterable[AbstractContextManager[Any]]) -> ExitStack:
    """One context for several patches. If making one fails, those that a generator made before it are undone."""
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        return stack.pop_all()


def after_import(name: str, make: Callable[[Any], Iterable[AbstractContextManager[Any]]], scope: Scope) -> ExitStack:
    """Make the patches of `make(module)` as soon as the script has imported a module. Closing the result undoes all.

    Importing the library here would come before the environment variables that the script sets for it.
    """
    stack = ExitStack()

    def patch(module: Any) -> None:
        stack.enter_context(together(make(module)))

    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder := _Finder(name, patch))
        reason = f"{name} is to be patched when it is imported."
        stack.enter_context(register("sys.meta_path", lambda: sys.meta_path.remove(finder), scope, reason))
    return stack


class _Finder:
    """Leaves the finding of a module to the other finders, and calls `then` once the module has run."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._finding = name, then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    self._then(module)

            loader.exec_module = exec_module
        return spec


class Shared:
    """Patches that several owners need: made for the first `Hold`, and undone after the last.

    It decorates a generator of patches. Calling the result gives a hold.
    """

    def __init__(self, make: Callable[[], Iterable[AbstractContextManager[Any]]]) -> None:
        self._make, self._holds, self._made = make, 0, ExitStack()

    def __call__(self) -> Hold:
        with _lock:
            self._holds += 1
            hold = Hold(self)
            if self._holds == 1:
                self._made = together(self._make())
            return hold

    def _release(self) -> None:
        with _lock:
            self._holds -= 1
            if not self._holds:
                self._made.close()


class Hold:
    """Keeps `Shared` patches in force until it is released, its `with` block ends, or it is dropped with its owner."""

    def __init__(self, shared: Shared) -> None:
        self._shared: Shared | None = shared

    def release(self, *_: object) -> None:
        """Give up the hold, unless that has been done."""
        shared, self._shared = self._shared, None
        if shared:
            shared._release()

    def __enter__(self) -> Hold:
        return self

    def __reduce__(self) -> Any:
        return bool, ()  # A copy of its owner's attributes holds nothing.

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.release()

    __exit__ = release
