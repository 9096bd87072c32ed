"""What it costs a device to keep frozen weights, optimizer state and activations outside its memory."""

from __future__ import annotations

import numpy as np

from planner.schedule.topology import Floats
from planner.spec.profile import Offloaded, Profile


def spills(profile: Profile, kind: str) -> bool:
    """Whether a kind of device leaves the inputs of its recomputed layers in the host's memory."""
    offloaded = profile.hardware_of(kind)[1]
    return bool(offloaded and offloaded.activation_bytes)


def with_fetches(table: Floats, profile: Profile, offloaded: Offloaded, size: int) -> Floats:
    """A kind's figures, as `Tables.work` has them, for a device of that kind that offloads.

    A weight is fetched for the forward and again for the backward. The disk reads it while the layer before computes,
    so the slower of the two counts; the way from the host's memory is added. State comes and goes once in a step. A
    layer's input crosses with each forward: to the host with the first, and back with the one that recomputes.
    """
    trains = profile.mode != "inference"
    weights, frozen, anchored = np.array(
        [(layer.parameter_bytes, layer.frozen_bytes, layer.anchored_bytes) for layer in profile.layers], dtype=float
    ).T
    movable = np.maximum((frozen if trains else weights) - anchored, 0) * bool(offloaded.share)
    state = (weights - frozen) * offloaded.state_ratio * trains * bool(offloaded.share)
    host_byte_s, disk_byte_s = 1 / offloaded.host_bytes_per_s, 1 / (offloaded.disk_bytes_per_s or np.inf)
    fetched, table = offloaded.share * movable, table.copy()
    table[:2] = np.maximum(table[:2] + fetched * host_byte_s, fetched * disk_byte_s)
    if offloaded.activation_bytes:
        table[0, 1:] += [layer.output_bytes_per_sample * size * host_byte_s for layer in profile.layers[:-1]]
    table[2] += 2 * offloaded.share * state * (host_byte_s + disk_byte_s)
    beside = np.pad(movable, 1)
    table[3] = np.maximum(table[3] + movable + np.maximum(beside[:-2], beside[2:]), state)
    return table
