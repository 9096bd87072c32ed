"""Optimizers and schedulers, on workers against plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support.parity import compare, hand_plan
from tests.support.tiny import CHAIN, train, words

pytestmark = pytest.mark.usefixtures("workers")


OPTIMIZERS = [
    n for n, c in vars(torch.optim).items() if isinstance(c, type) and n not in ("Optimizer", "LBFGS", "SparseAdam")
]


@pytest.mark.parametrize("name", [*OPTIMIZERS, "fused"])
def test_optimizer_with_parameter_groups(name, same):
    def build(parameters):
        parameters = [p for p in parameters if p.dim() == 2 or name != "Muon"]
        groups = [{"params": parameters[:2], "lr": 0.02}, {"params": parameters[2:]}]
        return torch.optim.AdamW(groups, fused=True) if name == "fused" else getattr(torch.optim, name)(groups, lr=0.01)

    same(train, optimizer=build)


@pytest.mark.parametrize("step_on", ["workers", "driver"])
def test_sparse_gradients(step_on, cluster):
    model = nn.Sequential(nn.Embedding(11, 4, sparse=True), nn.Linear(4, 2)).double()

    def loop(model, optimizer):
        for seed in range(3):
            model(words(seed)["ids"]).square().mean().backward()
            optimizer.step()

    plan = hand_plan(model, (words(0)["ids"],), cluster(), CHAIN[:2])
    compare(
        model,
        loop,
        cluster(),
        optimizer=lambda p: torch.optim.SparseAdam([next(p)], lr=0.1),
        plan=plan,
        step_on=step_on,
    )


def test_every_scheduler(same):
    makers = [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
        lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
        lambda o: lr_scheduler.StepLR(o, 1),
        lambda o: lr_scheduler.MultiStepLR(o, [1]),
        lambda o: lr_scheduler.PolynomialLR(o),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ConstantLR(o)], [1]),
        lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(o, 0.5)]),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    ]

    def loop(model, optimizer):
        for make in makers:
            optimizer.param_groups[0]["lr"] = 0.05
            scheduler = make(optimizer)
            for seed in range(3):
                train(model, optimizer, [seed])
                scheduler.step(*[seed] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))

    same(loop)
