"""Timings for devices that are not at hand, from the layers' FLOPs and bytes and the devices' peak figures."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import psutil
import torch

from planner.errors import ConfigError, warn
from planner.profiling.layers import Layers
from planner.profiling.profiler import ProfileTarget, unmeasured
from planner.profiling.work import count_work
from planner.spec.catalogue import Figures
from planner.spec.cluster import Cluster, LinkSpeed
from planner.spec.figures import figures_by_kind, is_this_cpu
from planner.spec.options import Options
from planner.spec.profile import GraphRewrite, MeasuredDevice, Profile, Timing
from planner.spec.units import parse_bandwidth, parse_bytes

Work = Callable[[int], Sequence[tuple[float, float, float, float]]]
"""For a micro-batch size, each layer's forward FLOPs, forward bytes, backward FLOPs and backward bytes."""

# Assumptions, not fits: the share of a datasheet's peak that kernels reach, the share of its memory that a job gets,
# and the cost of starting a layer's operators.
_SHARE_OF_PEAK = 0.75
_SHARE_OF_MEMORY = 0.9
_LAUNCH_S = 50e-6
_ASSUMED_LINK = "1GbE"
_MAX_MICROBATCH_SIZE = 256


@dataclass(frozen=True)
class Rates:
    """What a kind of device sustains."""

    flops_per_s: float
    bytes_per_s: float

    def seconds(self, flops: float, moved_bytes: float) -> float:
        """The time of a layer that does this much work."""
        # A layer mixes operators bound by arithmetic with operators bound by memory, and runs them in turn.
        return flops / self.flops_per_s + moved_bytes / self.bytes_per_s + _LAUNCH_S


def estimate(
    profile: Profile,
    work: Work,
    cluster: Cluster,
    dtype: torch.dtype = torch.float32,
    microbatch_size: int | None = None,
    figures: Mapping[str, Figures] | None = None,
) -> tuple[Profile, Cluster]:
    """Give timings to a profile that has none, and a speed to each link that has none. Contacts no worker.

    `figures` are by kind, and by default the catalogue's.
    """
    figures = figures or figures_by_kind(cluster)
    if dtype == torch.bfloat16 and (lacking := [kind for kind, own in figures.items() if own.bf16_tflops is None]):
        warn(
            f"There is no bf16 arithmetic on {', '.join(lacking)}, so the estimate takes the fp32 rate there, "
            "and emulated bf16 may be slower still. Use fp16 or fp32 weights, or leave those devices out."
        )
    rates: dict[str, Rates] = {}
    devices = []
    for device in cluster.devices:
        if is_this_cpu(device):
            kind = device.kind or f"this CPU, {device.threads or 1} thread(s)"
            if kind not in rates:
                rates[kind] = _cpu_rates(device.threads or 1, dtype)
            free, pool = psutil.virtual_memory().available, "this machine"
        else:
            kind, pool = device.kind or "", None
            rates[kind], free = _sheet_figures(figures[kind], dtype)
            # The catalogue has one size of each board, so a size that the user gives is believed.
            free = device.memory_bytes or free
        devices.append(MeasuredDevice(name=device.name, kind=kind, free_memory_bytes=free, memory_pool=pool))
    limit = min(profile.batch_size, _MAX_MICROBATCH_SIZE)
    sizes = [microbatch_size] if microbatch_size else [2**power for power in range(limit.bit_length())]
    counts = {size: work(size) for size in sizes}
    timings = [_timing(profile, kind, rates[kind], size, counts[size]) for kind in rates for size in sizes]
    provenance = {**profile.provenance, "estimated": "from FLOPs, bytes and peak figures; no layer was timed"}
    update = {"timings": tuple(timings), "devices": tuple(devices), "provenance": provenance}
    return profile.model_copy(update=update), _with_links(cluster)


def estimate_forms(
    target: ProfileTarget, cluster: Cluster, dtype: torch.dtype, options: Options, figures: Mapping[str, Figures]
) -> tuple[Profile, Cluster]:
    """Estimate a model in its plain form, and in the others that are worth it."""

    def in_form(form: GraphRewrite, cluster: Cluster) -> tuple[Layers, Profile, Cluster]:
        layers, bare = unmeasured(target, form)
        work = partial(count_work, target, layers)
        return layers, *estimate(bare, work, cluster, dtype, options.microbatch_size, figures)

    layers, plain, linked = in_form(GraphRewrite(), cluster)
    others = [in_form(form, linked)[1] for form in target.other_forms(layers, plain, linked, options)]
    return plain.with_forms_of(others), linked


def _timing(
    profile: Profile, kind: str, rates: Rates, size: int, counts: Sequence[tuple[float, float, float, float]]
) -> Timing:
    # A step reads the gradient, and reads and writes the weights and each state.
    passes = 3 + 2 * profile.optimizer_state_ratio
    return Timing(
        kind=kind,
        microbatch_size=size,
        forward_s=tuple(rates.seconds(*layer[:2]) for layer in counts),
        backward_s=tuple(rates.seconds(*layer[2:]) if any(layer[2:]) else 0.0 for layer in counts),
        optimizer_s=tuple(
            passes * (layer.parameter_bytes - layer.frozen_bytes) / rates.bytes_per_s for layer in profile.layers
        ),
    )


def _sheet_figures(sheet: Figures, dtype: torch.dtype) -> tuple[Rates, int]:
    """The rates and the usable memory of a device with these peak figures."""
    if dtype.itemsize > 4:
        raise ConfigError(f"The catalogue has no figures for {dtype}. Estimate in float32, or profile the devices.")
    tflops = {torch.float16: sheet.fp16_tflops, torch.bfloat16: sheet.bf16_tflops}.get(dtype) or sheet.fp32_tflops
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        tflops = sheet.tf32_tflops or tflops
    rates = Rates(tflops * 1e12 * _SHARE_OF_PEAK, parse_bandwidth(sheet.memory_bandwidth) * _SHARE_OF_PEAK)
    return rates, int(parse_bytes(sheet.memory) * _SHARE_OF_MEMORY)


def _cpu_rates(threads: int, dtype: torch.dtype) -> Rates:
    """A CPU has no datasheet figure worth using, so time one product and one sum of this machine's."""
    matrix, vector = torch.ones(512, 512, dtype=dtype, device="cpu"), torch.ones(2**25, dtype=dtype, device="cpu")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        flops_per_s = 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))
        bytes_per_s = 2 * vector.nbytes / min(timeit.repeat(lambda: vector.add_(1), number=1, repeat=8))
    finally:
        torch.set_num_threads(before)
    return Rates(flops_per_s, bytes_per_s)


def _with_links(cluster: Cluster) -> Cluster:
    given = cluster.default_link or LinkSpeed()
    count = len(cluster.devices)
    listed = sum(link.bandwidth_bytes_per_s is not None for link in cluster.links)
    if given.bandwidth_bytes_per_s is not None or 0 < listed == count * (count - 1) // 2:
        return cluster
    message = (
        f'Links with no bandwidth are taken to be {_ASSUMED_LINK}. Set "default_link" in the cluster to change it.'
    )
    if count > 1:  # One device needs a link only if a sweep adds others.
        warn(message)
    default = LinkSpeed.model_validate({**given.model_dump(exclude_none=True, by_alias=True), "kind": _ASSUMED_LINK})
    return cluster.model_copy(update={"default_link": default})
