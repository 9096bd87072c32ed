"""What a driver asks of a worker's job. To add a command, define it here and give it a case in `worker/job.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Dict

import torch

from planner.program.graph import Graph
from planner.program.model import Stage
from planner.program.optimizers import Changes, Description
from planner.protocol.link_messages import Message
from planner.schedule.actions import Action
from planner.schedule.reduction import Step
from planner.spec.compression import Compression

WeightParts = Dict[str, Any]
"""Any of a weight's parts: `weight`, `grad` (a tensor or None) and `state` (the optimizer's dict for it).

A gradient travels dense. The `sparse_indices` of one that is sparse go beside it. With a `start`, a `weight` that
is written is only the rows from there on."""

PARTS = ("weight", "grad", "state")
GRADIENT_EDITS: dict[str, Callable[..., torch.Tensor]] = {
    name: getattr(torch.Tensor, name) for name in ("mul_", "div_", "zero_", "clamp_", "clamp_min_", "clamp_max_")
}


class CommandList(Message):
    """Carries commands, and is answered with a list of their results.

    One with a serial number changes the training state. It is sent again after an interruption, and runs only once.
    """

    commands: list[tuple[int | None, Message]]


# Profiling


class TrialLayer(Message):
    """A layer that can be tried without its model."""

    stage: Stage
    prepares: Graph
    """Computes what an earlier layer of the same stage would have."""
    given: dict[str, Any]
    made_up: dict[str, tuple[torch.dtype, list[int]]]
    trainable: list[str]
    train: bool
    autocast: str | None
    settings: dict[str, Any]


class MeasureSpeed(Message):
    """Asks for the floating-point operations that the device does in a second."""


class MeasureBacking(Message):
    """Asks where the device can keep what it offloads. The answer has the fields of a `Backing`, or is None."""


class AddLayer(Message):
    """Sets a layer up for the next `TimeLayers`. The answer is why it cannot run, or None."""

    layer: TrialLayer
    key: str
    microbatch_size: int
    optimizer: Description | None
    estimated_bytes: int


class TimeLayers(Message):
    """Asks for the figures of the layers that were added."""

    seconds: float
    """For about how long to time them. Each runs at least once."""


class ProveLayer(Message):
    """Asks for a sketch of a layer's outputs and gradients, to compare with the driver's."""

    layer: TrialLayer


# Stages and weights


class ExpectMemory(Message):
    """Tells a worker, before its first stage, how much the plan will take of the memory that its device draws on."""

    pool_bytes: int
    own_bytes: int


class LoadStage(Message):
    """Gives a worker a stage of a program."""

    program: int
    stage: Stage
    constants: dict[str, torch.Tensor]
    autocast: str | None
    index: int = 0


class Offload(Message):
    """Offloads a share of the weights to come: those that are frozen, and the others' optimizer state."""

    share: float
    trainable: list[str]
    anchored: list[str]
    """The weights that must not be offloaded."""


class UnloadStage(Message):
    """Drops a worker's stages of a program."""

    program: int


class KeepRetained(Message):
    """Frees all that the job's last session has left, but for these weights. The answer names those that are there."""

    keys: list[str]


class ReuseRetained(Message):
    """Takes over the parts of those that have these hashes. The answer names them, for each weight."""

    digests: dict[str, dict[str, str]]


class LoadCachedWeights(Message):
    """Fills weights from the worker's disk, by their hashes. The answer names those that are not there."""

    digests: dict[str, str]


class FindInFiles(Message):
    """Asks which weights the worker's own model files may have. The answer is a challenge, and those keys."""

    marks: dict[str, str]


class LoadFromFiles(Message):
    """Fills weights from those files, each by its mark and its digest after the challenge. The answer names them."""

    proofs: dict[str, tuple[str, str]]


class WriteWeights(Message):
    """Sets parts of weights, and caches those that have a digest."""

    entries: dict[str, WeightParts]
    digests: dict[str, str]


class ReadWeights(Message):
    """Asks for parts of weights, or only for their shapes and dtypes."""

    keys: list[str]
    parts: tuple[str, ...]
    outline: bool = False


class ForgetWeights(Message):
    """Drops weights, with their gradients and optimizer state."""

    keys: list[str]


# A call


class CallSettings(Message):
    """What all devices must know of a call, under any plan."""

    program: int
    wanted: list[str]
    """The results to bring back."""
    trainable: list[str]
    """Left empty, in a message and in the journal, for a call that joins others. It trains what they do."""
    seed: int
    torch_settings: dict[str, Any]
    repeat: bool
    """The call has run before, so buffers stay as they are."""
    buffers: dict[str, torch.Tensor]
    """For a repeat, the values that some buffers had the first time."""
    number: int = -1
    """Tells a call that leaves outputs on the workers from all others, however often it runs."""


class Neighbour(Message):
    """The stage on the other side of a cut."""

    owners: tuple[str, ...]
    """The device of each micro-batch."""
    compress: Compression | None


class Bucket(Message):
    """One device's share in summing some gradients."""

    index: int
    pieces: list[tuple[str, int, int]]
    """Each is a key, and a start and a stop within its flattened gradient."""
    parts: int
    steps: tuple[Step, ...]


class StageProgram(Message):
    """How a device runs one of its stages in a call."""

    index: int
    microbatches: int
    """The number of micro-batches that this device runs."""
    before: Neighbour | None
    after: Neighbour | None
    window: int
    """The most micro-batches, of all calls, whose activations it may hold."""
    recompute: int
    """How many of its first layers recompute one at a time, or `AT_ONCE`."""
    defer: int | None
    spills: bool = False
    """Whether the inputs of those layers wait in the host's memory."""
    replicas: tuple[str, ...] = ()
    """The devices that each have one share of the call's rows here, and sum BatchNorm's statistics."""


class Residence(Message):
    """The feeds that a stage finds on its device, and the results that it leaves there, each with its number."""

    takes: list[str]
    taken: list[int]
    leaves: list[str]
    left: list[int]
    rows: list[int]
    """The rows of each micro-batch, if there are several."""
    dims: dict[str, int]
    """The dimension that has those rows, for all that are left and for those that are taken in parts."""


class DeviceProgram(Message):
    """Begins a call on one device. Its actions follow as `Act`, each with its data, so that the first need not wait."""

    number: int
    call: CallSettings
    train: bool
    stages: list[StageProgram]
    resident: dict[int, Residence]
    """What stays on the device, by stage. All micro-batches of such a call go to one replica."""
    joins: bool = False
    """Whether the call overlaps the training calls before it, and adds to their pending gradients, or drops those."""
    first: int = 0
    """How many micro-batches those calls have."""
    reply: int | None = None
    """The number under which the results go to the driver, unasked, as soon as they are there."""
    with_logits: bool = False
    """Whether the call needs results that only its stages' `with_logits` give."""
    kept: tuple[str, ...] = ()
    """The results that stay on the device until the next call, in case the loop reads them."""
    seeds: tuple[int, ...] = ()
    """The seeds of several calls that are merged. Each value of an `Act`, and each result, is then a list of theirs."""


class Act(Message):
    """Queues an action. `values` are the gradients of a backward's results, or a forward's feeds."""

    call: int
    action: Action
    values: dict[str, Any]


class TakeResults(Message):
    """Asks for the results of a call's forwards."""

    call: int


class ReadKept(Message):
    """Asks for each micro-batch's `kept` results, if the latest call has this number in its settings."""

    number: int


class FinishBackward(Message):
    """Waits for all backwards, and sums their gradients among the holders.

    The answer names the weights that have a pending gradient, gives those of the feeds, and names the sparse ones.
    """

    number: int
    buckets: list[Bucket]


class RestoreBuffers(Message):
    """Takes back what a call that raised did to the buffers of the stages `after` one. With None, that is the stage
    that raised on this device, and the answer tells it."""

    call: int
    after: int | None


# Tensors that stay on a device between calls, such as a key-value cache


class OnDevice(Message):
    """Stands for such a tensor. As a command, it asks for it."""

    number: int


class SelectOnDevice(Message):
    """Makes new ones by `index_select`, as a beam search does."""

    numbers: list[int]
    sources: list[int]
    dim: int
    index: torch.Tensor
    last: list[int]
    """The sources that are freed at once, so that the cache is never there twice."""


class DropOnDevice(Message):
    """Frees those of them that the device has."""

    numbers: list[int]


# Gradients and steps


class CommitGradients(Message):
    """Adds the pending gradients, times `scale`, to those that the user sees."""

    scale: float
    keys: list[str]


class EditGradients(Message):
    """Applies one of `GRADIENT_EDITS` to gradients. None drops them."""

    operator: str | None
    arguments: tuple[Any, ...]
    keys: list[str]


class MeasureNorms(Message):
    """Asks for the norm of each of these gradients."""

    order: float
    keys: list[str]


class StepOptimizer(Message):
    """Takes an optimizer step. `changes` are those of the driver's part, with which the workers' must agree."""

    optimizer: Description
    changes: Changes
    awaited: bool = True
    """If not, the loop has gone on, so a step that raises leaves the worker useless until it is restored."""


class TakeReport(Message):
    """Asks for a `WorkerReport` of all since the last."""


class WorkerReport(Message):
    """What a worker did, with times on its own clock."""

    events: list[tuple[str, int | None, int | None, float, float]]
    """Each is a kind, a stage, a micro-batch, a start and an end."""
    transfers: list[tuple[str, int, float, float]]
    """What came across cuts: a sender, a micro-batch, and when it was sent, on the sender's clock, and arrived."""
    memory_bytes: int
    changes: Changes
