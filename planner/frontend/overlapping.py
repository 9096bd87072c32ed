"""A call that returns before it has run, as a node of the driver's autograd graph. `driver/overlap.py` runs it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from planner.driver.calls import PendingCall
from planner.driver.entries import Pieces, RunCall
from planner.driver.overlap import OpenCall, Origin, Overlap
from planner.errors import CaptureError
from planner.frontend.budget import Fit
from planner.frontend.tensors.later import Tape, ordinary
from planner.protocol.errors import RemoteError


class Surroundings(NamedTuple):
    """What an overlapping call needs of its pipeline."""

    overlap: Overlap
    tape: Tape
    likes: Mapping[str, torch.Tensor] | None
    """A tensor for each wanted result to arrive in. With None, the call waits for its forwards."""
    name: Callable[[RemoteError, bool], str]
    """Hears of its error, and whether the loop was reading its results. Gives words that tell which call this is."""
    fit: Callable[[bool], Fit]
    """How it runs under the plan of that moment, given whether the loop has seen its values."""
    may_overlap: Callable[[], bool]
    """Whether its backward may return before it has run."""
    committing: Callable[[], AbstractContextManager[Any]]


class OverlappingCall(PendingCall):
    """A call whose inputs need no gradient, and which changes no buffer."""

    def overlapping(self, surroundings: Surroundings, calls: int) -> None:
        """Say, before `outputs`, what it runs in, and how many such calls there is memory for."""
        self._around, self._entry = surroundings, replace(self._entry, calls=calls)
        self._values: dict[str, Any] = {}
        self._gradients: dict[str, torch.Tensor] | None = None
        """Of the latest backward that overlaps."""
        self._unsent: dict[str, torch.Tensor] | None = None
        self._being_read = False

    def _opened(self, entry: RunCall, gradients: dict[str, torch.Tensor] | None) -> OpenCall:
        def refit(call: OpenCall) -> RunCall:
            way = self._around.fit(self._open.delivered)
            self._split_anew(way.parts, way.recompute)
            given = (gradients or self._gradients or {}) if call.has_backward else self._seeds
            changes = {name: getattr(self._entry, name) for name in ("feeds", "microbatches", "recompute")}
            return replace(call.entry, **changes, gradients=self._shared(given), calls=way.calls)

        deliver = self._deliver if gradients is None else lambda _: None
        return OpenCall(entry, Origin(deliver, self._explain, refit), has_backward=gradients is not None)

    def _shared(self, gradients: Mapping[str, torch.Tensor]) -> Pieces:
        return {name: self._batch.share_gradient(name, gradient) for name, gradient in gradients.items()}

    def _deliver(self, results: Pieces) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._values = self._merged(results)

    def _explain(self, error: RemoteError) -> RemoteError:
        (named := copy.copy(error)).args = (f"{self._around.name(error, self._being_read)} {error}".lstrip(),)
        named.explained = True
        return named

    def _read(self) -> None:
        self._being_read = True
        try:
            self._around.overlap.wait_for(self._open)
        finally:
            self._being_read = False

    def _wait(self) -> list[Any] | Exception:
        self._read()
        values, self._values = self._values, {}  # As outputs they lead back here, and would never be freed.
        return self._open.error or [values[name] for name in self._settings.wanted]

    def results(self) -> dict[str, Any]:
        around, self._state.held = self._around, None
        self._open = call = self._opened(self._entry, None)
        around.overlap.start(call)
        self._state.held = self._mark
        wanted = self._settings.wanted
        if around.likes is None:
            self._arrive()
            values: Any = self._wait()
        else:
            values = around.tape.promise([around.likes[name] for name in wanted], lambda: call.done, self._wait)
        return dict(zip(wanted, values, strict=True))

    def _arrive(self) -> None:
        self._read()
        if self._open.error is not None:
            raise self._open.error

    def fetch(self, name: str, label: str) -> torch.Tensor:
        self._arrive()
        return super().fetch(name, label)

    def backward(self, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        self._refuse_impossible_backward()
        incoming = [None if gradient is None else ordinary(gradient) for gradient in incoming]
        gradients = {n: g.detach().clone() for n, g in zip(self._names, incoming, strict=True) if g is not None}
        overlaps, results = self._around.may_overlap(), self._pre_post.program.results
        if self._open.done or not overlaps or any(results[name].merge == "concat" for name in gradients):
            self._arrive()
        self._note_gradients(gradients)
        self._unsent, guessed = None, self._open.guessed
        if self._state.held is self._mark and guessed is not None:
            self._outcome = guessed
            return super().backward(incoming)
        if not overlaps:
            self._state.held = None
            return super().backward(incoming)
        if self._buffers_version != self._state.buffers_version:
            raise CaptureError("A buffer was written to between this call and its backward. Do it later.")
        if self._entry.mode == "loss" and gradients.keys() != self._seeds.keys():
            self._state.wrong_guesses.add(self._settings.program)
        self._uncommitted, self._unsent = None, gradients
        return []

    def commit(self) -> None:
        if self._unsent is None:
            return super().commit()
        overlap, gradients, self._unsent = self._around.overlap, self._unsent, None
        with self._around.committing():
            current, self._state.held = self._state.held is self._mark, None
            self._gradients = gradients if current else self._gradients
            if not (current and overlap.backward(self._open, self._shared(gradients))):
                call = replace(self._settings, wanted=[], repeat=True)
                calls = self._entry.calls if self._entry.mode == "loss" else 1
                entry = replace(self._entry, call=call, mode="loss", gradients=self._shared(gradients), calls=calls)
                overlap.start(self._opened(entry, gradients))
        return None
