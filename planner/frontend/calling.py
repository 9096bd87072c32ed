"""Runs a call of the model, or of a part of it, on the workers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from planner.capture import tree
from planner.capture.branches import draw
from planner.capture.call import BranchGuesses, ModuleCall, call_of
from planner.capture.effects import carry_out, counters_in, kept_values, refuse_aliases
from planner.capture.observer import CHOOSE
from planner.capture.source import current_place
from planner.driver.calls import PendingCall, call_settings
from planner.driver.driver import MicrobatchSizeChanged
from planner.driver.entries import JournalEntry, RunCall
from planner.driver.interrupts import uninterrupted
from planner.errors import CaptureError, InfeasibleError
from planner.frontend.budget import Fit
from planner.frontend.capturing import Capturer
from planner.frontend.guarded_graph import GuardedGraph, Match
from planner.frontend.integrations.trl import drop_repeated_hooks
from planner.frontend.job import JobState
from planner.frontend.moves import BatchMover
from planner.frontend.overlapping import OverlappingCall, Surroundings
from planner.frontend.planning import Need, Planner
from planner.frontend.saving import Saver
from planner.frontend.tensors.cached import Cache, overwrite
from planner.frontend.tensors.copies import Slot
from planner.frontend.tensors.later import Tape
from planner.frontend.tensors.not_kept import NotKept
from planner.program.batch import Batch, Values
from planner.program.torch_internals import unhandled
from planner.protocol.errors import KernelAssert, RemoteError
from planner.protocol.job_messages import CommitGradients, WeightParts
from planner.schedule.actions import Mode

_REPEATABLE_ELEMENTS = 2**18
_MAX_MISSES = 64
_GROWTH = 1.125
_ERRED_LATE = (
    "The loop went on after an error that was raised later than its call, so it may have skipped a good call or a "
    "step. From now on each call waits, and raises its own error. For that from the start, pass `overlap=False` or "
    "`--no-overlap`."
)


class Uncapturable(Exception):
    """A call could not be captured, for the reason in `error`. Nothing of it has run."""

    def __init__(self, error: CaptureError) -> None:
        self.error = error


class Caller:
    """Takes each call from the user's arguments to the user's outputs."""

    def __init__(self, job: JobState, planner: Planner, saver: Saver) -> None:
        self._job, self._planner = job, planner
        self.capturer, self.cache = Capturer(job, planner, saver), Cache(job.driver, job.calls)
        self._tape, self._count = Tape(job.driver.overlap.lock), 0
        self._erred_late = False
        """Whether an error has surfaced after its call. A loop that goes on may have skipped the wrong work."""
        self._counters: set[tree.Counter] = set()
        self._room: dict[int, tuple[object, float]] = {}
        """For captures that run whole, the plan under which that was last found to fit, and up to what inputs."""

    def call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, part: bool) -> Any:
        """Do what the forward of the model, or of a `part` of it, would."""
        job, grad = self._job, torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad), job.driver.witness.own_reads():
            drop_repeated_hooks(job.model)
            batches, guesses, random = BatchMover(job.model), BranchGuesses(), torch.get_rng_state()

            def describe() -> ModuleCall:
                call = call_of(job.model, forward, args, kwargs, batches.inward, self.capturer.kept, self._counters)
                return replace(call, guesses=guesses)

            for _ in range(_MAX_MISSES):
                match = job.graphs.find(describe(), job.weights.buffer) or self._add(describe, part)
                guarded, buffers = match.guarded, self._buffers_for_an_undo(match.guarded)
                try:
                    outputs = job.driver.witness.call(match, self._run)
                    if (missed := guarded.missed(outputs)) is None:
                        return self._hand_over(match, (args, kwargs), map(batches.outward, outputs))
                except RemoteError:  # Perhaps in a branch that the batch does not take.
                    if not guarded.branches.late or job.driver.failure or guesses.answers == guarded.branches.answers:
                        raise
                    self._undo(random, buffers)
                    other = self.capturer.capture(describe)
                    if other.branches.answers == guarded.branches.answers:
                        raise
                    self.capturer.send(other, describe(), part=part)
                    missed = BranchGuesses(other.branches.answers)
                guesses = missed
                self._undo(random, buffers)
            raise CaptureError(f"The branch at {guarded.branches.lines[0]} or a later one never settles. {CHOOSE}")

    def _add(self, describe: Callable[[], ModuleCall], part: bool) -> Match:
        self._job.graphs.note_miss(describe())
        plan = self._job.options.plan
        with self._job.driver.expecting(plan.devices if plan else None):
            try:
                guarded = self.capturer.capture(describe)
            except CaptureError as error:
                raise Uncapturable(error) from None
            return self.capturer.send(guarded, describe(), part=part)

    def _buffers_for_an_undo(self, guarded: GuardedGraph) -> dict[str, WeightParts]:
        self._job.weights.flush()
        if guarded.branches.late:  # An earlier call's error must not be taken for one of a wrong branch.
            self._job.driver.overlap.catch_up()
        return self._job.driver.read(guarded.whole.updates if guarded.branches.late else (), ["weight"])

    def _undo(self, random: torch.Tensor, buffers: dict[str, WeightParts]) -> None:
        """Take back a call that went the wrong way. Its gradients are only pending, and the next call drops them."""
        torch.set_rng_state(random)
        with self._job.weights.changing(weights=buffers):
            self._job.driver.write(buffers)

    def _hand_over(self, match: Match, arguments: tuple[Any, Any], outputs: Iterable[Any]) -> Any:
        guarded, call = match.guarded, match.call
        if not guarded.changes:
            return tree.unflatten(guarded.trace.output_shape, outputs)
        given = (*arguments, kept_values(call.kept))
        containers = tree.containers(given)
        tensors = tree.flatten(given, counters=self._counters)[0] if guarded.call.overwritten else []
        refuse_aliases(guarded.changes, containers, tensors)
        effects = tree.unflatten(guarded.trace.output_shape, outputs, containers)
        carry_out(effects.changes, containers, lambda number, value: overwrite(tensors[number], value))
        self._counters |= counters_in(effects.changes, containers)
        return effects.output

    def _run(self, match: Match) -> list[Any]:
        job, planner, (guarded, _, symbols, values) = self._job, self._planner, match
        if guarded.branches.by_chance:
            draw(guarded.branches)
        planner.notice_training(guarded)
        mode: Mode = "inference"
        # A call whose buffers are too large to keep cannot run again when its backward turns up.
        if guarded.differentiable and (planner.trains or (guarded.whole.stateful and planner.for_training)):
            mode = "loss" if guarded.whole.loss and guarded.number not in job.calls.wrong_guesses else "outputs"
        keep = job.options.keep_outputs or guarded.number in job.calls.reads_outputs
        keep = keep or mode == "inference" or not planner.trains
        unwanted = frozenset() if keep else guarded.unwanted(symbols)
        self._tape.play()
        planner.call_begins(trains=mode != "inference")
        self._count += 1
        if mode != "inference" or guarded.whole.updates:
            job.checkpointer.call_begins(trains=guarded.differentiable, updates=guarded.whole.updates)
        try:
            if guarded.staying and self._fits_whole(match):
                return self._start_whole(guarded, symbols, values)
            if keep and not job.options.keep_outputs:
                unwanted = self._without_room(guarded, symbols, values, mode)
            return self._start(guarded, symbols, values, mode, unwanted)
        except KernelAssert as error:
            if error.explained:
                raise
            error.args = (f"{guarded.out_of_range(values, symbols) or ''} {error}".lstrip(),)
            raise

    def _without_room(
        self, guarded: GuardedGraph, symbols: dict[str, int], values: Values, mode: Mode
    ) -> frozenset[str]:
        """The logits, if the plan needs none and has no room for them. Most loops never read them."""
        planner, whole = self._planner, Need(guarded, symbols, mode, frozenset())
        if guarded.changes or planner.holds(whole):
            return frozenset()
        planner.make_room(least := whole._replace(unwanted=None), values)
        assert self._job.driver.plan is not None
        return frozenset() if planner.holds(whole) else least.left_out(self._job.driver.plan.profile)

    def _fetch(
        self, pending: PendingCall, guarded: GuardedGraph, symbols: dict[str, int], name: str, label: str
    ) -> Any:
        assert self._job.driver.plan is not None
        if guarded.on_demand(self._job.driver.plan.profile):
            try:
                self._planner.make_room(Need(guarded, symbols, "inference", frozenset(), pending.largest_part))
            except InfeasibleError as error:
                raise InfeasibleError(f"The loop reads `{label}`, which the plan was made without. {error}") from None
        return pending.fetch(name, label)

    def _fits_whole(self, match: Match) -> bool:
        """A cache grows with every token, so this is not worked out again until the inputs are notably larger."""
        guarded, plan = match.guarded, self._job.driver.plan
        size = sum(math.prod(tensor.shape) for tensor in match.call.tensors)
        checked, limit = self._room.get(guarded.number, (None, 0))
        if checked is not plan or size > limit:
            rows = guarded.whole.interface.rows(match.symbols)
            if not self._planner.holds(Need(guarded, match.symbols, "inference", frozenset(), rows)):
                return False
            self._room[guarded.number] = plan, size * _GROWTH
        return True

    def _start_whole(self, guarded: GuardedGraph, symbols: dict[str, int], values: Values) -> list[Any]:
        """Run a call that fills a cache, which stays on the workers."""
        staying = {name: guarded.placeholder(name, symbols) for name in guarded.staying}
        self._job.driver.recorder.call_begins(as_planned=False)
        results = self.cache.run(guarded.number, guarded.whole, values, staying)
        self._record_call()
        here = {name: v.to(guarded.pre_post.device) for name, v in results.items() if type(v) is torch.Tensor}
        return guarded.pre_post.finish(values | results | here)

    def _record_call(self) -> None:
        if not (driver := self._job.driver).recorder.has_optimizer:
            driver.recorder.end_call(driver.report(), trains=self._planner.trains)

    def _start(
        self, guarded: GuardedGraph, symbols: dict[str, int], values: Values, mode: Mode, unwanted: frozenset[str]
    ) -> list[Any]:
        job, planner = self._job, self._planner
        settings = call_settings(guarded.number, guarded.whole, guarded.trainable, unwanted)
        placeholders = {name: guarded.placeholder(name, symbols) for name in unwanted}
        while True:
            planner.make_room(Need(guarded, symbols, mode, unwanted), values)
            way = planner.fit(guarded, symbols, mode, unwanted)
            job.driver.recorder.call_begins(as_planned=way.as_planned)
            with contextlib.suppress(MicrobatchSizeChanged):
                overlaps = job.options.overlap and guarded.may_overlap and way.mode != "inference"
                if overlaps and self._erred_late:
                    overlaps = False
                    job.tell(_ERRED_LATE)
                pending = (OverlappingCall if overlaps else PendingCall)(
                    job.calls,
                    self._apply,
                    guarded.pre_post,
                    Batch(guarded.whole, values, symbols, way.parts),
                    settings,
                    way.mode,
                    recompute=way.recompute,
                    scale_matters=guarded.scale_matters,
                    buffers=self._buffers_for_a_repeat(guarded) if guarded.differentiable else None,
                    before_backward=job.weights.flush,
                    refit=partial(planner.refit, guarded, symbols, values, way) if mode == "inference" else None,
                )
                if isinstance(pending, OverlappingCall):
                    pending.overlapping(self._surroundings(guarded, symbols, values, way, unwanted), way.calls)
                outputs = pending.outputs(placeholders)
                for name in unwanted:
                    index = guarded.whole.outputs.index(name)
                    label = guarded.output_names[index]
                    NotKept.of(outputs[index], label, partial(self._fetch, pending, guarded, symbols, name, label))
                return outputs

    def _surroundings(
        self, guarded: GuardedGraph, symbols: dict[str, int], values: Values, way: Fit, unwanted: frozenset[str]
    ) -> Surroundings:
        job, count, place = self._job, self._count, current_place()
        likes = guarded.likes(symbols, unwanted) if way.mode == "loss" else None

        def name(error: RemoteError, being_read: bool) -> str:
            self._erred_late |= not (being_read and count == self._count)
            words = [f"Call {count} of the model, at {place}, failed and adds no gradient."] * (likes is not None)
            return " ".join([*words, (isinstance(error, KernelAssert) and guarded.out_of_range(values, symbols)) or ""])

        def fit(seen: bool) -> Fit:
            size = way.parts[0] if seen and not guarded.splits_freely else None
            again = self._planner.fit(guarded, symbols, way.mode, unwanted, size)
            return again._replace(parts=way.parts, calls=1) if size else again

        def may_overlap() -> bool:
            # A gradient whose memory the loop holds is filled at once. If that wait raised, the backward would count.
            if job.weights.copies and any(Slot(key, "grad") in job.weights.copies for key in guarded.trainable):
                return False
            with unhandled():  # Some may have been frozen since.
                return all(job.weights.tensors[key].requires_grad for key in guarded.trainable)

        def committing() -> contextlib.AbstractContextManager[None]:
            self._planner.trains = True
            return job.weights.changing(grads=guarded.trainable)

        return Surroundings(job.driver.overlap, self._tape, likes, name, fit, may_overlap, committing)

    def _buffers_for_a_repeat(self, guarded: GuardedGraph) -> dict[str, torch.Tensor] | None:
        """Those that the call will change and that its outputs depend on, unless they are too large to keep."""
        stage = guarded.whole.stages[0]
        keys = [stage.weights[name] for name in stage.once] if guarded.whole.stateful else []
        if sum(self._job.weights.tensors[key].numel() for key in keys) > _REPEATABLE_ELEMENTS:
            return None
        return {key: entry["weight"] for key, entry in self._job.driver.read(keys, ["weight"]).items()}

    def _apply(self, entry: JournalEntry) -> Any:
        """Pass a pending call's entry on, and keep the driver's view of the weights true."""
        weights, driver = self._job.weights, self._job.driver
        match entry:
            case RunCall():
                with weights.changing(weights=self._job.graphs.numbered(entry.call.program).whole.updates):
                    outcome = driver.apply(entry)
                self._record_call()
                return outcome
            case CommitGradients():
                with unhandled():  # Some may have been frozen since.
                    keys = [key for key in entry.keys if weights.tensors[key].requires_grad]
                self._planner.trains = True
                with uninterrupted(), weights.changing(grads=keys):
                    driver.apply(replace(entry, keys=keys))
                    return weights.with_grad.update(keys)
        return driver.apply(entry)
