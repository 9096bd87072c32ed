"""Clipping, `zero_grad` and steps that treat all handles at once do what torch's own code does."""

import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from planner.frontend.optimizers.state import RemoteStates
from planner.frontend.tensors.bulk import ParameterListing
from planner.frontend.tensors.weights import Weights
from tests.support import tiny
from tests.support.parity import adamw


def backward(model, seed=0):
    model(**tiny.words(seed))["loss"].backward()


def counted(cls, name):
    return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))


def test_an_ordinary_step_makes_no_handle_of_a_gradient_and_walks_no_state(same):
    def loop(model, optimizer):
        norms = []
        for seed, order in enumerate([2, 2, 2, 1, math.inf, 0, 3.5]):
            with counted(Weights, "grad_of") as grad_of, counted(RemoteStates, "send") as send:
                backward(model, seed)
                norms.append(clip_grad_norm_(model.parameters(), [0.1, 1e3][seed % 2], order))
                optimizer.step()
                (model if seed % 2 else optimizer).zero_grad()
            assert not grad_of.called and (seed < 3 or not send.called)
            norms.append([p.grad for p in model.parameters()])
        return norms

    same(loop, optimizer=adamw)


def test_gradients_that_the_script_holds_gives_or_lists_twice(same):
    def loop(model, optimizer):
        seen, block = [], model.blocks[0]
        backward(model)
        held, view = block.weight.grad, block.bias.grad.view(-1)
        seen += [clip_grad_norm_(model.parameters(), 0.1), held.clone(), view.clone()]
        model.zero_grad()
        seen += [held.clone(), view.clone(), block.weight.grad, block.bias.grad]
        del held, view
        backward(model, 1)
        seen += [clip_grad_norm_([block.weight, block.weight, block.bias], 0.01), block.weight.grad.clone()]
        (model.unused.sum() + block.weight.sum()).backward()
        seen += [clip_grad_norm_(model.parameters(), 0.1), model.unused.grad.clone()]
        optimizer.step()
        block.weight.sum().backward()
        optimizer.zero_grad()
        seen += [[p.grad for p in model.parameters()], clip_grad_norm_(model.parameters(), 0.1)]
        backward(model, 2)
        next(begun := model.parameters()), next(begun)
        seen += [clip_grad_norm_(begun, 0.1), clip_grad_norm_(block.parameters(recurse=False), 0.01)]
        block.bias.grad.mul_(math.inf)
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(model.parameters(), 0.1, error_if_nonfinite=True)
        return [*seen, clip_grad_norm_(model.parameters(), 0.1)]

    same(loop)


def test_a_write_to_the_state_is_seen_after_steps_that_did_not_look(same):
    def loop(model, optimizer):
        weight = model.blocks[1].weight
        for write in (
            lambda: optimizer.state[weight]["exp_avg"].mul_(3),
            lambda: optimizer.state[weight].update(exp_avg=torch.ones_like(weight)),
            lambda: optimizer.state.pop(weight),
            lambda: optimizer.load_state_dict(optimizer.state_dict()),
        ):
            tiny.train(model, optimizer, range(4))
            write()
        return tiny.train(model, optimizer, range(1))

    same(loop, optimizer=adamw)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].append(nn.Linear(1, 1)),
        lambda model: model[0].__delitem__(0),
        lambda model: setattr(model[1], "bias", None),
        lambda model: model[1]._parameters.update(weight=nn.Parameter(torch.ones(1))),
        lambda model: setattr(model, "named_parameters", lambda recurse: iter(())),
    ],
)
def test_a_listing_holds_until_a_member_changes(change):
    listing = ParameterListing(model := nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1)))
    model.eval()
    assert listing.holds()
    change(model)
    assert not listing.holds() and not listing.holds()
