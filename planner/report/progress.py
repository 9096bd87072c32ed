"""What a pipeline shows while it sets itself up."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from planner.report.terminal import short_plan_view
from planner.spec.plan import Plan

LONG_PHASE_S = 5.0
"""Off a terminal, a phase gets a line once it has taken so long. Each further line of it takes twice the time."""
_LOG_WIDTH = 120


class Display:
    """Shows a bar for each phase, and each new plan, on stderr.

    Off a terminal a long phase gets one line, and plans are shown once a phase was long. So a short job prints nothing.
    """

    def __init__(self, *, wanted: bool) -> None:
        self._wanted = wanted
        self._shown: Plan | None = None
        self._spent_s: dict[str, float] = {}
        """The time of each phase since its last line. A model in pieces has many short captures."""
        self._lines: dict[str, int] = {}

    def _console(self) -> Console | None:
        # rich would also take FORCE_COLOR for a terminal, and fill a log with bars.
        if not (self._wanted and getattr(sys.stderr, "isatty", bool)()):
            return None
        return Console(file=sys.stderr, markup=False, emoji=False, highlight=False)

    @contextmanager
    def _announced(self, title: str) -> Iterator[None]:
        """Print a line as soon as a phase turns out to be long, so that a log shows what the job is waiting for."""
        stream, began_s, lines = sys.stderr, time.monotonic(), self._lines.get(title, 0)

        def announce() -> None:
            self._lines[title] = lines + 1
            with suppress(OSError, ValueError):  # The reader of a log may be gone.
                print(f"planner: {title}...\n", end="", file=stream, flush=True)

        timer = threading.Timer(LONG_PHASE_S * 2**lines - self._spent_s.get(title, 0), announce)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join(LONG_PHASE_S)
            spent_s = self._spent_s.get(title, 0) + time.monotonic() - began_s
            self._spent_s[title] = spent_s if self._lines.get(title, 0) == lines else 0

    @contextmanager
    def phase(self, title: str) -> Iterator[Callable[[str, int, int], None]]:
        """Show a bar during the block. Yields a function that takes the part under way, a count and a total."""
        if (console := self._console()) is None:
            with self._announced(title) if self._wanted and sys.stderr else nullcontext():
                yield lambda *_: None
            return
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        # What the script prints must stay on stdout, which may be a file.
        bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
        task = bars.add_task(title, total=None)

        def advance(part: str, done: int, total: int) -> None:
            description = f"{title}: {part.lower()}" if part else title
            bars.update(task, description=description, completed=done, total=total or None)

        with bars:
            yield advance

    @contextmanager
    def counting(self, title: str, sizes: Mapping[str, int]) -> Iterator[Callable[[str], None]]:
        """Show a bar over items of these sizes, if there are any. Yields a function that takes an item's name."""
        left, total = dict(sizes), sum(sizes.values())
        with self.phase(title) if sizes else nullcontext(lambda *_: None) as advance:

            def count(name: str) -> None:
                left.pop(name, None)
                advance("", total - sum(left.values()), total)

            yield count

    def show(self, plan: Plan | None) -> None:
        """Print a plan as a short table, unless it was the last to be shown."""
        if plan is None or plan is self._shown:
            return
        if (console := self._console()) is None and self._lines:
            console = Console(
                file=sys.stderr, markup=False, emoji=False, color_system=None, force_jupyter=False, width=_LOG_WIDTH
            )
        if console:
            self._shown = plan
            console.print(short_plan_view(plan))
