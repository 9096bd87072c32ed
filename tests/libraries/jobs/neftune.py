"""TRL with LoRA, NEFTune and reentrant checkpointing. The noise is tiny, so that runs can be compared."""

import tiny
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
arguments = SFTConfig("out", neftune_noise_alpha=1e-6, bf16=False, **reentrant, **tiny.QUIET)
adapters = LoraConfig(init_lora_weights=False)
trainer = SFTTrainer(tiny.llama(), args=arguments, train_dataset=Dataset.from_list(tiny.texts()), peft_config=adapters)
trainer.train()
result = tiny.logged(trainer)
