"""Keeps a resumed script from appending to its logs the lines that its earlier run has. Nothing is ever removed."""

from __future__ import annotations

import builtins
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from planner import patches


class _Earlier:
    """What a file has gained since the job first opened it."""

    def __init__(self, text: bytes) -> None:
        self._text, self._at, self._line = text, 0, b""

    @property
    def passed(self) -> bool:
        return self._at >= len(self._text)

    def unwritten(self, piece: bytes, *, replaying: bool) -> bytes:
        """What the file lacks of a piece of a line. While `replaying`, a line may differ, as by its time of day."""
        there = self._text[self._at : self._at + len(piece)]
        line, self._line = self._line + piece, b"" if piece.endswith(b"\n") else self._line + piece
        ends_first_line = piece.endswith(b"\n") and self._text.find(b"\n", 0, self._at) < 0
        if ends_first_line and not self._text.startswith(line) and (start := self._text.find(b"\n" + line) + 1):
            self._at = start + len(line)  # Past a header, which a script writes only to a new file.
            return b""
        if piece.startswith(there):
            self._at += len(there)
            return piece[len(there) :]
        if replaying and (end := self._text.find(b"\n", self._at) + 1):
            self._at = end if piece.endswith(b"\n") else self._at
            return b""
        self._at = len(self._text)
        return line if self._text.endswith(b"\n") else b"\n" + line


class _Continuing(io.TextIOWrapper):
    earlier: _Earlier
    replaying: Callable[[], bool]

    def write(self, text: str) -> int:
        if self.earlier.passed or not isinstance(text, str):
            return super().write(text)
        for piece in io.BytesIO(text.encode(self.encoding, self.errors or "strict")):
            self.buffer.write(self.earlier.unwritten(piece, replaying=self.replaying()))
        self.flush()
        return len(text)


@contextmanager
def appending_once(sizes: dict[str, int], noted: Callable[[], None], replaying: Callable[[], bool]) -> Iterator[None]:
    """Follow the text files that the block appends to.

    `sizes` has the size of each when the job first opened it, and `noted` is called when it gains one.
    """
    plain, process, earlier = io.open, os.getpid(), dict[str, _Earlier]()

    def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened: Any = plain(file, mode, *args, **kwargs)
        if "a" not in mode or "b" in mode or isinstance(file, int) or os.getpid() != process:
            return opened
        path, status = os.fsdecode(os.path.realpath(file)), os.fstat(opened.fileno())
        if not stat.S_ISREG(status.st_mode) or "\n".encode(opened.encoding) != b"\n":
            return opened
        if path not in sizes:
            sizes[path], earlier[path] = status.st_size, _Earlier(b"")
            noted()
        if path not in earlier:
            with plain(path, "rb") as old:
                old.seek(sizes[path])
                earlier[path] = _Earlier(old.read())
        if earlier[path].passed:
            return opened
        newline = kwargs.get("newline", args[3] if len(args) > 3 else None)
        settings = opened.encoding, opened.errors, newline, opened.line_buffering
        continuing = _Continuing(opened.detach(), *settings)
        vars(continuing).update(mode=mode, earlier=earlier[path], replaying=replaying)
        return continuing

    reason = "A resumed script would append its first run's lines again."
    with patches.together(patches.replace(owner, "open", open, "launch", reason) for owner in (builtins, io)):
        yield
