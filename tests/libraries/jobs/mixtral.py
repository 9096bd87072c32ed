"""A Mixtral with its load-balancing loss, on padded rows of several lengths."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, output_router_logits=True, router_aux_loss_coef=0.02))
optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4)

model.train()
for step in range(4):
    ids = torch.randint(256, (16, 64), device=device)
    mask = torch.arange(64, device=device) < torch.randint(16, 65, (16, 1), device=device)
    optimizer.zero_grad()
    output = model(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))
    output.loss.backward()
    optimizer.step()
    print(f"step {step}: loss {output.loss.item():.4f}, of the router {output.aux_loss.item():.4f}")
