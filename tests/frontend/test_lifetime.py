"""Pipelines that are replaced, dropped or idle, and those of models with adapters outside them."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import planner
from planner.driver.checkpoint import Checkpoint
from planner.driver.replanning import abandoned
from planner.frontend.adapters import with_adapters
from planner.frontend.pipeline import job_of
from tests.support.parity import adamw, assert_same, assert_same_training, sgd
from tests.support.tiny import numbers

SPLIT = {"stages": 2, "max_replicas": 1, "microbatch_size": 2}


def pair(width=4, optimizer=adamw):
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(width, width), nn.Tanh()))).double()
    return model, optimizer(model.parameters())


def step(model, optimizer, seed):
    (loss := model(numbers(4, model[0].in_features, seed=seed)).square().mean()).backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()
    return loss


def test_parallelizing_again_replaces_the_pipeline_and_loses_nothing(cluster, tmp_path):
    own, plain, machines = pair(), pair(), cluster(2, kind="test")
    first = planner.parallelize(*own, machines, checkpoint=tmp_path, **SPLIT)
    for model, optimizer in (own, plain):
        step(model, optimizer, 1)
        step(model, None, 2)
    with pytest.raises(planner.ConfigError, match="part of another"):
        planner.parallelize(own[0][0], cluster=machines)
    with pytest.raises(planner.ConfigError, match="stagse"):
        planner.parallelize(*own, machines, stagse=1)
    assert "closed" not in str(first)
    with planner.parallelize(*own, machines, checkpoint=tmp_path, stages=1, microbatch_size=2) as second:
        step(*own, 3)
        assert "closed" in str(first) and len(second.plan.stages) == 1
    step(*plain, 3)
    assert_same_training(own, plain)
    assert Checkpoint(tmp_path).facts["step"] == 2


def test_the_workers_are_let_go_when_the_model_is_gone(cluster):
    model, optimizer = pair()
    pipe = planner.parallelize(model, optimizer, cluster(2, kind="test"), **SPLIT)
    step(model, optimizer, 1)
    session, last = job_of(pipe).driver.session, weakref.ref(model)
    del pipe
    gc.collect()
    step(model, optimizer, 2)
    assert not session.closed
    del model, optimizer
    abandoned.collect()
    assert last() is None and session.closed


def test_an_idle_model_leaves_its_memory_to_a_new_one_and_comes_back(cluster):
    old, new, plain = (pair(128, sgd) for _ in range(3))
    options = {"microbatch_size": 2, "offload": False}
    profile = planner.profile(old[0], numbers(4, 128), cluster=cluster(1, kind="test"), optimizer=old[1], **options)
    whole_bytes = planner.solve(profile, cluster(1, kind="test")).predicted.memory_bytes["w0"]
    machines = cluster(1, kind="test", memory=int(1.3 * whole_bytes))
    with planner.parallelize(*old, machines, **options):
        loss, state = step(*old, 1), old[0].state_dict()
        with planner.parallelize(*new, machines, **options):
            with pytest.warns(planner.PlannerWarning, match=r"Sequential is idle, and leaves .* to Sequential #2"):
                step(*new, 1)
            assert_same((loss.detach(), state), (step(*plain, 1).detach(), plain[0].state_dict()))
            with pytest.raises(planner.InfeasibleError, match=r"Sequential does not fit beside .* #2 holds"):
                step(*old, 2)
        step(*old, 2)
    step(*plain, 2)
    assert_same_training(old, plain)


def adapted():
    model, _ = pair()
    adapters = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2)).double()
    model[0].forward = lambda x, own=model[0].forward, adapter=adapters[0]: own(x) + adapter(x)
    last = adapters[1]
    model[4].register_forward_hook(lambda _, inputs, output: output + last(inputs[0]))
    return model.requires_grad_(False), adamw(adapters.parameters()), adapters


def test_adapters_in_closures_and_hooks_are_weights_of_the_pipeline(cluster):
    (*own, adapters), (*plain, expected) = adapted(), adapted()
    with planner.parallelize(*own, cluster(2, kind="test"), **SPLIT), warnings.catch_warnings():
        warnings.simplefilter("error", planner.PlannerWarning)
        for seed in (1, 2):
            step(*own, seed), step(*plain, seed)
        assert not any(type(each.weight) is nn.Parameter for each in adapters)
        assert list(own[0].state_dict()) == list(plain[0].state_dict())
    assert_same_training((adapters, own[1]), (expected, plain[1]))


def test_an_owner_or_another_model_that_a_hook_refers_to_is_no_adapter():
    (model, _), (other, _) = pair(), pair()
    owner = nn.ModuleList([model, nn.Linear(1, 1)])
    model[0].register_forward_hook(lambda *_: print(owner, other))
    assert with_adapters(model) is model
