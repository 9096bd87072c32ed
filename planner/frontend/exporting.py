"""Gives torch's exporters an ordinary model: `torch.jit.trace` and `script`, `torch.export`, and ONNX through those.

They read weights behind the back of a tensor's class, and take a module's `forward` for a function of its class.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from planner import patches
from planner.capture.source import current_line
from planner.errors import CaptureError
from planner.frontend.job import JobState
from planner.frontend.moves import really_move_to_gpus
from planner.frontend.stand_ins import plain_forwards
from planner.program.torch_internals import around_exporters, around_script_saves, in_graph

_JOBS: weakref.WeakSet[JobState] = weakref.WeakSet()


class _ThreadState(threading.local):
    """Whether a thread is in an exporter."""

    exports = False


_place = _ThreadState()


def is_exporting() -> bool:
    """Whether the script has called an exporter, so that no call of a module is the script's own."""
    return _place.exports


@patches.Shared
def following_exporters() -> Iterator[AbstractContextManager[Any]]:
    """The patches on the exporters."""
    yield around_exporters(_export, "An exporter needs the model's weights, and its own forward.")
    yield around_script_saves(_save, "TorchScript shares the model's tensors, and would write their placeholders.")


def allow_exports(job: JobState) -> None:
    """Have a job's model be an ordinary one while it is exported. Its next call sends the weights again."""
    _JOBS.add(job)
    job.weights.patches.enter_context(following_exporters())
    job.weights.patches.callback(_JOBS.discard, job)


def refuse_tracing() -> None:
    """Raise if TorchScript traces the call that is about to go to the workers. It would record a constant."""
    if torch.jit.is_tracing():
        raise CaptureError(
            f"{current_line()}\nis being traced, and calls a model whose weights are on the workers. Give "
            "`torch.jit.trace` the model itself, or a module that has it as an attribute, and not a function."
        )


def _export(run: Callable[[], Any], module: Any) -> Any:
    if _place.exports or not isinstance(module, nn.Module) or type(module).__module__.startswith("planner."):
        return run()
    own = set(map(id, module.modules()))
    with ExitStack() as stack:
        for job in list(_JOBS):
            if not own.isdisjoint(map(id, job.model.modules())):
                stack.enter_context(_ordinary(job, module))
        _place.exports = True
        stack.callback(setattr, _place, "exports", False)
        return run()


def _save(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for job in list(_JOBS):
            stack.enter_context(job.driver.lock)
            # A frozen module has the weights as constants, so only their count of holders shows them.
            if not _is_in_a_call(job) and any(map(in_graph, job.weights.tensors.values())):
                job.weights.release_all()
        return plain(*args, **kwargs)


def _is_in_a_call(job: JobState) -> bool:
    return job.capturing or job.last_resort.busy or job.driver.replanner.called_at_s == math.inf


@contextmanager
def _ordinary(job: JobState, exported: nn.Module) -> Iterator[None]:
    with job.driver.lock, ExitStack() as stack:
        if not _is_in_a_call(job):  # Otherwise it is the model's own forward that exports a part.
            job.weights.release_all()
            really_move_to_gpus(exported)
            stack.enter_context(plain_forwards(job.model))
            job.last_resort.busy = True  # A library's wrapper may hide a stand-in.
            stack.callback(setattr, job.last_resort, "busy", False)
        yield
