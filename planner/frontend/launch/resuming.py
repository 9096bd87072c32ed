"""Keeps a checkpoint of a launched script, and brings the script back to where that was taken.

A script's loop cannot be entered in the middle. So it runs from its start, with forwards alone and no step, until it
has made as many training calls as the checkpoint has behind it. Its data, schedulers and counters are then in place.
"""

from __future__ import annotations

import copy
import secrets
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from planner.capture import tree
from planner.capture.call import weights_of
from planner.driver.checkpoint import MODEL_FILE, Checkpoint
from planner.driver.interrupts import InterruptHold
from planner.errors import ConfigError, WorkerError
from planner.frontend.frozen import already_loaded
from planner.frontend.optimizers.stepping import parameters_of
from planner.frontend.pipeline import Pipeline
from planner.frontend.randomness import random_state, set_random_state
from planner.program.files import tensor_bytes

_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")


def _writes(pipe: Pipeline) -> object:
    """A value that stays equal until the script or an optimizer writes to the model."""
    pipe._job.weights.flush()
    return pipe._job.calls.versions


class Resuming:
    """One checkpoint folder. Its `extra` holds the script's place as of the end of a step."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._goal: dict[str, Any] | None = None
        if (folder / MODEL_FILE).exists():
            self._goal = Checkpoint(folder).facts["extra"].get("launch")
            if self._goal is None:
                raise ConfigError(f"The checkpoint {folder} is not from `planner launch`. Give another folder.")
        self.seed: int = self._goal["seed"] if self._goal else secrets.randbits(31)
        """For a script that sets none, so that it shuffles alike when it resumes."""
        self._calls = self._steps = self._origin = 0
        self._unsaved: dict[str, Any] | None = None
        self._written: object = None
        self._kept: Checkpoint | None = None
        self._holds: list[InterruptHold] = []

    @property
    def behind(self) -> bool:
        """Whether the script has yet to reach the checkpoint's step."""
        return self._goal is not None

    def refuse(self, reason: str) -> NoReturn:
        """Raise, since this script could not be resumed."""
        raise ConfigError(f"--checkpoint cannot resume this script: {reason}. Leave it out, and let the script save.")

    def start(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Check that this is the checkpoint's job, and give the model its weights, for whatever the script saves."""
        if not optimizers or any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            self.refuse("it needs a torch.optim optimizer other than LBFGS, made before the first training call")
        weights = weights_of(model)
        for tensor in weights.values():
            self._origin = zlib.crc32(tensor_bytes(tensor), self._origin)
        self._token = min((p for p in parameters_of(optimizers[0]) if p.requires_grad), key=torch.numel)
        if self._goal is None:
            return
        if self._origin != self._goal["origin"]:
            raise ConfigError(
                f"The script starts from other weights than the job in {self._folder} did. If it resumes by itself, "
                "leave --checkpoint out. If it has changed, give another folder."
            )
        self._say(
            f"Resuming from {self._folder} after step {self._goal['step']}. Until then the script runs forwards alone, "
            "with that step's weights, and trains nothing."
        )
        checkpoint = Checkpoint(self._folder)
        with torch.no_grad():
            for key in weights.keys() - already_loaded(None, weights, checkpoint):
                weights[key].copy_(checkpoint.entry(key)["weight"])

    def call(self, run: Callable[[], Any]) -> Any:
        """Run a training call; while behind, one whose backward ends at its outputs."""
        self._calls += 1
        if self._goal is None:
            return run()
        if self._calls > self._goal["calls"]:
            raise ConfigError(
                f"The script takes no step where the job in {self._folder} took its last. Undo the change to its "
                "accumulation, or give another folder."
            )
        with torch.no_grad():
            outputs, shape = tree.flatten(run())
        self._token.grad = torch.zeros_like(self._token)  # A GradScaler refuses to step with no gradient at all.
        return tree.unflatten(shape, (x.detach().requires_grad_(x.is_floating_point()).clone() for x in outputs))

    def before_step(self, optimizer: Optimizer, frame: FrameType) -> None:
        """Hold Ctrl-C back until the step is counted. While behind, leave the step nothing to do."""
        self._holds.append(InterruptHold(frame))
        if self.behind:
            optimizer.zero_grad(set_to_none=True)

    def after_step(self, pipe: Pipeline, optimizers: Sequence[Optimizer]) -> None:
        """Note the script's place; load the checkpoint if this is its place, or write one if that is due."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if self._goal is None:
            self._steps += 1
            # The script may draw, and step its scheduler, before the checkpoint is written.
            settings = copy.deepcopy([{name: group[name] for name in _SCHEDULED if name in group} for group in groups])
            place = {"step": self._steps, "calls": self._calls, "settings": settings, "random": random_state()}
            self._unsaved, self._written = place | {"seed": self.seed, "origin": self._origin}, _writes(pipe)
        elif self._calls == self._goal["calls"]:
            pipe.load(self._folder)
            for optimizer in optimizers:
                optimizer.zero_grad(set_to_none=True)
            for group, saved in zip(groups, self._goal["settings"], strict=True):
                group.update(saved)
            set_random_state(self._goal["random"])
            self._steps, self._goal = self._goal["step"], None
        while self._holds:
            self._holds.pop().release()
        if self._unsaved is not None:
            self._keep_up(pipe)

    def _keep_up(self, pipe: Pipeline) -> None:
        """Follow the job's snapshots with one at a step's end, which is the only place that a script can resume at."""
        driver = pipe._job.driver
        if driver.snapshot_due() or self._kept not in (None, driver.journal.snapshot):
            pipe._saver.snapshot({"step": self._steps, "launch": self._unsaved})
            driver.journal.copy_to(self._folder)
        self._kept = driver.journal.snapshot

    def _save(self, pipe: Pipeline) -> None:
        if self._unsaved is not None:
            self._say(f"Writing step {self._steps} to {self._folder}...")
            pipe.save(self._folder, {"step": self._steps, "launch": self._unsaved})
            self._unsaved = None

    def finish(self, pipe: Pipeline) -> None:
        """Write the last whole step, however the script has ended."""
        if self._goal is not None:
            self._say(
                f"The script ended before step {self._goal['step']}. It trained nothing, and {self._folder} stays."
            )
        elif self._holds:
            self._say(f"The script ended within a step, so {self._folder} stays as it was.")
            while self._holds:
                self._holds.pop().release()
        else:
            try:
                if self._unsaved is None or self._written == _writes(pipe):
                    self._save(pipe)
                else:  # It would resume at the step, and make that change again.
                    self._say(f"The script changed the model after its last step, so {self._folder} stays as it was.")
            except WorkerError:
                self._say(f"The workers are lost, so {self._folder} stays as it was.")
                raise
