"""Has a worker with other software or hardware show that it computes an emitted stage as this machine does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from planner.driver.command_queue import CommandQueue
from planner.errors import WorkerError
from planner.profiling.proof import Prover, is_foreign
from planner.program.batch import Batch
from planner.program.graph import Graph
from planner.program.model import Program
from planner.program.nested import map_tensors
from planner.program.settings import current_settings
from planner.protocol.job_messages import TrialLayer
from planner.spec.plan import Plan
from planner.worker.measuring.trial import Trial

_CPU = torch.device("cpu")


def prove(
    plan: Plan,
    queue: CommandQueue,
    example: Batch,
    constants: Mapping[str, torch.Tensor],
    read: Callable[[str], torch.Tensor],
    trainable: frozenset[str],
) -> None:
    """Raise unless each such worker does. `example` gives the first stage's inputs, and each stage the next one's."""
    workers, prover = queue.session.workers, Prover(queue)
    foreign = [[name for name in stage.devices if is_foreign(workers[name], _CPU)] for stage in plan.stages]
    last = max((index for index, names in enumerate(foreign) if names), default=-1)
    trials = _trials(example.program, example, constants, read, trainable)
    for index, trial in zip(range(last + 1), trials, strict=False):
        dtypes = [dtype for dtype, _ in trial.made_up.values() if dtype.is_floating_point]
        dtypes += [getattr(torch, trial.autocast)] if trial.autocast else []
        precision = max([torch.float32, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)
        for name in foreign[index]:
            if reason := prover.verdict(name, trial, _CPU, precision):
                raise WorkerError(
                    f"{name} (torch {workers[name].torch_version} on {workers[name].device}) cannot be trusted with "
                    f"stage {index}: {reason}. Upgrade torch there, or solve and emit again without it.",
                    device=name,
                )


def _trials(
    program: Program,
    example: Batch,
    constants: Mapping[str, torch.Tensor],
    read: Callable[[str], torch.Tensor],
    trainable: frozenset[str],
) -> Iterator[TrialLayer]:
    received: dict[str, Any] = {}
    for stage in program.stages:
        given = received | {name: example.feed(name, 0) for name in stage.feeds}
        given |= {name: constants[name] for name in stage.constants}
        weights = {name: read(key) for name, key in stage.weights.items()}
        # Frozen ones may be buffers that hold indices or variances, which cannot be made up.
        given |= {name: w for name, w in weights.items() if stage.weights[name] not in trainable and w.dim() < 2}
        made_up = {name: (weight.dtype, list(weight.shape)) for name, weight in weights.items() if name not in given}
        own = {"weights": {name: name for name in weights}, "constants": (), "with_logits": None}
        layer = stage.model_copy(update=own | {"feeds": (*stage.feeds, *stage.constants)})
        trains = [name for name, key in stage.weights.items() if key in trainable]
        given = map_tensors(torch.Tensor.detach, given)
        yield (trial := TrialLayer(layer, Graph(), given, made_up, trains, True, program.autocast, current_settings()))
        with torch.random.fork_rng(devices=[]):
            outputs, _ = Trial(trial, _CPU, lambda _: True).forward()
        received = {name: outputs[name] for name in stage.sends}
