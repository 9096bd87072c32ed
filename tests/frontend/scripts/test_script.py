import itertools
import os
import signal
import sys

import pytest
import torch

from planner import ConfigError
from planner.frontend.scripts.loop import Loop
from planner.frontend.scripts.script import load_script

MODEL = """\
import torch
def build_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
def example_batch():
    return torch.randn(2, 4), torch.randn(2, 4)
def loss_fn(output, target):
    return (output - target).square().mean()
def batches():
    return (example_batch() for _ in range(3))
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_and_load(text):
        (tmp_path / "model.py").write_text(text)
        return load_script(tmp_path / "model.py")

    return write_and_load


def loop_of(script):
    model = script.build_model()
    return Loop(script, model, script.build_optimizer(model))


def test_runs_repeat_and_a_users_seed_counts(load):
    first, second, seeded = (
        list(loop_of(script).train(script.batches(), None))
        for script in map(load, (MODEL, MODEL, MODEL + "torch.manual_seed(7)"))
    )
    assert len(first) == 3
    assert first == second != seeded


def test_training_does_not_move_the_data(load):
    script = load(MODEL)
    undisturbed = [batch[0] for batch in itertools.islice(script.batches(repeat=True), 7)]
    for expected, batch in zip(undisturbed, script.batches(repeat=True), strict=False):
        torch.rand(5)
        assert torch.equal(batch[0], expected)


def test_a_ctrl_c_in_the_optimizer_step_waits_for_the_count(load):
    loop = loop_of(load(MODEL))
    loop.optimizer.register_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        list(loop.train(loop.script.batches(), None))
    assert loop.step == 1 == next(iter(loop.optimizer.state.values()))["step"]


def test_an_error_in_a_neighbour_shows_both_lines(load, tmp_path):
    (tmp_path / "script_neighbour.py").write_text("def width():\n    return 1 // 0\n")
    script = load(
        MODEL.replace("import torch", "import torch, script_neighbour").replace("4, 4", "script_neighbour.width(), 4")
    )
    with pytest.raises(ConfigError, match=r"(?s)ZeroDivisionError.*model.py, line 3.*neighbour.py, line 2.*1 // 0"):
        script.build_model()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def loss_fn(output, target):", "def loss_fn(output, target)", r"SyntaxError.*\n.*line 6\n"),
        ("import torch", "import no_such_package", r"ModuleNotFoundError.*\n.*line 1"),
        ("def example_batch", "def example", r"defines no function example_batch\(\)"),
        ("    return torch.nn", "    torch.nn", r"build_model\(\) .* returned nothing"),
        (".mean()", "", "did not return a scalar"),
        (", torch.randn(2, 4)", "", "must be a tuple"),
        ("range(3)", "range(0)", "gave no batch"),
        ("range(3)", "open('absent')", r"FileNotFoundError.*\n.*line 9"),
    ],
)
def test_mistakes(load, old, new, message):
    with pytest.raises(ConfigError, match=message):
        script = load(MODEL.replace(old, new))
        list(loop_of(script).train(script.batches(), 1))


def test_a_model_that_returns_its_loss(load):
    script = load(MODEL.replace("def loss_fn", "def unused"))
    assert script.loss(lambda x: {"loss": x.sum()}, {"x": torch.ones(2)}) == 2
    assert script.loss(lambda x, y: ((x + y).sum(), x), (torch.ones(2), 1)) == 4
    with pytest.raises(ConfigError, match="returns no loss"):
        script.loss(lambda x: x, torch.ones(2))
