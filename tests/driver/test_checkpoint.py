import copy
import random
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import planner
from planner import ConfigError
from planner.driver.checkpoint import Checkpoint
from tests.support import tiny, warm
from tests.support.parity import adamw, assert_same, sgd
from tests.support.tiny import train
from tests.support.workers import ROOT


def test_a_run_saved_on_three_stages_resumes_on_two(cluster, tmp_path):
    def job(groups):
        model = tiny.language(dropout=0.3)
        optimizer = adamw(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        return (
            model,
            optimizer,
            scheduler,
            planner.parallelize(model, optimizer, cluster(), plan=tiny.language_plan(cluster(), groups)),
        )

    def steps(model, optimizer, scheduler):
        return [(train(model, optimizer, [random.randrange(99)]), scheduler.step()) for _ in range(3)]

    *first, pipe = job(tiny.CHAIN)
    with pipe:
        steps(*first)
        pipe.save(tmp_path, {"scheduler": first[2].state_dict()})
        saved = copy.deepcopy(first[0].state_dict())
        expected = steps(*first), first[0].state_dict(), first[1].state_dict()["state"]

    *second, pipe = job(tiny.CHAIN[:2])
    with pipe:
        for _ in ("before the first call", "while running"):
            second[2].load_state_dict(pipe.load(tmp_path)["scheduler"])
            assert_same((steps(*second), second[0].state_dict(), second[1].state_dict()["state"]), expected, 1e-12)

    plain = tiny.language()
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(plain.state_dict(), saved, 0)


KILLED_WHILE_SAVING = """
import os, signal, sys
import planner
from planner.program.files import TensorWriter
from tests.support import parity, tiny

model = tiny.language()
optimizer = parity.adamw(model.parameters())
pipe = planner.parallelize(model, optimizer)
pipe.load(sys.argv[1])
model.embed.weight.data.zero_()
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[2] == "writing":
    write = TensorWriter.write
    TensorWriter.write = lambda self, name, tensor: (die if "blocks" in name else write)(self, name, tensor)
else:
    replace = os.replace
    os.replace = lambda source, target: (die if target.name == "model.safetensors" else replace)(source, target)
pipe.save(sys.argv[1])
"""


@pytest.mark.parametrize("moment", ["writing", "between the two files"])
def test_a_driver_killed_while_saving_leaves_the_previous_checkpoint(moment, tmp_path):
    model, other = tiny.language(), tiny.language()
    optimizer, second = adamw(model.parameters()), adamw(other.parameters())
    train(model, optimizer)
    (tmp_path / "notes.txt").write_text("mine")
    with planner.parallelize(model, optimizer) as pipe:
        pipe.save(tmp_path)
    done = warm.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path, moment], cwd=ROOT, timeout=120)
    assert done.returncode == -signal.SIGKILL
    with planner.parallelize(other, second) as pipe:
        pipe.load(tmp_path)
        pipe.save(tmp_path)
    assert_same(
        (other.state_dict(), second.state_dict()["state"]), (model.state_dict(), optimizer.state_dict()["state"]), 0
    )
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == ["model", "notes", "state"]


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    model = tiny.language()
    with planner.parallelize(model, adamw(model.parameters())) as pipe:
        with pytest.raises(ConfigError, match="no checkpoint"):
            pipe.load(tmp_path)
        with pytest.raises(ConfigError, match="cannot be stored"):
            pipe.save(tmp_path, {"handle": object()})
        pipe.save(tmp_path)
    for other, build, message in [
        (tiny.language(width=4), adamw, "in the checkpoint"),
        (tiny.language(), sgd, "AdamW"),
    ]:
        other.unused.data.fill_(7)
        with planner.parallelize(other, build(other.parameters())) as pipe, pytest.raises(ConfigError, match=message):
            pipe.load(tmp_path)
        assert other.unused.tolist() == [7, 7]

    [state] = tmp_path.glob("state-*")
    state.write_bytes(state.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="whole safetensors file"):
        Checkpoint(tmp_path)
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match="load_state_dict"):
        Checkpoint(tmp_path)


class Versioned(torch.nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_modules_extra_state_is_saved_or_the_save_raises(cluster, tmp_path):
    model = torch.nn.Sequential(Versioned(2, 2))
    with planner.parallelize(model, None, cluster()) as pipe:
        model[0].note = {"scale": torch.ones(2), "round": 3}
        pipe.save(tmp_path)
        model[0].note = object()
        with pytest.raises(ConfigError, match="get_extra_state` of 0"):
            pipe.save(tmp_path)
        pipe.load(tmp_path)
    assert_same(model[0].note, {"scale": torch.ones(2), "round": 3})
