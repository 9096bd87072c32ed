"""Runs a folder that `planner emit` wrote. Every emitted `train.py` calls this, so its interface is kept."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.driver.call import Call, call_settings
from planner.driver.checkpoint_folder import CheckpointFolder
from planner.driver.command_queue import CommandQueue
from planner.driver.interface import WAIT_S, JobDriver
from planner.driver.replanning.events import FirstCall
from planner.driver.shards import Shards
from planner.errors import ConfigError
from planner.frontend.call_node import CallNode
from planner.frontend.job import JobOptions, JobState
from planner.frontend.optimizers.adoption import Adopted
from planner.frontend.saving import Saver
from planner.frontend.solving import check_wait, refuse_other_clusters_plan
from planner.program import optimizers
from planner.program.batch import Batch, PrePostGraph
from planner.program.files import TensorFiles, from_json, save_tensors
from planner.program.model import Program, Stage
from planner.program.torch_internals import own_tensors, unsaved_buffers
from planner.report.progress import Display
from planner.runtime.proving import prove
from planner.spec.cluster import Cluster
from planner.spec.files import Document
from planner.spec.options import Options
from planner.spec.plan import Plan

_TIMEOUT_S = 20.0
MANIFEST = "driver.json"
PLAN, WEIGHTS, CONSTANTS, EXAMPLE = "plan.json", "weights.safetensors", "constants.safetensors", "example.safetensors"


class StageFile(Document):
    """One stage of an emitted folder."""

    format: Literal["planner-stage"] = "planner-stage"
    version: Literal[1] = 1
    stage: Stage


class Manifest(Document):
    """All else that an emitted folder knows of its program."""

    format: Literal["planner-manifest"] = "planner-manifest"
    version: Literal[1] = 1
    program: Program
    """Without its stages, which have files of their own."""
    inputs: tuple[str, ...]
    """The names of a batch's tensors."""
    trainable: tuple[str, ...]
    names: dict[str, tuple[str, ...]]
    """Each weight's names in the `state_dict`."""
    optimizer: str
    """The optimizer's description, as JSON."""
    torch_version: str


def stage_file(index: int) -> str:
    """The name of a stage's file."""
    return f"stage_{index}.json"


def read_batch(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file."""
    files = TensorFiles([Path(path)])
    return {name: files[name] for name in files.shapes}


def _weights_module(files: TensorFiles, manifest: Manifest, stepped: Collection[str]) -> nn.Module:
    """A module with no code, which has each weight under the names that it had in the model."""
    module = nn.Module()
    parameters, buffers = own_tensors(module)
    for key, names in manifest.names.items():
        trains = key in manifest.trainable
        tensor = nn.Parameter(files[key], trains) if trains or key in stepped else files[key]
        (parameters if isinstance(tensor, nn.Parameter) else buffers).update(dict.fromkeys([key, *names], tensor))
        unsaved_buffers(module).update({key} - {*names})
    return module


class EmittedJob:
    """The stages of a folder, loaded on their workers. `cluster` is needed where the workers have a key.

    The job resumes from the folder `checkpoint` if that has one, and keeps its own there. It steps, recovers and saves
    by the same code as a pipeline, and is to the driver a `Source` whose cuts stay where they are.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        cluster: str | os.PathLike[str] | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        wait_for_devices: float = WAIT_S,
    ) -> None:
        folder = Path(folder)
        check_wait(wait_for_devices)
        self._manifest, self.plan = Manifest.load(folder / MANIFEST), Plan.load(folder / PLAN)
        machines = self.plan.cluster if cluster is None else Cluster.load(cluster)
        if cluster is None and not all(machines.device(name).local for name in self.plan.devices):
            raise ConfigError("The plan has workers on other machines, and this folder has no key. Pass `--cluster`.")
        refuse_other_clusters_plan(self.plan, machines)
        stages = tuple(StageFile.load(folder / stage_file(index)).stage for index in range(len(self.plan.stages)))
        self._program = self._manifest.program.model_copy(update={"stages": stages})
        self._files, self.constants = TensorFiles([folder / WEIGHTS]), read_batch(folder / CONSTANTS)
        self.example, self.trainable = read_batch(folder / EXAMPLE), list(self._manifest.trainable)
        self._pre_post = PrePostGraph(self._program, self.constants, torch.device("cpu"))
        described = from_json(json.loads(self._manifest.optimizer))
        model = _weights_module(self._files, self._manifest, {k for g in described["groups"] for k in g["params"]})
        self._optimizer = optimizers.rebuild(optimizers.find_class(described), described, weights_of(model))
        driver = JobDriver(machines, Options(), recover=True, timeout_s=_TIMEOUT_S, wait_s=wait_for_devices)
        driver.expect_optimizer()
        driver.replanner.fixed_cuts = True
        step_on: optimizers.StepOn = None if optimizers.is_separable(type(self._optimizer)) else "driver"
        self._job = job = JobState(model, driver, JobOptions(self.plan, step_on=step_on), Display(wanted=False))
        self._adopted = Adopted(job, [self._optimizer])
        saver = Saver(job, self._adopted)
        try:
            if checkpoint is not None:
                job.checkpointer.keep_in(kept := CheckpointFolder(Path(checkpoint).absolute()), ends_whole=True)
                if found := kept.checkpoint():
                    saver.load(found)
            driver.start(FirstCall(self.plan))
            job.checkpointer.snapshot()
            used = Shards(self.plan.profile.form).wholes(key for stage in stages for key in stage.weights.values())
            tensors = {key: tensor for key, tensor in weights_of(model).items() if key in used}
            driver.load(0, self, {key: tensor.nbytes for key, tensor in tensors.items()})
            job.weights.adopt(tensors)
        except BaseException:
            self.close()
            raise

    def cut(self, plan: Plan) -> Program:
        """The stages, under any plan."""
        return self._program

    def vet(self, plan: Plan, queue: CommandQueue, read: Callable[[str], torch.Tensor]) -> None:
        """Raise unless each worker that is unlike this machine computes its stage as this machine does."""

        def shard(key: str) -> torch.Tensor:
            return shards.cut({whole: {"weight": read(whole)} for whole in shards.wholes([key])})[key]["weight"]

        shards = Shards(plan.profile.form)
        prove(plan, queue, self._batch(self.example), self.constants, shard, frozenset(shards.of(self.trainable)))

    @property
    def steps(self) -> int:
        """The number of optimizer steps that the weights have taken, in earlier runs too."""
        return self._job.checkpointer.steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizer's settings. A change takes effect at the next step."""
        return self._optimizer.param_groups

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Run a batch like the example, and return its loss."""
        job, program, work = self._job, self._program, self._batch(batch)
        job.checkpointer.call_begins(trains=True, updates=program.updates)
        settings = call_settings(0, program, self.trainable, ())
        call = Call(self._pre_post, work, settings, "loss" if program.loss else "outputs")
        with job.weights.changing(weights=program.updates):
            return CallNode(job.driver, call).outputs()[0]

    def _batch(self, batch: Mapping[str, torch.Tensor]) -> Batch:
        program, example = self._program, self.example
        kinds = {name: (tensor.dtype, tensor.dim()) for name, tensor in batch.items()}
        tensors = [batch.get(name, example[name]) for name in self._manifest.inputs]
        same_kinds = kinds == {name: (tensor.dtype, tensor.dim()) for name, tensor in example.items()}
        symbols = program.interface.bind([tensor.shape for tensor in tensors]) if same_kinds else None
        values = None if symbols is None else self._pre_post.start(tensors, symbols, self._files.__getitem__)
        size = symbols and program.required_size(symbols, self.plan.consented_size)
        parts = [] if symbols is None else program.interface.split(symbols, size or self.plan.microbatch_size)
        if symbols is None or values is None or not all(program.interface.admits(symbols, rows) for rows in parts):
            layout = ", ".join(f"{name}: {tensor.dtype} {list(tensor.shape)}" for name, tensor in example.items())
            raise ConfigError(
                f"The stages were not captured for this batch. Give one like the example ({layout}), or use "
                "`planner run`, which captures again when it has to."
            )
        return Batch(program, values, symbols, parts)

    def step(self) -> None:
        """An optimizer step, after which there are no gradients."""
        self._optimizer.step()
        self._job.model.zero_grad()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's `state_dict` as safetensors."""
        self._job.weights.flush()
        entries = self._job.driver.read(self._job.weights.tensors, ["weight"])
        weights = weights_of(self._job.model) | {key: entry["weight"] for key, entry in entries.items()}
        save_tensors(Path(path), {name: weights[key] for key, names in self._manifest.names.items() for name in names})

    def close(self) -> None:
        """Save the last step, if there is a folder for that, and let the workers go."""
        with self._job.weights.patches, closing(self._job.driver), closing(self._adopted):
            self._job.checkpointer.close()

    def __enter__(self) -> EmittedJob:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
