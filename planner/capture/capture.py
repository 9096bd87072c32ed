"""From a call of a model to a checked chain that can be cut and micro-batched."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

import torch

from planner.capture import tree
from planner.capture.branches import trace_branches
from planner.capture.call import ModuleCall
from planner.capture.check import Checker, ComputesOtherwise, refuse_lasting_state
from planner.capture.cuts import Chain
from planner.capture.divide import (
    Division,
    RowsCounted,
    RowsMove,
    SamplesDepend,
    WeightsDepend,
    batch_candidates,
    divide,
)
from planner.capture.effects import WritesState, kept_buffer
from planner.capture.export import export, refuse_hooks, refuse_unknown_torch
from planner.capture.mistakes import checking_the_batch, raising_as_plain
from planner.capture.on_host import libraries_see_the_gpu
from planner.capture.padding import with_zeros_for_padding, zeros_for_padding
from planner.capture.precision import precision_of_a_capture
from planner.capture.sample import SAMPLE_ROWS, saving_within_memory, shortened
from planner.capture.trace import Trace
from planner.errors import CaptureError
from planner.program.collector import few_collections
from planner.program.integrations.bitsandbytes import settled_layers
from planner.program.operators import normalises_over_batch

WHOLE = -1
"""The micro-batch size of a call that will never be split."""
NOTHING_RUNS = "this is an estimate"
"""The reason not to compare a capture that needs no check at all."""


@dataclass(frozen=True)
class Captured:
    """A model's call as a chain that can be cut, with what the capture found out."""

    chain: Chain
    symbols: dict[str, int]
    """The sizes of the batch that was captured."""
    device: torch.device
    """Where the script has the model."""
    notes: tuple[str, ...]
    """What the user should be told once."""


def capture(
    call: ModuleCall, *, microbatch_size: int | None = None, skip: str | None = None, gpu: torch.device | None = None
) -> Captured:
    """Trace and check a call, under the current grad mode. `skip` is a reason not to compare it.

    `gpu` is where the script has a model that is on the host only for this.
    """
    call = replace(call, forward=with_zeros_for_padding(call.forward))
    precision = precision_of_a_capture(call.device, call.autocast, gpu)
    with (
        few_collections(),
        precision,
        call.reads.recording(call.model),
        settled_layers(call.model),
        zeros_for_padding("thread"),
    ):
        try:
            return _capture(call, microbatch_size, skip)
        except ComputesOtherwise:
            if gpu is None:
                raise
        with libraries_see_the_gpu():  # Their portable ways, which every worker could run, gave something else.
            return _capture(call, microbatch_size, skip)


def _capture(call: ModuleCall, microbatch_size: int | None, skip: str | None) -> Captured:
    refuse_unknown_torch()
    refuse_hooks(call.model)
    with raising_as_plain(call):
        trace = call.traced or _trace(call)
    symbols = trace.interface.bind([tensor.shape for tensor in call.tensors])
    assert symbols is not None, "a trace is valid for its own example"
    with checking_the_batch(call, trace, symbols):
        return _divided(call, trace, symbols, microbatch_size, skip)


def _divided(
    call: ModuleCall, trace: Trace, symbols: dict[str, int], microbatch_size: int | None, skip: str | None
) -> Captured:
    if microbatch_size == WHOLE:
        return _checked(call, trace, divide(trace, (), symbols), symbols, skip)
    obstacle: tuple[SamplesDepend, int] | None = None
    candidates = list(batch_candidates(trace, symbols))
    moved = functools.cache(lambda: _moving_rows(trace, [members for _, members in candidates], symbols))
    for dim, batch_symbols in candidates:
        try:
            division = divide(trace, batch_symbols, symbols)
            if not (division.doubtful and moved()):
                return _checked(call, trace, division, symbols, skip)
        except RowsMove:
            break
        except SamplesDepend as error:
            if dim == 0 and isinstance(error, WeightsDepend) and (microbatch_size or 0) < symbols[batch_symbols[0]]:
                _leave_to_the_driver(call, trace, error)
            obstacle = obstacle or ((error, symbols[batch_symbols[0]]) if dim == 0 else None)
        if obstacle and (microbatch_size or 0) >= obstacle[1]:
            break
    if reason := moved():
        whole = _checked(call, trace, divide(trace, (), symbols), symbols, skip)
        note = (
            f"{reason}. The batch runs whole, so the stages cannot overlap. To have micro-batches, do that step in the "
            "training loop, or address each row's own elements along another dimension."
        )
        return replace(whole, notes=(*whole.notes, note))
    leading = [tensor.shape[0] for tensor in call.tensors if tensor.dim()] or [1]
    rows = leading[0] if obstacle else min(leading)
    if obstacle and rows > 1 and (microbatch_size or 0) < obstacle[1]:
        raise CaptureError(
            f"The batch cannot be cut into micro-batches: {obstacle[0]}. Do that step in the training loop, before "
            f"the model or on its outputs, or pass `microbatch_size={obstacle[1]}` to keep the batch whole."
        )
    whole = _checked(call, trace, divide(trace, (), symbols), symbols, skip)
    if obstacle or rows <= 1 or (microbatch_size or 0) >= rows:
        return whole
    note = (
        f"The model's code fixes the batch size at {rows}, as a loop over the samples or `int(x.size(0))` does. The "
        "batch runs whole, so the stages cannot overlap."
    )
    return replace(whole, notes=(*whole.notes, note))


def _leave_to_the_driver(call: ModuleCall, trace: Trace, error: WeightsDepend) -> None:
    """Raise `WritesState` if the driver could keep the buffers that need the whole batch."""
    found = [kept_buffer(call.model, call.weights[key], trace.outside) for key in error.written]
    if call.derived_value and found and all(found):
        raise WritesState(f"The batch cannot be cut into micro-batches: {error}.", list(filter(None, found)))


def _moving_rows(trace: Trace, candidates: Iterable[tuple[str, ...]], symbols: dict[str, int]) -> str | None:
    """Words for the first operator that rules out a candidate for the batch dimension by moving rows."""
    for number, batch_symbols in enumerate(candidates):
        try:
            divide(trace, batch_symbols, symbols)
        except RowsMove as error:
            if not (number and isinstance(error, RowsCounted)):
                return str(error)
        except SamplesDepend:
            continue
    return None


def _trace(call: ModuleCall) -> Trace:
    trace = trace_branches(call, symbolic_len=False)
    leading = [(trace.values[name].shape or (1,))[0] for name in trace.interface.inputs]
    del leading[len(leading) - len(tree.paths((call.shape.items or ())[-1][1])) :]  # What is kept is no batch.
    if any(not isinstance(size, str) and size != 1 for size in leading):
        with contextlib.suppress(CaptureError):
            return trace_branches(call, symbolic_len=True)
    return trace


def _checked(call: ModuleCall, trace: Trace, division: Division, symbols: dict[str, int], skip: str | None) -> Captured:
    batch_symbols = division.program.interface.batch_symbols
    norms = [node for node in division.body if normalises_over_batch(node)] if batch_symbols else []
    one_row = division.program.interface.with_rows(symbols, 1)
    # Statistics over one value for each channel are meaningless, and torch refuses to compute them.
    least_rows = 1 + any(prod(trace.values[node.reads[0]].size(one_row)[2:]) == 1 for node in norms)
    chain = Chain(division, symbols)
    if skip is None:
        sample, sizes = shortened(call, chain, symbols)
        with saving_within_memory(sample, chain, sizes):
            least_rows = max(least_rows, _compare(sample, chain, sizes))
    elif skip != NOTHING_RUNS:
        _check_structure(call, trace)
    if least_rows > 1:
        interface = division.program.interface.model_copy(update={"least_rows": least_rows})
        chain.division = replace(division, program=division.program.model_copy(update={"interface": interface}))

    notes = []
    if skip is not None:
        notes.append(
            f"The captured model was not compared with the plain one, since {skip}. Hooks, custom backward functions, "
            "branches, counters and reductions over the batch were checked; its outputs and gradients were not."
        )
    return Captured(chain, symbols, call.device, tuple(notes))


def _check_structure(call: ModuleCall, trace: Trace) -> None:
    """Trace the forward twice in one go, to see whether the second run still changes anything."""

    def twice(*args: object, **kwargs: object) -> object:
        output = call.forward(*args, **kwargs)
        refuse_lasting_state(call, trace, lambda: call.forward(*args, **kwargs))
        return output

    export(replace(call, forward=twice), trace.branches.answers * 2)


def _compare(call: ModuleCall, chain: Chain, symbols: dict[str, int]) -> int:
    """Check the chain against the model, and return the fewest rows that a micro-batch may have."""
    interface = chain.division.program.interface
    rows = interface.rows(symbols)
    for count in (*(count for count in SAMPLE_ROWS if count < rows and interface.admits(symbols, count)), rows):
        try:
            checker = Checker(call, chain, symbols, count, call.device)
            if checker.values is None:
                continue
            plain = checker.plain()
            break
        except (RuntimeError, IndexError, ValueError):  # The rows refer to others, or the batch itself is at fault.
            if count == rows:
                raise
    to_single_rows = count > 1 and interface.admits(symbols, 1) and interface.admits(symbols, count - 1)
    if to_single_rows and checker.agrees_when_split(plain, [count - 1, 1]):
        return 1
    checker.compare_with(plain)
    del plain
    if count == 1:
        return 1
    if to_single_rows:
        with contextlib.suppress(SamplesDepend) if rows >= 4 else contextlib.nullcontext():
            checker.compare_split([count - 1, 1])
            return 1
    least = next((n for n in range(2, rows // 2 + 1) if interface.admits(symbols, n)), None)
    if least is None:
        guard = interface.broken_guard(interface.with_rows(symbols, max(rows // 2, 1)))
        raise SamplesDepend(f"the code at {guard.source if guard else 'some place'} depends on the batch size")
    for count in (2 * least, rows):
        checker = Checker(call, chain, symbols, count, call.device)
        if interface.admits(symbols, count) and checker.values is not None:
            break
    checker.compare_split([least, count - least])
    return least
