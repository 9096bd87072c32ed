"""Takes each call of one piece from the script's arguments to its outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from planner.capture.call import ModuleCall, weights_of
from planner.capture.check import ComputesOtherwise
from planner.frontend.calling import Caller
from planner.frontend.capture_place import capture_off_the_gpu
from planner.frontend.capturing import Capturer
from planner.frontend.guarded_graph import GuardedGraph, Match
from planner.frontend.moves import BatchMover
from planner.frontend.pieces.futures import PieceMover
from planner.frontend.pieces.graph import PieceGraph
from planner.frontend.pieces.likeness import serves
from planner.frontend.pieces.node import PieceCall
from planner.frontend.tensors.host_backed import on_host
from planner.program.torch_internals import in_backward, without_global_hooks

if TYPE_CHECKING:
    from planner.frontend.pieces.runner import Pieces

_ANY_SIZE = 2**31
"""A piece that mixes samples runs on the whole batch, whatever micro-batches the others have."""


class _PieceCapturer(Capturer):
    """Captures a module by itself, or gives it the trace of a like one."""

    def __init__(self, pieces: Pieces, module: nn.Module) -> None:
        super().__init__(pieces.job, pieces.whole_planner, pieces.saver, module)
        self._pieces = pieces

    def _guarded(self, call: ModuleCall, size: int | None) -> GuardedGraph:
        job, donors = self._job, self._pieces.donors.setdefault(type(call.model), [])
        # The piece may be called under checkpointing, whose hooks must not see what the comparison saves.
        with without_global_hooks(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda own: own):
            captured = None
            if donor := next((each for each in donors if serves(each, call)), None):
                shared = replace(call, reads=donor.call.reads, traced=donor.own_trace)
                with contextlib.suppress(ComputesOtherwise):
                    captured, call = capture_off_the_gpu(shared, microbatch_size=_ANY_SIZE, skip=None), shared
            traces = captured is None
            captured = captured or capture_off_the_gpu(call, microbatch_size=_ANY_SIZE, skip=None)
        guarded = PieceGraph(next(job.graphs.numbers), call, captured, weights_of(job.model).__getitem__, job.model)
        if traces:
            donors[:] = [guarded, *(each for each in donors if job.graphs.has(each))]
        return guarded

    def _make_room(self, guarded: GuardedGraph, new: Collection[str], *, part: bool) -> None:
        assert isinstance(guarded, PieceGraph)
        self._pieces.planner.forget_all_but(set(self._job.model.modules()))
        self._pieces.planner.make_room(guarded, new)

    def _snapshot_has(self, keys: Collection[str]) -> bool:
        """A call's first piece takes one, which serves the others unless the script's Python has changed them since."""
        snapshot, tensors = self._job.driver.last_snapshot, weights_of(self._job.model)
        if not keys or snapshot is None or snapshot is self._pieces.earlier_snapshot:
            return super()._snapshot_has(keys)
        if any(key not in snapshot.shapes or tensors[key].grad is not None for key in keys):
            return False
        entries = ((snapshot.entry(key), on_host(tensors[key]).cpu()) for key in keys)
        return all(
            entry["grad"] is None and entry["weight"].dtype == now.dtype and torch.equal(entry["weight"], now)
            for entry, now in entries
        )

    def _show_plan(self) -> None:
        if not self._pieces.planner.provisional:
            super()._show_plan()


class PieceCaller(Caller):
    """Runs the calls of one module as a piece."""

    def __init__(self, pieces: Pieces, module: nn.Module) -> None:
        super().__init__(pieces.job, pieces.whole_planner, _PieceCapturer(pieces, module))
        self._pieces, self._counters = pieces, pieces.counters
        self.drew = False
        """Whether its latest call drew random numbers on the workers."""

    def _mover(self) -> BatchMover:
        return PieceMover(self.capturer.module, self._pieces.futures)

    def _outputs(self, match: Match) -> list[Any]:
        guarded, _, symbols, values = match
        assert isinstance(guarded, PieceGraph)
        self.drew = guarded.whole.random
        self._job.driver.witness.piece(match)
        self._pieces.piece_begins(guarded)
        self._draw_branches(guarded)
        queue, job = self._job.driver.pieces, self._job
        # The script's Python must not go past a piece whose error the loop may catch.
        if waits := (guarded.raises_for_values or not job.options.overlap) and not in_backward():
            queue.wait()
        outputs = PieceCall(self._pieces, guarded, symbols, values).outputs()
        if not in_backward():
            queue.wait() if waits else queue.go_ahead()
        return outputs
