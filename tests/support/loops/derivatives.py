"""The operations that ask autograd for more than `backward()`: hooks, chosen gradients, and second derivatives."""

import contextlib

import torch
from torch.func import functional_call

from tests.support.loops.edits import WHICH
from tests.support.loops.registry import OPERATIONS, SKIPPED, operation


def _trained(side, which):
    return [parameter for parameter in side.parameters(which) if parameter.requires_grad]


def _loss(side, form, rows):
    OPERATIONS["call"].function(side, form, rows)
    return side.losses.pop()


@operation(8, ["keep", "norm", "clamp", "scale", "after"], WHICH, ["before", "between"], ["inside", "penalty_before"])
def hooked_backward(side, how, which, when, form):
    """Two calls and one backward. The hooks are added before the calls, or between them and the backward."""
    seen = {}

    def register(number, parameter):
        own = seen.setdefault(number, [])
        if how == "after":
            return parameter.register_post_accumulate_grad_hook(lambda p: own.append(p.grad.mul_(0.5).clone()))
        hooks = {
            "keep": own.append,
            "norm": lambda gradient: own.append(gradient.norm()),
            "clamp": lambda gradient: gradient.clamp(-0.05, 0.05),
            "scale": lambda gradient: gradient * (1 + number),
        }
        return parameter.register_hook(hooks[how])

    with contextlib.ExitStack() as stack:
        loss = _loss(side, form, 4) + _loss(side, "inside", 3) if when == "between" else None
        for number, parameter in enumerate(_trained(side, which)):
            stack.enter_context(register(number, parameter))
        (_loss(side, form, 4) + _loss(side, "inside", 3) if loss is None else loss).backward()
    return seen


@operation(6, ["grad", "inputs"], WHICH, ["inside", "penalty_after", "module_before"])
def chosen_gradients(side, how, which, form):
    if not (parameters := _trained(side, which)):
        return SKIPPED
    loss = _loss(side, form, 4)
    return (
        loss.backward(inputs=parameters)
        if how == "inputs"
        else torch.autograd.grad(loss, parameters, allow_unused=True)
    )


@operation(5, ["input", "parameters"], [4, 6])
def gradient_penalty(side, of, rows):
    if side.model.function:  # Not all of those have a second derivative.
        return SKIPPED
    x, labels = side.next_batch(rows)
    loss, side.called = side.model(x.requires_grad_(), labels), side.parallel
    chosen = [x] if of == "input" else [x, *_trained(side, "matrices")]
    slopes = torch.autograd.grad(loss, chosen, create_graph=True)
    (loss + 0.1 * sum(slope.square().sum() for slope in slopes)).backward()
    return x.grad


@operation(3, WHICH)
def call_with_other_weights(side, which):
    chosen = set(side.parameters(which))
    others = {name: 0.9 * parameter for name, parameter in side.model.named_parameters() if parameter in chosen}
    x, labels = side.next_batch(4)
    (loss := functional_call(side.model, others, (x.requires_grad_(), labels))).backward()
    return loss.detach()
