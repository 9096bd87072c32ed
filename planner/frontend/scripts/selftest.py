"""A tiny training run that shows whether a chain of devices works."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import nn

from planner.frontend.pipeline import parallelize
from planner.spec.cluster import Cluster

_STEPS = 3


def train_briefly(cluster: Cluster, devices: Sequence[str]) -> float:
    """Train with one layer on each device, in this order. Returns the largest difference from plain PyTorch."""
    cluster = Cluster.load(cluster)
    cluster = cluster.without(*(device.name for device in cluster.devices if device.name not in devices))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in devices))
        inputs, targets = torch.randn(2, 4, 16)
    plain = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, plain)]
    pin = {f"{index}.0": device for index, device in enumerate(devices)}
    with parallelize(model, optimizers[0], cluster, pin=pin, stages=len(devices), microbatch_size=2, recover=False):
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            for _ in range(_STEPS):
                optimizer.zero_grad()
                nn.functional.mse_loss(each(inputs), targets).backward()
                optimizer.step()
    return max((a - b).abs().max().item() for a, b in zip(model.parameters(), plain.parameters(), strict=True))
