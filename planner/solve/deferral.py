"""Layouts whose later stages leave their weights' gradients for the time in which the pipeline drains."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from planner.cost.layout import Layout, Setting
from planner.cost.ranges import split_batch
from planner.schedule.orders import windows
from planner.solve.warmup import with_windows


def deferring(setting: Setting, layout: Layout) -> Iterator[list[Layout]]:
    """Each list is one way, followed by its variants that need less memory.

    A stage is idle at the end for one backward of each stage before it, so it defers by about their number. It is
    idle at the start until its first gradient is back, which further forwards can fill.
    """
    count, _ = split_batch(setting.profile, layout.microbatch_size)
    usual = windows(layout.stages, layout.schedule, count, setting.profile.mode)
    after = range(len(usual) - 1, -1, -1)
    deeper = [max(size, min(2 * stages + 1, count)) for size, stages in zip(usual, after, strict=True)]
    deep = with_windows(
        layout, deeper, [0 if stage.warmup else size for stage, size in zip(layout.stages, usual, strict=True)]
    )
    for base, factor in ((layout, 1), (deep, 1), (deep, 2), (deep, 4)):
        yield [_with_lags(base, factor, most) for most in dict.fromkeys((count - 1, 1, 0))]


def _with_lags(layout: Layout, factor: int, most: int) -> Layout:
    """Nobody waits for the first stage's gradients."""
    stages = (
        stage.model_copy(update={"defer": min(-(-index * factor // len(stage.devices)), most) if index else None})
        for index, stage in enumerate(layout.stages)
    )
    return replace(layout, stages=tuple(stages))
