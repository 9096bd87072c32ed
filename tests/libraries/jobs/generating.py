"""transformers' pipeline for text, with no training."""

import tiny
from transformers import pipeline

generator = pipeline("text-generation", tiny.llama(), device=tiny.DEVICE)
result = [generator(tiny.text(seed, 3 + 9 * seed), max_new_tokens=5, do_sample=False) for seed in range(2)]
