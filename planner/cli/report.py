"""`planner report`: show and explain a plan, and a run of it."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import PLAN, TIMELINE, check_output
from planner.cli.output import AsJson, ProgressBars, print_json, results, say


def report(
    plan: Annotated[Path, typer.Argument(help="A plan.json, or the folder of `planner run --record`.")] = PLAN,
    timeline: Annotated[Path | None, typer.Option(help="A measured step, from `pipe.timeline().save(...)`.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the page.")] = Path("report.html"),
    time_limit: Annotated[float, typer.Option(min=0, help="Seconds of solving for each change; 0 tries none.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Write a page that shows a plan and a run of it, names the bottleneck, and says what would help."""
    from planner.cost.simulate import rescore
    from planner.report.diagnosis import diagnose
    from planner.report.html import report_page
    from planner.report.suggestions import suggest
    from planner.report.terminal import diagnosis_view, plan_view
    from planner.report.wording import is_estimated
    from planner.spec.files import write_text
    from planner.spec.plan import Plan
    from planner.spec.timeline import Timeline

    if plan.is_dir():
        plan, timeline = plan / PLAN, timeline or plan / TIMELINE
    check_output(output, plan, timeline)
    with results() as console:
        # The file may have been edited since its figures were written.
        chosen = rescore(Plan.load(plan))
        diagnosis = diagnose(chosen, Timeline.load(timeline) if timeline else None)
        with ProgressBars() as progress:
            suggestions = suggest(diagnosis, time_limit, progress) if time_limit else None
        write_text(output, report_page(diagnosis, suggestions))
        if as_json:
            summary = {
                "estimated": is_estimated(chosen.profile),
                "predicted_step_s": diagnosis.predicted.step_s,
                "measured_step_s": diagnosis.measured and diagnosis.measured.step_s,
                "bottleneck": diagnosis.bottleneck._asdict(),
                "summary": " ".join(diagnosis.sentences),
                "suggestions": [asdict(suggestion) for suggestion in suggestions or ()],
                "breakdown": {name: asdict(parts) for name, parts in diagnosis.breakdown.items()},
            }
            print_json(console, summary)
        else:
            console.print(plan_view(chosen, with_limit=False), diagnosis_view(diagnosis, suggestions or ()))
        say(f"Wrote {output}")
