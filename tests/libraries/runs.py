"""Runs a script in this process, plainly, under `planner launch` or with one added line, and compares the runs."""

import contextlib
import json
import os
import re
import runpy
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import planner
from planner.cli import launched as command
from planner.cli.main import main
from planner.frontend.graph_cache import GraphCache
from planner.frontend.optimizers.stepping import parameters_of
from planner.frontend.pipeline import job_of
from planner.launch.job import LaunchedJob
from planner.program.optimizers import is_rebuilt
from tests.support.device import ON_A_CARD

OPTIONS = {"stages": 2, "microbatch_size": 4}
FLOAT32, BF16, BF16_WEIGHTS = 1e-3, 0.03, 0.08
"""The share of its norm by which a gradient may differ. In bf16, micro-batches round otherwise than a whole batch."""


@dataclass
class Run:
    variables: dict = field(default_factory=dict)
    first: dict = field(default_factory=dict)
    """Each trained parameter's value before its first step."""
    gradients: list = field(default_factory=list)
    """For each step, the gradient of each parameter that has one."""
    pipes: list = field(default_factory=list)
    early: list = field(default_factory=list)
    """The pipelines of the calls before the training."""
    told: list = field(default_factory=list)
    captures: int = 0
    """How many were sent to the workers."""

    def before_step(self, optimizer, *_):
        if not is_rebuilt(optimizer):
            self.first |= {p: p.detach().cpu().clone() for p in parameters_of(optimizer) if p not in self.first}

    def after_step(self, optimizer, *_):
        if not is_rebuilt(optimizer):
            self.gradients.append({p: p.grad.cpu().clone() for p in parameters_of(optimizer) if p.grad is not None})


@contextlib.contextmanager
def _watched(script, arguments, folder):
    """Record a run, and leave the process as it was."""
    run, make, add = Run(), planner.Pipeline.__init__, GraphCache.add
    stop, caches = LaunchedJob.stop, []

    def replacing(job, model):
        """A pipeline for inference that gives way to one for training counts apart."""
        run.early.append(run.pipes.pop(run.pipes.index(job.pipes[model])))
        run.captures -= sum(cache is job_of(run.early[-1]).graphs for cache in caches)
        stop(job, model)

    def counting(cache, guarded):
        caches.append(cache)
        run.captures += 1
        add(cache, guarded)

    folder.mkdir(exist_ok=True)
    environment = dict(os.environ)
    with (
        pytest.MonkeyPatch.context() as patch,
        register_optimizer_step_pre_hook(run.before_step),
        register_optimizer_step_post_hook(run.after_step),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", planner.PlannerWarning)
        patch.chdir(folder)
        patch.setattr(sys, "argv", [str(script), *arguments])
        patch.setattr(sys, "path", [str(script.parent), *sys.path])
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        patch.setattr(planner.Pipeline, "__init__", lambda pipe, *args: make(pipe, *args) or run.pipes.append(pipe))
        patch.setattr(GraphCache, "add", counting)
        patch.setattr(LaunchedJob, "stop", replacing)
        patch.setattr(torch.cuda, "device_count", lambda: int(ON_A_CARD))  # Or a plain Trainer uses `DataParallel`.
        patch.setattr(command, "say", run.told.append)
        try:
            yield run
        finally:
            for pipe in run.pipes:
                pipe.close()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            os.environ.clear()
            os.environ.update(environment)


def plainly(script, arguments, folder):
    with _watched(script, arguments, folder) as run:
        run.variables = runpy.run_path(str(script), run_name="__main__")
    return run


def launched(script, arguments, folder, cluster):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    with _watched(script, arguments, folder) as run:
        Path("cluster.json").write_text(json.dumps(cluster))
        with pytest.raises(SystemExit) as ended:
            main(["launch", *flags, str(script), *arguments])
        assert not ended.value.code, run.told
        run.variables = vars(sys.modules["__main__"])
    run.told = [
        line for line in run.told if not re.match(r"Parallelizing |\S+ trains now|\S+:\d+: ", line)
    ]  # Others' warnings.
    return run


def with_a_line(script, arguments, folder, cluster, *, models, before):
    """The line parallelizes the expressions in `models`. It comes before the one that starts with `before`."""
    lines = script.read_text().splitlines()
    [place] = [number for number, line in enumerate(lines) if line.startswith(before)]
    calls = [f"planner.parallelize({model}, cluster='cluster.json', **{OPTIONS})" for model in models]
    lines.insert(place, "; ".join(["import planner", *calls]))
    with _watched(script, arguments, folder) as run, warnings.catch_warnings(record=True) as caught:
        Path("cluster.json").write_text(json.dumps(cluster))
        Path("edited.py").write_text("\n".join(lines))
        run.variables = runpy.run_path(str(folder / "edited.py"), run_name="__main__")
    run.told = [str(warning.message) for warning in caught if warning.category is planner.PlannerWarning]
    return run


def assert_close(actual, expected, share, what):
    """Each tensor to a share of its norm, or for one that is zero but for rounding, of a thousandth of the largest."""
    assert actual.keys() == expected.keys(), what
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items()}
    floor = max(norms.values()) / 1000
    assert floor > 0, f"{what}: all are zero"
    errors = {
        name: float((actual[name].double() - tensor.double()).norm()) / max(norms[name], floor)
        for name, tensor in expected.items()
    }
    assert not {name: error for name, error in errors.items() if not error <= share}, what


def _as_tensors(value):
    """Wrapper subclasses by their parts."""
    if isinstance(value, dict):
        return {name: _as_tensors(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_tensors(item) for item in value]
    if hasattr(value, "__tensor_flatten__"):
        return {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    return torch.as_tensor(value) if isinstance(value, (np.ndarray, np.generic, int, float)) else value


def _training(run, model):
    """By name: each step's gradients, how far each trained weight has moved, and the rest of the state."""
    module = eval(model, run.variables)
    names = {parameter: name for name, parameter in module.named_parameters()}
    gradients = [{names[p]: gradient for p, gradient in step.items()} for step in run.gradients]
    moves = {names[p]: p.detach().cpu().double() - run.first[p].double() for step in run.gradients for p in step}
    trained = {name for name, p in module.named_parameters(remove_duplicate=False) if names[p] in moves}
    return gradients, moves, {name: x for name, x in module.state_dict().items() if name not in trained}


def assert_same_run(run, plain, model, share):
    """Compare the training of the expression `model`, and the script's `result`."""
    (gradients, moves, rest), (plain_gradients, plain_moves, plain_rest) = (
        _training(run, model),
        _training(plain, model),
    )
    assert len(gradients) == len(plain_gradients) > 1
    for step, (actual, expected) in enumerate(zip(gradients, plain_gradients, strict=True)):
        assert_close(actual, expected, share, f"the gradients of step {step}")
        for name, gradient in expected.items():  # Adam makes a whole step of an element that is mere rounding.
            rounding = (actual[name] - gradient).abs() > 0.1 * gradient.abs()
            moves[name][rounding] = plain_moves[name][rounding] = 0
    assert_close(moves, plain_moves, max(share, 0.01), "the moves of the weights")
    torch.testing.assert_close(_as_tensors(rest), _as_tensors(plain_rest), rtol=0, atol=0)
    results = [_as_tensors(each.variables.get("result")) for each in (run, plain)]
    torch.testing.assert_close(*results, rtol=share, atol=share / 10)
