"""Counts a job's steps, and decides when a snapshot is taken and where it is kept."""

from __future__ import annotations

import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from planner.driver import termination
from planner.driver.checkpoint import Checkpoint, has_checkpoint, make_whole, place_in
from planner.driver.checkpoint_folder import CheckpointFolder
from planner.driver.interface import JobDriver
from planner.driver.interrupts import InterruptedTwice, uninterrupted
from planner.driver.randomness import random_state, set_random_state
from planner.errors import ConfigError, warn
from planner.protocol import exiting
from planner.protocol.errors import RemoteError
from planner.protocol.job_messages import WeightParts

Position = tuple[int, int | None]
Place = tuple[dict[str, Any], str]
"""A table of buffers, and a name in it."""

_SUPERSEDED = object()
"""The folder is this job's, but a `load` has taken the job elsewhere, from where it may reach the same position."""
_BUFFER_BYTES = 2**20
"""Up to so much of the buffers that a step's calls change is fetched before it, so that the step can be left out."""


def _put(values: Collection[tuple[dict[str, Any], str, Any]]) -> None:
    for table, name, value in values:
        table[name] = value


class State(Protocol):
    """Whoever knows the whole model and its optimizers."""

    def flush(self) -> None:
        """Send the workers what was changed on the driver."""

    def write_snapshot(self, folder: Path, facts: dict[str, Any]) -> None:
        """Write weights and optimizer state."""

    def release_all(self) -> None:
        """Bring all training state back to the driver, until the next call."""


class Checkpointer:
    """The one way in which a job is saved: for recovery, to its checkpoint folder, on SIGTERM and at its end."""

    state: State

    def __init__(self, driver: JobDriver) -> None:
        self._driver = driver
        self._folder: CheckpointFolder | None = None
        self._ends_whole = False
        self._trained_at: Position | None = None
        """The `position` at the last training call."""
        self._snapshot_at: object = None
        """The position of the snapshot, if it holds work and a step could begin from it."""
        self._kept: object = None
        """The position of the folder's checkpoint, once that is this job's."""
        self._kept_steps = 0
        self._buffers_changed_at: object = None
        """The position at the last call that changed buffers."""
        self._earlier_buffers: dict[str, WeightParts] | None = None
        """What those were before the first such call, if that is known."""
        self._earlier_here: list[tuple[dict[str, Any], str, Any]] = []
        """The same for the buffers on the driver: each one's table, name and value."""
        self._steps_by_hand = 0
        """Up to the last training call, the steps that the loop took without an optimizer."""
        self._random_after_step: dict[str, Any] | None = None
        self._failing = False
        """Whether the last attempt to save has failed, which was said."""
        driver.recorder.on_step, driver.checkpointer = self._note_step, self

    def keep_in(self, folder: CheckpointFolder, *, ends_whole: bool = False, replaces: bool = False) -> None:
        """Copy each snapshot to a folder. If it `ends_whole`, the last one there gets its frozen weights too. A
        checkpoint that is already there must first be loaded, unless the job `replaces` it."""
        self._kept = _SUPERSEDED if replaces else None
        self._folder, self._ends_whole, folder.on_taken = folder, ends_whole, self._save_last

    @property
    def _position(self) -> Position:
        """A value that changes with each step, also in a loop that has no optimizer and writes the weights itself."""
        recorder = self._driver.recorder
        return recorder.steps, None if recorder.has_optimizer else self._driver.versions[0]

    @property
    def within_step(self) -> bool:
        """Whether a training call has been made since the last step."""
        return self._trained_at == self._position

    @property
    def _stepped_by_hand(self) -> bool:
        """Whether a loop without an optimizer has written weights since its last training call."""
        return not (self._driver.recorder.has_optimizer or self._trained_at is None or self.within_step)

    @property
    def steps(self) -> int:
        """The number of steps that the weights have taken, in earlier runs too."""
        return self._driver.recorder.steps + self._steps_by_hand + self._stepped_by_hand

    def count_from(self, steps: int) -> None:
        """Note the steps that the weights took before this job."""
        self._driver.recorder.steps, self._steps_by_hand = steps, 0

    @property
    def _resumable(self) -> bool:
        """Whether a step could begin again from here. Its first calls may have changed buffers."""
        return self._buffers_changed_at != self._position

    def _note_step(self) -> None:
        recorder = self._driver.recorder
        if self._trained_at is not None:  # The recorder misses a step whose calls were not yet known to train.
            recorder.steps = max(recorder.steps, self._trained_at[0] + 1)
        self._random_after_step = random_state()
        if self._kept == self._position:  # A second optimizer has taken its part of the same step.
            self._kept = _SUPERSEDED
        self._snapshot_at = None if self._snapshot_at == self._position else self._snapshot_at
        self._driver.witness.step_ended()

    def note_saved(self, folder: Path) -> None:
        """Note that the job was just saved to a folder."""
        if self._folder and place_in(folder).resolve() == place_in(self._folder.path).resolve():
            self._kept, self._kept_steps, self._snapshot_at = self._position, self.steps, None

    def note_loaded(self, checkpoint: Checkpoint) -> None:
        """Go on from the count of steps and the random state of a checkpoint whose values were just loaded."""
        self.count_from(checkpoint.facts["step"])
        self._trained_at = self._random_after_step = self._snapshot_at = self._buffers_changed_at = None
        if "random" in checkpoint.facts:
            set_random_state(checkpoint.facts["random"])
        self._kept = None if self._kept is None else _SUPERSEDED
        self.note_saved(checkpoint.folder)

    def call_begins(self, *, trains: bool, updates: Collection[str], here: Collection[Place] = ()) -> None:
        """Do what is due before a call that `trains`, or that `updates` these buffers, and those `here`."""
        if self._driver.witness.behind:
            return
        if trains:
            self._begin()
        if not self.within_step:
            termination.save_if_asked(self, at_first_call=True)
        if self._driver.snapshot_due(urgent_only=self.within_step):
            try:
                self.snapshot(at_first_call=True)
            except ConfigError as error:
                self._driver.journal.postpone()
                self._complain(error)
        if self._folder and self._snapshot_at not in (None, self._kept):
            try:
                self._copy()
            except ConfigError as error:
                self._snapshot_at = None  # The next snapshot is the next attempt.
                self._complain(error)
        if trains:
            self._keep_buffers(updates, here)
            self.note_training(updates=bool(updates or here), kept=True)

    def _keep_buffers(self, keys: Collection[str], here: Collection[Place]) -> None:
        if self._resumable:
            self._earlier_buffers, self._earlier_here = {} if self._folder else None, []
        if (earlier := self._earlier_buffers) is None:
            return
        for table, name in here:
            if table.get(name) is not None and not any(t is table and n == name for t, n, _ in self._earlier_here):
                self._earlier_here.append((table, name, table[name].clone()))
        if new := [key for key in keys if key not in earlier]:
            small = self._driver.nbytes([*earlier, *new]) <= _BUFFER_BYTES
            self._earlier_buffers = earlier | self._driver.read(new, ["weight"]) if small else None

    def _complain(self, error: ConfigError) -> None:
        if not self._failing:
            self._failing = True
            warn(f"Step {self.steps} is not saved. Training goes on, and saving is tried again. {error}")

    def note_training(self, *, updates: bool | None = None, kept: bool = False) -> None:
        """Note a training call. By default it `updates` buffers if any capture does.

        Unless their old values were `kept`, the step cannot be left out of a checkpoint.
        """
        if self._driver.witness.behind:  # The initial weights must not replace the checkpoint.
            return
        self._begin()
        self._steps_by_hand += self._stepped_by_hand
        self._trained_at = self._position
        if self._driver.updates_buffers if updates is None else updates:
            if not kept and (updates or self._resumable):
                self._earlier_buffers = None
            self._buffers_changed_at = self._position

    def _begin(self) -> None:
        if self._folder and not self._folder.held:
            raise ConfigError(
                f"A later pipeline now keeps its checkpoint in {self._folder.path}. Give each its own folder."
            )
        if self._trained_at is not None:
            return
        if self._folder and self._kept is None and has_checkpoint(self._folder.path):
            raise ConfigError(
                f"{self._folder.path} has the checkpoint of an earlier run, which this one would replace. To resume, "
                "call `pipe.load` on it before the first step. To start afresh, delete it or give another folder."
            )
        termination.save_before_exit(self)
        if self._folder:
            exiting.register(self.close, needs_workers=True)

    def snapshot(self, *, at_first_call: bool = False) -> None:
        """Write the state that a recovery starts from.

        To whoever loads it, a step is to begin. So the gradients count only if it was taken at a step's first call.
        """
        driver = self._driver
        self.state.flush()
        facts = {
            "step": self.steps,
            "extra": {"step": self.steps},
            "random": self._random_after_step or random_state(),
            "trained": self._trained_at is not None,
            "drop_gradients": self.within_step or not at_first_call,
        }

        def write(folder: Path) -> None:
            self.state.write_snapshot(folder, facts | driver.witness.facts(folder, buffers_changed=not self._resumable))

        with driver.witness.own_reads():
            driver.snapshot(write)
        self._snapshot_at = self._position if facts["trained"] and self._resumable else None
        self._failing &= self._folder is not None

    def _snapshot_without_this_step(self) -> None:
        """Take one with the buffers as they were before the step's calls. Its log then brings them up to date."""
        driver, changed_at = self._driver, self._buffers_changed_at
        earlier = {key: entry for key, entry in (self._earlier_buffers or {}).items() if key in driver.keys}
        here = [(table, name, table[name]) for table, name, _ in self._earlier_here]
        with uninterrupted(), driver.witness.own_reads():
            now = driver.read(list(earlier), ["weight"])
            driver.write(earlier)
            self._buffers_changed_at = None
            try:
                _put(self._earlier_here)
                self.snapshot()
            finally:
                _put(here)
                self._buffers_changed_at = changed_at
                driver.write(now)

    def _copy(self) -> None:
        assert self._folder is not None
        self._folder.hold()
        self._driver.journal.copy_to(self._folder.path)
        assert self._driver.journal.snapshot is not None
        self._kept, self._kept_steps = self._snapshot_at, self._driver.journal.snapshot.facts["step"]
        self._failing = False

    def where_kept(self) -> tuple[Path, int] | None:
        """The folder and its step, if that is as late as can be had without the workers."""
        if self._folder and self._folder.held and self._snapshot_at not in (None, self._kept):
            try:
                self._copy()
            except ConfigError:
                return None
        usable = self._folder and self._kept not in (None, _SUPERSEDED) and self._folder.is_intact()
        return (self._folder.path, self._kept_steps) if self._folder and usable else None

    def _save(self, *, at_first_call: bool) -> Path | None:
        """Take a snapshot if there is anything to lose, and give the folder that has it."""
        driver, folder = self._driver, self._folder
        if self._trained_at is None or driver.failure or (folder and not folder.held):
            return None
        try:
            driver.barrier()
        except RemoteError as error:  # That of a call which nothing has waited for. The last step is sound.
            self._save(at_first_call=at_first_call)
            raise error from None
        self.state.flush()  # A step by hand moves the position only with this.
        if folder and self._kept == self._position and folder.is_intact():
            return folder.path
        if self._resumable:
            self.snapshot(at_first_call=at_first_call)
        elif self._earlier_buffers is not None:
            self._snapshot_without_this_step()
        else:
            warn(f"Step {self.steps} is not saved, since the next, unfinished one has changed buffers.")
            return None
        if folder is None:
            return driver.journal.hand_over(whole=False)
        try:
            self._copy()
        except ConfigError as error:
            spare = driver.journal.hand_over(whole=False, copy=True)
            raise ConfigError(f"{error} Step {self.steps} is in {spare} instead.") from None
        return folder.path

    def _save_last(self) -> None:
        exiting.unregister(self.close)
        if self._save(at_first_call=False) and self._folder and self._ends_whole:
            with suppress(ConfigError):  # Without room for that, it goes on naming them.
                make_whole(Checkpoint(self._folder.path))

    def may_be_stepping(self) -> bool:
        """Whether the script may have written only some weights of a step that it takes by hand."""
        if not (self._driver.recorder.has_optimizer or self._driver.failure):
            self.state.flush()
        return self._stepped_by_hand

    def save_for_exit(self, *, at_first_call: bool) -> None:
        """Save, since the process is about to end, and say where."""
        with self._driver.lock:
            folder = self._save(at_first_call=at_first_call)
        if folder:
            warn(f"Stopped by SIGTERM. Step {self.steps} is in {folder}, for `pipe.load` or `--checkpoint`.")

    def close(self) -> None:
        """Bring the folder up to the last step, and let it go."""
        try:
            errors = sys.exc_info()[1], getattr(sys, "last_value", None)
            if any(isinstance(error, InterruptedTwice) for error in errors):  # A step may be half taken.
                return
            termination.save_if_asked(self, at_first_call=False)
            if self._folder:
                self._save_last()
        finally:
            exiting.unregister(self.close)
            if self._folder:
                self._folder.release()
            self._folder = None
            termination.forget(self)
