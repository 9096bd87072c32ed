"""The folder of `--record`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from planner.cli.options import PLAN, TIMELINE
from planner.cli.output import say

if TYPE_CHECKING:
    from planner.spec.plan import Plan
    from planner.spec.timeline import Timeline

RECORDED_STEPS = 15


def typical_step(recent: Sequence[Timeline], last: Timeline) -> Timeline:
    """The step of median length, since any one may have held a snapshot. Steps of an earlier plan do not count."""
    steps = [step for step in recent if step.memory_bytes.keys() == last.memory_bytes.keys()] or [last]
    return sorted(steps, key=lambda step: step.step_s)[(len(steps) - 1) // 2]


def write_record(folder: Path, plan: Plan, timeline: Timeline) -> None:
    """Write what `planner report` reads."""
    plan.save(folder / PLAN)
    timeline.save(folder / TIMELINE)
    timeline.save_trace(folder / "trace.json")
    say(f"Recorded the run. To see it: planner report {folder}")
