"""BatchNorm sees the whole batch under any plan, unless the user gave a smaller `microbatch_size`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import planner
from planner.driver.dispatch import Dispatcher
from planner.runtime.emit import emit
from planner.runtime.emitted import EmittedJob
from tests.support.device import DEVICE, ON_A_CARD
from tests.support.parity import assert_same, compare, hand_plan, sgd, tight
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


def test_a_batch_that_outgrows_the_plan_stays_whole(cluster):
    model = net()
    plan = tight(hand_plan(model, (numbers(6, 3, 4),), cluster(2), CHAIN, microbatch_size=6), 3)
    pipe, told = compare(model, steps(6, 200, 300), cluster(2), plan=plan)
    assert "planned again" in told[0] and pipe.plan.options.microbatch_size is None


def test_a_plan_that_knew_of_no_batchnorm_runs_it_on_one_replica(cluster):
    def loop(model, optimizer):
        first = steps(6)(model, optimizer)
        model.function = lambda m, x: m.c(m.norm(m.b(m.a(x)))).square().mean()
        return first, steps(6, 5)(model, optimizer), steps(6)(model.eval(), optimizer)

    model = Custom(lambda m, x: m.chain(x).square().mean(), norm=nn.BatchNorm1d(3, affine=False))
    compare(model, loop, cluster(2), plan=hand_plan(model, (numbers(6, 3, 4),), cluster(2), [["w0", "w1"]]))


def test_an_emitted_folder_takes_the_whole_batch(cluster, tmp_path):
    model = net()
    plain, batch = copy.deepcopy(model), numbers(6, 3, 4).cpu()
    plan = hand_plan(model.cpu(), (batch,), cluster(2), CHAIN, microbatch_size=2)
    emit(model, (batch,), {}, plan, tmp_path / "job", optimizer=sgd(model.parameters()))
    with EmittedJob(tmp_path / "job", cluster(2)) as job:
        assert_same(job.loss(job.example), plain.cpu()(batch))


def replicated(model, cluster, groups=(("w0", "w1", "w2"),), **fields):
    plan = hand_plan(model, (numbers(6, 3, 4),), cluster, groups, microbatch_size=6 // len(groups[0]), **fields)
    assert plan.row_shares == len(groups[0])
    return plan


@pytest.mark.parametrize("fields", [{}, {"recompute": True, "defer": 1}, {"recompute": True, "recomputed_layers": 2}])
def test_replicas_sum_the_statistics(fields, cluster, monkeypatch):
    def noting(dispatcher, run, program, **how):
        shares.append(run.microbatches * how.get("summing", 0))
        return forwards(dispatcher, run, program, **how)

    shares, forwards = [], Dispatcher.forwards
    monkeypatch.setattr(Dispatcher, "forwards", noting)
    model = net()
    # Four rows leave one replica out, and one row is a capture that cannot be split.
    _, told = compare(model, steps(6, 4, 11, 1, 6), cluster(), plan=replicated(model, cluster(), **fields))
    assert (shares, told) == ([3, 2, 3, 0, 3], [])


@pytest.mark.parametrize("low", [False, True], ids=["float32", "bf16"])
def test_the_solver_puts_a_cnn_on_replicas(low, cluster):
    def loop(model, optimizer):
        for seed in range(2 if low else 7):  # The plan is corrected after five steps.
            optimizer.zero_grad()
            images = (3 + numbers(8, 3, 6, 6, seed=seed)).float().contiguous(memory_format=torch.channels_last)
            with torch.autocast(images.device.type, torch.bfloat16, enabled=low):
                model(images).float().sin().mean().backward()
            optimizer.step()

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)
    options = {"stages": 1, "use_all_devices": True, "tolerance": 5e-3 if low else 1e-5}
    pipe, told = compare(nn.Sequential(*layers).to(DEVICE), loop, cluster(2, kind="test"), **options)
    assert (pipe.plan.row_shares, told) == (2, [])


def test_replicas_give_outputs_and_the_gradients_of_inputs(cluster):
    def loop(model, optimizer):
        inputs = [numbers(7, 3, 4, seed=seed).requires_grad_() for seed in range(2)]
        outputs = [model(x) for x in inputs]
        (outputs[0] * outputs[1].flip(0)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            later = [model.train(trains)(inputs[0]) for trains in (True, False)]
        return [output.detach() for output in outputs], [x.grad for x in inputs], later

    norms = {"norm": nn.BatchNorm1d(3, momentum=0.3), "bare": nn.BatchNorm1d(3, affine=False)}
    model = Custom(lambda m, x: m.c(m.norm(m.a(m.norm(x))).tanh() + m.bare(m.b(x))), **norms)
    compare(model, loop, cluster(), plan=replicated(model, cluster()))


@pytest.mark.skipif(ON_A_CARD, reason="a bad label is a device-side assert there")
def test_an_error_on_one_replica_leaves_the_statistics_of_plain_pytorch(cluster):
    def loop(model, optimizer):
        model(numbers(6, 4), labels).backward()
        with pytest.raises((IndexError, planner.WorkerError), match="9"):
            model(numbers(6, 4, seed=1), labels.index_fill(0, torch.tensor(5), 9)).backward()
        model(numbers(6, 4, seed=2), labels).backward()

    labels = torch.arange(6) % 4
    model = Custom(lambda m, x, y: F.cross_entropy(m.c(m.norm(m.a(x))), y), norm=nn.BatchNorm1d(4))
    plan = hand_plan(model, (numbers(6, 4), labels), cluster(), [["w0", "w1", "w2"]])
    compare(model, loop, cluster(), plan=plan)


def test_calls_of_replicas_are_replayed_on_fewer(cluster, workers):
    def loop(model, optimizer):
        first = steps(6, 7)(model, optimizer)
        if model is piped:
            workers[2].kill()
        return first, steps(6, 7)(model, optimizer)

    piped, machines = net(), cluster(kind="any") | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}
    pipe, told = compare(piped, loop, machines, plan=replicated(piped, machines), timeout=4)
    assert "w2" not in pipe.plan.devices and "No work was lost" in told[0]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.dropout(m.norm(m.a(x))),
        lambda m, x: m.norm(m.a(x)) + m.norm(m.b.weight[:3, None].transpose(0, 1)),
        lambda m, x: m.norm(m.a(x)) * m.calls.add_(1),
    ],
    ids=["random", "over no rows", "another buffer"],
)
def test_what_replicas_would_change_is_not_offered_to_them(forward, cluster):
    model = Custom(forward, norm=nn.BatchNorm1d(3))
    model.register_buffer("calls", numbers(1))
    assert hand_plan(model, (numbers(6, 3, 4),), cluster(2), CHAIN).profile.batch_statistics == "whole"


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()

    def forward(self, x, labels=None):
        return self.layers(x) if labels is None else nn.functional.cross_entropy(self.layers(x), labels)


def test_a_bad_label_in_a_call_that_is_being_captured_leaves_the_statistics_of_plain_pytorch(cluster):
    x, labels = torch.randn(6, 3, dtype=torch.float64), torch.arange(6) % 3

    def loop(model, _):
        for row in (0, 5):
            with pytest.raises(IndexError):
                model(x, labels.index_fill(0, torch.tensor(row), 7))
        model(x, labels).backward()
        assert model.layers[1].num_batches_tracked == 3

    model = Classifier()
    compare(model, loop, cluster(2), plan=hand_plan(model, (x, labels), cluster(2), [["w0"], ["w1"]]))


def test_a_replica_that_ran_a_call_alone_keeps_its_saved_statistics_for_the_backward(cluster):
    x, model = torch.randn(6, 3, dtype=torch.float64), Classifier()
    plan = hand_plan(model, (x, torch.arange(6) % 3), cluster(2), [["w0", "w1"]])
    compare(model, lambda model, _: [model(x + i).sin().sum().backward() for i in range(3)], cluster(2), plan=plan)
