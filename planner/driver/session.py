"""The driver's hold on the workers of one job."""

from __future__ import annotations

import itertools
import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Collection, Mapping
from concurrent.futures import as_completed
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from planner.driver import failures, joining, local_workers
from planner.driver.direct_links import introduce
from planner.driver.remedies import with_remedy
from planner.errors import ConfigError, WorkerError, warn
from planner.protocol import exiting, wire
from planner.protocol import link_messages as messages
from planner.protocol.credentials import Credentials
from planner.protocol.errors import LostError, RemoteError, WireError
from planner.protocol.link import Link
from planner.protocol.link_messages import JOB_MODULE, Message, WorkerInfo
from planner.protocol.process import WorkerProcess
from planner.protocol.timeouts import Stall, Timeouts, in_thread
from planner.spec.cluster import Cluster, DeviceSpec

logger = logging.getLogger(__name__)

K = TypeVar("K")

_FAREWELL_S = 1.0


@dataclass(eq=False)
class PendingReply:
    """The answer to one request. `Session.wait` gives its value."""

    device: str
    done: bool = False
    dropped: bool = False
    value: Any = None


class Session:
    """The links to a job's workers: it sends requests, waits for replies, and names what fails."""

    def __init__(self, cluster: Cluster, timeout_s: float, series: str) -> None:
        self.cluster, self._series = cluster, series
        self.workers: dict[str, WorkerInfo] = {}
        self.dialled: set[tuple[str, str]] = set()
        """Each link between workers, as (caller, called)."""
        self.backends: dict[tuple[str, str], str] = {}
        """The backend of each link whose tensors go over `torch.distributed`."""
        self.status: str | None = None
        """What the workers show to watchers. It travels with the beats, which do not count as progress."""
        self._timeouts = Timeouts(timeout_s)
        self._job = uuid.uuid4().hex
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._processes: dict[str, WorkerProcess] = {}
        self._endpoints: dict[str, tuple[str, int]] = {}
        self._links: dict[str, Link] = {}
        self._numbers = itertools.count(1)
        self._pending: dict[int, PendingReply] = {}
        self._lost: LostError | None = None
        self._raised: RemoteError | None = None
        self._suspect: tuple[float, LostError] | None = None
        self._faulty: set[str | None] = set()
        """The workers whose process can serve no job any more."""
        self._aborting = False
        self.closed = False

    @classmethod
    def open(
        cls,
        cluster: Cluster | Mapping[str, Any] | str | os.PathLike[str],
        *,
        timeout_s: float = 20.0,
        job_module: str = JOB_MODULE,
        series: str = "",
    ) -> Session:
        """Start or call every worker, and connect them to each other.

        A fault is named within `timeout_s`. Workers make their job from the class `Job` of `job_module`.
        They offer it the weights that the last session of its `series` has left.
        """
        if not 0 < timeout_s < math.inf:
            raise ConfigError(f"A timeout of {timeout_s} s cannot be kept. Give a positive number of seconds.")
        (session := cls(Cluster.load(cluster), timeout_s, series))._connect(job_module)
        return session

    def _connect(self, job_module: str) -> None:
        exiting.register(self.close)
        try:
            self._join_all(job_module)
            self._connect_mesh()
            self._connect_direct()
        except BaseException as error:
            self._faulty.add(error.device if isinstance(error, LostError) else None)
            self.close(returns=any(info.retained_bytes for info in self.workers.values()))
            raise

    def reopen(self) -> None:
        """Begin a new job on the same workers, one of which is starting a new process. All that they held is lost."""
        with self.hold_processes():
            self.close(returns=True)
            joining.wait_for_restart(self.cluster, [device.name for device in self.cluster.devices])
            Session.__init__(self, self.cluster, self._timeouts.timeout_s, self._series)
            self._connect(JOB_MODULE)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def relayed(self, one: str, other: str) -> bool:
        """Whether neither of two workers can call the other, so that their mail goes through this process."""
        return (one, other) not in self.dialled and (other, one) not in self.dialled

    def traffic(self) -> dict[tuple[str | None, str], int]:
        """The bytes so far on each link, in both directions together. None is the driver."""
        with self._changed:
            links = {name: self._links[name] for name in self.workers}
        sent = {name: (link.remote_status or {}).get("sent", {}) for name, link in links.items()}
        own: dict[tuple[str | None, str], int] = {(None, n): a.bytes_sent + a.bytes_received for n, a in links.items()}
        return own | {(a, b): sent[a].get(b, 0) + sent[b].get(a, 0) for a, b in itertools.combinations(links, 2)}

    def clock_offset_s(self, device: str) -> float:
        """The worker's `time.perf_counter()` minus the driver's."""
        return self._links[device].clock_offset_s

    def request(self, device: str, body: Message) -> PendingReply:
        """Queue a request. Its tensors are not copied, and must not change until it is answered."""
        number = next(self._numbers)
        return self._send(device, number, self._encode(device, number, body))

    def let_send(self) -> None:
        """Have the queued requests leave now, before a stretch of Python that would hold them up."""
        for link in list(self._links.values()):
            link.let_send()

    def expect(self, device: str) -> tuple[int, PendingReply]:
        """A number under which a worker may send a value, and the reply that will have it."""
        with self._changed:
            reply = self._pending[number := next(self._numbers)] = PendingReply(device)
        return number, reply

    def post(self, device: str, body: Message) -> None:
        """Queue a request that has no reply. If it raises, the next `wait` does."""
        self._links[device].send(self._encode(device, None, body))

    def gather(self, requests: Mapping[str, Message]) -> dict[str, Any]:
        """Send all of the requests, or none if one cannot be encoded, and wait for them."""
        numbers = {device: next(self._numbers) for device in requests}
        encoded = {device: self._encode(device, numbers[device], requests[device]) for device in requests}
        return self.wait({device: self._send(device, numbers[device], encoded[device]) for device in requests})

    def wait(self, replies: Mapping[K, PendingReply]) -> dict[K, Any]:
        """The values of these replies. Raises as soon as a worker or a link fails, or none makes progress."""
        self._wait(list(replies.values()))
        return {key: reply.value for key, reply in replies.items()}

    def abort(self) -> None:
        """Give up every request and post that has not run, and return once all workers are idle."""
        with self._changed:
            self._check_alive()
            self._aborting, self._raised = True, None
            for reply in self._pending.values():
                reply.dropped = True
            self._pending.clear()
        epoch, replies = next(self._numbers), []
        for device, link in self._links.items():
            link.discard_queued()
            number = next(self._numbers)
            replies.append(self._send(device, number, wire.Encoded(messages.Abort(number, epoch))))
        try:
            self._wait(replies)
        finally:
            self._aborting = False

    def keep_only(self, devices: Collection[str]) -> None:
        """Let all other workers go, so that nothing that happens to them concerns this job. All must be idle."""
        if not (unused := [name for name in self.workers if name not in devices]):
            return
        self.gather({name: messages.DropPeers(unused) for name in devices})
        with self._changed:
            links = [self._links.pop(name) for name in unused]
            processes = [self._processes.pop(name) for name in unused if name in self._processes]
            self.workers = {name: info for name, info in self.workers.items() if name in devices}
        self._let_go(links, processes, returns=False)

    def hold_processes(self) -> ExitStack:
        """Keep the local workers running beyond `close`, until the result closes. Those at fault end even so."""
        return local_workers.hold(self._processes.values())

    def close(self, *, returns: bool = False) -> None:
        """End the job on every worker, and stop the local ones that no other job has. If it `returns`, they keep
        their weights for a while."""
        with self._changed:
            # A forked child, such as a DataLoader's, shares the sockets but does not own the job.
            if self.closed or os.getpid() != self._pid:
                return
            self.closed = True
            self._pending.clear()
            self._changed.notify_all()
        exiting.unregister(self.close)
        joining.RETIRED_JOBS.append(self._job)
        self._faulty.add(self._lost.device if self._lost else None)
        self._let_go(self._links.values(), self._processes.values(), returns=returns)

    def _let_go(self, links: Collection[Link], processes: Collection[WorkerProcess], *, returns: bool) -> None:
        try:
            for link in links:
                link.discard_queued()
                link.send(messages.Close(returns))
            deadline = time.monotonic() + _FAREWELL_S
            for link in links:
                link.closed.wait(deadline - time.monotonic())
        finally:
            for link in links:
                link.close()
            faulty = [process for name, process in self._processes.items() if name in self._faulty]
            for process in processes:
                local_workers.release(process, faulty=process in faulty)

    def _join_all(self, job_module: str) -> None:
        credentials = joining.credentials_for(self.cluster)
        self._processes = local_workers.acquire(self.cluster, credentials)
        attempts = [in_thread("join", self._join, device, credentials, job_module) for device in self.cluster.devices]
        for attempt in as_completed(attempts):
            attempt.result()
        infos = [attempt.result() for attempt in attempts]
        for info in infos:  # What is left over makes way for whatever the plan puts there.
            left_bytes = sum(each.retained_bytes for each in infos if each.memory_pool == info.memory_pool)
            free, room = info.free_memory_bytes + left_bytes, info.room_bytes + info.retained_bytes
            self.workers[info.name] = info.model_copy(update={"free_memory_bytes": free, "room_bytes": room})

    def _join(self, device: DeviceSpec, credentials: Credentials, job_module: str) -> WorkerInfo:
        if endpoint := joining.endpoint_of(device, self._processes.get(device.name)):
            self._endpoints[device.name] = endpoint
        threads = local_workers.thread_counts(self.cluster).get(device.name, device.threads)
        job = {"job": self._job, "series": self._series, "job_module": job_module, "memory_bytes": device.memory_bytes}
        hello = joining.greeting(device, role="driver", threads=threads, timeout_s=self._timeouts.timeout_s, **job)
        link, welcome = joining.call(self.cluster, endpoint, credentials, hello, max(hello.timeout_s, 2.0))
        assert welcome.info is not None, "a driver's welcome describes the worker"
        with self._changed:
            if self.closed:
                link.close()
            else:
                self._links[device.name], link.status = link, lambda: self.status
                link.listen(partial(self._hear, device.name), partial(self._lose, device.name, link))
        return welcome.info

    def _connect_mesh(self) -> None:
        """One end of each pair calls; where that fails, the other does; and where that fails too, this relays."""
        pairs = list(itertools.combinations(self.workers, 2))
        for calls in (pairs, [(second, first) for first, second in pairs]):
            targets: dict[str, dict[str, tuple[str, int]]] = {}
            for caller, called in calls:
                out_of_reach = called in self._processes and caller not in self._processes
                if called in self._endpoints and not out_of_reach and self.relayed(caller, called):
                    targets.setdefault(caller, {})[called] = self._endpoints[called]
            answers = self.gather({caller: messages.DialPeers(endpoints) for caller, endpoints in targets.items()})
            self.dialled |= {(caller, called) for caller in answers for called, ok in answers[caller].items() if ok}
        others = {name: [other for other in self.workers if other != name] for name in self.workers}
        apart = {name: [other for other in own if self.relayed(name, other)] for name, own in others.items()}
        self.gather({n: messages.UsePeers([b for b in others[n] if b not in apart[n]], apart[n]) for n in others})

    def _connect_direct(self) -> None:
        pairs = [pair for pair in sorted(self.dialled) if self.cluster.transport(*pair) == "torch.distributed"]
        self.backends, refusals = introduce(pairs, self.workers, self._endpoints, self.gather)
        for (one, other), reason in refusals.items():
            warn(
                f"{one} and {other} cannot use torch.distributed, so their tensors go over TLS: {reason}. It needs "
                'all ports open between them. Set "transport": "tls" for that link to stop trying.'
            )

    def _encode(self, device: str, number: int | None, body: Message) -> wire.Encoded:
        if self.closed:
            self._check_alive()
        message = wire.Encoded(messages.Request(number, body))
        info = self.workers[device]
        if missing := message.dtypes.difference(info.dtypes):
            raise WorkerError(
                f"The worker {device} runs torch {info.torch_version}, which has no {min(missing)}. "
                "Upgrade torch there, or use another dtype.",
                device=device,
            )
        return message

    def _send(self, device: str, number: int, message: wire.Encoded) -> PendingReply:
        with self._changed:
            reply = self._pending[number] = PendingReply(device)
        self._links[device].send(message)
        return reply

    def _check_alive(self) -> None:
        if self._lost is not None:
            raise self._lost
        if self.closed:
            raise WorkerError("The connection to the workers is closed. Open a new one.")

    def _wait(self, replies: list[PendingReply]) -> None:
        stall, period_s = Stall(), self._timeouts.beat_s / 2
        with self._changed:
            while True:
                self._judge_suspect()
                self._check_alive()
                if self._raised is not None:
                    raise self._raised
                awaited = next((reply for reply in replies if not reply.done), None)
                if awaited is None:
                    return
                if awaited.dropped:
                    raise WorkerError("The request was aborted. Send it again.", device=awaited.device)
                statuses = {name: link.remote_status or {} for name, link in self._links.items()}
                progress = [(statuses[name].get("progress"), link.bytes_received) for name, link in self._links.items()]
                if stall.update(progress, period_s) > self._timeouts.stall_s and self._suspect is None:
                    self._lost = failures.standstill(statuses, awaited.device, stall.seconds)
                else:
                    self._changed.wait(period_s)

    def _judge_suspect(self) -> None:
        """A link also goes down with either of its ends. It is to blame once both were heard from afterwards."""
        if self._suspect is not None and self._lost is None:
            since, error = self._suspect
            if all((self._links[end].heard_at or 0.0) > since + self._timeouts.beat_s / 2 for end in error.link or ()):
                self._lost = error

    def _hear(self, device: str, message: Any) -> None:
        if isinstance(message, messages.Relayed):
            if link := self._links.get(message.peer):
                link.send(messages.Relayed(device, message.mail))
            return
        with self._changed:
            match message:
                case _ if device not in self._links:
                    pass
                case messages.Reply(number, value):
                    if reply := self._pending.pop(number, None):
                        reply.value, reply.done = value, True
                case messages.Raised():
                    self._faulty.add(device if message.broken else None)
                    if self._raised is None and not self._aborting:
                        traceback = with_remedy(message.traceback, self.cluster, device)
                        self._raised = failures.raised(device, replace(message, traceback=traceback))
                case messages.PeerLost(peer, reason) if peer in self._links:
                    one, other = sorted((device, peer), key=list(self.workers).index)
                    self._suspect = self._suspect or (time.monotonic(), failures.lost_link(one, other, reason))
                case messages.Fatal(reason):
                    self._record_loss(device, reason)
                case _:
                    raise WireError("It is not one that a worker sends.")
            self._changed.notify_all()

    def _lose(self, device: str, link: Link, reason: str) -> None:
        process = self._processes.get(device)
        if process is not None and not self.closed and process.exited.wait(self._timeouts.beat_s / 2):
            reason = f"it {process.fate}"
        with self._changed:
            if self._links.get(device) is link:
                self._record_loss(device, reason)
            self._changed.notify_all()

    def _record_loss(self, device: str, reason: str) -> None:
        if self._lost is None and not self.closed and device in self._links:
            self._lost = failures.lost_worker(self.cluster.device(device), reason)
            on_gpu = device in self.workers and self.workers[device].device_type != "cpu"
            self._lost.restarts = on_gpu and self._links[device].silence.seconds < self._timeouts.silence_s / 2
