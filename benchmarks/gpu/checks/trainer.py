"""Hugging Face's Trainer, in mixed precision, with one added line."""

import torch
import transformers

import planner
from benchmarks.gpu.bench import Skip, check
from benchmarks.gpu.comparison import SMOOTH_ADAM, assert_close, assert_ran_on_all, tensors_of
from benchmarks.gpu.workloads import NO_DROPOUT, SMALL, gpt2, tokens
from tests.support.parity import hand_plan

ROWS, LENGTH, STEPS = 8, 64, 4
CONFIG = SMALL | NO_DROPOUT | {"vocab_size": 2048}
"""The logits are too large to come back from the workers unasked, as a real model's are."""


def train(bench, model, precision):
    """The logged losses, the weights and the optimizer's state, by name."""
    arguments = transformers.TrainingArguments(
        str(bench.scratch / "trainer"),
        per_device_train_batch_size=ROWS,
        num_train_epochs=1,
        learning_rate=SMOOTH_ADAM["lr"],
        adam_epsilon=SMOOTH_ADAM["eps"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{precision: True},
    )
    data = [{"input_ids": row, "labels": row} for row in tokens(model, ROWS * STEPS, LENGTH)["input_ids"]]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    assert trainer.accelerator.native_amp, f"the Trainer did not use {precision}"
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(logged) == STEPS, f"the Trainer logged {len(logged)} steps"
    losses = {f"loss {entry['step']}": torch.tensor(float(entry["loss"])) for entry in logged}
    return losses | tensors_of(model, trainer.optimizer)


def compare(bench, precision, dtype):
    plain, model, cluster = gpt2(**CONFIG), gpt2(**CONFIG), bench.cluster()
    start = tensors_of(plain)
    expected = train(bench, plain, precision)
    plan = hand_plan(model, tokens(model, ROWS, LENGTH), cluster, [["w0"], ["w1"]])
    with planner.parallelize(model, cluster=cluster, plan=plan) as pipe:
        actual = train(bench, model, precision)
        assert_ran_on_all(pipe)
    assert_close(bench, actual, expected, start, dtype)


@check(deadline_s=60)
def trainer_bf16(bench):
    if not bench.has_bf16:
        raise Skip("The card has no bf16.")
    compare(bench, "bf16", torch.bfloat16)


@check(deadline_s=60)
def trainer_fp16(bench):
    compare(bench, "fp16", torch.float16)
