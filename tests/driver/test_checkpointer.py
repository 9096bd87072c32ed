"""What outlives the driver: `checkpoint=`, a killed run's snapshot, and a save on SIGTERM."""

import copy
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import planner
from planner.driver.checkpoint import MODEL_FILE, Checkpoint, write_checkpoint
from planner.driver.journal import Journal
from tests.support import tiny, warm
from tests.support.loops.operations import no_space
from tests.support.parity import adamw, assert_same
from tests.support.workers import ROOT

SCRIPT = """
import json, os, signal, sys, time, torch, planner
from planner.driver.journal import Journal
from planner.driver import termination
from tests.driver.test_checkpointer import loop, pair

cluster, plan, how = sys.argv[1:]
termination.PATIENCE_S, step = 0.5, 0
Journal.due = lambda *_: step == 2

def between_calls(now):
    global step
    step = now + 1
    if now == 3:
        os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGTERM)
        time.sleep(60 * (how == "sleep"))
        assert how != "error", "A DataLoader's process has died."

model, optimizer = pair()
planner.parallelize(model, optimizer, json.loads(cluster), plan=plan)
loop(model, optimizer, 0, between_calls)
"""
UNCLOSED = """
import atexit, json, sys
cluster, plan, folder = sys.argv[1:]
atexit.register(lambda: torch.save(model.state_dict(), f"{folder}/at_exit.pt"))
import torch, planner
from tests.driver.test_checkpointer import loop, pair

model, optimizer = pair()
planner.parallelize(model, optimizer, json.loads(cluster), plan=plan, checkpoint=folder)
loop(model, optimizer, 0)
print("Trained.", flush=True)
sys.stdin.read()
"""


def pair():
    model = tiny.language()
    return model, adamw(model.parameters())


def loop(model, optimizer, first, between_calls=lambda step: None, until=6):
    """It draws its data, accumulates, and clears the gradients last."""
    for step in range(first, until):
        for call in range(2):
            model(**tiny.words(int(torch.randint(1000, ()))))["loss"].backward()
            between_calls(step) if call == 0 else None
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def undisturbed():
    model, optimizer = pair()
    loop(model, optimizer, 0)
    return model.state_dict()


def resumed(folder, cluster, plan, **options):
    model, optimizer = pair()
    with planner.parallelize(model, optimizer, cluster, plan=plan, **options) as pipe:
        loop(model, optimizer, first := pipe.load(folder)["step"])
    return first, model.state_dict()


def test_the_folder_follows_the_snapshots_and_the_end(cluster, chain_plan, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "due", lambda *_: True)
    seen, (model, optimizer) = [], pair()
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan, checkpoint=tmp_path):
        loop(model, optimizer, 0, lambda step: step and seen.append(Checkpoint(tmp_path).facts["step"]), until=3)
    assert (seen, signal.getsignal(signal.SIGTERM)) == ([1, 2], signal.SIG_DFL)
    with (
        planner.parallelize(*(again := pair()), cluster(), plan=chain_plan, checkpoint=tmp_path),
        pytest.raises(planner.ConfigError, match=r"earlier run.*pipe\.load"),
    ):
        loop(*again, 0)
    assert_same(resumed(tmp_path, cluster(), chain_plan, checkpoint=tmp_path), (3, undisturbed))
    assert Checkpoint(tmp_path).facts["step"] == 6


@pytest.mark.parametrize("by_hand", [False, True])
def test_every_step_counts_without_a_given_optimizer(by_hand, cluster, chain_plan, tmp_path):
    model, optimizer = pair()
    with planner.parallelize(model, None, cluster(), plan=chain_plan, checkpoint=tmp_path):
        for step in range(2):
            model(**tiny.words(step))["loss"].backward()
            with torch.no_grad():
                model.embed.weight.sub_(model.embed.weight.grad) if by_hand else optimizer.step()
    assert Checkpoint(tmp_path).facts["extra"] == {"step": 2}
    assert_same(Checkpoint(tmp_path).entry("embed.weight")["weight"], model.embed.weight.detach())


def test_a_step_that_is_reached_again_is_kept_again(cluster, chain_plan, tmp_path):
    model, optimizer = pair()
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan, checkpoint=tmp_path / "latest") as pipe:
        pipe.save(tmp_path / "start")
        tiny.train(model, optimizer, [0])
        pipe.save(tmp_path / "latest")
        pipe.load(tmp_path / "start")
        tiny.train(model, optimizer, [1])
    assert_same(Checkpoint(tmp_path / "latest").entry("embed.weight")["weight"], model.embed.weight.detach())


@pytest.mark.parametrize(("how", "step"), [("kill", None), ("term", 4), ("sleep", 3), ("error", 3)])
def test_a_driver_that_dies_is_resumed(how, step, cluster, chain_plan, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path))
    chain_plan.save(tmp_path / "plan.json")
    command = [sys.executable, "-c", SCRIPT, json.dumps(cluster()), tmp_path / "plan.json", how]
    done = warm.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == -(signal.SIGKILL if how == "kill" else signal.SIGTERM), done.stderr
    if how == "kill":
        with pytest.warns(planner.PlannerWarning, match="An earlier run was killed") as caught:
            planner.parallelize(*pair(), cluster()).close()
        step, folder = re.search(r"step (\d) is kept in (.*):", str(caught[0].message)).groups()
    else:
        folder = re.search(rf"Step {step} is in (.*),", done.stderr)[1]
    assert_same(resumed(folder, cluster(), chain_plan), (int(step), undisturbed))


def test_an_emitted_folders_snapshot_names_its_use(cluster, tmp_path):
    write_checkpoint(tmp_path, {}, [], {}, {"step": 3})
    with planner.parallelize(*pair(), cluster()) as pipe, pytest.raises(planner.ConfigError, match="load_state_dict"):
        pipe.load(tmp_path)


def test_an_unwritable_cache_names_its_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setitem(os.environ, "PLANNER_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(planner.ConfigError, match="set PLANNER_CACHE_DIR"):
        planner.parallelize(*pair())


def test_a_script_that_never_closes_keeps_its_last_step_and_saves_at_exit(cluster, chain_plan, undisturbed, tmp_path):
    chain_plan.save(tmp_path / "plan.json")
    command = [sys.executable, "-c", UNCLOSED, json.dumps(cluster()), tmp_path / "plan.json", tmp_path]
    with warm.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        assert script.stdout.readline()
        with pytest.raises(planner.ConfigError, match="Another job"):
            planner.parallelize(*pair(), cluster(), checkpoint=tmp_path)
        script.communicate(timeout=120)
    assert script.returncode == 0 and Checkpoint(tmp_path).facts["step"] == 6
    assert_same((torch.load(tmp_path / "at_exit.pt"), load_file(tmp_path / MODEL_FILE)), (undisturbed, undisturbed))


def test_a_later_pipeline_of_the_process_takes_the_folder_over(cluster, chain_plan, undisturbed, tmp_path):
    with planner.parallelize(*(first := pair()), cluster(), plan=chain_plan, checkpoint=tmp_path):
        loop(*first, 0, until=2)
        assert_same(resumed(tmp_path, cluster(), chain_plan, checkpoint=tmp_path), (2, undisturbed))
        with pytest.raises(planner.ConfigError, match="its own folder"):
            loop(*first, 2)
    assert Checkpoint(tmp_path).facts["step"] == 6


def test_the_users_files_in_the_folder_stay(cluster, chain_plan, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "due", lambda *_: True)
    names = MODEL_FILE, "frozen-backbone.safetensors"
    with planner.parallelize(*(first := pair()), cluster(), plan=chain_plan, checkpoint=tmp_path) as pipe:
        loop(*first, 0, until=2)
        for name in names:
            save_file({"mine": torch.ones(1)}, tmp_path / name)
        with pytest.warns(planner.PlannerWarning, match="is not planner's"):
            pipe.save(tmp_path)
        loop(*first, 2, until=3)
    assert_same(resumed(tmp_path, cluster(), chain_plan, checkpoint=tmp_path), (3, undisturbed))
    assert {path.name: list(load_file(path)) for path in tmp_path.glob("*.safetensors")} == {n: ["mine"] for n in names}


def test_a_deleted_cache_and_a_full_checkpoint_disk_cost_nothing(
    cluster, chain_plan, undisturbed, tmp_path, monkeypatch
):
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(cache := tmp_path / "cache"))
    with planner.parallelize(*(job := pair()), cluster(), plan=chain_plan, checkpoint=tmp_path / "kept") as pipe:
        loop(*job, 0, lambda step: step == 1 and shutil.rmtree(cache), until=3)
        assert not any(path.stat().st_mode & 0o077 for path in (cache / "recovery", *cache.glob("recovery/*")))
        pipe._job.driver.disconnect(returns=True)
        with (
            mock.patch.object(Journal, "due", return_value=True),
            mock.patch("shutil.copyfile", side_effect=OSError(errno.ENOSPC, "No space left on device")),
            pytest.warns(planner.PlannerWarning, match="Training goes on.*No space") as caught,
        ):
            loop(*job, 3)
    assert len(caught) == 1
    assert_same((job[0].state_dict(), load_file(tmp_path / "kept" / MODEL_FILE)), (undisturbed, undisturbed))


def test_a_job_outlasts_a_full_disk_that_its_log_outgrows(cluster, chain_plan, undisturbed):
    with planner.parallelize(*(job := pair()), cluster(), plan=chain_plan) as pipe:
        loop(*job, 0, until=1)
        with (
            mock.patch.object(Journal, "overfull", return_value=True),
            pytest.warns(planner.PlannerWarning, match="Training goes on"),
            no_space(),
        ):
            loop(*job, 1, until=3)
        with mock.patch.object(Journal, "due", return_value=True):
            loop(*job, 3, until=4)
        pipe._job.driver.disconnect(returns=True)  # With room again, it recovers again.
        loop(*job, 4)
    assert_same(job[0].state_dict(), undisturbed)


def test_a_job_that_waits_names_a_folder_that_would_outlive_it(cluster, chain_plan, undisturbed, monkeypatch):
    named = []

    def reachable(*_):
        named.extend(Path(re.search(r"Step 2 is saved in (.*)\. It waits", str(each.message))[1]) for each in caught)
        assert all(Checkpoint(folder).facts["step"] == 2 and folder.parent.name == "recovery" for folder in named)
        return {"w0", "w1", "w2"} if named else set()

    monkeypatch.setattr("planner.driver.reconnecting.reachable", reachable)
    with planner.parallelize(*(job := pair()), cluster(), plan=chain_plan) as pipe:
        loop(*job, 0, until=2)
        pipe._job.checkpointer.snapshot()
        pipe._job.driver.disconnect(returns=True)
        with pytest.warns(planner.PlannerWarning, match="cannot go on without w0, w1, w2") as caught:
            loop(*job, 2)
    assert not named[0].exists()
    assert_same(job[0].state_dict(), undisturbed)


def test_an_unfinished_step_is_left_out_with_its_change_to_buffers(cluster, tmp_path):
    model = tiny.Custom(lambda m, x: m.b(m.norm(m.a(x))).square().sum(), norm=torch.nn.BatchNorm1d(4))
    optimizer, x = adamw(model.parameters()), tiny.numbers(4, 4)
    with planner.parallelize(model, optimizer, cluster(1), microbatch_size=4, checkpoint=tmp_path):
        model(x).backward()
        optimizer.step()
        expected = copy.deepcopy(dict(model.state_dict()))
        model(x + 1).backward()
    assert_same(load_file(tmp_path / MODEL_FILE), expected, 0)
    assert model.norm.num_batches_tracked == 2
