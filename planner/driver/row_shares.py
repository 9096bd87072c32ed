"""Deals the rows of a call to replicas that sum its BatchNorm's statistics, and joins what they return.

The journal and the script know such a call as one micro-batch, so it can be replayed on any number of replicas.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from planner.driver.entries import Pieces, RunCall
from planner.program.batch import Batch
from planner.program.model import Program

InputGradients = Mapping[str, list[tuple[int, torch.Tensor]]]


class RowShares:
    """A call as the workers `run` it: with a micro-batch for each replica if it is `summing`, and else as it is."""

    def __init__(self, run: RunCall, program: Program, replicas: int) -> None:
        parts = program.shares(run.symbols, replicas) if run.symbols and run.microbatches == 1 < replicas else []
        self.run, self.summing = run, len(parts) > 1
        if run.symbols and self.summing:
            self._batch = Batch(program, {name: whole for name, [whole] in run.feeds.items()}, run.symbols, parts)
            feeds = {name: [self._batch.feed(name, index) for index in range(len(parts))] for name in run.feeds}
            self.run = replace(
                run, microbatches=len(parts), feeds=feeds, gradients=self.gradients(run.gradients), calls=1
            )

    def gradients(self, given: Pieces) -> Pieces:
        """Each replica's part of the results' gradients."""
        return (
            {name: self._batch.share_gradient(name, whole) for name, [whole] in given.items()}
            if self.summing
            else given
        )

    def results(self, made: Pieces) -> Pieces:
        """The results of the call's own micro-batches."""
        return {name: [self._batch.merge(name, pieces)] for name, pieces in made.items()} if self.summing else made

    def input_gradients(self, found: InputGradients) -> InputGradients:
        """The gradients of the inputs of the call's own micro-batches."""
        return {n: [(0, self._batch.gather_gradient(n, each))] for n, each in found.items()} if self.summing else found
