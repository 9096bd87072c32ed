"""The machines that a user owns, as typed in `cluster.json`."""

from __future__ import annotations

import ipaddress
import itertools
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from typing_extensions import Annotated

from planner.errors import ConfigError
from planner.spec.builds import device_name
from planner.spec.catalogue import link_sheet
from planner.spec.files import Document, Record
from planner.spec.mistakes import MistakeError, suggest
from planner.spec.units import parse_bandwidth, parse_bytes, parse_seconds

MAX_DEVICES = 1024
MAX_NAME_LENGTH = 100

_HOST_NAME = re.compile(r"(?:\w(?:[\w-]{0,61}\w)?\.)*\w(?:[\w-]{0,61}\w)?\.?")


def split_address(address: str) -> tuple[str, int]:
    """Split into host (an IPv6 address without its brackets) and port. Raises `ValueError` with a remedy."""
    match = re.fullmatch(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\[\]]+)):(?P<port>[0-9]{1,9})", address)
    if not match:
        raise ValueError(
            f'{address[:80]!r} is not HOST:PORT. Write the address as in "desk.lan:7070", "192.168.1.5:7070" or '
            '"[fd00::5]:7070", with the port on which the worker listens'
        )
    host, port = match["ipv6"] or match["host"], int(match["port"])
    try:
        if match["ipv6"]:
            ipaddress.IPv6Address(host)
        elif re.fullmatch("[0-9.]+", host):
            ipaddress.IPv4Address(host)
        elif len(host) > 253 or not _HOST_NAME.fullmatch(host):
            raise ValueError
    except ValueError:
        raise ValueError(f"{host[:80]!r} is neither a host name nor an IP address. Check its spelling") from None
    if not 0 < port < 2**16:
        raise ValueError(f"there is no port {port}. Give the one on which the worker listens, from 1 to 65535")
    return host, port


def _name(text: str) -> str:
    name = unicodedata.normalize("NFC", text).strip()
    if not name or len(name) > MAX_NAME_LENGTH or any(unicodedata.category(c) in ("Cc", "Zl", "Zp") for c in name):
        raise ValueError(f"{text[:40]!r} cannot be a name. Use 1 to {MAX_NAME_LENGTH} characters on one line")
    return name


def _memory(value: object, info: ValidationInfo) -> int:
    size = parse_bytes(value)
    # Whoever types 8 or 8192 in a file means GB or MB.
    if info.context and size < 10**6 and not str(value).strip()[-1].isalpha():
        raise ValueError(f'{value!r} has no unit, and is too little as bytes. Write "{value}GB" or "{value}MB"')
    return size


def no_flag(value: object) -> object:
    """Refuse true and false, which pydantic would read as numbers."""
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} cannot be used. Write a whole number")
    return value


Transport = Literal["tls", "torch.distributed"]
Name = Annotated[str, AfterValidator(_name)]
Count = Annotated[int, Field(ge=1, le=MAX_DEVICES), BeforeValidator(no_flag)]
Bytes = Annotated[
    int,
    BeforeValidator(_memory),
    PlainSerializer(lambda value: value if value >= 10**6 else f"{value}B"),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["8GB", "7.5GiB"]}),
]
Bandwidth = Annotated[
    float,
    BeforeValidator(parse_bandwidth),
    PlainSerializer(lambda value: f"{value!r}B/s"),
    WithJsonSchema({"type": "string", "examples": ["1Gbit/s", "100 Mbps", "125MB/s"]}),
]
Seconds = Annotated[
    float,
    BeforeValidator(parse_seconds),
    PlainSerializer(lambda value: f"{value!r}s"),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"const": 0}], "examples": ["0.2ms"]}),
]


class DeviceSpec(Record):
    """One processor, served by one worker."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    name: Name
    address: str | None = None
    """`HOST:PORT` of a running worker. Without it or `inbound`, the worker is started on this machine."""
    inbound: bool | None = None
    """The worker has no address. It calls the cluster's `listen`, under this device's name."""
    ssh: str | None = None
    """The `[USER@]HOST` on which `planner up` runs the worker."""
    device: str | None = None
    """`cpu`, `cuda:N`, `xpu:N` or `mps`. By default the CPU for a local worker, and a remote worker's own choice."""
    kind: Name | None = None
    """Devices of one kind share timings. Detected where it is not given."""
    host: Name | None = None
    """Devices of one host share its network interface. By default the host of the address."""
    memory_bytes: Bytes | None = Field(None, alias="memory")
    """The most that its tensors may take."""
    threads: Count | None = None
    """The number of threads that a CPU computes with."""
    count: Count = Field(1, exclude=True)
    """Repeats the device as NAME-0, NAME-1 and so on. A link that names it applies to each copy."""

    @property
    def endpoint(self) -> tuple[str, int] | None:
        """Host (an IPv6 address without its brackets) and port."""
        return None if self.address is None else split_address(self.address)

    @property
    def local(self) -> bool:
        """Whether the driver starts its worker."""
        return self.address is None and not self.inbound

    @field_validator("address")
    @classmethod
    def _address(cls, address: str | None) -> str | None:
        if address is not None and split_address(address := address.strip())[0] in ("0.0.0.0", "::"):
            raise ValueError(f"{address!r} is for listening. Give a name or address by which others reach the machine")
        return address

    @field_validator("device")
    @classmethod
    def _device(cls, device: str | None) -> str | None:
        return None if device is None else device_name(device)


class LinkSpeed(Record):
    """A full-duplex link."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    bandwidth_bytes_per_s: Bandwidth | None = Field(None, alias="bandwidth")
    """In each direction."""
    latency_s: Seconds | None = Field(None, alias="latency")
    """One way."""
    kind: str | None = None
    """A link of the catalogue, such as `10GbE`. It supplies the bandwidth and latency that are not given."""
    transport: Transport | None = None
    """`torch.distributed` sends tensors over NCCL or Gloo, which is faster and not encrypted. By default `tls`."""

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        data = dict(data)
        # These longer keys carry their unit, so they take a bare number.
        for key, short, unit in (("bandwidth_bytes_per_s", "bandwidth", "B/s"), ("latency_s", "latency", "s")):
            if key in data and short not in data:
                value = data.pop(key)
                data[short] = f"{value}{unit}" if isinstance(value, (int, float)) else value
        if isinstance(data.get("kind"), str):
            sheet = link_sheet(data["kind"])
            data = {"bandwidth": sheet.bandwidth, "latency": sheet.latency, **data}
        return data


class LinkSpec(LinkSpeed):
    """The link between two devices. It overrides a measurement."""

    between: tuple[Name, Name]


class Cluster(Document):
    """The devices that a job may use, and the links between them."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    format: Literal["planner-cluster"] = Field("planner-cluster", exclude=True)
    version: Literal[1] = Field(1, exclude=True)
    devices: Annotated[tuple[DeviceSpec, ...], Field(min_length=1, max_length=MAX_DEVICES)]
    key: str | None = None
    """The file from `planner keygen`, relative to this one. Once loaded, the path is absolute."""
    listen: str | None = None
    """`HOST:PORT` on which the driver takes the calls of `inbound` workers. 0.0.0.0 means every interface."""
    default_link: LinkSpeed | None = None
    """Serves where a link is neither listed nor measured."""
    links: tuple[LinkSpec, ...] = ()

    max_file_bytes: ClassVar[int] = 4 * 2**20

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any] | Cluster) -> Cluster:
        """Read a path or a dict; a cluster is returned as it is. Any fault raises `ConfigError`."""
        cluster = super().load(source)
        return cluster.kept_in(source) if isinstance(source, (str, os.PathLike)) else cluster

    @cached_property
    def file(self) -> Path | None:
        """The file that it was read from, for a remedy to name. It is no part of the cluster's data."""
        return None

    def kept_in(self, file: str | os.PathLike[str]) -> Cluster:
        """The same cluster, with this `file`."""
        vars(copy := self.model_copy())["file"] = Path(file).expanduser().absolute()
        return copy

    def device(self, name: str) -> DeviceSpec:
        """Find a device by its name, or raise `ConfigError` with the nearest."""
        for device in self.devices:
            if device.name == name:
                return device
        raise ConfigError(f"The cluster has no device {name!r}. {suggest(name, [d.name for d in self.devices])}")

    def transport(self, one: str, other: str) -> Transport:
        """How two devices exchange tensors: as their link says, else as the default link does, else over TLS."""
        given = next((link.transport for link in self.links if {one, other} == set(link.between)), None)
        return given or (self.default_link and self.default_link.transport) or "tls"

    def named(self, *names: str) -> tuple[str, ...]:
        """The devices that a user means. The name of one with a `count` stands for all its copies."""
        known = [device.name for device in self.devices]
        found: list[str] = []
        for name in names:
            copies = [own for own in known if name not in known and re.fullmatch(rf"{re.escape(name)}-\d+", own)]
            found += copies or [self.device(name).name]
        return tuple(found)

    def without_excluded(self, names: Sequence[str]) -> Cluster:
        """Remove the devices that a user named. Raise `ConfigError` for an unknown name, or if none is left."""
        rest = self.without(*self.named(*names))
        if not rest.devices:
            raise ConfigError("Every device is excluded. Leave at least one.")
        return rest

    def without(self, *names: str) -> Cluster:
        """The cluster less these devices and their links."""
        gone = set(names)
        devices = tuple(device for device in self.devices if device.name not in gone)
        links = tuple(link for link in self.links if gone.isdisjoint(link.between))
        return self.model_copy(update={"devices": devices, "links": links})

    @field_validator("listen")
    @classmethod
    def _listen(cls, listen: str | None) -> str | None:
        if listen is not None:
            split_address(listen := listen.strip())
        return listen

    @field_validator("key")
    @classmethod
    def _absolute(cls, key: str | None, info: ValidationInfo) -> str | None:
        if key is None:
            return None
        if not key.strip() or not key.isprintable():
            raise ValueError("this is not a path. Give the path of the file that `planner keygen` wrote")
        folder = info.context.parent if isinstance(info.context, Path) else Path()
        return os.path.abspath(folder / os.path.expanduser(key.strip()))

    def model_post_init(self, _context: Any) -> None:
        copies = _copies(self.devices)
        for index, device in enumerate(self.devices):
            if device.inbound and (device.address or not self.listen):
                lacking = 'it has nowhere to call. Add "listen": "0.0.0.0:7000" at the top of the file'
                both = "a worker either listens or calls out. Remove `inbound`, or the address"
                raise MistakeError(both if device.address else lacking, "devices", index, "inbound")
        devices = tuple(
            device if device.count == 1 else device.model_copy(update={"name": name, "count": 1})
            for device in self.devices
            for name in copies[device.name]
        )
        # The record is frozen for its users, and is still being built here.
        self.__dict__.update(devices=devices, links=_pairwise(self.links, copies))


def _copies(devices: tuple[DeviceSpec, ...]) -> dict[str, tuple[str, ...]]:
    """The devices that each name stands for: itself, or its copies."""
    if (total := sum(device.count for device in devices)) > MAX_DEVICES:
        raise MistakeError(f"there are {total} devices, and the limit is {MAX_DEVICES}. Lower a count", "devices")
    copies: dict[str, tuple[str, ...]] = {}
    workers: dict[object, str] = {}
    for index, device in enumerate(devices):
        names = (device.name,) if device.count == 1 else tuple(f"{device.name}-{i}" for i in range(device.count))
        for name, meaning in {**{name: (name,) for name in names}, device.name: names}.items():
            if name in copies or len(name) > MAX_NAME_LENGTH:
                fault = "is the name of two devices" if name in copies else "is too long for a name"
                raise MistakeError(f"{name!r} {fault}. Choose another", "devices", index, "name")
            copies[name] = meaning
        if device.address is None:
            continue
        if device.count > 1:
            message = "copies cannot share one address. List each worker with its own, or remove the address"
            raise MistakeError(message, "devices", index, "count")
        first = workers.setdefault((device.address.lower(), device.device), device.name)
        if first != device.name:
            message = f"{first!r} has this address too. Start a worker for each device, each on a port of its own"
            raise MistakeError(message, "devices", index, "address")
    return copies


def _pairwise(links: tuple[LinkSpec, ...], copies: dict[str, tuple[str, ...]]) -> tuple[LinkSpec, ...]:
    """One link for each pair of devices. An entry that names fewer pairs overrides one that names more."""
    seen = set()
    for index, link in enumerate(links):
        first, second = link.between
        for end, name in enumerate(link.between):
            if name not in copies:
                raise MistakeError(
                    f"no device is named {name!r}. {suggest(name, copies)}", "links", index, "between", end
                )
        if first == second and len(copies[first]) == 1:
            raise MistakeError(f"both ends are {first!r}. Name two devices", "links", index, "between")
        if link.bandwidth_bytes_per_s is None and link.latency_s is None and link.transport is None:
            raise MistakeError("the link says nothing. Give its bandwidth, latency, kind or transport", "links", index)
        if frozenset(link.between) in seen:
            message = f"the link between {first!r} and {second!r} is given twice. One entry serves both directions"
            raise MistakeError(message, "links", index)
        seen.add(frozenset(link.between))
    pairs: dict[frozenset[str], LinkSpec] = {}
    for link in sorted(links, key=lambda link: -len(copies[link.between[0]]) * len(copies[link.between[1]])):
        first, second = link.between
        ends = itertools.product(copies[first], copies[second])
        for pair in itertools.combinations(copies[first], 2) if first == second else ends:
            if pair[0] != pair[1]:
                pairs[frozenset(pair)] = _narrowed(pairs.get(frozenset(pair)), link, pair)
    return tuple(pairs.values())


def _narrowed(wider: LinkSpec | None, link: LinkSpec, pair: tuple[str, ...]) -> LinkSpec:
    """The speed and the transport are each taken from the narrowest entry that gives them."""
    gives_speed = link.bandwidth_bytes_per_s is not None or link.latency_s is not None
    speed = link if gives_speed or wider is None else wider
    return speed.model_copy(update={"between": pair, "transport": link.transport or (wider and wider.transport)})
