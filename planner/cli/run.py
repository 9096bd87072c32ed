"""`planner run`: train."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from planner.cli.options import (
    CLUSTER,
    MODEL,
    WAIT_S,
    ClusterPath,
    ModelPath,
    Overlap,
    Refresh,
    WaitForDevices,
    with_solver_flags,
)
from planner.cli.output import AsJson, ProgressBars, print_json, results, say
from planner.cli.recording import RECORDED_STEPS, typical_step, write_record

if TYPE_CHECKING:
    from planner.frontend.scripts.loop import Loop
    from planner.spec.plan import Plan
    from planner.spec.timeline import Timeline

_EXAMPLE_STEPS = 20
_INTERRUPTED = 130


@with_solver_flags
def run(
    model: ModelPath = MODEL,
    cluster: ClusterPath = CLUSTER,
    plan: Annotated[Path | None, typer.Option(help="Run this plan, and do not solve.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop at this step. By default, when the data ends.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Resume from this folder; write it regularly, and however the job ends.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Write the plan and a measured step here, for `planner report`.")
    ] = None,
    recover: Annotated[bool, typer.Option(help="Go on when a worker or a link fails.")] = True,
    timeout: Annotated[float, typer.Option(help="Seconds within which a failure is noticed.")] = 20,
    wait_for_devices: WaitForDevices = WAIT_S,
    step_on: Annotated[
        str | None, typer.Option(help="Where the optimizer steps: workers or driver. By default, by its class.")
    ] = None,
    overlap: Overlap = True,
    refresh: Refresh = False,
    as_json: AsJson = False,
    *,
    options: dict[str, Any],
) -> None:
    """Train a model.py on the cluster."""
    from planner.spec.cluster import Cluster
    from planner.spec.files import check_folders
    from planner.spec.plan import Plan

    Cluster.load(cluster := cluster.absolute())
    given = Plan.load(plan) if plan else None
    check_folders(checkpoint, record)
    with results() as console, ProgressBars() as progress:
        import planner
        from planner.driver.checkpoint_folder import CheckpointFolder
        from planner.driver.interrupts import InterruptedTwice
        from planner.frontend.scripts.loop import Loop
        from planner.frontend.scripts.script import load_script
        from planner.report.terminal import plan_view

        folder = checkpoint and CheckpointFolder(checkpoint.absolute())
        script = load_script(model)
        module = script.build_model()
        loop = Loop(script, module, script.build_optimizer(module))
        batches = script.batches(repeat=steps is not None)
        if batches is None:
            batches, steps = itertools.repeat(script.example_batch()), steps or _EXAMPLE_STEPS
            say(f"{model} defines no batches(), so every step repeats the example batch.")
        options.update(overlap=overlap, wait_for_devices=wait_for_devices)
        options.update(
            plan=given, recover=recover, timeout=timeout, step_on=step_on, refresh=refresh, progress=progress
        )
        with planner.parallelize(module, loop.optimizer, cluster, **options) as pipe:
            checkpointer = pipe._job.checkpointer
            if folder:
                checkpointer.keep_in(folder, ends_whole=True)
                if folder.checkpoint():
                    pipe.load(folder.path)
                    loop.first = checkpointer.steps
                    say(f"Resuming from {checkpoint} after step {loop.step}.")
            interrupted = False
            recent: deque[Timeline] = deque(maxlen=RECORDED_STEPS)
            try:
                for loss in loop.train(batches, steps):
                    if len(loop.losses) == 1:
                        progress.finish()
                        if not as_json:
                            console.print(plan_view(pipe.plan))
                    elif record:
                        recent.append(pipe.timeline())
                    line = f"step {loop.step:>5}  loss {loss:.6g}  {loop.steps_s[-1]:.3f} s"
                    line += ", with the set-up" * (len(loop.losses) == 1)
                    (say if as_json else console.print)(line)
            except InterruptedTwice:
                raise
            except KeyboardInterrupt:
                interrupted = True
            ran, timeline = (pipe.plan, typical_step(recent, pipe.timeline())) if loop.losses else (None, None)
        if checkpoint and loop.losses:
            say(f"Step {loop.step} is saved in {checkpoint}.")
        if record and ran and timeline:
            write_record(record, ran, timeline)
        _summarise(console, loop, ran, timeline, as_json)
    if interrupted:
        raise typer.Exit(_INTERRUPTED)


def _summarise(console: Console, loop: Loop, plan: Plan | None, timeline: Timeline | None, as_json: bool) -> None:
    from planner.report.diagnosis import diagnose
    from planner.report.terminal import run_view

    # The first step also captures, profiles and solves.
    median_s = statistics.median(loop.steps_s[1:]) if len(loop.steps_s) > 1 else None
    if as_json:
        summary = {
            "step": loop.step,
            "losses": [loss if math.isfinite(loss) else None for loss in loop.losses],
            "predicted_step_s": plan and plan.predicted.step_s,
            "measured_step_s": median_s,
            "plan": plan and plan.model_dump(mode="json", exclude_none=True, exclude={"profile", "cluster"}),
        }
        print_json(console, summary)
    elif plan and timeline and median_s:
        console.print(run_view(diagnose(plan, timeline), median_s, len(loop.steps_s) - 1))
    elif not loop.losses:
        console.print(f"No step was run: the job stands at step {loop.step}.")
