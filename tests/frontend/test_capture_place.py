"""A model that the script has on a GPU is captured on the host, and its large values stay there."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import planner
from planner.capture.call import call_of
from planner.capture.source import LIBRARIES
from planner.frontend import capture_place
from planner.frontend.tensors.host_backed import real_device
from planner.program.torch_internals import is_fake
from tests.frontend.test_one_gpu import bytes_through_the_driver
from tests.support.device import DEVICE, needs_a_card
from tests.support.parity import assert_same, compare, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, numbers

pytestmark = [needs_a_card, pytest.mark.usefixtures("workers")]


def loop(model, optimizer, batch=lambda seed: numbers(4, 4, seed=seed)):
    outputs = []
    for seed in range(2):
        optimizer.zero_grad()
        outputs.append(model(batch(seed)))
        sum(each.sum() for each in torch.atleast_1d(outputs[-1])).backward()
        optimizer.step()
    return outputs


def test_a_forward_may_name_the_gpu_ask_for_it_and_read_tensors_that_are_there(cluster):
    scale = numbers(4, seed=7)

    def forward(m, x):
        shift = torch.arange(4, device="cuda") + torch.ones(4).cuda() + torch.ones(4).to(0) + m.table
        on_gpu = x.is_cuda and x.device.type == "cuda" and not x.is_cpu
        return m.chain(x * scale + shift + torch.ones(4, device=x.get_device())) * (1 + on_gpu)

    model = Custom(forward)
    model.table = numbers(4, seed=8)
    compare(model, loop, cluster(), stages=3)


def test_a_library_computes_what_it_does_on_the_gpu(cluster):
    library = {"__name__": "transformers.library"}
    code = "def scaled(x): return x * 2 if x.is_cuda else x\n"
    code += "def fused(x): return x * (x.data_ptr() > 0) if x.is_cuda else x"
    exec(compile(code, f"{LIBRARIES[0]}/library.py", "exec"), library)
    for function in (library["scaled"], library["fused"]):
        compare(Custom(lambda m, x: m.c(m.step(m.b(m.a(x)))), step=function), loop, cluster(), stages=2)


def test_an_unknown_librarys_kernel_is_not_taken_to_equal_its_portable_code(cluster):
    library = {"__name__": "library"}
    code = "def fused(x): return x * 2 * (x.data_ptr() > 0) if x.is_cuda else x"
    exec(compile(code, f"{LIBRARIES[0]}/library.py", "exec"), library)
    model, x = Custom(lambda m, x: m.c(m.step(m.b(m.a(x)))), step=library["fused"]), numbers(4, 4)
    with pytest.raises(planner.CaptureError, match="data pointer"):
        capture_place.capture_off_the_gpu(
            call_of(model, model.forward, (x.cpu(),), {}), microbatch_size=None, skip=None
        )


def test_the_dtypes_under_autocast_are_those_of_the_gpu(cluster):
    def forward(m, x):
        y = m.chain(x)
        kept = y.softmax(1), y.exp(), y**2, y.square(), y.sum(1), y.cumsum(1), F.layer_norm(y, [4]), y.norm(dim=1)
        return *kept, F.softplus(y), y.abs().rsqrt(), y.logsumexp(1), y.tanh(), y.mean(1), y.sum(1, dtype=y.dtype)

    def casting(model, optimizer):
        with torch.autocast("cuda", torch.bfloat16):
            outputs = model(numbers(4, 4).float())
        sum(each.sum() for each in outputs).backward()
        return outputs

    compare(Custom(forward).float(), casting, cluster(), stages=2, tolerance=0.05)


class InFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x + 300 - 300

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        return grad


def test_code_that_asks_about_cudas_autocast_is_answered_as_on_the_gpu(cluster):
    def forward(m, x):
        y = InFloat32.apply(m.chain(x))
        with torch.autocast("cuda", enabled=False):
            inner = torch.is_autocast_enabled()
        with torch.autocast(x.device.type, torch.float32):
            y = y + m.a(y.bfloat16()) + 300 - 300
        return y + inner + 2 * torch.is_autocast_enabled(), y.to(torch.get_autocast_dtype("cuda"))

    def casting(model, optimizer):
        with torch.autocast("cuda", torch.bfloat16):
            return model(numbers(4, 4).float())

    compare(Custom(forward).float(), casting, cluster(), stages=2, tolerance=0.01)


@pytest.mark.parametrize("room", [True, False])
def test_code_that_insists_on_a_gpu_is_captured_there(room, cluster, monkeypatch):
    def forward(m, x):
        return m.chain(x * (x > 0).type("torch.cuda.DoubleTensor"))

    monkeypatch.setattr(capture_place, "has_room", lambda *_: bool(room))
    assert compare(Custom(forward), loop, cluster(), stages=2)[1] == []
    model = Custom(lambda m, x: forward(m, x) * (1 + is_fake(x)))
    call = call_of(model, model.forward, (numbers(4, 4).cpu(),), {})
    with pytest.raises(planner.CaptureError, match="another way when it is traced"):
        capture_place.capture_off_the_gpu(call, microbatch_size=None, skip=None)


def test_moving_a_model_leaves_what_was_taken_from_it_behind(cluster):
    model = Custom(Custom.chain).cpu()
    before, expected = model.state_dict(), {name: value.clone() for name, value in model.state_dict().items()}
    with planner.parallelize(model, optimizer := sgd(model.parameters()), cluster(), stages=2):
        loop(model.cuda(), optimizer)
        assert not torch.equal(model.a.weight.cpu(), expected["a.weight"])
    assert_same(before, expected)


def test_large_outputs_and_a_whole_state_dict_take_no_room_on_the_gpu(cluster):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 2**14)).double().to(DEVICE)
    x = numbers(64, 4)
    with torch.no_grad():
        expected = model(x).cpu()
    plan = hand_plan(model, (x,), cluster(), CHAIN, microbatch_size=64)
    with planner.parallelize(model, cluster=cluster(), plan=plan), torch.no_grad():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output, state = model(x), model.state_dict()
        assert output.device == state["2.weight"].device == DEVICE and real_device(output).type == "cpu"
        assert_same(output.cpu(), expected)
        assert torch.cuda.max_memory_allocated() - before < 2**20


def test_saving_adapters_moves_no_frozen_weight(cluster):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.Linear(512, 512)).double().to(DEVICE)
    model[1:].requires_grad_(False)
    frozen = model[1].weight.cpu()
    plan = hand_plan(model, (numbers(4, 4),), cluster(), CHAIN)
    with planner.parallelize(model, optimizer := sgd(model[0].parameters()), cluster(), plan=plan):
        loop(model, optimizer)
        adapter = model[0].weight.cpu()
        before = bytes_through_the_driver(model)
        state = model.state_dict()
        assert_same(state["0.weight"].cpu(), adapter)
        assert bytes_through_the_driver(model) - before < model[0].weight.nbytes + 2 * model[0].bias.nbytes
        (other := torch.empty(0, dtype=torch.float64)).data = state["1.weight"]
        assert_same(other, frozen.to(DEVICE))
        state["1.weight"].mul_(2)
        assert_same(model[1].weight.cpu(), 2 * frozen)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def test_comparing_trying_a_function_and_proving_take_no_room_on_the_gpu(cluster):
    model = Custom(lambda m, x: Product.apply(m.wide(m.chain(x)), m.head.weight))
    model.wide, model.head = nn.Linear(4, 512).to(DEVICE).double(), nn.Linear(512, 512).to(DEVICE).double()
    machines = cluster(2)
    machines["devices"][1]["device"] = "cpu"  # It is unlike the script's device, and so must prove its layers.
    with planner.parallelize(model, optimizer := sgd(model.parameters()), machines, stages=2, refresh=True):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loop(model, optimizer)
        with torch.no_grad():
            model.eval()(numbers(3, 4))
        assert torch.cuda.max_memory_allocated() - before < model.head.weight.nbytes / 4
