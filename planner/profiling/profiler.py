"""Measures a captured model on a cluster."""

from __future__ import annotations

import datetime
import hashlib
import itertools
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from planner.capture.capture import Captured
from planner.cost.devices import resolve_devices
from planner.driver.command_queue import CommandQueue
from planner.errors import warn
from planner.profiling.devices import DeviceKind, find_kinds, measured_devices, packages_called, rounds
from planner.profiling.forms import is_tight, other_forms
from planner.profiling.layers import Layers, offered_layers
from planner.profiling.links import measure_links
from planner.profiling.merged import merged_sizes, merged_trial
from planner.profiling.proof import Prover
from planner.profiling.timing import Figures, LayerAtSize, Progress, measure_items, warn_of_unfit
from planner.program.batch import Batch, Values
from planner.program.optimizers import Description, is_elementwise, usual_state_ratio
from planner.protocol.job_messages import MeasureBacking
from planner.schedule.actions import Mode
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.profile import Backing, GraphRewrite, Layer, Profile, Timing

SPLITS = (1, 2, 4, 8, 16, 32)
"""Into how many micro-batches a call is tried."""

Measurements = dict[tuple[str, int], list[Figures]]
"""For each kind of device and micro-batch size, the figures of each layer."""


@dataclass(frozen=True)
class ProfileTarget:
    """One call of a model, ready to be measured."""

    name: str
    captured: Captured
    values: Values
    """What `Ends.start` gave."""
    read: Callable[[str], torch.Tensor]
    optimizer: Description | None
    unwanted: frozenset[str]
    model_digest: str
    example: tuple[Values, dict[str, int]] | None = None
    """The values and symbols of a smaller call, which is enough for a proof."""
    short_of_memory: bool = False
    """Whether a call has outgrown a plan, so that all is worth measuring that might save memory."""
    merges: bool = False
    """Whether calls like it may share a micro-batch."""

    def at(self, values: Values, symbols: dict[str, int]) -> ProfileTarget:
        """The same capture, with another call's inputs."""
        example = self.example or (self.values, self.captured.symbols)
        return replace(self, captured=replace(self.captured, symbols=symbols), values=values, example=example)

    @property
    def mode(self) -> Mode:
        if self.optimizer is None:
            return "inference"
        return "loss" if self.captured.chain.division.program.loss else "outputs"

    @property
    def rows(self) -> int:
        return self.captured.chain.division.program.interface.rows(self.captured.symbols)

    def batch(self, layers: Layers, size: int) -> Batch:
        """The call's values, cut into one micro-batch of `size` rows and the rest."""
        parts = [size, self.rows - size] if size < self.rows else [size]
        return Batch(layers.program, self.values, self.captured.symbols, parts)

    def other_forms(self, layers: Layers, profile: Profile, cluster: Cluster, options: Options) -> list[GraphRewrite]:
        """The forms that are worth trying beside the plain one, whose layers and profile are given."""
        elementwise = self.optimizer is None or is_elementwise(self.optimizer)
        machines = resolve_devices(profile, cluster, tuple(device.name for device in profile.devices))
        return other_forms(
            self.captured, layers, profile, machines, options, elementwise=elementwise, short=self.short_of_memory
        )

    def admitted_sizes(self) -> list[int]:
        """Micro-batch sizes worth a measurement. The smallest is among them, for when memory is short."""
        interface, symbols = self.captured.chain.division.program.interface, self.captured.symbols
        sizes = {math.ceil(self.rows / count) for count in SPLITS} | {min(interface.least_rows, self.rows)}
        return sorted(
            size for size in sizes if all(interface.admits(symbols, n) for n in interface.split(symbols, size))
        )


def model_digest(model: torch.nn.Module) -> str:
    """Hash the layout of the parameters, to tell a plan for this model from a plan for another."""
    layout = [(name, list(parameter.shape), str(parameter.dtype)) for name, parameter in model.named_parameters()]
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:16]


def _provenance() -> dict[str, str]:
    return {"date": datetime.date.today().isoformat(), "driver": f"torch {torch.__version__}"}


def unmeasured(target: ProfileTarget, form: GraphRewrite | None = None) -> tuple[Layers, Profile]:
    """A model's layers, and their profile as far as shapes tell it, with no timings."""
    form = form or GraphRewrite()
    layers, described = offered_layers(target.captured, target.unwanted, form, trains=target.optimizer is not None)
    program = layers.program
    return layers, Profile(
        form=form,
        name=target.name,
        batch_size=target.rows,
        optimizer_state_ratio=usual_state_ratio(target.optimizer) if target.optimizer else 0,
        mode=target.mode,
        batch_statistics="summed" if program.sums_statistics else "whole" if program.batch_statistics else None,
        layers=tuple(described),
        timings=(),
        shared_weights=layers.shared_weights(),
        provenance=_provenance() | {"model": target.model_digest},
    )


def measure_cluster(queue: CommandQueue, progress: Progress | None = None) -> Profile:
    """Profile the devices and links, with no model."""
    session = queue.session
    return Profile(
        name="cluster",
        batch_size=1,
        layers=(),
        timings=(),
        devices=measured_devices(session, find_kinds(queue)),
        links=measure_links(session, progress),
        provenance=_provenance(),
    )


def measure(
    target: ProfileTarget,
    queue: CommandQueue,
    prover: Prover,
    sizes: Sequence[int],
    options: Options,
    *,
    refresh: bool,
    progress: Progress | None,
) -> Profile:
    """Profile the devices, the links, and the layers at these micro-batch sizes, in each form that is worth it."""
    kinds, session = find_kinds(queue, packages_called(target.captured.chain.nodes, target.optimizer)), queue.session
    for kind in kinds:
        if session.workers[kind.devices[0]].lacks_bf16 and _uses_bf16(target.captured):
            warn(
                f"{', '.join(kind.devices)} ({kind.name}) has no bf16 arithmetic, so it is planned at the speed at "
                "which it emulates that. Use fp16 with a `GradScaler`, or fp32, to get more out of it."
            )

    def in_form(form: GraphRewrite, timed: Sequence[int] = ()) -> _Measured:
        layers, bare = unmeasured(target, form)
        timed = timed or [*sizes, *(merged_sizes(bare) if target.merges else ())]
        [figures] = measure_layers([(target, layers, timed)], queue, prover, kinds, refresh=refresh, progress=progress)
        devices = {"devices": measured_devices(session, kinds)}
        return _Measured(layers, with_figures(bare, figures).model_copy(update=devices), figures)

    plain = in_form(GraphRewrite())
    forms = target.other_forms(plain.layers, plain.profile, session.cluster, options)
    others = [in_form(form, sorted({size for _, size in plain.figures})) for form in forms]
    thriftiest = [plain, *others][-1]
    for kind in kinds:
        warn_of_unfit(kind, thriftiest.profile.layers, thriftiest.figures)
    profile = with_surroundings(plain.profile, queue, kinds, options, target.short_of_memory, progress)
    ratio = {"optimizer_state_ratio": thriftiest.profile.optimizer_state_ratio}
    return profile.with_forms_of([other.profile for other in others]).model_copy(update=ratio)


def with_figures(bare: Profile, figures: Measurements) -> Profile:
    """A profile with what was measured of its layers."""
    found = {
        "layers": tuple(_with_bytes(index, layer, figures) for index, layer in enumerate(bare.layers)),
        "timings": tuple(_timing(kind, size, row) for (kind, size), row in figures.items()),
        "optimizer_state_ratio": _state_ratio(bare, figures),
    }
    return bare.model_copy(update=found)


def with_surroundings(
    profile: Profile,
    queue: CommandQueue,
    kinds: Sequence[DeviceKind],
    options: Options,
    short_of_memory: bool,
    progress: Progress | None,
) -> Profile:
    """A profile with its devices and links. Where memory is short, those tell where they can offload to."""
    session = queue.session
    profile = profile.model_copy(update={"devices": (devices := measured_devices(session, kinds))})
    tight = short_of_memory or is_tight(profile, resolve_devices(profile, session.cluster, tuple(session.workers)))
    if tight if options.offload is None else options.offload:
        groups = rounds(session, list(session.workers))
        backings = {n: b for group in groups for n, b in queue.ask_one(dict.fromkeys(group, MeasureBacking())).items()}
        measured = {name: backing and Backing.model_validate(backing) for name, backing in backings.items()}
        devices = tuple(device.model_copy(update={"backing": measured[device.name]}) for device in devices)
        if options.offload and (lacking := [name for name, backing in measured.items() if not backing]):
            warn(f"{', '.join(lacking)} cannot write to its cache folder, and so offloads nothing. See `--cache-dir`.")
    return profile.model_copy(update={"devices": devices, "links": measure_links(session, progress)})


class _Measured(NamedTuple):
    layers: Layers
    profile: Profile
    figures: Measurements


def _strike_out_unproved(
    figures: Measurements,
    target: ProfileTarget,
    layers: Layers,
    prover: Prover,
    kinds: Sequence[DeviceKind],
) -> None:
    """Mark the layers that a device of a kind computes otherwise than the driver. One that fits at no size is not
    tried, since that could take its worker down."""
    captured = target.captured
    values, symbols = target.example or (target.values, captured.symbols)
    for kind in kinds:
        rows = [row for (name, _), row in figures.items() if name == kind.name]
        fitting = [at for at, layer in enumerate(zip(*rows, strict=True)) if not all("unfit" in f for f in layer)]
        for device in kind.devices:
            faults = prover.faults(device, layers, fitting, values, symbols, target.read, captured.device)
            for row, (index, reason) in itertools.product(rows, faults.items()):
                row[index] = {"unfit": reason}


def _uses_bf16(captured: Captured) -> bool:
    return any(value.dtype == torch.bfloat16 for value in captured.chain.trace.values.values())


def measure_layers(
    work: Sequence[tuple[ProfileTarget, Layers, Sequence[int]]],
    queue: CommandQueue,
    prover: Prover,
    kinds: Sequence[DeviceKind],
    *,
    refresh: bool,
    progress: Progress | None,
) -> list[Measurements]:
    """Measure and prove the layers of several captures together, each at its micro-batch sizes."""
    items: dict[str, LayerAtSize] = {}
    starts = itertools.accumulate((len(layers.program.stages) for _, layers, _ in work), initial=0)
    keys = [_add_items(*each, items, start) for each, start in zip(work, starts, strict=False)]
    found = measure_items(items, queue, kinds, refresh=refresh, progress=progress)
    measured = [_figures(*each, kinds, own, found) for each, own in zip(work, keys, strict=True)]
    for figures, (target, layers, _) in zip(measured, work, strict=True):
        _strike_out_unproved(figures, target, layers, prover, kinds)
    return measured


def _calls_in(target: ProfileTarget, size: int) -> int:
    return size if target.merges and target.rows == 1 else 1


def _add_items(
    target: ProfileTarget, layers: Layers, sizes: Sequence[int], items: dict[str, LayerAtSize], start: int
) -> dict[int, list[str]]:
    """Add what is to be timed of layers that are numbered from `start`. Returns their keys at each size."""
    interface, symbols, optimizer = layers.program.interface, target.captured.symbols, target.optimizer
    flavour = (
        "" if optimizer is None else repr([optimizer["module"], optimizer["name"], _switches(optimizer["groups"][0])])
    )
    batches = {size: target.batch(layers, 1 if _calls_in(target, size) > 1 else size) for size in sizes}
    keys: dict[int, list[str]] = {size: [] for size in sizes}
    for index, size in itertools.product(range(len(layers.program.stages)), sizes):
        own = interface.with_rows(symbols, size)
        key, make_request = layers.trial(index, batches[size], own, target.read, train=optimizer is not None)
        if (calls := _calls_in(target, size)) > 1:
            key, make_request = (
                f"{key} of {calls}",
                partial(merged_trial, make_request, calls, layers.trace, layers.program),
            )
        steps = optimizer if size == min(sizes) else None  # The optimizer's work does not depend on the batch.
        keys[size].append(key + flavour if steps else key)
        if keys[size][-1] not in items:
            estimated = layers.estimated_bytes(index, own, usual_state_ratio(steps) if steps else 0)
            shared = layers.weight_bytes(index)
            estimated += (calls - 1) * (estimated - shared)
            items[keys[size][-1]] = LayerAtSize(make_request, size, steps, estimated, start + index, shared)
    return keys


def _figures(
    target: ProfileTarget,
    layers: Layers,
    sizes: Sequence[int],
    kinds: Sequence[DeviceKind],
    keys: dict[int, list[str]],
    found: dict[str, dict[str, Figures]],
) -> Measurements:
    interface, symbols = layers.program.interface, target.captured.symbols
    figures: Measurements = {}
    for kind in kinds:
        rows = {size: [found[kind.name][key] for key in keys[size]] for size in sizes}
        for size, row in rows.items():
            for index, layer in enumerate(row):
                calls, own = _calls_in(target, size), interface.with_rows(symbols, size)
                measured = own, layer.get("temporary_bytes", 0) / calls, _saved_bytes(row, index) / calls
                summing_bytes = layers.summing_bytes(index, measured[0]) if size < target.rows else 0
                temporary_bytes = calls * layers.with_rebuilt_bytes(index, *measured) + summing_bytes
                row[index] = layer | {"temporary_bytes": temporary_bytes}
        steps_s = [{"optimizer_s": layer.get("optimizer_s", 0.0)} for layer in rows[min(sizes)]]
        figures |= {(kind.name, size): [a | b for a, b in zip(row, steps_s, strict=True)] for size, row in rows.items()}
    return figures


def _switches(settings: dict[str, Any]) -> list[Any]:
    """Which of an optimizer's settings are on. That decides its work, and their values do not."""
    return [(name, bool(value)) for name, value in settings.items() if name not in ("params", "lr", "initial_lr")]


def _saved_bytes(row: list[Figures], index: int) -> int:
    """What a layer saves. A value that it saves as its output, and the next layer as its input, is there once."""
    own, following = row[index], row[index + 1] if index + 1 < len(row) else {}
    twice = min(own.get("saved_output_bytes", 0), following.get("saved_input_bytes", 0))
    return own.get("saved_bytes", 0) - twice


def _with_bytes(index: int, layer: Layer, figures: Measurements) -> Layer:
    """Add the most that was measured on any kind of device."""
    measured = [
        (_saved_bytes(row, index) / size, row[index]["deferred_bytes"] / size)
        for (_, size), row in figures.items()
        if "unfit" not in row[index]
    ]
    most = map(max, zip(*measured, strict=True))
    return layer.model_copy(
        update=dict(zip(("saved_bytes_per_sample", "deferred_bytes_per_sample"), most, strict=False))
    )


def _timing(kind: str, size: int, row: list[Figures]) -> Timing:
    phases = ("forward_s", "backward_s", "weight_s", "optimizer_s")
    times = {name: tuple(layer.get(name, 0.0) for layer in row) for name in phases}
    return Timing(
        kind=kind,
        microbatch_size=size,
        call_s=statistics.median([layer["call_s"] for layer in row if "call_s" in layer] or [0.0]),
        temporary_bytes=tuple(int(layer.get("temporary_bytes", 0)) for layer in row),
        saved_bytes_per_sample=tuple(_saved_bytes(row, index) / size for index in range(len(row))),
        fused_attention=tuple(index for index, layer in enumerate(row) if layer.get("fused_attention")),
        unfit=tuple(index for index, layer in enumerate(row) if "unfit" in layer),
        why_unfit=tuple(layer["unfit"] for layer in row if "unfit" in layer) or None,
        **times,
    )


def _state_ratio(profile: Profile, figures: Measurements) -> float:
    pairs = [
        (own["state_bytes"], layer.parameter_bytes - layer.frozen_bytes)
        for row in figures.values()
        for own, layer in zip(row, profile.layers, strict=True)
        if "state_bytes" in own
    ]
    trainable_bytes = sum(trainable for _, trainable in pairs)
    return (
        round(sum(state for state, _ in pairs) / trainable_bytes, 3)
        if trainable_bytes
        else profile.optimizer_state_ratio
    )
