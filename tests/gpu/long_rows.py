"""The checks of `test_long_rows.py`, which run on a machine with emulated cards. argv: their names."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import planner
from planner.cost.ranges import Tables
from planner.frontend.api import capture_example
from planner.frontend.budget import Need
from planner.worker.attention import attend
from tests.support.parity import assert_same, grads, sgd

MIB = 2**20


class Chain(nn.Module):
    def __init__(self, count, block):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block() for _ in range(count))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.float().square().mean()


def row(length, width):
    return torch.randn(1, length, width, generator=torch.Generator().manual_seed(length)).cuda()


def on_one_card(make, lengths, width, memory, tolerance, precision=None):
    """Accumulate over these rows, as plain PyTorch does, with no more than `memory` of the card. Returns the plan."""

    def loop(model, optimizer):
        for length in lengths:
            with torch.autocast("cuda", precision, enabled=bool(precision)):
                loss = model(row(length, width))
            loss.backward()
        found = loss.item(), {name: grad.cpu() for name, grad in grads(model).items() if grad is not None}
        optimizer.step()
        return found

    def pair():
        model = make().cuda()
        return model, sgd([p for p in model.parameters() if p.requires_grad])

    expected, (model, optimizer) = loop(*pair()), pair()
    cluster = {"devices": [{"name": "card", "device": "cuda:0", "memory": memory}]}
    with planner.parallelize(model, optimizer, cluster) as pipe:
        assert_same(loop(model, optimizer), expected, tolerance)
        peak_bytes = pipe.timeline().memory_bytes["card"]
        assert memory / 3 < peak_bytes <= memory
    return pipe.plan


def activations_rest_on_the_host():
    """The inputs of the layers alone are 32 MiB for the long row."""
    with pytest.warns(planner.PlannerWarning, match="planned again"):
        plan = on_one_card(
            lambda: Chain(32, lambda: nn.Sequential(nn.Linear(64, 64), nn.GELU())), [8, 4096, 8], 64, 12 * MIB, 1e-5
        )
    assert plan.profile.offloaded["card"].activation_bytes and "inputs of recomputed layers" in str(plan)


def four_bit_weights_are_offloaded():
    """They are 24 MiB, and run under autocast."""
    import bitsandbytes as bnb

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = bnb.nn.Linear4bit(1024, 1024, bias=False, compute_dtype=torch.bfloat16, quant_type="nf4")
            self.down, self.up = nn.Linear(1024, 1, bias=False), nn.Linear(1, 1024, bias=False)

        def forward(self, x):
            return (self.base(x) + self.up(self.down(x))).tanh() / 8

    plan = on_one_card(lambda: Chain(48, Adapted), [8, 6], 1024, 22 * MIB, 1e-5, torch.bfloat16)
    assert plan.profile.offloaded["card"].share > 0


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 3 * 64, dtype=torch.bfloat16)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


def each_card_has_its_own_bytes():
    """bf16 attention is fused only on the newer card. Estimates from a short row hold for a long one on both."""
    model = Chain(2, Attention).cuda()
    cluster = {
        "devices": [{"name": name, "device": f"cuda:{i}", "kind": name} for i, name in enumerate(["new", "old"])]
    }
    rows = [row(length, 64).bfloat16() for length in (32, 512)]
    with pytest.warns(planner.PlannerWarning, match="no bf16"):
        short, long = (planner.profile(model, (x,), {}, cluster, optimizer=sgd(model.parameters())) for x in rows)
    guarded, _ = capture_example(model, (rows[1],), {}, trains=True, microbatch_size=None)
    estimate = Need(guarded, guarded.captured.symbols, "loss", frozenset()).scaled(short)
    saved = {}
    for kind in ("new", "old"):
        saved[kind], guessed = (Tables(each).saved_bytes(kind, 1) for each in (long, estimate))
        temporary, guessed_temporary = (Tables(each).work(kind, 1)[3] for each in (long, estimate))
        assert (0.99 * saved[kind] <= guessed).all() and (guessed <= 1.5 * saved[kind]).all()
        assert (temporary <= guessed_temporary).all()
    assert (10 * saved["new"] < saved["old"]).all()


def a_mask_is_copied_once():
    """Its rows are of no length that the fused kernel can read, and one of them hides every key."""
    mask = torch.rand(1, 1, 1001, 1001, generator=torch.Generator().manual_seed(0)).gt(0.5).cuda()
    mask[..., 5, :] = False

    def run(function):
        heads = row(1001, 16)[None].requires_grad_()
        torch.cuda.reset_peak_memory_stats()
        (output := function(heads, heads, heads, mask)).square().sum().backward()
        return (output, heads.grad), torch.cuda.max_memory_allocated()

    (found, peak_bytes), (expected, plain_bytes) = run(attend), run(F.scaled_dot_product_attention)
    assert_same(found, expected, 0)
    assert peak_bytes < plain_bytes - 3 * mask.numel()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
