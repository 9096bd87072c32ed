"""A placeholder's value reaches the script by no route, and what the script holds follows the training."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import planner
from planner import CaptureError
from planner.driver.placement import Placement
from tests.support import optimizers, tiny
from tests.support.device import DEVICE, ON_A_CARD
from tests.support.loops.routes import ROUTES
from tests.support.parity import adamw, assert_same, compare, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, train

pytestmark = [pytest.mark.usefixtures("workers"), pytest.mark.filterwarnings("ignore:To copy construct")]


@pytest.mark.parametrize("step_on", ["workers", "driver"])
def test_each_route_gives_the_value_and_follows_as_in_pytorch(step_on, same, monkeypatch):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        live, weight, seen = model.state_dict(), model.blocks[0].weight, {}
        for name, route in ROUTES.items():
            model(**tiny.words(1))["loss"].backward()
            optimizer.step()
            model(**tiny.words(2))["loss"].backward()
            state = optimizer.state[weight]["momentum_buffer"]
            taken = [route(tensor) for tensor in (weight, weight.grad, live["blocks.1.weight"], state)]
            seen[name] = [each.detach().to("cpu", copy=True) for each in taken]
            optimizer.step()
            seen[name] += [each.detach().to("cpu", copy=True) for each in taken]
            optimizer.zero_grad()
        return seen

    monkeypatch.setattr("planner.frontend.tensors.copies._NOTABLE_BYTES", 1000)
    same(loop, step_on=step_on)


def test_the_other_routes_raise(cluster, chain_plan):
    model = tiny.language()
    with planner.parallelize(model, optimizer := sgd(model.parameters()), cluster(), plan=chain_plan):
        train(model, optimizer)
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.utils.dlpack.to_dlpack(model.blocks[0].weight)
        with warnings.catch_warnings(), pytest.raises((CaptureError, RuntimeError), match="has made a view"):
            warnings.simplefilter("ignore")
            torch.jit.CompilationUnit("def f(x):\n    return x[0] + 1\n").f(model.blocks[0].weight)
        negated = torch.tensor([1 + 2j]).conj().imag
        assert negated.is_neg() and (negated.detach() + 1).tolist() == [-1]


def test_a_held_storage_follows(same):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        storage = model.blocks[0].bias.untyped_storage()
        train(model, optimizer)
        return torch.empty(0, dtype=torch.float64, device=storage.device).set_(storage).to("cpu", copy=True)

    same(loop)


@pytest.mark.skipif(ON_A_CARD, reason="A card's tensors have no arrays")
def test_parameters_that_were_made_from_arrays_follow_them_both_ways(same):
    def loop(model, optimizer):
        early, late = np.full(8, 0.5), np.full(8, 0.25)
        model.blocks[0].bias.data = torch.from_numpy(early)
        train(model, optimizer)
        model.blocks[1].bias.data = torch.from_numpy(late)
        train(model, optimizer)
        early *= 2
        late *= 2
        return train(model, optimizer), early, late

    same(loop)


def test_what_is_taken_from_an_optimizers_state_follows_it(same):
    def loop(model, optimizer):
        table, empty = optimizer.state, optimizer.state[model.blocks[1].bias]
        train(model, optimizer, [0])
        whole, entry = optimizer.state_dict()["state"], optimizer.state[model.blocks[0].weight]
        step, row = entry["step"], entry["exp_avg"][1]
        train(model, optimizer)
        row.zero_()
        empty["exp_avg_sq"] = empty["exp_avg_sq"] * 2
        train(model, optimizer)
        assert optimizer.state is table and table[model.blocks[0].weight]["step"] is step
        torch.save(whole, file := io.BytesIO())
        train(model, adamw(model.parameters()))
        return torch.load(io.BytesIO(file.getvalue())), copy.deepcopy((whole, empty)), row.clone(), step.item()

    _, told = same(loop, optimizer=adamw)
    assert not told


def test_a_held_state_is_not_fetched_and_outlives_its_optimizer(cluster, chain_plan, monkeypatch):
    def run(model):
        optimizer = adamw(model.parameters())
        train(model, optimizer)
        torch.save(held := optimizer.state_dict(), io.BytesIO())
        with monkeypatch.context() as patch:
            patch.setattr("planner.driver.journal.Journal.due", lambda *_: False)
            patch.setattr(Placement, "read", lambda *_: pytest.fail("Something was fetched."))
            train(model, optimizer)
        del optimizer
        train(model, sgd(model.parameters()))
        return copy.deepcopy(held["state"])

    with planner.parallelize(model := tiny.language(), cluster=cluster(), plan=chain_plan):
        assert_same(run(model), run(tiny.language()))


@pytest.mark.skipif(ON_A_CARD, reason="An emulated card has no sparse tensors")
@pytest.mark.parametrize("by", ["hand", "an unknown optimizer", "SparseAdam"])
def test_a_sparse_gradient_is_sparse_however_it_is_read_and_written(by, cluster):
    class Lazy(optimizers.Plain):
        @torch.no_grad()
        def step(self):
            by_hand(optimizers.parameters_of(self))

    def by_hand(parameters):
        for p in parameters:
            p.data.add_(p.grad, alpha=-0.1 if p.grad.is_sparse else -0.2)

    edits = (
        lambda p: p.grad.mul_(0.5),
        lambda p: setattr(p, "grad", p.grad.coalesce()) or p.grad.values().mul_(3),
        lambda p: p.grad.copy_(p.grad * 2),
        lambda p: setattr(p, "grad", p.grad.coalesce()) or p.grad._values().clamp_(-0.001, 0.001),
        lambda p: torch.embedding(p, ids[:2] + 1, sparse=True).square().sum().backward(),
        lambda p: p.grad.zero_(),
    )

    def loop(model, optimizer):
        seen, table = [], model.table.weight
        for edit in edits:
            earlier = table.grad
            model.zero_grad()
            model(ids).backward()
            edit(table)
            model(ids[:3]).backward()
            seen += [table.grad.coalesce().indices(), table.grad.to_dense(), model.a.weight.grad.is_sparse]
            seen += [] if earlier is None else [earlier.is_sparse]
            by_hand(model.parameters()) if by == "hand" else optimizer.step()
        return seen

    model = Custom(lambda m, ids: m.chain(m.table(ids)).square().mean(), table=nn.Embedding(5, 4, sparse=True))
    ids = torch.tensor([0, 2, 2, 4], device=DEVICE)
    make = (lambda p: torch.optim.SparseAdam([*p][-1:], lr=0.1)) if by == "SparseAdam" else Lazy
    compare(model, loop, cluster(), optimizer=make, plan=hand_plan(model, (ids,), cluster(), CHAIN))
    assert model.table.weight.grad.is_sparse
