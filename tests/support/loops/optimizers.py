"""The optimizers that loops draw. All are smooth in the gradient, so that rounding errors stay small."""

from functools import partial

import torch
from torch import optim


class StepRefused(Exception):
    """Raised by a user's optimizer."""


def _with_gradients(optimizer):
    return [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class Decaying(optim.SGD):
    """Shrinks every weight, with or without a gradient."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.mul_(0.97)
        super().step()


class Guarded(optim.SGD):
    """Raises on a huge gradient, before it changes anything."""

    def step(self):
        if any(p.grad.abs().max() > 1e5 for _, p in _with_gradients(self)):
            raise StepRefused
        super().step()


class Trusting(optim.Optimizer):
    """Assumes that every parameter has a gradient, and so raises half-way where one has none."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                speed = self.state[p].setdefault("speed", torch.zeros_like(p))
                p -= group["lr"] * speed.lerp_(p.grad, 0.5)


class Adaptive(optim.Optimizer):
    """Learns one step size from all gradients, and keeps it in `param_groups`, as Prodigy does."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "squares": 1.0})

    @torch.no_grad()
    def step(self):
        for group, p in _with_gradients(self):
            group["squares"] += p.grad.square().sum().item()
        for group, p in _with_gradients(self):
            p.data.add_(p.grad, alpha=-group["lr"] / group["squares"] ** 0.5)


class Counting(optim.SGD):
    """Counts its steps in an attribute. Every second one raises after its first parameter."""

    count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group, p in _with_gradients(self):
            p.sub_(p.grad, alpha=group["lr"] / self.count)
            if self.count % 2 == 0:
                raise StepRefused


class Averaging(optim.Optimizer):
    """Moves the weights in `train()` and `eval()`, as the schedule-free optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "training": True})

    @torch.no_grad()
    def train(self, mode=True):
        for group in self.param_groups:
            if group["training"] != mode:
                group["training"] = mode
                for p in (p for p in group["params"] if "z" in self.state[p]):
                    p.lerp_(self.state[p]["z"], 0.2 if mode else -0.25)

    def eval(self):
        self.train(False)

    @torch.no_grad()
    def step(self):
        self.train()
        for group, p in _with_gradients(self):
            z = self.state[p].setdefault("z", p.clone())
            p.lerp_(z.sub_(p.grad, alpha=group["lr"]), 0.5)


_ADAPTIVE = {"lr": 0.02, "eps": 1e-3}
SEPARABLE = {
    "sgd": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "nesterov_foreach": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, foreach=True),
    "sgd_fused": partial(optim.SGD, lr=0.1, fused=True),
    "adamw": partial(optim.AdamW, **_ADAPTIVE),
    "adamw_fused": partial(optim.AdamW, **_ADAPTIVE, fused=True),
    "adam_foreach": partial(optim.Adam, **_ADAPTIVE, amsgrad=True, foreach=True),
    "adagrad": partial(optim.Adagrad, **_ADAPTIVE),
    "rmsprop": partial(optim.RMSprop, **_ADAPTIVE, momentum=0.5),
    "decaying": partial(Decaying, lr=0.1),
    "guarded": partial(Guarded, lr=0.05, momentum=0.9),
}
"""Those that may step on the workers: they treat each parameter alone, and raise only before any change."""

OPTIMIZERS = SEPARABLE | {
    "trusting": partial(Trusting, lr=0.1),
    "adaptive": partial(Adaptive, lr=0.1),
    "counting": partial(Counting, lr=0.1),
    "averaging": partial(Averaging, lr=0.1),
    "lbfgs": partial(optim.LBFGS, lr=0.2, max_iter=2, history_size=2),
}
