"""Profiling a model without training it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from planner.capture.call import call_of, weights_of
from planner.capture.capture import NOTHING_RUNS
from planner.driver.command_queue import CommandQueue
from planner.driver.joining import start_early
from planner.driver.session import Session
from planner.errors import warn
from planner.frontend.capture_place import capture_off_the_gpu
from planner.frontend.guarded_graph import GuardedGraph
from planner.frontend.integrations import hub_kernels
from planner.frontend.integrations.accelerate import undispatch
from planner.frontend.meta import hollow
from planner.frontend.moves import BatchMover, off_the_gpu
from planner.frontend.optimizers.adoption import find_optimizers, planned_for
from planner.frontend.solving import default_cluster, measure_target, target_of
from planner.frontend.tensors.hooks import muted
from planner.frontend.tensors.usable import refuse_foreign_tensors
from planner.profiling.profiler import ProfileTarget, measure_cluster
from planner.profiling.timing import Progress
from planner.program.optimizers import Description
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.profile import Profile

ClusterLike = Cluster | Mapping[str, Any] | str | os.PathLike[str] | None


def capture_example(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    trains: bool,
    microbatch_size: int | None = None,
    forward: Callable[..., Any] | None = None,
    skip: str | None = None,
) -> tuple[GuardedGraph, Callable[[str], torch.Tensor]]:
    """One capture, and a reader of the model's buffers. The model may be on the meta device."""
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    hub_kernels.undo_swaps(model)
    undispatch(model)
    with hollow(model) as without_values, torch.set_grad_enabled(trains):
        tensors = weights_of(model)
        refuse_foreign_tensors(tensors, None)
        skip = skip or ("it is on the meta device" if without_values else None)
        call = call_of(model, forward or model.forward, args, dict(kwargs or {}), BatchMover(model).inward)
        captured = capture_off_the_gpu(call, microbatch_size=microbatch_size, skip=skip)
        return GuardedGraph(0, call, captured, tensors.__getitem__), tensors.__getitem__


def _planned_for(optimizer: Any) -> Description | None:
    return None if optimizer is None else planned_for(find_optimizers(optimizer), None)


def profile(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    cluster: ClusterLike = None,
    *,
    optimizer: Any = None,
    name: str | None = None,
    refresh: bool = False,
    microbatch_size: int | None = None,
    progress: Progress | None = None,
    calls_per_step: int | None = None,
    chunk_loss: bool | None = None,
    split: bool | None = None,
    offload: bool | None = None,
) -> Profile:
    """Measure `model(*args, **kwargs)` layer by layer on each kind of device, and every link.

    With an optimizer the profile is for training, and with none for inference. The model is left as it was.
    `calls_per_step` such calls make one optimizer step. `chunk_loss`, `split` and `offload` are measured where they
    might help; True measures one in any case, and False never.
    """
    levers = {"chunk_loss": chunk_loss, "split": split, "offload": offload}
    options = Options.of(microbatch_size=microbatch_size, calls_per_step=calls_per_step, **levers)
    microbatch_size = options.microbatch_size
    machines = default_cluster() if cluster is None else Cluster.load(cluster)
    stepping = _planned_for(optimizer)
    with start_early(machines), muted(model.parameters()):
        guarded, read = capture_example(
            model, args, kwargs, trains=optimizer is not None, microbatch_size=microbatch_size
        )
        for note in guarded.captured.notes:
            warn(note)
        target = target_of(model, stepping, guarded, read, name=name)
        with off_the_gpu(model), Session.open(machines) as session:
            found = measure_target(target, CommandQueue(session), options, refresh=refresh, progress=progress)
    return found.model_copy(update={"calls_per_step": options.calls_per_step or 1})


def profile_cluster(cluster: ClusterLike, progress: Progress | None = None) -> Profile:
    """Measure a cluster's devices and links, without a model."""
    with Session.open(default_cluster() if cluster is None else cluster) as session:
        return measure_cluster(CommandQueue(session), progress)


def target_to_estimate(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, optimizer: torch.optim.Optimizer | None
) -> ProfileTarget:
    """A capture for which nothing is run."""
    with muted(model.parameters()):
        guarded, read = capture_example(model, args, kwargs, trains=optimizer is not None, skip=NOTHING_RUNS)
    return target_of(model, _planned_for(optimizer), guarded, read)
