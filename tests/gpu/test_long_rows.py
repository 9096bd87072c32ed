"""Rows and weights for which a card has no room without recomputing and offloading."""

from importlib.util import find_spec
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("long_rows.py")


def test_a_long_row_after_a_short_one_leaves_its_layers_inputs_on_the_host(python_on):
    python_on("8.6:2048", CHECKS, "activations_rest_on_the_host")


def test_four_bit_weights_are_offloaded_under_autocast(python_on, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or importing bitsandbytes looks for kernels there.
    if not find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed.")
    python_on("8.6:2048", CHECKS, "four_bit_weights_are_offloaded")


def test_the_memory_of_attention_on_each_kind_of_card(python_on):
    python_on("8.6:1024,6.1:1024", CHECKS, "a_mask_is_copied_once", "each_card_has_its_own_bytes")


EVALUATION = """
import torch
from torch import nn

torch.manual_seed(0)
blocks = (nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 2048), nn.GELU(), nn.Linear(2048, 16)) for _ in range(2))
model = nn.Sequential(*blocks).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.randn(1, 64, 16).cuda()).square().mean().backward()
optimizer.step()
with torch.no_grad():
    print(model(torch.randn(1, 12_000, 16).cuda()).square().mean().item())
"""


def test_an_evaluation_is_charged_only_for_the_values_that_live_at_one_time(python_on, tmp_path):
    (tmp_path / "train.py").write_text(EVALUATION)  # They take 188 MiB, of the 243 that the card offers.
    plain, launched = (python_on("8.6:512", *how, "train.py") for how in ([], ["-m", "planner", "launch"]))
    assert float(launched) == pytest.approx(float(plain), rel=1e-5)
