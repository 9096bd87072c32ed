"""`planner sweep`: solve for several link speeds, or numbers of devices."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from planner.cli.options import (
    CLUSTER,
    MODEL,
    ClusterPath,
    Estimate,
    FiguresPath,
    SourcePath,
    check_output,
    with_solver_flags,
)
from planner.cli.output import AsJson, ProgressBars, print_json, results, say
from planner.errors import ConfigError

if TYPE_CHECKING:
    from planner.spec.cluster import LinkSpeed

_SPEEDS = "10Mbit/s,100Mbit/s,1Gbit/s,10Gbit/s,100Gbit/s"


@with_solver_flags
def sweep(
    model: SourcePath = MODEL,
    cluster: ClusterPath = CLUSTER,
    bandwidth: Annotated[
        str | None, typer.Option(help="Speeds or kinds of link, as in 100Mbit/s,1Gbit/s,NVLink.")
    ] = None,
    devices: Annotated[str | None, typer.Option(help="Numbers of devices, as in 1,2,4,8.")] = None,
    like: Annotated[str | None, typer.Option(help="The device to copy beyond the cluster's own size.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the chart, as in -o sweep.html.")] = None,
    estimate: Estimate = False,
    figures: FiguresPath = None,
    as_json: AsJson = False,
    *,
    options: dict[str, Any],
) -> None:
    """Chart the best plan's speed over link speeds (the default), or over numbers of devices."""
    from planner.cli.profiles import obtain
    from planner.report.html import sweep_page
    from planner.report.scenario import Scenario
    from planner.report.sweep import at_counts, at_speeds, solve_each
    from planner.report.terminal import sweep_view
    from planner.spec.cluster import Cluster
    from planner.spec.files import write_text

    if bandwidth and devices:
        raise ConfigError("A sweep varies one thing. Give either --bandwidth or --devices.")
    if like and not devices:
        raise ConfigError("--like names the device to add. Say how many there should be, as in --devices 2,4,8.")
    check_output(output, model, cluster, figures)
    counts = _counts(devices) if devices else []
    speeds = [_speed(word.strip()) for word in (bandwidth or _SPEEDS).split(",")]
    machines = Cluster.load(cluster).without_excluded(options.pop("exclude", ()))
    for name in (options.get("pin") or {}).values():
        machines.device(name)
    with results() as console:
        found = obtain(model, machines, estimate=estimate, figures=figures, options=options)
        scenario = Scenario.of(*found)
        cases = at_counts(scenario, counts, like) if counts else at_speeds(scenario, speeds)
        with ProgressBars() as progress:
            varied = "number of devices" if counts else "link speed"
            result = solve_each(varied, cases, {"time_limit": 5, **options}, progress)
        if output:
            write_text(output, sweep_page(result))
            say(f"Wrote {output}")
        if not as_json:
            console.print(sweep_view(result))
            return
        points = [
            {"label": point.label, "step_s": point.plan.predicted.step_s, "devices": point.plan.devices}
            if point.plan
            else {"label": point.label, "step_s": None, "reason": point.reason}
            for point in result.points
        ]
        print_json(console, {"varied": varied, "estimated": result.estimated, "points": points})


def _counts(text: str) -> list[int]:
    from planner.spec.cluster import MAX_DEVICES

    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 9 and 1 <= int(word) <= MAX_DEVICES for word in words):
        raise ConfigError(f"--devices {text} cannot be used. Give numbers from 1 to {MAX_DEVICES}, as in 1,2,4,8.")
    return [int(word) for word in words]


def _speed(word: str) -> LinkSpeed:
    from planner.spec.catalogue import link_sheet
    from planner.spec.cluster import LinkSpeed
    from planner.spec.units import parse_bandwidth

    try:
        return LinkSpeed(kind=link_sheet(word).kind)
    except ValueError as unknown:
        try:
            return LinkSpeed(bandwidth_bytes_per_s=parse_bandwidth(word))
        except ValueError as unreadable:
            cause = f"{unreadable}." if word[:1].isdigit() else str(unknown)
            raise ConfigError(f"--bandwidth: {cause}") from None
