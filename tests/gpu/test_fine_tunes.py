"""Unedited fine-tunes on cards that their workers fill, against plain PyTorch on a large card."""

import json

import pytest
import torch

from tests.support.fine_tunes import AUTO, LORA, ON_THE_CARD, FineTune, llama

LLAMA = llama(2, 768, 2048)
"""57 MiB of weights, of which the largest has 6."""
DRIVERS_BYTES = 24 * 2**20
LAUNCH = ("-m", "planner", "launch")
RESUMES = {"resume": True, "arguments": {"save_steps": 3}}


@pytest.fixture
def both_ways(python_on, tmp_path):
    """Runs a recipe plainly, and then with `changes` through planner, whose driver must leave the cards alone."""

    def run(cards, recipe, launcher=LAUNCH, changes=None):
        plain, piped = FineTune((), LLAMA | recipe, 1e-4), FineTune((), LLAMA | recipe | (changes or {}))
        python_on("8.6:4096", *plain.arguments("plain"))
        python_on(cards, *launcher, *piped.arguments("piped"))
        plain.compare(tmp_path / "piped", tmp_path / "plain")
        expected, seen = (json.loads((tmp_path / name / "seen.json").read_text()) for name in ("plain", "piped"))
        assert (seen["tokens"], seen["devices"]) == (expected["tokens"], ["cuda"])
        assert seen["peak_bytes"] < DRIVERS_BYTES

    return run


def test_qlora_with_an_automatic_map_over_two_cards(both_ways):
    both_ways("8.6:512,6.1:448", AUTO | LORA | RESUMES | {"four_bits": True, "prepare": True, "generate": True})


def test_a_full_fine_tune_that_is_loaded_onto_a_card_saves_and_resumes(both_ways):
    both_ways("8.6:560,6.1:560", ON_THE_CARD | RESUMES)


def test_a_new_head_gets_the_draws_of_the_card_though_the_map_says_cpu_and_disk(both_ways):
    places = {"model.embed_tokens": 0, "model.layers.0": "cpu", "model.layers.1": "disk", "score": 0}
    both_ways("8.6:512", ON_THE_CARD | LORA | {"classify": True}, changes={"load": {"device_map": places}})


def test_a_model_that_accelerate_has_spread_over_cards_cpu_and_disk_is_parallelized(both_ways):
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": "cpu", "model.layers.1": "disk"}
    loading = {"device_map": places | {"model.norm": 1, "lm_head": 1}, "offload_folder": "offloaded"}
    both_ways("8.6:560,6.1:560", ON_THE_CARD, (), {"load": loading, "parallelize": True})


OWN_LOOP = """
import sys, torch
from safetensors.torch import load_file, save_file
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(10))).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
x, losses = torch.randn(2, 1024, device="cuda"), []
with torch.no_grad():
    losses.append(model(x).square().mean().item())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: 2 * x @ weight)
    backward = staticmethod(lambda ctx, grad: (None, 2 * x.T @ grad))


Doubled.apply(x, model[0].weight).sum().backward()
losses.append(model[0].weight.grad.norm().item())
for step in range(3):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    losses.append(loss.item())
    if step == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
        save_file(model.state_dict(), "last.safetensors")
    if step == 1:
        last = torch.load("last.pt")
        assert last["model"]["0.weight"].is_cuda
        model.load_state_dict(last["model"])
        optimizer.load_state_dict(last["optimizer"])
        model.load_state_dict(load_file("last.safetensors", device="cuda"))


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.mean() / 2)
    backward = staticmethod(lambda ctx, grad: (grad / 2).expand(1100, 1024))


optimizer.zero_grad()
Halved.apply(model(x[:1].expand(1100, -1))).backward()
losses.append(model[0].weight.grad.norm().item())
torch.save([losses, torch.cuda.max_memory_allocated()], sys.argv[1])
"""


def test_a_loop_of_ones_own_evaluates_first_saves_and_loads_onto_the_card(python_on, tmp_path):
    (tmp_path / "train.py").write_text(OWN_LOOP)
    python_on("8.6:4096", "train.py", "plain")
    python_on("8.6:512", *LAUNCH, "train.py", "piped")
    (expected, _), (losses, peak_bytes) = (torch.load(tmp_path / name) for name in ("plain", "piped"))
    assert losses == pytest.approx(expected, rel=1e-4) and peak_bytes < DRIVERS_BYTES


MERGING = """
import sys, bitsandbytes, peft, torch
from torch import nn

torch.manual_seed(0)
layers = (bitsandbytes.nn.Linear4bit(1024, 1024, False, torch.float32, quant_type="nf4") for _ in range(9))
model = nn.Sequential(nn.Linear(4, 1024), *layers).cuda()
model.is_loaded_in_4bit = True
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=r"[1-9]", init_lora_weights=False))
merged = model.merge_and_unload()
used_bytes = torch.cuda.memory_allocated()
torch.save([merged(torch.ones(2, 4).cuda()), used_bytes], sys.argv[1])
"""


def test_weights_that_are_quantized_by_a_move_or_a_merge_stay_off_the_card(python_on, tmp_path):
    (tmp_path / "merge.py").write_text(MERGING)
    python_on("8.6:4096", "merge.py", "plain")
    python_on("8.6:512", *LAUNCH, "merge.py", "piped")
    (expected, plain_bytes), (output, used_bytes) = (torch.load(tmp_path / n, "cpu") for n in ("plain", "piped"))
    torch.testing.assert_close(output, expected)
    assert used_bytes < plain_bytes / 4


LOADERS = """
import os, sys, accelerate, diffusers, torch
from safetensors.torch import save_file
from torch import nn

def layers():
    return nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 4))

if not os.path.exists("codec"):
    diffusers.AutoencoderKL(block_out_channels=[32]).save_pretrained("codec")
    save_file(layers().state_dict(), "layers.safetensors")
codec = diffusers.AutoencoderKL.from_pretrained("codec", device_map="cuda")
with accelerate.init_empty_weights():
    model = layers()
model = accelerate.load_checkpoint_and_dispatch(model, "layers.safetensors", "auto")
used_bytes, x = torch.cuda.memory_allocated(), torch.ones(1, 3, 4, 4, device=codec.device)
torch.save([[codec(x).sample, model(x), next(model.parameters()).is_cuda], used_bytes], sys.argv[1])
"""


def test_the_loaders_of_diffusers_and_accelerate_leave_the_card_alone(python_on, tmp_path):
    (tmp_path / "load.py").write_text(LOADERS)
    python_on("8.6:4096", "load.py", "plain")
    python_on("8.6:512", *LAUNCH, "load.py", "piped")
    (expected, plain_bytes), (outputs, used_bytes) = (torch.load(tmp_path / n, "cpu") for n in ("plain", "piped"))
    torch.testing.assert_close(outputs, expected)
    assert used_bytes == 0 < plain_bytes
