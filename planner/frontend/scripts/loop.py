"""The training loop of `planner run`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from planner.driver.interrupts import uninterrupted
from planner.frontend.scripts.script import Script


@dataclass
class Loop:
    """Trains a script's model. It has a loss for each step that the weights have taken, wherever a Ctrl-C falls."""

    script: Script
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    first: int = 0
    """The steps of earlier runs."""
    losses: list[float] = field(default_factory=list)
    steps_s: list[float] = field(default_factory=list)
    """For each step of this run, the time that it took, loading its batch included."""

    @property
    def step(self) -> int:
        """The place in the data."""
        return self.first + len(self.losses)

    def train(self, batches: Iterator[Any], until: int | None) -> Iterator[float]:
        """Skip the batches that were trained on, then yield the loss of each step."""
        start = time.perf_counter()
        for batch in itertools.islice(batches, self.step, until):
            self._step(batch, start)
            start += self.steps_s[-1]
            yield self.losses[-1]

    def _step(self, batch: Any, start: float) -> None:
        self.optimizer.zero_grad()
        loss = self.script.loss(self.model, batch)
        loss.backward()
        value = loss.item()
        with uninterrupted():
            self.optimizer.step()
            self.steps_s.append(time.perf_counter() - start)
            self.losses.append(value)
