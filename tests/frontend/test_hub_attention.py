"""A FlashAttention from the hub gives way to transformers' own attention."""

import copy

import pytest
import torch

import planner
from tests.support.parity import assert_same, sgd

transformers = pytest.importorskip("transformers")
HUB = "kernels-community/flash-attn2"


def test_packed_rows_stay_apart_or_the_call_is_refused(cluster):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    model, tokens = copy.deepcopy(plain), torch.randint(64, (1, 6))
    model.config._attn_implementation_internal = HUB
    packed = {"input_ids": tokens, "position_ids": torch.arange(3).repeat(2)[None]}
    with planner.parallelize(model, sgd(model.parameters()), cluster(1)):
        with pytest.raises(planner.CaptureError, match="use_cache=False"):
            model(**packed)
        logits = model(**packed, use_cache=False).logits
        assert_same(logits, plain(tokens.view(2, 3)).logits.view(1, 6, -1), 1e-5)
