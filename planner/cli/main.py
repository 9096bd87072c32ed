"""The `planner` command. Each subcommand imports what is heavy only when it runs."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from planner.cli.doctor import doctor
from planner.cli.emit import emit
from planner.cli.init import init
from planner.cli.keygen import keygen
from planner.cli.launch import SETTINGS, launch
from planner.cli.output import say
from planner.cli.profile import profile
from planner.cli.report import report
from planner.cli.run import run
from planner.cli.simulate import simulate
from planner.cli.solve import solve
from planner.cli.sweep import sweep
from planner.cli.top import top
from planner.cli.up import down, up
from planner.cli.worker import worker
from planner.errors import PlannerError

_PANELS = {
    "Train": (launch, init, profile, solve, emit, run),
    "Understand": (top, report, simulate, sweep),
    "Join machines": (up, down, keygen, worker, doctor),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"planner {version('pipeline-planner')}")
        raise typer.Exit


def _root(
    _version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Train one PyTorch model across unlike devices: profile it, solve for the best pipeline, run it."""


def _application() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for panel, commands in _PANELS.items():
        for command in commands:
            app.command(rich_help_panel=panel, context_settings=SETTINGS if command is launch else None)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
        try:
            _application()(args=arguments, prog_name="planner")
        except PlannerError as error:
            say(f"Error: {error}")
            sys.exit(1)
