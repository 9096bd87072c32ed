"""A loop with accelerate: accumulation, clipping, a scheduler, an evaluation and a checkpoint."""

import tiny
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, get_scheduler

accelerator = Accelerator(cpu=tiny.ON_CPU, gradient_accumulation_steps=2)
name = tiny.bert()
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name)
rows = [tokenizer(row["text"]) | {"label": index % 2} for index, row in enumerate(tiny.texts(40))]
loader = DataLoader(rows, batch_size=8, collate_fn=DataCollatorWithPadding(tokenizer))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = get_scheduler("linear", optimizer, 0, 4)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

model.train()
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

model.eval()
with torch.no_grad():
    logits = [accelerator.gather_for_metrics(model(**batch).logits) for batch in loader]
accelerator.save_state("out")
result = {"logits": logits, "saved": load_file("out/model.safetensors")["classifier.weight"]}
