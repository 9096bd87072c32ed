"""Teaches a chat model Python's built-in documentation, with TRL and QLoRA.

Needs `trl`, `peft` and `bitsandbytes`, and downloads the model from huggingface.co the first time. A second run goes on
from the last checkpoint. Each checkpoint comes with an evaluation, and at the end the model answers a question.
"""

import argparse
import inspect
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-steps", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--rank", type=int, default=16, help="of the adapters")
parser.add_argument("--float32", action="store_true", help="for processors on which bf16 is slow")
parser.add_argument("--output", type=Path, default=Path("adapter"))
args = parser.parse_args()

dataset = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": f"What does Python's {kind.__name__}.{name} do?"}],
            "completion": [{"role": "assistant", "content": inspect.getdoc(method)}],
        }
        for kind in (str, bytes, list, dict, set, int, float)
        for name, method in inspect.getmembers(kind, callable)
        if not name.startswith("_") and inspect.getdoc(method)
    ]
).train_test_split(test_size=4, seed=0)

dtype = torch.float32 if args.float32 else torch.bfloat16
four_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, quantization_config=four_bits, dtype=dtype, device_map="auto"),
    args=SFTConfig(
        str(args.output),
        max_steps=args.steps,
        save_steps=args.save_steps,
        eval_strategy="steps",
        eval_steps=args.save_steps,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        bf16=not args.float32,
        learning_rate=2e-4,
        gradient_accumulation_steps=2,
        max_length=128,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
    peft_config=LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear", task_type="CAUSAL_LM"),
)
for parameter in trainer.model.parameters():
    if parameter.requires_grad:  # TRL makes the adapters bf16, but resumes them as float32.
        parameter.data = parameter.data.float()
trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))
trainer.save_model()

tokenizer, model = trainer.processing_class, trainer.model.eval()
question = tokenizer.apply_chat_template(dataset["test"][0]["prompt"], add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**question.to(model.device), max_new_tokens=12, do_sample=False, use_cache=True)
print("Answer:", repr(tokenizer.decode(tokens[0, question["input_ids"].shape[1] :])))
