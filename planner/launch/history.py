"""Records the numbers that a script learns from its model, and gives a resumed script the same ones.

A script's loop cannot be entered in the middle. So it runs again from its start, and its calls, norms and steps
are answered from the record, with nothing computed. At the checkpoint's step the workers get the checkpoint's values.
Whatever else the script learns, such as a weight, is not in the record: then the checkpoint says why it cannot resume.
"""

from __future__ import annotations

import cmath
import zlib
from collections import deque
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from planner.capture.branches import draw
from planner.capture.memory import size_bytes
from planner.capture.source import current_place
from planner.driver.call import call_settings
from planner.driver.checkpoint import Checkpoint
from planner.driver.witness import Witness
from planner.errors import ConfigError
from planner.frontend.guarded_graph import Match
from planner.frontend.job import JobState
from planner.frontend.tensors.copies import Slot
from planner.frontend.tensors.future import Future, FutureTensor, ordinary, remote_future
from planner.launch.history_file import HistoryFile
from planner.program.files import checksum
from planner.program.nested import map_tensors
from planner.program.torch_internals import leaves
from planner.protocol.job_messages import StepOptimizer
from planner.spec.units import format_bytes

VERSION = 1
_OUTPUT_BYTES = 2**20
"""A larger output is not recorded."""
_SAMPLES = 8
_SLANT = 1.118
"""Keeps the samples from all falling in one column, such as that of a first token or of an image's corner."""
_HELD_BYTES = 2**24
"""The most bytes that are held between two steps, as of an evaluation, before they are written."""
_EVENT_BYTES = 512
"""About what an event of a piece takes in memory. A generation makes millions between two steps."""

T = TypeVar("T")
Event = list[Any]
"""One entry of the history: its kind, then what tells it from another, then the answer."""


def _samples(tensor: torch.Tensor) -> list[Any]:
    """A few numbers that tell one batch from another, and stand rounding."""
    flat = tensor.detach().reshape(-1)
    return [*tensor.shape, *flat[:: max(int(len(flat) // _SAMPLES * _SLANT), 1)][:_SAMPLES].tolist()]


def _alike(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, (float, complex)) and isinstance(other, (float, complex)):
        return cmath.isclose(one, other, rel_tol=0.02, abs_tol=1e-3) or (cmath.isnan(one) and cmath.isnan(other))
    return one == other


def _settings(step: StepOptimizer) -> list[str]:
    rates = (group.get("lr") for group in step.optimizer["groups"])
    return [step.optimizer["name"], *(f"{float(rate):.6g}" for rate in rates if rate is not None)]


def _origin(snapshot: Checkpoint) -> int:
    """A checksum of all weights."""
    keys = sorted(key for key, shape in snapshot.shapes.items() if shape is not None)
    sums = [
        snapshot.sources[k].checksum if k in snapshot.sources else checksum(snapshot.held(k)["weight"]) for k in keys
    ]
    return zlib.crc32(repr(sums).encode())


def _too_large(output: torch.Tensor) -> bool:
    return output.nbytes > _OUTPUT_BYTES or remote_future(output) is not None


def _described(output: Any) -> Any:
    """An output for the record."""
    if not torch.is_tensor(output):
        return output
    about = {"shape": list(output.shape), "dtype": output.dtype, "grad": output.requires_grad}
    return about if _too_large(output) else about | {"value": output.detach().clone()}


class _Watched(torch.autograd.Function):
    """Puts a future in the place of a tensor, to which its gradient goes."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, future: Future) -> torch.Tensor:
        return FutureTensor.of(output, future)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Recorded(torch.autograd.Function):
    """Makes recorded outputs depend on an anchor, which so hears of their backward."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, values: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        return torch.zeros((), device="cpu"), None


class History(Witness):
    """The record of one pipeline, in a file that gains a part at the end of each optimizer's step."""

    sees_outputs = True

    def __init__(
        self,
        job: JobState,
        goal: Checkpoint | None,
        limit_bytes: int,
        script_facts: Callable[[], dict[str, Any]],
        tell: Callable[[str], None],
    ) -> None:
        """The history first replays that of `goal`. `tell` hears why, once no later checkpoint can be resumed."""
        super().__init__()
        self._job, self._limit_bytes, self._script_facts, self._tell = job, limit_bytes, script_facts, tell
        self._goal, self._file = goal, HistoryFile(goal)
        self._origin: int | None = None
        self._events: list[Event] = []
        """The events since the last step."""
        self._events_bytes = 0
        self._step_ends_at = self._file.nbytes
        """Where in the file the last step does."""
        self._to_replay: deque[Event] = deque()
        self._more = False
        """Whether the step that is being replayed goes on in the file."""
        self._with_grad: list[str] = []
        """The weights that had a gradient at the last step, or will have at the next one that is replayed."""
        self._steps, self._replayed_steps = 0, goal.facts["history"]["steps"] if goal else 0
        self._versions = job.driver.versions
        self._obstacle: str | None = None
        """Why a snapshot that is taken now cannot be resumed."""
        self._next_obstacle: str | None = None
        """The same, for those after the next step."""
        self._stopped = False
        self._trains = False
        """Whether a training call has been made since the last step."""
        self._after_step: list[Event] = []
        """The norms that were read between the last step and that call."""
        self._read_late: dict[str, Any] = {}
        """The activations from before the last step that were read since. No checkpoint could make them again."""
        self._read_late_before: dict[str, Any] = dict(goal.facts["history"].get("read_late", {})) if goal else {}
        self._used: set[str] = set()
        """The weights whose gradients an optimizer or the script looks at."""
        self._uncleared: set[str] = set()
        self._accumulates = False
        """Whether a gradient has lasted from one step into the next."""
        self._failure: ConfigError | None = None
        self.has_computed = False
        """Whether a training call has run on the workers."""
        if self.behind:
            self._read_step()

    @property
    def behind(self) -> bool:
        """Whether the script has yet to reach the checkpoint's step, and so the workers have the initial weights."""
        return self._goal is not None

    # Recording

    def give_up(self, reason: str, *, now: bool = False) -> None:
        """Note that the script has learned what the record lacks. A resumed script is past that `now`, or else it has
        the checkpoint's weights in time, until the next step."""
        if self.behind:
            self._refuse(reason)
        self._next_obstacle, self._events = self._next_obstacle or reason, []
        self._obstacle = self._obstacle or (reason if now else None)

    def _record(self, event: Event, nbytes: int = 0) -> None:
        self._events_bytes += nbytes
        if self._file.nbytes + self._events_bytes > self._limit_bytes:
            self.give_up(f"its model's outputs have come to more than {format_bytes(self._limit_bytes)}")
        if not self._next_obstacle:
            self._events.append(event)
            if self._events_bytes > _HELD_BYTES and not self._trains:
                self._write({"more": True})

    def _stop(self) -> None:
        self._obstacle, self._stopped = self._next_obstacle, True
        assert self._obstacle is not None
        self._tell(self._obstacle)

    def call(self, match: Match, run: Callable[[Match], Any]) -> Any:
        if self._stopped:
            return run(match)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in match.call.tensors):
            self.give_up("it needs the gradient of an input of its model")
        self._call_begins(match)
        inputs = [] if self._next_obstacle else list(map(_samples, match.call.tensors))
        if self.behind:
            return self._replay_call(match, self._next("call", inputs, "gives its model other data"))
        try:
            outputs = run(match)
        except BaseException:
            self.give_up("it went on after a call of its model had raised")
            raise
        self._note_computed(match)
        if not self._next_obstacle:
            nbytes = sum(each.nbytes for each in outputs if torch.is_tensor(each) and each.nbytes <= _OUTPUT_BYTES)
            self._record(["call", inputs, list(map(_described, outputs))], nbytes)
            outputs = [self._watched(each) if torch.is_tensor(each) and _too_large(each) else each for each in outputs]
        return outputs

    def _call_begins(self, match: Match) -> None:
        self._check_origin()
        if reason := self._why_not_recorded(match):
            self.give_up(reason)
        if not self.behind:
            self._to_replay.clear()
            if match.guarded.differentiable and self._job.driver.versions != self._versions and self._next_obstacle:
                self._stop()  # A loop without an optimizer has taken a step.

    def _note_computed(self, match: Match) -> None:
        guarded = match.guarded
        self.has_computed |= guarded.differentiable
        if guarded.whole.updates and not (guarded.differentiable or self._trains):
            self._obstacle = self._obstacle or "it changed buffers, in a call without gradients, after its last step"
        self._trains |= guarded.differentiable

    def piece(self, match: Match) -> None:
        if self._stopped:
            return
        self._call_begins(match)
        given = () if self._next_obstacle else (each for each in match.call.tensors if not remote_future(each))
        marks = [min(match.guarded.keys, default=""), *map(_samples, given)]
        if self.behind:
            self._next("piece", marks, "calls other modules, or gives them other data")
            self._trains |= match.guarded.differentiable
        else:
            self._note_computed(match)
            self._record(["piece", marks, None], _EVENT_BYTES)

    def reader(self, label: str, read: Callable[[], T]) -> Callable[[], T]:
        steps = self._steps

        def recorded() -> T:
            if self.behind:
                return self._next("value", label, "reads other activations")
            value = read() if steps >= self._replayed_steps else self._made_before_resuming(label)
            nbytes = size_bytes(each for each in leaves(value) if torch.is_tensor(each))
            if nbytes > _OUTPUT_BYTES and not self._stopped:
                reason = f"it reads an activation of {format_bytes(nbytes)} at {current_place()}"
                self.give_up(f"{reason}, which is too large to record", now=steps != self._steps)
            elif not self._stopped:
                self._record(["value", label, own := map_tensors(torch.clone, value)], nbytes)
                self._read_late |= {label: own} if steps != self._steps else {}
            return value

        return read if self._stopped else recorded

    def _made_before_resuming(self, label: str) -> Any:
        if label not in self._read_late_before:
            raise ConfigError(
                f"The script reads an activation at {current_place()} that is from before the step after which it was "
                "resumed, and that its first run had not read by then. Read it in the step that makes it."
            )
        return self._read_late_before.pop(label)

    def choice(self, label: str, choose: Callable[[], T]) -> T:
        if self.behind:
            return self._next("choice", label, "computes otherwise between its model's pieces")
        self._record(["choice", label, chosen := choose()], _EVENT_BYTES)
        return chosen

    def gradients(self, keys: Collection[str]) -> Collection[str]:
        return set(keys).intersection(self._with_grad)

    def _why_not_recorded(self, match: Match) -> str | None:
        guarded, updates = match.guarded, match.guarded.whole.updates
        if guarded.branches.late or not updates.keys().isdisjoint(guarded.whole.prologue_weights.values()):
            return "its model branches on what it computes"
        if guarded.resident_results:
            return "it generates with a cache"
        if held := next((key for key in updates if Slot(key, "weight") in self._job.weights.copies), None):
            return f"it holds the memory of {held}"
        return None

    def _watched(self, output: torch.Tensor) -> torch.Tensor:
        """An output that is too large to record, as a future that notes whether it is read."""
        steps, size, value = self._steps, format_bytes(output.nbytes), output.detach()

        def read() -> torch.Tensor:
            reason = f"it reads an output of {size} at {current_place()}, which is too large to record"
            self.give_up(reason, now=steps != self._steps)
            return ordinary(value)

        return _Watched.apply(output, Future(self._job.tape, read))

    def reads(self, keys: Collection[str], parts: Sequence[str]) -> None:
        changing = self._job.driver.sources.changing.intersection(keys)
        if not (self.inside or self._stopped) and (changing or "grad" in parts):
            what = "the gradient of " * ("grad" in parts) or "the optimizer's state for " * ("state" in parts)
            self.give_up(f"it reads {what}{min(changing or keys)} at {current_place()}", now="grad" in parts)

    def norms(self, keys: Collection[str], ask: Callable[[], dict[str, float]]) -> dict[str, float]:
        if self._stopped:
            return ask()
        self._used.update(keys := sorted(keys))
        if self.behind or self._to_replay:
            values = self._next("norms", len(keys), "asks for the norms of other gradients")
            norms = dict(zip(keys, values.tolist(), strict=True))
        else:
            norms = ask()
            values = torch.tensor([norms[key] for key in keys], dtype=torch.float64, device="cpu")
        if not self.behind:
            self._record(event := ["norms", len(keys), values], values.nbytes)
            self._after_step += [event] * (not self._trains)
        return norms

    def lets_edit(self, operator: str | None, key: str) -> bool:
        if operator in (None, "zero_"):
            self._uncleared.discard(key)
        elif not (self._trains or self.behind):
            self._obstacle = self._obstacle or "it changed gradients after its last step"
        return not self.behind

    def step(self, entry: StepOptimizer, run: Callable[[], Any]) -> Any:
        if self._stopped:
            return run()
        self._used.update(key for group in entry.optimizer["groups"] for key in group["params"])
        if self.behind:
            changes = self._next("step", _settings(entry), "has another optimizer or learning rate")
            return (lambda: None), changes
        try:
            reports, changes = run()
        except BaseException:
            self.give_up("it went on after an optimizer's step had raised")
            raise
        self._record(["step", _settings(entry), changes])
        return reports, changes

    def step_ended(self) -> None:
        if self._stopped:
            return
        with_grad = self._job.weights.with_grad
        self._accumulates |= self._trains and not self._uncleared.isdisjoint(self._used)
        if self.behind:
            self._finish_replayed_step()
        elif not self._next_obstacle:
            keys = sorted(with_grad)
            self._write({} if keys == self._with_grad else {"with_grad": keys})
            self._with_grad, self._step_ends_at = keys, self._file.nbytes
        if self._next_obstacle:
            return self._stop()
        self._steps += 1
        self._after_step, self._read_late, self._uncleared = [], {}, set(with_grad)
        self._trains, self._obstacle, self._versions = False, None, self._job.driver.versions

    def _write(self, facts: dict[str, Any]) -> None:
        try:
            self._file.append({"events": self._events} | facts)
        except Exception as error:  # A full disk, or the error of a call that the script has caught.
            self.give_up(f"its step could not be recorded ({str(error).partition(chr(10))[0]})")
        self._events, self._events_bytes = [], 0

    def facts(self, folder: Path, *, buffers_changed: bool) -> dict[str, Any]:
        job, obstacle = self._job, self._obstacle
        if job.driver.versions != self._versions:
            obstacle = obstacle or self._next_obstacle or "it wrote to its model after its last step"
        if buffers_changed or (self._trains and self._accumulates):
            obstacle = obstacle or "it was stopped within a step, which had changed what the last one left"
        if self.behind or not job.checkpointer.steps:  # There is nothing to resume, and the script can start over.
            record: dict[str, Any] = {"steps": 0}
        elif obstacle:
            record = {"obstacle": obstacle}
        else:
            record = {"file": self._file.copy_to(folder), "bytes": self._step_ends_at, "steps": self._steps}
            record |= {"origin": self._origin, "after_step": self._after_step, "within_step": self._trains}
            record |= {"read_late": self._read_late}
        return {"history": {"version": VERSION} | self._script_facts() | record}

    def _check_origin(self) -> None:
        if self._origin is None:
            assert self._job.driver.last_snapshot is not None
            self._origin = _origin(self._job.driver.last_snapshot)
            if self._goal is not None and self._origin != self._goal.facts["history"]["origin"]:
                self._refuse("it starts from other weights")

    # Replaying

    def _refuse(self, reason: str) -> NoReturn:
        if self._failure is None:
            where = f"the job in {self._goal.folder}" if self._goal else "its first run"
            self._failure = ConfigError(
                f"The script does not repeat {where}: before step {self._steps + 1}, {reason}. Nothing was trained. "
                "Undo any change to the script or its arguments, and seed its data. Or start it at its beginning with "
                "`--from-weights` and that folder, and another for `--checkpoint`."
            )
        raise self._failure

    def _next(self, kind: str, marks: Any, otherwise: str) -> Any:
        if self._failure:
            raise self._failure
        if self._more and not self._to_replay:
            self._read_step()
        if not self._to_replay or self._to_replay[0][0] != kind:
            self._refuse("it calls its model, reads norms and steps in another order")
        if not _alike(self._to_replay[0][1], marks):
            self._refuse(f"it {otherwise}")
        return self._to_replay.popleft()[2]

    def _read_step(self) -> None:
        step = self._file.read()
        self._to_replay, self._more = deque(step["events"]), "more" in step
        self._with_grad = step.get("with_grad", self._with_grad)

    def _replay_call(self, match: Match, recorded: list[Any]) -> list[Any]:
        guarded, weights = match.guarded, self._job.weights
        if guarded.branches.by_chance:  # The call takes the same random numbers as one that runs.
            draw(guarded.branches)
        call_settings(guarded.number, guarded.whole, (), ())
        self._trains |= guarded.differentiable
        outputs, tensors = list(recorded), {i: each for i, each in enumerate(recorded) if isinstance(each, dict)}
        for index, about in tensors.items():
            like = torch.empty(about["shape"], dtype=about["dtype"], device="meta")
            unread = Future(self._job.tape, lambda: self._refuse("it reads an output that was too large to record"))
            outputs[index] = about["value"] if "value" in about else FutureTensor.of(like, unread, torch.device("cpu"))
        if places := [index for index, about in tensors.items() if about["grad"]]:
            anchor, keys = torch.zeros((), device="cpu", requires_grad=True), set(guarded.trainable)

            def commit(_: torch.Tensor) -> None:
                if not self.behind:
                    self._refuse("it runs the backward of a call from before a step")
                with weights.changing(grads=keys):
                    weights.with_grad.update(self.gradients(keys))

            anchor.register_post_accumulate_grad_hook(commit)
            for index, output in zip(places, _Recorded.apply(anchor, [outputs[i] for i in places]), strict=True):
                outputs[index] = output
        return outputs

    def _finish_replayed_step(self) -> None:
        assert self._goal is not None
        if self._more and not self._to_replay:
            self._read_step()
        if self._failure or self._to_replay:
            self._refuse("it steps earlier")
        if self._steps + 1 < self._replayed_steps:
            return self._read_step()
        job, goal, facts = self._job, self._goal, self._goal.facts["history"]
        job.driver.pieces.close()  # None of their steps has run, and none may run on the new weights.
        # What is on the driver has been through the same steps again, and the script has made its own settings.
        keys = [key for key in job.weights.tensors if key not in goal.sources]
        with self.own_reads(), job.weights.changing(weights=keys):
            job.driver.write({key: goal.held(key) | ({"grad": None} if facts["within_step"] else {}) for key in keys})
            for optimizer, _ in job.optimizers:
                job.optimizers.states.follow_workers(optimizer)
        job.driver.values_changed()
        job.checkpointer.note_loaded(goal)
        self._goal, self._to_replay = None, deque(facts["after_step"])
