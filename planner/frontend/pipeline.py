"""`parallelize`, and the object that it returns."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from planner.capture.call import weights_of
from planner.driver.checkpoint import Checkpoint
from planner.driver.checkpoint_folder import CheckpointFolder
from planner.driver.interface import WAIT_S, JobDriver
from planner.errors import ConfigError, PlannerError
from planner.frontend.adapters import called_module, with_adapters
from planner.frontend.calling import Caller
from planner.frontend.capturing import Capturer
from planner.frontend.exporting import allow_exports
from planner.frontend.integrations import transformers
from planner.frontend.integrations.accelerate import undispatch
from planner.frontend.job import JobOptions, JobState
from planner.frontend.meta import map_weights
from planner.frontend.moves import Conversion, NoReplicas, vacate_gpus
from planner.frontend.optimizers.adoption import Adopted, find_optimizers, planned_for
from planner.frontend.planning import Planner
from planner.frontend.routing import Router
from planner.frontend.saving import Saver
from planner.frontend.solving import (
    check_option,
    check_switches,
    check_wait,
    default_cluster,
    is_seconds,
    refuse_other_clusters_plan,
    refuse_other_models_plan,
)
from planner.frontend.tensor_files import keep_files_off_the_gpus
from planner.frontend.tensors.usable import refuse_unusable_tensors
from planner.profiling.timing import Progress
from planner.program.optimizers import StepOn
from planner.program.torch_internals import MODULE_CONVERSION, MODULE_REPLICATION
from planner.report.diagnosis import diagnose
from planner.report.html import report_page
from planner.report.progress import Display
from planner.report.terminal import as_text, diagnosis_view, plan_view
from planner.spec.cluster import Cluster
from planner.spec.files import check_folders, write_text
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.timeline import Timeline

PathLike = str | os.PathLike[str]
_OPEN: weakref.WeakSet[Pipeline] = weakref.WeakSet()
"""The open pipelines. Each lives as long as its model does."""


class Pipeline:
    """A model that runs on a cluster. As a context manager, it closes at the end."""

    def __init__(self, job: JobState, optimizer: Any) -> None:
        optimizers = [] if optimizer is None else find_optimizers(optimizer)
        given = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer] * (optimizer is not None)
        self._wrappers = [type(each).__name__ for each in given if each not in optimizers]
        adopted = Adopted(job, optimizers)
        self._job, self._saver = job, Saver(job, adopted)
        self._planner = Planner(job, trains=optimizer is not None)
        self._caller = Caller(job, self._planner, Capturer(job, self._planner, self._saver))
        if optimizers:
            job.driver.expect_optimizer()
        called = called_module(job.model)
        stand_ins = {
            MODULE_CONVERSION: Conversion(called, self._saver.release_all),
            MODULE_REPLICATION: NoReplicas(),
        }
        self._router = Router(
            job, self._caller, self._planner, self._saver, stand_ins | transformers.attributes(called)
        )
        job.weights.patches.enter_context(keep_files_off_the_gpus())
        allow_exports(job)
        self._checkpoint: Path | None = None
        job.pipeline = self
        _OPEN.add(self)

    @property
    def plan(self) -> Plan:
        """The plan now running."""
        plan = self._job.driver.plan or self._job.options.plan
        if plan is None:
            raise ConfigError(
                "There is no plan yet: the first call of the model makes it. Read `pipe.plan` after that."
            )
        return plan

    def timeline(self) -> Timeline:
        """What each device did in the last whole step; without an optimizer, in the last call."""
        with self._job.driver.lock:
            return self._job.driver.timeline()

    def report(self, path: PathLike | None = None) -> str:
        """Explain the plan and the last step, as text. With a `path`, also write that as a page with charts."""
        plan = self.plan
        diagnosis = diagnose(plan, self.timeline() if self._job.driver.timed_plan is plan else None)
        if path is not None:
            write_text(Path(path), report_page(diagnosis))
        return as_text(plan_view(plan, with_limit=False), diagnosis_view(diagnosis))

    def __str__(self) -> str:
        plan = self._job.driver.plan or self._job.options.plan
        text = (
            str(plan) if plan else f"{self._job.driver.replanner.name}: no plan yet. The model's first call makes it."
        )
        return text if self._router.open else f"{text}\nThe pipeline is closed."

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        with self._job.driver.lock:
            if not self._router.open:
                raise ConfigError("The pipeline is closed, and the model is an ordinary one. Call `parallelize` again.")
            yield

    def save(self, directory: PathLike, extra: dict[str, Any] | None = None) -> None:
        """Write weights, optimizer and random state. `extra`, such as a scheduler's `state_dict()`, comes back from
        `load`. A checkpoint that is already there stays whole until the new one is."""
        with self._while_open():
            self._saver.save(Path(directory), extra or {})
        for name in self._wrappers:
            self._job.tell(f"A checkpoint has the optimizers inside {name}. If that has state of its own, use `extra`.")

    def load(self, directory: PathLike) -> dict[str, Any]:
        """Restore what `save` wrote, under any plan, and return its `extra`."""
        with self._while_open():
            self._saver.load(checkpoint := Checkpoint(Path(directory)))
        return checkpoint.facts["extra"]

    def replan(self, cluster: Cluster | Mapping[str, Any] | PathLike | None = None, **options: Any) -> Plan:
        """Measure and solve again, for a changed cluster or other options, and move the layers. No state is lost."""
        with self._while_open():
            self._planner.replan(None if cluster is None else Cluster.load(cluster), options)
        return self.plan

    def close(self) -> None:
        """Bring weights and optimizer state back to the driver, and stop using the workers."""
        with self._job.driver.lock:
            if self._router.open:
                self._close()

    def _close(self) -> None:
        try:
            self._caller.residents.fetch_all()
            with suppress(PlannerError):  # What is lost raises when it is read.
                self._job.driver.pieces.close()
            try:
                self._job.checkpointer.close()
            finally:
                self._saver.close()
        finally:
            if not self._job.weights.tensors:  # Otherwise they are still on the workers, and a second try may get them.
                self._router.close()
                _OPEN.discard(self)
                self._job.weights.patches.close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def job_of(pipe: Pipeline) -> JobState:
    """What the parts of a pipeline share, for `launch`. It is no part of the users' interface."""
    return pipe._job


def pipelines_in(model: nn.Module) -> list[nn.Module]:
    """The models of the open pipelines that have a module in common with this one."""
    return [pipe._job.model for pipe in _overlapping(model)]


def _overlapping(model: nn.Module) -> list[Pipeline]:
    own = {id(module) for module in model.modules() if next(module.parameters(), None) is not None} | {id(model)}
    return [pipe for pipe in list(_OPEN) if not own.isdisjoint(map(id, pipe._job.model.modules()))]


def _replaced_by(model: nn.Module) -> list[Pipeline]:
    """The open pipelines of a model and of its parts. Raises if it is itself a part of one."""
    own, pipes = set(map(id, model.modules())), _overlapping(model)
    if any(id(called_module(pipe._job.model)) not in own for pipe in pipes):
        raise ConfigError(
            "This model, or a part of it, is a part of another that runs as a pipeline. Call `close()` on that first."
        )
    return pipes


def _name_for(model: nn.Module) -> str:
    """What messages call a model: its class, and a number if an open pipeline has that name."""
    kind, taken = type(called_module(model)).__name__, {pipe._job.driver.replanner.name for pipe in list(_OPEN)}
    return next(name for name in (kind, *(f"{kind} #{n + 2}" for n in range(len(taken)))) if name not in taken)


def parallelize(
    model: nn.Module,
    optimizer: Any = None,
    cluster: Cluster | Mapping[str, Any] | PathLike | None = None,
    *,
    plan: Plan | Mapping[str, Any] | PathLike | None = None,
    recover: bool = True,
    timeout: float = 20.0,
    wait_for_devices: float = WAIT_S,
    keep_outputs: bool = False,
    weights: PathLike | None = None,
    refresh: bool = False,
    progress: Progress | bool | None = None,
    step_on: StepOn = None,
    overlap: bool = True,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> Pipeline:
    """Make `model` run on `cluster`, in place. Its first call captures, profiles, solves and ships it.

    A pipeline that the model already has is closed first. The new one goes on from its weights, state and steps.

    Args:
        optimizer: one, a list, or a library's wrapper, for the plan to count on. Any optimizer that steps on the
            model's parameters is adopted, whether or not it is given.
        cluster: a path, a dict or a `Cluster`. By default the plan's, else this machine's GPUs or two CPU workers.
            A device that is added to the file joins the running job.
        plan: run this plan in place of solving.
        recover: go on after a fault.
        timeout: seconds within which a fault is noticed.
        wait_for_devices: seconds for which a job waits, after saving, for lost devices that it cannot do without.
        keep_outputs: bring large outputs, such as logits, back from a training call that returns a loss.
        weights: a safetensors file, or a folder of them, that fills a model built on the meta device.
        refresh: measure again what is cached.
        progress: by default a terminal shows bars and the plan. False shows nothing. A function takes their place, and
            is called with a label, a count and a total while profiling.
        step_on: "workers" or "driver". By default torch's own optimizers step on the workers, and others here.
        overlap: let a training call return before it has run. With False, each waits, and raises its own errors.
        checkpoint: a folder in which to keep the latest snapshot, and the last step at the end, for `load`.
        options: the solver's: `calls_per_step`, `stages_per_device`,
            `stages`, `microbatch_size`, `schedule`, `max_replicas`, `use_all_devices`, `objective`,
            `time_limit`, `solver`, `pin`, `exclude`, `recompute`, `defer`, `compress`, `chunk_loss`, `split` and
            `offload`.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"`parallelize` takes a torch.nn.Module first, not a {type(model).__name__}.")
    check_option("step_on", step_on, step_on in (None, "workers", "driver"), "'workers' or 'driver', or leave it out")
    check_option("timeout", timeout, is_seconds(timeout) and timeout, "a number of seconds above 0")
    check_wait(wait_for_devices)
    check_switches(recover=recover, overlap=overlap)
    shows = progress is None or isinstance(progress, bool) or callable(progress)
    check_option("progress", progress, shows, "False or a function, or leave it out")
    folder = _path(checkpoint)
    check_option("checkpoint", checkpoint, folder or checkpoint is None, "a folder, which need not exist yet")
    optimizers = [] if optimizer is None else find_optimizers(optimizer)
    if optimizers:
        planned_for(optimizers, step_on)  # Refuses now what would fail later.
    replaced = _replaced_by(model := with_adapters(model))
    check_folders(folder)
    checked = Options.of(**options)
    given = None if plan is None else Plan.load(plan)
    machines = Cluster.load(cluster) if cluster is not None else given.cluster if given else default_cluster()
    if given is not None:
        _refuse_unusable_plan(given, model, machines, checked)
    for each in replaced:
        each.close()
    undispatch(model)
    if weights is not None:
        map_weights(model, weights)
    refuse_unusable_tensors(weights_of(model), None)
    vacate_gpus(model, optimizers)
    asked = checked
    if given is not None:
        known = {device.name for device in machines.devices} - set(given.devices)
        kept = {"exclude": tuple(name for name in given.options.exclude if name in known)}
        asked = given.options.model_copy(
            update=kept | checked.model_dump(include={"microbatch_size"}, exclude_none=True)
        )
        if asked.microbatch_size != given.options.microbatch_size:
            given = given.model_copy(update={"options": asked})
    driver = JobDriver(machines, asked, recover=recover, timeout_s=timeout, wait_s=wait_for_devices)
    on_progress = progress if callable(progress) else None
    settings = JobOptions(given, keep_outputs, refresh, on_progress, step_on, overlap)
    job = JobState(model, driver, settings, Display(wanted=progress in (None, True)))
    driver.replanner.name = _name_for(model)
    driver.replanner.follow(_path(cluster))
    if folder:
        goes_on = any(each._checkpoint == folder.resolve() for each in replaced)
        job.checkpointer.keep_in(CheckpointFolder(folder), replaces=goes_on)
    job.checkpointer.count_from(max((each._job.checkpointer.steps for each in replaced), default=0))
    pipe = Pipeline(job, optimizer)
    pipe._checkpoint = folder.resolve() if folder else None
    return pipe


def _path(value: object) -> Path | None:
    return Path(value).expanduser().absolute() if isinstance(value, (str, os.PathLike)) and value else None


def _refuse_unusable_plan(plan: Plan, model: nn.Module, cluster: Cluster, options: Options) -> None:
    refuse_other_models_plan(plan, model)
    refuse_other_clusters_plan(plan, cluster)
    agreed = {"stages": len(plan.stages), "microbatch_size": plan.microbatch_size, "schedule": plan.schedule}
    agreed["calls_per_step"] = plan.profile.calls_per_step
    for name, value in options.model_dump(exclude_defaults=True).items():
        if value != agreed.get(name, getattr(plan.options, name)):
            raise ConfigError(
                f"The option {name}={value!r} is for the solver, but a plan was given. Leave one of them out."
            )
