"""Each workload is a list of modules, so that the other contestants can cut it by hand."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from examples.gpt.model import Block

BATCH_SIZE, LENGTH, WIDTH, VOCAB = 32, 64, 256, 256
CALLS, LONG, LARGE_VOCAB = 16, 128, 12_288

LOOPS = {
    "gpt": ["batch"],
    "cnn": ["batch"],
    "albert": ["batch"],
    "lm": ["calls", "reads", "trainer"],
    "lora": ["calls", "reads", "trainer"],
    "mixed": ["calls"],
}
"""How planner is given each workload: as one batch; a row for each call; the same with each loss read at once; or the
same by Hugging Face's Trainer. The rivals always get the whole batch."""

IGNORED = -100


class Embeddings(nn.Module):
    def __init__(self, vocab=VOCAB, length=LENGTH):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, WIDTH), nn.Parameter(torch.zeros(length, WIDTH))

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions[: tokens.shape[1]]


class FirstToken(nn.Module):
    def forward(self, x):
        return x[:, 0]


def _with_ends(first, blocks, last):
    return [nn.Sequential(first, blocks[0]), *blocks[1:-1], nn.Sequential(blocks[-1], *last)]


def gpt():
    units = _with_ends(Embeddings(), [Block(WIDTH) for _ in range(12)], [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)])
    return units, *torch.randint(VOCAB, (2, BATCH_SIZE, LENGTH))


def albert():
    """One block, used 12 times, under a classifier."""
    units = _with_ends(Embeddings(), [Block(WIDTH)] * 12, [nn.LayerNorm(WIDTH), FirstToken(), nn.Linear(WIDTH, 2)])
    return units, torch.randint(VOCAB, (BATCH_SIZE, LENGTH)), torch.randint(2, (BATCH_SIZE,))


def cnn():
    widths = [3, 64, 64, 128, 128, 128, 256, 256, 256]
    units = [
        nn.Sequential(nn.Conv2d(widths[i], widths[i + 1], 3, padding=1), nn.ReLU(), *[nn.MaxPool2d(2)] * (i in (1, 4)))
        for i in range(8)
    ]
    units[-1].extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)])
    return units, torch.randn(BATCH_SIZE, 3, 32, 32), torch.randint(10, (BATCH_SIZE,))


def lm():
    """The GPT with longer rows, and a large head that is tied to its embedding."""
    first, head = Embeddings(LARGE_VOCAB, LONG), nn.Linear(WIDTH, LARGE_VOCAB, bias=False)
    head.weight = nn.init.normal_(first.tokens.weight, std=0.02)
    blocks = [Block(WIDTH) for _ in range(12)]
    units = [nn.Sequential(first, blocks[0]), *blocks[1:], nn.Sequential(nn.LayerNorm(WIDTH), head)]
    return units, *torch.randint(LARGE_VOCAB, (2, CALLS, LONG))


def lora():
    import peft

    units, *batch = lm()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["qkv", "out"]), nn.Sequential(*units))
    return units, *batch


def mixed():
    """Rows of 32 to 128 tokens. torch's pipelines need one shape, so they get them padded."""
    units, x, target = lm()
    for row, length in zip(target, torch.linspace(32, LONG, CALLS)[torch.randperm(CALLS)], strict=True):
        row[int(length) :] = IGNORED
    return units, x, target


WORKLOADS = {each.__name__: each for each in (gpt, cnn, albert, lm, lora, mixed)}


def build(name):
    torch.manual_seed(0)
    return WORKLOADS[name]()


def rows(x, target):
    """Each row as a batch of its own, without its padding."""
    lengths = (target != IGNORED).sum(1).tolist()
    return [(x[i : i + 1, :length], target[i : i + 1, :length]) for i, length in enumerate(lengths)]


def criterion(output, target):
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


class WithLoss(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.units = nn.Sequential(*units)

    def forward(self, x, target):
        return criterion(self.units(x), target)


class Contestant(NamedTuple):
    step: object
    facts: object = dict
    close: object = dict


def adamw(parameters):
    return torch.optim.AdamW([{"params": [each for each in parameters if each.requires_grad]}], lr=1e-4)


def stepping(optimizer, forward_and_backward):
    def step():
        optimizer.zero_grad()
        forward_and_backward()
        optimizer.step()

    return step
