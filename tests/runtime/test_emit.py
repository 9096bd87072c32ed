import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import planner
from planner import ConfigError, patches
from planner.runtime import proving
from planner.runtime.emit import emit
from planner.runtime.emitted import EmittedJob
from tests.support import extras, optimizers, tiny, warm
from tests.support.parity import adamw, assert_same, hand_plan, sgd
from tests.support.tiny import numbers, train, words


def test_the_folder_trains_as_the_model_does_without_its_code(cluster, chain_plan, tmp_path):
    model = tiny.language()
    optimizer = adamw(model.parameters())
    emit(model, (), words(0), chain_plan, tmp_path / "stages", optimizer=optimizer)
    planner.Cluster.load(cluster()).save(tmp_path / "cluster.json")
    for seed in range(3):
        save_file(words(seed, rows=5, length=7), tmp_path / f"{seed}.safetensors")
    options = ["--steps", "3", "--cluster", "cluster.json", "--save", "trained.safetensors"]
    command = [sys.executable, "stages/train.py", *options, "--batches", *(f"{seed}.safetensors" for seed in range(3))]
    output = warm.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=120).stdout
    losses = train(model, optimizer, rows=5, length=7)
    assert [float(line.split()[-1]) for line in output.splitlines()] == pytest.approx(losses, rel=1e-5)
    assert_same(load_file(tmp_path / "trained.safetensors"), dict(model.state_dict()))
    assert (tmp_path / "stages/schedule.txt").read_text().splitlines()[-1].split() == [
        "w2",
        "F0",
        "B0",
        "F1",
        "B1",
        "F2",
        "B2",
    ]
    with (
        EmittedJob(tmp_path / "stages", tmp_path / "cluster.json") as job,
        pytest.raises(ConfigError, match="like the example"),
    ):
        job.loss({"ids": torch.zeros(2, 3)})


def test_the_rendering_runs_and_names_stay_text(cluster, tmp_path):
    name = 'x"""\nraise SystemExit("run")\r#'
    model, x, target = nn.Sequential().double(), numbers(4, 3), numbers(4, 2)
    model.add_module("first", nn.Linear(3, 2).double())
    plan = hand_plan(model, (x,), cluster(1), [["w0"]])
    layers = tuple(layer.model_copy(update={"name": name}) for layer in plan.profile.layers)
    plan = plan.model_copy(update={"profile": plan.profile.model_copy(update={"layers": layers})})
    for _ in ("a new folder", "the same again"):
        emit(model, (x,), {}, plan, tmp_path, optimizer=adamw(model.parameters()), loss_fn=nn.MSELoss(), target=target)
    forward = runpy.run_path(tmp_path / "stage_0.py")["forward"]
    weights = {"p_model_first_weight": model.first.weight, "p_model_first_bias": model.first.bias}
    [loss] = forward(device=x.device, input_0=x, input_1=target, **weights).values()
    assert_same(loss, nn.MSELoss()(model(x), target))
    assert {"prologue", "epilogue"} <= runpy.run_path(tmp_path / "driver.py").keys()


def test_a_folder_with_other_files_is_left_alone(chain_plan, tmp_path):
    (tmp_path / "train.py").write_text("mine")
    model = tiny.language()
    with pytest.raises(ConfigError, match="new or an empty folder"):
        emit(model, (), words(0), chain_plan, tmp_path, optimizer=adamw(model.parameters()))
    assert (tmp_path / "train.py").read_text() == "mine"


@pytest.mark.parametrize("cls", [optimizers.GlobalNorm, optimizers.Counting])
def test_an_unknown_optimizer_steps_in_the_folders_own_process(cls, cluster, chain_plan, tmp_path):
    model = tiny.language()
    optimizer = cls(model.parameters())
    emit(model, (), words(0), chain_plan, tmp_path / "stages", optimizer=optimizer)
    planner.Cluster.load(cluster()).save(tmp_path / "cluster.json")
    with EmittedJob(tmp_path / "stages", tmp_path / "cluster.json") as job:
        for seed in range(3):
            job.loss(words(seed)).backward()
            job.step()
        job.save(tmp_path / "trained.safetensors")
    train(model, optimizer)
    assert_same(load_file(tmp_path / "trained.safetensors"), dict(model.state_dict()))


def test_the_folder_outlives_a_worker(cluster, workers, chain_plan, tmp_path):
    model = tiny.language()
    emit(model, (), words(0), chain_plan, tmp_path, optimizer=(optimizer := adamw(model.parameters())))
    with pytest.warns(planner.PlannerWarning, match="No work was lost"), EmittedJob(tmp_path, cluster()) as job:
        for seed in range(3):
            job.loss(words(seed)).backward()
            job.step()
            job._job.checkpointer.snapshot() if seed == 0 else workers[1].kill()
        job.save(tmp_path / "trained")
    train(model, optimizer)
    assert_same(load_file(tmp_path / "trained"), dict(model.state_dict()))


def test_an_unlike_worker_has_to_prove_its_stage(cluster, tmp_path, monkeypatch):
    model, x = tiny.Custom(lambda self, x: extras.unreliable(self.chain(x)).sum()), numbers(4, 4)
    plan = hand_plan(model, (x,), cluster(), tiny.CHAIN)
    emit(model, (x,), {}, plan, tmp_path, optimizer=adamw(model.parameters()))
    monkeypatch.setattr(proving, "is_foreign", lambda *_: True)
    EmittedJob(tmp_path, cluster()).close()
    monkeypatch.setenv("UNRELIABLE_FACTOR", "2")
    with pytest.raises(planner.WorkerError, match=r"w2 .* cannot be trusted with stage 2"):
        EmittedJob(tmp_path, cluster())


@pytest.mark.parametrize("make", [adamw, optimizers.Counting])
def test_the_folder_and_a_pipeline_resume_from_each_other(make, cluster, chain_plan, tmp_path):
    (plain, model), kept = (tiny.language(), tiny.language()), tmp_path / "kept"
    emit(model, (), words(0), chain_plan, tmp_path / "stages", optimizer=(optimizer := make(model.parameters())))

    def emitted_step():
        with EmittedJob(tmp_path / "stages", cluster(), checkpoint=kept) as job:
            job.loss(words(job.steps)).backward()
            job.step()

    emitted_step()
    emitted_step()
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan, checkpoint=kept) as pipe:
        train(model, optimizer, [pipe.load(kept)["step"]])
    if make is adamw:  # A pipeline does not save what an optimizer keeps beside its state.
        emitted_step()
    train(plain, make(plain.parameters()), range(4 if make is adamw else 3))
    assert_same(load_file(kept / "model.safetensors"), dict(plain.state_dict()))


def test_tied_frozen_and_unused_weights_and_buffers_resume_and_are_saved_as_the_model_has_them(cluster, tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.frozen, self.norm = nn.Linear(128, 128).requires_grad_(False), nn.BatchNorm1d(128)
            self.first, self.tied, self.unused = (nn.Linear(128, 128) for _ in range(3))
            self.tied.weight = self.first.weight
            self.register_buffer("unsaved", torch.rand(128), persistent=False)

        def forward(self, x):
            return self.tied(self.norm(self.first(self.frozen(x))).tanh() * self.unsaved).square().mean()

    model, x, patched = Mixed().double(), numbers(4, 128), patches.active()
    plan = hand_plan(model, (x,), cluster(2), [["w0"], ["w1"]])
    emit(model, (x,), {}, plan, tmp_path / "stages", optimizer=(optimizer := sgd(model.parameters())))
    for rate in (0.1, 0.2):
        with EmittedJob(tmp_path / "stages", cluster(2), checkpoint=tmp_path / "kept") as job:
            job.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = rate
            job.loss(job.example).backward()
            job.step()
            job.save(tmp_path / "trained")
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    assert_same(load_file(tmp_path / "trained"), dict(model.state_dict()))
    assert_same(load_file(tmp_path / "kept/model.safetensors"), dict(model.state_dict()))
    assert not [patch for patch in patches.active() if patch.scope == "pipeline" and patch not in patched]
