"""What the emulated cards lack: workers whose stand-in GPUs copy late and fail in CUDA's words."""

import sys
from pathlib import Path

import pytest
import torch

import planner
from planner.capture.indices import IndexCheck
from planner.driver import failures
from planner.protocol.errors import LostError
from tests.support import tiny
from tests.support.parity import adamw, assert_same, compare, hand_plan
from tests.support.toy_job import Toy
from tests.support.workers import ROOT, Worker, cluster_of, revive

DIRECT = {"default_link": {"transport": "torch.distributed"}}
TWO = [["w0"], ["w1"]]
JETSON = (
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/opt/pytorch/pytorch/c10/cuda/CUDACachingAllocator.cpp":995, '
    "please report a bug to PyTorch."
)


@pytest.fixture(scope="module")
def started(key, tmp_path_factory):
    path = f"{ROOT / 'tests/support/late_device'}:{ROOT}"
    folders = [tmp_path_factory.mktemp("late") for _ in range(3)]
    workers = [Worker(key, env={"PYTHONPATH": path, "LATE_DEVICE": str(folder)}) for folder in folders]
    try:
        revive(workers)
        yield workers
    finally:
        for worker in workers:
            worker.kill()


@pytest.fixture
def late(started):
    return cluster_of(started) | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}


def file_of(worker, name):
    return Path(worker.env["LATE_DEVICE"]) / name


def take(worker, name):
    file_of(worker, name).touch()
    lines = file_of(worker, name).read_text().splitlines()
    file_of(worker, name).unlink()
    return lines


@pytest.mark.parametrize("loop", [tiny.train, tiny.outputs_loop])
@pytest.mark.parametrize(
    ("groups", "fields"), [(tiny.CHAIN, {}), (tiny.CHAIN, {"recompute": True}), ([["w0", "w1"], ["w2"]], {"defer": 1})]
)
def test_training_waits_for_every_copy(loop, groups, fields, late):
    compare(tiny.language(), loop, late, plan=tiny.language_plan(late, groups, **fields))


def test_the_gradients_of_inputs_arrive(late):
    model = tiny.Custom(lambda m, x: m.chain(x).square().sum())

    def loop(model, optimizer):
        model(x := tiny.numbers(6, 4).requires_grad_()).backward()
        return x.grad

    compare(model, loop, late, plan=hand_plan(model, (tiny.numbers(6, 4),), late, tiny.CHAIN))


@pytest.mark.parametrize(("microbatch_size", "compress"), [(6, None), (1, None), (1, "int8")])
def test_the_host_never_waits_in_a_micro_batch_and_seldom_in_a_step(microbatch_size, compress, late, started):
    model = tiny.language(width=64)
    plan = hand_plan(model, tiny.words(0), late, tiny.CHAIN, microbatch_size=microbatch_size)
    stages = [stage.model_copy(update={"compress": compress}) for stage in plan.stages[:-1]]
    optimizer = adamw(model.parameters())
    with planner.parallelize(
        model, optimizer, late, plan=plan.model_copy(update={"stages": (*stages, plan.stages[-1])})
    ) as pipe:
        pipe._job.driver.journal.due = lambda _: False
        tiny.train(model, optimizer, range(1))
        for worker in started:
            take(worker, "waits")
        model(**tiny.words(0))["loss"].backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()
        optimizer.step()
        assert len([event for event in pipe.timeline().events if event.kind == "forward"]) == 18 // microbatch_size
        waits = [take(worker, "waits") for worker in started]
    # The sums, the norms and the report. The last stage also sees that each result has arrived.
    assert waits[:2] == [["between them"] * 3] * 2
    assert set(waits[2]) == {"between them"} and len(waits[2]) == 3 + 6 // microbatch_size


def test_nccl_is_driven_by_one_thread_one_transfer_at_a_time(late, started, open_session):
    session, names = open_session(late | DIRECT), ["w0", "w1", "w2"]
    assert {line.split()[1] for worker in started for line in take(worker, "moves")} == {"1"}
    values = [torch.full((size,), float(index)) for index, size in enumerate([2**21, 3, 2**15, 2**20, 1, 2**16])]
    pairs = [(one, other) for one in names for other in names if one != other]
    for value in values:
        for one, other in pairs:
            session.post(one, Toy("send", (other, "x", value)))
    for one, other in pairs:
        assert_same([session.gather({other: Toy("receive", (one, "x"))})[other] for _ in values], values)
    assert {line for worker in started for line in take(worker, "moves")} == {"planner-direct-turns 1"}


class OfAGpu(LostError):
    """The stand-in tells the driver that it is a CPU, whose new process is not waited for so long."""

    restarts = property(lambda _: True, lambda *_: None)


@pytest.mark.parametrize("aborts", [False, True], ids=["reported", "fatal at once"])
def test_a_label_out_of_range_is_named_and_no_work_is_lost(aborts, late, started, monkeypatch, request):
    if aborts:
        file_of(started[1], "aborts").touch()
        request.addfinalizer(file_of(started[1], "aborts").unlink)
        monkeypatch.setattr(failures, "LostError", OfAGpu)

    def loop(model, optimizer):
        losses, bad = tiny.train(model, optimizer), tiny.words(9)
        bad["labels"][4, 2] = tiny.VOCAB + 3
        with pytest.raises((IndexError, planner.WorkerError), match="14 is out of") as caught:
            model(**bad)["loss"].item()
        errors.append(str(caught.value).splitlines()[0])
        return losses + tiny.train(model, optimizer, range(3, 5))

    def only_after_an_assert(*arguments, plain=IndexCheck.run):
        return plain(*arguments) if sys.exc_info()[0] else None

    monkeypatch.setattr(IndexCheck, "run", only_after_an_assert)  # As for a call that writes to a buffer.
    errors, before, plan = [], started[1].child.pid, tiny.language_plan(late, TWO)
    pipe, _ = compare(tiny.language(), loop, late, plan=plan, optimizer=adamw, overlap=False)
    assert "tiny.py" in errors[1] and "takes 0 to 10. The worker w1 met a device-side assert" in errors[1]
    assert pipe.plan.devices == ("w0", "w1") and started[1].child.pid != before


def test_another_model_on_the_worker_is_not_blamed_for_a_label_out_of_range(late, monkeypatch):
    monkeypatch.setattr(IndexCheck, "run", lambda *_: None)
    guilty, other, bad = tiny.language(), tiny.language(), tiny.words(9)
    bad["labels"][4, 2] = tiny.VOCAB + 3
    expected, plan = other(**tiny.words(0)), tiny.language_plan(late, [["w2"]])
    with planner.parallelize(guilty, None, late, plan=plan), planner.parallelize(other, None, late, plan=plan):
        other(**tiny.words(0))["loss"].item()
        guilty(**tiny.words(0))["loss"].item()
        with pytest.raises(planner.WorkerError, match="device-side assert"):
            guilty(**bad)
        assert_same(guilty(**tiny.words(0)), expected)
        with pytest.warns(planner.PlannerWarning, match="another model's call.*No work was lost"):
            assert_same(other(**tiny.words(0)), expected)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (f"once {JETSON}", "w0 ran out of memory"),
        ("sticky CUDA error: an illegal memory access was encountered", "illegal memory access"),
        ("hang", "a kernel hangs"),
    ],
    ids=["a Jetson's lack of memory", "a broken context", "a hung kernel"],
)
def test_training_outlives(fault, told, late, started):
    def loop(model, optimizer):
        losses = tiny.train(model, optimizer)
        if "forward" in vars(model):
            file_of(started[0], "fault").write_text(fault)
        return losses + tiny.train(model, optimizer, range(3, 5))

    plan = tiny.language_plan(late, TWO)
    plan = plan.model_copy(update={"predicted": plan.predicted.model_copy(update={"memory_bytes": {"w0": 2**30}})})
    _, notes = compare(tiny.language(), loop, late, plan=plan, timeout=4 if fault == "hang" else 20)
    assert any(told in note and "No work was lost" in note for note in notes), notes
