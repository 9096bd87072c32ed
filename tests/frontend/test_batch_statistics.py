"""BatchNorm sees the whole batch under any plan, unless the user gave a smaller `microbatch_size`."""

import copy

import pytest
from torch import nn
from torch.nn import functional as F

import planner
from planner.frontend.scripts.emit import emit
from planner.runtime.emitted import EmittedJob
from tests.support.parity import assert_same, compare, hand_plan, sgd
from tests.support.tiny import Custom, numbers

CHAIN = [["w0"], ["w1"]]


class Functional(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


NORMS = {
    "batch": lambda: nn.BatchNorm1d(3),
    "synchronised": lambda: nn.SyncBatchNorm(3),
    "functional": Functional,
    "instance": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
}


def net(kind="batch"):
    return Custom(lambda m, x: m.c(m.norm(m.b(m.a(x).tanh())).tanh()).square().mean(), norm=NORMS[kind]())


def steps(*sizes):
    def loop(model, optimizer):
        losses = []
        for seed, rows in enumerate(sizes):
            optimizer.zero_grad()
            losses.append(model(numbers(rows, 3, 4, seed=seed)))
            losses[-1].backward()
            optimizer.step()
        return [loss.detach() for loss in losses]

    return loop


@pytest.mark.parametrize("kind", NORMS)
def test_a_stored_plans_size_is_no_consent(kind, cluster):
    model = net(kind)
    plan = hand_plan(model, (numbers(6, 3, 4),), cluster(2), CHAIN, microbatch_size=2)
    assert plan.profile.batch_statistics
    _, told = compare(model, steps(6, 11, 3), cluster(2), plan=plan)
    assert not told


def test_the_solvers_plan_holds_for_a_larger_batch_after_a_recovery_and_a_replan(cluster, workers):
    model, plain = net(), net()
    pair, other = (model, sgd(model.parameters())), (plain, sgd(plain.parameters()))
    with planner.parallelize(*pair, cluster(2, kind="test"), stages=2, timeout=4) as pipe:
        losses = steps(8, 16)(*pair)
        assert (pipe.plan.microbatch_size, pipe.plan.predicted.microbatches) == (8, 1)
        workers[1].kill()
        with pytest.warns(planner.PlannerWarning, match="No work was lost"):
            losses += steps(8, 16)(*pair)
        assert pipe.plan.options.microbatch_size is None
        cluster(2)
        pipe.replan()
        losses += steps(8, 16)(*pair)
    assert_same(losses, [loss for _ in range(3) for loss in steps(8, 16)(*other)])
    assert_same(model.state_dict(), plain.state_dict())


def test_a_batchnorm_that_begins_to_train_later_sees_the_whole_batch(cluster):
    def loop(model, optimizer):
        return [steps(6)(model.train(trains), optimizer) for trains in (False, True, False)]

    model = net().eval()
    plan = hand_plan(model, (numbers(6, 3, 4),), cluster(2), CHAIN, microbatch_size=2)
    assert not plan.profile.batch_statistics
    compare(model, loop, cluster(2), plan=plan)


def test_an_emitted_folder_takes_the_whole_batch(cluster, tmp_path):
    model = net()
    plain, batch = copy.deepcopy(model), numbers(6, 3, 4).cpu()
    plan = hand_plan(model.cpu(), (batch,), cluster(2), CHAIN, microbatch_size=2)
    emit(model, (batch,), {}, plan, tmp_path / "job", optimizer=sgd(model.parameters()))
    with EmittedJob(tmp_path / "job", cluster(2)) as job:
        assert_same(job.loss(job.example), plain.cpu()(batch))
