"""A worker's process is lost, and no work is. In float64, so that the result must match plain PyTorch to 1e-9."""

import time
from unittest import mock

import psutil

import planner
from benchmarks.gpu.bench import check
from benchmarks.gpu.comparison import assert_ran_on_all
from planner.capture.indices import IndexCheck
from tests.support import tiny
from tests.support.parity import adamw, assert_same, assert_same_training, hand_plan

STEPS, STRUCK = 6, 3


def build(bench):
    model = tiny.language().to(bench.device)
    return model, adamw(model.parameters())


def words(bench, seed):
    return {name: value.to(bench.device) for name, value in tiny.words(seed).items()}


def step(model, optimizer, batch, before_step=lambda: None):
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    loss.backward()
    before_step()
    optimizer.step()
    return loss.item()


def pipeline(bench, model, optimizer, **options):
    """Two stages. The driver itself starts the last, and so waits for its successor however slowly that starts."""
    cluster = bench.cluster()
    del cluster["devices"][1]["address"]
    cluster["devices"][1]["threads"] = 1
    plan = hand_plan(model, words(bench, 0), cluster, [["w0"], ["w1"]])
    return planner.parallelize(model, optimizer, cluster, plan=plan, **options)


def kill_local_worker():
    [worker] = [child for child in psutil.Process().children() if "planner-worker" in child.cmdline()]
    worker.kill()


@check(deadline_s=75)
def killed_worker(bench):
    pair, plain = build(bench), build(bench)
    expected = [step(*plain, words(bench, seed)) for seed in range(STEPS)]
    with pipeline(bench, *pair) as pipe:
        losses = [step(*pair, words(bench, seed)) for seed in range(STRUCK)]
        began_s = time.perf_counter()
        losses.append(step(*pair, words(bench, STRUCK), before_step=kill_local_worker))
        losses += [step(*pair, words(bench, seed)) for seed in range(STRUCK + 1, STEPS)]
        bench.report({"seconds lost": time.perf_counter() - began_s})
        assert_ran_on_all(pipe)
    recoveries = bench.take_recoveries()
    assert len(recoveries) == 1 and "w1" in recoveries[0], f"the user was told {recoveries}"
    assert_same(losses, expected)
    assert_same_training(pair, plain)


@check(deadline_s=75)
def device_side_assert(bench):
    pair, plain = build(bench), build(bench)
    expected = [step(*plain, words(bench, seed)) for seed in range(STEPS) if seed != STRUCK]
    losses, errors = [], {}
    # The driver would find the label before any kernel does.
    with pipeline(bench, *pair, overlap=False) as pipe, mock.patch.object(IndexCheck, "run"):
        for seed in range(STEPS):
            batch = words(bench, seed)
            if seed == STRUCK:
                batch["labels"][-1, -1] = tiny.VOCAB + 5
                began_s = time.perf_counter()
            try:
                losses.append(step(*pair, batch))
            except planner.WorkerError as error:
                print(f"Batch {seed} raised: {error}")
                errors[seed] = error
        assert list(errors) == [STRUCK], f"batch {STRUCK} had the bad label, and {list(errors)} raised"
        bench.report({"seconds lost": time.perf_counter() - began_s})
        assert_ran_on_all(pipe)
    error, cause = errors[STRUCK], "out of bounds" if bench.rehearsal else "device-side assert"
    assert error.device == "w1" and cause in str(error), f"the error does not name w1 and {cause!r}: {error}"
    assert error.checkpoint is None, f"the job ended: {error}"
    bench.take_recoveries()
    assert_same(losses, expected)
    assert_same_training(pair, plain)
