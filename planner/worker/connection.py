"""One job on a worker, from its welcome to its end."""

from __future__ import annotations

import importlib
import logging
import math
import os
import platform
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from planner.errors import PlannerError, WorkerError
from planner.program.accelerators import kind_of
from planner.program.error_classes import class_name
from planner.protocol import libraries, machine, probes, wire
from planner.protocol import link_messages as messages
from planner.protocol.dial import dial
from planner.protocol.errors import Aborted, LinkDown, WireError
from planner.protocol.link import Link
from planner.protocol.link_messages import Hello, Message, WorkerInfo
from planner.protocol.process import WorkerSettings
from planner.protocol.timeouts import Stall, in_thread, start_thread
from planner.worker import groups
from planner.worker.compute_lock import ComputeSlot
from planner.worker.context import JobContext
from planner.worker.devices import open_device
from planner.worker.devices.limit import MemoryLimit
from planner.worker.introductions import Introductions
from planner.worker.peers import Peers
from planner.worker.relay import Relay
from planner.worker.retained import RetainedWeights

logger = logging.getLogger(__name__)

DRIVER_PATIENCE = 3
"""The timeouts for which the driver may be silent. A debugger or a long call may hold the user's process up."""
KERNEL_PATIENCE = 5
"""The timeouts that a GPU gets for its queued work. It shows no progress within that, and a small one takes long."""
_CALLING = (messages.DialPeers, messages.HostMeetings, messages.JoinMeetings)


class _QueuedActions(Message):
    """What a worker asks of its job while the driver asks nothing."""


class Connection:
    """A worker's side of its link to one driver. It answers what concerns the network, and the job the rest."""

    def __init__(
        self,
        settings: WorkerSettings,
        hello: Hello,
        link: Link,
        slot: ComputeSlot,
        on_damage: Callable[[], None],
        retained: RetainedWeights,
        limit: MemoryLimit,
    ) -> None:
        """`on_damage` is called when the device has failed, before any other job can meet that."""
        self.hello = hello
        self.link = link
        self.slot, self._on_damage = slot, on_damage
        self.peers = Peers(hello.name, lambda peer, reason: link.send(messages.PeerLost(peer, reason)), slot.waiting)
        self.retained, retained.wanted = retained, False
        self.ended_at: float | None = None
        self.releasing = False
        """Whether the job has stopped, and only its memory is yet to be given back."""
        self.damaged = False
        """Whether this process is unfit for another job."""
        self._settings, self._limit = settings, limit
        self._changed = threading.Condition()
        self._requests: deque[messages.Request | messages.Abort] = deque()
        self._running: Message | None = None
        self._halted = False
        """After an error, later requests would build on a state that they do not expect."""
        self._ticks = 0
        self._progress = 0
        self._job: Any = None
        self.device = open_device("cpu")
        self._loads: probes.Loads | None = None

    def run(self) -> None:
        """Serve requests on the calling thread until the job ends."""
        try:
            self._serve()
        finally:
            with self.slot.computing():
                self._limit.declared.pop(self.hello.job, None)
                if self._limit.declared and not self.damaged:
                    self.device.enforce_limit()

    def _serve(self) -> None:
        try:
            with self.slot.computing():
                self._context = self._prepare()
                self._job = importlib.import_module(self.hello.job_module).Job(self._context)
                self._introductions = Introductions(self.hello.name, self.device, self.link.timeouts.silence_s)
                self.link.send(messages.Welcome(self._info()))
        except Exception as error:
            if not isinstance(error, PlannerError):
                logger.exception("The job could not be set up.")
            self.link.finish(messages.Refused(str(error)))
            self.end(f"it was refused ({error})")
            return
        # A local worker dies with its driver, so it can wait for as long as that lives.
        self.link.patience_s = math.inf if self._settings.local else DRIVER_PATIENCE * self.hello.timeout_s
        self.link.status = self._status
        self.link.listen(self._hear, self.end)
        start_thread("job-watch", self._watch, _thread_clock(), threading.get_ident())
        while self._serve_next():
            pass
        with self.slot.computing():
            self._close_job()
            self.releasing = True
            if not self.damaged:
                self.device.release_memory()

    def end(self, reason: str) -> None:
        """End the job and its links. Any thread may call it, more than once."""
        with self._changed:
            if self.ended_at is not None:
                return
            self.ended_at = time.monotonic()
            self._requests.clear()
            self._changed.notify()
        logger.info("The job of %s is over: %s.", self.hello.caller, reason)
        self.link.finish()
        self.peers.close()

    def _prepare(self) -> JobContext:
        settings = self._settings
        self.device = device = open_device(self.hello.device or settings.device)
        device.limit, self._limit.declared[self.hello.job] = self._limit, self.hello.memory_bytes or math.inf
        device.activate()
        self.peers.send_from(device)
        self.slot.threads = self.hello.threads or settings.threads or machine.usable_cores()
        torch.set_num_threads(self.slot.threads)
        cache_dir = Path(settings.cache_dir) if settings.cache_dir else None
        return JobContext(
            self.hello.name,
            device,
            self.peers,
            self._tick,
            settings.allowed_imports,
            cache_dir,
            settings.cache_bytes,
            self.slot.on_switch,
            lambda number, value: self.link.send(messages.Reply(number, value)),
            self.retained,
        )

    def _info(self) -> WorkerInfo:
        device = self.device
        return WorkerInfo(
            name=self.hello.name,
            device=str(device.torch),
            device_type=kind_of(device.torch),
            description=device.description(),
            threads=torch.get_num_threads(),
            cpu_share=machine.cpu_share(),
            torch_version=str(torch.__version__),
            python_version=platform.python_version(),
            hostname=socket.gethostname(),
            machine_id=machine.machine_id(),
            memory_pool=device.memory_pool(),
            free_memory_bytes=device.free_bytes(),
            room_bytes=device.room_bytes(),
            dtypes=tuple(wire.DTYPES),
            lacks_bf16=device.lacks_bf16(),
            backends=groups.backends(),
            allowed_imports=self._settings.allowed_imports,
            libraries=libraries.installed(self._settings.allowed_imports or ()),
            pid=os.getpid(),
            wall_clock_s=time.time(),
            local=self._settings.local,
            retained_bytes=self.retained.nbytes,
            after_assert=self._settings.after_assert,
        )

    def _hear(self, message: Any) -> None:
        if isinstance(message, messages.Request):
            with self._changed:
                self._requests.append(message)
                self._changed.notify()
            self.peers.wake()
        elif isinstance(message, messages.Abort):
            with self._changed:
                self._requests.clear()
                self.peers.abort(message.epoch)
                self._requests.append(message)
                self._changed.notify()
        elif isinstance(message, messages.Relayed):
            self.peers.deliver(message.peer, message.mail)
        elif isinstance(message, messages.Close):
            self.retained.wanted = message.returns
            self.end("the driver closed it")
        elif isinstance(message, messages.Fatal):
            self.end(message.reason)
        else:
            raise WireError("It is not one that a driver sends.")

    def _serve_next(self) -> bool:
        with self._changed:
            if self._halted or not self._job.busy:
                self._changed.wait_for(lambda: self._requests or self.ended_at is not None)
            if self.ended_at is not None:
                return False
            request = self._requests.popleft() if self._requests else messages.Request(None, _QueuedActions())
            if isinstance(request, messages.Abort):
                self._halted = False
                self._job.abort()
                self.link.send(messages.Reply(request.number, None))
                return True
            if self._halted:
                return True
            self.peers.resume()
            self._running = request.body
        with self.slot.computing():
            try:
                self._tick()  # The job may have ended while another computed.
                value = self._handle(request.body)
                if request.number is not None:
                    self.link.send(messages.Reply(request.number, value))
            except (Exception, SystemExit) as error:
                self._halted = True
                self._report(error)
            finally:
                self._running = None
        return True

    def _report(self, error: BaseException) -> None:
        # A failed kernel makes any later call fail, in words of its own, so the device is asked for the cause.
        failure = self.device.failure()
        if failure is not None and self.ended_at is None:
            self._on_damage()
        self.damaged |= failure is not None
        # What follows from an abort or a lost link is no cause; the driver hears of those by other means.
        if failure or not self.peers.interrupted:
            error = error if failure is None or str(failure).partition("\n")[0] in str(error) else failure
            text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            lacking = self.device.is_out_of_memory(error)
            self.link.send(messages.Raised(type(error).__name__, lacking, text, failure is not None, class_name(error)))

    def _handle(self, body: Message) -> Any:
        if isinstance(body, _QueuedActions):
            return self._job.advance(lambda: bool(self._requests))
        elif isinstance(body, messages.DialPeers):
            attempts = {name: in_thread("dial", self._dial, name, at) for name, at in body.endpoints.items()}
            return {name: attempt.result() for name, attempt in attempts.items()}
        elif isinstance(body, messages.UsePeers):
            return self.peers.start(body.names, {name: Relay(name, self.link) for name in body.relayed})
        elif isinstance(body, messages.DropPeers):
            return self.peers.drop(body.names)
        elif isinstance(body, messages.HostMeetings):
            return self._introductions.host(body.endpoints)
        elif isinstance(body, messages.JoinMeetings):
            return self._introductions.meet(body.meetings)
        elif isinstance(body, messages.UseDirect):
            return self.peers.switch(self._introductions.take(body.names))
        elif isinstance(body, messages.Echo):
            self._loads = None if body.reply_bytes is None else self._loads or probes.Loads()
            return self._loads and (time.process_time(), self._loads(body.reply_bytes or 0))
        elif isinstance(body, messages.ProbePeer):
            return self.peers.probe(body.target)
        elif isinstance(body, messages.AnswerProbe):
            return self.peers.answer_probe(body.source)
        return self._job.handle(body)

    def _dial(self, name: str, endpoint: tuple[str, int]) -> bool:
        hello = Hello(
            role="peer", job=self.hello.job, name=name, caller=self.hello.name, timeout_s=self.hello.timeout_s
        )
        try:
            link, _ = dial(endpoint, self._settings.credentials, hello, self.link.timeouts.dial_s)
        except (LinkDown, WorkerError) as error:
            logger.debug("Cannot call %s: %s", name, error)
            return False
        self.add_peer(name, link)
        return True

    def add_peer(self, name: str, link: Link) -> None:
        """Keep a link to another worker of the job."""
        # It is not read until the whole mesh stands, so its silence means nothing yet.
        link.patience_s = math.inf
        self.peers.add(name, link)

    def _close_job(self) -> None:
        job, self._job = self._job, None
        self._loads = None
        self.slot.on_switch.clear()
        try:
            job.close()
            self.device.wait()  # After a failed kernel every CUDA call fails, until the process ends.
        except Exception:
            if not self.damaged:
                logger.exception("The job could not be closed.")
            self.damaged = True

    def _tick(self) -> None:
        self._ticks += 1
        if self.ended_at is not None:
            raise Aborted("The job is over.")

    def _status(self) -> dict[str, Any]:
        waiting = self.peers.waiting_for
        return {
            "progress": self._progress,
            "sent": self.peers.bytes_sent,
            "running": self._running and type(self._running).__name__,
            "waiting": waiting and [waiting[0], repr(waiting[1])],
        }

    def _watch(self, clock: Callable[[], float], compute_thread: int) -> None:
        """Count progress, and end the job if a request neither makes any nor waits for a peer."""
        timeouts, stall, counters = self.link.timeouts, Stall(), None
        while self.ended_at is None:
            wall_s, thread_s, process_s = time.monotonic(), clock(), time.process_time()
            time.sleep(timeouts.beat_s)
            if self.ended_at is not None:  # The computing thread, and its clock, may be gone.
                return
            wall_s = time.monotonic() - wall_s
            # Beats use a little processor time, so other threads count only when they use much.
            computing = clock() - thread_s > 0.005 * wall_s or time.process_time() - process_s > 0.15 * wall_s
            before = counters
            counters = (self._ticks, self.peers.bytes_moved, self.link.bytes_sent, self.link.bytes_received)
            running, behind_s = self._running, self.device.behind_s()
            # Calling peers has a deadline of its own, and so have a device's queue and the worker's other jobs.
            elsewhere = isinstance(running, _CALLING) or behind_s is not None or self.slot.queued
            if counters != before or (running and computing) or elsewhere:
                self._progress += 1
            excused = running is None or self.peers.waiting_for is not None
            if (behind_s or 0) > KERNEL_PATIENCE * timeouts.timeout_s:
                reason = f"its GPU has not finished its work in {behind_s:.3g} s, so a kernel hangs"
                self._give_up(f"{reason} (if it is only slow, pass a longer `timeout`)", compute_thread)
            elif stall.update(object() if excused else self._progress, timeouts.beat_s) > timeouts.wedge_s:
                reason = f"it made no progress in {type(running).__name__} for {stall.seconds:.3g} s"
                self._give_up(reason, compute_thread)

    def _give_up(self, reason: str, compute_thread: int) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[compute_thread], limit=6))
        self.link.finish(messages.Fatal(f"{reason}, at\n{stack}"))
        self.damaged = True
        self.end(reason)


def _thread_clock() -> Callable[[], float]:
    """A reader of the calling thread's processor time, which any other thread may use."""
    if sys.platform != "linux":
        return lambda: 0.0
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
