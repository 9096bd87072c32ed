"""The view of `planner top`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.spec.status import DeviceStatus, LinkStatus, Status
from planner.spec.units import format_bandwidth, format_bytes, format_seconds

_BAR = 10


def top_view(jobs: Sequence[Status], others: Mapping[str, str]) -> Group:
    """Each job with its devices and links, and then the devices that no job has."""
    parts: list[RenderableType] = [part for job in jobs for part in _job(job)] or [Text("No job is running.\n")]
    return Group(*parts, *([_table(("Other devices", ""), others.items())] if others else []))


def _job(job: Status) -> Iterator[RenderableType]:
    yield Text.assemble((job.name, "bold"), f", from {job.driver}", (", changing workers" * job.moving, "yellow"))
    measured = f"{format_seconds(job.step_s)} measured, " if job.step_s else ""
    yield Text(f"Step {job.steps}: {measured}{format_seconds(job.predicted_s)} predicted")
    yield Text(f"Bottleneck: {job.bottleneck or 'not known before the next step ends'}\n")
    yield _table(("Device", "Load", "Memory", "Stage"), map(_device, job.devices))
    yield Text()
    if job.links:
        yield _table(("Link", "Load", "Traffic"), map(_link, job.links))
        yield Text()


def _link(link: LinkStatus) -> tuple[str, ...]:
    ends = f"{link.ends[0] or 'driver'} - {link.ends[1]}{', relayed' * link.relayed}"
    return ends, _load(link.load), format_bandwidth(link.bytes_per_s)


def _device(device: DeviceStatus) -> tuple[str, ...]:
    memory = " of ".join(format_bytes(each) for each in (device.memory_bytes, device.offered_bytes) if each is not None)
    stages = (f"{index}: {' to '.join(dict.fromkeys(layers))}" for index, layers in device.stages.items())
    return device.name, _load(device.load), "" if device.memory_bytes is None else memory, "; ".join(stages)


def _load(share: float | None) -> str:
    return "" if share is None else f"{share:4.0%} {'|' * round(share * _BAR):<{_BAR}}"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
