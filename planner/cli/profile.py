"""`planner profile`: measure layers, devices and links."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import CLUSTER, MODEL, Refresh, check_output
from planner.cli.output import AsJson, ProgressBars, deliver, results
from planner.errors import ConfigError


def profile(
    model: Annotated[Path | None, typer.Argument(help="A model.py; by default the one in this folder.")] = None,
    cluster: Annotated[Path | None, typer.Argument(help="A cluster.json; by default the one in this folder.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write it.")] = Path("profile.json"),
    microbatch_size: Annotated[int | None, typer.Option(min=1, help="Measure this size alone.")] = None,
    calls_per_step: Annotated[
        int | None, typer.Option(min=1, help="The calls of the model whose gradients add up to one optimizer step.")
    ] = None,
    refresh: Refresh = False,
    as_json: AsJson = False,
) -> None:
    """Measure the layers on each kind of device, and every link. With no model, measure devices and links alone."""
    from planner.cli.profiles import is_script, measured
    from planner.report.terminal import profile_view
    from planner.spec.cluster import Cluster

    if model is not None and not is_script(model) and cluster is None:
        model, cluster = None, model
    elif model is None and MODEL.exists():
        model = MODEL
    if cluster is None and not CLUSTER.exists():
        raise ConfigError(f"There is no {CLUSTER} in this folder. Name one, or write one with `planner init`.")
    check_output(output, model, cluster or CLUSTER)
    machines = Cluster.load(cluster or CLUSTER)
    with results() as console:
        if model is None:
            from planner.frontend.api import profile_cluster

            with ProgressBars() as progress:
                result = profile_cluster(machines, progress=progress)
        else:
            result = measured(model, machines, refresh, microbatch_size, calls_per_step=calls_per_step)
        deliver(console, result, profile_view(result), output, as_json)
