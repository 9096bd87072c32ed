"""Several pipelines of one script on the same workers."""

import contextlib
import copy
import subprocess
import threading

import psutil
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss, softplus

import planner
from planner import InfeasibleError, PlannerWarning
from planner.solve.together import memory_of
from tests.support.parity import adamw, assert_same, assert_same_training, hand_plan, sgd
from tests.support.tiny import numbers

SPLIT = {"stages": 2, "max_replicas": 1, "microbatch_size": 2}
WIDTH = 128


def net(seed, width=4, dropout=0.0):
    torch.manual_seed(seed)
    layers = [part for _ in range(4) for part in (nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout))]
    return nn.Sequential(*layers).double()


def gan(width=4, optimizer=adamw):
    return [(model, optimizer(model.parameters())) for model in (net(0, width), net(1, width))]


def duel(pairs, seeds, width=4, between=lambda: None):
    (generator, first), (critic, second) = pairs
    for seed in seeds:
        fake = generator(numbers(4, width, seed=seed))
        second.zero_grad()
        (softplus(critic(fake.detach())) + softplus(-critic(numbers(4, width, seed=-seed)))).mean().backward()
        second.step()
        first.zero_grad()
        loss = softplus(-critic(fake)).mean()
        between()
        loss.backward()
        first.step()


def assert_same_pairs(pairs, plain):
    for pair, other in zip(pairs, plain, strict=True):
        assert_same_training(pair, other)


@pytest.mark.parametrize("closed", [0, 1])
def test_a_gan_shares_its_workers_and_either_half_may_leave_first(cluster, closed):
    pairs, plain = gan(), gan()
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(planner.parallelize(*pair, cluster(2, kind="test"), **SPLIT)) for pair in pairs]
        duel(pairs, [1, 2])
        pipes[closed].close()
        duel(pairs, [3, 4])
        assert {event.device for event in pipes[1 - closed].timeline().events} == {"w0", "w1"}
    duel(plain, [1, 2, 3, 4])
    assert_same_pairs(pairs, plain)


def test_local_workers_are_started_once_survive_a_kill_and_end_with_the_last_model(monkeypatch):
    def started():
        living = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
        return {child for child in living if "planner-worker" in child.cmdline()}

    monkeypatch.setattr("planner.protocol.process.subprocess", subprocess)  # A fork would have its parent's name.
    pairs, plain, machines = gan(), gan(), {"devices": [{"name": "a", "threads": 1, "kind": "test"}]}
    with planner.parallelize(*pairs[0], machines, microbatch_size=2) as first:
        with planner.parallelize(*pairs[1], machines, microbatch_size=2):
            duel(pairs, [1])
            [worker] = started()
            with pytest.warns(PlannerWarning, match="No work was lost"):
                duel(pairs, [2], between=worker.kill)
            [worker] = started()
            first.close()
            duel(pairs, [3])
            assert started() == {worker}
        assert not started()
    duel(plain, [1, 2, 3])
    assert_same_pairs(pairs, plain)


@pytest.fixture(scope="module")
def whole_bytes(cluster):
    """What one of the wide models takes to train on one device."""
    model = net(0, WIDTH)
    options = {"optimizer": sgd(model.parameters()), "microbatch_size": 2}
    profile = planner.profile(model, numbers(4, WIDTH), cluster=cluster(1, kind="test"), **options)
    return planner.solve(profile, cluster(1, kind="test")).predicted.memory_bytes["w0"]


def assert_within(pipes, machines):
    for device in machines["devices"]:
        assert sum(memory_of(pipe.plan).get(device["name"], 0) for pipe in pipes) <= device["memory"]


@pytest.mark.parametrize("recover", [True, False])
def test_an_earlier_model_is_planned_again_between_its_forward_and_its_backward(cluster, whole_bytes, recover):
    pairs, plain = gan(WIDTH, sgd), gan(WIDTH, sgd)
    machines = cluster(2, kind="test", memory=int(1.5 * whole_bytes))
    options = {"stages": 1, "max_replicas": 1, "microbatch_size": 2, "recover": recover}
    with planner.parallelize(*pairs[0], machines, **options) as first:
        duel(pairs, [1], WIDTH)
        [taken] = first.plan.devices
        pairs[1][1].zero_grad()
        with planner.parallelize(*pairs[1], machines, pin={0: taken}, **options) as second:
            duel(pairs, [2, 3], WIDTH)
            assert second.plan.devices == (taken,) != first.plan.devices
            assert_within([first, second], machines)
    duel(plain, [1, 2, 3], WIDTH)
    assert_same_pairs(pairs, plain)


def test_a_killed_worker_is_survived_by_all_in_the_memory_that_is_left(cluster, workers, whole_bytes):
    """The critic recovers first, and spreads over both survivors. The generator then needs one of them whole."""
    pairs, plain = gan(WIDTH, sgd), gan(WIDTH, sgd)
    machines = cluster(kind="test", memory=int(1.28 * whole_bytes))
    machines["devices"][2]["memory"] = 4 * whole_bytes
    options = {"max_replicas": 1, "microbatch_size": 2, "timeout": 2}
    with (
        planner.parallelize(*pairs[0], machines, stages=1, pin={0: "w2"}, **options) as first,
        planner.parallelize(*pairs[1], machines, stages=3, **options) as second,
    ):
        duel(pairs, [1], WIDTH)
        with pytest.warns(PlannerWarning, match="w2.*No work was lost"):
            duel(pairs, [2], WIDTH, between=workers[2].kill)
        duel(pairs, [3], WIDTH)
        assert sorted(first.plan.devices + second.plan.devices) == ["w0", "w1"]
        assert_within([first, second], machines)
    duel(plain, [1, 2, 3], WIDTH)
    assert_same_pairs(pairs, plain)


def test_a_teacher_is_planned_for_inference_and_a_third_model_is_told_who_holds_what(cluster, whole_bytes):
    def distil(student, optimizer, teacher):
        optimizer.zero_grad()
        mse_loss(student(x), teacher(x).detach()).backward()
        optimizer.step()

    pair, plain, teacher = gan(WIDTH, sgd)[0], gan(WIDTH, sgd)[0], net(1, WIDTH)
    machines, third, x = cluster(1, kind="test", memory=int(1.9 * whole_bytes)), net(2, WIDTH), numbers(4, WIDTH)
    with (
        planner.parallelize(*pair, machines, microbatch_size=2) as first,
        planner.parallelize(teacher, None, machines, microbatch_size=2) as second,
        planner.parallelize(third, sgd(third.parameters()), machines, microbatch_size=2),
    ):
        distil(*pair, teacher)
        assert second.plan.profile.mode == "inference"
        assert_within([first, second], machines)
        with pytest.raises(InfeasibleError, match=r"not fit beside .*: Sequential holds \S+ \w+ on w0; Sequential"):
            third(x)
        distil(*pair, teacher)
        first.close()
        assert_same(third(x), net(2, WIDTH)(x))
    for _ in range(2):
        distil(*plain, net(1, WIDTH))
    assert_same_training(pair, plain)


def test_models_that_threads_call_at_once_draw_as_they_do_alone(cluster):
    """Their stages lie in opposite orders, so each worker waits for the other on behalf of one of them."""

    def outputs(model, found):
        with torch.no_grad():
            found += [model(x) for _ in range(8)]

    x, models = numbers(8, 4), [net(0, dropout=0.5), net(1, dropout=0.5)]
    plans = [
        hand_plan(copy.deepcopy(models[0]), (x,), cluster(2), order) for order in ([["w0"], ["w1"]], [["w1"], ["w0"]])
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(torch, "randint", lambda *_, **__: torch.tensor(7))
        alone, together = [[], []], [[], []]
        for model, plan, found in zip(models, plans, alone, strict=True):
            stack.enter_context(planner.parallelize(model, cluster=cluster(2), plan=plan))
            outputs(model, found)
        threads = [threading.Thread(target=outputs, args=each) for each in zip(models, together, strict=True)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
    assert_same(together, alone, 0)


def test_the_death_of_a_device_that_no_plan_uses_disturbs_nothing(cluster, workers):
    pairs, plain = gan(), gan()
    with planner.parallelize(*pairs[0], cluster(kind="test"), pin={0: "w0", -1: "w1"}, recover=False, **SPLIT):
        duel(pairs, [1])
        workers[2].kill()
        duel(pairs, [2, 3])
    duel(plain, [1, 2, 3])
    assert_same_pairs(pairs, plain)
