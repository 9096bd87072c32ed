"""A loop of the user's: NEFTune, a loss on a hook's features, and then more tokens and adapters, which are merged."""

import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.integrations.neftune import activate_neftune

model = AutoModelForCausalLM.from_pretrained(tiny.llama()).to(tiny.DEVICE).train()
features, result, draw = {}, [], torch.Generator().manual_seed(0)
model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: features.update(hidden=output))
activate_neftune(model, 1e-6)


def train(model, shapes):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for shape in shapes:
        ids = torch.randint(2, model.config.vocab_size, shape, generator=draw).to(tiny.DEVICE)
        output = model(input_ids=ids, labels=ids, use_cache=False)
        (output.loss + features.pop("hidden").abs().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        result.append(output.logits.detach().square().mean())


train(model, [(8, 5), (8, 9), (6, 7)])
torch.manual_seed(1)
model.resize_token_embeddings(4096, mean_resizing=False)
train(model, [(8, 12), (8, 10)])
torch.manual_seed(2)
adapted = get_peft_model(model, LoraConfig(init_lora_weights=False))
train(adapted, [(8, 6), (8, 11)])
train(adapted.merge_and_unload().requires_grad_(), [(8, 6)])
result.append(model.state_dict())
