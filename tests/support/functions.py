"""Custom autograd Functions. `by_name` makes of each one that cannot be traced, which workers import from here."""

import random

import torch
from torch.autograd import Function

from planner.program.torch_internals import is_fake

SLOPE = 2.0
SEEN = []


class Reversed(Function):
    """Returns a view, and keeps a plain value."""

    @staticmethod
    def forward(ctx, x, strength=1.0):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Product(Function):
    """Has a weight, a wrong gradient for it, an optional argument, and outputs without gradients."""

    @staticmethod
    def forward(x, weight, bias=None):
        result = x @ weight.t()
        return result if bias is None else result + bias, None, result.argmax(-1), result.abs().sum(-1)

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(*inputs[:2])
        ctx.mark_non_differentiable(outputs[3])

    @staticmethod
    def backward(ctx, gradient, *_):
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        of_weight = 3 * rows.t() @ x.flatten(0, -2).to(rows.dtype)
        return gradient @ weight.to(rows.dtype), of_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


class Clamped(Function):
    """Its backward is not linear, and overwrites the gradient that it gets."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp_(-0.02, 0.02))


class ClippedByNorm(Function):
    """Only its backward mixes rows, and only for gradients larger than a comparison of the whole model has."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * (1000 / gradient.norm()).clamp(max=1))


class Averaged(Function):
    """Its backward depends on the number of rows."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.shape[0])


class Quantized(Function):
    """Its forward mixes rows, by less than the tolerance in float32."""

    @staticmethod
    def forward(ctx, x):
        step = x.abs().max() / 1000
        return (x / step).round() * step

    backward = staticmethod(lambda ctx, gradient: gradient)


class Damped(Function):
    """The gradient of its weight depends on the largest of all inputs, but only for huge ones."""

    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(x)
        return x + bias

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum(0) / (ctx.saved_tensors[0].max() / 1e9).clamp(min=1)


class Doubled(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, gradient: 5 * gradient)


class Dropped(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.rand_like(x) < 0.8
        return x * ctx.mask

    backward = staticmethod(lambda ctx, gradient: gradient * ctx.mask)


class Sloped(Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * SLOPE)


class Tracking(Function):
    @staticmethod
    def forward(ctx, x, total):
        total.add_(1)
        return x.clone()

    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class Collecting(Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, gradient):
        SEEN.append(1)
        return gradient


class Jittered(Function):
    forward = staticmethod(lambda ctx, x: x * random.random())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Settings:
    def __init__(self, scale, repeats):
        self.scale, self.repeats = scale, repeats


class Looped(Function):
    """Loops over its rows, takes an object with a tensor and a size, and returns other sizes."""

    @staticmethod
    def forward(ctx, x, settings, length):
        ctx.settings = settings
        return torch.stack([row[: length - 1].repeat(1, settings.repeats) * settings.scale for row in x])

    @staticmethod
    def backward(ctx, gradient):
        summed = gradient.unflatten(-1, (ctx.settings.repeats, -1)).sum(-2)
        return torch.nn.functional.pad(summed, (0, 0, 0, 1)), None, None


class Positive(Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(x.detach().numpy()[x.detach().numpy() > 0]))
    backward = staticmethod(lambda ctx, gradient: None)


def by_name(cls):
    """A subclass that takes only real tensors."""
    name = f"Named{cls.__name__}"

    def forward(*args):
        assert not is_fake(next(filter(torch.is_tensor, args)))
        return cls.forward(*args)

    forward.__wrapped__ = cls.forward
    return globals().setdefault(
        name, type(cls)(name, (cls,), {"forward": staticmethod(forward), "__module__": __name__})
    )


for _cls in (
    Reversed,
    Product,
    Clamped,
    ClippedByNorm,
    Averaged,
    Quantized,
    Damped,
    Doubled,
    Dropped,
    Sloped,
    Tracking,
):
    by_name(_cls)
