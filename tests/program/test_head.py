"""The loss in parts against `cross_entropy`, with the gradients of all that it reads."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from planner.program import head
from tests.support.parity import assert_same
from tests.support.tiny import numbers

WORDS = 70
STEPS = {"none": [], "capped": [["div", 3.0], ["tanh"], ["mul", 3.0]], "scaled": [["mul", 40], ["to", torch.float64]]}


def in_parts(hidden, weight, bias, labels, steps, bounds, chunks, reduction):
    terms = None
    for start, stop in itertools.pairwise(bounds):
        if chunks:
            own = head.head_terms(hidden, weight[start:stop], bias, labels, start, steps, hidden.dtype)
        else:
            own = head.logit_terms(F.linear(hidden, weight[start:stop], bias[start:stop]), labels, start, steps)
        terms = own if terms is None else head.join_terms(terms, own)
    return head.terms_loss(terms, labels, WORDS, -100, ["none", "mean", "sum"].index(reduction), hidden.dtype)


def plain(hidden, weight, bias, labels, steps, reduction):
    logits = F.linear(hidden, weight, bias)
    for name, *arguments in steps:
        logits = getattr(logits, name)(*arguments)
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction=reduction)


def inputs():
    labels = torch.tensor([[0, 1, -100, 69], [35, 34, 2, -100]])
    return [numbers(*shape, seed=len(shape)).requires_grad_() for shape in ((2, 4, 5), (WORDS, 5), (WORDS,))], labels


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("bounds", [(0, WORDS), (0, 1, 2, 35, WORDS)])
@pytest.mark.parametrize("chunks", [True, False])
def test_loss_and_gradients(chunks, bounds, steps, reduction):
    leaves, labels = inputs()
    losses = (
        in_parts(*leaves, labels, STEPS[steps], bounds, chunks, reduction),
        plain(*leaves, labels, STEPS[steps], reduction),
    )
    assert_same(*losses)
    assert_same(*(torch.autograd.grad(loss, leaves, numbers(*loss.shape)) for loss in losses))


@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_out_of_range_raises(label):
    leaves, labels = inputs()
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        in_parts(*leaves, labels.fill_(label), [], (0, 35, WORDS), True, "mean")


def test_words_that_a_bias_rules_out():
    (hidden, weight, bias), labels = inputs()
    bias = bias.detach().index_fill(0, torch.arange(3, 30), -torch.inf)
    losses = (
        in_parts(hidden, weight, bias, labels, [], (0, 3, 30, WORDS), True, "sum"),
        plain(hidden, weight, bias, labels, [], "sum"),
    )
    assert_same(*losses)
    assert_same(*(torch.autograd.grad(loss, [hidden, weight]) for loss in losses))


def test_half_precision_keeps_the_gradient_of_a_word_that_is_nearly_certain():
    weight, labels = numbers(WORDS, 64).bfloat16(), torch.arange(4).view(1, 4)
    hidden = (weight[labels] / 5).requires_grad_()
    bias = torch.zeros(WORDS, dtype=torch.bfloat16)
    losses = (
        in_parts(hidden, weight, bias, labels, [], (0, WORDS), True, "sum"),
        plain(hidden, weight, bias, labels, [["float"]], "sum"),
    )
    actual, expected = (torch.autograd.grad(loss, hidden)[0].float() for loss in losses)
    assert losses[1] < 0.1
    assert (actual - expected).norm() < 0.02 * expected.norm()
