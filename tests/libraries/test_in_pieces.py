"""Models of transformers that run in pieces."""

import copy

import torch

from tests.cli.conftest import launch, planner  # noqa: F401  They are fixtures.
from tests.support import zoo
from tests.support.device import DEVICE
from tests.support.parity import compare

WAV2VEC2 = """
import transformers
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 4}
sizes |= {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 2}
config = transformers.Wav2Vec2Config(num_conv_pos_embeddings=4, **sizes)
assert config.layerdrop and config.mask_time_prob and config.hidden_dropout
model = transformers.Wav2Vec2ForCTC(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
train(lambda *_: model(torch.randn(4, 400), labels=torch.randint(4, 32, (4, 5))).loss, optimizer)
"""


def test_verify_passes_wav2vec2_with_layerdrop_and_specaugment(launch):  # noqa: F811
    ran = launch(WAV2VEC2, "--verify 2")
    assert ran.status == 0 and "Verified: Wav2Vec2ForCTC trains on w" in ran.out, ran


def test_a_cache_passes_through_the_pieces_of_a_llama(cluster):
    model = zoo.hf("LlamaForCausalLM", "LlamaConfig", **zoo.WORDS)().to(DEVICE, torch.float64)
    ids = torch.randint(16, (2, 5), generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def loop(model, optimizer):
        features = []
        model.model.layers[0].register_forward_hook(lambda _, __, y: features.append(y.detach().cpu().numpy().sum()))
        for _ in range(2):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        return model.eval().generate(ids, max_new_tokens=4, do_sample=False), features

    compare(model, loop, cluster(2), stages=2, tolerance=1e-6)


def test_lora_with_checkpointing_and_accumulation_around_a_hook_that_breaks(cluster):
    model = zoo.lora().to(DEVICE, torch.float64).train()
    ids = torch.randint(16, (2, 3, 5), generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def loop(model, optimizer):
        norms = []
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        layer = model.base_model.model.model.layers[1]
        layer.mlp.register_full_backward_hook(lambda _, __, gradients: norms.append(gradients[0].norm()))
        for _ in range(2):
            optimizer.zero_grad()
            for rows in ids:
                model(input_ids=rows, labels=rows, use_cache=False).loss.backward()
            optimizer.step()
        return norms

    for reentrant in (False, True):  # noqa: B007
        compare(copy.deepcopy(model), loop, cluster(2), stages=2, tolerance=1e-6)
