"""Hugging Face's Trainer logs the same numbers, and does not wait for each loss."""

import math
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional as F

from planner.driver.interface import JobDriver
from planner.frontend.tensors.weights import Weights
from tests.support import tiny
from tests.support.device import ON_A_CARD
from tests.support.parity import compare, hand_plan

ROWS, CALLS = 27, 4
NOT_FINITE = {0: math.nan, 5: math.inf, 6: math.nan, 11: -math.inf, 18: math.nan}


class Regression(tiny.Custom):
    def forward(self, x, labels, extra):
        return {"loss": F.mse_loss(self.chain(x), labels) + extra.sum()}


class Reading(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        self.losses.append(loss := super().training_step(*args, **kwargs))
        return loss


class StopsWithinAStep(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 5


@pytest.mark.parametrize(
    ("cls", "arguments", "callbacks"),
    [
        (transformers.Trainer, {}, []),
        (transformers.Trainer, {"logging_nan_inf_filter": False, "logging_steps": 1, "max_grad_norm": 0}, []),
        (Reading, {"include_num_input_tokens_seen": "all"}, [StopsWithinAStep]),
    ],
)
def test_logs_are_the_plain_ones_and_no_loss_is_waited_for(cls, arguments, callbacks, cluster, tmp_path):
    extra = torch.tensor([NOT_FINITE.get(index, 0.0) for index in range(ROWS)], dtype=torch.float64)
    x, labels = tiny.numbers(ROWS, 4).cpu(), tiny.numbers(ROWS, 4, seed=1).cpu()
    data = [{"x": x[index], "labels": labels[index], "extra": extra[index]} for index in range(ROWS)]
    waited, result = [], JobDriver.result

    def noting(driver, call, *args, **kwargs):
        waited.append(not call.done)
        return result(driver, call, *args, **kwargs)

    def loop(model, optimizer):
        usual = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": CALLS, "num_train_epochs": 1}
        usual |= {"logging_steps": 2, "eval_strategy": "epoch", "per_device_eval_batch_size": 3, "save_strategy": "no"}
        usual |= {"train_sampling_strategy": "sequential", "use_cpu": not ON_A_CARD, "disable_tqdm": True}
        settings = transformers.TrainingArguments(str(tmp_path), **usual | arguments)
        given = {"train_dataset": data, "eval_dataset": data[:6:2] + data[1:4], "callbacks": callbacks}
        trainer = cls(model, settings, optimizers=(optimizer, None), **given)
        trainer.losses, model.main_input_name = [], "x"
        with mock.patch.object(Weights, "alias", autospec=True, side_effect=Weights.alias) as alias:
            trainer.train()
        assert alias.call_count <= 12, "only the Trainer's first step looks at the gradients"
        names = ("loss", "grad_norm", "eval_loss", "train_loss", "num_input_tokens_seen")
        logs = [{name: entry[name] for name in names if name in entry} for entry in trainer.state.log_history]
        assert len(logs) >= 4
        return logs, [loss.item() for loss in trainer.losses]

    example = {"x": tiny.numbers(1, 4), "labels": tiny.numbers(1, 4), "extra": tiny.numbers(1)}
    plan = hand_plan(Regression(None), example, cluster(), tiny.CHAIN, microbatch_size=1)
    with mock.patch.object(JobDriver, "result", noting):
        compare(Regression(None), loop, cluster(), plan=plan, tolerance=1e-6)
    assert len(waited) > 5 * CALLS and sum(waited) <= 1, "the first call may come before the patch"
