"""The operation that has captures meet blocks which look alike, and of which one differs."""

import functools

import torch
from torch import nn

from tests.support.loops.operations import train
from tests.support.loops.registry import operation
from tests.support.loops.state import WIDTH, numbers

DIFFERENCES = ["nothing", "attribute", "hook", "shape", "in place"]


class LikeBlock(nn.Module):
    def __init__(self, seed, inner=4):
        super().__init__()
        self.up, self.down = numbers(seed, WIDTH, inner) / 2, numbers(seed + 1, inner, WIDTH) / 2
        self.shift, self.in_place = 1, False

    def forward(self, x):
        hidden = x @ self.up
        if self.in_place:
            hidden[:, :1].mul_(2)
        return x + torch.tanh(hidden[:, : self.down.shape[0]] @ self.down).roll(self.shift, 1)


def _blocks(difference):
    blocks = [LikeBlock(seed, 5 if (seed, difference) == (2, "shape") else 4) for seed in range(4)]
    blocks[2].shift, blocks[2].in_place = 1 + (difference == "attribute"), difference == "in place"
    if difference == "hook":
        blocks[2].register_forward_hook(_halves)
    return blocks


def _halves(module, inputs, output):
    return output / 2


def _through(blocks, module, inputs):
    return functools.reduce(lambda x, block: block(x), blocks, inputs[0])


@operation(3, DIFFERENCES)
def train_through_like_blocks(side, difference):
    side.losses.clear()
    with side.model.c.register_forward_pre_hook(functools.partial(_through, _blocks(difference))):
        return train(side, "inside", 5)
