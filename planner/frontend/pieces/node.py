"""One call of a piece in the script's autograd graph. Its results, and the gradients of its inputs, are futures."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from planner.capture.source import current_place
from planner.driver.call import Call, CallState, Gradients, call_settings
from planner.driver.entries import ACTIVATIONS, Made, PieceBackward, PieceForward, RunCall
from planner.driver.piece_queue import Origin
from planner.errors import CaptureError
from planner.frontend.call_node import CallNode
from planner.frontend.pieces.graph import PieceGraph
from planner.frontend.tensors.copies import Slot
from planner.frontend.tensors.future import ordinary
from planner.program.batch import Batch, Values
from planner.program.nested import map_tensors
from planner.program.torch_internals import (
    after_this_backward,
    in_backward,
    keeps_graph,
    reaches_first_input,
    unhandled,
)

if TYPE_CHECKING:
    from planner.frontend.pieces.runner import Pieces


class _Feed(NamedTuple):
    """One input of each micro-batch, which is only cut, and so fetched, if the driver has to run the call itself."""

    batch: Batch
    name: str

    def __getitem__(self, microbatch: int) -> Any:  # type: ignore[override]
        return self.batch.feed(self.name, microbatch)


class _Description(Call):
    """What a `CallNode` tells of its call. It is never submitted."""

    def __post_init__(self) -> None:
        feeds: Any = {name: _Feed(self.batch, name) for name in self.pre_post.program.stages[0].feeds}
        self.entry = RunCall(self.settings, self.mode, len(self.batch.parts), feeds, {})
        self.state, self.error = CallState.NEW, None


class PieceCall(CallNode):
    """Gives the driver a step for a piece's forward, and one for each of its backwards."""

    repeats_when_checkpointed = True

    def __init__(self, pieces: Pieces, guarded: PieceGraph, symbols: dict[str, int], values: Values) -> None:
        job, program = pieces.job, guarded.whole
        self._pieces, self._job, self._guarded, self._queue = pieces, job, guarded, job.driver.pieces
        settings = call_settings(guarded.number, program, guarded.trainable, ())
        changing = [program.stages[0].weights[name] for name in program.stages[0].once] if program.stateful else []
        buffers = {key: entry["weight"] for key, entry in job.driver.read(changing, ["weight"]).items()}
        parts = job.driver.witness.choice("parts", partial(pieces.planner.parts, guarded, symbols, settings.seed))
        batch = Batch(program, values, symbols, parts)
        call = _Description(guarded.pre_post, batch, replace(settings, buffers=buffers), "outputs", buffers=buffers)
        call.plan = job.driver.plan
        job.driver.follow(call)
        super().__init__(job.driver, call)
        self.origin = guarded.call.forward, current_place() if guarded.differentiable else ""
        self.inlines_checkpoints = guarded.trace.recomputes
        self._backward: Origin | None = None

    def _input(self, name: str) -> Any:
        batch = self.call.batch
        if name not in batch.program.sizes and torch.is_tensor(value := batch.values[name]):
            return self._pieces.futures.given(value)
        return map_tensors(torch.clone, [batch.feed(name, index) for index in range(len(batch.parts))])

    def outputs(self) -> list[Any]:
        outputs, batch = super().outputs(), self.call.batch
        copies = {name: own for name, own in self._inputs.items() if torch.is_tensor(own) and name not in self.leaves}
        batch.values = {name: batch.values[name] for name in self._inputs if name in batch.values} | copies
        return outputs

    def forward(self) -> dict[str, Any]:
        job, guarded, batch, queue = self._job, self._guarded, self.call.batch, self._queue
        self._inputs = inputs = {name: self._input(name) for name in self.call.entry.feeds}
        remote = frozenset(name for name, value in inputs.items() if isinstance(value, Made))
        self._claim = self._pieces.planner.claim(guarded, batch.symbols, remote)
        number, values, whole = next(queue.numbers), guarded.trace.values, len(batch.parts) == 1
        made = {
            name: Made(number, name, tuple(values[name].size(batch.symbols)), dtype)
            for name, result in guarded.whole.results.items()
            if (dtype := values[name].dtype)
            and not values[name].ragged
            and (whole or result.merge in ("concat", "first"))
        }
        step = PieceForward(
            number, inputs, self.call.settings, list(batch.parts), self._claim.keeps, self._claim.thrifty
        )
        self._forward = queue.add(step, made.values(), awaits_backward=guarded.differentiable)
        self._release = weakref.finalize(self, queue.release, number, ACTIVATIONS)
        self._release.atexit = False
        cached = {*chain.from_iterable(guarded.changes.values())}
        results = {name: self._pieces.futures.tensor(each, is_cached=name in cached) for name, each in made.items()}
        others = [name for name in guarded.whole.results if name not in made]
        # Checkpointing repeats a forward for what the script's own operators have saved, which may need none of this.
        if guarded.whole.updates or not (in_backward() or others):
            with job.weights.changing(weights=guarded.whole.updates) if guarded.whole.updates else nullcontext():
                queue.start(self._forward)
        if others:
            found = job.driver.witness.reader(str(number), partial(queue.parts, number, others))()
            results |= {name: batch.merge(name, parts) for name, parts in found.items()}
        if guarded.branches.late:
            queue.wait()
        return results

    def _gradient(self, name: str, gradient: torch.Tensor) -> Any:
        batch = self.call.batch
        evenly = (
            batch.program.results[name].merge in ("concat", "first") and not self._guarded.trace.values[name].ragged
        )
        if evenly or len(batch.parts) == 1:
            return self._pieces.futures.given(gradient)
        return batch.share_gradient(name, ordinary(gradient).detach().to_dense().clone())

    def backward(self, gradients: Gradients) -> Gradients:
        job, queue, values = self._job, self._queue, self.call.batch.values
        job.weights.flush()
        job.driver.refuse_after_late_error()
        if not queue.is_stale(self._forward.number):
            self._pieces.backward_begins()
        if queue.is_stale(self._forward.number):
            raise CaptureError(
                "The weights changed between this call of the model and its backward. Call `backward()` before "
                "`optimizer.step()`, and before writing to a parameter or closing the pipeline."
            )
        inputs = {name: self._gradient(name, gradient) for name, gradient in gradients.items()}
        number, reached = next(queue.numbers), self._guarded.reached_from(gradients)
        job.driver.witness.choice(f"backward {self._forward.number}", bool)  # autograd's threads may change the order.
        made = {n: Made(number, n, tuple(values[n].shape), values[n].dtype) for n in self.leaves if n in reached}
        settings = replace(self.call.settings, wanted=list(made), trainable=[], buffers={})
        self._backward = queue.add(PieceBackward(number, inputs, settings, self._forward.number), made.values())
        found = {name: self._pieces.futures.tensor(each) for name, each in made.items()}
        if not self._guarded.trainable:
            queue.start(self._backward)
        elif self.detour is None and self.chosen is None and reaches_first_input():
            self.commit()  # autograd may add to these gradients before it gets to the anchor.
        after_this_backward(self._pieces.settle)
        self._release()
        self._claim.release()
        if not keeps_graph():
            self.call.batch.values, self._inputs = {}, {}
        return found

    def trainable(self) -> list[str]:
        """The call's weights that get a gradient. Some may have been frozen since."""
        tensors = self._job.weights.tensors
        with unhandled():
            return [key for key in super().trainable() if key in tensors and tensors[key].requires_grad]

    def commit(self) -> None:
        origin, self._backward, keys, weights = self._backward, None, self.trainable(), self._job.weights
        if origin is not None:
            with weights.changing(grads=keys):
                self._queue.start(origin, counted=keys)
                if _holds_gradients(weights.copies, keys):  # Their memory is filled at the end of this block.
                    self._queue.settle()


def _holds_gradients(copies: Any, keys: Sequence[str]) -> bool:
    return bool(copies) and any(Slot(key, "grad") in copies for key in keys)
