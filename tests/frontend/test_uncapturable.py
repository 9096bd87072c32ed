"""Each kind of forward that no capture holds whole trains as in plain PyTorch: in pieces, or on the driver."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import planner
from tests.support.device import DEVICE, ON_A_CARD
from tests.support.parity import assert_same, assert_same_training, sgd
from tests.support.tiny import Custom, numbers

KINDS = {}


def kind(function):
    """Register `function(model, seen)`, which prepares a model and gives what is done between its second and third
    layer. What it appends to `seen` is compared too."""
    KINDS[function.__name__] = function
    return function


@kind
def mixes_samples(model, seen):
    return lambda h: h - h.mean(0) + h.cumsum(0)


@kind
def backward_hook(model, seen):
    model.b.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]) or (2 * inputs[0],))
    return lambda h: h


@kind
def branch_on_a_counter(model, seen):
    model.calls = 0

    def between(h):
        model.calls += 1
        return h * 2 if model.calls % 2 else h

    return between


@kind
def pythons_random_and_a_generator(model, seen):
    generator = torch.Generator(DEVICE).manual_seed(1)
    return lambda h: h * random.random() + torch.rand(h.shape, generator=generator, device=h.device)


@kind
def makes_text(model, seen):
    return lambda h: seen.append(float(f"{h.sum().item():.3f}")) or h * max(h.max().item(), 0.1)


@kind
def changes_its_parameters(model, seen):
    def between(h):
        with torch.no_grad():
            model.c.weight.clamp_(-0.3, 0.3)
        return h

    return between


@kind
def renormalises_an_embedding(model, seen):
    model.table = nn.Embedding(4, 4, max_norm=0.5)
    return lambda h: h + model.table(h.argmax(1))


@kind
def reads_gradients(model, seen):
    return lambda h: h if model.a.bias.grad is None else h + model.a.bias.grad.tolist()[0]


@kind
def numpy(model, seen):
    return lambda h: h * torch.from_numpy(np.sign(h.detach().cpu().numpy())).to(h.device)


@kind
def packed_sequences(model, seen):
    model.gru = nn.GRU(1, 4, batch_first=True)

    def between(h):
        lengths = 1 + (h > 0).sum(1).clamp(max=3).cpu()
        return model.gru(rnn.pack_padded_sequence(h[..., None], lengths, True, False))[1][0]

    return between


@kind
def cond(model, seen):
    return lambda h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,))


@kind
def as_strided_on_a_slice(model, seen):
    return lambda h: h + h[:, 1:].as_strided((len(h), 1), (4, 1))


@kind
def outside_module(model, seen):
    seen.append((outside := nn.Linear(4, 4).to(DEVICE, torch.float64)).weight)
    return outside


@kind
def lazy_module(model, seen):
    model.lazy = nn.LazyLinear(4)
    return model.lazy


@kind
def shared_memory(model, seen):
    model.b.weight = nn.Parameter(model.a.weight.data.T)
    return lambda h: h


@kind
def sparse_activations(model, seen):
    return lambda h: torch.sparse.mm(h.relu().to_sparse(), model.b.weight)


@kind
def quantized_activations(model, seen):
    return lambda h: h + torch.quantize_per_tensor(h.detach().float(), 0.1, 0, torch.qint8).dequantize()


@kind
def differentiates_inside(model, seen):
    return lambda h: h + torch.autograd.grad(model.b(h).sin().sum(), h, create_graph=True)[0]


@kind
def function_with_state(model, seen):
    model.register_buffer("marks", torch.zeros(1))

    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            model.marks.add_(1)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient.sum().item())
            return gradient * len(seen)

    return Counting.apply


@kind
def changes_its_input(model, seen):
    model.function = lambda self, x: self.chain(x.mul_(0.5))


def build(name):
    model, seen = Custom(lambda self, x: self.c(between(self.b(self.a(x).tanh()).tanh()))), []
    between = KINDS[name](model, seen)
    return model.to(DEVICE, torch.float64), seen


def loop(model, optimizer, seen):
    random.seed(0)
    torch.manual_seed(1)
    for seed in range(3):
        x = numbers(4, 4, seed=seed)
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += [x, loss.item()]
    return [*seen, *(each.grad for each in seen if isinstance(each, nn.Parameter))]


@pytest.mark.parametrize("name", KINDS)
def test_it_trains_as_in_plain_pytorch(name, cluster):
    if ON_A_CARD and name in ("sparse_activations", "quantized_activations", "cond"):
        pytest.skip("Emulated cards have no such tensors, and no compiler.")
    (model, seen), (plain, plain_seen) = build(name), build(name)
    pair, other = (model, sgd(model.parameters())), (plain, sgd(plain.parameters()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = loop(*other, plain_seen)
        with planner.parallelize(*pair, cluster(2, kind="test"), microbatch_size=2):
            assert_same(loop(*pair, seen), expected)
            assert_same_training(pair, other)
    assert_same_training(pair, other)
    notes = [str(each.message) for each in caught if each.category is planner.PlannerWarning]
    assert any("which is exact" in note for note in notes) == (name != "lazy_module"), notes
    assert len(notes) == len(set(notes))
