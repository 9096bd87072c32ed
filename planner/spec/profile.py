"""What was measured: the layers of a model, the devices, and the links between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Annotated

from planner.compat import pairwise
from planner.spec.files import Document, Record

MAX_LAYERS = 10_000
MAX_MICROBATCHES = 2**16
"""The most micro-batches in a step."""
_OFFLOADING = ", offloading on "
_FOR_EACH_LAYER = ("forward_s", "backward_s", "weight_s", "optimizer_s", "temporary_bytes", "saved_bytes_per_sample")


class Attention(Record):
    """What a layer's `scaled_dot_product_attention` makes for each pair of positions."""

    mask_bytes_per_sample: NonNegativeFloat
    score_bytes_per_sample: NonNegativeFloat
    """A fused kernel needs none of these."""
    arguments: str
    """What torch's choice of a kernel depends on, besides the device."""


class Layer(Record):
    """The sizes of one piece of the model, between two places where it can be cut."""

    name: str
    parameter_bytes: NonNegativeInt
    """Every parameter and buffer that the layer reads, shared ones included."""
    saved_bytes_per_sample: NonNegativeFloat
    """What the layer keeps for its backward, on a kind of device whose timings have no figure of their own."""
    output_bytes_per_sample: NonNegativeFloat
    """Everything that crosses a cut after this layer."""
    frozen_bytes: NonNegativeInt = 0
    """The part of `parameter_bytes` that has neither gradient nor optimizer state."""
    anchored_bytes: NonNegativeInt = 0
    """The part of `parameter_bytes` that cannot be offloaded."""
    function_bytes: NonNegativeInt = 0
    """The frozen weights that a custom `autograd.Function` reads. Once fetched, they stay until its backward."""
    input_bytes_per_sample: NonNegativeFloat = 0
    """Batch inputs that the driver sends to this layer."""
    result_bytes_per_sample: NonNegativeFloat = 0
    """Outputs that this layer returns to the driver."""
    computed_bytes_per_sample: NonNegativeFloat = 0
    """All values that the layer computes. It tells how memory scales to a batch of another shape."""
    attention: Attention | None = None
    """What grows with the square of the length, and is not among those values."""
    deferred_bytes_per_sample: NonNegativeFloat | None = None
    """What its weights' gradients need while they wait. By default as much as it saves."""
    output_floats_per_sample: NonNegativeFloat | None = None
    """How many floating-point numbers cross the cut, which compression could shrink. By default all, as float32."""
    output_exact_bytes_per_sample: NonNegativeFloat = 0
    """The other bytes that cross it."""
    replicable: bool = True
    """False where the layer updates buffers, which only one device can do in order."""
    batch_norms: NonNegativeInt = 0
    """How many times replicas would exchange statistics in the layer's forward, and again in its backward."""
    statistics_bytes: NonNegativeInt = 0
    """What each sends to each other in those exchanges of one pass."""
    anchor: str | None = None
    """The use of a parameter with which the layer begins. It finds the same cut in another capture of the model."""


class SharedWeight(Record):
    """Tensors that several layers read. A stage holds them once; stages that share them sum their gradients."""

    name: str
    bytes: NonNegativeInt
    layers: tuple[NonNegativeInt, ...]
    trainable: bool = True


class Timing(Record):
    """The times and temporary memory of each layer, on one kind of device, for one micro-batch."""

    kind: str
    microbatch_size: PositiveInt
    forward_s: tuple[NonNegativeFloat, ...]
    backward_s: tuple[NonNegativeFloat, ...]
    weight_s: tuple[NonNegativeFloat, ...] | None = None
    """The part of `backward_s` that can be deferred."""
    call_s: NonNegativeFloat = 0
    """What each forward and each backward of a stage takes besides its layers."""
    optimizer_s: tuple[NonNegativeFloat, ...] | None = None
    """One optimizer step over the layer's trainable parameters, shared ones included."""
    temporary_bytes: tuple[NonNegativeInt, ...] | None = None
    """The most that the layer needs while it runs, beyond its weights, their gradients and what it saves."""
    saved_bytes_per_sample: tuple[NonNegativeFloat, ...] | None = None
    """What each layer saves on this kind. The most of its micro-batch sizes counts for all."""
    fused_attention: tuple[NonNegativeInt, ...] = ()
    """The layers whose attention ran in a fused kernel."""
    unfit: tuple[NonNegativeInt, ...] = ()
    """Layers that this kind cannot run at this size, for lack of memory or of a kernel. Their times mean nothing."""
    why_unfit: tuple[str, ...] | None = None
    """The worker's words for each of those, where they are known."""

    def slowed(self, factor: float) -> Timing:
        """Copy the timing with every time multiplied by the factor."""
        rows = {name: getattr(self, name) for name in ("forward_s", "backward_s", "weight_s", "optimizer_s")}
        scaled = {name: row and tuple(seconds * factor for seconds in row) for name, row in rows.items()}
        return self.model_copy(update={**scaled, "call_s": self.call_s * factor})


class Backing(Record):
    """Where a device can keep what it offloads: in a file, of which the host's spare memory holds what it can."""

    disk_bytes: NonNegativeInt
    disk_bytes_per_s: PositiveFloat
    host_bytes: NonNegativeInt
    """The host's free memory."""
    host_bytes_per_s: PositiveFloat
    one_pool: bool
    """Whether the device's own memory is that too, as on a CPU or a Jetson."""


class Offloaded(Record):
    """What one device offloads, and how fast it comes back."""

    share: Annotated[float, Field(ge=0, le=1)]
    """The offloaded share of its frozen weights, and of its optimizer state."""
    state_ratio: NonNegativeFloat
    host_bytes_per_s: PositiveFloat
    disk_bytes_per_s: PositiveFloat | None = None
    """The disk's speed, or None where the host's memory holds it all."""
    activation_bytes: NonNegativeInt = 0
    """The room in the host's memory for the inputs of recomputed layers. With none, they stay on the device."""


class MeasuredDevice(Record):
    """What profiling found out about a device."""

    name: str
    kind: str
    host: str | None = None
    """Equal for workers that were found to run on one machine."""
    free_memory_bytes: NonNegativeInt | None = None
    memory_pool: str | None = None
    """Devices with one pool draw on the same free memory: CPU workers of a host, or a Jetson's CPU and GPU."""
    cpu_share: PositiveFloat = 1
    """The part of one core that a quota leaves it. The processor time of its links takes that much longer."""
    fills_idle_time: bool = True
    """Whether it computes deferred weights' gradients while it waits, and not only when `defer` says that it must."""
    description: str | None = None
    backing: Backing | None = None
    """Measured only where memory is short. Without it, the device offloads nothing."""


class MeasuredLink(Record):
    """One direction of a link. An end that is None is the driver. Without a bandwidth, the ends cannot connect."""

    source: str | None = None
    target: str | None = None
    bandwidth_bytes_per_s: PositiveFloat | None = None
    latency_s: NonNegativeFloat = 0
    cpu_s_per_byte: NonNegativeFloat = 0
    """Processor time that each end spends on a message, for each byte."""
    cpu_s_per_message: NonNegativeFloat = 0
    relayed: bool | None = None
    """Whether the way led through the driver."""


class GraphRewrite(Record):
    """How the model's graph is rewritten before it is cut into layers. All forms compute the same."""

    chunk_loss: bool = False
    split: dict[str, tuple[NonNegativeInt, ...]] = Field(default_factory=dict)
    """For each matrix that is split into shards, their bounds along its first dimension."""

    @model_validator(mode="after")
    def _ascending(self) -> GraphRewrite:
        for key, bounds in self.split.items():
            if len(bounds) < 3 or bounds[0] or any(start >= stop for start, stop in pairwise(bounds)):
                raise ValueError(f"the bounds of {key} are {list(bounds)}. Give three or more, rising from 0")
        return self

    def shards(self, key: str) -> dict[str, slice]:
        """The rows of each shard of a weight, by the shard's own key. One that is whole has none."""
        return {f"{key}[{start}:{stop}]": slice(start, stop) for start, stop in pairwise(self.split.get(key, ()))}


class OtherForm(Record):
    """The layers of a model in another form, which the solver may choose."""

    form: GraphRewrite
    layers: Annotated[tuple[Layer, ...], Field(max_length=MAX_LAYERS)]
    timings: tuple[Timing, ...]
    shared_weights: tuple[SharedWeight, ...] = ()


class Profile(Document):
    """A model's layers with their timings, and the devices and links that were measured."""

    format: Literal["planner-profile"] = "planner-profile"
    version: Literal[1] = 1
    name: str
    batch_size: PositiveInt
    """The rows of one call."""
    calls_per_step: PositiveInt = 1
    """The calls whose gradients add up to one optimizer step."""
    calls_alike: bool = False
    """Whether they have equal sizes, and can be merged. Timings above `batch_size` are those of merged calls."""
    reads_loss: bool = False
    """Whether the loop reads each call's loss before it makes the next call."""
    driver_s_per_call: NonNegativeFloat = 0
    """The loop's own time between such a read and its next call."""
    optimizer_state_ratio: NonNegativeFloat = 2.0
    mode: Literal["loss", "outputs", "inference"] = "loss"
    """What a call does. `loss`: forward and backward in any schedule. `outputs`: all forwards, a round trip through
    the driver, then all backwards. `inference`: forwards alone, with no gradients and no optimizer."""
    batch_statistics: Literal["whole", "summed"] | None = None
    """Set where layers such as BatchNorm take statistics over the batch. `whole`: a call is one micro-batch. `summed`:
    it may also be shared among replicas that sum those statistics. Only the option `microbatch_size` allows others."""
    compiled: bool = False
    """Whether an earlier release timed the layers under `torch.compile`. It changes no plan."""
    layers: Annotated[tuple[Layer, ...], Field(max_length=MAX_LAYERS)]
    timings: tuple[Timing, ...]
    shared_weights: tuple[SharedWeight, ...] = ()
    devices: tuple[MeasuredDevice, ...] = ()
    links: tuple[MeasuredLink, ...] = ()
    provenance: dict[str, str] = Field(default_factory=dict)
    form: GraphRewrite = Field(default_factory=GraphRewrite)
    """The form of `layers`. A plan's profile is in the form that the plan runs."""
    other_forms: tuple[OtherForm, ...] = ()
    offloaded: dict[str, Offloaded] = Field(default_factory=dict)
    """What each device offloads. The solver fills this in, in a plan's profile."""

    def in_each_form(self) -> list[Profile]:
        """This profile, and one for each other form, which has the rest as its others."""
        forms = [self._own_form(), *self.other_forms]
        return [
            self.model_copy(update={**dict(form), "other_forms": (*forms[:at], *forms[at + 1 :])})
            for at, form in enumerate(forms)
        ]

    def with_forms_of(self, others: Sequence[Profile]) -> Profile:
        """Copy the profile, with the layers of these as its other forms."""
        return self.model_copy(update={"other_forms": tuple(other._own_form() for other in others)})

    def _own_form(self) -> OtherForm:
        return OtherForm(**{name: getattr(self, name) for name in OtherForm.model_fields})

    def retimed(self, change: Callable[[Sequence[Timing]], Sequence[Timing]]) -> Profile:
        """Copy the profile, with the timings of each form changed."""
        others = tuple(other.model_copy(update={"timings": tuple(change(other.timings))}) for other in self.other_forms)
        return self.model_copy(update={"timings": tuple(change(self.timings)), "other_forms": others})

    def kind_on(self, device: str, hardware: str) -> str:
        """A device's kind for the cost model. One that offloads is a kind of its own."""
        return f"{hardware}{_OFFLOADING}{device}" if device in self.offloaded else hardware

    def hardware_of(self, kind: str) -> tuple[str, Offloaded | None]:
        """Undo `kind_on`: the kind that was timed, and what is offloaded."""
        hardware, _, device = kind.rpartition(_OFFLOADING)
        return (hardware, self.offloaded[device]) if hardware and device in self.offloaded else (kind, None)

    @property
    def calls(self) -> int:
        """The calls of a step. In inference, which has no optimizer, a step is one call."""
        return 1 if self.mode == "inference" else self.calls_per_step

    @property
    def rows_per_step(self) -> int:
        """The rows of all calls of a step."""
        return self.batch_size * self.calls

    @property
    def waits_for_calls(self) -> bool:
        """Whether the loop makes no call until it has the results of the one before."""
        return self.reads_loss or self.mode != "loss"

    @property
    def times_merged_calls(self) -> bool:
        """Whether it has timings of micro-batches that hold several calls."""
        return any(timing.microbatch_size > self.batch_size for timing in self.timings)

    def calls_in(self, microbatch_size: int) -> int:
        """How many calls are merged into one micro-batch of this size. Only those that wait in the queue can be."""
        if not self.calls_alike or self.waits_for_calls:
            return 1
        return max(min(microbatch_size // self.batch_size, self.calls), 1)

    @model_validator(mode="after")
    def _consistent(self) -> Profile:
        for form in (self._own_form(), *self.other_forms):
            _check_timings(form)
        return self


def _check_timings(form: OtherForm) -> None:
    count, seen = len(form.layers), set()
    for timing in form.timings:
        where = f"the timing of {timing.kind!r} at micro-batch size {timing.microbatch_size}"
        if (timing.kind, timing.microbatch_size) in seen:
            raise ValueError(f"{where} is given twice. Remove one")
        seen.add((timing.kind, timing.microbatch_size))
        for field in _FOR_EACH_LAYER:
            values = getattr(timing, field)
            if values is not None and len(values) != count:
                raise ValueError(f"{where} has {len(values)} values of {field} for {count} layers. Give one each")
    named = [*(i for t in form.timings for i in t.unfit), *(i for w in form.shared_weights for i in w.layers)]
    if named and max(named) >= count:
        raise ValueError(f"layer {max(named)} is named, but there are only {count}, counted from 0")
