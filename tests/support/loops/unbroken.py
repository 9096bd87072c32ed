"""The operations on what a capture takes whole though it looks like a graph break. Each leaves the model as it was."""

import torch
from torch.utils.checkpoint import checkpoint

from tests.support.loops.operations import ROWS, call, step
from tests.support.loops.registry import operation


def _backward(side, rows):
    loss = call(side, "inside", rows)
    side.losses.pop().backward()
    return loss


def _checkpointed(module, _, output):
    return output + checkpoint(lambda hidden: hidden @ module.weight, output, use_reentrant=True)


def _checkpointed_without_gradient(module, _, output):
    return output + checkpoint(lambda hidden: hidden @ module.weight, output.detach(), use_reentrant=True)


def _noise_of_no_width(module, _, output):
    bound = torch.tensor(output.size(0) * output.size(1)).double().rsqrt()
    return output + torch.zeros_like(output).uniform_(bound, bound)


HOOKS = {each.__name__[1:]: each for each in (_checkpointed, _checkpointed_without_gradient, _noise_of_no_width)}


@operation(2, HOOKS, ROWS)
def backward_with_hook(side, name, rows):
    side.losses.clear()
    with side.model.b.register_forward_hook(HOOKS[name]):
        return _backward(side, rows)


@operation(1, ROWS)
def sum_into_buffer(side, rows):
    def add(_, __, output):
        model.calls.add_(output.detach().sum())

    side.losses.clear()
    model = side.model
    model.has_summed = True  # From now on that buffer stays on the driver.
    with model.b.register_forward_hook(add):
        return _backward(side, rows)


@operation(1, ROWS)
def distil_feature(side, rows):
    side.losses.clear()
    features = vars(side).setdefault("features", {})
    with side.model.b.register_forward_hook(lambda _, __, output: features.update(hidden=output)):
        call(side, "inside", rows)
        (side.losses.pop() + features["hidden"].square().mean()).backward()
    return features["hidden"].detach()


@operation(1, ROWS)
def resize_and_back(side, rows):
    side.losses.clear()
    bias, found = side.model.b.bias, []
    for shape in ((1, -1), (-1,)):
        bias.grad, bias.data = None, bias.data.reshape(shape).clone()
        found += [_backward(side, rows), None if bias.grad is None else bias.grad.clone()]
    return found


@operation(2, [False, True])
def read_after_step(side, after_another_call):
    """Another call takes the output's place on the workers, so that it is made again."""
    side.losses.clear()
    _backward(side, 4)  # The step's snapshot, if one is due, comes before the call.
    side.model.reports = True
    output = side.model(*side.next_batch(4))
    output["loss"].backward()
    if after_another_call:
        side.model(*side.next_batch(4))["loss"].backward()
    side.model.reports = False
    if not isinstance(side.optimizers[0], torch.optim.LBFGS):
        step(side, "first")
    return output["wide"].detach()[:, :4]
