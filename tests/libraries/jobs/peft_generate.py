"""A loop that trains LoRA, and generates after each step: with the adapters, and without."""

import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

name = tiny.llama()
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig(task_type="CAUSAL_LM")).to(tiny.DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
prompts = tokenizer([tiny.text(0, 3), tiny.text(1, 5)], padding=True, return_tensors="pt").to(tiny.DEVICE)
result = []

for step in range(3):
    model.train()
    batch = tokenizer([tiny.text(row, 4 + row + step) for row in range(8)], padding=True, return_tensors="pt")
    batch = batch.to(tiny.DEVICE)
    loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    model.eval()
    tuned = model.generate(**prompts, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    with model.disable_adapter():
        base = model.generate(**prompts, max_new_tokens=6)
    result.append({"loss": loss.item(), "tuned": tuned.sequences, "logits": tuned.logits, "base": base})
