"""What users stored with a release opens, whole, in every later one. The fixtures are never made again."""

import json

import pytest
import torch
from safetensors.torch import load_file

import planner
from planner.cost.simulate import rescore
from planner.runtime.emitted import EmittedJob
from planner.spec.timeline import Timeline
from tests.support import tiny
from tests.support.optimizers import GlobalNorm
from tests.support.parity import adamw, assert_same
from tests.support.workers import ROOT

V1 = ROOT / "tests/fixtures/v1"


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize(
    ("cls", "name"), [(planner.Profile, "profile"), (planner.Plan, "plan"), (Timeline, "timeline")]
)
def test_documents_lose_nothing(cls, name):
    path = V1 / f"{name}.json"
    assert contains(json.loads(cls.load(path).to_json()), json.loads(path.read_text()))


def test_the_plan_is_still_known_as_the_solvers():
    plan = planner.Plan.load(V1 / "plan.json")
    assert rescore(plan).solver == plan.solver


def test_the_cluster_and_profile_still_solve():
    cluster = planner.Cluster.load(V1 / "cluster.json")
    assert (cluster.device("w1").memory_bytes, cluster.links[0].latency_s) == (7.5 * 2**30, 0.015)
    assert len(planner.solve(V1 / "profile.json", cluster, stages=2).stages) == 2


def test_the_checkpoint_resumes_under_the_plan(cluster):
    plain, model = tiny.language(), tiny.language()
    plain.load_state_dict(load_file(V1 / "emitted/initial.safetensors"))
    reference, optimizer = adamw(plain.parameters()), adamw(model.parameters(), lr=1)
    batch = load_file(V1 / "emitted/example.safetensors")

    def step(model, optimizer):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()

    with planner.parallelize(model, optimizer, cluster(2), plan=V1 / "plan.json") as pipe:
        assert pipe.load(V1 / "checkpoint") == {"step": 2}
        step(model, optimizer)
    for _ in range(3):
        step(plain, reference)
    assert_same(model.state_dict(), plain.state_dict())


def test_a_checkpoint_of_version_2_resumes_both_its_optimizers(cluster):
    def build():
        model = tiny.language()
        model.load_state_dict(load_file(V1 / "emitted/initial.safetensors"))
        return model, [adamw(model.blocks.parameters()), GlobalNorm(model.embed.parameters())]

    def step(model, optimizers):
        model.zero_grad()
        model(**load_file(V1 / "emitted/example.safetensors"))["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()

    plain, piped = build(), build()
    with planner.parallelize(*piped, cluster(2), plan=V1 / "plan.json") as pipe:
        assert pipe.load(V1.with_name("v2") / "checkpoint") == {"step": 2}
        step(*piped)
    for _ in range(3):
        step(*plain)
    assert_same(piped[0].state_dict(), plain[0].state_dict())


def test_the_emitted_folder_trains(cluster, tmp_path):
    planner.Cluster.load(cluster(2)).save(tmp_path / "cluster.json")
    with EmittedJob(V1 / "emitted", tmp_path / "cluster.json") as job:
        for _ in range(2):
            job.loss(job.example).backward()
            job.step()
        job.save(tmp_path / "trained.safetensors")
    assert_same(load_file(tmp_path / "trained.safetensors"), load_file(V1 / "checkpoint/model.safetensors"))


def test_a_checkpoint_of_version_3_gives_the_frozen_weight_that_it_names(cluster):
    folder, model = V1.with_name("v3") / "checkpoint", tiny.language(width=96)
    model.blocks[0].weight.requires_grad_(False).zero_()
    with planner.parallelize(model, torch.optim.SGD(model.parameters()), cluster(1)) as pipe:
        assert pipe.load(folder) == {"step": 2}
    [frozen] = map(load_file, folder.glob("frozen-*"))
    assert list(frozen) == ["blocks.0.weight"]
    assert_same(dict(model.state_dict()), load_file(folder / "model.safetensors") | frozen)
