"""Small float64 models, which capture in a fraction of a second and can be compared to 1e-9."""

from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from planner.frontend import capturing
from tests.support.device import DEVICE
from tests.support.parity import compare, hand_plan

VOCAB, WIDTH = 11, 8
CHAIN = [["w0"], ["w1"], ["w2"]]


class Language(nn.Module):
    """Tied embeddings, a skip over all blocks, a parameter that is never used, and ignored labels."""

    def __init__(self, dropout=0.0, width=WIDTH):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, ids, labels=None):
        skip = hidden = self.embed(ids)
        for block in self.blocks:
            hidden = hidden + self.dropout(torch.tanh(block(hidden)))
        logits = self.head(hidden + skip)
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), "logits": logits}


def language(**options):
    torch.manual_seed(0)
    return Language(**options).to(DEVICE, torch.float64)


def words(seed, rows=6, length=5):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCAB, (rows, length), generator=generator)
    labels = ids.masked_fill(torch.rand(rows, length, generator=generator) < 0.3, -100)
    return {"ids": ids.to(DEVICE), "labels": labels.to(DEVICE)}


class Custom(nn.Module):
    """Three linear layers, and any forward."""

    def __init__(self, forward, **members):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)
        self.to(DEVICE, torch.float64)

    def chain(self, x):
        return self.c(self.b(self.a(x).tanh()).tanh())

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def numbers(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def train(model, optimizer, seeds=range(3), **sizes):
    losses = []
    for seed in seeds:
        optimizer.zero_grad()
        loss = model(**words(seed, **sizes))["loss"]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def outputs_loop(model, optimizer):
    for seed in range(2):
        optimizer.zero_grad()
        model(words(seed)["ids"])["logits"].logsumexp(0).std().backward()
        optimizer.step()


def language_plan(cluster, groups=CHAIN, **options):
    return hand_plan(language(), words(0), cluster, groups, **options)


def counted_captures():
    return mock.patch.object(capturing, "capture_off_the_gpu", wraps=capturing.capture_off_the_gpu)


def captures(model, loop, cluster, **options):
    """Compare a loop over a `Custom` model on three stages. Returns the number of captures, and the warnings."""
    plan = hand_plan(Custom(Custom.chain), (numbers(4, 4),), cluster(), CHAIN)
    plan = plan.model_copy(update={"profile": plan.profile.model_copy(update={"provenance": {}})})
    with counted_captures() as capture:
        _, notes = compare(model, loop, cluster(), plan=plan, **options)
    return capture.call_count, notes
