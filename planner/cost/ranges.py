"""Bytes and times of ranges of layers, for many ranges at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from planner.cost.offload import spills, with_fetches
from planner.errors import ConfigError
from planner.schedule.topology import Floats, Ints
from planner.spec.compression import Compression, packed_bytes
from planner.spec.profile import MAX_MICROBATCHES, Layer, Profile, Timing

T = TypeVar("T")


@dataclass(frozen=True)
class RangeWork:
    """What each range takes on one kind of device, for one micro-batch."""

    forward_s: Floats
    backward_s: Floats
    optimizer_s: Floats
    temporary_bytes: Floats
    unfit: NDArray[np.bool_]
    weight_s: Floats
    """The part of the backward that can be deferred."""


Stack = Sequence[int] | Sequence[Ints]
"""The ranges that one device runs, as an index for each of its stages; or as arrays, for many such devices at once."""


class _Shared(NamedTuple):
    """Weights that the same layers read."""

    nbytes: int
    trainable: bool
    layers: tuple[int, ...]
    readers: Ints
    """How many of the layers each range has."""


class SharedWeights(NamedTuple):
    """The weights that the stages of a device share, in bytes."""

    repeated: Floats
    """What a sum over the stages counts too often."""
    repeated_trainable: Floats
    tied: Floats
    """Trainable, and also read on another device."""


class ByLayer(NamedTuple):
    """The bytes of one micro-batch, in ranges that run a layer at a time."""

    inputs: Floats
    """The inputs of the layers that recompute."""
    kept: Floats
    """All that the other layers hold."""
    running: Floats
    """The most that one layer needs while it recomputes, its temporary memory included."""


class Tables:
    """A profile's layers as arrays. Activation sizes are for one sample."""

    def __init__(self, profile: Profile, compress: Compression | None = None) -> None:
        self.profile = profile
        self.layers = np.array(
            [
                (
                    layer.parameter_bytes,
                    layer.frozen_bytes,
                    layer.function_bytes,
                    layer.input_bytes_per_sample,
                    layer.result_bytes_per_sample,
                    not layer.replicable,
                    layer.saved_bytes_per_sample
                    if layer.deferred_bytes_per_sample is None
                    else layer.deferred_bytes_per_sample,
                )
                for layer in profile.layers
            ],
            dtype=float,
        ).T
        self.statistics = np.array([(layer.batch_norms, layer.statistics_bytes) for layer in profile.layers], float).T
        self.crossing_bytes = np.array([0.0, *(layer.output_bytes_per_sample for layer in profile.layers[:-1]), 0.0])
        """For each cut, from 0 to the number of layers."""
        self.wire_bytes = np.array([0.0, *(wire_bytes(layer, compress) for layer in profile.layers[:-1]), 0.0])
        """The same, if every cut is compressed as far as is allowed."""
        self._work: dict[tuple[str, int], Floats] = {}
        self._saved: dict[str, Floats] = {}

    def saved_bytes(self, kind: str, size: int) -> Floats:
        """What each layer holds from a micro-batch's forward to its backward, unless it recomputes."""
        hardware, offloaded = self.profile.hardware_of(kind)
        if hardware not in self._saved:
            own = (t.saved_bytes_per_sample for t in self.profile.timings if t.kind == hardware)
            rows = list(filter(None, own)) or [tuple(layer.saved_bytes_per_sample for layer in self.profile.layers)]
            self._saved[hardware] = np.max(rows, axis=0)
        fetched = offloaded.share * self.layers[2] if offloaded else 0
        return (self._saved[hardware] * size + fetched) * (self.profile.mode != "inference")

    def work(self, kind: str, size: int) -> Floats:
        """A kind's figures: a column for each layer, rows as in `RangeWork`, and a last row with the time of a call."""
        if (kind, size) not in self._work:
            hardware, offloaded = self.profile.hardware_of(kind)
            table = _interpolate(self.profile, hardware, size)
            self._work[kind, size] = with_fetches(table, self.profile, offloaded, size) if offloaded else table
        return self._work[kind, size]


class Ranges:
    """Sums over half-open ranges `[start, end)` of layers, one value for each. Activations are for one sample."""

    def __init__(self, tables: Tables, start: ArrayLike, end: ArrayLike) -> None:
        self.tables, self.profile = tables, tables.profile
        self.start, self.end = np.asarray(start, dtype=np.int64), np.asarray(end, dtype=np.int64)
        self.trains = self.profile.mode != "inference"
        weights, frozen, _, inputs, results, single, deferred = tables.layers
        self._layer_trainable = np.maximum(weights - frozen, 0) * self.trains
        self.weight_bytes, self.trainable_bytes = self._sum(weights), self._sum(self._layer_trainable)
        self.deferred_bytes = self._sum(deferred) * self.trains
        self.input_bytes, self.result_bytes = self._sum(inputs), self._sum(results)
        self.replicable = self._sum(single) == 0
        self.batch_norms, self.statistics_bytes = map(self._sum, tables.statistics)
        self.received_bytes, self.sent_bytes = tables.crossing_bytes[self.start], tables.crossing_bytes[self.end]
        self.tied_bytes = np.zeros(len(self.start))
        """Trainable bytes that the range shares with layers outside it."""
        self._repeats: list[tuple[int, NDArray[np.bool_], float]] = []
        self._shared: list[_Shared] = []
        self._count_shared_once()
        self._work: dict[tuple[str, int], RangeWork] = {}
        self._results: dict[object, Any] = {}

    def once(self, function: Callable[..., T], *arguments: Hashable, **named: Hashable) -> T:
        """Return `function(self, ...)`, computed at the first call. A search asks the same of many layouts."""
        if (key := (function, arguments, *named.items())) not in self._results:
            self._results[key] = function(self, *arguments, **named)
        return self._results[key]

    def _count_shared_once(self) -> None:
        shared: Counter[tuple[tuple[int, ...], bool]] = Counter()
        for weight in self.profile.shared_weights:
            if weight.layers:
                shared[tuple(sorted(set(weight.layers))), weight.trainable and self.trains] += weight.bytes
        for (layers, trainable), nbytes in shared.items():
            for earlier, later in pairwise(layers):
                both = (self.start <= earlier) & (later < self.end)
                self.weight_bytes = np.maximum(self.weight_bytes - nbytes * both, 0)
                if trainable:
                    self.trainable_bytes = np.maximum(self.trainable_bytes - nbytes * both, 0)
                    self._repeats.append((later, both, nbytes))
            held = np.searchsorted(layers, self.end) - np.searchsorted(layers, self.start)
            self._shared.append(_Shared(nbytes, trainable, layers, held))
            if trainable:
                self.tied_bytes += nbytes * ((held > 0) & (held < len(layers)))

    def offloaded_bytes(self, kind: str) -> Floats | float:
        """The weights and optimizer state that a device of this kind offloads."""
        if (offloaded := self.profile.hardware_of(kind)[1]) is None:
            return 0.0
        anchored = self._sum(np.array([layer.anchored_bytes for layer in self.profile.layers], dtype=float))
        frozen = np.maximum(self.weight_bytes - self.trainable_bytes - anchored, 0)
        state_ratio = min(offloaded.state_ratio, self.profile.optimizer_state_ratio)
        return offloaded.share * (frozen + self.trainable_bytes * state_ratio)

    def overlap(self, stack: Stack) -> SharedWeights:
        """What these ranges have in common, which one device holds once."""
        repeated = trained = tied = np.zeros(np.shape(stack[0]))
        for nbytes, trainable, layers, readers in self._shared:
            again, held = _copies(readers, stack) * nbytes, sum(readers[index] for index in stack)
            repeated = repeated + again
            if trainable:
                trained, tied = trained + again, tied + nbytes * ((held > 0) & (held < len(layers)))
        return SharedWeights(repeated, trained, tied)

    def optimizer_s(self, kind: str, size: int, stack: Stack) -> Floats:
        """The optimizer's time on a device that runs these ranges."""
        each_s, by_layer = self.work(kind, size).optimizer_s, self.tables.work(kind, size)[2]
        total_s = sum(each_s[index] for index in stack)
        for nbytes, trainable, layers, readers in self._shared if len(stack) > 1 else ():
            if trainable:
                part = nbytes / max(self._layer_trainable[layers[-1]], nbytes, 1)
                total_s = total_s - _copies(readers, stack) * by_layer[layers[-1]] * part
        return np.maximum(total_s, np.max([each_s[index] for index in stack], axis=0))

    def _sum(self, values: Floats) -> Floats:
        return _sum(values, self.start, self.end)

    def saved_bytes(self, kind: str, size: int) -> Floats:
        """What each range saves for one micro-batch, on this kind of device."""
        return self._sum(self.tables.saved_bytes(kind, size))

    def growth_bytes(self, kind: str, size: int) -> Floats:
        """The most by which a backward that defers adds to what is held."""
        deferred = self.tables.layers[6] * size * self.trains
        return self._sum(np.maximum(deferred - self.tables.saved_bytes(kind, size), 0))

    def by_layer(self, kind: str, size: int, count: int) -> ByLayer:
        """The activations of one micro-batch, where the first `count` layers of each range recompute one at a time."""
        tables, middle = self.tables, np.minimum(self.start + count, self.end)
        crossing = tables.crossing_bytes * size
        alive = tables.saved_bytes(kind, size) + crossing[1:] + tables.layers[4] * size
        running = alive + tables.work(kind, size)[3] + crossing[:-1] * spills(self.profile, kind)
        return ByLayer(
            _sum(crossing[:-1], self.start, middle),
            _sum(alive, middle, self.end) + crossing[middle] * (middle < self.end),
            _most(running, self.start, middle),
        )

    def freed_bytes(self, kind: str, size: int) -> Floats:
        """By how much the peak of a step's only backward is below all activations and all gradients together.

        It frees the one as it makes the other. A layer's output is counted with the next layer, which stays too.
        """
        own = self.tables.saved_bytes(kind, size)
        saved, gradients = (np.cumsum([0, *row]) for row in (own, self._layer_trainable))
        at_layer = np.append(saved[2:], saved[-1]) - gradients[:-1]
        peak = self._most(at_layer) - saved[self.start] + gradients[self.end]
        return np.maximum(self._sum(own) + self.trainable_bytes - peak, 0)

    def _most(self, values: Floats) -> Floats:
        return _most(values, self.start, self.end)

    def work(self, kind: str, size: int) -> RangeWork:
        """The times and temporary memory of each range, on this kind at this micro-batch size."""
        if (kind, size) not in self._work:
            forward, backward, optimizer, temporary, unfit, weight, call = self.tables.work(kind, size)
            optimizer_s = self._sum(optimizer)
            for layer, both, nbytes in self._repeats:
                optimizer_s -= both * (optimizer[layer] * nbytes / max(self._layer_trainable[layer], nbytes, 1))
            peak = self._most(temporary) if temporary.any() else np.zeros(len(self.start))
            self._work[kind, size] = RangeWork(
                self._sum(forward) + call[0],
                (self._sum(backward) + call[0]) * self.trains,
                np.maximum(optimizer_s, 0) * self.trains,
                peak,
                self._sum(unfit) > 0,
                self._sum(np.minimum(weight, backward)) * self.trains,
            )
        return self._work[kind, size]


def _sum(values: Floats, start: Ints, end: Ints) -> Floats:
    running = np.concatenate([[0.0], np.cumsum(values)])
    return running[end] - running[start]


def _most(values: Floats, start: Ints, end: Ints) -> Floats:
    return np.maximum.reduceat(np.append(values, 0), np.stack([start, end], axis=1).ravel())[::2]


def _copies(readers: Ints, stack: Stack) -> Ints:
    """How many stages read a shared weight, besides the first that does."""
    return np.maximum(sum((readers[index] > 0) * 1 for index in stack) - 1, 0)


def wire_bytes(layer: Layer, compress: Compression | None) -> float:
    """What a link carries for each sample, at the cut after the layer."""
    if compress is None:
        return layer.output_bytes_per_sample
    floats = layer.output_floats_per_sample
    packed = packed_bytes(compress, layer.output_bytes_per_sample / 4 if floats is None else floats)
    return min(packed + layer.output_exact_bytes_per_sample, layer.output_bytes_per_sample)


def split_batch(profile: Profile, microbatch_size: int) -> tuple[int, int]:
    """The number of a step's micro-batches, and the size of all but perhaps the last of a call, or of the step."""
    if (merged := profile.calls_in(microbatch_size)) > 1:
        return -(-profile.calls // merged), merged * profile.batch_size
    return profile.calls * -(-profile.batch_size // microbatch_size), min(microbatch_size, profile.batch_size)


def microbatch_sizes(profile: Profile, microbatch_size: int) -> list[int]:
    """The rows of each micro-batch of a step."""
    count, size = split_batch(profile, microbatch_size)
    if count > MAX_MICROBATCHES:
        raise ConfigError(
            f"The plan's step has {count:,} micro-batches, and the limit is {MAX_MICROBATCHES:,}. Raise its "
            "`microbatch_size`, or lower the profile's `batch_size`."
        )
    rows = profile.rows_per_step if size > profile.batch_size else profile.batch_size
    whole, rest = divmod(rows, size)
    return ([size] * whole + [rest] * (rest > 0)) * (profile.rows_per_step // rows)


def _interpolate(profile: Profile, kind: str, size: int) -> Floats:
    """The figures of a kind at any micro-batch size.

    Between profiled sizes the figures lie on a line, and above them they grow in proportion. Below them they follow
    the line through the two smallest, but never fall faster than the size.
    """
    timings = sorted((t for t in profile.timings if t.kind == kind), key=lambda timing: timing.microbatch_size)
    below = [timing for timing in timings if timing.microbatch_size <= size]
    above = [timing for timing in timings if timing.microbatch_size > size]
    nearest = below[-1] if below else above[0]
    base = _table(nearest)
    if nearest.microbatch_size == size:
        return base
    table = base * (size / nearest.microbatch_size)
    others = above if below else above[1:]
    if others:
        other = _table(others[0])
        part = (size - nearest.microbatch_size) / (others[0].microbatch_size - nearest.microbatch_size)
        line = base + (other - base) * part
        # The times of an unfit layer mean nothing, so there the smaller size alone is scaled.
        table = np.where(other[4] > 0, table, line if below else np.clip(line, table, base))
    table[[2, 4, 6]] = base[[2, 4, 6]]
    return table


def _table(timing: Timing) -> Floats:
    table = np.zeros((7, len(timing.forward_s)))
    rows = (timing.forward_s, timing.backward_s, timing.optimizer_s, timing.temporary_bytes, None, timing.weight_s)
    for row, values in enumerate(rows):
        if values is not None:
            table[row] = values
    table[:, list(timing.unfit)] = 0
    table[4, list(timing.unfit)], table[6] = 1, timing.call_s
    return table
