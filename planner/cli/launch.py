"""`planner launch`: run a training script as it is, on the cluster."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from planner.cli.options import CLUSTER, WAIT_S, Overlap, WaitForDevices, with_solver_flags
from planner.cli.output import say
from planner.cli.recording import RECORDED_STEPS, typical_step, write_record
from planner.cli.tasks import as_task
from planner.errors import ConfigError, PlannerWarning

SETTINGS = {"allow_interspersed_args": False}
"""All that follows the script's name is the script's."""

_BOOTSTRAP = (
    "import json, sys; run = json.loads(sys.argv[1]); sys.path[:] = run.pop('path'); "
    "from planner.launch.overlay import overlay_working_folder; overlay_working_folder(run['folder']); "
    "from planner.cli.launch import trace_run; trace_run(**run)"
)


@as_task
@with_solver_flags
def launch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A training script that need not mention planner.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    cluster: Annotated[
        Path | None, typer.Option(help="By default cluster.json, or this machine if there is none.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Write the plan and a measured step here, for `planner report`.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Resume from this folder; write it regularly, and however the job ends.")
    ] = None,
    from_weights: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Start the script at its beginning, with a checkpoint's weights.")
    ] = None,
    wait_for_devices: WaitForDevices = WAIT_S,
    verify: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Compare the first N steps with plain PyTorch, and stop.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Parallelize only this class, attribute or variable. It may be repeated."),
    ] = None,
    overlap: Overlap = True,
    *,
    options: dict[str, Any],
) -> None:
    """Run a training script with no edit, and parallelize its large models."""
    from planner.spec.cluster import Cluster
    from planner.spec.files import check_folders

    if not Path(script).is_file():
        raise ConfigError(f"There is no file {script}. Name a Python script, after planner's own flags.")
    if verify and (record or checkpoint or from_weights):
        raise ConfigError(
            "--verify runs the script as it is, and keeps nothing. Leave --record, --checkpoint and --from-weights out."
        )
    if checkpoint and from_weights and checkpoint.resolve() == from_weights.resolve():
        raise ConfigError(
            f"The job would replace the weights in {checkpoint} that it starts from. Give --checkpoint another folder."
        )
    # The script may change the working folder.
    cluster = cluster or (CLUSTER if CLUSTER.exists() else None)
    paths = cluster, record, checkpoint, from_weights
    cluster, record, checkpoint, from_weights = (path and path.absolute() for path in paths)
    machines = cluster and Cluster.load(cluster)
    if machines is None:
        say(f"There is no {CLUSTER}, so the cluster is this machine's GPUs, or two CPU workers.")
    check_folders(record, checkpoint)
    options |= {"overlap": overlap, "wait_for_devices": wait_for_devices}
    if verify:
        status = _verify(script, arguments or [], verify, model or [], options | {"cluster": cluster and str(cluster)})
    else:
        options |= {"cluster": cluster}
        status = _train(script, arguments or [], model or [], options, record, checkpoint, from_weights)
    raise typer.Exit(status)


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    """The script's own warnings look as they do under Python."""
    own = issubclass(category, PlannerWarning)
    say(f"Warning: {message}" if own else warnings.formatwarning(message, category, filename, lineno).rstrip())


def _train(
    script: str,
    arguments: list[str],
    names: list[str],
    options: dict[str, Any],
    record: Path | None,
    checkpoint: Path | None,
    from_weights: Path | None,
) -> int:
    from planner.launch.job import LaunchedJob
    from planner.launch.resuming import Resuming, StartingWeights
    from planner.launch.script import run_as_main
    from planner.launch.watcher import Watcher

    warnings.showwarning = _show_warning
    weights = StartingWeights(from_weights, say) if from_weights else None
    resuming = Resuming(checkpoint, say)
    job = LaunchedJob(options, say, resuming, RECORDED_STEPS if record else 0, weights)
    watcher = Watcher(job, names, say)
    filling = weights.watching(watcher.optimizers) if weights else nullcontext()
    with closing(resuming), resuming.running(), watcher.watching(), closing(job), filling:
        status = run_as_main(script, arguments, say)
    if not job.launched:
        say("Nothing was parallelized." + f" {watcher.why_no_model()}" * (status == 0))
    elif watcher.missing and status == 0:
        say(watcher.why_no_model())
    stepped = {model.label: each for model, each in job.launched.items() if each.is_timed}
    for number, (label, each) in enumerate(stepped.items() if record else ()):
        assert record is not None
        folder = record / label if number else record
        write_record(folder, each.pipe.plan, typical_step(each.recent, each.pipe.timeline()))
    if record and not stepped:
        say(f"No optimizer stepped on a parallelized model, so {record} has no record.")
    return status


def _verify(script: str, arguments: list[str], steps: int, names: list[str], options: dict[str, Any]) -> int:
    """Each run has a process of its own, so that it starts afresh and can be stopped for good."""
    from planner.launch.recording import FACTS
    from planner.launch.verdict import compare_runs

    def traced(folder: Path, given: dict[str, Any] | None, *, widened: bool = False) -> bool:
        say(f"The {folder.name} run, up to step {steps}...")
        folder.mkdir()
        run = {"script": script, "arguments": arguments, "steps": steps, "names": names, "options": given}
        command = json.dumps(run | {"folder": str(folder), "widened": widened, "path": list(map(str, sys.path))})
        environment = {"PYTHONHASHSEED": "0", **os.environ}
        status = subprocess.run([sys.executable, "-c", _BOOTSTRAP, command], stdout=2, env=environment).returncode
        return not status and (folder / FACTS).exists()

    with tempfile.TemporaryDirectory(prefix="planner-verify-") as scratch:
        plain, pipelined, wide = (Path(scratch, name) for name in ("plain", "pipelined", "float32"))
        for folder, given in ((plain, None), (pipelined, options)):
            if not traced(folder, given):
                raise ConfigError(f"The {folder.name} run did not reach step {steps}. Mend the cause shown above.")
        verdict = compare_runs(plain, pipelined)
        if verdict.may_be_rounding and traced(wide, None, widened=True):
            verdict = compare_runs(plain, pipelined, wide)
    typer.echo(verdict.text)
    return 0 if verdict.same else 1


def trace_run(
    script: str,
    arguments: list[str],
    steps: int,
    names: list[str],
    options: dict[str, Any] | None,
    folder: str,
    *,
    widened: bool,
) -> NoReturn:
    """Be one run of `--verify`: pipelined with these options of `parallelize`, or plain without any."""
    from planner.launch.job import LaunchedJob
    from planner.launch.recording import StepRecording

    warnings.showwarning = _show_warning
    job = None if options is None else LaunchedJob(options, say)
    StepRecording(Path(folder), steps, names, job, say, _stop, widened=widened).run(script, arguments)


def _stop(status: int) -> NoReturn:
    """End the process. An exception would run the script's `finally` blocks and exit handlers, which may save."""
    import multiprocessing

    try:
        for child in multiprocessing.active_children():
            child.terminate()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)
