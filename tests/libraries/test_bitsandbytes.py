"""4-bit weights and 8-bit optimizers."""

import copy
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import planner
from tests.support.parity import assert_same, grads, hand_plan
from tests.support.tiny import CHAIN, numbers

bnb = pytest.importorskip("bitsandbytes")
WIDTH = 64


class Adapted(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.base, self.adapter = bnb.nn.Linear4bit(WIDTH, WIDTH, **options), nn.Linear(WIDTH, WIDTH, bias=False)
        self.base.bias.requires_grad_(False)

    def forward(self, x):
        return (self.base(x) + self.adapter(x)).tanh()


def quantized():
    torch.manual_seed(0)
    return nn.Sequential(
        Adapted(quant_type="nf4", compute_dtype=torch.float32),
        Adapted(quant_type="fp4", compress_statistics=False),
        Adapted(quant_type="nf4", compute_dtype=torch.bfloat16),
    ).to("cpu")


def batch(seed):
    return numbers(4 + seed % 2, WIDTH, seed=seed).float()


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        model(batch(seed)).square().mean().backward()
        optimizer.step()


def adamw(model, cls="AdamW8bit"):
    return getattr(bnb.optim, cls)([p for p in model.parameters() if p.requires_grad], lr=0.01)


def assert_same_state(pair, other):
    assert_same(pair[0].state_dict(), other[0].state_dict(), 1e-4)
    assert_same(grads(pair[0]), grads(other[0]), 1e-4)
    assert_same(pair[1].state_dict()["state"], other[1].state_dict()["state"], 1e-4)


def test_weights_stay_packed_and_come_back_whole(machines, tmp_path):
    model, plain = quantized(), quantized()
    pair, other = ((each, torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)) for each in (model, plain))
    packed = sum(tensor.nbytes for name, tensor in plain.state_dict().items() if "base" in name and "state" not in name)
    train(*other, range(3))
    with warnings.catch_warnings(), planner.parallelize(*pair, machines, stages=2, microbatch_size=2) as pipe:
        warnings.simplefilter("error", planner.PlannerWarning)
        train(*pair, range(3))
        assert_same_state(pair, other)
        assert abs(sum(layer.frozen_bytes for layer in pipe.plan.profile.layers) - packed) <= WIDTH * 4
        assert type(model[0].base.weight.quant_state.absmax) is not torch.Tensor  # It is on a worker.
        pipe.save(tmp_path)
        assert_same(load_file(tmp_path / "model.safetensors"), dict(plain.state_dict()), 1e-4)
        with torch.no_grad():
            assert_same(model.eval()(batch(7)), plain(batch(7)), 1e-4)
        twin = copy.deepcopy(model.train())
        assert type(twin[0].base.weight) is bnb.nn.Params4bit
        assert_same(twin(batch(7)), plain(batch(7)), 1e-4)

        model[1].base.weight.quant_state.absmax.mul_(2)
        assert (model(batch(7)) - plain(batch(7))).abs().max() > 0.01
        pipe.load(tmp_path)
        train(*pair, [3])
    train(*other, [3])
    assert type(model[0].base.weight) is bnb.nn.Params4bit
    assert_same_state(pair, other)
    assert_same(model(batch(8)), plain(batch(8)), 1e-4)


@pytest.mark.parametrize("cls", ["AdamW8bit", "PagedAdamW8bit"])
def test_8_bit_adamw_steps_on_the_workers_and_survives_a_killed_one(cls, machines, workers, tmp_path):
    """One micro-batch, since the least rounding may move a moment to its next 8-bit value."""
    manager = bnb.optim.GlobalOptimManager.get_instance()
    model, plain = quantized(), quantized()
    pair, other = ((each, adamw(each, cls)) for each in (model, plain))
    plan = hand_plan(model, (batch(0),), machines, CHAIN[:2], microbatch_size=8)
    manager.register_module_override(plain[2].adapter, "weight", {"optim_bits": 32})
    train(*other, range(4))
    manager.initialize()
    manager.register_module_override(model[2].adapter, "weight", {"optim_bits": 32})
    with warnings.catch_warnings(record=True) as told, planner.parallelize(*pair, machines, plan=plan) as pipe:
        warnings.simplefilter("always", planner.PlannerWarning)
        train(*pair, range(2))
        pipe.save(tmp_path)
        assert {type(state["state1"]).__name__ for state in pair[1].state.values()} == {"StateHandle"} and not told
        train(*pair, [9])
        pipe.load(tmp_path)
        train(*pair, [2])
        if cls == "AdamW8bit":
            workers[1].restart()
        train(*pair, [3])
        assert_same_state(pair, other)
    assert [state["state1"].dtype for state in map(pair[1].state.get, pair[1].param_groups[0]["params"])] == [
        torch.uint8,
        torch.uint8,
        torch.float32,
    ]
    for each in (pair, other):
        train(*each, [4])
    manager.initialize()
    assert_same_state(pair, other)


def test_peft_counts_and_merges_weights_that_are_on_the_workers(machines):
    """A launched script has no `pipe` to close first."""

    def adapted():
        base = quantized()
        base.is_loaded_in_4bit = True
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["base"]))

    model, plain = adapted(), adapted()
    pair, other = ((each, torch.optim.SGD(each.parameters(), lr=1)) for each in (model, plain))
    plan = hand_plan(model, (batch(0),), machines, CHAIN[:2], microbatch_size=8)
    train(*other, range(2))
    with planner.parallelize(*pair, machines, plan=plan):
        train(*pair, range(2))
        assert model.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()
        merged, expected = model.merge_and_unload(), plain.merge_and_unload()
        assert not torch.equal(expected[0].base.weight, quantized()[0].base.weight)
        assert_same(merged.state_dict(), expected.state_dict(), 1e-4)
    assert_same(merged(batch(3)), expected(batch(3)), 1e-4)


def test_8_bit_weights_are_refused(machines):
    model = nn.Sequential(bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False), nn.Linear(WIDTH, WIDTH)).to("cpu")
    with pytest.raises(planner.CaptureError, match=r"0\.weight is in bitsandbytes' 8 bits.*4 bits"):
        hand_plan(model, (batch(0),), machines, CHAIN[:2])
