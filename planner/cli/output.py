"""Results go to stdout; progress, warnings and whatever the user's code prints go to stderr."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

if TYPE_CHECKING:
    from planner.spec.files import Document

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def say(message: str) -> None:
    """Print a line to stderr."""
    sys.stderr.write(message + "\n")
    sys.stderr.flush()


@contextmanager
def results() -> Iterator[Console]:
    """Yield the only way to stdout. It takes text as it is, with no markup."""
    with ExitStack() as stack:
        stdout = sys.stdout
        if stdout is sys.__stdout__ and isinstance(stdout, io.TextIOWrapper):
            # Native code and child processes write to the descriptor, past `sys.stdout`.
            stdout.flush()
            saved = os.dup(1)
            stdout = stack.enter_context(open(saved, "w", encoding=stdout.encoding, errors="backslashreplace"))
            stack.callback(os.dup2, saved, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        width = None if stdout.isatty() or "COLUMNS" in os.environ else 120
        yield Console(file=stdout, width=width, markup=False, emoji=False, highlight=False)


def print_json(console: Console, data: Any) -> None:
    """Print a result as JSON, on lines that are never wrapped."""
    console.file.write(json.dumps(data, indent=1, allow_nan=False) + "\n")
    console.file.flush()


def deliver(console: Console, document: Document, view: RenderableType, output: Path | None, as_json: bool) -> None:
    """Save a result, and print it."""
    if output:
        document.save(output)
    if as_json:
        print_json(console, json.loads(document.to_json()))
    else:
        console.print(view)
    if output:
        say(f"Wrote {output}")


class ProgressBars(AbstractContextManager["ProgressBars"]):
    """A callback that shows a bar for each label. It shows a plain line once finished, or with no terminal."""

    def __init__(self) -> None:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        )
        self._bars = Progress(*columns, console=console, transient=True)
        self._tasks: dict[str, TaskID] = {}
        self._live = console.is_terminal

    def __call__(self, label: str, done: int, total: int) -> None:
        if label not in self._tasks:
            self._tasks[label] = self._bars.add_task(label, total=total or None)
            if self._live:
                self._bars.start()
            else:
                say(f"{label}...")
        self._bars.update(self._tasks[label], completed=done, total=total or None)

    def __exit__(self, *_: object) -> None:
        self.finish()

    def finish(self) -> None:
        """Take the bars away. Later labels are shown as plain lines."""
        if self._bars.live.is_started:
            self._bars.stop()
        self._live = False
        self._tasks.clear()
