"""Tells a call that plain PyTorch refuses too, such as one with wrong shapes, from one that only cannot be traced."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import torch

from planner.capture.call import ModuleCall, untouched, weights_of
from planner.capture.export import ExportFailed
from planner.capture.indices import IndexCheck
from planner.capture.source import user_line
from planner.capture.trace import Trace
from planner.program.error_classes import also, class_name

_BUFFERS = "_planner_buffers"


def _line(error: BaseException) -> str:
    return user_line(traceback.extract_tb(error.__traceback__))


def _changed_buffers(model: torch.nn.Module, before: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    alike = [(key, now) for key, now in model.named_buffers() if key in before and now.shape == before[key].shape]
    return {key: now.clone() for key, now in alike if not torch.equal(now, before[key])}


def _plain_error(call: ModuleCall, failure: Exception) -> Exception | None:
    """What the plain model raises. The `failure` is then told what the model had written to its buffers."""
    with untouched(call), torch.no_grad():
        before = {key: buffer.clone() for key, buffer in call.model.named_buffers()}
        try:
            call.run([tensor.detach().clone() for tensor in call.tensors])
        except Exception as error:
            vars(failure)[_BUFFERS] = _changed_buffers(call.model, before)
            return error
    return None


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
    """Surround the checks of a trace. If it writes to buffers and the batch is at fault, the error has those."""
    writes = any(trace.values[name].storages & trace.written for name in trace.weights)
    try:
        if (writes := writes and call.guesses.weights_at_hand) and not trace.branches.late:
            inputs = dict(zip(trace.interface.inputs, call.tensors, strict=True))
            IndexCheck(trace, symbols).run(inputs, symbols, weights_of(call.model).__getitem__)
        yield
    except (RuntimeError, IndexError, ValueError) as failure:
        if writes:
            _plain_error(call, failure)
        raise
