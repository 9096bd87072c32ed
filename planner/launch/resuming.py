"""Decides, before a launched script starts, whether it resumes from a checkpoint, and brings it back there."""

from __future__ import annotations

import contextlib
import json
import secrets
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from planner import patches
from planner.capture.call import weights_to_load
from planner.driver.checkpoint import Checkpoint
from planner.driver.checkpoint_folder import CheckpointFolder
from planner.errors import ConfigError
from planner.frontend.frozen import already_loaded
from planner.frontend.job import JobState
from planner.launch.appends import appending_once
from planner.launch.choice import trains
from planner.launch.history import VERSION, History
from planner.launch.history_file import refuse_incomplete
from planner.launch.randomness import repeatable
from planner.launch.script import seed_all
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
    """The history of a script's first model, and the folder of `--checkpoint` if there is one."""

    def __init__(self, path: Path | None, say: Callable[[str], None]) -> None:
        self._say = say
        self._history: History | None = None
        self.folder = CheckpointFolder(path) if path else None
        try:
            self._found = _goal_in(self.folder) if self.folder else None
        except BaseException:
            self.folder.release() if self.folder else None
            raise
        facts = self._found.facts["history"] if self._found else {}
        self._goal = self._found if facts.get("steps") else None
        notes = self._read_notes()
        self._seed: int = facts.get("seed", notes.get("seed", secrets.randbits(31)))
        """The seed for a script that sets none, so that it shuffles alike when it resumes."""
        self._appended: dict[str, int] = notes.get("appended", {}) | facts.get("appended", {})

    def _read_notes(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.folder.path / _NOTES_FILE).read_bytes())) if self.folder else {}
        return {}

    def _notes(self) -> dict[str, Any]:
        return {"seed": self._seed, "appended": dict(self._appended)}

    def _write_notes(self) -> None:
        if self.folder:
            with contextlib.suppress(ConfigError), replacing(self.folder.path / _NOTES_FILE, private=True) as scratch:
                scratch.write_text(json.dumps(self._notes()), encoding="utf-8")

    @property
    def behind(self) -> bool:
        """Whether the script has yet to reach the checkpoint's step."""
        return self._history.behind if self._history else self._goal is not None

    @property
    def replaying(self) -> bool:
        """Whether all steps so far were those of an earlier run."""
        return self._goal is not None and not (self._history and self._history.has_computed)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround the script, so that it runs as it did the first time."""
        seed_all(self._seed)
        with repeatable(self._seed) if self.folder else contextlib.nullcontext():
            if self._goal:
                self._say(
                    f"Resuming from {self._goal.folder} after step {self._goal.facts['step']}. Until then the script "
                    "is given the numbers of its first run, and nothing is computed."
                )
            with appending_once(self._appended, self._write_notes, lambda: self.behind):
                yield

    def start(self, job: JobState) -> None:
        """Record the course of the first model's job, after replaying the earlier one."""
        limit_bytes = _HISTORY_BYTES if self.folder else _UNASKED_HISTORY_BYTES
        job.driver.witness = self._history = History(job, self._goal, limit_bytes, self._notes, self._tell)
        if self.folder:
            job.checkpointer.keep_in(self.folder, ends_whole=True, replaces=self._found is not None)

    def note_second_model(self, label: str) -> None:
        """Hear that the script trains another pipeline, which no checkpoint has."""
        reason = f"it trains a second model, {label}, and a checkpoint holds one"
        if self.folder:
            raise ConfigError(
                f"--checkpoint cannot resume this script: {reason}. Leave it out, and let the script save."
            )
        if self._history:
            self._history.give_up(reason, now=True)

    def _tell(self, reason: str) -> None:
        if self.folder:
            self._say(
                f"Warning: the same command will not resume this script, since {reason}. {self.folder.path} still gets "
                "its latest weights, for --from-weights."
            )

    def close(self) -> None:
        """Say what the folder has, and let other jobs have it."""
        if self._goal and self.behind:
            self._say(
                f"The script ended before step {self._goal.facts['step']}, so {self._goal.folder} stays as it was."
            )
        if self.folder:
            self.folder.release()


class StartingWeights:
    """Gives the script's model a checkpoint's weights, before the first call that it gets while an optimizer has it."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self._checkpoint, self._say = Checkpoint(path), say
        self._hook: Any = None
        self._filled: nn.Module | None = None

    @contextlib.contextmanager
    def watching(self, optimizers: Callable[[], Sequence[Optimizer]]) -> Iterator[None]:
        """Look for the model in the calls that come before training, such as a first evaluation."""
        others: set[tuple[int, int]] = set()

        def look(module: nn.Module, _: object) -> None:
            if (seen := (id(module), len(optimizers()))) not in others:
                others.add(seen)
                trained = any(trains(each, module) for each in optimizers())
                if trained and not self._checkpoint.misfit(self._shapes(module)):
                    self.fill(module)

        remove, reason = register_module_forward_pre_hook(look).remove, "--from-weights must find the model."
        with patches.register("every module's forward", remove, "launch", reason) as self._hook:
            yield

    def fill(self, model: nn.Module) -> None:
        """Give a model the weights, unless it has got them."""
        if self._filled is model:
            return
        self._hook.undo()
        self._checkpoint.refuse_other_model(self._shapes(model))
        self._filled, weights = model, weights_to_load(model, self._checkpoint.shapes)
        with torch.no_grad():
            for key in weights.keys() - already_loaded(None, weights, self._checkpoint):
                weights[key].copy_(self._checkpoint.entry(key)["weight"])
        self._say(f"{type(model).__name__} starts from the weights of step {self._checkpoint.facts['step']}.")

    def _shapes(self, model: nn.Module) -> dict[str, list[int]]:
        weights = weights_to_load(model, self._checkpoint.shapes)
        return {key: [] if nn.parameter.is_lazy(each) else list(each.shape) for key, each in weights.items()}
