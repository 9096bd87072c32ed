"""No write to a parameter or a gradient is lost, and no reference to one goes stale."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import planner
from planner import CaptureError
from tests.support import tiny
from tests.support.parity import assert_same, compare, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, numbers, train, words

pytestmark = pytest.mark.usefixtures("workers")


def backward(model, seed=0):
    model(**words(seed))["loss"].backward()
    return list(model.blocks.parameters())


def edits_in_a_row(model, optimizer):
    parameters = backward(model)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad.div_(4)
    parameters[0].grad.clamp_(max=0.001)
    parameters[0].grad.data[0] += 1
    parameters[0].grad.mul_(3)
    torch._foreach_mul_([parameters[1].grad] * 2, 3)
    parameters[2]._grad = parameters[2].grad.sign()
    optimizer.step()


@torch.no_grad()
def unseen_by_version_counters(model, optimizer):
    with torch.enable_grad():
        parameters = backward(model)
    grads = [parameter.grad for parameter in parameters]
    settings = {"weight_decay": 0.1, "momentum": 0.0, "lr": 0.1, "dampening": 0.0}
    torch._fused_sgd_(parameters, grads, [], **settings, nesterov=False, maximize=False, is_first_step=False)
    torch._foreach_add_(parameters, grads, alpha=0.5)
    torch.add(parameters[0], parameters[2], out=parameters[4])
    torch.sort(grads[1], out=(grads[3], torch.empty(8, dtype=torch.long)))
    optimizer.step()


def views_taken_with_gradients_on(model, optimizer):
    backward(model)
    model.embed.weight[3].data.zero_()
    row = model.blocks[0].weight.T[1]
    train(model, optimizer)
    with torch.no_grad():
        row.mul_(2)
    return train(model, optimizer), row.detach()


def references_from_before_the_first_call(model, optimizer):
    weight = model.blocks[0].weight
    live, data, row, array = model.state_dict(), weight.data, weight.detach()[2], model.embed.weight.detach().numpy()
    seen = []
    for seed in range(3):
        train(model, optimizer, [seed])
        seen.append(copy.deepcopy((live, data, row, array)))
        row.mul_(0.5)
        array[0] = seed
    return seen


def a_penalty_from_before_the_first_call(model, optimizer):
    seen = []
    for seed in range(2):
        loss = sum(parameter.square().sum() for parameter in model.blocks.parameters()) + model(**words(seed))["loss"]
        model.blocks[0].bias.grad = held = torch.ones(8, dtype=torch.float64)
        loss.backward()
        seen.append(held.clone())
        optimizer.step()
    return seen


def assigned_tensors_stay_the_same_memory(model, optimizer):
    parameters = backward(model)
    vector = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(vector, parameters)
    parameters[0].grad = total = torch.zeros_like(parameters[0])
    backward(model, 1)
    optimizer.step()
    vector.mul_(0.5)
    parameters[0].data, parameters[2].data = parameters[2].data, parameters[0].data
    return total.clone(), train(model, optimizer), vector


def a_gradient_stays_one_tensor(model, optimizer):
    bias = backward(model)[1]
    held = bias.grad
    optimizer.step()
    backward(model, 1)
    assert bias.grad is held
    bias.grad.data = bias.grad * 2
    optimizer.step()
    backward(model, 2)
    held.data = held * 3
    optimizer.step()
    return held.clone()


def other_tensors_take_a_weights_data(model, optimizer):
    train(model, optimizer)
    bias, target = model.blocks[0].bias, nn.Parameter(torch.zeros(8, dtype=torch.float64))
    target.data = bias.data
    live = model.state_dict()
    train(model, optimizer)
    made = torch.asarray(live["blocks.0.bias"], copy=True)
    return target.detach(), made


@pytest.mark.parametrize("step_on", ["workers", "driver"])
@pytest.mark.parametrize(
    "loop",
    [
        *(edits_in_a_row, unseen_by_version_counters, views_taken_with_gradients_on, other_tensors_take_a_weights_data),
        *(references_from_before_the_first_call, a_penalty_from_before_the_first_call),
        *(assigned_tensors_stay_the_same_memory, a_gradient_stays_one_tensor),
    ],
)
def test_loop(loop, step_on, same):
    same(loop, step_on=step_on)


def test_a_large_state_dict_that_is_held_follows_without_being_fetched(same, monkeypatch):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        live, other = model.state_dict(), tiny.language()
        train(model, optimizer)
        live["blocks.0.bias"].zero_()
        other.load_state_dict(live, assign=True)
        return train(model, optimizer), copy.deepcopy(live), other.blocks[0].bias.clone()

    monkeypatch.setattr("planner.frontend.tensors.copies._NOTABLE_BYTES", 1000)
    _, told = same(loop)
    assert not told


def test_pruning_may_end_while_training(cluster):
    def loop(model, optimizer):
        prune.l1_unstructured(model.blocks[0], "weight", 0.5)
        train(model, optimizer)
        prune.remove(model.blocks[0], "weight")
        return train(model, optimizer)

    model, plain = tiny.language(), tiny.language()
    with planner.parallelize(model, cluster=cluster(1)):
        losses = loop(model, sgd(model.parameters()))
    assert_same((losses, model.state_dict()), (loop(plain, sgd(plain.parameters())), plain.state_dict()))


def test_a_large_reference_is_named_and_a_dropped_graph_or_a_buffers_base_is_none(cluster):
    def loop(model, optimizer, hold):
        held = hold(model)
        for _ in range(2):
            model(x).backward()
            optimizer.step()
        del held

    def build():
        wide = nn.Linear(4, 2**16)
        return Custom(lambda m, x: m.wide(m.a(x)).mean() + m.table[0], wide=wide, table=nn.Buffer(numbers(1).expand(2)))

    x = numbers(2, 4)
    plan = hand_plan(build(), (x,), cluster(), CHAIN[:2])
    _, told = compare(build(), lambda *pair: loop(*pair, lambda m: m.wide.weight.data), cluster(), plan=plan)
    assert ["holds the memory of wide.weight" in message for message in told] == [True]
    _, told = compare(build(), lambda *pair: loop(*pair, lambda m: m.wide(m.a(x))), cluster(), plan=plan)
    assert ["an output from before the first call" in message for message in told] == [True]
    _, told = compare(build(), lambda *pair: loop(*pair, lambda m: m.wide(m.a(x)).detach()), cluster(), plan=plan)
    assert not told


@pytest.mark.parametrize("step_on", ["workers", "driver"])
def test_what_cannot_be_kept_true_is_refused_by_name(step_on, cluster, chain_plan):
    model = tiny.language()
    optimizer, (first, second, _) = sgd(model.parameters()), model.blocks
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan, step_on=step_on):
        train(model, optimizer)
        first.bias.data = first.bias.data.float()
        with pytest.raises(RuntimeError, match="same dtype"):  # As in plain PyTorch.
            train(model, optimizer)
        first.bias.data = first.bias.data.double()
        backward(model)
        first.bias.grad = second.bias.grad
        with pytest.raises(CaptureError, match=r"bias.grad and .*bias.grad share memory"):
            backward(model)


def test_a_saved_module_holds_nothing_of_the_pipeline(cluster, chain_plan):
    model, file = tiny.language(), io.BytesIO()
    model.embed.weight.tag = "kept"
    with planner.parallelize(model, cluster=cluster(), plan=chain_plan):
        train(model, sgd(model.parameters()))
        torch.save(nn.Sequential(model), file)
    assert b"planner" not in file.getvalue()
    [loaded] = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert vars(loaded).keys() == vars(model).keys() == vars(tiny.language()).keys()
    assert (loaded.head.weight is loaded.embed.weight, loaded.head.weight.tag) == (True, "kept")
    assert_same(loaded(**words(0)), model(**words(0)))
