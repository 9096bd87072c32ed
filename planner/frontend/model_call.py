"""One call of a captured model in the script's autograd graph, with futures for the outputs that are not here yet."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from itertools import compress, filterfalse
from operator import attrgetter
from typing import Any

import torch

from planner.capture.source import current_place
from planner.driver.call import Call, Gradients, call_settings
from planner.driver.interrupts import uninterrupted
from planner.driver.left_outputs import LeftOutputs
from planner.errors import ConfigError, InfeasibleError
from planner.frontend.budget import Need
from planner.frontend.call_node import CallNode
from planner.frontend.guarded_graph import Match
from planner.frontend.job import JobState
from planner.frontend.output_cache import Postponed
from planner.frontend.planning import Planner
from planner.frontend.tensors.copies import Slot
from planner.frontend.tensors.future import Future, FutureTensor, ordinary
from planner.program.batch import Batch
from planner.program.error_classes import also
from planner.program.torch_internals import unhandled
from planner.schedule.actions import Mode

_REPEATABLE_ELEMENTS = 2**18
_REQUIRES_GRAD = attrgetter("requires_grad")


class ModelCall(CallNode):
    """Fits a call to the plan, and keeps the script's view of the weights true around each of its steps."""

    def __init__(
        self, job: JobState, planner: Planner, match: Match, mode: Mode, unwanted: frozenset[str], number: int
    ) -> None:
        """The `unwanted` results stay on the workers until they are read. `number` counts the model's calls."""
        guarded, _, symbols, values = match
        self._job, self._planner, self._guarded, self._symbols, self._unwanted = (
            job,
            planner,
            guarded,
            symbols,
            unwanted,
        )
        self._fetched: dict[str, Any] | None = None
        settings = call_settings(guarded.number, guarded.whole, guarded.trainable, unwanted)
        self._way = way = planner.fit(Need(guarded, symbols, mode, unwanted), values)
        overlaps = job.options.overlap and guarded.may_overlap and way.mode != "inference"
        self._refits, place = mode == "inference", current_place()
        call = Call(
            guarded.pre_post,
            Batch(guarded.whole, values, symbols, way.parts),
            settings,
            way.mode,
            way.recompute,
            overlaps=way.calls if overlaps else 0,
            merges=way.merges if overlaps else 1,
            as_planned=way.as_planned,
            scale_matters=guarded.scale_matters,
            splits_freely=guarded.splits_freely,
            buffers=self._buffers_for_a_repeat() if guarded.differentiable else None,
            label=f"Call {number} of the model, at {place}," if overlaps else "",
        )
        super().__init__(job.driver, call)
        self.origin, self.inlines_checkpoints = (guarded.call.forward, place), guarded.trace.recomputes
        self._left: LeftOutputs | None = None
        if (cache := guarded.returned_cache) and cache.results <= unwanted and not job.driver.witness.sees_outputs:
            self.postponed = cache.results

    def outputs(self) -> list[Any]:
        try:
            (outputs, joint), left = self.outputs_and_joint(), self._left
        finally:
            self._left = None  # Only what the script could read is to hold it.
        if joint is not None and left and (cache := self._guarded.returned_cache):
            outputs[cache.first] = Postponed(partial(self._postponed_results, joint, left))
        return outputs

    def _postponed_results(self, joint: torch.Tensor, left: LeftOutputs) -> dict[str, torch.Tensor]:
        return self.attached(joint, {name: self._left_result(left, name) for name in sorted(self.postponed)})

    def _left_result(self, left: LeftOutputs, name: str) -> torch.Tensor:
        future = Future(self._job.tape, partial(self._fetch, left, name))
        return FutureTensor.of(self._guarded.like(name, self._symbols), future, self.call.pre_post.device)

    def _buffers_for_a_repeat(self) -> dict[str, torch.Tensor] | None:
        """The buffers that the call will change and that its outputs depend on, unless they are too large to keep."""
        stage = self._guarded.whole.stages[0]
        keys = [stage.weights[name] for name in stage.once] if self._guarded.whole.stateful else []
        if sum(self._job.weights.tensors[key].numel() for key in keys) > _REPEATABLE_ELEMENTS:
            return None
        return {key: entry["weight"] for key, entry in self._job.driver.read(keys, ["weight"]).items()}

    def forward(self) -> dict[str, Any]:
        job, call, guarded, device = self._job, self.call, self._guarded, self.call.pre_post.device
        early = call.overlaps and call.mode == "loss" and guarded.are_small(call.settings.wanted, self._symbols)
        early = early and not guarded.is_repeated_on_errors
        if self._unwanted:
            job.weights.flush_copies()
            has_room = self._way.keeps and not job.driver.replanner.neighbours()
            self._left = left = job.driver.leave(call, self._unwanted, has_room=has_room)
        with nullcontext() if call.overlaps else job.weights.changing(weights=guarded.whole.updates):
            job.driver.submit(call, wait=not early)
        results, job.tape.isolated = {}, True
        for name in filterfalse(self.postponed.__contains__, guarded.whole.results):
            if name in self._unwanted:
                results[name] = self._left_result(left, name)
            elif early:
                future = Future(job.tape, partial(self._result, name), lambda: call.done)
                results[name] = FutureTensor.of(guarded.like(name, self._symbols), future, device)
            else:
                results[name] = job.driver.result(call, name)
        return results

    def _result(self, name: str) -> torch.Tensor | Exception:
        value = self.driver.result(self.call, name, isolated=self._job.tape.isolated)
        return value if isinstance(value, Exception) else value.to(self._guarded.trace.values[name].dtype).contiguous()

    def _fetch(self, left: LeftOutputs, name: str) -> torch.Tensor:
        """An unwanted result. The first that is read brings them all."""
        if self._fetched is None:
            self._guarded.is_read = True
            self._job.weights.flush()
            kept, like = self.driver.read_kept(left) or {}, self._guarded.like
            whole = kept and all(value.shape == like(each, self._symbols).shape for each, value in kept.items())
            self._fetched = kept if whole else self._compute_again(left, name)
        return self._fetched.pop(name).contiguous()

    def _compute_again(self, left: LeftOutputs, name: str) -> dict[str, Any]:
        """Run the forwards again, with the same random draws and weights."""
        guarded, plan, late = self._guarded, self.driver.plan, self.call.versions != self.driver.versions
        label, fits = guarded.output_names[guarded.whole.outputs.index(name)], True
        guarded.is_read_late |= late
        if plan and guarded.on_demand(plan.profile):
            need = Need(guarded, self._symbols, "inference", frozenset(), max(self._way.parts))
            try:  # A new plan begins with a snapshot, which ends the way back to the call.
                if not late:
                    self._planner.make_room(need)
                fits = self._planner.holds(need)
            except InfeasibleError as error:
                error.args = (f"The loop reads `{label}`, which the plan was made without. {error}",)
                also(error, "OutOfMemoryError")
                raise
        self._job.graphs.numbered(guarded.number)
        if not fits or (fetched := self.driver.repeat(left)) is None:
            raise ConfigError(
                f"The output `{label}` is large, so its call left it on the workers. They no longer have it, nor the "
                "weights that made it. Read it before `optimizer.step()`, or pass `keep_outputs=True` to `parallelize`."
            )
        return fetched

    def backward(self, gradients: Gradients) -> Gradients:
        job, call, guarded = self._job, self.call, self._guarded
        job.weights.flush_copies()
        if call.versions[0] == self.driver.versions[0]:  # Otherwise the driver refuses.
            job.graphs.numbered(guarded.number)
            if self._refits:
                call.refit(*self._planner.refit(guarded, self._symbols, call.batch.values, self._way))
            guarded.is_read |= not self._unwanted.isdisjoint(gradients)
        gradients = {name: ordinary(gradient) for name, gradient in gradients.items()}
        return self.driver.backward(call, gradients, wait=not self._may_return_early())

    def trainable(self) -> list[str]:
        """The call's weights that get a gradient. Some may have been frozen since."""
        tensors = self._job.weights.tensors
        keys = list(filter(tensors.__contains__, super().trainable()))
        with unhandled():
            return list(compress(keys, map(_REQUIRES_GRAD, map(tensors.__getitem__, keys))))

    def _may_return_early(self) -> bool:
        # A gradient whose memory the loop holds is filled at once. If that wait raised, the backward would count.
        keys, copies = self._guarded.trainable, self._job.weights.copies
        if not self.call.overlaps or (copies and any(Slot(key, "grad") in copies for key in keys)):
            return False
        return len(self.trainable()) == len(keys)

    def commit(self) -> None:
        self._planner.trains, starts = True, isinstance(self.call.uncommitted, dict)
        keys = self._guarded.trainable if starts else self.trainable()
        with nullcontext() if starts else uninterrupted(), self._job.weights.changing(grads=keys):
            self.driver.commit(self.call, keys)
