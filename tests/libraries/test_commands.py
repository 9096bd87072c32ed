"""The libraries' own commands, which train in a child process, and scripts that only generate."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from planner.driver.checkpoint import Checkpoint
from tests.libraries import runs
from tests.support.launched import FLAGS, write
from tests.support.parity import assert_same
from tests.support.workers import ROOT

BIN, JOBS = Path(sys.executable).parent, Path(__file__).parent / "jobs"
LAUNCH = [sys.executable, "-m", "planner", "launch", *FLAGS.split()]
LOOP = """
import time
from accelerate import Accelerator
torch.manual_seed(0)
model = Net()
model, optimizer = Accelerator().prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
for step in range(6):
    train(lambda x, _: model(x).square().mean(), optimizer, 1)
    if step == 2 and "pause" in sys.argv:
        print("paused", flush=True)
        time.sleep(3)
torch.save(model.state_dict(), "result.pt")
"""


@pytest.fixture
def run(machines, tmp_path, monkeypatch):
    """Run a command that must succeed, in a folder with a cluster."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)])))
    monkeypatch.syspath_prepend(JOBS)
    Path("cluster.json").write_text(json.dumps(machines))

    def run(*words):
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stderr[-6000:]
        return done

    return run


def trained_on():
    events = json.loads(Path("run/timeline.json").read_text())["events"]
    return {event["device"] for event in events if event["kind"] == "backward"}


def test_trl_sft(run):
    import tiny

    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, tiny.texts())))
    words = f"sft --model_name_or_path {tiny.llama()} --dataset_name data --max_steps 3 --optim sgd --learning_rate 0.1"
    words += f" --use_cpu {tiny.ON_CPU} --bf16 false --report_to none --output_dir"
    run(sys.executable, BIN / "trl", *words.split(), "plain")
    said = run(*LAUNCH, "--record", "run", "trl", *words.split(), "launched").stderr
    assert "Parallelizing LlamaForCausalLM" in said and "Nothing was" not in said and trained_on() == {"w0", "w1"}
    first, plain, launched = (load_file(f"{name}/model.safetensors") for name in ("llama", "plain", "launched"))
    moves = ({name: weights[name] - first[name] for name in first} for weights in (launched, plain))
    runs.assert_close(*moves, runs.FLOAT32, "the moves of the weights")


def test_accelerate_launch_is_stopped_and_resumed(run):
    write(LOOP)
    run(sys.executable, "train.py")
    expected = torch.load("result.pt")
    Path("result.pt").unlink()
    words = [*LAUNCH, "--checkpoint", "kept", "--record", "run", "accelerate", "launch", "train.py"]
    with subprocess.Popen([*words, "pause"], stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"paused\n"
        first.terminate()
        assert first.wait(200) == 128 + signal.SIGTERM
    assert Checkpoint(Path("kept")).facts["step"] == 3 and not Path("result.pt").exists()
    said = run(*words).stderr
    assert said.count("after step 3") == 1 and "ended before" not in said and trained_on() == {"w0", "w1"}
    assert_same(torch.load("result.pt"), expected, 1e-5)


def test_verify_ends_the_parents_of_the_process_that_trains(run):
    write(LOOP.replace("from accelerate import Accelerator", "").replace("Accelerator().prepare", ""))
    Path("tool.py").write_text("import os, sys; os.system(f'{sys.executable} train.py'); print('went on')")
    done = run(*LAUNCH, "--verify", "2", "tool.py")
    assert "Verified: Net trains on w" in done.stdout and "went on" not in done.stderr


def test_a_pipeline_of_transformers_generates_on_the_workers(machines, tmp_path):
    plain = runs.plainly(JOBS / "generating.py", [], tmp_path / "plain")
    run = runs.launched(JOBS / "generating.py", [], tmp_path / "launched", machines)
    assert run.variables["result"] == plain.variables["result"] and not run.told
    assert [(len(pipe.plan.stages), pipe.plan.profile.mode) for pipe in run.pipes] == [(2, "inference")]
