"""Runs a folder that `planner emit` wrote. Every emitted `train.py` calls this, so its interface is kept."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from planner.driver.call import Call, call_settings
from planner.driver.checkpoint import Checkpoint, write_checkpoint
from planner.driver.checkpoint_folder import CheckpointFolder
from planner.driver.checkpointer import Checkpointer
from planner.driver.command_queue import CommandQueue
from planner.driver.interface import JobDriver
from planner.driver.interrupts import uninterrupted
from planner.driver.reconnecting import WAIT_S
from planner.driver.replanning.events import FirstCall
from planner.driver.shards import Shards
from planner.driver.sources import mapped_sources
from planner.errors import ConfigError
from planner.program import optimizers
from planner.program.batch import Batch, PrePostGraph
from planner.program.files import TensorFiles, checksum, from_json, save_tensors
from planner.program.model import Program, Stage
from planner.program.nested import outline
from planner.protocol.job_messages import StepOptimizer, WeightParts
from planner.runtime.call_node import CallNode
from planner.runtime.proving import prove
from planner.runtime.saved_optimizer import read_optimizer, stored_optimizer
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
    """Its description, as JSON."""
    torch_version: str


def stage_file(index: int) -> str:
    """The name of a stage's file."""
    return f"stage_{index}.json"


def read_batch(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file."""
    files = TensorFiles([Path(path)])
    return {name: files[name] for name in files.shapes}


@dataclass(frozen=True)
class _Stages:
    """A program whose cuts stay where they are."""

    program: Program
    constants: dict[str, torch.Tensor]
    trainable: list[str]
    prove: Callable[[Plan, CommandQueue, Callable[[str], torch.Tensor]], None]

    def cut(self, plan: Plan) -> Program:
        return self.program

    def vet(self, plan: Plan, queue: CommandQueue, read: Callable[[str], torch.Tensor]) -> None:
        self.prove(plan, queue, read)


class EmittedJob:
    """The stages of a folder, loaded on their workers. `cluster` is needed where the workers have a key.

    The job resumes from the folder `checkpoint` if that has one, and keeps its own there.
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
        self._manifest, self.plan = Manifest.load(folder / MANIFEST), Plan.load(folder / PLAN)
        stages = tuple(StageFile.load(folder / stage_file(index)).stage for index in range(len(self.plan.stages)))
        program = self._manifest.program.model_copy(update={"stages": stages})
        self._weights, constants = TensorFiles([folder / WEIGHTS]), read_batch(folder / CONSTANTS)
        self._pre_post = PrePostGraph(program, constants, torch.device("cpu"))
        self._optimizer = from_json(json.loads(self._manifest.optimizer))
        self._states: dict[str, dict[str, Any]] = {}
        """Of an optimizer that steps here."""
        self._here = {key: self._weights[key] for key in self._weights.shapes}
        """The weights that no worker has."""
        self.example = read_batch(folder / EXAMPLE)
        machines = self.plan.cluster if cluster is None else Cluster.load(cluster)
        if cluster is None and not all(machines.device(name).local for name in self.plan.devices):
            raise ConfigError("The plan has workers on other machines, and this folder has no key. Pass `--cluster`.")
        if missing := set(self.plan.devices) - {device.name for device in machines.devices}:
            raise ConfigError(
                f"The plan uses {min(missing)}, which the cluster lacks. Give the cluster it was made for."
            )
        self._driver = JobDriver(machines, Options(), recover=True, timeout_s=_TIMEOUT_S, wait_s=wait_for_devices)
        self._driver.recorder.has_optimizer = self._driver.replanner.fixed_cuts = True
        self._checkpointer = Checkpointer(self._driver)
        self._checkpointer.state = self
        try:
            if checkpoint is not None:
                self._checkpointer.keep_in(kept := CheckpointFolder(Path(checkpoint).absolute()), ends_whole=True)
                if found := kept.checkpoint():
                    self._load(found)
            self._start(_Stages(program, constants, list(self._manifest.trainable), self._prove))
        except BaseException:
            self.close()
            raise

    @property
    def steps(self) -> int:
        """The number of optimizer steps that the weights have taken, in earlier runs too."""
        return self._checkpointer.steps

    def _load(self, checkpoint: Checkpoint) -> None:
        checkpoint.refuse_other_model(self._weights.shapes)
        self._optimizer, self._states = read_optimizer(checkpoint, self._optimizer)
        for key, own in self._here.items():
            if (weight := checkpoint.entry(key)["weight"]).dtype != own.dtype or checksum(weight) != checksum(own):
                self._here[key] = weight.to(own.dtype)
                self._driver.journal.sources.changing.add(key)
        self._checkpointer.note_loaded(checkpoint)

    def _start(self, stages: _Stages) -> None:
        self._driver.start(FirstCall(self.plan))
        shards, sources = Shards(self.plan.profile.form), self._driver.journal.sources
        used = shards.wholes(key for stage in stages.program.stages for key in stage.weights.values())
        sources.changing.update(stages.trainable, stages.program.updates)
        # Weights that are still the folder's own are only named.
        own = {key: weight for key, weight in self._here.items() if key not in sources.changing and key in used}
        sources.add(mapped_sources(own))
        self._checkpointer.snapshot()
        self._driver.load(0, stages, used, lambda _: None)
        for key in used:
            del self._here[key]
            if self._steps_on_workers:
                self._states.pop(key, None)

    def flush(self) -> None:
        """Nothing waits on the driver to be sent."""

    def write_snapshot(self, folder: Path, facts: dict[str, Any]) -> None:
        """Write the state as `parallelize` does, so that either resumes from the other's."""
        driver, sources = self._driver, self._driver.journal.sources.valid()
        driver.journal.sources.keep(sources)
        keys = [key for group in self._optimizer["groups"] for key in group["params"]]
        beside = set(keys) if self._steps_on_workers else set()
        local: dict[str, WeightParts] = {
            key: {"weight": weight, "grad": None, "state": self._states.get(key, {}) if key in beside else {}}
            for key, weight in self._here.items()
        }
        own_facts, local["optimizer:0"] = stored_optimizer(self._optimizer, self._states, beside)
        outlines = outline(local) | driver.outlines(driver.keys)
        for key in sources:
            outlines[key] = {"grad": None, "state": {}}
            local.pop(key, None)
        entries = itertools.chain(local.items(), driver.stream([key for key in driver.keys if key not in sources]))
        names = self._manifest.names
        write_checkpoint(folder, outlines, entries, names, facts | own_facts, private=True, sources=sources)

    def _prove(self, plan: Plan, queue: CommandQueue, read: Callable[[str], torch.Tensor]) -> None:
        def shard(key: str) -> torch.Tensor:
            return shards.cut({whole: {"weight": read(whole)} for whole in shards.wholes([key])})[key]["weight"]

        shards = Shards(plan.profile.form)
        trainable = frozenset(shards.of(self._manifest.trainable))
        prove(plan, queue, self._batch(self.example), self._pre_post.constants, shard, trainable)

    @property
    def param_groups(self) -> list[dict[str, object]]:
        """The optimizer's settings. A change takes effect at the next step."""
        return self._optimizer["groups"]

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Run a batch like the example, and return its loss."""
        program, work = self._pre_post.program, self._batch(batch)
        self._checkpointer.call_begins(trains=True, updates=program.updates)
        mode: Literal["loss", "outputs"] = "loss" if program.loss else "outputs"
        settings = call_settings(0, program, self._manifest.trainable, ())
        return CallNode(self._driver, Call(self._pre_post, work, settings, mode)).outputs()[0]

    def _batch(self, batch: Mapping[str, torch.Tensor]) -> Batch:
        program, example = self._pre_post.program, self.example
        kinds = {name: (tensor.dtype, tensor.dim()) for name, tensor in batch.items()}
        tensors = [batch.get(name, example[name]) for name in self._manifest.inputs]
        same_kinds = kinds == {name: (tensor.dtype, tensor.dim()) for name, tensor in example.items()}
        symbols = program.interface.bind([tensor.shape for tensor in tensors]) if same_kinds else None
        values = None if symbols is None else self._pre_post.start(tensors, symbols, self._weights.__getitem__)
        size = symbols and program.required_size(symbols, self.plan.consented_size)
        parts = [] if symbols is None else program.interface.split(symbols, size or self.plan.microbatch_size)
        if symbols is None or values is None or not all(program.interface.admits(symbols, rows) for rows in parts):
            layout = ", ".join(f"{name}: {tensor.dtype} {list(tensor.shape)}" for name, tensor in example.items())
            raise ConfigError(
                f"The stages were not captured for this batch. Give one like the example ({layout}), or use "
                "`planner run`, which captures again when it has to."
            )
        return Batch(program, values, symbols, parts)

    @property
    def _steps_on_workers(self) -> bool:
        whole = optimizers.is_elementwise(self._optimizer) or not self.plan.profile.form.split
        return whole and optimizers.is_separable(optimizers.find_class(self._optimizer))

    @uninterrupted()
    def step(self) -> None:
        """An optimizer step, after which there are no gradients."""
        self._driver.values_changed()
        if self._steps_on_workers:
            reports, _ = self._driver.step(StepOptimizer(self._optimizer, []))
        else:
            self._step_here()
            reports = self._driver.report()
        self._driver.recorder.end_step(reports)
        for key in self._manifest.trainable:
            self._driver.edit(None, (), key)

    def _step_here(self) -> None:
        held = self._driver.keys
        keys = [key for group in self._optimizer["groups"] for key in group["params"]]
        entries = self._driver.read([key for key in keys if key in held], ["weight", "grad"])
        unused = {key: self._here[key] for key in keys if key not in held}
        for key, entry in entries.items():
            entry["weight"].requires_grad_(key in self._manifest.trainable).grad = entry["grad"]
        weights = {key: entry["weight"] for key, entry in entries.items()}
        for index, name, value in optimizers.step(self._optimizer, weights | unused, self._states):
            (self._optimizer["attributes"] if index is None else self._optimizer["groups"][index])[name] = value
        self._driver.write(
            {key: {"weight": weight.detach()} for key, weight in weights.items() if weight.requires_grad}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's `state_dict` as safetensors."""
        entries = self._driver.read(self._driver.keys, ["weight"])
        weights = {key: entry["weight"] for key, entry in entries.items()} | self._here
        save_tensors(Path(path), {name: weights[key] for key, names in self._manifest.names.items() for name in names})

    def close(self) -> None:
        """Save the last step, if there is a folder for that, and let the workers go."""
        try:
            self._checkpointer.close()
        finally:
            self._driver.close()

    def __enter__(self) -> EmittedJob:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
