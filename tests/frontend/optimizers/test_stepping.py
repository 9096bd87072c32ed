"""Where a step runs, that it runs once, and that it is all or nothing."""

import contextlib
import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import planner
from planner import ConfigError, WorkerError
from planner.driver.session import Session
from tests.support import optimizers, tiny
from tests.support.loops.operations import no_space
from tests.support.parity import adamw, assert_same, compare, hand_plan, sgd
from tests.support.tiny import CHAIN, train, words

pytestmark = pytest.mark.usefixtures("workers")


def used(make):
    """Leaves out the parameter that never has a gradient."""
    return lambda parameters: make([p for p in parameters if p.shape != (2,)])


@pytest.mark.parametrize("cls", [optimizers.GlobalNorm, optimizers.Decaying, optimizers.Counting, optimizers.Aliasing])
def test_an_unknown_optimizer_steps_on_the_driver_and_that_is_told_once(cls, same):
    def loop(model, optimizer):
        model.blocks[1].bias.requires_grad_(cls is optimizers.Aliasing)
        return train(model, optimizer, range(4)), optimizer.state_dict()["param_groups"]

    pipe, told = same(loop, optimizer=used(cls))
    assert [f"{cls.__name__} steps on the driver" in message and "KiB" in message for message in told] == [True]
    assert pipe.timeline().step_s > 0


def test_an_optimizer_of_the_script_gets_real_tensors(same):
    class Local(optimizers.Plain):
        def step(self):
            for parameter in optimizers.parameters_of(self):
                assert (type(parameter), type(parameter.grad)) == (nn.Parameter, torch.Tensor)
                parameter.detach().numpy()[:] -= 0.1 * parameter.grad.numpy()

    same(train, optimizer=used(Local))


def test_lbfgs_calls_its_closure_as_often_as_it_likes(same):
    def loop(model, optimizer):
        losses = []

        def closure():
            optimizer.zero_grad()
            losses.append(model(**words(0))["loss"])
            losses[-1].backward()
            return losses[-1]

        for _ in range(2):
            optimizer.step(closure)
        return [loss.item() for loss in losses]

    same(loop, optimizer=partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe"), tolerance=1e-8)


def test_prodigy_finds_its_step_size(same):
    from prodigyopt import Prodigy

    def loop(model, optimizer):
        losses = train(model, optimizer, [0] * 40)
        assert optimizer.param_groups[0]["d"] > 1e-3
        return losses, optimizer.param_groups[0]["d"]

    same(loop, optimizer=Prodigy, tolerance=1e-7)  # Its sums are scaled by the step size over 1e-6, rounding included.


@pytest.mark.parametrize("step_on", [None, "driver"])
def test_a_schedule_free_optimizer_switches_between_train_and_eval(step_on, same):
    from schedulefree import AdamWScheduleFree

    def loop(model, optimizer):
        seen = []
        for start in range(0, 40, 10):
            optimizer.train()
            seen += train(model, optimizer, range(start, start + 10))
            optimizer.eval()
            with torch.no_grad():
                seen.append(model(**words(99))["loss"].item())
        return seen

    _, told = same(loop, optimizer=partial(AdamWScheduleFree, lr=0.01, warmup_steps=5), step_on=step_on)
    assert len(told) == (step_on is None)


def test_muon_beside_a_fused_adamw(cluster, chain_plan):
    def run(model, wrap):
        matrices = [block.weight for block in model.blocks]
        others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
        both = [torch.optim.Muon(matrices, lr=0.01), adamw(others, fused=True)]
        with wrap(model, both):
            for seed in range(40):
                model.zero_grad()
                model(**words(seed))["loss"].backward()
                for optimizer in both:
                    optimizer.step()
        return model.state_dict(), [optimizer.state_dict()["state"] for optimizer in both]

    piped = run(tiny.language(), partial(planner.parallelize, cluster=cluster(), plan=chain_plan))
    assert_same(piped, run(tiny.language(), lambda *_: contextlib.nullcontext()))


@pytest.mark.parametrize("cls", [optimizers.Counting, optimizers.Decaying])
def test_step_on_workers_brings_back_what_the_step_counts(cls, same):
    def loop(model, optimizer):
        return train(model, optimizer), optimizer.state_dict()["param_groups"], vars(optimizer).get("count")

    pipe, told = same(loop, optimizer=cls, step_on="workers", on_driver="unused")
    assert not told
    assert "optimizer" in {event.kind for event in pipe.timeline().events}


def test_step_on_workers_refuses_what_it_can_see_to_be_wrong(cluster, chain_plan):
    model = tiny.language()
    for cls, message in [
        (torch.optim.LBFGS, "all parameters"),
        (type("Own", (optimizers.Plain,), {}), "cannot import"),
    ]:
        with pytest.raises(ConfigError, match=message):
            planner.parallelize(model, cls(model.parameters()), step_on="workers")
    optimizer = used(optimizers.GlobalNorm)(model.parameters())
    with (
        planner.parallelize(model, optimizer, cluster(), plan=chain_plan, step_on="workers"),
        pytest.raises(ConfigError, match="`norm` of GlobalNorm comes out differently"),
    ):
        train(model, optimizer)
    assert_same(model.state_dict(), tiny.language().state_dict(), 0)


@pytest.mark.parametrize("options", [{}, {"step_on": "workers"}, {"step_on": "workers", "recover": False}])
def test_a_step_that_raises_in_one_place_is_taken_nowhere(options, same):
    def loop(model, optimizer):
        for seed in range(3):
            optimizer.zero_grad()
            model(**words(seed))["loss"].backward()
            model.unused.grad = torch.ones_like(model.unused)  # It steps on the driver, before the workers do.
            if seed == 1:
                model.blocks[1].weight.grad.mul_(float("inf"))
            with pytest.raises((FloatingPointError, WorkerError)) if seed == 1 else contextlib.nullcontext():
                optimizer.step()

    same(loop, optimizer=partial(optimizers.Guarded, lr=0.1, momentum=0.5), on_driver="unused", **options)


def test_a_step_that_raises_halfway_on_the_driver_leaves_what_pytorch_leaves(same):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        with pytest.raises(FloatingPointError):
            train(model, optimizer, [1])
        return train(model, optimizer)

    same(loop, optimizer=optimizers.Halfway, on_driver="unused")


@pytest.mark.parametrize("step_on", ["workers", "driver"])
def test_a_full_disk_loses_nothing(step_on, cluster, chain_plan):
    model, plain = tiny.language(), tiny.language()
    optimizer, reference = adamw(model.parameters()), adamw(plain.parameters())

    pipe = planner.parallelize(model, optimizer, cluster(), plan=chain_plan, step_on=step_on)
    train(model, optimizer, [0])
    with no_space(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Step . is not saved")
        train(model, optimizer, [1])
        pipe._job.driver.disconnect(returns=True)  # So the step is replayed, from memory.
        optimizer.zero_grad()
        pipe.close()
    train(plain, reference, [0, 1])
    assert_same((model.state_dict(), optimizer.state_dict()), (plain.state_dict(), reference.state_dict()))
    assert model.embed.weight.grad is None


def test_the_users_hooks_see_each_step_once_and_from_outside(same):
    def loop(model, optimizer):
        seen = []
        train(model, optimizer, [0])
        optimizer.register_step_pre_hook(lambda *_: model.head.weight.grad.mul_(2) is None or None)
        optimizer.register_step_post_hook(lambda *_: seen.append(copy.deepcopy(model.state_dict())))
        train(model, optimizer)
        return seen

    same(loop)
    same(loop, step_on="driver")


@pytest.mark.parametrize("given", [True, False])
def test_an_ordinary_step_takes_two_round_trips(given, cluster, chain_plan, monkeypatch):
    model, trips = tiny.language(), []
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer if given else None, cluster(), plan=chain_plan):
        train(model, optimizer)
        monkeypatch.setattr("planner.driver.journal.Journal.due", lambda *_: False)
        monkeypatch.setattr(Session, "wait", lambda *a, wait=Session.wait: trips.append(1) or wait(*a))
        train(model, optimizer)
        assert len(trips) == 2 * 3


def test_a_failed_call_leaves_buffers_as_pytorch_does(cluster):
    def forward(m, x, y):
        m.before.add_(1)
        loss = nn.functional.cross_entropy(m.b(m.a(x)), y, reduction="none")
        m.beside.add_(1)
        loss = m.c(loss[:, None].expand(-1, 4)).mean()
        m.after.add_(1)
        return loss

    def loop(model, optimizer):
        model(x, y).backward()
        with pytest.raises((IndexError, WorkerError)):
            model(x, torch.tensor([0, 1, 2, 3, 0, 9]))

    model = tiny.Custom(forward, **{name: nn.Buffer(torch.zeros(())) for name in ("before", "beside", "after")})
    x, y = tiny.numbers(6, 4), torch.tensor([0, 1, 2, 3, 0, 1])
    compare(model, loop, cluster(), optimizer=sgd, plan=hand_plan(model, (x, y), cluster(), CHAIN))
    assert [model.before, model.beside, model.after] == [2, 1, 1]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_steps_twice(same):
    same(train, optimizer=lambda parameters: adamw([*(every := list(parameters)), every[1]]))


def test_one_optimizer_over_two_pipelines_steps_once(cluster):
    def run(wrap):
        first, second = (tiny.Custom(lambda m, x: m.chain(x)) for _ in range(2))
        optimizer = adamw([*first.parameters(), *second.parameters()])
        with wrap(first, optimizer, 0), wrap(second, None, 1):
            for _ in range(3):
                optimizer.zero_grad()
                second(first(x)).square().mean().backward()
                optimizer.step()
        return first.state_dict(), second.state_dict(), optimizer.state_dict()

    def on_a_worker(model, optimizer, index):
        own = cluster() | {"devices": cluster()["devices"][index : index + 1]}
        return planner.parallelize(model, optimizer, own, plan=hand_plan(model, (x,), own, [[f"w{index}"]]))

    x = tiny.numbers(4, 4)
    with pytest.warns(planner.PlannerWarning, match="several pipelines"):
        assert_same(run(on_a_worker), run(lambda *_: contextlib.nullcontext()))


def test_a_step_on_other_parameters_may_come_before_a_backward(same):
    def loop(model, optimizer):
        loss, model.unused.grad = model(**words(0))["loss"], torch.ones_like(model.unused)
        sgd([model.unused]).step()
        loss.backward()

    same(loop, on_driver="unused")
