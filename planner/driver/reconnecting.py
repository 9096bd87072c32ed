"""Keeps a job on workers. After a fault it opens a session on whoever is left, restores the last snapshot there and
replays the log. The same moves a job to another plan."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import torch

from planner.driver import termination
from planner.driver.command_queue import CommandQueue
from planner.driver.driver import Driver
from planner.driver.failures import died_of_an_assert, is_fault
from planner.driver.interrupts import is_held_back
from planner.driver.joining import reachable, start_early, usable, wait_for_restart
from planner.driver.journal import Journal
from planner.driver.publishing import Publisher
from planner.driver.recorder import Recorder
from planner.driver.replanning.events import Fault, FirstCall
from planner.driver.replanning.replanner import Replanner
from planner.driver.replanning.survivors import hopeless
from planner.driver.session import Session
from planner.errors import ConfigError, InfeasibleError, PlannerError, WorkerError, warn
from planner.program.model import Program
from planner.protocol.errors import KERNEL_ASSERT, LostError, RemoteError
from planner.protocol.job_messages import WeightParts
from planner.protocol.machine import host_id
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan

if TYPE_CHECKING:
    from planner.driver.checkpointer import Checkpointer
    from planner.driver.interface import JobDriver

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_ATTEMPTS = 6
"""The most recoveries in a row with no command getting through."""
_LEAST_SETUP_S = 5.0
"""The time that a move is taken to need for a snapshot, and for starting and calling the workers."""
_RETURN_S = 8.0
"""How long a lost worker gets to come back before the job goes on without it."""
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


class Terminal(Protocol):
    """Where a job shows its progress."""

    def phase(self, title: str) -> AbstractContextManager[object]: ...
    def counting(self, title: str, sizes: Mapping[str, int]) -> AbstractContextManager[Callable[[str], None]]: ...
    def show(self, plan: Plan) -> None: ...


class Reconnecting:
    """A `Driver` with a journal, from which it makes a new one whenever the workers were lost or let go."""

    checkpointer: Checkpointer
    terminal: Terminal

    def __init__(self, cluster: Cluster, options: Options, *, recover: bool, timeout_s: float, wait_s: float) -> None:
        self.cluster, self._timeout_s, self._wait_s = cluster, timeout_s, wait_s
        self._wait_until_s: float | None = None
        """When the wait for devices ends, from its beginning until the job has workers again."""
        self.options = options
        """The user's. A plan made after a fault may have relaxed its own."""
        self.journal = Journal(host_id(), replays=recover)
        self.recorder = Recorder(self._running)
        self.replanner = Replanner(cast("JobDriver", self))
        self.keys: set[str] = set()
        """The weights that the workers hold."""
        self.wanted_values: dict[tuple[int, str], Any] = {}
        """The values of pieces that the script could use, and that a replay therefore leaves on the workers."""
        self.failure: WorkerError | None = None
        self.setup_s = _LEAST_SETUP_S
        """About how long a move to another plan takes, by how long the programs took to load."""
        self._queue: CommandQueue | None = None
        self._driver: Driver | None = None
        self._sources: dict[int, Source] = {}
        self._attempts = 0
        self._reached = False
        """Whether the workers have answered, since `start` was called."""
        self._news: str | None = None
        self._restarting: set[str] = set()
        self._series = uuid.uuid4().hex
        self._held = ExitStack()
        """Keeps the local workers running until the next session has them, and has stopped those that it leaves out."""
        self._publisher: Publisher | None = None
        self._visits: dict[int, Callable[[Driver], None]] = {}
        """What a replay does on its way, before the entries with these numbers."""

    @contextmanager
    def expecting(self, devices: Collection[str] | None = None) -> Iterator[None]:
        """A block that is to `start`. The local workers start at its beginning, unless the job has a plan already."""
        if self._driver is None:
            self._held.push(start_early(usable(self.cluster, self.options.exclude, devices)))
        with self.trying():
            yield

    @contextmanager
    def trying(self) -> Iterator[None]:
        """A block until whose end the workers that were expected go on running, though one attempt has failed."""
        self._attempts += 1
        try:
            yield
        finally:
            self._attempts -= 1
            if self._driver is None and not self._attempts:
                self._held.close()

    def reopen(self, cluster: Cluster, options: Options, devices: Collection[str] | None) -> CommandQueue:
        """Leave the workers, and call these. Those that the job cannot use are not called, and so may be off."""
        self.disconnect(returns=True)
        wanted = usable(cluster, options.exclude, devices)
        session = Session.open(wanted, timeout_s=self._timeout_s, series=self._series)
        self._reached = True
        return CommandQueue(session)

    @property
    def connected(self) -> bool:
        """Whether the job has its workers."""
        return self._queue is not None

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

    def start(self, event: FirstCall) -> None:
        """Begin under the first plan. After a fault, one that was not given is solved again for the survivors."""
        faults: list[WorkerError] = []
        self._reached = False
        try:
            while self._driver is None:
                try:
                    self._move_to_survivors(event, faults) if faults else self.replanner.on(event)
                except LostError as error:
                    faults.append(error)
                    self._restarting |= {error.device} if error.device and error.restarts else set()
                    solves_again = self._reached and self.journal.recovers and not isinstance(event.wanted, Plan)
                    if not solves_again or len(faults) >= _MAX_ATTEMPTS:
                        raise
        except BaseException as error:
            self._let_go()
            if faults and isinstance(error, InfeasibleError):
                raise WorkerError(f"{faults[0]}\n{_NO_ROOM.capitalize()}. {error}", device=faults[0].device) from error
            raise
        plan = self._driver.plan
        self._publisher = Publisher(self.journal.status_path, self._series, self.recorder, self._running)
        if faults:
            warn(_recovery_message(faults[0], plan, plan))

    def disconnect(self, *, returns: bool = False) -> None:
        """Let the workers go. Whatever needs them next recovers first. If it `returns` at once, they keep their
        processes and their weights."""
        queue, self._queue = self._queue, None
        if queue is not None:
            self.hang_up(queue, returns=returns)
        if not returns:
            self._held.close()

    def hang_up(self, queue: CommandQueue, *, returns: bool) -> None:
        """Close a queue's session. If the job `returns`, its local workers go on running."""
        if returns:
            self._held.push(queue.session.hold_processes())
        queue.session.close(returns=returns)

    def _let_go(self) -> None:
        self.disconnect()
        self.replanner.close()

    def _load(self, driver: Driver, number: int, source: Source, program: Program, sizes: Mapping[str, int]) -> None:
        """Send a program. A terminal counts the weights that have `sizes`."""
        snapshot = self.journal.snapshot
        assert snapshot is not None

        def entry(key: str) -> WeightParts:
            sending(key)
            return snapshot.entry(key)

        with self.terminal.counting("Sending weights", sizes) as sending:
            source.vet(driver.plan, driver.queue, lambda key: snapshot.entry(key)["weight"])
            driver.load(number, program, source.constants, entry, source.trainable)

    def _start_over(self, error: PlannerError, reason: str, *, possible: bool) -> None:
        """Have all workers start again from the journal, which does not have the entry that raised."""
        if not possible:
            raise self._give_up(error, f"{reason}, and {self.journal.why_incomplete}")
        self.disconnect(returns=True)

    def visit(self, mark: tuple[float, int], action: Callable[[Driver], None]) -> None:
        """Do something with the workers as they were at a `Journal.mark`, if the journal still leads through that."""
        journal = self.journal
        if journal.replays and journal.mark[0] == mark[0] and journal.mark[1] > mark[1]:
            self._visits = {mark[1]: action}
            try:
                self.disconnect(returns=True)
                self._do(lambda _: None)
            finally:
                self._visits = {}

    def _tell_news(self) -> None:
        news, self._news = self._news, None
        if news is not None:
            warn(news)

    def _do(self, action: Callable[[Driver], T]) -> T:
        if self.failure is not None:
            raise self.failure
        if self._queue is None and not self.journal.complete:
            raise self._give_up(WorkerError("The workers were let go."), self.journal.why_incomplete)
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
                if error.device and (broken or (isinstance(error, LostError) and error.restarts)):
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
                    raise self._give_up(faults[0], self.journal.why_incomplete) from error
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
        if len(faults) > bool(self.replanner.neighbours(self._queue.session)) and (name := faults[-1].device):
            successor = self._queue.session.workers.get(name)
            if KERNEL_ASSERT in str(faults[-1]) or (successor and successor.after_assert):
                raise died_of_an_assert(name)

    def _recover(self, faults: Sequence[WorkerError]) -> None:
        """Move to the survivors. If that is interrupted, the driver stays disconnected until the next command."""
        self._move_to_survivors(Fault(faults), faults)

    def _move_to_survivors(self, event: FirstCall | Fault, faults: Sequence[WorkerError]) -> None:
        """Raise an event for the workers that answer. While no plan fits those, wait for more."""
        cluster = self.cluster.without_excluded(self.options.exclude)
        wait_for_restart(cluster, self._restarting)
        self._restarting.clear()
        wanted = {device.name for device in cluster.devices} - hopeless(faults)

        def answering() -> set[str]:
            return reachable(cluster, min(self._timeout_s, _RETURN_S)) & wanted

        alive = answering()
        while True:
            try:
                if not alive:
                    raise InfeasibleError("No device answers.")
                self.replanner.on(replace(event, alive=alive))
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
                kept = self.checkpointer.where_kept() or self.journal.lend()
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

    def _replace_driver(self, driver: Driver) -> Driver:
        if self._driver:  # A snapshot has those gradients dense, which must not pass for what they are.
            driver.sparse_keys = self._driver.sparse_keys
        self._driver = driver
        return driver

    def restore(self, queue: CommandQueue, plan: Plan) -> None:
        """Go on under a plan on new workers, which are first brought to the state of the old ones."""
        queue.session.keep_only(plan.devices)
        first, driver = self._driver is None, self._replace_driver(Driver(queue, plan, self.wanted_values))
        if not first:
            snapshot = self.journal.snapshot
            assert snapshot is not None
            programs = {number: source.cut(plan) for number, source in self._sources.items()}
            offloading = [name for name, offloaded in plan.profile.offloaded.items() if offloaded.share]
            driver.placement.keep_retained(programs.values(), offloading)
            for number, source in self._sources.items():
                self._load(driver, number, source, programs[number], {})
            unplaced = self.keys - driver.placement.held
            driver.placement.place(dict.fromkeys(unplaced, plan.devices[:1]), snapshot.entry)
            for number, entry in enumerate(self.journal.entries()):
                if number in self._visits:
                    self._visits[number](driver)
                driver.apply(entry)
        self._queue = queue
        self._held.close()

    def amend(self, plan: Plan) -> None:
        """Go on under a plan that has the same layers on the same devices."""
        assert self._driver is not None
        self.recorder.amend(self._driver.plan, plan)
        self._driver.plan = plan
        self._driver.dispatcher.follow(plan)

    def leave_for(self, plan: Plan) -> None:
        """Leave the workers to another model. The next command comes back to them, under this plan."""
        self.disconnect()
        assert self._driver is not None
        before = self._driver.plan
        self._replace_driver(Driver(self._driver.queue, plan))
        if change := _change_of_size(before, plan):
            warn(f"{self.replanner.name} was planned again, to leave memory to another model.{change}")

    def _give_up(self, fault: PlannerError, reason: str) -> WorkerError:
        self._let_go()
        folder: Path | None
        if kept := self.checkpointer.where_kept():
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
        self._let_go()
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
