"""Which device runs which layers, and what that is predicted to cost."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from planner.spec.cluster import Cluster
from planner.spec.compression import Compression
from planner.spec.files import Document, Record
from planner.spec.options import Objective, Options, ScheduleName
from planner.spec.profile import Profile

BaselineName = Literal["single device", "data parallel", "even split", "split by memory"]
AT_ONCE = -1
"""In the place of a number of layers that recompute one at a time: all recompute together, from their stage's input."""


class PlannedStage(Record):
    """A range of layers, the devices that run it, and how they run it."""

    devices: tuple[str, ...]
    """Several devices are replicas. A device may run several stages, if none of them has replicas."""
    layers: tuple[NonNegativeInt, NonNegativeInt]
    """A half-open range."""
    recompute: bool = False
    """Whether layers run their forward again in the backward, so that only their inputs are kept until then."""
    recomputed_layers: PositiveInt | None = None
    """With `recompute`, how many do, from the stage's first on and one at a time. By default all do: one at a time, or
    all at once from the stage's input where that needs less memory."""
    shares: tuple[PositiveFloat, ...] | None = None
    """The replicas' relative shares of the micro-batches; equal by default."""
    warmup: PositiveInt | None = None
    """Under 1F1B, the micro-batches that the stage, all replicas together, has in flight. By default one for each
    device from here to the pipeline's end, and 1 on the last stage. It is raised to that of any later stage."""
    defer: NonNegativeInt | None = None
    """Split each backward, and compute the weights' gradients this many backwards after the inputs'."""
    compress: Compression | None = None
    """The rounding of what the stage sends to the next, and the gradients that come back. It changes the result."""

    @property
    def recomputed(self) -> range:
        """The layers whose forward runs twice."""
        return range(*self.layers)[: self.recomputed_layers if self.recompute else 0]


def row_shares(profile: Profile, stages: Sequence[PlannedStage]) -> int:
    """How many replicas share the rows of a call and sum its BatchNorm's statistics. Every stage needs that many, with
    equal shares. 1 where none do."""
    counts = {1 if stage.shares else len(stage.devices) for stage in stages}
    return counts.pop() if profile.batch_statistics == "summed" and len(counts) == 1 else 1


class StageCost(Record):
    """What a stage is predicted to take. Times are for one micro-batch on its slowest replica."""

    forward_s: float
    backward_s: float
    """A micro-batch's backward, with the repeated forward of the layers that recompute."""
    transfer_s: float
    """From sending one micro-batch to its arrival at the next stage; 0 on the last."""
    sync_s: float
    """The time to sum a step's gradients, the part that overlaps the backward included."""
    optimizer_s: float
    in_flight: int
    """The most micro-batches whose activations one replica holds."""


class Predicted(Record):
    """The simulator's step time and memory for a plan."""

    step_s: float
    memory_bytes: dict[str, int]
    offered_bytes: dict[str, int] = Field(default_factory=dict)
    """What each device in use may take, where that is known."""
    busy_s: dict[str, float] = Field(default_factory=dict)
    """The time for which each device computes in a step."""
    microbatches: int | None = None
    stages: tuple[StageCost, ...] = ()


class SolverResult(Record):
    """How the search ended, and how far the plan is from its lower bound."""

    status: str
    """`optimal`: the plan meets the bound. `ranked`: the search finished, and the simulator chose among the plans
    that it left. `feasible`: the search stopped early, at its effort or its time limit. `edited`: the plan was
    changed after solving. `retimed`: its choices are the solver's, and the figures are later ones, as of a run."""
    gap: float
    """`(value_s - bound_s) / value_s`."""
    seconds: float
    objective: Objective = "step"
    value_s: float | None = None
    """This plan's value under the objective: its simulated step, or its slowest stage or link."""
    bound_s: float | None = None
    """No plan among those that `covers` describes has a lower value."""
    best_value_s: float | None = None
    """Set only where value and bound are those of a formula: the lowest value that the search found."""
    covers: str | None = None
    backend: str | None = None
    fingerprint: str | None = None
    """A digest of the profile, cluster and options for which the bound holds."""


class Limit(Record):
    """What keeps the step from being shorter."""

    kind: Literal["device", "link", "memory", "bubble", "sync"]
    devices: tuple[str, ...]
    text: str


class Baseline(Record):
    """A plan made without the solver, with its simulated time or the reason why there is none."""

    name: BaselineName
    step_s: float | None = None
    reason: str | None = None
    stages: tuple[PlannedStage, ...] = ()
    microbatch_size: int | None = None
    allowed: bool = True
    """False where the options rule it out, as `stages=3` does a single device. Only then, or under the
    objective `bottleneck`, can it beat the plan."""
    simulated: bool = True
    """False where `step_s` is the formula's value: for a very long simulation of a plan that is far behind."""


class Explanation(Record):
    """What limits a plan, why it leaves devices out, and how the baselines compare."""

    limit: Limit
    unused: dict[str, str] = Field(default_factory=dict)
    """For each device that was left out, a sentence that says why."""
    baselines: tuple[Baseline, ...] = ()


class Plan(Document):
    """The stages and schedule of a pipeline, with the profile, cluster and options that it was solved for."""

    format: Literal["planner-plan"] = "planner-plan"
    version: Literal[1] = 1
    microbatch_size: PositiveInt
    schedule: ScheduleName
    stages: tuple[PlannedStage, ...]
    predicted: Predicted
    solver: SolverResult
    explanation: Explanation | None = None
    options: Options = Field(default_factory=Options)
    profile: Profile
    cluster: Cluster

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices in use, each once, from the first stage to the last."""
        return tuple(dict.fromkeys(name for stage in self.stages for name in stage.devices))

    @property
    def row_shares(self) -> int:
        """How many replicas share the rows of a call and sum its BatchNorm's statistics."""
        return row_shares(self.profile, self.stages)

    @property
    def consented_size(self) -> int | None:
        """The size of the micro-batches that the user lets BatchNorm see, unless the plan gives it the whole batch."""
        return self.options.microbatch_size if self.row_shares == 1 else None

    def __str__(self) -> str:
        """A short table. The report builds on this module, so it is imported only when it is asked for."""
        return importlib.import_module("planner.report.terminal").plan_text(self)

    def _repr_html_(self) -> str:
        """The plan as HTML, for notebooks."""
        return importlib.import_module("planner.report.html").plan_fragment(self)

    @model_validator(mode="after")
    def _consistent(self) -> Plan:
        if not self.stages:
            raise ValueError("the plan has no stages. Give at least one")
        _check_layers(self.stages, len(self.profile.layers))
        _check_devices(self.stages, [device.name for device in self.cluster.devices])
        if self.cluster.key is not None:
            # Plans get passed around, so they do not say where the credentials are.
            object.__setattr__(self, "cluster", self.cluster.model_copy(update={"key": None}))
        return self


def _check_layers(stages: tuple[PlannedStage, ...], count: int) -> None:
    reached = 0
    for index, stage in enumerate(stages):
        start, end = stage.layers
        if start != reached:
            raise ValueError(
                f"stage {index} begins at layer {start}, but the stages before it end at {reached}. "
                f"Ranges are half-open and leave no gap: begin it at {reached}"
            )
        if end <= start:
            raise ValueError(f"stage {index} has the empty range [{start}, {end}). Give it a layer, or remove it")
        reached = end
    if reached != count:
        raise ValueError(f"the last stage ends at layer {reached}, but the profile has {count}. End it at {count}")


def _check_devices(stages: tuple[PlannedStage, ...], known: list[str]) -> None:
    names = set(known)
    first: dict[str, int] = {}
    for index, stage in enumerate(stages):
        if not stage.devices:
            raise ValueError(f"stage {index} has no device. Name at least one")
        if stage.shares is not None and len(stage.shares) != len(stage.devices):
            raise ValueError(
                f"stage {index} has {len(stage.shares)} shares for {len(stage.devices)} devices. "
                "Give one each, or remove `shares`"
            )
        for name in stage.devices:
            if name not in names:
                raise ValueError(f"stage {index} names the unknown device {name!r}. Use one of: {', '.join(known)}")
            if first.get(name) == index:
                raise ValueError(f"stage {index} uses {name!r} a second time. Name each replica once")
            earlier = first.setdefault(name, index)
            if earlier != index and len(stage.devices) + len(stages[earlier].devices) > 2:
                raise ValueError(
                    f"stage {index} uses {name!r} a second time, after stage {earlier}. A device may run several "
                    "stages only if none of them has replicas: leave it alone in both, or name it once"
                )
