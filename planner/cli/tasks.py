"""`planner launch` under torchrun or Slurm: the tasks' devices become the cluster, and only rank 0 runs the script."""

from __future__ import annotations

import functools
import inspect
import os
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from planner.cli.options import CLUSTER, set_parameters
from planner.cli.output import say
from planner.cli.worker import check_packages
from planner.errors import ConfigError
from planner.hosts import engines
from planner.hosts.engines import EngineTask

_PANEL = "Under torchrun or Slurm"
_WARNINGS = signal.SIGUSR1, signal.SIGUSR2
"""The signals that a Slurm job usually asks for, ahead of its time limit."""
_RANK_0_FIRST_S = 2.0
"""An engine may kill all tasks when one fails, and rank 0 has yet to flush the files that the script left open."""


def as_task(launch: Callable[..., None]) -> Callable[..., None]:
    """Add the flags for engines to a command, and run it in rank 0 alone, with the tasks' devices as its `cluster`."""

    def wrapper(
        *,
        key: Annotated[
            Path | None,
            typer.Option(help="From `planner keygen`. The cluster is then the tasks' devices.", rich_help_panel=_PANEL),
        ] = None,
        allow_import: Annotated[
            list[str] | None,
            typer.Option(metavar="PKG", help="Let the workers import one more package.", rich_help_panel=_PANEL),
        ] = None,
        task_timeout: Annotated[
            int,
            typer.Option(min=1, metavar="SECONDS", help="How long tasks wait for each other.", rich_help_panel=_PANEL),
        ] = 600,
        **arguments: Any,
    ) -> None:
        task = engines.find_task()
        _check(task, key, arguments["cluster"])
        check_packages(allow_import or [])
        if task or key:
            engines.hide_variables()
            _stop_on_warnings()
        if key is None:
            return launch(**arguments)
        if task and task.rank:
            _serve(task, key, allow_import or [], task_timeout)
        with _cluster_of(task, key, task_timeout) as cluster:
            return launch(**arguments | {"cluster": cluster})

    *flags, _ = inspect.signature(wrapper, eval_str=True).parameters.values()
    functools.update_wrapper(wrapper, launch)
    set_parameters(wrapper, [*inspect.signature(launch).parameters.values(), *flags])
    return wrapper


def _check(task: EngineTask | None, key: Path | None, cluster: Path | None) -> None:
    if key and cluster:
        raise ConfigError(
            f"--key makes a cluster of the tasks' devices, and {cluster} names another, with its own key. "
            "Leave one of the two out."
        )
    if task and task.size > 1 and not key:
        given = cluster or (CLUSTER if CLUSTER.exists() else None)
        raise ConfigError(
            f"This is one of {task.size} tasks, each of which would run the script. To train once on all their "
            f"devices, give --key cluster.key{' in place of --cluster' * bool(cluster)}; `planner keygen` makes that "
            f"file. To train on {given or 'one machine'}, start one task."
        )
    if task is None and (nodes := engines.allocated_nodes()) > 1 and (key or not (cluster or CLUSTER.exists())):
        words = f"This Slurm job has {nodes} nodes, but srun did not start this command, so it runs on one machine."
        if key:
            raise ConfigError(f"{words} Write `srun planner launch ...`.")
        say(f"Warning: {words} To use all, write `srun planner launch --key cluster.key ...`.")


def _stop_on_warnings() -> None:
    """Have those signals save as SIGTERM does. A handler that the script installs takes over."""
    for number in _WARNINGS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))


@contextmanager
def _cluster_of(task: EngineTask | None, key: Path, timeout_s: float) -> Iterator[Path]:
    """Give the cluster's file. The other tasks stay until this process ends, since exit handlers may still save."""
    from planner.protocol import exiting
    from planner.protocol.credentials import Credentials

    credentials, status = Credentials.load(key), 1
    file = _new_folder() / CLUSTER.name
    exiting.register(lambda: shutil.rmtree(file.parent, ignore_errors=True))
    unused = f" {CLUSTER} is not used." * CLUSTER.exists()
    if task is None or task.size == 1:
        from planner.frontend.solving import default_cluster

        default_cluster().save(file)
        say(f"This is the only task, so the cluster is this machine's GPUs, or two CPU workers.{unused}")
    else:
        from planner.hosts.rendezvous import Coordinator

        coordinator = Coordinator(task, credentials, key.absolute(), file, timeout_s)
        exiting.register(lambda: coordinator.close(status))
        say(f"The {task.size} tasks have joined. The cluster is {', '.join(coordinator.gather(say))}.{unused}")
    try:
        yield file
    except typer.Exit as ended:
        status = ended.exit_code % 256
        raise


def _new_folder() -> Path:
    """A temporary folder of this process. Those of jobs that a signal has ended are removed."""
    import psutil

    from planner.protocol.machine import host_id

    prefix = f"planner-tasks-{host_id()}-"
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        if (owner := re.match(rf"{prefix}([0-9]{{1,9}})-", folder.name)) and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(folder, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))


def _serve(task: EngineTask, key: Path, packages: list[str], timeout_s: float) -> NoReturn:
    """Be a task that only keeps workers."""
    from planner.hosts import software
    from planner.hosts.rendezvous import WorkerTask
    from planner.protocol.credentials import Credentials
    from planner.protocol.timeouts import start_thread

    own = WorkerTask(task, Credentials.load(key), timeout_s)
    received: list[int] = []

    def leave_later() -> None:
        time.sleep(timeout_s)
        own.leave()

    def note(number: int, _: object) -> None:
        """Rank 0 gets the signal at the same moment, and needs the workers to save."""
        received.append(signal.SIGTERM if number in _WARNINGS else number)
        if number not in _WARNINGS:  # A script with a handler for those may well go on.
            start_thread("leave", leave_later)

    for number in (signal.SIGTERM, signal.SIGINT, *_WARNINGS):
        signal.signal(number, note)
    libraries = [re.split(r"[^\w-]", each)[0].replace("-", "_") for each in software.libraries()]
    if (status := own.serve([*libraries, *packages])) is None:
        status = 128 + received[0] if received else 1
        if not received:
            say(f"Rank 0 has gone without an exit status, so rank {task.rank} ends. See rank 0's output.")
    time.sleep(_RANK_0_FIRST_S if status else 0)
    raise typer.Exit(status)
