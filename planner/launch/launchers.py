"""Has the commands of accelerate and TRL start one process, as on one GPU, where by default they start one for each."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from planner import patches
from planner.errors import ConfigError

_REASON = "One process drives all GPUs."


def starting_one_process() -> Iterator[AbstractContextManager[Any]]:
    """The patches on those commands."""
    yield patches.after_import("accelerate.commands.launch", _patch_accelerate, "launch")
    yield patches.after_import("trl.cli.commands.training", _patch_trl, "launch")


def _patch_accelerate(library: Any) -> Iterator[patches.Patch]:
    def launch(plain: Any, args: Any) -> Any:
        configured = args.config_file is not None or os.path.isfile(library.default_config_file)
        if args.num_processes is None and not (configured or args.multi_gpu):
            args.num_processes = 1
        return plain(args)

    yield patches.wrap(library, "launch_command", launch, "launch", _REASON)


def _patch_trl(library: Any) -> Iterator[patches.Patch]:
    def run(plain: Any, *args: Any, **kwargs: Any) -> Any:
        with patches.wrap(torch.accelerator, "device_count", lambda count: min(count(), 1), "thread", _REASON):
            return plain(*args, **kwargs)

    yield patches.wrap(library.TrainingCommand, "run", run, "launch", _REASON)


def refuse_ranks() -> None:
    """Raise if the script is one of several ranks, each of which would take the whole cluster."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():  # noqa: SIM102
        if (count := torch.distributed.get_world_size()) > 1:
            raise ConfigError(
                f"The script runs as one of {count} ranks, but one process drives the whole cluster. Leave out "
                "`--nproc_per_node`, `--num_processes` or accelerate's configuration for several GPUs, and multiply "
                f"the batch size by {count}."
            )
