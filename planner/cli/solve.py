"""`planner solve`: find the best plan."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from planner.cli.options import (
    CLUSTER,
    MODEL,
    PLAN,
    ClusterPath,
    Estimate,
    FiguresPath,
    Refresh,
    SourcePath,
    check_output,
    with_solver_flags,
)
from planner.cli.output import AsJson, ProgressBars, deliver, results
from planner.errors import ConfigError


@with_solver_flags
def solve(
    model: SourcePath = MODEL,
    cluster: ClusterPath = CLUSTER,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=f"Write the plan, as in -o {PLAN}.")] = None,
    write_model: Annotated[
        Path | None, typer.Option(metavar="F.mps", help="Write the integer program whose optimum is the plan's bound.")
    ] = None,
    estimate: Estimate = False,
    figures: FiguresPath = None,
    refresh: Refresh = False,
    as_json: AsJson = False,
    *,
    options: dict[str, Any],
) -> None:
    """Find the best plan. A model.py is profiled first, unless cached; a profile.json needs no workers."""
    from planner.cli.profiles import is_script, obtain
    from planner.report.terminal import plan_view
    from planner.solve import search
    from planner.spec.cluster import Cluster

    check_output(output, model, cluster, figures)
    check_output(write_model, model, cluster, figures, flag="--write-model")
    if output and write_model and output.resolve() == write_model.resolve():
        raise ConfigError(f"-o and --write-model both name {output}. Give each a file of its own.")
    with results() as console:
        machines = Cluster.load(cluster)
        options["exclude"] = machines.named(*options.get("exclude") or ())
        if is_script(model) and not estimate:  # An excluded machine may well be switched off.
            machines, options["exclude"] = machines.without_excluded(options["exclude"]), None
        profile, machines = obtain(
            model, machines, estimate=estimate, figures=figures, refresh=refresh, options=options
        )
        with ProgressBars() as progress:
            progress("Solving", 0, 0)
            plan = search.solve(profile, machines, write_model=write_model, **options)
        deliver(console, plan, plan_view(plan), output, as_json)
