"""`planner launch`: run a script, a module or a command as it is, with its large models on the cluster."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from planner.cli.options import CLUSTER, WAIT_S, Overlap, Refresh, WaitForDevices, with_solver_flags
from planner.cli.output import say
from planner.cli.tasks import as_task
from planner.errors import ConfigError

if TYPE_CHECKING:
    from planner.launch.script import Target

SETTINGS = {"allow_interspersed_args": False}
"""All that follows the script's name is the script's."""

_BOOTSTRAP = (
    "import json, sys; run = json.loads(sys.argv[1]); sys.path[:] = run.pop('path'); "
    "from planner.launch.child import leave; leave(); "
    "from planner.launch.overlay import overlay_working_folder; overlay_working_folder(run['settings']['folder']); "
    "from planner.cli.launched import trace_run; trace_run(**run)"
)


@as_task
@with_solver_flags
def launch(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A script, a command or a module. It need not mention planner.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as for `python -m`.")] = False,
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
    keep_outputs: Annotated[
        bool, typer.Option("--keep-outputs", help="Bring large outputs, such as logits, back from training calls.")
    ] = False,
    step_on: Annotated[
        str | None,
        typer.Option(metavar="workers|driver", help="Where optimizers step. By default their class decides."),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(help="A safetensors file, or a folder of them, for a model on the meta device.")
    ] = None,
    recover: Annotated[bool, typer.Option(help="Go on after a fault.")] = True,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="A fault is noticed within this time.")] = 20.0,
    refresh: Refresh = False,
    *,
    options: dict[str, Any],
) -> None:
    """Run a script, a module or a command with no edit, and parallelize its large models."""
    from planner.launch.child import leave

    leave()
    from planner.cli.launched import train
    from planner.launch.script import find_target
    from planner.spec.cluster import Cluster
    from planner.spec.files import check_folders

    target = find_target(script, arguments or [], module=module)
    if verify and (record or checkpoint or from_weights):
        raise ConfigError(
            "--verify runs the script as it is, and keeps nothing. Leave --record, --checkpoint and --from-weights out."
        )
    if checkpoint and from_weights and checkpoint.resolve() == from_weights.resolve():
        raise ConfigError(
            f"The job would replace the weights in {checkpoint} that it starts from. Give --checkpoint another folder."
        )
    if step_on not in (None, "workers", "driver"):
        raise ConfigError(f"--step-on {step_on} cannot be used. Give workers or driver, or leave it out.")
    if not 0 < timeout < float("inf"):
        raise ConfigError(f"--timeout {timeout:g} cannot be kept. Give a number of seconds above 0.")
    if weights and not weights.exists():
        raise ConfigError(f"There is no {weights}. Give --weights a safetensors file, or a folder of them.")
    cluster = cluster or (CLUSTER if CLUSTER.exists() else None)
    if cluster is None:
        say(f"There is no {CLUSTER}, so the cluster is this machine's GPUs, or two CPU workers.")
    else:
        Cluster.load(cluster.absolute())
    check_folders(*(path and path.absolute() for path in (record, checkpoint)))
    options |= {"cluster": _fixed(cluster), "weights": _fixed(weights), "wait_for_devices": wait_for_devices}
    options |= {"overlap": overlap, "keep_outputs": keep_outputs, "step_on": step_on}
    options |= {"recover": recover, "timeout": timeout, "refresh": refresh}
    settings: dict[str, Any] = {"names": model or [], "options": options}
    if verify:
        raise typer.Exit(_verify(target, settings | {"steps": verify}))
    folders = {"record": _fixed(record), "checkpoint": _fixed(checkpoint), "from_weights": _fixed(from_weights)}
    raise typer.Exit(train(target, settings | folders))


def _fixed(path: Path | None) -> str | None:
    """A path that holds wherever the script changes the working folder to."""
    return str(path.absolute()) if path else None


def _verify(target: Target, settings: dict[str, Any]) -> int:
    """Each run has a process of its own, so that it starts afresh and can be stopped for good."""
    from planner.launch.recording import FACTS
    from planner.launch.verdict import compare_runs

    def traced(folder: Path, options: dict[str, Any] | None, *, widened: bool = False) -> bool:
        say(f"The {folder.name} run, up to step {settings['steps']}...")
        folder.mkdir()
        own = settings | {"options": options, "folder": str(folder), "widened": widened}
        command = json.dumps({"target": target, "settings": own, "path": list(map(str, sys.path))})
        subprocess.run([sys.executable, "-c", _BOOTSTRAP, command], stdout=2, env={"PYTHONHASHSEED": "0", **os.environ})
        return (folder / FACTS).exists()

    with tempfile.TemporaryDirectory(prefix="planner-verify-") as scratch:
        plain, pipelined, wide = (Path(scratch, name) for name in ("plain", "pipelined", "float32"))
        for folder, options in ((plain, None), (pipelined, settings["options"])):
            if not traced(folder, options):
                raise ConfigError(
                    f"The {folder.name} run did not reach step {settings['steps']}. Mend the cause shown above."
                )
        verdict = compare_runs(plain, pipelined)
        if verdict.may_be_rounding and traced(wide, None, widened=True):
            verdict = compare_runs(plain, pipelined, wide)
    typer.echo(verdict.text)
    return 0 if verdict.same else 1
