"""Fine-tunes pretrained models with Hugging Face's Trainer and its defaults, plainly and on 3 stages, and compares.

python -m benchmarks.trainer [MODEL...]

Dropout is off, since a pipeline draws other masks. The exit status is 1 if a weight differs by more than rounding.
"""

import contextlib
import sys
import tempfile
from pydoc_data.topics import topics

import transformers

import planner

ROWS, LENGTH = 32, 32
MODELS = {
    "distilbert/distilbert-base-uncased": (
        transformers.AutoModelForSequenceClassification,
        {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    ),
    "distilbert/distilgpt2": (
        transformers.AutoModelForCausalLM,
        {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
}
CLUSTER = {"devices": [{"name": f"cpu{index}", "threads": 1} for index in range(3)]}
ROUNDING = 0.02
"""Of the distance that training has moved a tensor."""
NOISE = 1e-5
"""A gradient that is zero in theory, as for the bias of attention's keys, is rounding that Adam scales up."""


def rows_for(name, classifies):
    """Python's help text. A classifier learns whether it has the word `class`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for text in list(topics.values())[:ROWS]:
        row = dict(tokenizer(text, truncation=True, padding="max_length", max_length=LENGTH))
        yield row | {"labels": int("class" in text) if classifies else row["input_ids"]}


def fine_tune(name, pipelined):
    """The weights before and after."""
    cls, without_dropout = MODELS[name]
    transformers.set_seed(0)
    model = cls.from_pretrained(name, **without_dropout)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    data = list(rows_for(name, cls is transformers.AutoModelForSequenceClassification))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        if pipelined:
            pipe = planner.parallelize(model, cluster=CLUSTER, stages=3)  # The one added line.
        transformers.Trainer(model, transformers.TrainingArguments(folder), train_dataset=data).train()
    if pipelined:
        assert len(pipe.plan.stages) == 3
        pipe.close()
    return before, model.state_dict()


def main():
    print("| Model | Tensors | Largest move of a weight | Largest difference | Tensors beyond rounding |")
    print("|---|---|---|---|---|")
    failed = False
    for name in sys.argv[1:] or MODELS:
        (before, plain), (_, piped) = fine_tune(name, False), fine_tune(name, True)
        moved, gaps = ({key: plain[key] - other[key] for key in plain} for other in (before, piped))
        wrong = [k for k in plain if not (gaps[k].norm() <= ROUNDING * moved[k].norm() or gaps[k].abs().max() < NOISE)]
        most = [max(value.abs().max().item() for value in each.values()) for each in (moved, gaps)]
        print(f"| {name} | {len(plain)} | {most[0]:.1e} | {most[1]:.1e} | {', '.join(wrong) or 'none'} |", flush=True)
        failed |= bool(wrong)
    return failed


if __name__ == "__main__":
    sys.exit(main())
