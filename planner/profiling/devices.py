"""Sorts the workers into kinds, each of which is measured once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from planner.driver.command_queue import CommandQueue
from planner.driver.session import Session
from planner.profiling.cache import alike
from planner.program.graph import Named, Node, Traced
from planner.program.optimizers import Description
from planner.protocol.job_messages import MeasureSpeed
from planner.protocol.libraries import version_on
from planner.protocol.link_messages import WorkerInfo
from planner.spec.profile import MeasuredDevice


@dataclass
class DeviceKind:
    """Devices that share one set of measurements."""

    name: str
    hardware: str
    speed: float
    detected: bool
    libraries: str = ""
    """The kind's versions of the packages that the job calls."""
    devices: list[str] = field(default_factory=list)


def hardware_of(info: WorkerInfo) -> str:
    """Describe a worker's processor, threads and torch."""
    threads = f", {info.threads} thread{'s' * (info.threads > 1)}" if info.device_type == "cpu" else ""
    threads += f", {info.cpu_share:.0%} of a core" * (info.cpu_share < 1)  # A quota makes a short timing unreliable.
    return f"{info.description}{threads}, torch {info.torch_version}"


def rounds(session: Session, devices: Sequence[str]) -> Iterator[list[str]]:
    """Groups that can be timed at once without slowing each other: at most one device of each machine."""
    machines: dict[str, list[str]] = {}
    for device in devices:
        machines.setdefault(session.workers[device].machine_id, []).append(device)
    for group in zip_longest(*machines.values()):
        yield [device for device in group if device is not None]


def packages_called(nodes: Iterable[Node], optimizer: Description | None = None) -> set[str]:
    """The packages besides torch that a worker must import to run these nodes, and to step this optimizer."""
    modules = {optimizer["module"]} if optimizer else set()
    for node in nodes:
        modules.add(node.package or "torch")
        if isinstance(body := node.function and node.function.body, Named):
            modules.add(body.module)
        elif isinstance(body, Traced):
            modules |= packages_called([*body.forward.nodes, *body.backward.nodes])
    return {module.partition(".")[0] for module in modules} - {"torch"}


def find_kinds(queue: CommandQueue, packages: Collection[str] = ()) -> list[DeviceKind]:
    """Sort the workers by hardware, speed and their versions of the packages.

    Each kind lists the device with the most room first.
    """
    session = queue.session
    speeds: dict[str, float] = {}
    for group in rounds(session, list(session.workers)):
        speeds |= queue.ask_one(dict.fromkeys(group, MeasureSpeed()))
    kinds: list[DeviceKind] = []
    counts = Counter(device.kind for device in session.cluster.devices)
    for info in sorted(session.workers.values(), key=lambda info: -info.room_bytes):
        given, hardware, speed = session.cluster.device(info.name).kind, hardware_of(info), speeds[info.name]
        libraries = "".join(f", {name} {version_on(info, name)}" for name in sorted(packages))
        for kind in kinds:
            same = (kind.hardware, kind.libraries) == (hardware, libraries) and alike(kind.speed, speed)
            if kind.name == given or (not given and kind.detected and same):
                break
        else:
            name = hardware.rpartition(", torch")[0]
            counts[name] += not given
            name = given or (name if counts[name] == 1 else f"{name} ({counts[name]})")
            kinds.append(kind := DeviceKind(name, hardware, speed, not given, libraries))
        kind.devices.append(info.name)
    return kinds


def measured_devices(session: Session, kinds: Sequence[DeviceKind]) -> tuple[MeasuredDevice, ...]:
    """Describe the workers. Machines and pools are numbered, so that a shared profile names no one's hosts."""
    kind_of = {device: kind.name for kind in kinds for device in kind.devices}
    hosts = list(dict.fromkeys(info.machine_id for info in session.workers.values()))
    pools = list(dict.fromkeys(info.memory_pool for info in session.workers.values()))
    return tuple(
        MeasuredDevice(
            name=name,
            kind=kind_of[name],
            host=f"machine {hosts.index(info.machine_id) + 1}",
            free_memory_bytes=info.free_memory_bytes,
            memory_pool=f"memory {pools.index(info.memory_pool) + 1}",
            cpu_share=info.cpu_share,
            fills_idle_time=info.device_type == "cpu",
            description=hardware_of(info),
        )
        for name, info in session.workers.items()
    )
