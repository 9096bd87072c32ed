"""From a captured call to a plan."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.driver.command_queue import CommandQueue
from planner.errors import CaptureError, ConfigError
from planner.frontend.guarded_graph import GuardedGraph
from planner.profiling.profiler import ProfileTarget, measure, model_digest
from planner.profiling.proof import Prover
from planner.profiling.timing import Progress
from planner.program.accelerators import local_gpus
from planner.program.optimizers import Description
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile


def default_cluster() -> Cluster:
    """This machine's GPUs, or two CPU workers."""
    gpus = [{"name": f"gpu{index}", "device": device} for index, device in enumerate(local_gpus())]
    return Cluster.load({"devices": gpus or [{"name": f"cpu{index}", "device": "cpu"} for index in range(2)]})


def check_option(name: str, value: object, valid: object, wanted: str) -> None:
    """Raise unless an option's value is `valid`."""
    if not valid:
        raise ConfigError(f"The option {name} cannot be {value!r}. Give {wanted}.")


def check_switches(**switches: object) -> None:
    """Raise unless these options are True or False."""
    for name, value in switches.items():
        check_option(name, value, isinstance(value, bool), "True or False")


def is_seconds(value: object) -> bool:
    """Whether this is a finite number from 0."""
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < math.inf


def check_wait(seconds: object) -> None:
    """Raise unless this can be the option `wait_for_devices`."""
    check_option("wait_for_devices", seconds, is_seconds(seconds), "a number of seconds, or 0")


def target_of(
    model: nn.Module,
    optimizer: Description | None,
    guarded: GuardedGraph,
    read: Callable[[str], torch.Tensor],
    *,
    name: str | None = None,
    keep_outputs: bool = False,
) -> ProfileTarget:
    """What the profiler needs of a capture. Without an optimizer, it is for inference."""
    return ProfileTarget(
        name or type(model).__name__,
        guarded.captured,
        guarded.example,
        read,
        optimizer,
        frozenset() if keep_outputs or optimizer is None else guarded.unwanted(guarded.captured.symbols),
        model_digest(model),
    )


def measure_target(
    target: ProfileTarget, queue: CommandQueue, options: Options, *, refresh: bool, progress: Progress | None
) -> Profile:
    """Profile a call at the options' micro-batch size, or at all that it admits."""
    sizes, microbatch_size = target.admitted_sizes(), options.microbatch_size
    if microbatch_size is not None:
        sizes = [max(min(microbatch_size, target.rows), 1)]
        interface, symbols = target.captured.chain.division.program.interface, target.captured.symbols
        if not interface.admits(symbols, sizes[0]):
            guard = interface.broken_guard(interface.with_rows(symbols, sizes[0]))
            reason = f"the code at {guard.source} takes another path" if guard else "the model cannot run on so few"
            raise CaptureError(
                f"Micro-batches of {sizes[0]} rows would not train as the whole batch does: {reason}. Leave "
                f"`microbatch_size` out, or choose among {target.admitted_sizes()}."
            )
    return measure(target, queue, Prover(queue), sizes, options, refresh=refresh, progress=progress)


def refuse_other_clusters_plan(plan: Plan, cluster: Cluster) -> None:
    """Raise unless the cluster has the plan's devices."""
    if missing := set(plan.devices) - {device.name for device in cluster.devices}:
        raise ConfigError(
            f"The plan uses {min(missing)}, which the cluster lacks. Solve again, or give the cluster it was made for."
        )


def refuse_other_models_plan(plan: Plan, model: nn.Module) -> None:
    """Raise unless the plan was made for a model with these parameters."""
    digest = plan.profile.provenance.get("model")
    names = {name for key in weights_of(model) for name in (key, *plan.profile.form.shards(key))}
    known = all(layer.anchor and layer.anchor.rpartition("#")[0] in names for layer in plan.profile.layers[1:])
    if not known or digest not in (None, model_digest(model)):
        raise ConfigError(
            f"The plan was made for {plan.profile.name!r}, whose parameters differ from this {type(model).__name__}'s "
            "in name, shape or dtype. Solve again for this model."
        )
