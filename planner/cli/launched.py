"""What each process of a launched command does around its script: `planner launch` itself, and its children.

Their `settings` are those that `launch` makes of its flags. Those of a run of `--verify` have a `folder`.
"""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.util
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from planner import patches
from planner.cli.output import say
from planner.cli.recording import RECORDED_STEPS, typical_step, write_record
from planner.driver import termination
from planner.errors import PlannerError, PlannerWarning
from planner.frontend.integrations import hub_kernels
from planner.frontend.refusals import shorten
from planner.launch import child
from planner.launch.job import LaunchedJob
from planner.launch.launchers import starting_one_process
from planner.launch.process_tree import ProcessTree
from planner.launch.recording import StepRecording
from planner.launch.resuming import Resuming, StartingWeights
from planner.launch.script import Target, run_target
from planner.launch.watcher import Watcher
from planner.protocol import exiting
from planner.spec.options import Options

_OPTIONS = {*Options.model_fields, "keep_outputs", "step_on", "weights", "recover", "timeout", "overlap"}


def with_flags(message: str) -> str:
    """A message that advises the flags of `launch` in the place of the options of `parallelize`."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), (match[2] or "").strip("[]\"'")
        words = {"True": f"--{name}", "False": f"--no-{name}"}.get(value, f"--{name} {value}".strip())
        return f"`{words}`" if match[1] in _OPTIONS and f"`{words}`" not in message else match[0]

    return re.sub(r"`(\w+)(?:=([^`]*)|(?<=`timeout))`(?: to `parallelize`)?", flag, message)


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    """The script's own warnings look as they do under Python."""
    if issubclass(category, PlannerWarning):
        say(f"Warning: {with_flags(str(message))}")
    else:
        say(warnings.formatwarning(message, category, filename, lineno).rstrip())


def _show_error(plain: Callable[..., Any], kind: Any, error: BaseException, traceback: Any) -> None:
    if isinstance(error, PlannerError):
        error.args, traceback = (with_flags(str(error)),), shorten(error).__traceback__
    plain(kind, error, traceback)


def _patches() -> Iterator[AbstractContextManager[Any]]:
    warnings.showwarning = _show_warning
    yield patches.wrap(sys, "excepthook", _show_error, "launch", "An error is to advise flags.")
    yield hub_kernels.prevent_swaps()
    yield from starting_one_process()


@contextmanager
def _training(tree: ProcessTree) -> Iterator[Watcher]:
    """A context in which this process's models are parallelized."""
    record, checkpoint, from_weights = (
        tree.settings[name] and Path(tree.settings[name]) for name in ("record", "checkpoint", "from_weights")
    )
    weights = StartingWeights(from_weights, say) if from_weights else None
    resuming = Resuming(checkpoint, say, tree)
    job = LaunchedJob(tree.settings["options"], _advise, tree, resuming, RECORDED_STEPS if record else 0, weights)
    watcher = Watcher(job, tree.settings["names"], say)
    with patches.together(_patches()), closing(resuming), resuming.running(), watcher.watching(), closing(job):
        yield watcher
    tree.add("found", watcher.found_names)
    for label, measured in job.measured() if record else ():
        earlier = tree.values("records")
        label += f"-{len(earlier) + 1}" * (label in earlier)
        folder = record / label if tree.add("records", label) else record
        write_record(folder, measured.plan, typical_step(measured.recent, measured.last))


def _advise(message: str) -> None:
    say(with_flags(message))


def train(target: Target, settings: dict[str, Any]) -> int:
    """Run a target with its models on the cluster, and give its exit status."""
    with ProcessTree.rooted_here(settings) as tree:
        with _training(tree) as watcher:
            if status := run_target(target, say):
                tree.stop_pipelines()
        found = {name for names in tree.values("found") for name in names}
        missing = [name for name in settings["names"] if name not in found]
        if not tree.values("parallelized"):
            say("Nothing was parallelized." + f" {watcher.why_no_model(missing)}" * (status == 0))
        elif missing and status == 0:
            say(watcher.why_no_model(missing))
        if settings["record"] and not tree.values("records"):
            say(f"No optimizer stepped on a parallelized model, so {settings['record']} has no record.")
    return status


def _recording(tree: ProcessTree) -> StepRecording:
    """This process's part in a run of `--verify`: pipelined if its settings have options, and else plain."""

    def stop(status: int) -> NoReturn:
        try:
            tree.kill_others()
        finally:
            _stop(status)

    settings = tree.settings
    job = None if settings["options"] is None else LaunchedJob(settings["options"], _advise, tree)
    folder, widened = Path(settings["folder"]), settings["widened"]
    return StepRecording(folder, settings["steps"], settings["names"], job, tree, say, stop, widened=widened)


def trace_run(target: list[Any], settings: dict[str, Any]) -> NoReturn:
    """Be the first process of a run of `--verify`."""
    with ProcessTree.rooted_here(settings, Path(settings["folder"])) as tree, patches.together(_patches()):
        recording = _recording(tree)
        with recording.following():
            recording.conclude(run_target(Target(*target), say))


@contextmanager
def _tracing(tree: ProcessTree) -> Iterator[None]:
    """A context in which a child takes part in a run of `--verify`. If it has trained, the run ends with it."""
    recording = _recording(tree)
    with patches.together(_patches()), recording.following():
        yield
        if recording.trains:
            recording.conclude(int(hasattr(sys, "last_value")))


def follow_child() -> None:
    """Launch the rest of this process, which a launched command has started, and which has just imported torch."""
    if (tree := child.tree()) is None:
        return
    stack = ExitStack()
    stack.enter_context(_tracing(tree) if "folder" in tree.settings else _training(tree))
    finish = functools.partial(_finish, stack)
    exiting.register(finish, needs_workers=True)
    if child.is_pooled():  # It may end without any exit handler.
        multiprocessing.util.Finalize(None, finish, exitpriority=0)


def _finish(stack: ExitStack) -> None:
    if not termination.is_asked():  # A parent asks for what this is about to do.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        stack.close()
    except PlannerError as error:
        _advise(f"Error: {error}")
        exiting.register(functools.partial(_stop, 1))  # An exit handler has no other way to set the status.


def _stop(status: int) -> NoReturn:
    """End the process. An exception would run the script's `finally` blocks and exit handlers, which may save."""
    try:
        for process in multiprocessing.active_children():
            process.terminate()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)
