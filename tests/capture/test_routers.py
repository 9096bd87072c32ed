"""A router's loss is that of the whole batch: it is put together from micro-batches, or the call runs whole."""

import pytest
import torch
from torch.nn import functional as F

from planner.capture import tree
from tests.capture.test_capture import captured, observe, run_cut
from tests.support.parity import assert_same
from tests.support.tiny import Custom, numbers

EXPERTS = 4
X = numbers(6, 5, 4)
MASK = (torch.arange(5) < torch.tensor([5, 2, 3, 5, 1, 4])[:, None]).double()


def route(m, x):
    """The output, and for each of two layers the probabilities and the two choices of each token."""
    hidden, layers = x.flatten(0, 1), []
    for gate in (m.a, m.b):
        probabilities = gate(hidden).softmax(-1)
        weights, chosen = probabilities.topk(2)
        hidden = m.c(hidden).gather(1, chosen).mul(weights).sum(-1, keepdim=True) + hidden
        layers.append((probabilities, chosen))
    return hidden, layers


def zeros():
    return torch.zeros(EXPERTS, dtype=torch.float64)


def by_histogram(probabilities, chosen, mask):
    return torch.histc(chosen.flatten().double(), EXPERTS, 0, EXPERTS) / len(chosen) @ probabilities.mean(0)


def by_one_hot(probabilities, chosen, mask):
    return (F.one_hot(chosen, EXPERTS).double().mean(0) * probabilities.mean(0)).sum()


def by_argmax(probabilities, chosen, mask):
    return (F.one_hot(probabilities.argmax(-1), EXPERTS).double().mean(0) * probabilities.mean(0)).sum()


def by_masked_one_hot(probabilities, chosen, mask):
    shares = (F.one_hot(chosen, EXPERTS) * mask[:, None, None]).sum(0) / mask.sum()
    return (shares * (probabilities * mask[:, None]).sum(0) / mask.sum()).sum()


def by_scatter(probabilities, chosen, mask):
    counts = zeros().scatter_add_(0, chosen.flatten(), mask.repeat_interleave(2))
    return (counts * (probabilities * mask[:, None]).sum(0)).sum() / mask.sum() ** 2


def by_scatter_onto_ones(probabilities, chosen, mask):
    counts = (zeros() + 1).scatter_add_(0, chosen.flatten(), mask.repeat_interleave(2))
    return (counts * probabilities.mean(0)).sum()


def by_index_add(probabilities, chosen, mask):
    return (zeros().index_add(0, chosen[:, 0], mask) * probabilities.mean(0)).sum()


def by_bincount(probabilities, chosen, mask):
    return (torch.bincount(chosen.flatten(), minlength=EXPERTS) * probabilities.mean(0)).sum()


def by_importance(probabilities, chosen, mask):
    importance = probabilities.sum(0)
    return importance.var() / importance.mean() ** 2


def token_by_token(probabilities, chosen, mask):
    return (probabilities @ F.one_hot(chosen, EXPERTS).sum((0, 1)).double()).mean()


def each_layer(balance):
    return lambda layers, mask: sum(balance(*layer, mask) for layer in layers)


def all_layers(balance):
    return lambda layers, mask: balance(*(torch.cat(each) for each in zip(*layers, strict=True)), mask.repeat(2))


def assert_exact(model, *, splits):
    found = captured(model, X, MASK)
    expected = observe(model, lambda: tree.flatten(model(X, MASK))[0])
    assert_same(run_cut(model, found, [X, MASK], [cut.position for cut in found.chain.cuts], 2), expected)
    assert bool(found.chain.division.program.interface.batch_symbols) == splits
    assert ["runs whole" in note for note in found.notes] == [True] * (not splits)


SPLIT = [by_histogram, by_one_hot, by_argmax, by_masked_one_hot, by_scatter, by_index_add, by_importance]


@pytest.mark.parametrize(
    ("layers", "balance", "splits"),
    [
        *((each_layer, balance, True) for balance in SPLIT),
        *((all_layers, balance, True) for balance in (by_masked_one_hot, by_scatter)),
        (each_layer, by_bincount, True),
        (each_layer, token_by_token, False),
        (all_layers, by_scatter_onto_ones, False),
    ],
)
def test_a_routers_loss_is_that_of_the_whole_batch(layers, balance, splits):
    def forward(m, x, mask):
        hidden, routed = route(m, x)
        return hidden.square().mean() + 1e-4 * layers(balance)(routed, mask.flatten())

    assert_exact(Custom(forward), splits=splits)


def test_experts_with_a_capacity_run_whole():
    def forward(m, x, mask):
        hidden, [(_, chosen), _] = route(m, x)
        place = F.one_hot(chosen[:, 0], EXPERTS).cumsum(0).gather(1, chosen[:, :1])
        return m.c(hidden * (place <= 14)).square().mean()

    assert_exact(Custom(forward), splits=False)


def test_counts_that_route_and_also_enter_the_loss_run_whole():
    def forward(m, x, mask):
        hidden, [(probabilities, chosen), _] = route(m, x)
        counts = F.one_hot(chosen[:, 0], EXPERTS).sum(0)
        expert = torch.searchsorted(counts.cumsum(0), torch.arange(hidden.shape[0]), right=True)
        order = chosen[:, 0].argsort()
        hidden = (hidden[order] * m.c.weight[expert])[order.argsort()]
        return hidden.square().mean() + 1e-4 * (counts * probabilities.mean(0)).sum()

    assert_exact(Custom(forward), splits=False)


def by_inverse(order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.shape[0])
    return inverse


WAYS_BACK = {
    "argsort": lambda rows, order: rows[order.argsort()].view(-1, 2, 4).sum(1),
    "inverse": lambda rows, order: rows[by_inverse(order)].view(-1, 2, 4).sum(1),
    "index_copy": lambda rows, order: torch.empty_like(rows).index_copy_(0, order, rows).view(-1, 2, 4).sum(1),
    "index_add": lambda rows, order: rows.new_zeros(rows.shape[0] // 2, 4).index_add(0, order // 2, rows),
    "not at all": lambda rows, order: rows.view(-1, 2, 4).sum(1),
    "not, twice over": lambda rows, order: rows[order].view(-1, 2, 4).sum(1),
}


@pytest.mark.parametrize("way", WAYS_BACK)
def test_sorted_tokens_must_be_put_back_even_if_the_rows_compared_would_not_show_it(way):
    def forward(m, x, mask):
        hidden = m.a(x).flatten(0, 1)
        experts, order = m.b(hidden).topk(2).indices.flatten().sort()
        rows = m.c(hidden[order // 2]) * m.b.weight[experts]
        return m.c(hidden + 1e-9 * WAYS_BACK[way](rows, order)).square().mean()

    assert_exact(Custom(forward), splits=not way.startswith("not"))
