"""Whatever the plan and the transport, training is that of plain PyTorch, unless it asks for compression."""

import pytest
import torch
from torch import nn

import planner
from tests.support import tiny
from tests.support.parity import adamw, compare, grads, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, numbers, outputs_loop, train, words

pytestmark = pytest.mark.usefixtures("workers")


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (CHAIN, {"schedule": "gpipe"}),
        (CHAIN, {"recompute": True, "microbatch_size": 1}),
        ([["w0", "w1", "w2"]], {"shares": (3, 1, 1), "microbatch_size": 1}),
        ([["w2", "w0"], ["w1"]], {"recompute": True}),
        ([["w1"], ["w0", "w2"]], {"microbatch_size": 4}),
        ([["w1"]], {}),
        (CHAIN, {"defer": 0}),
        (CHAIN, {"defer": 5, "schedule": "gpipe"}),
        (CHAIN, {"defer": 2, "recompute": True, "microbatch_size": 1}),
        ([["w2", "w0"], ["w1"]], {"defer": 1, "microbatch_size": 1}),
        ([["w1"], ["w0", "w2"]], {"defer": 1, "microbatch_size": 1}),
    ],
)
def test_any_plan_trains_alike(groups, options, cluster):
    def loop(model, optimizer):
        # With two rows, a replica has nothing to do.
        return train(model, optimizer), train(model, optimizer, rows=2), outputs_loop(model, optimizer)

    compare(tiny.language(), loop, cluster(), optimizer=adamw, plan=tiny.language_plan(cluster(), groups, **options))


@pytest.mark.parametrize("transport", ["tls", "torch.distributed"])
def test_gradients_larger_than_a_bucket_are_summed(transport, cluster):
    machines = cluster() | {"default_link": {"transport": transport}}
    model, x = nn.Sequential(nn.Linear(1100, 1000), nn.Linear(1000, 3)).double(), numbers(4, 1100)

    def loop(model, optimizer):
        model(x).square().mean().backward()
        optimizer.step()

    compare(model, loop, machines, plan=hand_plan(model, (x,), cluster(), [["w0", "w1", "w2"]], microbatch_size=1))


@pytest.mark.parametrize("defer", [None, 2])
def test_a_weight_whose_gradient_is_a_view_of_an_activations(defer, cluster):
    def forward(m, x):
        return m.c(m.b(m.a(x) + m.early.unsqueeze(0)) + m.late.unsqueeze(0)).square().mean()

    def loop(model, optimizer):
        model(numbers(6, 3, 4)).backward()

    model = Custom(forward, early=nn.Parameter(numbers(3, 4)), late=nn.Parameter(numbers(3, 4)))
    plan = hand_plan(model, (numbers(6, 3, 4),), cluster(), CHAIN[:2], microbatch_size=1, cuts=[1], defer=defer)
    compare(model, loop, cluster(), plan=plan)


def test_a_pipeline_over_gloo_is_profiled_and_trains_alike(cluster):
    machines = cluster(kind="test") | {"default_link": {"transport": "torch.distributed"}}

    def loop(model, optimizer):
        return train(model, optimizer, length=80)

    # Activations of 2 x 80 x 64 in float64 are large enough to leave the link.
    pipe, told = compare(tiny.language(width=64), loop, machines, stages=3, microbatch_size=2)
    assert (told, pipe.plan.cluster.transport("w0", "w2")) == ([], "torch.distributed")
    assert all(link.bandwidth_bytes_per_s for link in pipe.plan.profile.links)


class Rounded(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, tensor: tensor.bfloat16().double())


def test_bf16_rounds_what_crosses_the_cut_and_nothing_else(cluster):
    model, x = nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 256)).double(), numbers(4, 8)

    def loop(model, optimizer, forward=lambda model: model(x)):
        for _ in range(3):
            forward(model).square().mean().backward()
            optimizer.step()

    def plain_loop(model, optimizer):
        loop(model, optimizer, lambda model: model[1](Rounded.apply(model[0](x))))

    plan = hand_plan(model, (x,), cluster(), CHAIN[:2], compress="bf16")
    compare(model, loop, cluster(), plan=plan, plain_loop=plain_loop)


def test_int8_gives_gradients_that_are_close_and_not_equal(cluster):
    model, plain, batch = tiny.language(width=64), tiny.language(width=64), words(0)
    plain(**batch)["loss"].backward()
    plan = hand_plan(model, batch, cluster(), CHAIN, compress="int8", defer=1)
    with planner.parallelize(model, sgd(model.parameters()), cluster(), plan=plan):
        model(**batch)["loss"].backward()
        found = grads(model)
    errors = [(found[name] - exact).norm() / exact.norm() for name, exact in grads(plain).items() if exact is not None]
    assert 1e-5 < min(errors) <= max(errors) < 0.1
