"""Calls that wait in the queue and share a micro-batch."""

import contextlib
import math
from unittest import mock

import pytest
import torch

import planner
from planner.driver import reconnecting
from planner.driver.dispatch import Dispatcher
from planner.driver.replanning import events, replanner
from planner.profiling import profiler
from planner.solve import search
from planner.spec.profile import GraphRewrite
from tests.support import tiny
from tests.support.loops import state
from tests.support.loops.machine import replay
from tests.support.loops.merging import BETWEEN
from tests.support.loops.registry import OPERATIONS
from tests.support.parity import adamw, assert_same, compare, grads, hand_plan, merging, tight


def plan_for(model, cluster, groups=tiny.CHAIN, size=2, **fields):
    return merging(hand_plan(model, tiny.words(0, rows=1), cluster, groups, microbatch_size=size, **fields))


@contextlib.contextmanager
def microbatches():
    """Gives a list that gains the number of calls in each training micro-batch that is sent."""
    counts, forwards = [], Dispatcher.forwards

    def noting(self, run, *args, **kwargs):
        counts.extend([len(run.seeds) or 1] * (run.mode == "loss"))
        return forwards(self, run, *args, **kwargs)

    with mock.patch.object(Dispatcher, "forwards", noting):
        yield counts


def step(model, optimizer, lengths=(9,) * 5, read=(), between=lambda index: None):
    """Each call has its own number of labels, and its own weight in the sum."""
    losses = []
    for index, length in enumerate(lengths):
        losses.append(model(**tiny.words(index, rows=1, length=length))["loss"])
        (losses[-1] / (index + 1)).backward()
        if index in read:
            losses[-1].item()
        between(index)
    found = grads(model)
    optimizer.step()
    optimizer.zero_grad()
    return [loss.item() for loss in losses], found


@pytest.mark.parametrize(
    ("groups", "fields"),
    [
        (tiny.CHAIN, {"defer": 1}),
        ([["w0", "w1"], ["w2"]], {"recompute": True}),
        ([["w0"], ["w1"], ["w0"]], {"form": GraphRewrite(chunk_loss=True)}),
    ],
    ids=["deferring", "recomputing replicas", "chunked"],
)
def test_each_call_keeps_its_loss_and_the_loop_decides_which_are_merged(groups, fields, cluster):
    def loop(*pair):
        return [step(*pair), step(*pair, (9, 9, 7, 9, 9, 9, 9)), step(*pair, read=[0]), step(*pair, read=range(5))]

    plan = plan_for(tiny.language(), cluster(), groups, 3, **fields)
    with microbatches() as counts:
        compare(tiny.language(), loop, cluster(), optimizer=adamw, plan=plan)
    assert counts == [3, 2, *[2, 1, 3, 1], *[1, 3, 1], *[1] * 5]


def trained(cluster, plan, **how):
    model = tiny.language(dropout=0.3).float()
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer, cluster, plan=plan, timeout=2):
        torch.manual_seed(1)
        with mock.patch("planner.driver.journal.Journal.due", return_value=False):
            return [step(model, optimizer, read=[0]), step(model, optimizer, **how)]


def test_dropout_draws_the_same_merged_alone_and_in_a_replay(cluster, workers):
    plan = plan_for(tiny.language(dropout=0.3).float(), cluster())
    merged, alone = (trained(cluster(), plan.model_copy(update={"microbatch_size": size})) for size in (2, 1))
    assert_same(merged, alone, 1e-4)
    with microbatches() as counts, pytest.warns(planner.PlannerWarning, match="No work was lost"):
        replayed = trained(cluster(), plan, between=lambda index: index == 2 and workers[1].crash())
    assert_same(replayed, merged, 1e-4)
    assert counts[:3] == [1, 2, 2]


def test_a_replay_under_the_same_plan_merges_the_same_calls(cluster):
    model = tiny.language().float()
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer, cluster(), plan=plan_for(model, cluster())) as pipe:
        with mock.patch("planner.driver.journal.Journal.due", return_value=False), microbatches() as counts:
            step(model, optimizer, read=[0])
            before = {name: value.clone() for name, value in model.state_dict().items()}
            pipe._job.driver.disconnect(returns=True)
            after = pipe._job.driver.read(["embed.weight"], ["weight"])["embed.weight"]["weight"]
        assert counts == [1, 2, 2] * 2 and torch.equal(after, before["embed.weight"])


def test_the_error_of_a_merged_call_is_its_own(cluster):
    def forward(self, x, slope):
        return (
            self.c(self.b(self.a(x)) @ torch.linalg.cholesky(self.b.weight @ self.b.weight.T * slope)).square().mean()
        )

    def loop(model, _):
        model(tiny.numbers(1, 4), tiny.numbers(1).abs()).backward()
        with pytest.raises(torch.linalg.LinAlgError):
            (loss := model(tiny.numbers(1, 4), -tiny.numbers(1).abs())).backward()
            loss.item()
        model(tiny.numbers(1, 4, seed=1), tiny.numbers(1).abs()).backward()

    model = tiny.Custom(forward)
    plan = merging(hand_plan(model, (tiny.numbers(1, 4), tiny.numbers(1).abs()), cluster(), [["w0"], ["w1"]]))
    with microbatches() as counts:
        compare(model, loop, cluster(), plan=plan)
    assert counts[0] == 2


def test_a_large_output_of_a_merged_call_can_be_read(cluster):
    def forward(self, x):
        return {"loss": (hidden := self.chain(x)).square().mean(), "wide": hidden.repeat(1, 2**16)}

    def loop(model, optimizer):
        for seed in range(2):
            (output := model(tiny.numbers(1, 4, seed=seed)))["loss"].backward()
        optimizer.step()
        return output["wide"][:, :8].detach()

    model = tiny.Custom(forward)
    plan = merging(hand_plan(model, (tiny.numbers(1, 4),), cluster(), tiny.CHAIN))
    with microbatches() as counts:
        compare(model, loop, cluster(), plan=plan)
    assert counts[0] == 2


def test_calls_that_would_outgrow_the_memory_together_run_alone(cluster):
    plan = tight(plan_for(tiny.language(), cluster(), [["w0"]], 4))
    with microbatches() as counts:
        compare(tiny.language(), lambda *pair: [step(*pair, (n,) * 4) for n in (5, 12)], cluster(), plan=plan)
    assert counts == [4, 1, 1, 1, 1]


@pytest.fixture
def free_rows(monkeypatch):
    """Each layer takes a second, however many rows it has."""
    timing = profiler._timing

    def free_for_more_rows(kind, size, row):
        times = {name: (1.0,) * len(row) for name in ("forward_s", "backward_s")}
        return timing(kind, size, row).model_copy(update=times)

    monkeypatch.setattr(profiler, "_timing", free_for_more_rows)


def test_merged_calls_are_timed_and_chosen_once_the_loop_is_known(free_rows, cluster, monkeypatch):
    monkeypatch.setattr(replanner, "_STEPS_TO_COME", 10**9)
    with microbatches() as counts:
        pipe, _ = compare(tiny.language(), lambda *pair: [step(*pair, (9,) * 4) for _ in range(2)], cluster(1))
    assert [(each.microbatch_size, each.unfit) for each in pipe.plan.profile.timings] == [(1, ()), (2, ()), (4, ())]
    assert pipe.plan.microbatch_size == 4 and counts == [1, 1, 1, 1, 4]


def test_calls_are_merged_where_they_are_if_a_move_to_the_best_plan_does_not_pay(free_rows, cluster, monkeypatch):
    solve, plans = search.solve, []

    def unevenly_at_first(profile, machines, **options):
        plans.append(solve(profile, machines, **options | ({} if plans else {"pin": {"0": "w0", "1": "w1"}})))
        return plans[-1]

    monkeypatch.setattr(search, "solve", unevenly_at_first)
    monkeypatch.setattr(events, "_LIKELY_GAIN", math.inf)
    monkeypatch.setattr(reconnecting, "_LEAST_SETUP_S", 1e9)
    options = {"stages": 2, "stages_per_device": 1, "max_replicas": 1, "calls_per_step": 8}
    with microbatches() as counts:
        pipe, _ = compare(tiny.language(), lambda *p: [step(*p, (9,) * 8) for _ in range(2)], cluster(2), **options)
    assert [events.same_placement(each, plans[0]) for each in (plans[1], pipe.plan)] == [False, True]
    assert counts == [1] * 8 + [4, 4]


@pytest.mark.parametrize("layout", state.MERGING)
def test_merged_calls_in_one_loop(layout, cluster, workers, tmp_path):
    begin = [("start", 0, "adamw", "all", "sgd"), ("plan_for_single_rows", layout, 5), ("step", "all")]
    bursts = [[("accumulate_rows", 5, what), ("step", "all")] for what in dict.fromkeys(BETWEEN)]
    others = [("use_function", OPERATIONS["use_function"].choices[0][-1]), ("toggle_router_loss",)]
    ends = [[each, ("accumulate_rows", 3, "nothing")] for each in others]
    crash = [[("accumulate_rows_through_a_crash", 5, 1)]] * (layout == "merging")
    with microbatches() as counts:
        replay(state.Arena(cluster(), tmp_path, workers), [begin, *bursts, *crash, *ends])
    assert max(counts) == state.MERGING[layout][1]["microbatch_size"]
