"""Tensors that report a GPU and have the host's memory, against tensors that really are on that GPU."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from planner.frontend.moves import vacate_gpus
from planner.frontend.tensors import host_backed
from planner.frontend.tensors.host_backed import leave_gpu, real_device
from planner.program.nested import map_tensors
from planner.program.torch_internals import leaves
from tests.support.device import DEVICE, needs_a_card
from tests.support.parity import assert_same
from tests.support.tiny import numbers

pytestmark = needs_a_card


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def under_autocast(function):
    def run(w, x):
        with torch.autocast("cuda", torch.bfloat16):
            return function(w.bfloat16(), x.bfloat16())

    return run


def written_later(taken):
    def run(w, x):
        held = taken(w)
        w.mul_(2)
        return held

    return run


def with_a_hook(w, x):
    w.requires_grad_().register_hook(lambda grad: grad * x)
    (w * x).sum().backward()
    return w.grad


USES = {
    "about": lambda w, x: (w.device, w.is_cuda, w.is_cpu, w.get_device(), w.type(), w.shape, "cuda:0" in repr(w)),
    "alone": lambda w, x: (w @ w.T, w.sum(), w.max(1).values, w.tolist(), torch.cat([w, w]), w.max().item()),
    "with the gpu's": lambda w, x: (F.linear(x, w), x + w, torch.stack([w, x]), torch.where(x > 0, w, x)),
    "lookups": lambda w, x: (F.embedding(x.argmax(1), w), w[x.argmax(1)], w[x > 0], x[w.argmax(1)]),
    "conversions": lambda w, x: (w.float(), w.to("cpu"), w.to(x.int()), x.cpu().to(w), w.type(torch.half), w.cuda()),
    "the same tensor": lambda w, x: (w.to(DEVICE) is w, w.double() is w, w.contiguous() is w, w.add_(x) is w),
    "factories": lambda w, x: (torch.zeros_like(w), w.new_ones(3), torch.ones_like(w, device="cpu"), w.new_tensor(2.0)),
    "writes to it": lambda w, x: (w[0].copy_(x[1]), w.__setitem__(1, x[0]), torch.add(x, 1, out=w), w.addmm_(x, x)),
    "writes from it": lambda w, x: (x.add_(w), x.copy_(w), torch.mul(w, 3, out=x), x.__setitem__(0, w[1])),
    "writes to both": lambda w, x: torch._foreach_add_([w, x], [x.clone(), w.clone()]),
    "an index on the gpu": lambda w, x: (w.select(0, x.argmax() % 4).zero_(), w.narrow(1, x.argmin() % 4, 1).add_(1)),
    "a hook": with_a_hook,
    "statistics": lambda w, x: F.batch_norm(x, w[0], w[1].abs_(), training=True),
    "views follow": written_later(lambda w: (w.T, w.data, w.detach(), w.view(-1)[2:], w.unbind(), w[0, 0])),
    "copies do not": written_later(lambda w: (w.cpu(), w.clone(), copy.deepcopy(w), w.to(copy=True), reloaded(w))),
    "draws": lambda w, x: (
        (w.normal_().clone(), nn.init.kaiming_uniform_(w).clone(), torch.rand_like(w), F.dropout(w)),
        (F.gumbel_softmax(w), torch.multinomial(w.abs(), 2), torch.rand(2), torch.rand(2, device=DEVICE)),
    ),
    "autocast": under_autocast(lambda w, x: (F.linear(x, w.float()), w.sum(), w.softmax(0), w**2, w.exp(), w.tanh())),
    "as a parameter": lambda w, x: (p := nn.Parameter(w), isinstance(p, nn.Parameter), p.requires_grad),
}  # fmt: skip


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("use", USES)
def test_a_use_gives_what_it_does_on_the_gpu(use, room, monkeypatch):
    monkeypatch.setattr(host_backed, "has_room", lambda *_: room)
    seen = []
    for backed in (False, True):
        w, x = numbers(4, 4, seed=1), numbers(4, 4, seed=2)
        assert not backed or (leave_gpu(w) and real_device(w).type == "cpu")
        torch.manual_seed(0)
        results = USES[use](w, x), w, x
        others = [leaf for leaf in leaves(results) if not torch.is_tensor(leaf)]
        tensors = [leaf.detach() for leaf in leaves(results) if torch.is_tensor(leaf)]
        seen.append((others, [each.device for each in tensors], [each.cpu() for each in tensors]))
    assert seen[1][:2] == seen[0][:2]
    assert_same(seen[1][2], seen[0][2], 0.02 if use == "autocast" else 1e-12)


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_a_model_trains_resumes_and_moves_in_the_scripts_own_process(fused, room, monkeypatch):
    monkeypatch.setattr(host_backed, "has_room", lambda *_: room)
    seen = []
    for backed in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).to(DEVICE).double()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        if backed:
            vacate_gpus(model)
        for step in range(3):
            optimizer.zero_grad()
            (model(numbers(6, 4, seed=step)).square().mean() + model[0].weight.norm()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.load_state_dict(map_tensors(torch.Tensor.cpu, optimizer.state_dict()))
        state = [model.state_dict(), optimizer.state_dict()["state"], [p.grad for p in model.parameters()]]
        large = [leaf for leaf in leaves(state) if leaf.dim()]
        assert {real_device(leaf).type for leaf in large} == {"cpu" if backed else "cuda"}
        assert all(leaf.device == DEVICE for leaf in large)
        seen.append(map_tensors(torch.Tensor.cpu, state))
        model.cpu().cuda()
        assert all(type(p) is nn.Parameter and p.is_cuda and p.grad.is_cuda for p in model.parameters())
    assert_same(*seen)


def test_an_operator_runs_once_though_another_thread_draws(monkeypatch):
    leave_gpu(w := torch.zeros(4, device=DEVICE))
    plain = host_backed.cast_as_on_cuda
    monkeypatch.setattr(host_backed, "cast_as_on_cuda", lambda *given: (torch.rand(1), plain(*given))[1])
    assert w.add_(1).tolist() == [1] * 4


@pytest.mark.parametrize("casts", [False, True])
def test_a_graph_holds_no_copy_of_a_weight_on_the_gpu(casts):
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).to(DEVICE)
    plain, x = copy.deepcopy(model), numbers(2, 256).float()
    vacate_gpus(model)
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16, enabled=casts, cache_enabled=False):
        output = model(x)
        assert torch.cuda.memory_allocated() - before < model[0].weight.nbytes / 8
        (output.sum() + plain(x).sum()).backward()
    assert_same([p.grad.cpu() for p in model.parameters()], [p.grad.cpu() for p in plain.parameters()], 1e-6)


def test_an_operator_whose_result_has_no_room_on_the_gpu_runs_on_the_host(monkeypatch):
    def lacking_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(host_backed, "saving_on_the_host", lacking_room)
    w, x = numbers(4, 4), numbers(4, 4, seed=1)
    expected = F.linear(x, w)
    assert leave_gpu(w)
    assert_same(F.linear(x, w), expected)


def test_weights_whose_memory_the_script_has_stay_on_the_gpu():
    model = nn.Linear(4, 4).to(DEVICE)
    held = model.weight.data[0]
    assert [tensor is model.bias for tensor in vacate_gpus(model)] == [True]
    held.zero_()
    assert not model.weight[0].any()


def test_workspaces_are_given_up_before_the_cache_is_emptied(monkeypatch):
    done = []
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: done.append("workspaces"), raising=False)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: done.append("cache"))
    vacate_gpus(nn.Linear(4, 4).to(DEVICE))
    assert done == ["workspaces", "cache"]
