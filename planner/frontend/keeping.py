"""Keeps a job's latest snapshot where it outlives the driver."""

from __future__ import annotations

import sys
from pathlib import Path

from planner.driver.checkpoint import MODEL_FILE
from planner.driver.interrupts import InterruptedTwice
from planner.errors import ConfigError, warn
from planner.frontend import termination
from planner.frontend.job import JobState
from planner.frontend.randomness import random_state
from planner.frontend.saving import Saver

_SUPERSEDED = object()
"""The folder is this job's, but a `load` has taken the job elsewhere, from where it may reach the same position."""


class Keeper:
    """Decides when a snapshot is taken, and copies it to the folder of `checkpoint=`."""

    def __init__(self, job: JobState, saver: Saver) -> None:
        self._job, self._saver, self._folder = job, saver, job.options.checkpoint
        self._kept: object = None
        """The job's position as of the folder's checkpoint, once that is this job's."""
        job.driver.recorder.on_step = self._note_step

    def _note_step(self) -> None:
        job, recorder = self._job, self._job.driver.recorder
        if job.trained_at is not None:  # The recorder misses a step whose calls were not yet known to train.
            recorder.steps = max(recorder.steps, job.trained_at[0] + 1)
        job.random_after_step = random_state()

    def note_same_as(self, folder: Path) -> None:
        """Note that the job was just saved to a folder, or loaded from it."""
        if self._folder and folder.resolve() == self._folder.resolve():
            self._kept, self._job.snapshot_at = self._job.position, None

    def note_loaded(self, folder: Path) -> None:
        """Note that the job was just loaded from a folder."""
        self._kept = None if self._kept is None else _SUPERSEDED
        self.note_same_as(folder)

    def call_begins(self, *, trains: bool, updates: bool) -> None:
        """Do what is due before a call that `trains`, or that `updates` buffers."""
        job = self._job
        if trains:
            self._begin()
        if not job.within_step:
            termination.save_if_asked(self, at_first_call=True)
        if job.driver.snapshot_due(urgent_only=bool(self._folder) and not job.resumable):
            self._saver.snapshot(at_first_call=True)
        if self._folder and job.snapshot_at not in (None, self._kept):
            job.driver.journal.copy_to(self._folder)
            self._kept = job.snapshot_at
        if trains:
            self.note_training(updates=updates)

    def note_training(self, *, updates: bool | None = None) -> None:
        """Note a training call. By default it `updates` buffers if any capture does."""
        job = self._job
        self._begin()
        job.steps_by_hand += job.stepped_by_hand
        job.trained_at = job.position
        if job.driver.updates_buffers if updates is None else updates:
            job.buffers_changed_at = job.position

    def _begin(self) -> None:
        if self._job.trained_at is not None:
            return
        if self._folder and self._kept is None and (self._folder / MODEL_FILE).exists():
            raise ConfigError(
                f"{self._folder} has the checkpoint of an earlier run, which this one would replace. To resume, call "
                "`pipe.load` on it before the first step. To start afresh, delete it or give another folder."
            )
        termination.save_before_exit(self)

    def _save(self, *, at_first_call: bool) -> Path | None:
        """Take a snapshot if there is anything to lose, and give the folder that has it."""
        job = self._job
        if job.trained_at is None or job.driver.failure:
            return None
        job.weights.flush()  # A step by hand moves the position only with this.
        if not job.resumable:
            if self._kept != job.position:
                warn(f"Step {job.steps} is not saved, since the next, unfinished one has changed buffers.")
            return None
        if self._kept != job.position:
            self._saver.snapshot(at_first_call=at_first_call)
            if self._folder is None:
                return job.driver.journal.hand_over(whole=False)
            job.driver.journal.copy_to(self._folder)
            self._kept = job.position
        return self._folder

    def may_be_stepping(self) -> bool:
        """Whether the script may have written only some weights of a step that it takes by hand."""
        if not (self._job.driver.recorder.has_optimizer or self._job.driver.failure):
            self._job.weights.flush()
        return self._job.stepped_by_hand

    def save_for_exit(self, *, at_first_call: bool) -> None:
        """Save, since the process is about to end, and say where."""
        if folder := self._save(at_first_call=at_first_call):
            warn(f"Stopped by SIGTERM. Step {self._job.steps} is in {folder}, for `pipe.load`.")

    def close(self) -> None:
        """Bring the folder up to the last step."""
        try:
            if isinstance(sys.exc_info()[1], InterruptedTwice):  # A step may be half taken.
                return
            termination.save_if_asked(self, at_first_call=False)
            if self._folder:
                self._save(at_first_call=False)
        finally:
            termination.forget(self)
