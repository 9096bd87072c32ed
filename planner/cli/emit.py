"""`planner emit`: write the stage programs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import MODEL, PLAN, ModelPath, PlanPath
from planner.cli.output import AsJson, print_json, results
from planner.errors import ConfigError


def emit(
    model: ModelPath = MODEL,
    plan: PlanPath = PLAN,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("stages"),
    as_json: AsJson = False,
) -> None:
    """Write each stage's program, readable, with a train.py that runs them."""
    from planner.spec.plan import Plan

    if not plan.exists():
        raise ConfigError(f"There is no {plan}. Write one with `planner solve -o {plan}`.")
    chosen = Plan.load(plan)
    with results() as console:
        from planner.frontend.scripts.script import load_script, user_errors
        from planner.runtime.emit import emit as write_stages

        script = load_script(model)
        module = script.build_model()
        optimizer = script.build_optimizer(module)
        args, kwargs, target = script.split(script.example_batch())
        with user_errors(script.path, always=False):
            write_stages(
                module, args, kwargs, chosen, output, optimizer=optimizer, loss_fn=script.loss_fn, target=target
            )
        files = sorted(str(path) for path in output.rglob("*") if path.is_file())
        if as_json:
            print_json(console, {"directory": str(output), "files": files})
        else:
            console.print(*files, f"Train with: python {output / 'train.py'}", sep="\n", soft_wrap=True)
