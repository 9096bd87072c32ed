"""Which other forms of a model are worth measuring. The solver chooses among those."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping

import numpy as np

from planner.capture.capture import Captured
from planner.capture.forms import splittable
from planner.capture.heads import find_heads
from planner.cost.devices import ResolvedDevice
from planner.cost.ranges import Tables
from planner.errors import warn
from planner.profiling.layers import Layers
from planner.spec.options import Options
from planner.spec.profile import GraphRewrite, Profile

_NOTABLE_LOGITS = 1 / 16
"""The share of the smallest device that one row's logits and their gradients must take for chunks to be tried."""
_COPIES_OF_LOGITS = 3
_CROWDING = 0.5
"""A layer whose weights and state take so much of the largest device is offered in shards."""
_SHARD_OF_MEMORY = 1 / 6
_SHARDS_FOR_A_SHARE = 3
"""For speed, a layer is split so finely that the fastest device's share of the work has so many shards."""
_LEAST_BYTES = 2**22
_MOST_SHARDS = 32


def is_tight(profile: Profile, machines: Mapping[str, ResolvedDevice]) -> bool:
    """Whether weights, state and a recomputed row take so much of the memory that offloading could matter."""
    pools = {machine.pool or name: machine.pool_bytes for name, machine in machines.items()}
    offered = min(sum(machine.memory_bytes for machine in machines.values()), sum(pools.values()))
    inputs = sum(layer.output_bytes_per_sample for layer in profile.layers) * (profile.mode != "inference")
    row = inputs + max(layer.saved_bytes_per_sample for layer in profile.layers)
    return sum(_held_bytes(profile)) + row > _CROWDING * offered


def _held_bytes(profile: Profile) -> list[float]:
    copies = (1 + profile.optimizer_state_ratio) * (profile.mode != "inference")
    return [layer.parameter_bytes + (layer.parameter_bytes - layer.frozen_bytes) * copies for layer in profile.layers]


def other_forms(
    captured: Captured,
    layers: Layers,
    profile: Profile,
    machines: Mapping[str, ResolvedDevice],
    options: Options,
    *,
    elementwise: bool,
    short: bool = False,
) -> list[GraphRewrite]:
    """The forms to try beside the plain one, whose profile is given. The thriftiest is last.

    Unless the optimizer is `elementwise`, only frozen weights are split. Where memory is known to be `short`, any
    head is tried in chunks.
    """
    division, forms = captured.chain.division, []
    one_row = division.program.interface.with_rows(captured.symbols, 1)
    logits = [layers.trace.values[head.loss.reads[0]].nbytes(one_row) for head in find_heads(division)]
    least_bytes = min(machine.memory_bytes for machine in machines.values())
    notable = short or _COPIES_OF_LOGITS * max(logits, default=0) > _NOTABLE_LOGITS * least_bytes
    if chunks := bool(logits) and (notable if options.chunk_loss is None else options.chunk_loss):
        forms.append(GraphRewrite(chunk_loss=True))
    names = [name for name in splittable(division) if elementwise or name not in layers.trace.roots]
    if split := {} if options.split is False else _split(layers, names, profile, machines, forced=bool(options.split)):
        forms.append(GraphRewrite(chunk_loss=chunks, split=split))
    if options.chunk_loss and not chunks:
        warn("`chunk_loss` has no effect: no linear layer of this model leads straight to a cross-entropy over labels.")
    if options.split and not split:
        warn("`split` has no effect: no matrix of this model can be split, or its optimizer needs each one whole.")
    return forms


def _split(
    layers: Layers, names: list[str], profile: Profile, machines: Mapping[str, ResolvedDevice], *, forced: bool
) -> dict[str, tuple[int, ...]]:
    trace, counts = layers.trace, Counter[str]()
    sizes = {name: trace.values[name].nbytes({}) for name in names}
    for stage, layer, count in zip(
        layers.program.stages, profile.layers, _shard_counts(profile, machines), strict=True
    ):
        for name in sizes.keys() & stage.weights.keys():
            if count > 1 and sizes[name] >= _LEAST_BYTES:
                counts[name] = max(counts[name], math.ceil(count * sizes[name] / layer.parameter_bytes))
    if forced and max(counts.values(), default=0) < 2:
        counts = Counter({name: 2 * len(machines) for name in names if 2 * sizes[name] > max(sizes.values())})
    rows = {name: trace.values[name].size({})[0] for name in names}
    counts = Counter({name: min(counts[name], _MOST_SHARDS, rows[name]) for name in names})
    return {
        trace.weights[name]: tuple(rows[name] * at // count for at in range(count + 1))
        for name, count in counts.items()
        if count > 1
    }


def _shard_counts(profile: Profile, machines: Mapping[str, ResolvedDevice]) -> list[int]:
    """For each layer, into how many parts it should go to fit, or to stop being the bottleneck."""
    offered, held = [machine.memory_bytes for machine in machines.values()], np.array(_held_bytes(profile))
    for_memory = (held > _CROWDING * max(offered)) * held / (_SHARD_OF_MEMORY * statistics.median(offered))
    tables, size = Tables(profile), min(timing.microbatch_size for timing in profile.timings)
    times = np.array([tables.work(machine.kind, size)[:2].sum(axis=0) for machine in machines.values()])
    speeds = 1 / np.maximum(times.sum(axis=1), 1e-9)
    loads = times[speeds.argmax()] * speeds.sum()  # In shares of the fastest device.
    return np.ceil(np.maximum(for_memory, (loads > 1.1) * loads * _SHARDS_FOR_A_SHARE)).astype(int).tolist()
