"""What is said on a link: one frozen class for each message. Those that a job acts on are in `job_messages`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Tuple

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from typing_extensions import Annotated, dataclass_transform

from planner.compat import zip_strict
from planner.spec.files import Record

PROTOCOL_VERSION = 10
JOB_MODULE = "planner.worker.job"

Endpoint = Tuple[str, int]


@dataclass_transform(frozen_default=True)
class Message:
    """Makes each subclass a frozen dataclass that can travel. Its fields are checked against their types on arrival."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(arbitrary_types_allowed=True)
    _classes: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls) -> None:
        assert cls.__name__ not in Message._classes, "a message is known by the name of its class"
        Message._classes[cls.__name__] = dataclasses.dataclass(frozen=True)(cls)

    def to_list(self) -> list[Any]:
        """The name of the class, and the values of the fields."""
        return [type(self).__name__, *vars(self).values()]

    @staticmethod
    def from_list(items: Sequence[Any]) -> Message:
        """Make the message that gave `items`. Raises ValueError if there is none."""
        name, *values = items
        if type(name) is not str or name not in Message._classes:
            raise ValueError(f"{name!r:.40} is not a message")
        names, adapter = _fields(name)
        try:
            return adapter.validate_python(dict(zip_strict(names, values)))
        except ValidationError as error:
            raise ValueError(f"the `{error.errors()[0]['loc'][0]}` in {name} is not valid") from None


@functools.lru_cache(maxsize=None)
def _fields(name: str) -> tuple[list[str], TypeAdapter[Message]]:
    cls: Any = Message._classes[name]
    return [field.name for field in dataclasses.fields(cls)], TypeAdapter(cls)


class WorkerInfo(Record):
    """What a worker tells of itself."""

    name: str
    device: str
    """As `cpu` or `cuda:0`."""
    device_type: str
    """`cpu`, `cuda`, `xpu`, `mps`, or `rocm` for an AMD card."""
    description: str
    """The model of the processor or the GPU."""
    threads: int
    cpu_share: float
    torch_version: str
    python_version: str
    hostname: str
    machine_id: str
    """Equal for workers that share a running kernel and its network interfaces. It changes at a reboot."""
    memory_pool: str
    """Equal for devices that draw on the same free memory."""
    free_memory_bytes: int
    room_bytes: int
    """The part of that which the device's `memory` lets this job take."""
    dtypes: tuple[str, ...]
    lacks_bf16: bool = False
    backends: tuple[str, ...]
    """The backends of `torch.distributed` that the worker has."""
    allowed_imports: tuple[str, ...] | None
    """The packages that a job may import, or None where anything may be imported."""
    libraries: dict[str, str] = Field(default_factory=dict)
    """The versions of those packages, as far as they are installed."""
    pid: int
    wall_clock_s: float
    local: bool
    retained_bytes: int = 0
    """The bytes of the weights that the worker has kept from this job's last session."""
    after_assert: bool = False
    """This is its first job since a device-side assert ended its process."""


class Hello(Message):
    """Opens every link. It is answered with `Welcome`, `Busy` or `Refused`."""

    role: Literal["driver", "peer", "visitor", "watcher"]
    """A visitor only asks whether a job would be accepted, and a watcher what the worker is doing."""
    job: str = ""
    name: str = ""
    """The name of the device that the caller means to reach."""
    caller: str = ""
    timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 20.0
    retired: tuple[str, ...] = ()
    """Jobs that the caller has given up, which a worker behind a cut link may not know yet."""
    device: str | None = None
    threads: Annotated[int, Field(gt=0, le=4096)] | None = None
    memory_bytes: Annotated[int, Field(ge=0)] | None = None
    job_module: str = JOB_MODULE
    owner: str = ""
    """Stands for the driver's process. Jobs of one owner may share a worker; a job without one shares with none."""
    series: str = ""
    """Equal for the sessions that follow one another as one model's training moves."""


class Offer(Message):
    """Opens a call from a worker to its driver, which says `Hello` over it when it has a job."""

    name: str
    process: str
    """Tells two workers of one name apart."""


class Welcome(Message):
    """Accepts a caller. A driver is told about the worker, and a watcher about its jobs."""

    info: WorkerInfo | None = None
    serving: str | None = None
    statuses: tuple[str, ...] = ()


class Busy(Message):
    """Turns a driver away, since the worker serves another."""

    reason: str


class Refused(Message):
    """Turns a caller away for good."""

    reason: str


class Fatal(Message):
    """Says why its sender is about to end the link."""

    reason: str


# From a driver to a worker


class Request(Message):
    """Asks for `body` to be carried out, after all earlier requests. One with a number gets a `Reply`."""

    number: int | None
    body: Message


class Abort(Message):
    """Drops the requests that have not run, and all mail from before `epoch`."""

    number: int
    epoch: int


class Close(Message):
    """Ends the job."""

    returns: bool = False
    """Another session of its series is about to follow, so the weights should stay."""


class DialPeers(Message):
    """Asks a worker to call these others. The reply says for each whether it answered."""

    endpoints: dict[str, Endpoint]


class UsePeers(Message):
    """Tells a worker which of its links work at both ends, and to which peers the driver relays."""

    names: list[str]
    relayed: list[str]


class DropPeers(Message):
    """Tells a worker that these others are about to leave the job, which is no fault."""

    names: list[str]


class HostMeetings(Message):
    """Asks a worker to open a `torch.distributed` store for each of these peers."""

    endpoints: dict[str, Endpoint]


class JoinMeetings(Message):
    """Asks a worker to form a group with each of these peers, from a backend and a store's address."""

    meetings: dict[str, tuple[str, Any]]


class UseDirect(Message):
    """Tells a worker to which peers its large tensors go over `torch.distributed` from now on."""

    names: list[str]


class Echo(Message):
    """Carries a load, and asks for one back, to time the link with the driver. No size ends the measurement."""

    load: Any
    reply_bytes: int | None


class ProbePeer(Message):
    """Asks a worker to time its link to `target`, which is given `AnswerProbe`."""

    target: str


class AnswerProbe(Message):
    """Asks a worker to answer the loads that `source` sends."""

    source: str


# From a worker to its driver


class Reply(Message):
    """Gives the result of a request."""

    number: int
    value: Any


class Raised(Message):
    """Tells of an exception in a request. The worker then drops all requests until an `Abort`."""

    error_type: str
    out_of_memory: bool
    traceback: str
    broken: bool = False
    """The device is of no more use to the worker's process, which ends with the job."""
    base_class: str = ""
    """The error's `class_name`, of which the driver's error is an instance too."""


class PeerLost(Message):
    """Tells that a worker's link to another has ended."""

    peer: str
    reason: str


# Between workers


class Mail(Message):
    """Carries a value, for which the receiver asks by sender and tag."""

    epoch: int
    tag: Any
    sent_at: float
    value: Any


class Relayed(Message):
    """Carries mail to the driver, for `peer`; and on from the driver, from `peer`."""

    peer: str
    mail: Mail


class DirectMail(Message):
    """Carries mail without its large tensors, whose bytes follow over `torch.distributed`."""

    layouts: dict[int, Any]
    mail: Mail


class Turn(Message):
    """Says that its sender now moves the tensors of the oldest `DirectMail`: of its own, or of the receiver's."""

    sends: bool


class CutTag(Message):
    """Marks what crosses a cut: a micro-batch's activations, or on the way back their gradients."""

    call: int
    cut: int
    microbatch: int
    backward: bool


class SumTag(Message):
    """Marks one part of a bucket of gradients that is being summed."""

    call: int
    bucket: int
    part: int


class StatisticsTag(Message):
    """Marks one replica's share of a BatchNorm's statistics, or of the sums that its backward needs."""

    call: int
    node: str
    backward: bool


class ProbeTag(Message):
    """Marks a load that times a link."""
