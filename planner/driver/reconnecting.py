"""Keeps a job on workers. After a fault it opens a session on whoever is left, restores the last snapshot there and
replays the log. The same moves a job to another plan."""

from __future__ import annotations

import logging
import math
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from planner.driver import local_workers, termination
from planner.driver.command_queue import CommandQueue
from planner.driver.driver import Driver
from planner.driver.failures import died_of_an_assert
from planner.driver.interrupts import is_held_back
from planner.driver.joining import reachable, starting_workers, usable
from planner.driver.journal import Journal
from planner.driver.publishing import Publisher
from planner.driver.recorder import Recorder
from planner.driver.replanning import for_survivors, hopeless, plan_after_fault
from planner.driver.session import Session
from planner.driver.sharing import MemoryShare
from planner.errors import ConfigError, InfeasibleError, PlannerError, WorkerError, warn
from planner.program.model import Program
from planner.protocol.errors import KERNEL_ASSERT, KernelAssert, LostError, RemoteError, UnfinishedStep
from planner.protocol.job_messages import WeightParts
from planner.protocol.machine import host_id
from planner.protocol.process import WorkerProcess
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_ATTEMPTS = 6
"""In a row, with no command getting through."""
_LEAST_SETUP_S = 5.0
"""For a snapshot, and for starting and calling the workers."""
_COMPILING_S = 30.0
"""A guess, for compiling the stages again."""
_RETURN_S = 8.0
"""How long a lost worker gets to come back before the job goes on without it."""
_REOPEN_S, _RESTART_S = 20.0, 120.0
"""And one that is probably starting a new process: to open its port, and then to be ready."""
WAIT_S = 1800.0
"""By default, how long a job waits for lost workers without which it cannot go on."""
_LOOK_AGAIN_S = 1.0
_NO_ROOM = "the devices that are left cannot run the model"


class Source(Protocol):
    """A capture, which can be cut for any plan."""

    @property
    def constants(self) -> dict[str, torch.Tensor]: ...
    @property
    def trainable(self) -> list[str]: ...
    def cut(self, plan: Plan) -> Program: ...
    def vet(self, plan: Plan, queue: CommandQueue, read: Callable[[str], torch.Tensor]) -> None: ...


def is_fault(error: BaseException) -> bool:
    """Whether an error is the cluster's, so that a recovery may help, and not the model's."""
    if isinstance(error, RemoteError):
        lost_a_step = error.error_type == UnfinishedStep.__name__
        return error.out_of_memory or lost_a_step or (error.broken and not isinstance(error, KernelAssert))
    return isinstance(error, LostError)


def check_wait(seconds: object) -> None:
    """Raise unless this can be the option `wait_for_devices`."""
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 <= seconds < math.inf:
        raise ConfigError(f"The option wait_for_devices cannot be {seconds!r}. Give a number of seconds, or 0.")


class Reconnecting:
    """A `Driver` with a journal, from which it makes a new one whenever the workers were lost or let go."""

    def __init__(self, cluster: Cluster, options: Options, *, recover: bool, timeout_s: float, wait_s: float) -> None:
        self.cluster, self._timeout_s, self._wait_s = cluster, timeout_s, wait_s
        self._wait_until_s: float | None = None
        """When the wait for devices ends, from its beginning until the job has workers again."""
        self.kept_elsewhere: Callable[[], tuple[Path, int] | None] = lambda: None
        """Gives the job's checkpoint folder and the step in it, if that has all that the journal could give."""
        self.options = options
        """The user's. A plan made after a fault may have relaxed its own."""
        self.journal = Journal(host_id(), replays=recover)
        self.recorder = Recorder(self._running)
        self.share = MemoryShare(self)
        self.take_snapshot: Callable[[], None] = lambda: None
        """Has whoever knows the whole model call `snapshot`."""
        self.keys: set[str] = set()
        """The weights that the workers hold."""
        self.failure: WorkerError | None = None
        self.setup_s = _LEAST_SETUP_S
        """About how long a move to another plan takes, by how long the programs took to load."""
        self._queue: CommandQueue | None = None
        self._driver: Driver | None = None
        self._sources: dict[int, Source] = {}
        self._hand_over: Callable[[], None] = lambda: None
        """Leaves the workers that started early to the session, which stops those that the plan does not use."""
        self._news: str | None = None
        self._restarting: set[str | None] = set()
        self._series = uuid.uuid4().hex
        self._held: list[WorkerProcess] = []
        """The local workers of the last session, while the next is being opened."""
        self._publisher: Publisher | None = None

    @contextmanager
    def expecting(self, devices: Collection[str] | None = None) -> Iterator[None]:
        """A block that is to `connect`. The local workers start at its beginning, unless the job has a plan already."""
        if self._driver is not None:
            yield
            return
        with starting_workers(usable(self.cluster, self.options.exclude, devices)) as self._hand_over:
            yield

    def connect(self, devices: Collection[str] | None = None) -> CommandQueue:
        """Call the workers for the first time. Those that the job cannot use are not, and so may be switched off."""
        self._queue = self._open(self.cluster, self.options, devices)
        self._hand_over()
        return self._queue

    def _open(self, cluster: Cluster, options: Options, devices: Collection[str] | None = None) -> CommandQueue:
        cluster = usable(cluster, options.exclude, devices)
        return CommandQueue(Session.open(cluster, timeout_s=self._timeout_s, series=self._series))

    def _running(self) -> tuple[Plan, Session]:
        assert self._driver is not None
        return self._driver.plan, self._driver.queue.session

    @property
    def plan(self) -> Plan | None:
        return self._driver.plan if self._driver else None

    @property
    def session(self) -> Session:
        """The latest under a plan. It may be closed."""
        return self._running()[1]

    def start(self, queue: CommandQueue, plan: Plan) -> None:
        """Begin under the first plan, which `share` has made or kept."""
        queue.session.keep_only(plan.devices)
        self._driver = Driver(queue, plan)
        self.setup_s += _COMPILING_S * plan.profile.compiled
        self._publisher = Publisher(self.journal.status_path, self._series, self.recorder, self._running)

    def start_solved(self, queue: CommandQueue, solve: Callable[[CommandQueue, Options], Plan]) -> None:
        """Begin under the plan that `solve` makes. After a fault it measures and solves again, for the survivors."""
        faults: list[WorkerError] = []

        def start(queue: CommandQueue) -> None:
            self._queue = queue
            try:
                options = for_survivors(self.options, queue.session.cluster) if faults else self.options
                self.start(queue, solve(queue, options))
            except (WorkerError, InfeasibleError):
                self.disconnect(returns=True)
                self.share.release()
                raise

        while self._driver is None:
            try:
                self._with_survivors(faults, start) if faults else start(queue)
            except LostError as error:
                faults.append(error)
                self._restarting |= {error.device} if error.restarts else set()
                if not self.journal.replays or len(faults) >= _MAX_ATTEMPTS:
                    raise
            except InfeasibleError as error:
                if not faults:
                    raise
                raise WorkerError(f"{faults[0]}\n{_NO_ROOM.capitalize()}. {error}", device=faults[0].device) from error
        self._release_held()
        if faults:
            warn(_recovery_message(faults[0], self._driver.plan, self._driver.plan))

    def disconnect(self, *, returns: bool = False) -> None:
        """Let the workers go. Whatever needs them next recovers first. If it `returns` at once, they keep their
        processes and their weights."""
        queue, self._queue = self._queue, None
        if queue is not None:
            self._held += queue.session.hold_processes() if returns else []
            queue.session.close(returns=returns)
        if not returns:
            self._release_held()

    def _release_held(self) -> None:
        while self._held:
            local_workers.release(self._held.pop())

    def _load(
        self,
        driver: Driver,
        number: int,
        source: Source,
        program: Program,
        sending: Callable[[str], None] = lambda _: None,
    ) -> None:
        snapshot = self.journal.snapshot
        assert snapshot is not None

        def entry(key: str) -> WeightParts:
            sending(key)
            return snapshot.entry(key)

        source.vet(driver.plan, driver.queue, lambda key: snapshot.entry(key)["weight"])
        driver.load(number, program, source.constants, entry, source.trainable)

    def _start_over(self, error: PlannerError, reason: str, *, possible: bool) -> None:
        """Have all workers start again from the journal, which does not have the entry that raised."""
        if not possible:
            raise self._give_up(error, f"{reason}, and `recover=False` keeps no way back")
        self.disconnect(returns=True)

    def _tell_news(self) -> None:
        news, self._news = self._news, None
        if news is not None:
            warn(news)
        self.session.tell_notices()

    def _do(self, action: Callable[[Driver], T]) -> T:
        if self.failure is not None:
            raise self.failure
        if self._queue is None and not self.journal.complete:
            raise self._give_up(WorkerError("The workers were let go."), "`recover=False` keeps no way back")
        assert self._driver is not None
        before = self._driver.plan
        faults: list[WorkerError] = []
        while len(faults) < _MAX_ATTEMPTS:
            began_s = time.monotonic()
            try:
                if self._queue is None:
                    self._recover(faults)
                    self.journal.excuse(time.monotonic() - began_s)
                    began_s = time.monotonic()
                    self._blame_the_data(faults)
                with self.recorder.waiting():
                    result = action(self._driver)
            except WorkerError as error:
                broken = isinstance(error, RemoteError) and error.broken
                if broken or (isinstance(error, LostError) and error.restarts):
                    self._restarting.add(error.device)
                if not is_fault(error) and self._queue is not None:  # While recovering, any error is a fault.
                    if broken:
                        self._start_over(error, "CUDA cannot go on after that", possible=self.journal.complete)
                    raise
                logger.info("fault: %s", error)
                faults.append(error)
                self.disconnect(returns=self.journal.replays)
                self.journal.excuse(time.monotonic() - began_s)
                if not self.journal.replays:
                    raise self._give_up(faults[0], "`recover=False` was passed") from error
            except (InfeasibleError, ConfigError) as error:
                if not faults:
                    raise
                raise self._give_up(faults[0], f"{_NO_ROOM}. {error}") from error
            else:
                if faults:
                    self._news = _recovery_message(faults[0], before, self._driver.plan)
                return result
        raise self._give_up(faults[0], f"{len(faults)} attempts to recover failed, the last with: {faults[-1]}")

    def _blame_the_data(self, faults: Sequence[WorkerError]) -> None:
        """Raise if a worker was lost to a device-side assert, which the same command would only cause again."""
        assert self._queue is not None
        # On a shared worker another model's data may be to blame, so the command gets a second try.
        if len(faults) > self.share.has_company(self._queue.session) and (name := faults[-1].device):
            successor = self._queue.session.workers.get(name)
            if KERNEL_ASSERT in str(faults[-1]) or (successor and successor.after_assert):
                raise died_of_an_assert(name)

    def _recover(self, faults: Sequence[WorkerError]) -> None:
        """If this is interrupted, the driver stays disconnected, and the next command starts it over."""
        self._with_survivors(faults, lambda queue: self.restore(queue, lambda: self._plan_after(faults, queue.session)))

    def _with_survivors(self, faults: Sequence[WorkerError], start: Callable[[CommandQueue], None]) -> None:
        """Call `start` with the workers that answer. While it finds those too few, wait for more."""
        cluster = self.cluster.without_excluded(self.options.exclude)
        expected, deadline = self._restarting & {d.name for d in cluster.devices}, time.monotonic() + _REOPEN_S
        while expected and time.monotonic() < deadline:
            expected -= reachable(
                cluster.without(*(d.name for d in cluster.devices if d.name not in expected)), _RESTART_S
            )
        self._restarting.clear()
        wanted = {device.name for device in cluster.devices} - hopeless(faults)

        def answering() -> set[str]:
            return reachable(cluster, min(self._timeout_s, _RETURN_S)) & wanted

        alive = answering()
        while True:
            try:
                if not alive:
                    raise InfeasibleError("No device answers.")
                start(self._open(self.cluster, self.options, alive))
                self._wait_until_s = None
                self.journal.take_back()
                return
            except InfeasibleError:
                if alive == wanted or not (alive := self._wait_for_more(alive, wanted, answering)):
                    raise

    def _wait_for_more(self, alive: set[str], wanted: set[str], answering: Callable[[], set[str]]) -> set[str]:
        """The devices that answer, once one more does. None, if the time is up or the user stops the job."""
        if self._wait_until_s is None:
            self._wait_until_s = time.monotonic() + self._wait_s
            if self._wait_s:
                kept = self.kept_elsewhere() or self.journal.lend()
                saved = f"Step {kept[1]} is saved in {kept[0]}. " if kept else ""
                warn(
                    f"The job cannot go on without {', '.join(sorted(wanted - alive))}. {saved}It waits up to "
                    f"{self._wait_s:g} s for a device to come back (`wait_for_devices`), and then loses no step."
                )
        try:
            while time.monotonic() < self._wait_until_s and not (termination.is_asked() or is_held_back()):
                time.sleep(_LOOK_AGAIN_S)
                if not (now := answering()) <= alive:
                    return now
        except KeyboardInterrupt:
            self._wait_until_s = 0.0  # What the script does on its way out must not wait again.
            raise
        return set()

    def _plan_after(self, faults: Sequence[WorkerError], session: Session) -> Plan:
        return plan_after_fault(self.share, self.options, session, faults)

    def restore(self, queue: CommandQueue, make_plan: Callable[[], Plan]) -> None:
        """Bring new workers to the state of the old ones."""
        snapshot = self.journal.snapshot
        assert snapshot is not None
        try:
            self._driver = driver = Driver(queue, make_plan())
            queue.session.keep_only(driver.plan.devices)
            programs = {number: source.cut(driver.plan) for number, source in self._sources.items()}
            driver.placement.keep_retained(programs.values())
            for number, source in self._sources.items():
                self._load(driver, number, source, programs[number])
            homeless = self.keys - driver.placement.held
            driver.placement.place(dict.fromkeys(homeless, driver.plan.devices[:1]), snapshot.entry)
            for entry in self.journal.entries():
                driver.apply(entry)
        except BaseException:
            queue.session.close(returns=True)
            raise
        self._queue = queue
        self._release_held()

    def amend(self, plan: Plan) -> None:
        """Go on under a plan that has the same layers on the same devices."""
        assert self._driver is not None
        self.recorder.amend(self._driver.plan, plan)
        self._driver.plan = plan
        self._driver.dispatcher.follow(plan)

    def move(
        self,
        cluster: Cluster,
        options: Options,
        make_plan: Callable[[CommandQueue], Plan],
        devices: Collection[str] | None = None,
    ) -> None:
        """Go on under another plan, from a snapshot just taken. If that fails, the next command recovers the old."""
        self.disconnect(returns=True)
        queue = self._open(cluster, options, devices)
        self.restore(queue, lambda: make_plan(queue))
        self.cluster, self.options = cluster, options
        self.recorder.restart()

    def can_give_way(self, *, after_fault: bool) -> bool:
        """Whether `give_way` would lose nothing."""
        return self.journal.snapshot is not None and (self.journal.replays or not after_fault)

    def give_way(self, plan: Plan, *, after_fault: bool) -> None:
        """Leave the workers to another model. The next command comes back to them, under this plan.

        After a fault the workers may be gone, so the log takes the place of a new snapshot.
        """
        if not after_fault and self._queue is not None:
            self.take_snapshot()
        self.disconnect()
        assert self._driver is not None
        before, self._driver = self._driver.plan, Driver(self._driver.queue, plan)
        if change := _change_of_size(before, plan):
            warn(f"{self.share.name} was planned again, to leave memory to another model.{change}")

    def _give_up(self, fault: PlannerError, reason: str) -> WorkerError:
        self.disconnect()
        self.share.release()
        folder: Path | None
        if kept := self.kept_elsewhere():
            folder, step = kept
        else:
            folder, snapshot = self.journal.hand_over(), self.journal.snapshot
            assert snapshot is not None
            step = snapshot.facts["step"]
        saved = (
            f"Step {step} is saved in {folder}. Mend the cluster, and start again from there: `pipe.load` on a new "
            "pipeline, or `--checkpoint` with that folder."
        )
        self.failure = WorkerError(
            f"{fault}\nThe job cannot go on: {reason.rstrip('.')}.\n{saved if folder else 'Its snapshot was deleted.'}",
            device=fault.device if isinstance(fault, WorkerError) else None,
            checkpoint=folder,
        )
        return self.failure

    def close(self) -> None:
        """Let the workers go, and remove the journal."""
        self.disconnect()
        self.share.release()
        if self._publisher:
            self._publisher.stop()
        self.journal.close()


def _recovery_message(fault: WorkerError, before: Plan, after: Plan) -> str:
    message = f"{str(fault).splitlines()[0]} No work was lost: training goes on, on {', '.join(after.devices)}."
    return message + _change_of_size(before, after)


def _change_of_size(before: Plan, after: Plan) -> str:
    if after.microbatch_size == before.microbatch_size:
        return ""
    return f" The micro-batch size changed from {before.microbatch_size} to {after.microbatch_size}."
