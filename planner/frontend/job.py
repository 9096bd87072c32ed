"""What the parts of one pipeline share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from planner.driver.checkpointer import Checkpointer
from planner.driver.interface import JobDriver
from planner.errors import warn
from planner.frontend.backward import Backwards
from planner.frontend.graph_cache import GraphCache
from planner.frontend.integrations.trainer_loop import trainers_go_ahead
from planner.frontend.last_resort import LastResort
from planner.frontend.refusals import short_refusals
from planner.frontend.tensors.future import Tape
from planner.frontend.tensors.weights import Weights
from planner.profiling.timing import Progress
from planner.program.optimizers import StepOn
from planner.report.progress import Display
from planner.spec.plan import Plan

if TYPE_CHECKING:
    from planner.frontend.optimizers.adoption import Adopted


@dataclass(frozen=True)
class JobOptions:
    """The arguments of `parallelize` that are neither the solver's nor the driver's."""

    plan: Plan | None
    keep_outputs: bool = False
    refresh: bool = False
    progress: Progress | None = None
    step_on: StepOn = None
    overlap: bool = False


class JobState:
    """One model on one cluster. `Planner`, `Caller`, `Adopted` and `Saver` each act on it in their own way."""

    optimizers: Adopted
    pipeline: object
    """The user's handle, which so lasts as long as the model, with or without a name."""

    def __init__(self, model: nn.Module, driver: JobDriver, options: JobOptions, display: Display) -> None:
        self.model, self.driver, self.options, self.display = model, driver, options, display
        driver.terminal = display
        self.tape = Tape(driver.lock)
        self.weights = Weights(driver, self.tell, driver.values_changed)
        self.graphs = GraphCache(driver.retire)
        self.capturing = False
        """Whether a capture is under way. Every forward of the model then has to be the ordinary one."""
        self._told: set[str] = set()
        self.checkpointer = Checkpointer(driver)
        self.last_resort = LastResort(self)
        self.backwards = Backwards(self)
        self.weights.patches.enter_context(short_refusals())
        self.weights.patches.enter_context(trainers_go_ahead())

    def tell(self, message: str) -> None:
        """Warn the user, once for each message."""
        if message not in self._told:
            self._told.add(message)
            warn(message)
