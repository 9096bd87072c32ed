"""Tells a call that plain PyTorch refuses too, such as one with wrong shapes, from one that only cannot be traced."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import torch

from planner.capture import tree
from planner.capture.call import ModuleCall, untouched
from planner.capture.effects import Effects, lent, tracked
from planner.capture.export import ExportFailed
from planner.capture.indices import IndexCheck
from planner.capture.instructions import has_handler
from planner.capture.source import user_line
from planner.capture.trace import Trace
from planner.program.error_classes import also, class_name

_BUFFERS, _STORES = "_planner_buffers", "_planner_stores"


def _line(error: BaseException) -> str:
    return user_line(traceback.extract_tb(error.__traceback__))


def _changed_buffers(model: torch.nn.Module, before: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    alike = [(key, now) for key, now in model.named_buffers() if key in before and now.shape == before[key].shape]
    return {key: now.clone() for key, now in alike if not torch.equal(now, before[key])}


def _plain_error(call: ModuleCall, failure: Exception) -> Exception | None:
    """What the plain model raises. The `failure` is then told what the model had written to its buffers."""
    raised = None
    with untouched(call) as state, torch.no_grad(), state.writes() as written:
        before = {key: buffer.clone() for key, buffer in call.model.named_buffers()}
        args, kwargs, values = arguments = tree.unflatten(call.shape, [each.detach().clone() for each in call.tensors])
        with tracked(tree.containers(arguments)) as in_arguments:
            try:
                with lent(call.kept, values):
                    call.forward(*args, **kwargs)
            except Exception as error:
                raised, vars(failure)[_BUFFERS] = error, _changed_buffers(call.model, before)
    if raised and (written or in_arguments or call.kept):
        vars(failure)[_STORES] = True
    return raised


@contextlib.contextmanager
def storing(trace: Trace) -> Iterator[None]:
    """Surround the check of a call's batch. If its forward stores or catches, the error says so."""
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as failure:
        vars(failure)[_STORES] = stores_state(trace) or catches(trace)
        raise


def stores_state(trace: Trace) -> bool:
    """Whether a forward writes to attributes, containers, globals or its arguments."""
    return trace.output_shape.cls is Effects and bool(tree.unflatten(trace.output_shape, trace.outputs).changes)


def catches(trace: Trace) -> bool:
    """Whether a forward's own code may catch an error of its operators, which its capture cannot."""
    return any(map(has_handler, trace.instructions))


def have_repeated(failure: Exception) -> None:
    """Note on the error of a call that has left no trace that its forward stores Python state, or catches."""
    vars(failure)[_STORES] = True


def must_be_repeated(failure: Exception) -> bool:
    """Whether only a plain run can tell what the forward would have stored before it raised this."""
    return vars(failure).pop(_STORES, False)


def take_buffers(failure: Exception) -> dict[str, torch.Tensor]:
    """The buffers, such as BatchNorm's statistics, that plain PyTorch would have changed before it raised this."""
    return vars(failure).pop(_BUFFERS, {})


@contextlib.contextmanager
def raising_as_plain(call: ModuleCall) -> Iterator[None]:
    """Where the plain model fails at the same line as its trace, give the `CaptureError` that error's class too."""
    try:
        yield
    except ExportFailed as failure:
        # Export's own errors have classes of their own, and are not worth a run of the model.
        if (cause := failure.__cause__) and type(cause).__module__ == "builtins" and call.guesses.weights_at_hand:
            if (error := _plain_error(call, failure)) and _line(error) == _line(cause):
                failure.args = (f"{failure}\nThe plain model raises here too: {type(error).__name__}: {error}",)
                also(failure, class_name(error))
            else:
                take_buffers(failure)
        raise


@contextlib.contextmanager
def checking_the_batch(call: ModuleCall, trace: Trace, symbols: dict[str, int]) -> Iterator[None]:
    """Surround the checks of a trace. If it writes to buffers or stores, and the batch is at fault, the error says."""
    writes = stores_state(trace) or any(trace.values[name].storages & trace.written for name in trace.weights)
    try:
        if (writes := writes and call.guesses.weights_at_hand) and not trace.branches.late:
            inputs = dict(zip(trace.interface.inputs, call.tensors, strict=True))
            IndexCheck(trace, symbols).run(inputs, symbols, call.weights.__getitem__)
        yield
    except (RuntimeError, IndexError, ValueError) as failure:
        if writes:
            _plain_error(call, failure)
        if catches(trace) or stores_state(trace):
            have_repeated(failure)
        raise
