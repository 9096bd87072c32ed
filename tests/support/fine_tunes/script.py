"""A tutorial's fine-tune with the Trainer, which knows nothing of planner: it trains, evaluates and saves.

Its arguments are a recipe in JSON and an output folder, which gets the model and `losses.json`.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, Trainer, TrainingArguments

VOCAB = 512
recipe, output = json.loads(sys.argv[1]), Path(sys.argv[2])
if not Path("base").exists():  # In the place of a download.
    torch.manual_seed(0)
    config = LlamaConfig(**{"vocab_size": VOCAB, "num_attention_heads": 4} | recipe["config"])
    AutoModelForCausalLM.from_config(config).save_pretrained("base")

loading = recipe.get("load", {})
if recipe.get("four_bits"):
    loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained("base", **loading)
torch.manual_seed(1)
rows = [torch.randint(VOCAB, (length,)) for length in recipe.get("lengths", [8] * 4)]
if recipe.get("lora"):
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))

data = [{"input_ids": row, "labels": row} for row in rows]
arguments = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-3, "logging_steps": 1}
arguments |= {"train_sampling_strategy": "sequential", "report_to": [], "disable_tqdm": True}
arguments = TrainingArguments(str(output), **arguments | recipe.get("arguments", {}))
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:1])
trainer.train()
trainer.evaluate()
trainer.save_model()
losses = [entry[name] for entry in trainer.state.log_history for name in ("loss", "eval_loss") if name in entry]
(output / "losses.json").write_text(json.dumps(losses))
