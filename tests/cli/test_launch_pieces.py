"""`planner launch` with a model that runs in pieces."""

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


def test_verify_passes_wav2vec2_with_layerdrop_and_specaugment(launch):
    ran = launch(WAV2VEC2, "--verify 2")
    assert ran.status == 0 and "Verified: Wav2Vec2ForCTC trains on w" in ran.out, ran
