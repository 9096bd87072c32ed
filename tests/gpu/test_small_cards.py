"""Cards that are too small for a model, or too old for its precision."""

import json
import subprocess
import sys

import torch

from tests.support.launched import FLAGS, write
from tests.support.parity import assert_same

PROFILE_IN_BF16 = """
import pytest, torch, planner
from tests.support import tiny
from tests.support.parity import adamw

model, cluster = tiny.language().float(), {"devices": [{"name": "w0", "device": "cuda:0"}]}
with torch.autocast("cuda", torch.bfloat16), pytest.warns(planner.PlannerWarning, match=r"w0 .Emulated.* has no bf16"):
    profile = planner.profile(model, (), tiny.words(0), cluster, optimizer=adamw(model.parameters()), microbatch_size=2)
assert all(min(timing.forward_s + timing.backward_s) > 0 and not timing.unfit for timing in profile.timings)
assert 3.4 * 2**30 < profile.devices[0].free_memory_bytes < 3.75 * 2**30  # Of 4 GiB.
"""


def test_a_profile_is_timed_by_events_and_tells_of_a_card_without_bf16(python_on):
    python_on("7.5:4096", "-c", PROFILE_IN_BF16)


def test_a_model_that_fits_no_gpu_is_launched_beside_a_frozen_one_that_fits(machine, tmp_path, monkeypatch):
    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done, torch.load("trained.pt")

    monkeypatch.chdir(tmp_path)
    write("""
        torch.manual_seed(0)
        device = sys.argv[1]
        teacher, model = Net(width=1024).requires_grad_(False).to(device), Net(width=32768).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        with torch.no_grad():
            output = model(torch.ones(4, 8).to(device))
        print(*(tensor.device.type for tensor in (teacher.a.weight, output)))
        train(lambda x, _: F.mse_loss(model(x.to(device)), teacher(x.to(device))), optimizer)
        torch.save({name: value.cpu().clone() for name, value in model.state_dict().items()}, "trained.pt")
    """)
    env, devices = machine("8.6:1"), [{"name": name, "device": "cpu", "threads": 1} for name in "ab"]
    (tmp_path / "cluster.json").write_text(json.dumps({"devices": devices}))
    _, expected = run("train.py", "cpu")
    done, weights = run("-m", "planner", "launch", *FLAGS.split(), "train.py", "cuda")
    assert done.stdout.endswith("cuda cuda\n") and "Parallelizing Net" in done.stderr
    assert_same(weights, expected, 1e-5)
