"""Tells a call that plain PyTorch refuses too, such as one with wrong shapes, from one that only cannot be traced."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import torch

from planner.capture.call import ModuleCall, untouched
from planner.capture.export import ExportFailed
from planner.capture.source import user_line
from planner.program.error_classes import also, class_name


def _line(error: BaseException) -> str:
    return user_line(traceback.extract_tb(error.__traceback__))


def _changed_buffers(model: torch.nn.Module, before: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    alike = [(key, now) for key, now in model.named_buffers() if key in before and now.shape == before[key].shape]
    return {key: now.clone() for key, now in alike if not torch.equal(now, before[key])}


@contextlib.contextmanager
def raising_as_plain(call: ModuleCall) -> Iterator[None]:
    """Where the plain model fails at the same line as its trace, give the `CaptureError` that error's class too."""
    try:
        yield
    except ExportFailed as failure:
        # Export's own errors have classes of their own, and are not worth a run of the model.
        if (cause := failure.__cause__) and type(cause).__module__ == "builtins" and call.guesses.weights_at_hand:
            with untouched(call), torch.no_grad():
                before = {key: buffer.clone() for key, buffer in call.model.named_buffers()}
                try:
                    call.run([tensor.detach().clone() for tensor in call.tensors])
                except Exception as error:
                    if _line(error) == _line(cause):
                        failure.args = (f"{failure}\nThe plain model raises here too: {type(error).__name__}: {error}",)
                        also(failure, class_name(error))
                        failure.buffers = _changed_buffers(call.model, before)
        raise
