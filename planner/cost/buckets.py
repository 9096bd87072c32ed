"""The gradients that devices must sum, in the order in which the runtime sums them."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout, Setting
from planner.cost.ranges import split_batch
from planner.schedule.reduction import BUCKET_BYTES


class GradientRun(NamedTuple):
    """Gradients with the same holders that are ready together: one bucket, or several for a large layer."""

    nbytes: float
    done: dict[int, float]
    """For each stage that holds them, the part of its last backward after which they are ready."""


def gradient_runs(setting: Setting, layout: Layout) -> list[GradientRun]:
    """List the gradients that must be summed, in the order in which the backward yields them."""
    profile, stages = setting.profile, layout.stages
    if profile.mode == "inference" or not (profile.shared_weights or any(len(s.devices) > 1 for s in stages)):
        return []
    ends = [stage.layers[1] for stage in stages]
    own = [layer.parameter_bytes - layer.frozen_bytes for layer in profile.layers]
    tensors: list[tuple[list[int], int]] = []
    for weight in profile.shared_weights:
        if weight.trainable and weight.layers:
            tensors.append((sorted(set(weight.layers)), weight.bytes))
            for layer in tensors[-1][0]:
                own[layer] -= weight.bytes
    for stage in stages:
        if len(stage.devices) > 1:
            tensors += [([layer], own[layer]) for layer in range(*stage.layers)]
    progress = _progress(setting, layout)
    runs: list[GradientRun] = []
    filling: dict[tuple[int, ...], GradientRun] = {}
    for layers, nbytes in sorted(tensors, key=lambda tensor: -tensor[0][0]):
        # A stage's gradient is whole once its backward has passed the earliest of its layers that read the tensor.
        done = {bisect_right(ends, layer): progress[layer] for layer in reversed(layers)}
        if nbytes > 0 and len({name for stage in done for name in stages[stage].devices}) > 1:
            holders = tuple(done)
            earlier = filling.pop(holders, None)
            filling[holders] = GradientRun(nbytes + (earlier.nbytes if earlier else 0), done)
            if filling[holders].nbytes >= BUCKET_BYTES:
                runs.append(filling.pop(holders))
    return runs + list(filling.values())


def _progress(setting: Setting, layout: Layout) -> list[float]:
    """For each layer, the part of its stage's backward that is over once it has passed the layer."""
    _, size = split_batch(setting.profile, layout.microbatch_size)
    progress: list[float] = []
    for stage in layout.stages:
        forward, backward = setting.tables.work(setting.machines[stage.devices[0]].kind, size)[:2, slice(*stage.layers)]
        again_s = forward * (np.arange(len(forward)) < len(stage.recomputed))
        passed_s = np.cumsum((backward + again_s)[::-1])[::-1]
        progress += (passed_s / passed_s[0]).tolist() if passed_s[0] else [1.0] * len(passed_s)
    return progress
