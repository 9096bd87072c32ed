"""`planner init`: a first model and a cluster of this machine."""

from __future__ import annotations

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from planner.cli.output import AsJson, print_json, results
from planner.errors import ConfigError

_MODEL = '''\
"""What `planner` trains. Put your own model and data here."""

import torch
from torch import nn

FEATURES, WIDTH, CLASSES, BATCH = 64, 512, 10, 256


def build_model():
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(8)]
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), *blocks, nn.Linear(WIDTH, CLASSES))


def example_batch():
    """The model's arguments, and then the target. The first dimension is the batch size."""
    inputs = torch.randn(BATCH, FEATURES)
    return inputs, inputs[:, :CLASSES].argmax(dim=1)


def loss_fn(output, target):
    """Optional: leave it out if the model returns its loss."""
    return nn.functional.cross_entropy(output, target)


def build_optimizer(model):
    """Optional: the default is AdamW."""
    return torch.optim.AdamW(model.parameters(), lr=3e-4)


def batches():
    """Optional: the data for `planner run`. A DataLoader will do."""
    for _ in range(50):
        yield example_batch()
'''


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the two files.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a working model.py, and a cluster.json for this machine."""
    from planner.spec.files import write_text

    model, cluster = folder / "model.py", folder / "cluster.json"
    missing = [path for path in (model, cluster) if force or not path.exists()]
    if not missing:
        raise ConfigError(f"{model} and {cluster} exist. Name another folder, or pass --force to replace them.")
    with results() as console:
        for path in missing:
            write_text(path, _MODEL if path == model else _cluster_text())
        if as_json:
            print_json(console, {"written": [str(path) for path in missing]})
            return
        for path in (model, cluster):
            console.print(f"Wrote {path}" if path in missing else f"Kept {path}", soft_wrap=True)
        console.print(f"Next: planner run {shlex.join([str(model), str(cluster)])}", soft_wrap=True)


def _cluster_text() -> str:
    import psutil
    import torch

    from planner.program.accelerators import local_gpus

    devices: list[dict[str, Any]]
    devices = [{"name": f"gpu{index}", "device": device} for index, device in enumerate(local_gpus())]
    if not devices:
        threads = max(1, min(torch.get_num_threads(), psutil.cpu_count(logical=False) or 1) // 2)
        devices = [{"name": f"cpu{index}", "device": "cpu", "threads": threads} for index in range(2)]
    entries = ",\n".join(f"    {json.dumps(device)}" for device in devices)
    return f'{{\n  "devices": [\n{entries}\n  ]\n}}\n'
