"""The arguments and the solver's flags that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from planner.errors import ConfigError

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model.py.")]
SourcePath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model.py, or a profile.json.")]
ClusterPath = Annotated[Path, typer.Argument(metavar="CLUSTER", help="A cluster.json.")]
PlanPath = Annotated[Path, typer.Argument(metavar="PLAN", help="A plan.json.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="Measure again, whatever the cache holds.")]
Overlap = Annotated[bool, typer.Option(help="Let a training call return before it has run, so that calls overlap.")]
WaitForDevices = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for lost devices that the job needs.")
]
Estimate = Annotated[bool, typer.Option("--estimate", help="Use datasheet figures, and contact no device.")]
FiguresPath = Annotated[Path | None, typer.Option(help="Your own figures of devices, for --estimate.")]

WAIT_S = 1800
MODEL, CLUSTER, PLAN, TIMELINE = map(Path, ("model.py", "cluster.json", "plan.json", "timeline.json"))

_SOLVER_FLAGS: dict[str, tuple[Any, str, str]] = {
    "stages": (int, "N", "Use exactly this many stages."),
    "stages_per_device": (int, "N", "The most stages on one device. The solver's choice by default."),
    "calls_per_step": (int, "N", "The calls of the model whose gradients add up to one optimizer step."),
    "microbatch_size": (int, "N", "The samples that one device runs at a time."),
    "schedule": (str, "1f1b|gpipe", "The order of forwards and backwards."),
    "max_replicas": (int, "N", "The most devices in one stage. Unlimited by default."),
    "use_all_devices": (bool, "", "Leave no device out, even if it slows the job."),
    "recompute": (bool, "", "Recompute activations in every stage, or in none."),
    "defer": (bool, "", "Let stages leave their weights' gradients for idle time (default), or not."),
    "compress": (str, "bf16|int8", "Round what crosses slow links. It changes the training."),
    "chunk_loss": (bool, "", "Run the head and its loss in chunks, or not. The solver's choice by default."),
    "split": (bool, "", "Split the largest matrices across devices, or not. The solver's choice by default."),
    "offload": (bool, "", "Keep frozen weights and optimizer state off the devices, or not. The solver's by default."),
    "pin": (list[str], "LAYER=DEVICE", "Run a layer, by name or index, on this device. May be repeated."),
    "exclude": (list[str], "DEVICE", "Leave this device out. May be repeated."),
    "objective": (str, "step|bottleneck", "Minimise the step time (default), or the slowest stage or link."),
    "time_limit": (float, "SECONDS", "Stop searching after this long. 30 by default."),
    "solver": (str, "NAME", "ortools (default), or through PuLP cbc, gurobi or cplex."),
}


def with_solver_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Put the solver's flags in the place of a command's `options`, which receives those that were given."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        from planner.spec.options import Options

        flags = {name: arguments.pop(name) for name in _SOLVER_FLAGS}
        options = {name: value for name, value in flags.items() if value is not None and value != []}
        if "pin" in options:
            options["pin"] = _pins(options["pin"])
        # A mistyped flag should not wait for the profiling to end.
        Options.of(**options)
        command(**arguments, options=options)

    own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "options"]
    set_parameters(wrapper, [*own, *(_flag(name, *details) for name, details in _SOLVER_FLAGS.items())])
    return wrapper


def set_parameters(wrapper: Callable[..., None], parameters: list[inspect.Parameter]) -> None:
    """Have typer take these for the parameters of a function that wraps a command."""
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    del wrapper.__wrapped__  # type: ignore[attr-defined]


def _flag(name: str, kind: Any, metavar: str, help_text: str) -> inspect.Parameter:
    word = name.replace("_", "-")
    flag = f"--{word}/--no-{word}" if kind is bool and name != "use_all_devices" else f"--{word}"
    option = typer.Option(flag, metavar=metavar or None, help=help_text, show_default=False, rich_help_panel="Solver")
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _pins(entries: list[str]) -> dict[str, str]:
    pins: dict[str, str] = {}
    for entry in entries:
        layer, _, device = entry.partition("=")
        if not layer or not device or pins.setdefault(layer, device) != device:
            raise ConfigError(f"--pin {entry} cannot be used. Name each layer once, as in --pin lm_head=desk.")
    return pins


def check_output(output: Path | None, *inputs: Path | None, flag: str = "-o") -> None:
    """Refuse before the work what would fail, or destroy an input, after it."""
    if output is None:
        return
    if output.is_dir():
        raise ConfigError(f"{output} is a folder. Give {flag} the name of a file.")
    if any(path is not None and path.resolve() == output.resolve() for path in inputs):
        raise ConfigError(f"{output} is an input of this command. Give {flag} another name.")
