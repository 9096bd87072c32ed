"""What the parts of one pipeline share."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from planner.driver.calls import CallState
from planner.driver.recovery import RecoveringDriver
from planner.errors import warn
from planner.frontend.tensors.weights import Weights
from planner.frontend.variant_cache import VariantCache
from planner.profiling.timing import Progress
from planner.program.optimizers import StepOn
from planner.report.progress import Display
from planner.spec.plan import Plan

Position = tuple[int, int | None]


@dataclass(frozen=True)
class JobOptions:
    """The arguments of `parallelize` that are neither the solver's nor the driver's."""

    plan: Plan | None
    keep_outputs: bool
    refresh: bool
    progress: Progress | None
    step_on: StepOn
    overlap: bool
    compile: bool
    checkpoint: Path | None
    cluster_file: Path | None


class JobState:
    """One model on one cluster. `Planner`, `Caller`, `Adopted` and `Saver` each act on it in their own way."""

    def __init__(self, model: nn.Module, driver: RecoveringDriver, options: JobOptions, display: Display) -> None:
        self.model, self.driver, self.options, self.display = model, driver, options, display
        self.calls = CallState()
        self.weights = Weights(driver, self.tell, self.calls.values_changed)
        self.variants = VariantCache(driver.retire, self.tell)
        self._told: set[str] = set()
        self.trained_at: Position | None = None
        """The `position` at the last training call."""
        self.snapshot_at: object = None
        """That of the snapshot, if it holds work and a step could begin from it."""
        self.buffers_changed_at: object = None
        """That at the last training call that changed buffers."""
        self.steps_by_hand = 0
        """Up to the last training call, the steps that the loop took without an optimizer."""
        self.random_after_step: dict[str, Any] | None = None

    @property
    def position(self) -> Position:
        """A value that changes with each step, also in a loop that has no optimizer and writes the weights itself."""
        recorder = self.driver.recorder
        return recorder.steps, None if recorder.has_optimizer else self.calls.weights_version

    @property
    def within_step(self) -> bool:
        """Whether a training call has been made since the last step."""
        return self.trained_at == self.position

    @property
    def stepped_by_hand(self) -> bool:
        """Whether a loop without an optimizer has written weights since its last training call."""
        return not (self.driver.recorder.has_optimizer or self.trained_at is None or self.within_step)

    @property
    def steps(self) -> int:
        """How many the weights have behind them."""
        return self.driver.recorder.steps + self.steps_by_hand + self.stepped_by_hand

    @property
    def resumable(self) -> bool:
        """Whether a step could begin again from here. Its first calls may have changed buffers."""
        return self.buffers_changed_at != self.position

    def tell(self, message: str) -> None:
        """Warn the user, once for each message."""
        if message not in self._told:
            self._told.add(message)
            warn(message)
