"""`planner` and `python -m planner`. On a Python that is too old for a driver, the only command is `worker`."""

import sys

import planner
from planner.errors import PlannerError


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if not planner.TOO_OLD_TO_DRIVE:
        from planner.cli.main import main as any_command

        return any_command()
    if sys.argv[1:2] != ["worker"]:
        sys.exit(f"Error: {planner.TOO_OLD_TO_DRIVE}")
    import typer

    from planner.cli.worker import worker

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(worker)
    try:
        app(args=sys.argv[2:], prog_name="planner worker")
    except PlannerError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
