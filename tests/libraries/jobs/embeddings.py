"""sentence-transformers' trainer, with negatives from the batch."""

import tiny
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

model = SentenceTransformer(tiny.bert(), device=tiny.DEVICE)
pairs = [{"anchor": tiny.text(seed, 3 + seed % 5), "positive": tiny.text(seed, 5 + seed % 7)} for seed in range(24)]
trainer = SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments("out", **tiny.QUIET),
    train_dataset=Dataset.from_list(pairs),
    loss=MultipleNegativesRankingLoss(model),
)
trainer.train()
result = {"embeddings": model.encode([row["text"] for row in tiny.texts(5)]), "logged": tiny.logged(trainer)}
