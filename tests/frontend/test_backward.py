"""Hooks on parameters, gradients for chosen parameters, and second derivatives."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import planner
from planner import CaptureError
from planner.frontend import backward, replay
from tests.support.device import DEVICE
from tests.support.parity import adamw, assert_same, compare, grads, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, language, numbers, train, words


def loss_of(model, seed):
    return model(**words(seed))["loss"]


def test_a_hook_sees_the_sum_over_all_uses_of_one_backward_alone(same):
    def loop(model, optimizer):
        seen = {name: [] for name, _ in model.named_parameters()}
        handles = [p.register_hook(seen[name].append) for name, p in model.named_parameters()]
        for step in range(2):
            optimizer.zero_grad(set_to_none=not step)
            penalty = model.embed.weight.square().sum()
            (loss_of(model, 0) + loss_of(model, 1) + penalty).backward()
            held = model.embed.weight.grad
            loss = loss_of(model, 2)
            handles.append(model.blocks[0].bias.register_hook(lambda g: g.clamp(-0.01, 0.01)))
            loss.backward()
            assert model.embed.weight.grad is held
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        for handle in handles:
            handle.remove()
        train(model, optimizer, [3])
        assert [len(seen[name]) for name in ("embed.weight", "unused")] == [4, 0]
        return seen

    same(loop)


def test_a_hook_that_does_not_read_its_gradient_fetches_none(cluster, chain_plan, monkeypatch):
    model, norms = language(), []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: norms.append(gradient.norm()))
    with planner.parallelize(model, optimizer := sgd(model.parameters()), cluster(), plan=chain_plan) as pipe:
        train(model, optimizer, [0])
        assert len(norms) == 7
        driver = planner.frontend.pipeline.job_of(pipe).driver
        read = []
        monkeypatch.setattr(driver.witness, "reads", lambda keys, parts: read.extend(keys if "grad" in parts else ()))
        train(model, optimizer, [1])
        assert len(norms) == 14 and not read


def test_two_threads_take_turns_with_the_hooks(same):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        model.blocks[0].bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(torch.Tensor.backward, [loss_of(model, seed) for seed in range(6)], timeout=60))

    same(loop)


def test_an_optimizer_steps_in_the_backward(same):
    def loop(model, _):
        optimizers = {p: torch.optim.Adam([p], lr=0.01) for p in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        handles = [p.register_post_accumulate_grad_hook(step) for p in model.parameters()]
        for seed in range(3):
            (loss_of(model, seed) + loss_of(model, 9)).backward()
        for handle in handles:
            handle.remove()
        return [each.state_dict()["state"] for each in optimizers.values()]

    same(loop)


def test_a_hook_that_raises_leaves_the_earlier_gradient(same):
    def loop(model, optimizer):
        loss_of(model, 0).backward()
        weight = model.blocks[1].weight
        before = weight.grad.clone()
        with weight.register_hook(lambda gradient: gradient[0]), pytest.raises(RuntimeError, match="has changed"):
            loss_of(model, 1).backward()
        assert_same(weight.grad.clone(), before)
        return train(model, optimizer)

    same(loop)


def test_gradients_for_chosen_parameters(same):
    def loop(model, optimizer):
        weight, tied = model.blocks[1].weight, model.embed.weight
        loss_of(model, 0).backward()
        view = tied.grad.view(-1)
        loss = loss_of(model, 1) + loss_of(model, 2) + tied.sin().sum()
        with weight.register_hook(lambda gradient: 2 * gradient):
            found = torch.autograd.grad(loss, [tied, weight, model.unused], retain_graph=True, materialize_grads=True)
        with pytest.raises(RuntimeError, match="allow_unused"):
            torch.autograd.grad(loss, model.unused, retain_graph=True)
        before = grads(model)
        loss.backward(inputs=[weight])
        loss_of(model, 3).backward(inputs=list(model.parameters()))
        optimizer.step()
        return found, before, view

    same(loop)


def test_second_derivatives_for_parameters(same):
    def loop(model, optimizer):
        parameters, products = [p for p in model.parameters() if p is not model.unused], []
        for seed in range(2):
            optimizer.zero_grad()
            loss = loss_of(model, seed)
            first = torch.autograd.grad(loss, parameters, create_graph=True)
            (loss + sum(each.square().sum() for each in first)).backward()
            optimizer.step()
        for seed in range(2):
            optimizer.zero_grad()
            model(**words(seed))["loss"].backward(create_graph=True)
            first = [p.grad for p in parameters]
            products.append(torch.autograd.grad(first, parameters, [torch.ones_like(each) for each in first]))
            optimizer.step()
        optimizer.zero_grad()
        return products, train(model, optimizer)

    _, notes = same(loop)
    assert any("test_backward.py" in note and "create_graph=True" in note and "own process" in note for note in notes)


def critic(model, x):
    return model.c(model.norm(model.b(model.a(x).tanh())).tanh())


def test_a_gradient_penalty_beside_calls_that_change_buffers(cluster):
    def loop(model, optimizer):
        for seed in range(3):
            optimizer.zero_grad()
            real = model(numbers(6, 4, seed=seed)).mean()
            out = model(x := numbers(6, 4, seed=seed + 9).requires_grad_())
            (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
            (real + out.square().mean() + slope.square().mean()).backward()
            optimizer.step()
        return x.grad

    model = Custom(critic, norm=nn.BatchNorm1d(4))
    nn.utils.parametrizations.spectral_norm(model.b)
    plan = hand_plan(model, (numbers(6, 4),), cluster(), CHAIN, microbatch_size=6)
    replays = []
    with mock.patch.object(backward, "Replay", lambda *args: replays.append(1) or replay.Replay(*args)):
        _, notes = compare(model, loop, cluster(), plan=plan)
    assert len(replays) == 1  # The later calls from that line run here at once.
    assert len([note for note in notes if "own process" in note]) == 1


def dropping(model, x):
    return model.c(F.dropout(model.b(model.a(x).tanh()).tanh(), 0.5))


def test_the_second_derivative_is_of_the_dropout_that_the_workers_drew(cluster, monkeypatch):
    model, x = Custom(dropping), numbers(6, 4).requires_grad_()
    with torch.no_grad():  # The output then shows the mask.
        model.c.weight.copy_(torch.eye(4, device=DEVICE))
        model.c.bias.zero_()
    plain = copy.deepcopy(model)

    def penalized(out, own):
        (slope,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(out.sum() + slope.square().sum(), list(own.parameters()))

    with planner.parallelize(model, sgd(model.parameters()), cluster(), plan=hand_plan(model, (x,), cluster(), CHAIN)):
        out = model(x)
        expected = plain.c(2 * (out != 0) * plain.b(plain.a(x).tanh()).tanh())
        assert (out == 0).any()
        assert_same(penalized(out, model), penalized(expected, plain))
        monkeypatch.setattr(replay, "Draws", lambda seed, index, make=replay.Draws: make(seed + 1, index))
        with pytest.raises(CaptureError, match="cannot repeat"):
            penalized(model(x), model)


def test_a_vectorized_jacobian(cluster):
    def loop(model, optimizer):
        model(numbers(4, 4)).sum().backward()
        return torch.autograd.functional.jacobian(model, numbers(4, 4), vectorize=True)

    model = Custom(Custom.chain)
    compare(model, loop, cluster(), plan=hand_plan(model, (numbers(4, 4),), cluster(), CHAIN))


def either(model, x, *, last):
    return model.c(x) if last else model.b(model.a(x).tanh())


@pytest.mark.parametrize("step_on", [None, "driver"])
def test_a_step_on_other_weights_between_a_call_and_its_backward(cluster, step_on):
    def loop(model, optimizer):
        other = adamw(model.c.parameters())
        for seed in range(3):
            model.zero_grad()
            waiting = model(numbers(4, 4, seed=seed), last=False).square().mean()
            model(numbers(4, 4), last=True).square().mean().backward()
            other.step()
            with torch.no_grad():
                model.c.bias.mul_(0.5)
            waiting.backward()
            optimizer.step()

    compare(Custom(either), loop, cluster(2, kind="test"), stages=2, microbatch_size=2, step_on=step_on)


@pytest.mark.parametrize(
    "test", [test_a_hook_sees_the_sum_over_all_uses_of_one_backward_alone, test_second_derivatives_for_parameters]
)
def test_the_same_for_a_model_in_pieces(test, cluster):
    def in_pieces(loop):
        model = language()
        model.blocks[1].register_forward_hook(lambda _, __, output: output * output.detach().cpu().numpy().any().item())
        pipe, notes = compare(model, loop, cluster(2, kind="test"), on_driver="unused", microbatch_size=3)
        assert any("5 pieces" in note for note in notes)
        return pipe, notes

    test(in_pieces)


def test_a_hook_runs_for_each_reentrant_checkpoint(cluster):
    def twice(model, x):
        hidden = checkpoint(model.b, model.a(x).tanh(), use_reentrant=True).tanh()
        return model.c(checkpoint(model.b, hidden, use_reentrant=True).tanh())

    def loop(model, optimizer):
        seen = []
        model.b.weight.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.01, 0.01))
        for seed in range(2):
            model(numbers(4, 4, seed=seed)).square().sum().backward()
            optimizer.step()
        return seen

    compare(Custom(twice), loop, cluster(2, kind="test"), microbatch_size=2)
    with planner.parallelize(model := Custom(twice), sgd(model.parameters()), cluster(2, kind="test")):
        loss = model(numbers(4, 4)).sum()
        model.b.weight.register_hook(print)
        with pytest.raises(CaptureError, match="before the call"):
            loss.backward()
