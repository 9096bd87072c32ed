"""Keeps a script from changing the files that exist, for `--verify`. It changes copies, and sees those in their place.

Python's own functions are redirected, and the savers of torch, safetensors and sqlite3, which open files in compiled
code. Any other way through Python to change such a file is refused by an audit hook.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import io
import os
import shutil
import sqlite3
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import safetensors.torch
import torch

from planner import patches
from planner.spec.folders import cache_folder

_REASON = "--verify must leave the files that exist as they are."
_WRITES = os.O_WRONLY | os.O_RDWR
_stat, _open = os.stat, io.open


def _named(path: Any) -> bool:
    return isinstance(path, (str, bytes, os.PathLike))


class Shield:
    """Gives each file that the script did not make a stand-in, once the script changes it."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._active = scratch, False
        self._stand_ins: dict[str, str] = {}
        """The temporary copies, by the real path. One that does not exist stands for a file or a folder that was
        removed."""
        self._made: set[str] = set()

    def _real(self, path: Any) -> str:
        return os.fsdecode(os.path.realpath(path))

    def _is_kept(self, real: str) -> bool:
        """Whether it is a file from before the script."""
        try:
            regular = stat.S_ISREG(_stat(real).st_mode)
        except (OSError, ValueError):
            return False
        own = real in self._made or any(str(parent) in self._made for parent in Path(real).parents)
        return regular and not own and not real.startswith(("/proc/", "/sys/", "/dev/shm/sem.", "/dev/shm/torch_"))

    def _is_own_link(self, path: Any) -> bool:
        return os.path.islink(path) and os.path.abspath(path) in self._made

    def _to_read(self, path: Any) -> Any:
        return self._stand_ins.get(self._real(path), path) if self._stand_ins and _named(path) else path

    def _to_write(self, path: Any, *, anew: bool = False) -> Any:
        """Where a write goes. If the file is written `anew`, its content is not copied."""
        if not _named(path):
            return path
        if (real := self._real(path)) not in self._stand_ins:
            if not self._is_kept(real):
                self._made |= set() if os.path.exists(real) else {real}
                return path
            stand_in = str(self._scratch / uuid.uuid4().hex)
            with _open(real, "rb") as old, _open(stand_in, "wb") as new:
                shutil.copyfileobj(io.BytesIO() if anew else old, new)
            self._stand_ins[real] = stand_in
        return self._stand_ins[real]

    def _open_file(self, plain: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # One that is given comes through `os.open`.
            file = self._to_write(file, anew="w" in mode) if set(mode) & set("wax+") else self._to_read(file)
        return plain(file, mode, *args, **kwargs)

    def _open_descriptor(self, plain: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if kwargs.get("dir_fd") is None:
            path = self._to_write(path, anew=bool(flags & os.O_TRUNC)) if flags & _WRITES else self._to_read(path)
        return plain(path, flags, *args, **kwargs)

    def _remove(self, plain: Callable[..., None], path: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or self._is_own_link(path):
            plain(path, **kwargs)
        elif not os.path.islink(path):
            plain(self._to_write(path, anew=True) if os.path.exists(path) else self._to_read(path))

    def _link(self, plain: Callable[..., None], source: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """A link that exists stays as it is, since the script has only seemed to remove it."""
        if not os.path.islink(path):
            plain(source, path, *args, **kwargs)
            self._made.add(os.path.abspath(path))

    def _remove_tree(self, plain: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
        if not any(os.path.islink(each) or self._is_kept(self._real(each)) for each in files):
            return plain(path, *args, **kwargs)
        for file in filter(os.path.exists, files):
            os.remove(file)
        for folder, _, _ in list(os.walk(path)):
            self._stand_ins[self._real(folder)] = str(self._scratch / uuid.uuid4().hex)
        return None

    def _make_folder(self, plain: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        real = self._real(path)
        if os.path.isdir(path) or self._stand_ins.pop(real, None) is None:
            plain(path, *args, **kwargs)
            self._made.add(real)

    def _rename(self, plain: Callable[..., None], source: Any, target: Any, **kwargs: Any) -> None:
        old, new = self._real(source), self._real(target)
        if os.path.islink(source) and (os.path.islink(target) or not os.path.lexists(target)):
            os.remove(target) if os.path.islink(target) else None
            os.symlink(os.readlink(source), target)
            os.remove(source)
        elif os.path.isdir(source) and (old not in self._made or new in self._stand_ins):
            shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
            shutil.rmtree(source)
        elif any(each in self._stand_ins or self._is_kept(each) for each in (old, new)):
            with open(source, "rb") as one, open(target, "wb") as other:
                shutil.copyfileobj(one, other)
            os.remove(source)
        else:
            plain(source, target, **kwargs)
            self._made.add(new)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._active or event not in ("open", "os.remove", "os.rename", "os.truncate"):
            return
        paths = arguments[:2] if event == "os.rename" else arguments[:1]
        relative_to_a_folder = event in ("os.remove", "os.rename") and arguments[len(paths)] not in (-1, None)
        if (event == "open" and not arguments[2] & _WRITES) or relative_to_a_folder:
            return
        if event == "os.remove" and self._is_own_link(paths[0]):
            return
        for path in filter(_named, paths):
            if self._is_kept(self._real(path)):
                raise PermissionError(
                    f"The script would change {os.fsdecode(path)}, in a way that --verify cannot redirect. Verify in a "
                    "folder without that file."
                )
            self._made |= set() if os.path.exists(path) else {self._real(path)}

    @contextmanager
    def protecting(self) -> Iterator[None]:
        """Keep the block from changing what exists now."""

        def reading(plain: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
            return plain(path if kwargs.get("dir_fd") is not None else self._to_read(path), *args, **kwargs)

        def changing(plain: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
            return plain(self._to_write(path), *args, **kwargs)

        def saving(plain: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
            named = {name: self._to_write(kwargs[name], anew=True) for name in kwargs.keys() & {"f", "filename"}}
            return plain(value, *(self._to_write(path, anew=True) for path in args[:1]), *args[1:], **kwargs | named)

        def connecting(plain: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(database, str) and database.startswith("file:"):
                uri = urlsplit(database)
                if (path := self._to_write(unquote(uri.path))) != unquote(uri.path):
                    return plain(f"file:{quote(path)}?{uri.query}", *args, **kwargs)
                return plain(database, *args, **kwargs)
            return plain(database if database in ("", ":memory:") else self._to_write(database), *args, **kwargs)

        table: list[tuple[Any, str, Callable[..., Any]]] = [
            *((owner, "open", self._open_file) for owner in (builtins, io)),
            (os, "open", self._open_descriptor),
            (os, "stat", reading),
            *((os, name, changing) for name in ("truncate", "chmod", "utime")),
            *((os, name, self._remove) for name in ("remove", "unlink")),
            *((os, name, self._rename) for name in ("rename", "replace")),
            (os, "symlink", self._link),
            (os, "mkdir", self._make_folder),
            (shutil, "rmtree", self._remove_tree),
            *((owner, "save", saving) for owner in (torch, torch.serialization)),
            *((owner, "save", saving) for owner in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule)),
            (torch.export, "save", saving),
            (safetensors.torch, "serialize_file", saving),
            *((owner, "connect", connecting) for owner in (sqlite3, sqlite3.dbapi2)),
        ]
        self._scratch.mkdir()
        self._made |= {self._real(self._scratch), self._real(cache_folder(""))}
        sys.addaudithook(self._audit)
        with patches.together(
            patches.replace(owner, name, _Redirected(redirected, getattr(owner, name)), "launch", _REASON)
            for owner, name, redirected in table
        ):
            self._active = True
            try:
                yield
            finally:
                self._active = False


class _Redirected(functools.partial[Any]):
    """Where a class has it as an attribute, it becomes a method only if the original would."""

    def __get__(self, instance: object, _: object = None) -> Any:
        return functools.partial(self, instance) if instance is not None and inspect.isfunction(self.args[0]) else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)
