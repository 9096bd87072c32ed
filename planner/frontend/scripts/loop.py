"""The training loop of `planner run`."""

from __future__ import annotations

import itertools
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from planner.driver.interrupts import uninterrupted
from planner.frontend.randomness import random_state, set_random_state
from planner.frontend.scripts.script import Script


@dataclass
class Loop:
    """Trains a script's model. Its counts match the weights, buffers and random state, wherever a Ctrl-C falls."""

    script: Script
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0
    """The optimizer steps done, in earlier runs too. It is also the place in the data."""
    losses: list[float] = field(default_factory=list)
    steps_s: list[float] = field(default_factory=list)
    """For each step of this run, the time that it took, loading its batch included."""
    _random: dict[str, Any] = field(default_factory=dict, init=False)

    def train(self, batches: Iterator[Any], until: int | None) -> Iterator[float]:
        """Skip the batches that were trained on, then yield the loss of each step."""
        start = time.perf_counter()
        self._random = random_state()
        try:
            for batch in itertools.islice(batches, self.step, until):
                # The first step, with its set-up, may take long. If it is given up, there is nothing new to save.
                with uninterrupted() if self.losses else nullcontext():
                    self._step(batch, start)
                start += self.steps_s[-1]
                yield self.losses[-1]
        except BaseException:
            # A batch that was being loaded, or a step that was given up, has moved the generators.
            set_random_state(self._random)
            raise

    def _step(self, batch: Any, start: float) -> None:
        self.optimizer.zero_grad()
        loss = self.script.loss(self.model, batch)
        loss.backward()
        value = loss.item()
        with uninterrupted():
            self.optimizer.step()
            self.step += 1
            self._random = random_state()
            self.steps_s.append(time.perf_counter() - start)
            self.losses.append(value)


@contextmanager
def terminating_like_ctrl_c() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C within the block, since Slurm, systemd and Docker stop a job with it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # A shell starts a background job with Ctrl-C ignored.
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        signal.signal(signal.SIGINT, interrupt)
