"""The commands that load a model.py."""

import json
import signal
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from planner import Plan, Profile
from planner.driver.checkpoint import Checkpoint
from planner.frontend.scripts.loop import Loop
from planner.frontend.scripts.script import load_script
from tests.support import warm

MODEL = """\
import os, torch
print("noise")
def build_model():
    os.system("echo more noise")
    return torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh()) for _ in range(4)])
def example_batch():
    return torch.randn(4, 16), torch.randn(4, 16)
def loss_fn(output, target):
    return (output - target).square().mean()
def batches():
    return (example_batch() for _ in range(3))
"""
SPLIT = "--stages 2 --microbatch-size 2"


@pytest.fixture
def job(planner, cluster):
    Path("model.py").write_text(MODEL)
    Path("cluster.json").write_text(json.dumps(cluster(2)))


def plain_losses(steps):
    script = load_script("model.py")
    model = script.build_model()
    return list(Loop(script, model, script.build_optimizer(model)).train(script.batches(repeat=True), steps))


def test_profile_solve_emit_run_report(planner, job):
    assert Profile.load(planner("profile --microbatch-size 2 --json").json) == Profile.load("profile.json")
    assert planner(f"solve profile.json -o plan.json {SPLIT}").status == 0
    assert "stages/train.py" in planner("emit --json").json["files"]
    shown = planner("run --plan plan.json --record run").out
    assert shown.count(" loss ") == 3 and "measured" in shown and "noise" not in shown
    assert Plan.load("run/plan.json").stages == Plan.load("plan.json").stages
    assert planner("report run --time-limit 0.2 --json").json["measured_step_s"] > 0


def test_profile_without_a_model(planner, job):
    assert planner("profile cluster.json --json").json["layers"] == []


SHUFFLED_WITH_DROPOUT = (
    MODEL.replace("torch.nn.Tanh()", "torch.nn.Dropout(0.2)")
    + """
import random
def batches():
    return ((x * random.random(), y) for x, y in (example_batch() for _ in range(3)))
"""
)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_writes_a_checkpoint_from_which_the_run_goes_on(stop, planner, job):
    Path("model.py").write_text(SHUFFLED_WITH_DROPOUT)
    command = [sys.executable, "-m", "planner", "run", *f"{SPLIT} --steps 100000 --checkpoint saved --json".split()]
    with warm.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.split()[:2] == ["step", "4"])
            process.send_signal(stop)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == (130 if stop == signal.SIGINT else -stop), err
    step = Checkpoint(Path("saved")).facts["step"]
    assert step >= 4 and (json.loads(out)["step"] == step if stop == signal.SIGINT else f"Step {step} is in" in err)
    second = planner(f"run {SPLIT} --steps {step + 4} --checkpoint saved --json").json
    undisturbed = planner(f"run {SPLIT} --steps {step + 4} --json").json
    assert second["losses"] == pytest.approx(undisturbed["losses"][step:], rel=1e-6)


def test_a_job_that_cannot_go_on_resumes_from_its_snapshot(planner, job, workers, monkeypatch):
    monkeypatch.setattr("planner.driver.journal.Journal.due", lambda *_: True)
    step = Loop._step
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_step", lambda self, *rest: (self.step == 3 and workers[0].kill(), step(self, *rest)))
        assert "Step 2 is saved" in planner(f"run {SPLIT} --steps 5 --checkpoint saved --no-recover").err
    workers[0].restart()
    resumed = planner(f"run {SPLIT} --steps 5 --checkpoint saved --json").json
    assert resumed["losses"] == pytest.approx(plain_losses(5)[2:], rel=1e-4)


def test_an_estimate_needs_no_worker_and_no_weights(planner):
    assert planner("init").status == 0
    Path("model.py").write_text(Path("model.py").read_text().replace("64, 512", "64, 16384"))
    devices = [{"name": "gpu", "kind": "rtx 3090", "count": 3}, {"name": "far", "kind": "T4", "address": "127.0.0.1:1"}]
    Path("cluster.json").write_text(json.dumps({"devices": devices, "default_link": {"kind": "10GbE"}}))
    assert "Estimated step time" in planner("solve --estimate -o plan.json --time-limit 3").out
    assert len(Plan.load("plan.json").devices) > 1
    Path("cluster.json").write_text(json.dumps({"devices": [{"name": "gpu", "kind": "RTX 3099"}]}))
    assert "Did you mean 'RTX-3090'" in planner("solve --estimate").err
