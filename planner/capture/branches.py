"""Traces a forward that branches on the values of tensors.

Each branch is captured as taken, with its condition. The driver checks those that follow from the inputs, and draws
those that follow from chance. The others are outputs, and so are checked after the call.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from planner.capture.call import ModuleCall, untouched
from planner.capture.convert import convert
from planner.capture.divide import differentiable_values, early_values
from planner.capture.export import ExportFailed, export
from planner.capture.functions.probe import with_habits
from planner.capture.observer import CHOOSE, tested_by
from planner.capture.source import user_line
from planner.capture.trace import Branches, Trace
from planner.errors import CaptureError
from planner.program.graph import Graph
from planner.program.interpret import Interpreter, autocast
from planner.program.operators import base_name
from planner.program.sizes import evaluate

_MAX_ATTEMPTS = 24
_CPU = torch.device("cpu")
_VALIDATION = torch.distributions.distribution.__file__
_Way = list[tuple[bool, str]]
"""The answer at each `if` on a tensor, and its line."""


def trace_branches(call: ModuleCall, *, symbolic_len: bool) -> Trace:
    """Guess the outcome of each `if` on a tensor, then see whether the batch bears the guesses out."""
    answers, settled = list(call.guesses.answers), call.guesses.settled
    verdicts: dict[str, object] = {}
    failure, lines = None, [""]
    plain_way = functools.cache(lambda: _plain_way(call))
    for _ in range(_MAX_ATTEMPTS):
        try:
            exported = export(call, answers, symbolic_len=symbolic_len)
        except ExportFailed as error:  # Perhaps in a branch that the batch does not take.
            taken, lines = [answer for answer, _ in error.branches], [line for _, line in error.branches]
            if len(taken) == settled > 0 and _raised_on_purpose(error.__cause__):
                raise error.__cause__ from None  # type: ignore[misc]
            if len(taken) > settled and (way := plain_way()) is not None:
                if (borne_out := _along(way, error.branches, settled)) == taken:
                    raise
                if borne_out is not None:
                    answers = borne_out
                    continue
            failure = failure or (error, taken)
            if (answers := _next_way(taken, failure[1], settled)) == []:
                # The first failure is the likeliest cause: later ones follow guesses made to avoid it.
                raise failure[0] from failure[0].__cause__
            continue
        trace = replace(
            convert(exported, call), verdicts=verdicts, instructions=exported.instructions, handovers=exported.handovers
        )
        names, lines = list(trace.conditions), [line for _, line in exported.branches]
        with untouched(call) if exported.functions or names else contextlib.nullcontext():  # Nodes may run Python.
            if exported.functions:
                trace = with_habits(trace, differentiable_values(trace), _symbols(call, trace))
            trace = _sorted_out(trace, lines)
            taken, answers = list(trace.branches.answers), _outcomes(call, trace, names, settled)
        if answers == taken:
            return trace
        settled, failure = 1 + next(i for i, answer in enumerate(answers) if answer != taken[i]), None
    raise CaptureError(f"The model branches on values in too many ways to be captured, last at {lines[-1]}. {CHOOSE}")


class _Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.way: _Way = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tested_by(getattr(func, "__name__", ""), args) is not None:
            self.way.append((bool(result), user_line(traceback.extract_stack())))
        return result


def _plain_way(call: ModuleCall) -> _Way | None:
    """The way that the plain model takes, if it can be run here."""
    if call.guesses.weights_at_hand:
        with contextlib.suppress(Exception), untouched(call), torch.no_grad(), _Recording() as recording:
            call.run([tensor.detach().clone() for tensor in call.tensors])
            return recording.way
    return None


def _along(way: _Way, guessed: _Way, settled: int) -> list[bool] | None:
    """The guesses, put right from the first that the plain way does not bear out. None if that never came to one."""
    taken, remaining = [answer for answer, _ in guessed], iter(way)
    for index, (answer, line) in enumerate(guessed):
        if (true := next((each for each, own in remaining if own == line), None)) is None:
            return None
        if true != answer:
            return [*taken[:index], true, *(each for each, _ in remaining)] if index >= settled else None
    return taken


def _next_way(taken: Sequence[bool], first: Sequence[bool], settled: int) -> list[bool]:
    """Turn the last guess that has not been turned since the `first` failure."""
    for index in reversed(range(settled, len(taken))):
        if taken[index] == (first[index] if index < len(first) else False):
            return [*taken[:index], not taken[index]]
    return []


def _raised_on_purpose(error: BaseException | None) -> bool:
    """Whether the model's own code or a distribution has raised, as a check does."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    own = bool(frames) and (user_line(frames) == user_line(frames[-1:]) or frames[-1].filename == _VALIDATION)
    return own and (isinstance(error, AssertionError) or "raise " in (frames[-1].line or ""))


def _symbols(call: ModuleCall, trace: Trace) -> dict[str, int]:
    return trace.interface.bind([tensor.shape for tensor in call.tensors]) or {}


def _sorted_out(trace: Trace, lines: Sequence[str]) -> Trace:
    """Leave the conditions that follow from the inputs where they are, and give the others their places."""
    if not (names := list(trace.conditions)):
        return trace
    early = early_values(trace, frozenset()) - differentiable_values(trace)
    needs = {name: trace.ancestors([name]) for name in names}
    others = [name for name in names if not needs[name] <= early]
    free = [name for name in others if needs[name] <= trace.by_name.keys()]
    writers = [writer for name in (*trace.outputs, *trace.weights) for writer in trace.writers(name)]
    used = trace.ancestors([*trace.outputs, *writers, *(name for name in others if name not in free)])
    chance = [name for name in free if all(trace.by_name[each].draw is None for each in needs[name] & used)]
    late = [name for name in others if name not in chance]
    if all(_never(trace, name) and not trace.conditions[name] for name in chance):
        chance = []
    branches = Branches(
        tuple(trace.conditions.values()),
        tuple(lines),
        tuple(map(names.index, late)),
        Graph(nodes=trace.ordered(trace.ancestors(chance)), outputs=tuple(chance)),
        tuple(map(names.index, chance)),
    )
    conditions = {name: taken for name, taken in trace.conditions.items() if name not in others}
    return replace(trace, conditions=conditions, outputs=(*trace.outputs, *late), branches=branches)


def _never(trace: Trace, condition: str) -> bool:
    """Whether a condition is `torch.rand([]) < 0`: LayerDrop that is switched off."""
    test = trace.by_name.get(trace.by_name[condition].reads[0])
    if test is None or base_name(test) != "lt" or test.args[1] != 0:
        return False
    return test.reads[0] in trace.by_name and base_name(trace.by_name[test.reads[0]]) == "rand"


def draw(branches: Branches) -> dict[int, bool]:
    """Decide the branches of chance, with the draws that the model itself would take from the CPU's generator."""
    values = Interpreter(branches.drawn, _CPU).run({}).values()
    return dict(zip(branches.by_chance, map(bool, values), strict=True))


def _outcomes(call: ModuleCall, trace: Trace, names: Sequence[str], settled: int) -> list[bool]:
    """The outcome of each branch: true up to the first that differs from the trace's, and a guess after that."""
    branches = trace.branches
    with torch.random.fork_rng(devices=()):
        found = draw(branches)
    known = [*map(names.index, trace.conditions), *(branches.late if call.guesses.weights_at_hand else ())]
    wanted = sorted(index for index in known if index >= settled)
    try:
        found |= _evaluate(call, trace, {index: names[index] for index in wanted})
    except Exception:  # What follows a wrong guess may not even run.
        for index in wanted:
            if any(found[earlier] != branches.answers[earlier] for earlier in found if earlier < index):
                break
            found |= _evaluate(call, trace, {index: names[index]})
    return [found.get(index, answer) for index, answer in enumerate(branches.answers)]


def _evaluate(call: ModuleCall, trace: Trace, conditions: dict[int, str]) -> dict[int, bool]:
    if not conditions:
        return {}
    symbols, weights = _symbols(call, trace), call.weights
    known = {**trace.constants, **dict(zip(trace.interface.inputs, call.tensors, strict=True))}
    known |= {name: evaluate(size, symbols) for name, size in trace.sizes.items()}
    known |= {name: weights[key] for name, key in trace.weights.items()}
    known |= {name: known[name].clone() for name in trace.weights if trace.values[name].storages & trace.written}
    graph = Graph(nodes=trace.ordered(trace.ancestors(conditions.values())), outputs=tuple(conditions.values()))
    with torch.random.fork_rng(devices=()), torch.no_grad(), autocast(call.device, call.autocast):
        values = Interpreter(graph, call.device).run(known)
    return {index: bool(values[name]) for index, name in conditions.items()}


class _Steering(TorchFunctionMode):
    def __init__(self, branches: Branches, tested: list[torch.Tensor]) -> None:
        super().__init__()
        self._branches, self._tested, self._index = branches, tested, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        index, condition = self._index, tested_by(getattr(func, "__name__", ""), args)
        if condition is None or self._branches.lines[index : index + 1] != (user_line(traceback.extract_stack()),):
            return func(*args, **(kwargs or {}))
        self._index += 1
        if index in self._branches.late:
            self._tested.append(condition.clone())
        return self._branches.answers[index]


def steered(branches: Branches, tested: list[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """A context in which the plain model takes a trace's way, whatever its rows. `tested` gets the late conditions."""
    return _Steering(branches, tested) if branches.late or branches.by_chance else contextlib.nullcontext()
