"""Decides, before a launched script starts, whether it resumes from a checkpoint, and brings it back there."""

from __future__ import annotations

import contextlib
import json
import secrets
import shlex
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from planner.capture.call import weights_to_load
from planner.driver.checkpoint import Checkpoint
from planner.driver.checkpoint_folder import CheckpointFolder
from planner.errors import ConfigError
from planner.frontend.adapters import called_module
from planner.frontend.frozen import already_loaded
from planner.frontend.job import JobState
from planner.launch.appends import appending_once
from planner.launch.history import VERSION, History
from planner.launch.history_file import refuse_incomplete
from planner.launch.process_tree import ProcessTree
from planner.launch.randomness import repeatable
from planner.launch.script import seed_all
from planner.launch.watcher import FoundModel
from planner.spec.files import replacing

_NOTES_FILE = ".planner-script.json"
"""Has what a job that is killed before its next checkpoint must not forget."""
_HISTORY_BYTES, _UNASKED_HISTORY_BYTES = 2**33, 2**30


def _ways_on(folder: Path) -> str:
    return (
        "Leave --checkpoint out and let the script resume from its own files, or start it at its beginning with "
        f"`--from-weights {shlex.quote(str(folder))}` and another folder for --checkpoint."
    )


def _goal_in(folder: CheckpointFolder) -> Checkpoint | None:
    """The checkpoint to resume from, if there is one. Raises unless the script can be brought there exactly."""
    if (checkpoint := folder.checkpoint()) is None:
        return None
    facts = checkpoint.facts.get("history", {"version": VERSION})
    if facts["version"] > VERSION:
        raise ConfigError(f"{folder.path} is from a newer release. Upgrade planner.")
    if "steps" not in facts:
        reason = facts.get("obstacle", "the checkpoint is from another way of running, or from an earlier release")
        raise ConfigError(
            f"The script cannot be resumed exactly after step {checkpoint.facts['step']}, since {reason}. It was not "
            f"started. {_ways_on(folder.path)}"
        )
    if facts["steps"]:
        refuse_incomplete(checkpoint)
    return checkpoint


class Resuming:
    """The history of a script's first model, and the folder of `--checkpoint` if there is one.

    Each process of the launched command has one. The root looks at the folder for all, and the first to train takes it.
    """

    def __init__(self, path: Path | None, say: Callable[[str], None], tree: ProcessTree) -> None:
        self._path, self._say, self._tree = path, say, tree
        self._history: Callable[[], History | None] = lambda: None
        self.folder: CheckpointFolder | None = None
        self._found: Checkpoint | None = None
        self._told_of_hand = self._stepped_early = False
        [first] = tree.values("resuming")[:1] or [self._look()]
        self._step: int | None = first["step"]
        """The step to resume after."""
        self._seed: int = first["seed"]
        """The seed for a script that sets none, so that it shuffles alike when it resumes."""
        self._appended: dict[str, int] = first["appended"]
        self._number = tree.add("resuming", first if tree.is_root else None)

    def _look(self) -> dict[str, Any]:
        try:
            self._open()
        finally:
            self.folder.release() if self.folder else None
        facts, notes, goal = self._found.facts["history"] if self._found else {}, self._read_notes(), self._goal
        self.folder = self._found = None
        return {
            "step": goal.facts["step"] if goal else None,
            "seed": facts.get("seed", notes.get("seed", secrets.randbits(31))),
            "appended": notes.get("appended", {}) | facts.get("appended", {}),
        }

    def _open(self) -> None:
        if self._path:
            self.folder = CheckpointFolder(self._path)
            self._found = _goal_in(self.folder)

    @property
    def _goal(self) -> Checkpoint | None:
        return self._found if self._found and self._found.facts["history"]["steps"] else None

    def _read_notes(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self._path / _NOTES_FILE).read_bytes())) if self._path else {}
        return {}

    def _notes(self) -> dict[str, Any]:
        """The files that the other processes append to are among them."""
        return {"seed": self._seed, "appended": self._read_notes().get("appended", {}) | self._appended}

    def _write_notes(self) -> None:
        if self._path:
            with contextlib.suppress(ConfigError), replacing(self._path / _NOTES_FILE, private=True) as scratch:
                scratch.write_text(json.dumps(self._notes()), encoding="utf-8")

    @property
    def behind(self) -> bool:
        """Whether the script has yet to reach the checkpoint's step."""
        if history := self._history():
            return history.behind
        return self._step is not None and bool(self.folder or not self._tree.values("checkpoint"))

    @property
    def replaying(self) -> bool:
        """Whether all steps so far were those of an earlier run."""
        return self._step is not None and not ((history := self._history()) and history.has_computed)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround the script, so that it runs as it did the first time."""
        seed_all(seed := (self._seed + self._number) % 2**31)  # No two processes draw alike.
        with repeatable(seed) if self._path else contextlib.nullcontext():
            if self._step is not None and self._tree.is_root:
                self._say(
                    f"Resuming from {self._path} after step {self._step}. Until then the script is given the numbers "
                    "of its first run, and nothing is computed."
                )
            with appending_once(self._appended, self._write_notes, lambda: self.behind):
                yield

    def claim(self, label: str) -> None:
        """Take the folder for this process's first trained model."""
        if self._path and not self.folder:
            if self._tree.add("checkpoint"):
                self.note_second_model(f"{label}, in another process")
            self._open()
        if (self._goal.facts["step"] if self._goal else None) != self._step:
            raise ConfigError(
                f"Another job has written to {self._path} since this one began. Give each its own folder."
            )

    def start(self, job: JobState) -> None:
        """Record the course of the first model's job, after replaying the earlier one."""
        limit_bytes = _HISTORY_BYTES if self.folder else _UNASKED_HISTORY_BYTES
        job.driver.witness = history = History(job, self._goal, limit_bytes, self._notes, self._tell)
        self._history = (lambda: history) if self.folder else weakref.ref(history)  # The last step is yet to be saved.
        if self.folder:
            job.checkpointer.keep_in(self.folder, ends_whole=True, replaces=self._found is not None)

    def note_second_model(self, label: str) -> None:
        """Hear that the script trains another pipeline, which no checkpoint has."""
        reason = f"it trains a second model, {label}, and a checkpoint holds one"
        if self._path:
            raise ConfigError(
                f"--checkpoint cannot resume this script: {reason}. Leave it out, and let the script save."
            )
        if history := self._history():
            history.give_up(reason, now=True)

    def note_early_step(self, label: str) -> None:
        """Hear of a step before the first training call. One follows a call that came before its optimizer, and is
        taken again on resuming."""
        if self._path and self._stepped_early:
            raise ConfigError(
                f"--checkpoint cannot resume this script: it steps {label}, but does not call it with gradients on. "
                "Leave it out, and let the script save."
            )
        self._stepped_early = True

    def note_training_by_hand(self, label: str) -> None:
        """Hear that a model has gradients, though no optimizer has it."""
        if self._path and not self._told_of_hand:
            self._told_of_hand = True
            self._say(
                f"Warning: no optimizer has {label} so far, so --checkpoint does not save it. If the script updates "
                f"it by hand, pass --model {label}."
            )

    def _tell(self, reason: str) -> None:
        if self.folder:
            self._say(
                f"Warning: the same command will not resume this script, since {reason}. {self.folder.path} still gets "
                "its latest weights, for --from-weights."
            )

    def close(self) -> None:
        """Say what the folder has, and let other jobs have it."""
        if self.behind and (self.folder or self._tree.is_root):
            self._say(f"The script ended before step {self._step}, so {self._path} stays as it was.")
        if self.folder:
            self.folder.release()


class StartingWeights:
    """Gives the script's model a checkpoint's weights, before the first call that it gets while an optimizer has it."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self._checkpoint, self._say = Checkpoint(path), say
        self._filled: Callable[[], nn.Module | None] = lambda: None

    def offer(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """Look for the model at a call that comes before training, such as a first evaluation."""
        fitting = (m for m in (model.module, *model.holders.values()) if not self._checkpoint.misfit(self._shapes(m)))
        if self._filled() is None and (found := next(fitting, None)) is not None:
            if optimizers:
                return self.fill(found)
            self._say(f"Warning: {model.label} has its own weights until an optimizer has it, not --from-weights.")
        return None

    def fill(self, model: nn.Module) -> None:
        """Give a model the weights, unless it has got them."""
        if self._filled() is (called := called_module(model)):
            return
        self._checkpoint.refuse_other_model(self._shapes(model))
        self._filled, weights = weakref.ref(called), weights_to_load(model, self._checkpoint.shapes)
        with torch.no_grad():
            for key in weights.keys() - already_loaded(None, weights, self._checkpoint):
                weights[key].copy_(self._checkpoint.entry(key)["weight"])
        self._say(f"{type(called).__name__} starts from the weights of step {self._checkpoint.facts['step']}.")

    def _shapes(self, model: nn.Module) -> dict[str, list[int]]:
        weights = weights_to_load(model, self._checkpoint.shapes)
        return {key: [] if nn.parameter.is_lazy(each) else list(each.shape) for key, each in weights.items()}
