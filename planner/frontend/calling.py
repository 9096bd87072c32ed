"""Runs a call of the model, or of a part of it, on the workers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from planner.capture import tree
from planner.capture.branches import draw
from planner.capture.call import BranchGuesses, ModuleCall, call_of, weights_of
from planner.capture.effects import carry_out, counters_in, kept_values, refuse_aliases
from planner.capture.mistakes import have_repeated, storing
from planner.capture.observer import CHOOSE
from planner.errors import CaptureError, WorkerError
from planner.frontend.budget import Need
from planner.frontend.call_node import UNDER_CHECKPOINTS
from planner.frontend.capturing import Capturer
from planner.frontend.decoding import Decoding
from planner.frontend.guarded_graph import GuardedGraph, Match
from planner.frontend.integrations.trl import drop_repeated_hooks
from planner.frontend.job import JobState
from planner.frontend.model_call import ModelCall
from planner.frontend.moves import BatchMover
from planner.frontend.output_cache import Postponed
from planner.frontend.planning import Planner
from planner.frontend.tensors.future import overwrite
from planner.frontend.tensors.resident import ResidentTensors
from planner.program.batch import Batch, Values
from planner.program.error_classes import class_name
from planner.protocol.errors import KernelAssert, RemoteError
from planner.protocol.job_messages import WeightParts
from planner.schedule.actions import Mode

_MAX_MISSES = 64
_MAX_CHANCES = 2
"""The most branches of chance whose every way is worth a capture."""
_GROWTH = 1.125


class Uncapturable(Exception):
    """A call cannot run as a capture, for the reason in `error`. Nothing of it has run."""

    def __init__(self, error: CaptureError) -> None:
        self.error = error


class Caller:
    """Takes each call from the user's arguments to the user's outputs."""

    def __init__(self, job: JobState, planner: Planner, capturer: Capturer) -> None:
        self._job, self._planner = job, planner
        self.capturer, self.residents = capturer, ResidentTensors(job.driver, job.tape)
        self._count = 0
        self._counters: set[tree.Counter] = set()
        self._room: dict[int, tuple[object, float]] = {}
        """For captures that run whole, the plan under which that was last found to fit, and up to what inputs."""
        self._decodings: weakref.WeakKeyDictionary[GuardedGraph, Decoding] = weakref.WeakKeyDictionary()

    def call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, part: bool) -> Any:
        """Do what the forward of the model, or of a `part` of it, would."""
        job, grad = self._job, torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad), job.driver.witness.own_reads():
            module = self.capturer.module
            job.weights.take_from_driver()  # One of them may have been resized.
            batches, guesses, random = self._mover(), BranchGuesses(), torch.get_rng_state()

            def describe() -> ModuleCall:
                call = call_of(module, forward, args, kwargs, batches.inward, self.capturer.kept, self._counters)
                return replace(call, guesses=guesses)

            for _ in range(_MAX_MISSES):
                match = self._find(describe) or self._add(describe, part)
                self._refuse_hooks_under_checkpoints(match.guarded)
                guarded, buffers = match.guarded, self._buffers_for_an_undo(match.guarded)
                places = self._places(match, (args, kwargs))
                try:
                    # A call that updates buffers waits, and fails at the right node.
                    if not guarded.branches.late and (not guarded.whole.updates or guarded.changes):
                        with storing(guarded.trace):
                            guarded.indices.run(match.values, match.symbols, self._buffer)
                    outputs = self._outputs(match)
                    if (missed := guarded.missed(outputs)) is None:
                        return self._hand_over(match, *places, outputs, batches.outward)
                except RemoteError as error:  # Perhaps in a branch that the batch does not take.
                    if not guarded.branches.late or job.driver.failure or guesses.answers == guarded.branches.answers:
                        self._take_back(error, guarded, random, buffers)
                        raise
                    self._undo(random, buffers)
                    other = self.capturer.capture(describe)
                    if other.branches.answers == guarded.branches.answers:
                        self._take_back(error, guarded, random, buffers)
                        raise
                    self.capturer.send(other, describe(), part=part)
                    missed = BranchGuesses(other.branches.answers)
                guesses = missed
                self._undo(random, buffers)
            raise CaptureError(f"The branch at {guarded.branches.lines[0]} or a later one never settles. {CHOOSE}")

    def _find(self, describe: Callable[[], ModuleCall]) -> Match | None:
        graphs, module, read = self.capturer.graphs, self.capturer.module, self._job.weights.buffer
        if match := graphs.find(describe(), read):
            return match
        return graphs.find(describe(), read) if drop_repeated_hooks(module) else None

    def _refuse_hooks_under_checkpoints(self, guarded: GuardedGraph) -> None:
        weights = self._job.weights
        if weights.hooked and guarded.trace.recomputes and guarded.differentiable:
            weights.forget_removed_hooks()
            if hooked := weights.hooked.intersection(guarded.trainable):
                raise Uncapturable(CaptureError(f"{min(hooked)} {UNDER_CHECKPOINTS} Pass `use_reentrant=False`."))

    def _mover(self) -> BatchMover:
        return BatchMover(self._job.model)

    def _outputs(self, match: Match) -> list[Any]:
        return self._job.driver.witness.call(match, self._run)

    def _add(self, describe: Callable[[], ModuleCall], part: bool) -> Match:
        if cause := self.capturer.graphs.note_miss(describe()):
            self._give_up(cause)
        plan = self._job.options.plan
        with self._job.driver.expecting(plan.devices if plan else None):
            try:
                guarded = self.capturer.capture(describe)
            except CaptureError as error:
                self.capturer.graphs.forget_misses()
                raise Uncapturable(error) from None
            if len(chance := guarded.branches.by_chance) > _MAX_CHANCES:
                self._give_up(f"It takes ever new ways at {guarded.branches.lines[chance[0]]}")
            if not guarded.branches.late:  # The call is kept, to be measured with.
                with storing(guarded.trace):
                    guarded.indices.run(guarded.example, guarded.captured.symbols, self._buffer)
            try:
                return self.capturer.send(guarded, describe(), part=part)
            except RemoteError as error:  # Profiling and proofs run this very batch.
                if self._needs_a_plain_run(error, guarded):
                    have_repeated(error)
                raise

    def _give_up(self, cause: str) -> None:
        """Leave a call that would be captured again and again to its modules, if it has any."""
        if next(self.capturer.module.children(), None) is not None:
            self.capturer.graphs.forget_misses()
            raise Uncapturable(CaptureError(f"The model would be captured again and again. {cause}."))
        self._job.tell(f"The model is captured again and again, which is slow. {cause}.")

    def _buffer(self, key: str) -> torch.Tensor:
        weights = self._job.weights
        return weights.buffer(key) if key in weights.tensors else weights_of(self._job.model)[key]

    def _buffers_for_an_undo(self, guarded: GuardedGraph) -> dict[str, WeightParts]:
        self._job.weights.flush_copies()
        if guarded.branches.late:  # An earlier call's error must not be taken for one of a wrong branch.
            self._job.driver.barrier()
        may_undo = guarded.branches.late or guarded.is_repeated_on_errors
        return self._job.driver.read(guarded.whole.updates if may_undo else (), ["weight"])

    def _take_back(
        self, error: RemoteError, guarded: GuardedGraph, random: torch.Tensor, buffers: dict[str, WeightParts]
    ) -> None:
        """Undo a call that has raised as the model would, if only a plain run can tell what its Python does then."""
        if self._needs_a_plain_run(error, guarded):
            self._undo(random, buffers)
            have_repeated(error)

    def _needs_a_plain_run(self, error: RemoteError, guarded: GuardedGraph) -> bool:
        can_go_on = self._job.driver.can_train and not error.out_of_memory
        return bool(guarded.is_repeated_on_errors and class_name(error) and can_go_on)

    def _undo(self, random: torch.Tensor, buffers: dict[str, WeightParts]) -> None:
        """Take back a call that went the wrong way. Its gradients are only pending, and the next call drops them."""
        torch.set_rng_state(random)
        with self._job.weights.changing(weights=buffers):
            self._job.driver.write(buffers)

    def _places(self, match: Match, arguments: tuple[Any, Any]) -> tuple[list[Any], list[Any]]:
        """The containers and the tensors that a call may change."""
        guarded, call = match.guarded, match.call
        if not guarded.changes:
            return [], []
        given = (*arguments, kept_values(call.kept))
        containers = tree.containers(given)
        tensors = tree.flatten(given, counters=self._counters)[0] if guarded.call.overwritten else []
        try:
            refuse_aliases(guarded.changes, containers, tensors)
        except CaptureError as error:
            raise Uncapturable(error) from None
        return containers, tensors

    def _hand_over(
        self, match: Match, containers: list[Any], tensors: list[Any], outputs: list[Any], outward: Callable[[Any], Any]
    ) -> Any:
        guarded = match.guarded
        if (cache := guarded.returned_cache) and isinstance(outputs[cache.first], Postponed):
            return cache.rebuild(outputs, outward, self._job.driver.lock)
        if not guarded.changes:
            return tree.unflatten(guarded.trace.output_shape, map(outward, outputs))
        effects = tree.unflatten(guarded.trace.output_shape, map(outward, outputs), containers)
        carry_out(effects.changes, containers, lambda number, value: overwrite(tensors[number], value))
        self._counters |= counters_in(effects.changes, containers)
        return effects.output

    @staticmethod
    def _draw_branches(guarded: GuardedGraph) -> None:
        if guarded.branches.by_chance:
            draw(guarded.branches)

    def _run(self, match: Match) -> list[Any]:
        job, planner, (guarded, _, symbols, values) = self._job, self._planner, match
        self._draw_branches(guarded)
        planner.notice_training(guarded)
        mode: Mode = "inference"
        # A call whose buffers are too large to keep cannot run again when its backward turns up.
        if guarded.differentiable and (planner.trains or (guarded.whole.stateful and planner.for_training)):
            mode = "loss" if guarded.whole.loss and guarded.number not in job.driver.wrong_guesses else "outputs"
        keep = job.options.keep_outputs or guarded.is_read
        keep = keep or mode == "inference" or not planner.trains
        unwanted = frozenset() if keep else guarded.unwanted(symbols)
        job.tape.play()
        planner.call_begins(trains=mode != "inference")
        self._count += 1
        if mode != "inference" or guarded.whole.updates:
            here = [(slot.holder, slot.key) for slot, use in guarded.call.kept if use == "buffer"]
            job.checkpointer.call_begins(trains=guarded.differentiable, updates=guarded.whole.updates, here=here)
        try:
            if guarded.resident_results and self._fits_whole(match):
                return self._run_with_cache(guarded, symbols, values)
            if keep and not job.options.keep_outputs:
                unwanted = self._without_room(guarded, symbols, values, mode)
            return ModelCall(job, planner, match, mode, unwanted, self._count).outputs()
        except KernelAssert as error:  # A GPU tells only that some kernel has failed an assertion.
            try:
                guarded.indices.run(values, symbols, self._buffer)
            except WorkerError as found:
                error.args = (f"{found} {error}",)
            raise

    def _without_room(
        self, guarded: GuardedGraph, symbols: dict[str, int], values: Values, mode: Mode
    ) -> frozenset[str]:
        """The logits, if the plan needs none and has no room for them. Most loops never read them."""
        planner, whole = self._planner, Need(guarded, symbols, mode, frozenset())
        if guarded.changes or guarded.is_read_late or planner.holds(whole):
            return frozenset()
        planner.make_room(least := whole._replace(unwanted=None), values)
        assert self._job.driver.plan is not None
        return frozenset() if planner.holds(whole) else least.left_out(self._job.driver.plan.profile)

    def _fits_whole(self, match: Match) -> bool:
        """A cache grows with every token, so this is not worked out again until the inputs are notably larger."""
        guarded, plan = match.guarded, self._job.driver.plan
        size = sum(map(torch.Tensor.numel, match.call.tensors))
        checked, limit = self._room.get(guarded.number, (None, 0))
        if checked is not plan or size > limit:
            rows = guarded.whole.interface.rows(match.symbols)
            if not self._planner.holds(Need(guarded, match.symbols, "inference", frozenset(), rows)):
                return False
            self._room[guarded.number] = plan, size * _GROWTH
        return True

    def _run_with_cache(self, guarded: GuardedGraph, symbols: dict[str, int], values: Values) -> list[Any]:
        """Run a call that fills a cache, which stays on the workers."""
        if (decoding := self._decodings.get(guarded)) is None:
            decoding = self._decodings[guarded] = Decoding(guarded)
        batch = Batch(guarded.whole, values, symbols, decoding.parts(guarded, symbols, self._job.driver))
        return guarded.pre_post.finish(values | self.residents.run(guarded.number, batch, decoding.kept(symbols)))
