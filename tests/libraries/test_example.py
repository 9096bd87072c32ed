"""`examples/qlora` under `planner launch` on listening workers, with a tiny model in the place of its own."""

import itertools
import shutil

import torch
from safetensors.torch import load_file
from tokenizers import pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_post_hook

from planner.program.optimizers import is_rebuilt
from tests.libraries import runs
from tests.libraries.jobs import tiny
from tests.support.workers import ROOT

SCRIPT = ROOT / "examples" / "qlora" / "train.py"


def chat_model(folder):
    """It reads letter by letter, so that each row of the data is another."""
    name, tokenizer = tiny.llama(), tiny.tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(name)
    return str(folder / name)


def test_it_trains_as_plainly_and_resumes_and_survives_a_killed_worker(machines, workers, tmp_path, monkeypatch):
    assert "planner" not in SCRIPT.read_text()
    monkeypatch.chdir(tmp_path)
    # On such a CPU the plain run's evaluation would repack its weights, and round their scales anew.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    arguments = ["--model", chat_model(tmp_path), "--steps", "4", "--save-steps", "2"]

    def launch(folder):
        run = runs.launched(SCRIPT, arguments, tmp_path / folder, machines)
        # In generate(), TRL's forward calls the head apart, and one as tiny as this runs on the driver.
        run.told = [line for line in run.told if "was called by itself" not in line]
        return run, load_file(tmp_path / folder / "adapter" / "adapter_model.safetensors")

    plain = runs.plainly(SCRIPT, arguments, tmp_path / "plain")
    whole, weights = launch("whole")
    runs.assert_same_run(whole, plain, "trainer.model", runs.BF16_WEIGHTS)
    assert len(whole.pipes[0].plan.stages) == 2 and whole.told == []

    shutil.copytree(tmp_path / "whole/adapter/checkpoint-2", tmp_path / "resumed/adapter/checkpoint-2")
    resumed, resumed_weights = launch("resumed")
    assert len(resumed.gradients) == 2 and resumed.told == []
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)

    steps = itertools.count(1)

    def kill_after_the_third_step(optimizer, *_):
        if not is_rebuilt(optimizer) and next(steps) == 3:
            workers[1].kill()

    with register_optimizer_step_post_hook(kill_after_the_third_step):
        disturbed, disturbed_weights = launch("disturbed")
    assert disturbed.pipes[0].plan.devices == ("w0",)
    [told] = disturbed.told
    assert "w1" in told
    torch.testing.assert_close(disturbed_weights, weights, rtol=0, atol=0)
