"""The processes of one launched command: how each learns its settings, what they tell each other, and how they end.

The *root* is `planner launch` itself. Every Python process below it imports this file, so it imports little.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from planner import patches

VARIABLE = "PLANNER_LAUNCH"
STARTUP = str(Path(__file__).with_name("startup"))
"""The folder of the `sitecustomize` that reads that variable."""
_SAVING_S = 150.0
"""A job that gets SIGTERM has ended by then."""
_LOOK_AGAIN_S = 0.1


def _without_tree(environment: Mapping[Any, Any]) -> dict[str, str]:
    plain = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    plain.pop(VARIABLE, None)
    if STARTUP in (path := plain.get("PYTHONPATH", "").split(os.pathsep)):
        plain["PYTHONPATH"] = os.pathsep.join(entry for entry in path if entry != STARTUP)
    return {name: value for name, value in plain.items() if value or name != "PYTHONPATH"}


def _identity() -> list[float]:
    """This process's id, which others may get later, and its start."""
    import psutil

    return [os.getpid(), psutil.Process().create_time()]


def _running(identity: list[Any]) -> Any:
    """The `psutil.Process` of an `_identity`, unless it has ended."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(identity[0])
        if abs(process.create_time() - identity[1]) < 1 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _below(process: Any) -> set[int]:
    import psutil

    with suppress(psutil.Error):
        return {each.pid for each in process.children(recursive=True)}
    return set()


class ProcessTree:
    """One process's view of the others. They share a file of notes, to which each only appends."""

    def __init__(self, description: dict[str, Any], *, is_root: bool = False) -> None:
        self._description, self.is_root = description, is_root
        self.settings: dict[str, Any] = description["settings"]
        self._notes: int | None = None
        self._has_pipelines = False

    @classmethod
    @contextmanager
    def rooted_here(cls, settings: dict[str, Any], folder: Path | None = None) -> Iterator[ProcessTree]:
        """A context in which all Python processes that start get these settings. The notes are kept in `folder`."""
        import tempfile

        with tempfile.NamedTemporaryFile(prefix="planner-launch-", dir=folder) as file:
            package = str(Path(__file__).parents[2])
            description = {"settings": settings, "notes": file.name, "prefix": sys.prefix, "package": package}
            tree, before = cls(description, is_root=True), {name: os.getenv(name) for name in (VARIABLE, "PYTHONPATH")}
            tree.add("root", _identity())
            os.environ.update(tree._variables(os.environ))
            try:
                with tree.including_children():
                    yield tree
            finally:
                tree.add("ended", True)
                os.close(tree._file())
                for name, value in before.items():
                    os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _variables(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        path = filter(None, [STARTUP, _without_tree(environment).get("PYTHONPATH")])
        return {VARIABLE: json.dumps(self._description), "PYTHONPATH": os.pathsep.join(path)}

    # Notes

    def _file(self) -> int:
        if self._notes is None:
            try:
                self._notes = os.open(self._description["notes"], os.O_RDWR | os.O_APPEND)
            except OSError:  # The root has ended, or is on another machine.
                import tempfile

                with tempfile.TemporaryFile() as own:
                    self._notes = os.dup(own.fileno())
        return self._notes

    def _entries(self, kind: str) -> list[list[Any]]:
        text = os.pread(self._file(), os.fstat(self._file()).st_size, 0)
        return [entry for entry in map(json.loads, text.split(b"\n")[:-1]) if entry[0] == kind]

    def add(self, kind: str, value: Any = None) -> int:
        """Note a value, and give the number of those of its kind that any process has noted before."""
        mark = os.urandom(8).hex()
        os.write(self._file(), json.dumps([kind, mark, value]).encode() + b"\n")
        return [entry[1] for entry in self._entries(kind)].index(mark)

    def values(self, kind: str) -> list[Any]:
        """The values of a kind, oldest first."""
        return [entry[2] for entry in self._entries(kind)]

    # Starting processes

    def including_children(self) -> AbstractContextManager[Any]:
        """A context in which children join the tree whatever environment they get, and may save before they end."""
        reason = "A process with a pipeline saves before it ends."
        signals = (patches.wrap(os, name, self._signal, "launch", reason) for name in ("kill", "killpg"))
        return patches.together([patches.after_import("subprocess", self._patch_subprocess, "launch"), *signals])

    def _patch_subprocess(self, library: Any) -> Iterator[patches.Patch]:
        yield patches.wrap(library.Popen, "__init__", self._start, "launch", "A script may replace `PYTHONPATH`.")
        for name in ("wait", "communicate"):
            yield patches.wrap(library.Popen, name, self._wait, "launch", "SIGTERM must reach the children.")

    def _start(self, plain: Any, process: Any, args: Any, *others: Any, **named: Any) -> None:
        given = named.get("env")
        if isinstance(args, list) and "planner-worker" in args:
            named["env"] = _without_tree(given or os.environ)
        elif len(others) < 10:  # Otherwise the environment is one of those.
            environment = os.environ if given is None else given
            if VARIABLE not in environment or environment[VARIABLE] == os.getenv(VARIABLE):
                named["env"] = _without_tree(environment) | self._variables(environment)
        plain(process, args, *others, **named)

    # Ending processes

    def note_pipeline(self) -> None:
        """Note that this process has work to save. It is asked to if the root is killed."""
        if not (self.is_root or self._has_pipelines):
            self._has_pipelines = True
            self.add("pipelines", _identity())
            for root in self.values("root"):
                threading.Thread(target=self._end_with, args=(root,), name="planner-root", daemon=True).start()

    def _end_with(self, root: list[Any]) -> None:
        while _running(root):
            time.sleep(10 * _LOOK_AGAIN_S)
        if not self.values("ended"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _with_pipelines(self) -> list[list[Any]]:
        """The processes below this one that have pipelines."""
        noted = self.values("pipelines")
        below = _below(_running(_identity())) if noted else set()
        return [each for each in noted if each[0] in below]

    def stop_pipelines(self, chosen: list[list[Any]] | None = None) -> None:
        """Have processes save and end, and wait for that. By default they are all below this one with pipelines."""
        chosen, deadline = self._with_pipelines() if chosen is None else chosen, time.monotonic() + _SAVING_S
        for process in filter(None, map(_running, chosen)):
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)
        while any(map(_running, chosen)) and time.monotonic() < deadline:
            time.sleep(_LOOK_AGAIN_S)

    def _signal(self, plain: Callable[[int, int], None], target: int, number: int) -> None:
        """Launchers kill a child soon after Ctrl-C or SIGTERM, and its workers with it."""
        for each in self._with_pipelines() if number in (signal.SIGTERM, signal.SIGKILL) else ():
            process = _running(each)
            if process and (number == signal.SIGKILL if target == process.pid else target in _below(process)):
                self.stop_pipelines([each])
        plain(target, number)

    def _wait(self, plain: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
        """While a process waits for a child, a SIGTERM that would end it ends that child first."""

        def relay(number: int, _: object) -> None:
            saving = self._with_pipelines()
            with suppress(ProcessLookupError):
                if process.pid not in (each[0] for each in saving):
                    os.kill(process.pid, number)
            signal.signal(number, signal.SIG_IGN)
            self.stop_pipelines(saving)
            if self.is_root:
                Path(self._description["notes"]).unlink(missing_ok=True)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return plain(process, *args, **kwargs)
        signal.signal(signal.SIGTERM, relay)
        try:
            return plain(process, *args, **kwargs)
        finally:
            if signal.getsignal(signal.SIGTERM) is relay:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def kill_others(self) -> None:
        """End the root and all below it, but for this process and its own children."""
        own = {os.getpid(), *_below(_running(_identity()))}
        for root in filter(None, map(_running, self.values("root"))):
            for pid in (root.pid, *_below(root)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL) if pid not in own else None
