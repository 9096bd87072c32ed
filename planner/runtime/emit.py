"""Writes a plan's stages to a folder that trains by itself."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from planner.capture import tree
from planner.capture.call import weights_of
from planner.capture.losses import loss_in
from planner.errors import ConfigError, warn
from planner.frontend.api import capture_example
from planner.frontend.saving import names_in_state_dict
from planner.frontend.solving import refuse_other_models_plan
from planner.program import optimizers
from planner.program.files import save_tensors, to_json
from planner.program.model import Program
from planner.program.render import render_module
from planner.runtime import emitted
from planner.schedule.orders import build_schedule
from planner.schedule.validate import show
from planner.spec.files import write_text
from planner.spec.plan import Plan

_SCHEDULE = "schedule.txt"


def _loss_of(model: nn.Module, loss_fn: Callable[..., Any] | None) -> Callable[..., torch.Tensor]:
    def loss(*args: Any, target_: Any = None, **kwargs: Any) -> torch.Tensor:
        output = model(*args, **kwargs)
        if loss_fn is not None:
            output = loss_fn(output, target_)
        value = loss_in(output, first_of_tuple=True)
        if not torch.is_tensor(value) or value.numel() != 1:
            raise ConfigError(
                "The model returns no loss. Return a scalar or an output with `loss`, or define `loss_fn`."
            )
        return value

    return loss


def _refuse_foreign_folder(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not (folder / _SCHEDULE).exists()):
        raise ConfigError(f"{folder} holds files that `planner emit` did not write. Give a new or an empty folder.")


def emit(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plan: Plan,
    directory: str | os.PathLike[str],
    *,
    optimizer: torch.optim.Optimizer,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
) -> None:
    """Write a plan's stages to a folder. The loss joins the last stage, since the user's code stays behind."""
    folder, tensors = Path(directory), weights_of(model)
    _refuse_foreign_folder(folder)
    refuse_other_models_plan(plan, model)
    optimizers.refuse_unimportable(type(optimizer))
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ConfigError("LBFGS needs a closure, which an emitted folder lacks. Use `parallelize`.")
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ConfigError(f"{empty[0]} is on the meta device, so there are no weights to write. Load them first.")
    kwargs = kwargs | ({"target_": target} if loss_fn else {})
    size = plan.options.microbatch_size
    guarded, _ = capture_example(
        model, args, kwargs, trains=True, microbatch_size=size, forward=_loss_of(model, loss_fn)
    )
    if guarded.changes or guarded.branches.late or guarded.branches.by_chance:
        raise ConfigError(
            "The model changes its arguments, or branches on activations or by chance. That needs its Python code, "
            "which an emitted folder lacks. Use `parallelize`."
        )
    for note in guarded.captured.notes:
        warn(note)
    program = guarded.cut(plan)
    keys = {id(tensor): key for key, tensor in tensors.items()}
    leaves, shape = tree.flatten({**dict(enumerate(args)), **kwargs})
    inputs = [name.removesuffix("_") if name == "target_" else name for name in tree.paths(shape)]
    manifest = emitted.Manifest(
        program=program.model_copy(update={"stages": ()}),
        inputs=tuple(inputs),
        trainable=tuple(guarded.trainable),
        names=names_in_state_dict(model),
        optimizer=json.dumps(to_json(optimizers.describe(optimizer, lambda parameter: keys.get(id(parameter))))),
        torch_version=str(torch.__version__),
    )
    size = program.required_size(guarded.captured.symbols, plan.consented_size)
    size = size if size and plan.row_shares == 1 else plan.microbatch_size
    count = math.ceil(program.interface.rows(guarded.captured.symbols) / size)

    # The manifest goes first and comes last, so that a folder with parts of two programs does not run.
    (folder / emitted.MANIFEST).unlink(missing_ok=True)
    write_text(folder / _SCHEDULE, show(build_schedule(plan, count, "loss" if program.loss else "outputs")) + "\n")
    for path in folder.iterdir():
        if re.fullmatch(r"stage_\d+\.(json|py)", path.name):
            path.unlink()
    _write_programs(folder, program, plan, dict(zip(program.interface.inputs, inputs, strict=True)))
    plan.save(folder / emitted.PLAN)
    save_tensors(folder / emitted.WEIGHTS, tensors)
    save_tensors(folder / emitted.CONSTANTS, guarded.constants)
    save_tensors(folder / emitted.EXAMPLE, dict(zip(inputs, leaves, strict=True)))
    write_text(folder / "train.py", Path(__file__).with_name("train_template.py").read_text(encoding="utf-8"))
    write_text(folder / emitted.MANIFEST, manifest.model_dump_json(indent=1, by_alias=True) + "\n")


def _write_programs(folder: Path, program: Program, plan: Plan, inputs: dict[str, str]) -> None:
    origins = {name: f"the batch's {label}" for name, label in inputs.items()} | program.prologue_weights
    origins |= {name: f"a size: {size}" for name, size in (program.sizes | program.whole_sizes).items()}
    merged = {name: f"{result.merge} over the micro-batches" for name, result in program.results.items()}
    ends = {"prologue": program.prologue, "epilogue": program.epilogue}
    write_text(
        folder / "driver.py", render_module("What the driver computes on the whole batch", ends, origins | merged)
    )
    for index, (stage, placed) in enumerate(zip(program.stages, plan.stages, strict=True)):
        first, last = (plan.profile.layers[layer].name for layer in (placed.layers[0], placed.layers[1] - 1))
        title = f"Stage {index}, on {', '.join(placed.devices)}: {first} to {last}"
        own = origins | stage.weights | dict.fromkeys(stage.receives, f"from stage {index - 1}")
        path = folder / emitted.stage_file(index)
        write_text(path, emitted.StageFile(stage=stage).model_dump_json(indent=1) + "\n")
        write_text(path.with_suffix(".py"), render_module(title, {"forward": stage.graph}, own))
