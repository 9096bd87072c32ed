"""Calls of sub-modules, and models of which only parts can be captured."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn

import planner
from planner.driver.placement import Placement
from tests.support.parity import assert_same, compare
from tests.support.tiny import numbers

pytestmark = pytest.mark.usefixtures("workers")


def block():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = block().double(), block().double()

    def forward(self, x):
        return self.decoder(self.encoder(x))


class Matching(nn.Module):
    """Its loss sorts in NumPy."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(block(), block()).double(), nn.Linear(4, 1).double()

    def forward(self, x, target):
        scores = self.head(self.body(x))[:, 0]
        return (scores[scores.detach().numpy().argsort()] - target).square().mean()


def test_a_part_runs_on_the_workers_and_no_weight_is_fetched(cluster):
    def step(model, optimizer):
        optimizer.zero_grad()
        (model(numbers(4, 4)).sum() + model.encoder(numbers(4, 4, seed=1)).square().sum()).backward()
        optimizer.step()
        with torch.no_grad():
            return model.decoder(numbers(6, 4))

    def loop(model, optimizer):
        first = step(model, optimizer)
        with mock.patch.object(Placement, "read", side_effect=lambda keys, _: pytest.fail(f"Fetched {keys}.")):
            return first, step(model, optimizer)

    assert compare(Pair(), loop, cluster(2), stages=2)[1] == []


def test_parts_that_are_only_called_apart_share_one_plan(cluster):
    def loop(model, optimizer):
        for seed in range(2):
            optimizer.zero_grad()
            model.decoder(model.encoder(numbers(4, 4, seed=seed)).sin()).sum().backward()
            optimizer.step()

    pipe, notes = compare(Pair(), loop, cluster(2), stages=2)
    assert [layer.name for layer in pipe.plan.profile.layers] == ["encoder.0", "encoder.2", "decoder.0", "decoder.2"]
    assert notes == []


def test_a_loss_that_cannot_be_traced_runs_here_around_the_pieces(cluster):
    def loop(model, optimizer):
        for seed in range(3):
            optimizer.zero_grad()
            model(numbers(6, 4, seed=seed), numbers(6)).backward()
            optimizer.step()

    pipe, [note] = compare(Matching(), loop, cluster(2), stages=2)
    assert (len(pipe.plan.stages), len(pipe.plan.profile.layers)) == (2, 5)
    assert "in 2 pieces" in note and "test_parts.py" in note


def test_a_part_that_cannot_be_captured_either_is_opened_in_turn(cluster):
    model = Matching()
    model.body[0][1].register_forward_hook(lambda _, __, y: y * float(y.detach().numpy().max()))
    _, [note] = compare(model, lambda model, _: model(numbers(6, 4), numbers(6)).backward(), cluster(2), stages=2)
    assert "in 4 pieces" in note


def test_a_copy_of_a_part_is_ordinary(cluster):
    model = Pair()
    expected = model.encoder(numbers(4, 4))
    with planner.parallelize(model, None, cluster(2), stages=2):
        model(numbers(4, 4))
        torch.save(model.encoder, saved := io.BytesIO())
        twin = copy.deepcopy(model.encoder)
        assert b"planner" not in saved.getvalue() and "forward" not in vars(twin)
    assert_same(twin(numbers(4, 4)), expected)
    assert not any("forward" in vars(module) for module in model.modules())
