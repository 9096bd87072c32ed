"""`planner keygen`"""

from pathlib import Path
from typing import Annotated

import typer

from planner.errors import ConfigError


def keygen(
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the key.")] = Path("cluster.key"),
    force: Annotated[bool, typer.Option("--force", help="Replace a key that is already there.")] = False,
) -> None:
    """Make the cluster's credentials."""
    from planner.protocol.credentials import Credentials

    if output.is_dir():
        raise ConfigError(f"{output} is a folder. Name a file, such as {output / 'cluster.key'}.")
    if output.exists() and not force:
        raise ConfigError(
            f"{output} exists, and workers that hold it would refuse a new key. Keep it, or replace it with --force."
        )
    credentials = Credentials.generate()
    credentials.save(output)
    typer.echo(f"Wrote {output} (fingerprint {credentials.fingerprint}).")
    typer.echo(
        "Whoever holds it can use your workers. Copy it to each machine with `scp -p`, and run there:\n"
        f"  planner worker --listen 0.0.0.0:7070 --key {output.name}",
        err=True,
    )
