"""The examples, through the command line, on workers that it starts itself."""

import json
import sys

import pytest

import planner
from tests.support import warm
from tests.support.workers import ROOT


def run(name, steps, *flags):
    folder = ROOT / "examples" / name
    command = [sys.executable, "-m", "planner", "run", "--steps", str(steps), "--json", *flags]
    done = warm.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_gpt_needs_both_workers_and_learns():
    # Timings decide whether the best plan offloads. If it does, so do its baselines, and then one worker is enough.
    result = run("gpt", 8, "--no-offload")
    assert {name for stage in result["plan"]["stages"] for name in stage["devices"]} == {"left", "right"}
    [single] = [each for each in result["plan"]["explanation"]["baselines"] if each["name"] == "single device"]
    assert "step_s" not in single
    assert result["losses"][-1] < result["losses"][0] - 1


def test_the_cnn_learns():
    losses = run("cnn", 20)["losses"]
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("name", ["gpt", "cnn", "finetune"])
def test_the_shipped_profiles_solve_as_they_are(name):
    plan = planner.solve(ROOT / "profiles" / f"{name}.json", ROOT / "examples" / name / "cluster.json")
    assert plan.stages[-1].layers[1] == len(plan.profile.layers) > 5
