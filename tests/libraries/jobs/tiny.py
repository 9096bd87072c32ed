"""What the jobs would download: tiny checkpoints with random weights, written to the working folder, and data."""

import os
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<eos>", "<image>", "<unk>", *"abcdefghijklmn"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
DEVICE = os.environ.get("PLANNER_TEST_DEVICE", "cpu")
ON_CPU = DEVICE == "cpu"
QUIET = {"use_cpu": ON_CPU, "max_steps": 3, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
"""All that the jobs change in a trainer's arguments."""


def text(seed, length):
    return "".join(f"{word} " for word in random.Random(seed).choices(WORDS[4:], k=length))


def texts(count=24):
    return [{"text": text(seed, 4 + seed % 13)} for seed in range(count)]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", model_max_length=512
    )


def saved(auto_class, config):
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(config.model_type)
    tokenizer().save_pretrained(config.model_type)
    return config.model_type


def llama_config():
    return transformers.LlamaConfig(tie_word_embeddings=True, bos_token_id=None, **TOKENS, **SIZES)


def llama():
    return saved(transformers.AutoModelForCausalLM, llama_config())


def t5():
    """With weights of the usual size, it would generate one token over and over."""
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        dropout_rate=0.0, initializer_factor=3.0, decoder_start_token_id=0, **TOKENS, **sizes
    )
    return saved(transformers.AutoModelForSeq2SeqLM, config)


def bert():
    config = transformers.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **TOKENS, **SIZES)
    return saved(transformers.AutoModel, config)


def detr():
    """With weights of the usual size, its attention is so even that those gradients are mere rounding."""
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=5, num_labels=3, dropout=0.0, init_std=0.2, **sizes
    )
    return saved(transformers.AutoModelForObjectDetection, config)


def llava():
    """An image takes 4 tokens."""
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **SIZES | {"num_hidden_layers": 2})
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama_config(), image_token_index=WORDS.index("<image>"), image_seq_length=4
    )
    return saved(transformers.AutoModelForImageTextToText, config)


def logged(trainer):
    """What a trainer has logged, without the clock's readings."""
    timed = ("runtime", "second", "time")
    return [
        {name: value for name, value in entry.items() if not any(word in name for word in timed)}
        for entry in trainer.state.log_history
    ]
