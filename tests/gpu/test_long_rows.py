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
