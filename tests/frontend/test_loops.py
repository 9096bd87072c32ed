"""What training loops do, on three workers against plain PyTorch."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import planner
from tests.support import tiny
from tests.support.parity import adamw, assert_same, compare, grads, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, numbers, outputs_loop, train, words

pytestmark = pytest.mark.usefixtures("workers")


def loss_of(model, seed, **sizes):
    return model(**words(seed, **sizes))["loss"]


def test_the_loop_of_the_readme(same):
    def loop(model, optimizer):
        scheduler = lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=8)
        seen = []
        for seed, (rows, length) in enumerate([(6, 5), (7, 3), (2, 9), (3, 3), (1, 4), (12, 6)]):
            optimizer.zero_grad()
            loss = loss_of(model, seed, rows=rows, length=length)
            loss.backward()
            seen += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
            optimizer.step()
            scheduler.step()
        stream = io.BytesIO()
        torch.save(model.state_dict(), stream)
        return seen, torch.load(io.BytesIO(stream.getvalue()), weights_only=True)

    pipe, told = same(loop, optimizer=adamw)
    assert not told
    assert {event.kind for event in pipe.timeline().events} == {"forward", "backward", "transfer", "sync", "optimizer"}


def accumulation(model, optimizer):
    for seed in range(6):
        (loss_of(model, seed) / 3).backward()
        if seed % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=seed > 2)


def function_of_the_loss(model, optimizer):
    (loss_of(model, 0).exp() - 3).abs().sqrt().backward()
    (0 * loss_of(model, 1)).backward()
    optimizer.step()


def dropped_loss(model, optimizer):
    loss_of(model, 0)
    loss_of(model, 1).backward()
    loss_of(model, 2)
    optimizer.step()


def zero_grad_anywhere(model, optimizer):
    for seed in range(3):
        loss = loss_of(model, seed)
        optimizer.zero_grad()
        loss.backward()
        if seed == 1:
            model.blocks[0].zero_grad()
        optimizer.step()


def two_calls_one_backward(model, optimizer):
    (loss_of(model, 0) * loss_of(model, 1) + model(words(2)["ids"])["logits"].mean()).backward()
    optimizer.step()


def two_backwards(model, optimizer):
    loss = loss_of(model, 0)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    optimizer.step()


def backward_through_logits_too(model, optimizer):
    for seed in range(3):
        output = model(**words(seed))
        (output["loss"] + output["logits"].square().mean()).backward()
        optimizer.step()


def no_valid_label(model, optimizer):
    batch = words(0)
    batch["labels"][:4] = -100
    first = model(**batch)["loss"]
    first.backward()
    second = model(batch["ids"], torch.full_like(batch["ids"], -100))["loss"]
    second.backward()
    optimizer.step()
    return first.detach(), second.detach()


def clipping(model, optimizer):
    norms = []
    for seed, options in enumerate([{"norm_type": 1}, {"norm_type": "inf"}, {"foreach": False}]):
        loss_of(model, seed).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3, **options))
        nn.utils.clip_grad_value_(model.blocks.parameters(), 0.01)
        optimizer.step()
    return norms


def freezing(model, optimizer):
    model.embed.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    train(model, optimizer)
    model.requires_grad_(True)
    train(model, optimizer)
    model.blocks[2].requires_grad_(False)
    return train(model, optimizer)


def evaluation(model, optimizer):
    seen = []
    for seed in range(2):
        with torch.no_grad():
            seen.append(model.eval()(**words(9, rows=5)))
        optimizer.zero_grad()
        loss = loss_of(model.train(), seed)
        with torch.inference_mode():
            seen.append(model(words(8)["ids"]))
        loss.backward()
        optimizer.step()
    return seen


def reading(model, optimizer):
    train(model, optimizer, [0])
    weight, bias = model.blocks[1].weight, model.blocks[1].bias
    kept, live, moment = weight.grad, weight.detach()[1], optimizer.state[weight]["momentum_buffer"].clone()
    train(model, optimizer, [1])
    assert repr(bias).startswith("Parameter containing")
    assert (weight.shape, weight.dtype, weight.device.type, model.unused.grad) == ((8, 8), torch.float64, "cpu", None)
    values = [weight.norm().item(), weight.grad.abs().max().item(), bias.tolist(), bias.detach().numpy().copy()]
    return values, kept.clone(), live.clone(), moment, weight.T.detach().clone(), copy.deepcopy(model)(**words(0))


def writing(model, optimizer):
    loss_of(model, 0).backward()
    first, second = model.blocks[0], model.blocks[2]
    with torch.no_grad():
        first.weight.mul_(0.5)
        first.weight.data[2].zero_()
        model.embed.weight[3] = 1
        second.bias -= 0.1 * second.bias.grad
        nn.init.eye_(model.blocks[1].weight)
    second.weight.grad[:, 1] = 0
    second.weight.grad /= 2
    first.bias.grad = torch.ones_like(first.bias)
    model.state_dict()["blocks.1.bias"].data.fill_(0.25)
    model.embed.weight.detach().numpy()[0] = 0.5
    optimizer.step()
    backup, second.weight.data = second.weight.data, torch.zeros_like(second.weight)
    swapped = loss_of(model, 1).detach()
    second.weight.data = backup
    optimizer.state[first.weight]["momentum_buffer"].data.zero_()
    return swapped, train(model, optimizer)


def penalty_on_the_weights(model, optimizer):
    for seed in range(2):
        optimizer.zero_grad()
        (loss_of(model, seed) + 0.1 * sum(p.square().sum() for p in model.parameters())).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def part_called_alone(model, optimizer):
    (loss_of(model, 0) + model.blocks[1](numbers(3, 8)).sum()).backward()
    optimizer.step()


def state_dicts(model, optimizer):
    train(model, optimizer)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    return train(model, optimizer)


def average_of_a_held_state_dict(model, optimizer):
    train(model, optimizer, [0])
    live = model.state_dict()
    average = copy.deepcopy(live)
    for seed in range(3):
        train(model, optimizer, [seed])
        for name, value in live.items():
            average[name].lerp_(value, 0.5)
    return average


def freezing_before_the_backward(model, optimizer):
    loss = loss_of(model, 0)
    model.blocks[1].requires_grad_(False)
    loss.backward()
    optimizer.step()


def compiled(model, optimizer):
    return train(torch.compile(model, backend="eager"), optimizer)


def closure(model, optimizer):
    def evaluate():
        optimizer.zero_grad()
        loss = loss_of(model, 0)
        loss.backward()
        return loss

    return optimizer.step(evaluate).detach(), optimizer.step(closure=evaluate).detach()


def replaced_module(model, optimizer):
    train(model, optimizer)
    model.blocks[1] = nn.Linear(8, 8).double()
    optimizer.add_param_group({"params": model.blocks[1].parameters(), "lr": 0.2})
    return train(model, optimizer)


def second_optimizer(model, optimizer):
    other = torch.optim.Adam(model.blocks[0].parameters(), lr=0.1)
    loss_of(model, 0).backward()
    optimizer.step()
    other.step()


def harmless_conversions(model, optimizer):
    loss_of(model, 0).backward()
    assert model.to("cpu").double().cpu() is model
    return train(model, optimizer)


@pytest.mark.parametrize(
    "loop",
    [
        *(outputs_loop, accumulation, function_of_the_loss, dropped_loss, zero_grad_anywhere, two_calls_one_backward),
        *(two_backwards, backward_through_logits_too, no_valid_label, clipping, freezing, evaluation, reading, writing),
        *(penalty_on_the_weights, part_called_alone, state_dicts, closure, replaced_module, second_optimizer),
        *(harmless_conversions, average_of_a_held_state_dict, freezing_before_the_backward, compiled),
    ],
)
def test_loop(loop, same):
    same(loop)


def test_a_loss_that_hands_back_a_sparse_gradient(cluster):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False)).double()

    def loop(model):
        torch.gather(model(numbers(3, 4)), 1, torch.tensor([[0], [1], [2]]), sparse_grad=True).sum().backward()
        return grads(model)

    with planner.parallelize(model := build(), None, cluster(2, kind="test"), stages=2):
        assert_same(loop(model), loop(build()))


def test_modules_before_and_after_train_too(cluster):
    inner = Custom(lambda m, x, extra: m.chain(x) * extra["gain"][0] + x * extra["shift"])
    whole = nn.ModuleList([nn.Linear(3, 4), inner, nn.Linear(4, 1)]).double()
    plain = copy.deepcopy(whole)

    def loop(modules, optimizer):
        x, gain = numbers(5, 3).requires_grad_(), numbers(4).requires_grad_()
        for _ in range(2):
            optimizer.zero_grad()
            modules[2](modules[1](modules[0](x), extra={"gain": [gain], "shift": 2})).square().sum().backward()
            nn.utils.clip_grad_norm_(modules.parameters(), 1.0)
            optimizer.step()
        [alone] = torch.autograd.grad(modules[1](modules[0](x), {"gain": [gain], "shift": 3}).sum(), x)
        return x.grad, gain.grad, alone, grads(modules), modules.state_dict(), optimizer.state_dict()["state"]

    optimizer = adamw(whole.parameters())
    with planner.parallelize(inner, optimizer, cluster(kind="test"), stages=3, microbatch_size=2):
        assert_same(loop(whole, optimizer), loop(plain, adamw(plain.parameters())))


def test_dropout_depends_on_the_seed_alone(cluster):
    def run(seed, groups, **options):
        model = tiny.language(dropout=0.5)
        optimizer = sgd(model.parameters())
        with planner.parallelize(model, optimizer, cluster(), plan=tiny.language_plan(cluster(), groups, **options)):
            torch.manual_seed(seed)
            losses = train(model, optimizer, [0, 0])
            two_calls_one_backward(model, optimizer)
            alike = model(torch.zeros(4, 5, dtype=torch.long))["logits"]
            assert not torch.equal(alike[:2], alike[2:])
        return losses, model.state_dict()

    expected = run(1, CHAIN)
    assert_same(run(1, [["w0"], ["w1", "w2"]], cuts=[3], recompute=True), expected)
    assert run(2, CHAIN)[0] != pytest.approx(expected[0])


def test_batchnorm_moves_once_under_recomputation_and_repeats(cluster):
    model = Custom(lambda m, x: m.c(m.norm(m.b(m.a(x)))).square().mean(), norm=nn.BatchNorm1d(4))

    def loop(model, optimizer, parts=lambda x: [x]):
        calls = [sum(model(part) * len(part) / 7 for part in parts(numbers(7, 4, seed=seed))) for seed in range(2)]
        (calls[0] * calls[1]).backward()
        optimizer.step()

    plan = hand_plan(model, (numbers(7, 4),), cluster(), CHAIN, microbatch_size=3, recompute=True)
    # One row alone has no statistics, so it joins the micro-batch before it.
    accumulation = functools.partial(loop, parts=lambda x: x.split([3, 4]))
    _, told = compare(model, loop, cluster(), plan=plan, microbatch_size=3, plain_loop=accumulation)
    assert not told


def decaying(m, x):
    return m.chain(x) * m.temperature.mul_(0.9995).clone()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
    ],
)
def test_buffers_and_derived_weights_change_once_in_a_call(wrap, cluster):
    def build():
        model = Custom(decaying, temperature=nn.Buffer(torch.ones(())))
        wrap(model.b)
        return model, sgd(model.parameters())

    def loop(model, optimizer):
        for seed in range(2):
            optimizer.zero_grad()
            (model(numbers(6, 4, seed=seed)).mean() - model(numbers(5, 4)).exp().mean()).backward()
            optimizer.step()
        return model.state_dict()

    pair = build()
    with planner.parallelize(*pair, cluster(2, kind="test"), stages=2, microbatch_size=2, recompute=True):
        assert_same(loop(*pair), loop(*build()))


def test_a_head_on_selected_rows(cluster):
    def forward(m, x):
        chosen = x[:, 0] > 0
        return nn.functional.mse_loss(m.c(m.b(m.a(x))[chosen]), x[chosen])

    def loop(model, optimizer):
        model(numbers(8, 4)).backward()

    compare(Custom(forward), loop, cluster(2, kind="test"), stages=2, microbatch_size=2)
