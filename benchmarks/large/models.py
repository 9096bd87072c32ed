"""Llamas with a current model's proportions and made-up weights, and the loop that trains them."""

import os
from pathlib import Path

import torch
import transformers

WORDS = 128_000
SIZES = {
    "6GB": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 21, "num_attention_heads": 32},
    "1.3GB": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 13, "num_attention_heads": 16},
    "head": {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 16}
    | {"vocab_size": 2 * WORDS},
}


def write(size, folder):
    """Save a model as a download would leave it, and take it out of the page cache, where it would cost no one."""
    config = transformers.LlamaConfig(
        **{"vocab_size": WORDS, "num_key_value_heads": 8, "tie_word_embeddings": True, "use_cache": False} | SIZES[size]
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.to_empty(device="cpu").tie_weights()
    noise = 0.02 * torch.randn(2**22 + 2**10, generator=torch.Generator().manual_seed(0))
    for number, weight in enumerate(model.parameters()):
        for part in weight.detach().view(-1).split(2**22 - 1):
            part.copy_(noise[number : number + len(part)] + (weight.dim() == 1))
    model.save_pretrained(folder)
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(folder, *, lora):
    """The model and its optimizer. Without LoRA all of it trains, with SGD."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    if not lora:
        return model, torch.optim.SGD(model.parameters(), lr=0.1)
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-4)


def step(model, optimizer, number, length):
    tokens = torch.randint(WORDS, (1, length), generator=torch.Generator().manual_seed(number))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
