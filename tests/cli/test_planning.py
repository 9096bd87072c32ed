"""The commands that need no workers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from planner import Plan
from planner.cli.options import _SOLVER_FLAGS
from planner.spec.options import Options
from tests.support.plans import toy_cluster, toy_profile


@pytest.fixture(autouse=True)
def files(planner):
    toy_profile().save("profile.json")
    toy_cluster().save("cluster.json")


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "planner", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_only_what_is_needed_is_imported():
    assert not imported_by("--help") & {"torch", "ortools", "grpc", "numpy"}
    assert "torch" not in imported_by("solve", "profile.json", "-o", "plan.json") | imported_by("report")


def test_every_option_of_the_solver_is_a_flag():
    assert set(_SOLVER_FLAGS) == set(Options.model_fields) - {"kept_size"}


def test_solve_shows_and_writes_the_plan(planner):
    shown = planner("solve profile.json -o plan.json --stages 2 --pin 0=b --exclude c --no-recompute").out
    plan = Plan.load("plan.json")
    assert [stage.devices for stage in plan.stages] == [("b",), ("a",)]
    assert plan.options.recompute is False
    for words in ("Predicted step time", "Gap", "Even split", "Best single device", "of 4.0 GiB"):
        assert words in shown
    assert Plan.load(planner("solve profile.json --json").json).profile == toy_profile()


def test_refreshing_needs_a_model_to_measure(planner):
    assert "--refresh needs the model itself" in planner("solve profile.json --refresh").err


def test_simulate_scores_an_edited_plan(planner):
    plan = planner("solve profile.json --stages 2 --max-replicas 1 --json").json
    plan["stages"][0]["layers"], plan["stages"][1]["layers"] = [0, 1], [1, 12]
    Path("plan.json").write_text(json.dumps(plan))
    assert planner("simulate --json").json["predicted"]["step_s"] > plan["predicted"]["step_s"]
    assert any("Let the solver choose" in s["text"] for s in planner("report --json").json["suggestions"])
    assert Path("report.html").read_text().startswith("<!DOCTYPE html>")


def test_sweeps(planner):
    for flags in ("--bandwidth 10Mbit/s,1GbE,NVLink", "--devices 1,3,5 --like a"):
        times = [point["step_s"] for point in planner(f"sweep profile.json {flags} --json").json["points"]]
        assert times[0] > times[1] > times[2]
    assert "No plan" in planner("sweep profile.json --devices 1,2 --stages 2 -o sweep.html").out
    assert "2 devices" in Path("sweep.html").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve cluster.json profile.json", "Check the order of the arguments"),
        ("solve profile.json absent.json", "absent.json does not exist"),
        ("solve profile.json --schedule zigzag", "'1f1b' or 'gpipe'"),
        ("solve profile.json --pin head", "--pin lm_head=desk"),
        ("solve profile.json --estimate", "needs the model itself"),
        ("solve profile.json -o cluster.json", "is an input"),
        ("solve", "planner init"),
        ("report profile.json", "holds a profile, where a plan is needed"),
        ("sweep profile.json --bandwidth 100", "has no unit"),
        ("sweep profile.json --devices 0", "numbers from 1"),
        ("sweep profile.json --devices 4 --like z", "no device 'z'"),
    ],
)
def test_a_mistake_gives_one_message(planner, line, message):
    status, out, err = planner(line)
    assert (status, out) == (1, "")
    assert err.startswith("Error: ") and message in err


def test_init_keeps_what_exists(planner):
    before = Path("cluster.json").read_text()
    assert planner("init --json").json == {"written": ["model.py"]}
    assert Path("cluster.json").read_text() == before
    assert "--force" in planner("init").err


def test_copies_go_by_their_common_name_and_unknown_memory_is_said(planner):
    kind = json.loads(Path("profile.json").read_text())["timings"][0]["kind"]
    devices = [{"name": "desk", "kind": kind}, {"name": "board", "kind": kind, "count": 2}]
    Path("cluster.json").write_text(json.dumps({"devices": devices, "default_link": {"kind": "10GbE"}}))
    assert "No memory limit is known for desk," in planner("solve profile.json --exclude board -o plan.json").out
    points = planner("sweep profile.json --devices 1,4 --like board --pin 0=board-0 --json").json["points"]
    assert ("pinned to board-0" in points[0]["reason"], "board-0" in points[1]["devices"]) == (True, True)
    assert "Every device is excluded" in planner("sweep profile.json --exclude desk --exclude board").err


def test_a_step_of_several_calls_on_a_v_through_every_command(planner):
    toy_profile().model_copy(update={"batch_size": 1, "reads_loss": True}).save("profile.json")
    shown = planner("solve profile.json -o plan.json --calls-per-step 8 --stages 5 --stages-per-device 2").out
    assert "5 stages on 3 devices, 8 micro-batches of 1 from 8 calls" in " ".join(shown.split())
    plan = Plan.load("plan.json")
    assert "with stage 0" in str(plan) and f"{8 / plan.predicted.step_s:,.1f} samples/s" in shown
    assert Plan.load(planner("simulate plan.json --json").json) == plan
    planner("report plan.json -o report.html --time-limit 0.3")
    assert "Read the losses after" in Path("report.html").read_text()
    assert "3 stages on 2 devices" in planner("sweep profile.json --devices 2 --calls-per-step 8 --stages 3").out
    edited = json.loads(plan.to_json())
    edited["stages"][1]["devices"] += edited["stages"][0]["devices"]
    Path("plan.json").write_text(json.dumps(edited))
    assert "only if none of them has replicas" in " ".join(planner("simulate plan.json").err.split())
