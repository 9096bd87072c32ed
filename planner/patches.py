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
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Literal

Scope = Literal["thread", "pipeline", "launch", "tensors"]
"""How long a patch lasts:

- `thread`: for one `with` block, such as a capture. Other threads do not see a function that is wrapped so.
- `pipeline`: while a pipeline is open.
- `launch`: while a script runs under `planner launch`.
- `tensors`: while a tensor lives that needs it, which may be after its pipeline has closed.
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

    __exit__ = __del__ = release
