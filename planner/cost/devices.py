"""What the cluster file and the profile together say about each device."""

from __future__ import annotations

import math
from dataclasses import dataclass

from planner.errors import ConfigError
from planner.spec.cluster import Cluster, DeviceSpec
from planner.spec.profile import MeasuredDevice, Profile


@dataclass(frozen=True)
class ResolvedDevice:
    """A device with its kind, host and memory settled."""

    name: str
    kind: str
    host: str
    memory_bytes: float
    """Infinite where neither a cap nor a measurement is known."""
    pool: str | None
    pool_bytes: float
    """What all devices of the pool may take together."""
    hardware: str = ""
    """The kind that was timed. It differs from `kind` where the device offloads."""


def resolve_devices(
    profile: Profile, cluster: Cluster, names: tuple[str, ...] | None = None
) -> dict[str, ResolvedDevice]:
    """Describe the named devices, by default all, in the cluster's order."""
    measured = {device.name: device for device in profile.devices}
    kinds = sorted({timing.kind for timing in profile.timings})
    pools: dict[str | None, float] = {}
    for entry in profile.devices:
        if entry.memory_pool is not None and entry.free_memory_bytes is not None:
            pools[entry.memory_pool] = min(pools.get(entry.memory_pool, math.inf), entry.free_memory_bytes)
    wanted = None if names is None else set(names)
    machines = {}
    for device in cluster.devices:
        if wanted is not None and device.name not in wanted:
            continue
        found = measured.get(device.name)
        pool = found.memory_pool if found else None
        limits = (device.memory_bytes, found.free_memory_bytes if found else None, pools.get(pool, math.inf))
        machines[device.name] = ResolvedDevice(
            name=device.name,
            hardware=(hardware := _kind(device, found, kinds)),
            kind=profile.kind_on(device.name, hardware),
            host=host_of(device, found),
            memory_bytes=min(limit for limit in limits if limit is not None),
            pool=pool,
            pool_bytes=pools.get(pool, math.inf),
        )
    return machines


def host_of(device: DeviceSpec, found: MeasuredDevice | None) -> str:
    """Name the device's host: the one given, that of its address, the one measured, or one of its own."""
    if device.host is not None:
        return device.host
    if device.endpoint is not None:
        return device.endpoint[0]
    return found.host if found and found.host is not None else f"the host of {device.name}"


def _kind(device: DeviceSpec, found: MeasuredDevice | None, kinds: list[str]) -> str:
    if not kinds:
        raise ConfigError("The profile has no timings of layers. Make it with a model: `planner profile model.py`.")
    kind = device.kind or (found.kind if found else kinds[0] if len(kinds) == 1 else None)
    if kind is None:
        raise ConfigError(
            f"The device {device.name!r} has no kind, and the profile has several. "
            f'Give it a "kind" in the cluster, one of: {", ".join(kinds)}.'
        )
    if kind not in kinds:
        raise ConfigError(
            f"The device {device.name!r} is of kind {kind!r}, for which the profile has no timings. "
            f"Profile on that device, or use one of: {', '.join(kinds)}."
        )
    return kind
