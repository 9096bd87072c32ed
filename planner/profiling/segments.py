"""Measures the pieces of a model, and joins them into the profile of one chain of layers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from planner.cost.scaling import enlarged
from planner.driver.command_queue import CommandQueue
from planner.profiling.devices import DeviceKind, find_kinds, packages_called
from planner.profiling.profiler import ProfileTarget, measure_layers, unmeasured, with_figures
from planner.profiling.proof import Prover
from planner.profiling.timing import Progress, warn_of_unfit
from planner.spec.profile import Layer, Profile, SharedWeight, Timing

_TIMES = ("forward_s", "backward_s", "weight_s", "optimizer_s")
_FLOPS_PER_BYTE = 256
"""A guess at what one row costs for each byte of weights, which only has to spread those over the devices."""


class WeightUse(NamedTuple):
    """A weight that a layer reads."""

    nbytes: int
    trains: bool


class Segment(NamedTuple):
    """The layers of one piece, with figures for the rows and micro-batch sizes of the model's call."""

    profile: Profile
    weights: Sequence[Mapping[str, WeightUse]]
    """Those of each layer, by key."""

    def _with(self, changes: Mapping[int, Mapping[str, Any]]) -> Segment:
        layers = (layer.model_copy(update=changes.get(at, {})) for at, layer in enumerate(self.profile.layers))
        return self._replace(profile=self.profile.model_copy(update={"layers": tuple(layers)}))

    def of_module(
        self, old_path: str, path: str, anchors: Sequence[str], keys: Mapping[str, str], trainable: Collection[str]
    ) -> Segment:
        """The same layers in a like module, whose weights have these `keys`."""
        weights = [
            {keys[k]: WeightUse(use.nbytes, keys[k] in trainable) for k, use in own.items()} for own in self.weights
        ]
        changes = {
            at: {
                "name": path + layer.name.removeprefix(old_path) if layer.name.startswith(old_path) else path,
                "anchor": anchors[at],
                "frozen_bytes": sum(use.nbytes for use in weights[at].values() if not use.trains),
            }
            for at, layer in enumerate(self.profile.layers)
        }
        return self._with(changes)._replace(weights=weights)

    def between(self, input_bytes: float, output_bytes: float) -> Segment:
        """The segment that gets so many bytes for each row from the driver, and passes so many on."""
        last = len(self.profile.layers) - 1
        changes: dict[int, dict[str, Any]] = {
            at: {"input_bytes_per_sample": 0 if at else input_bytes, "result_bytes_per_sample": 0}
            for at in range(last + 1)
        }
        changes[last] |= {"output_bytes_per_sample": output_bytes, "output_floats_per_sample": None}
        return self._with(changes)

    def grown(self, row_factor: float, factor: float) -> Segment:
        """The segment for rows that are so many times as large, and for calls that hold `factor` times as much."""
        if row_factor == factor == 1:
            return self
        profile = enlarged(enlarged(self.profile, row_factor), max(factor / row_factor, 1), temporaries=False)
        return self._replace(profile=profile.retimed(lambda timings: [each.slowed(factor) for each in timings]))

    def holding(self, nbytes: float) -> Segment:
        """The segment with so many more bytes that stay on its device, however much it recomputes."""
        fields = ("parameter_bytes", "frozen_bytes", "anchored_bytes")
        return self._with({0: {name: getattr(self.profile.layers[0], name) + int(nbytes) for name in fields}})


def measure_segments(
    targets: Sequence[ProfileTarget],
    sizes: Sequence[Mapping[int, int]],
    rows: int,
    queue: CommandQueue,
    *,
    refresh: bool,
    progress: Progress | None,
) -> tuple[list[DeviceKind], list[Segment]]:
    """Measure pieces. `sizes` has each one's micro-batch size, for each of those of a call of so many `rows`."""
    nodes = [node for target in targets for node in target.captured.chain.nodes]
    stepping = next((target.optimizer for target in targets if target.optimizer), None)
    kinds, bare = find_kinds(queue, packages_called(nodes, stepping)), list(map(unmeasured, targets))
    work = [(t, layers, sorted({*own.values()})) for t, (layers, _), own in zip(targets, bare, sizes, strict=True)]
    segments = []
    found = measure_layers(work, queue, Prover(queue), kinds, refresh=refresh, progress=progress)
    for (layers, profile), figures, own in zip(bare, found, sizes, strict=True):
        for kind in kinds:
            warn_of_unfit(kind, profile.layers, figures)
        uses = [
            {
                key: WeightUse(layers.trace.values[name].nbytes({}), name in layers.trace.roots)
                for name, key in own_weights
            }
            for own_weights in (stage.weights.items() for stage in layers.program.stages)
        ]
        segments.append(Segment(_for_rows(with_figures(profile, figures), own, rows), uses))
    return kinds, segments


def _for_rows(profile: Profile, sizes: Mapping[int, int], rows: int) -> Profile:
    """A piece may have other rows than the model, such as its tokens, or may not be cut into micro-batches at all."""
    timings = []
    for timing in profile.timings:
        for size in (size for size, own in sizes.items() if own == timing.microbatch_size):
            share = math.ceil(profile.batch_size / timing.microbatch_size) / math.ceil(rows / size)
            slowed = timing.slowed(share)
            passes = {name: (row[0] + slowed.call_s, *row[1:]) for name in _TIMES[:2] if (row := getattr(slowed, name))}
            timings.append(
                slowed.model_copy(update=passes | {"microbatch_size": size, "optimizer_s": timing.optimizer_s})
            )
    return enlarged(
        profile.model_copy(update={"timings": tuple(timings)}), profile.batch_size / rows, temporaries=False
    )


def guessed_segment(
    name: str,
    anchor: str,
    weights: Mapping[str, WeightUse],
    speeds: Mapping[str, float],
    sizes: Sequence[int],
    *,
    timed: bool,
) -> Segment:
    """One layer for a module that no call has reached. Unless it is `timed`, it only takes memory."""
    nbytes = sum(use.nbytes for use in weights.values())
    frozen_bytes = sum(use.nbytes for use in weights.values() if not use.trains)
    layer = Layer(
        name=name,
        anchor=anchor,
        parameter_bytes=nbytes,
        frozen_bytes=frozen_bytes,
        saved_bytes_per_sample=0,
        output_bytes_per_sample=0,
        replicable=False,
    )
    timings = [
        Timing(kind=kind, microbatch_size=size, forward_s=(seconds,), backward_s=(2 * seconds,))
        for kind, speed in speeds.items()
        for size, seconds in ((size, timed * size * nbytes * _FLOPS_PER_BYTE / speed) for size in sizes)
    ]
    profile = Profile(name=name, batch_size=1, layers=(layer,), timings=tuple(timings), optimizer_state_ratio=0)
    return Segment(profile, [weights])


def in_a_row(like: ProfileTarget, segments: Sequence[Segment], rows: int, state_ratio: float | None) -> Profile:
    """The profile of segments that run one after the other. `state_ratio` is the optimizer's, where no segment has
    measured it, or None for inference."""
    layers = [layer for segment in segments for layer in segment.profile.layers]
    returned = {"result_bytes_per_sample": layers[-1].output_bytes_per_sample, "output_bytes_per_sample": 0}
    layers[-1] = layers[-1].model_copy(update=returned)
    users: dict[tuple[str, WeightUse], list[int]] = {}
    for index, weights in enumerate(own for segment in segments for own in segment.weights):
        for item in weights.items():
            users.setdefault(item, []).append(index)
    shared = [
        SharedWeight(name=key, bytes=use.nbytes, layers=tuple(indices), trainable=use.trains)
        for (key, use), indices in users.items()
        if len(indices) > 1
    ]
    ratios = [
        s.profile.optimizer_state_ratio for s in segments if s.profile.mode != "inference" and s.profile.provenance
    ]
    joined = {
        "batch_size": rows,
        "mode": "inference" if state_ratio is None else "outputs",
        "optimizer_state_ratio": 0 if state_ratio is None else max(ratios, default=0) or state_ratio,
        "batch_statistics": None,
        "layers": tuple(layers),
        "timings": tuple(
            _joined_timing(segments, each.kind, each.microbatch_size) for each in segments[0].profile.timings
        ),
        "shared_weights": tuple(shared),
    }
    return unmeasured(like)[1].model_copy(update=joined)


def _joined_timing(segments: Sequence[Segment], kind: str, size: int) -> Timing:
    rows: dict[str, list[Any]] = {name: [] for name in (*_TIMES, "temporary_bytes", "saved_bytes_per_sample")}
    fused, unfit, reasons, start = list[int](), list[int](), list[str](), 0
    for segment in segments:
        timing = next(each for each in segment.profile.timings if (each.kind, each.microbatch_size) == (kind, size))
        for name, row in rows.items():
            row += getattr(timing, name) or [0] * len(segment.profile.layers)
        fused += [start + at for at in timing.fused_attention]
        unfit += [start + at for at in timing.unfit]
        reasons += timing.why_unfit or ()
        start += len(segment.profile.layers)
    known: Any = {name: tuple(row) for name, row in rows.items()}
    return Timing(
        kind=kind,
        microbatch_size=size,
        fused_attention=tuple(fused),
        unfit=tuple(unfit),
        why_unfit=tuple(reasons) or None,
        **known,
    )
