"""Optimizers that people write. Each does one thing that torch's own never do."""

import torch


def parameters_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters, **settings):
        super().__init__(parameters, {"lr": 0.1, **settings})


class GlobalNorm(Plain):
    """Couples its parameters, and keeps what it learns in its group."""

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        parameters = [p for p in group["params"] if p.grad is not None]
        group["norm"] = group.get("norm", 0.0) + sum(p.grad.square().sum().item() for p in parameters)
        for parameter in parameters:
            parameter -= group["lr"] * parameter.grad / group["norm"] ** 0.5


class Decaying(torch.optim.SGD):
    """Changes weights that have no gradient, and hands on to its base class."""

    @torch.no_grad()
    def step(self):
        for parameter in parameters_of(self):
            parameter.mul_(0.99)
        super().step()


class Counting(Plain):
    """Counts its steps in itself, in its group, and in each state."""

    count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p -= group["lr"] * p.grad / (self.count + group["count"] + self.state[p]["count"])


class Aliasing(Plain):
    """Keeps its parameters' memory from its constructor, and assigns to `.data`."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.flat = [p.data.view(-1) for p in parameters_of(self)[1:]]

    def step(self):
        first, *others = parameters_of(self)
        first.data = first.data * 0.9
        for flat, parameter in zip(self.flat, others, strict=True):
            flat -= 0.1 * parameter.grad.view(-1)


class Guarded(torch.optim.SGD):
    """Raises on a gradient that is not finite."""

    def step(self):
        if not all(p.grad.isfinite().all() for p in parameters_of(self) if p.grad is not None):
            raise FloatingPointError("A gradient is not finite.")
        super().step()


class Halfway(Plain):
    """Raises in the middle of its second step."""

    @torch.no_grad()
    def step(self):
        self.count = vars(self).get("count", 0) + 1
        for index, parameter in enumerate(parameters_of(self)):
            if (self.count, index) == (2, 3):
                raise FloatingPointError
            parameter.mul_(0.9)
