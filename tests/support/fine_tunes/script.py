"""A tutorial's fine-tune with the Trainer: it trains, evaluates and saves, and may also generate and resume.

Its arguments are a recipe in JSON and an output folder, which gets the model, `losses.json` and `seen.json`. It knows
of planner only if the recipe says `parallelize`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, Trainer, TrainingArguments

VOCAB = 512
recipe, output = json.loads(sys.argv[1]), Path(sys.argv[2])
if not Path("base").exists():  # In the place of a download.
    torch.manual_seed(0)
    config = LlamaConfig(**{"vocab_size": VOCAB, "num_attention_heads": 4, "pad_token_id": 0} | recipe["config"])
    AutoModelForCausalLM.from_config(config).save_pretrained("base")

loading, classifies = recipe.get("load", {}), recipe.get("classify", False)
if recipe.get("four_bits"):
    loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
torch.manual_seed(2)
kind = transformers.AutoModelForSequenceClassification if classifies else AutoModelForCausalLM
model = kind.from_pretrained("base", **loading)
torch.manual_seed(1)
rows = [torch.randint(1, VOCAB, (length,)) for length in recipe.get("lengths", [8] * 4)]
if recipe.get("prepare"):
    model = prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
if recipe.get("lora"):
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS" if classifies else "CAUSAL_LM"))
if recipe.get("parallelize"):
    import planner

    pipe = planner.parallelize(model)
    for card in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(card)

data = [{"input_ids": row, "labels": row[0] % 2 if classifies else row} for row in rows]
arguments = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-3, "logging_steps": 1}
arguments |= {"train_sampling_strategy": "sequential", "report_to": [], "disable_tqdm": True}
arguments = TrainingArguments(str(output), **arguments | recipe.get("arguments", {}))
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:1])
trainer.train()
trainer.evaluate()
losses = [entry[name] for entry in trainer.state.log_history for name in ("loss", "eval_loss") if name in entry]
tokens = []
if recipe.get("generate"):
    prompt = rows[0][None, :4].to(model.device)
    tokens = model.generate(input_ids=prompt, max_new_tokens=3, min_new_tokens=3, do_sample=True)[0].tolist()
if recipe.get("resume"):
    trainer.train(resume_from_checkpoint=str(output / f"checkpoint-{arguments.save_steps}"))
    losses.append(trainer.state.log_history[-2]["loss"])
if recipe.get("parallelize"):
    pipe.close()
trainer.save_model()
(output / "losses.json").write_text(json.dumps(losses))
peaks = [torch.cuda.max_memory_allocated(card) for card in range(torch.cuda.device_count())]
devices = sorted({parameter.device.type for parameter in model.parameters()})
(output / "seen.json").write_text(json.dumps({"tokens": tokens, "devices": devices, "peak_bytes": max([0, *peaks])}))
