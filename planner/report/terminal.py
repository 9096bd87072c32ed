"""Profiles, plans, runs and sweeps for the terminal. Users' names go in as `Text`, so they are never markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.report import wording
from planner.spec.plan import Plan
from planner.spec.profile import Profile
from planner.spec.units import format_bandwidth, format_bytes, format_seconds

if TYPE_CHECKING:
    from planner.report.diagnosis import Diagnosis
    from planner.report.suggestions import Suggestion
    from planner.report.sweep import Sweep

_MOST_ROWS = 24


def profile_view(profile: Profile) -> Group:
    """Show a profile's timings, its devices and its slowest links."""
    parts: list[RenderableType] = []
    if profile.layers:
        weights = sum(layer.parameter_bytes for layer in profile.layers)
        weights -= sum(weight.bytes * (len(set(weight.layers)) - 1) for weight in profile.shared_weights)
        layers = wording.counted(len(profile.layers), "layer")
        batch = f"batch of {profile.batch_size}" + f" in each of {profile.calls} calls" * (profile.calls > 1)
        parts.append(_title(profile.name, f"{layers}, {format_bytes(weights)} of weights, {batch}"))
        timings = [
            (
                t.kind,
                str(t.microbatch_size),
                _time(sum(t.forward_s)),
                _time(sum(t.backward_s)),
                str(len(t.unfit) or "-"),
            )
            for t in profile.timings
        ]
        parts.append(_table(("Kind", "Micro-batch", "Forward", "Backward", "Layers that do not fit"), timings, 1))
    devices = [
        (d.name, d.kind, "unknown" if d.free_memory_bytes is None else format_bytes(d.free_memory_bytes))
        for d in profile.devices
    ]
    parts.append(_table(("Device", "Kind", "Free memory"), devices, 2))
    slowest = sorted(profile.links, key=lambda link: link.bandwidth_bytes_per_s or 0)[:_MOST_ROWS]
    links = [
        (
            link.source or "(driver)",
            link.target or "(driver)",
            format_bandwidth(link.bandwidth_bytes_per_s) if link.bandwidth_bytes_per_s else "no connection",
            _time(link.latency_s),
        )
        for link in slowest
    ]
    if links:
        parts.append(_table(("From", "To", "Bandwidth", "Latency"), links, 2))
    if len(profile.links) > len(links):
        parts.append(Text(f"These are the slowest of {len(profile.links)} links."))
    return Group(*parts)


def plan_view(plan: Plan, *, with_limit: bool = True) -> Group:
    """Show a plan's stages, step time, bound and baselines."""
    parts: list[RenderableType] = [_title(plan.profile.name, wording.overview(plan))]
    if wording.is_estimated(plan.profile):
        parts.append(Text(wording.ESTIMATED, style="yellow"))
    parts.append(_table(wording.STAGE_COLUMNS, wording.stage_rows(plan), 3))
    parts += map(Text, wording.rewrites(plan))
    rate = plan.profile.rows_per_step / (plan.predicted.step_s or 1)
    step = f"{wording.time_word(plan)} step time: {format_seconds(plan.predicted.step_s)}"
    parts += [Text.assemble((step, "bold green"), f" ({rate:,.1f} samples/s)"), Text(wording.proof(plan))]
    parts += [Text(line, style="bold red") for line in wording.memory_warnings(plan)]
    if plan.explanation and with_limit:
        parts.append(Text(wording.limit_text(plan.explanation.limit)))
    parts += [Text(line) for line in wording.left_out(plan)]
    if rivals := [(rival.name, _time(rival.step_s), rival.verdict) for rival in wording.rivals(plan)]:
        parts.append(_table(("Simulated baseline", "Step", ""), rivals, 3))
    return Group(*parts)


def short_plan_view(plan: Plan) -> Group:
    """Show who runs which layers in how much memory, and the step time."""
    rows = [(*row[:3], row[-1]) for row in wording.stage_rows(plan)]
    return Group(
        _title(plan.profile.name, wording.overview(plan)),
        _table((*wording.STAGE_COLUMNS[:3], wording.STAGE_COLUMNS[-1]), rows, 3),
        *map(Text, wording.rewrites(plan)),
        Text(f"{wording.time_word(plan)} step time: {format_seconds(plan.predicted.step_s)}", style="bold green"),
    )


def diagnosis_view(diagnosis: Diagnosis, suggestions: Sequence[Suggestion] = ()) -> Group:
    """Show the bottleneck, where each device's step goes, and what would help."""
    rows = [
        (name, *(f"{getattr(part, key) / (diagnosis.step_s or 1):.0%}" for key in wording.PARTS))
        for name, part in list(diagnosis.breakdown.items())[:_MOST_ROWS]
    ]
    source = "Measured" if diagnosis.measured else wording.time_word(diagnosis.plan)
    parts: list[RenderableType] = [
        Text(" ".join(diagnosis.sentences)),
        _table((f"{source} step of", *wording.PARTS.values()), rows, 1),
    ]
    if suggestions:
        changes = [(s.text, format_seconds(s.step_s), f"{s.gain:.2f}x") for s in suggestions]
        parts.append(_table(("What would help", "Step", "Gain"), changes, 1))
    return Group(*parts)


def run_view(diagnosis: Diagnosis, median_s: float, steps: int) -> Group:
    """Show a run's median step against the prediction, and its diagnosis."""
    predicted_s = diagnosis.plan.predicted.step_s
    times = (
        f"Step time: {wording.time_word(diagnosis.plan).lower()} {format_seconds(predicted_s)}, "
        f"measured {format_seconds(median_s)}"
    )
    detail = f" ({median_s / (predicted_s or 1) - 1:+.0%}; the median of {wording.counted(steps, 'step')})"
    return Group(Text(), Text.assemble((times, "bold green"), detail), diagnosis_view(diagnosis))


def sweep_view(sweep: Sweep) -> Group:
    """Show the best plan and the speed of each case of a sweep."""
    best = max(point.samples_per_s for point in sweep.points) or 1
    rows = [
        (
            point.label,
            wording.overview(point.plan) if point.plan else point.reason or "",
            Text("#" * round(20 * point.samples_per_s / best), style="green"),
            _time(point.plan.predicted.step_s if point.plan else None),
            f"{point.samples_per_s:,.1f}" if point.plan else "-",
        )
        for point in sweep.points
    ]
    note = [Text(wording.ESTIMATED, style="yellow")] * sweep.estimated
    table = _table((sweep.varied.capitalize(), "Best plan", "", "Step", "Samples/s"), rows, 3)
    return Group(_title(sweep.name, f"simulated speed by {sweep.varied}"), *note, table)


def as_text(*views: RenderableType) -> str:
    """Render views as plain text, the same on and off a terminal."""
    text = io.StringIO()
    Console(file=text, width=120, color_system=None, force_jupyter=False).print(*views)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def plan_text(plan: Plan) -> str:
    """Render a plan's short table as plain text."""
    return as_text(short_plan_view(plan))


def _title(name: str, rest: str) -> Text:
    return Text.assemble((name, "bold"), f": {rest}")


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]], text_columns: int) -> Table:
    """The columns after the first few hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(Text(column), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table
