"""What a running job shows of itself, for `planner top`. It is never kept."""

from __future__ import annotations

from planner.spec.files import Record

STATUS_FILE = "status.json"
"""The name of the status file in the job's recovery folder."""


class DeviceStatus(Record):
    """One device of the plan, in the last step."""

    name: str
    stages: dict[int, tuple[str, str]]
    """The first and the last layer of each, by its index."""
    load: float | None
    """The share of the step in which it computed."""
    memory_bytes: int | None
    offered_bytes: int | None


class LinkStatus(Record):
    """One link, over the last few seconds."""

    ends: tuple[str | None, str]
    """The devices at the link's ends. None is the driver."""
    bytes_per_s: float
    """The traffic in both directions together."""
    load: float | None
    """The share of the last step in which its busier direction carried something."""
    relayed: bool


class Status(Record):
    """One model's job."""

    series: str
    name: str
    driver: str
    moving: bool
    """Whether it is between two sets of workers, as after a fault."""
    steps: int
    step_s: float | None
    predicted_s: float
    bottleneck: str | None
    devices: tuple[DeviceStatus, ...]
    links: tuple[LinkStatus, ...]
