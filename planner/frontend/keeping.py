"""Keeps a job's latest snapshot where it outlives the driver."""

from __future__ import annotations

from pathlib import Path

from planner.driver.checkpoint import MODEL_FILE
from planner.errors import ConfigError, warn
from planner.frontend import termination
from planner.frontend.job import JobState
from planner.frontend.randomness import random_state
from planner.frontend.saving import Saver


class Keeper:
    """Decides when a snapshot is taken, and copies it to the folder of `checkpoint=`."""

    def __init__(self, job: JobState, saver: Saver) -> None:
        self._job, self._saver, self._folder = job, saver, job.options.checkpoint
        self._kept: object = None
        """The job's position as of the folder's checkpoint, once that is this job's."""
        job.driver.recorder.on_step = self._note_randomness

    def _note_randomness(self) -> None:
        self._job.random_after_step = random_state()

    def note_same_as(self, folder: Path) -> None:
        """Note that the job was just saved to a folder, or loaded from it."""
        if self._folder and folder.resolve() == self._folder.resolve():
            self._kept, self._job.snapshot_at = self._job.position, None

    def call_begins(self, *, trains: bool) -> None:
        """Do what is due before a call that changes the training state."""
        job = self._job
        if trains and job.trained_at is None:
            self._claim_folder()
            termination.save_before_exit(self)
        if not job.within_step:
            termination.step_begins(self)
        if job.driver.snapshot_due(urgent_only=bool(self._folder) and not job.resumable):
            self._saver.snapshot(at_first_call=True)
        if self._folder and job.snapshot_at not in (None, self._kept):
            job.driver.journal.copy_to(self._folder)
            self._kept = job.snapshot_at
        if trains:
            job.trained_at = job.position

    def _claim_folder(self) -> None:
        if self._folder and self._kept is None and (self._folder / MODEL_FILE).exists():
            raise ConfigError(
                f"{self._folder} has the checkpoint of an earlier run, which this one would replace. To resume, call "
                "`pipe.load` on it before the first step. To start afresh, delete it or give another folder."
            )

    def _save(self, *, at_first_call: bool) -> Path | None:
        """Take a snapshot if there is anything to lose, and give the folder that has it."""
        job = self._job
        if job.trained_at is None or job.driver.failure or not job.resumable:
            return None
        if self._kept != job.position:
            self._saver.snapshot(at_first_call=at_first_call)
            if self._folder is None:
                return job.driver.journal.hand_over(whole=False)
            job.driver.journal.copy_to(self._folder)
            self._kept = job.position
        return self._folder

    def save_for_exit(self, *, at_first_call: bool) -> None:
        """Save, since the process is about to end, and say where."""
        if folder := self._save(at_first_call=at_first_call):
            warn(f"Stopped by SIGTERM. Step {self._job.driver.recorder.steps} is in {folder}, for `pipe.load`.")

    def close(self) -> None:
        """Bring the folder up to the last step."""
        try:
            if self._folder:
                self._save(at_first_call=False)
        finally:
            termination.forget(self)
