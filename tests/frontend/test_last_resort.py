"""Calls that run in the script's own process."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, vmap

import planner
from planner import CaptureError
from planner.frontend import last_resort
from tests.support.device import EMULATED
from tests.support.parity import adamw, assert_same_training, compare, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, language, numbers, train, words


def test_functional_calls_and_transforms(cluster):
    def loop(model, optimizer):
        def loss(parameters, x):
            return functional_call(model, parameters, (x,)).square().mean()

        seen, x = [], numbers(4, 4)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            own = dict(model.named_parameters())
            seen.append(vmap(grad(loss), (None, 0))({name: p.detach() for name, p in own.items()}, x))
            seen.append(jacrev(model)(x[0]).detach())
            seen.append(grad(lambda row: (row @ model.b.weight).sin().sum())(x[0]).detach())
            if not EMULATED:  # Those cards cannot multiply by the zero tensors that it makes.
                with forward_ad.dual_level():
                    seen.append(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent.detach())
            inner = grad(loss)(own, x)  # As in MAML.
            loss({name: p - 0.1 * inner[name] for name, p in own.items() if name != "a.bias"}, x + 1).backward()
            optimizer.step()
        return seen

    model = Custom(Custom.chain)
    _, notes = compare(model, loop, cluster(), plan=hand_plan(model, (numbers(4, 4),), cluster(), CHAIN))
    assert any("jacrev(model)" in note and "Its forward took" in note for note in notes), notes


def test_weights_that_do_not_fit_are_refused_with_their_sizes(cluster, chain_plan, monkeypatch):
    model = language()
    with planner.parallelize(model, optimizer := sgd(model.parameters()), cluster(), plan=chain_plan):
        train(model, optimizer, [0])
        monkeypatch.setattr(last_resort, "free_bytes", lambda _: 4096)
        with pytest.raises(CaptureError, match=r"(?s)create_graph=True.* KiB for weights and .* has 4.* KiB free"):
            model(**words(0))["loss"].backward(create_graph=True)
        assert train(model, optimizer)[-1] > 0


def test_the_model_is_converted_between_steps(same):
    def loop(model, optimizer):
        losses = train(model, optimizer, [0])
        model.float()
        losses += train(model, sgd(model.parameters()), [1])
        model.blocks.double()
        model.to(torch.float64)
        return losses + train(model, optimizer, [2])

    same(loop, tolerance=1e-5)


def penalized_step(model, optimizer, seed, before_step=lambda: None):
    optimizer.zero_grad()
    out = model(x := numbers(4, 4, seed=seed).requires_grad_())
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    (out.square().mean() + slope.square().mean() + model(x.detach()).sin().mean()).backward()
    before_step()
    optimizer.step()


def test_gradients_from_here_and_from_hooks_outlast_a_fault(cluster, workers):
    def loop(model, optimizer, crash=workers[1].crash):
        model.b.bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        for seed in range(3):
            penalized_step(model, optimizer, seed, lambda: seed == 1 and (model.a.weight.grad.norm(), crash()))  # noqa: B023

    model = Custom(Custom.chain)
    plan = hand_plan(model, (numbers(4, 4),), cluster(), CHAIN)
    _, notes = compare(model, loop, cluster(), plan=plan, plain_loop=lambda *pair: loop(*pair, lambda: None))
    assert any("w1" in note for note in notes)


@pytest.mark.parametrize("planned", [False, True])
def test_steps_that_run_here_count_for_the_checkpoint(cluster, tmp_path, planned):
    def trained(pair, seeds):
        for seed in seeds:
            pair[1].zero_grad()
            halved = {"b.weight": pair[0].b.weight / 2}
            functional_call(pair[0], halved, numbers(4, 4, seed=seed)).square().mean().backward()
            pair[1].step()
        return pair

    first, second, plain = ((model := Custom(Custom.chain), adamw(model.parameters())) for _ in range(3))
    plan = hand_plan(first[0], (numbers(4, 4),), cluster(), CHAIN)
    with pytest.warns(planner.PlannerWarning, match="own process"):
        with planner.parallelize(*first, cluster(), plan=plan, checkpoint=tmp_path):
            first[0](numbers(4, 4)) if planned else None
            trained(first, range(3))
        with planner.parallelize(*second, cluster(), plan=plan) as pipe:
            assert pipe.load(tmp_path) == {"step": 3}
            trained(second, [3])
    assert_same_training(second, trained(plain, range(4)))


def test_a_weight_is_reshaped_in_place(same):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        with torch.no_grad():
            model.blocks[0].weight.t_()
        train(model, optimizer, [1])
        return model.blocks[1].bias.grad.data.unsqueeze_(0), train(model, optimizer, [2])

    same(loop)


def test_a_call_whose_code_takes_another_path_for_a_micro_batch_runs_whole(cluster):
    def loop(model, optimizer):
        for rows in (4, 8):
            model(numbers(rows, 4)).square().mean().backward()
            optimizer.step()

    model = Custom(lambda self, x: self.chain(x.sin() if x.shape[0] > 6 else x))
    compare(model, loop, cluster(), plan=hand_plan(model, (numbers(4, 4),), cluster(), CHAIN))
