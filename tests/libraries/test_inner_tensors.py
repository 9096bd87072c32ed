"""The guard on the tensors that belong to a 4-bit weight."""

import copy
from unittest import mock

import pytest
import torch

from planner.capture import quantized

bnb = pytest.importorskip("bitsandbytes")


def test_a_replaced_tensor_is_seen_and_an_unchanged_model_is_not_walked():
    layer = bnb.nn.Linear4bit(64, 64, compress_statistics=True, quant_type="nf4").to("cpu")
    watch, state = quantized.InnerTensorWatch(layer), layer.weight.quant_state
    assert watch.replaced() is None
    with mock.patch.object(quantized, "inner_tensors", side_effect=AssertionError):
        assert watch.replaced() is None
    own, state.state2.absmax = state.state2.absmax, torch.ones_like(state.state2.absmax)
    assert watch.replaced() == watch.replaced() == "weight.nested_absmax"
    state.state2.absmax, layer.weight.quant_state = own, copy.copy(state)
    assert watch.replaced() is None
    layer.weight.quant_state.absmax = state.absmax.clone()
    assert watch.replaced() == "weight.absmax"
