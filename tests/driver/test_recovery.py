"""Faults in the middle of training."""

import os
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import planner
from planner import PlannerWarning, WorkerError
from planner.cost.simulate import rescore
from planner.driver import journal
from planner.driver.replanning.survivors import hopeless
from planner.protocol.errors import LostError
from planner.protocol.job_messages import CommitGradients, StepOptimizer, WriteWeights
from tests.support import chaos, extras, tiny
from tests.support.device import DEVICE, EMULATED, ON_A_CARD
from tests.support.parity import adamw, assert_same, grads, hand_plan, sgd
from tests.support.plans import plan_memory
from tests.support.tiny import Custom, numbers, train, words
from tests.support.workers import Relay, until


@pytest.fixture(scope="module")
def arena(workers, cluster):
    cluster()
    return chaos.Arena(workers, timeout_s=4)


@pytest.mark.parametrize(
    ("kind", "phase"),
    [
        ("kill", "optimizer step"),
        ("freeze", "forward"),
        ("cut", "backward"),
        ("crash", "snapshot"),
        ("cut", "recovery"),
        ("outage", "backward"),
    ],
)
def test_a_fault_costs_one_warning_and_no_work(kind, phase, arena, workers, monkeypatch):
    if kind == "crash":  # The worker has this long to import torch again.
        monkeypatch.setattr(arena, "timeout_s", 60)
        monkeypatch.setattr("planner.driver.reconnecting._RETURN_S", 60)
        monkeypatch.setattr("planner.protocol.dial._RESTART_S", 20)
    outcome = arena.trial(kind, phase, seed=len(phase))
    assert ["No work was lost" in message for message in outcome.warnings] == [False] * (kind == "outage") + [True]
    assert len(outcome.devices) == (3 if kind == "crash" else 2) or phase == "recovery" or kind == "outage"


def test_a_worker_that_is_lost_while_profiling_is_planned_around(cluster, workers):
    model, plain, doomed = tiny.language(), tiny.language(), [workers[2]]
    options = {"stages": 3, "timeout": 2, "refresh": True, "progress": lambda *_: doomed and doomed.pop().kill()}
    with (
        planner.parallelize(model, optimizer := adamw(model.parameters()), cluster(kind="test"), **options),
        pytest.warns(PlannerWarning, match="w2.*No work was lost"),
    ):
        assert_same(train(model, optimizer), train(plain, adamw(plain.parameters())))


def test_a_cut_link_between_living_workers_is_planned_around(cluster, workers):
    model, plain = tiny.language(), tiny.language()
    optimizer, reference = adamw(model.parameters()), adamw(plain.parameters())
    with Relay(workers[1].port) as relay:
        machines = cluster()
        machines["devices"][1]["address"] = relay.address
        with planner.parallelize(
            model, optimizer, machines, stages=3, microbatch_size=2, timeout=4, pin={0: "w0", "blocks.1": "w1"}
        ):
            train(model, optimizer)
            relay.cut([1])
            with pytest.warns(PlannerWarning, match="w0 and w1.*No work was lost"):
                train(model, optimizer)
    train(plain, reference, [0, 1, 2] * 2)
    assert_same(model.state_dict(), plain.state_dict())


def test_out_of_memory_is_named_and_planned_around(arena, cluster):
    model, optimizer = chaos.build(arena.folder)
    with planner.parallelize(
        model, optimizer, cluster(kind="test"), microbatch_size=2, stages=2, step_on="workers"
    ) as pipe:
        with pytest.warns(PlannerWarning, match="out of memory"):
            chaos.train(model, optimizer, lambda step: step == 3 and Path(arena.folder, "out of memory").touch())
        assert any(device.memory_bytes for device in pipe.plan.cluster.devices)
    assert_same(model.state_dict(), arena.expected[0])


@pytest.mark.parametrize("reason", ["recover=False", "cannot run the model"])
def test_a_job_that_cannot_go_on_hands_over_a_checkpoint(reason, cluster, workers, monkeypatch):
    plan = hand_plan(tiny.language(width=64), words(0), cluster(2), tiny.CHAIN[:2])
    memory = int(1.1 * max(plan_memory(plan).values()))  # Less than one segment of a card's allocator.
    machines = cluster(2, device="cpu", memory=memory) | {"default_link": plan.cluster.default_link}
    plan = plan.model_copy(update={"cluster": planner.Cluster.load(machines)})
    model, plain = tiny.language(width=64), tiny.language(width=64)
    optimizer, reference = adamw(model.parameters()), adamw(plain.parameters())
    monkeypatch.setattr(journal.Journal, "due", lambda self, transfer_s: True)
    options = {"recover": reason != "recover=False", "timeout": 4, "wait_for_devices": 0}
    with planner.parallelize(model, optimizer, machines, plan=plan, **options):
        train(model, optimizer)
        workers[1].kill()
        with pytest.raises(WorkerError, match=f"(?s)w1.*{reason}.*Step 2 is saved") as caught:
            train(model, optimizer)
    train(plain, reference, [0, 1])
    assert_same(model.state_dict(), plain.state_dict())

    model = tiny.language(width=64)
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer, cluster(1)) as pipe:
        pipe.load(caught.value.checkpoint)
        assert_same(train(model, optimizer, [2, 3]), train(plain, reference, [2, 3]))


@pytest.mark.parametrize(
    ("phase", "step_on"), [("backward", "workers"), ("optimizer step", "workers"), ("optimizer step", "driver")]
)
def test_ctrl_c_leaves_whole_steps(phase, step_on, arena, cluster):
    def interrupt():
        until(Path(arena.folder, "reached").exists)
        Path(arena.folder, "reached").unlink()
        os.kill(os.getpid(), signal.SIGINT)

    def run(disturbed):
        model, optimizer = chaos.build(arena.folder)
        model.dropout.p = 0
        with planner.parallelize(model, optimizer, cluster(), plan=arena.plans[0], step_on=step_on):
            train(model, optimizer)
            if disturbed:
                Path(arena.folder, phase).touch()
                threading.Thread(target=interrupt).start()
                with pytest.raises(KeyboardInterrupt):
                    train(model, optimizer, [3])
            elif phase == "optimizer step":
                train(model, optimizer, [3])
            train(model, optimizer, [4])
        return model.state_dict()

    assert_same(run(disturbed=True), run(disturbed=False))


def test_after_running_out_of_memory_the_call_is_split_anew(cluster):
    def build():
        model = tiny.language()
        model.blocks[1].register_forward_hook(lambda module, inputs, output: extras.at_most(output, 2))
        return model

    plan = hand_plan(tiny.language(), words(0, rows=2, length=400), cluster(1), [["w0"]], microbatch_size=4)
    model, plain = build(), tiny.language()
    with (
        planner.parallelize(model, sgd(model.parameters()), cluster(1), plan=larger_batch(plan, 8)),
        pytest.warns(PlannerWarning, match="out of memory.*micro-batch size changed from 4"),
        mock.patch("planner.capture.capture._compare", return_value=1),
        mock.patch("planner.capture.functions.probe.NodeTrial.keeps_rows_apart", return_value=True),
    ):
        model(**words(0, rows=8, length=400))["loss"].backward()
        assert grads(model)
    plain(**words(0, rows=8, length=400))["loss"].backward()
    assert_same(grads(model), grads(plain))


def larger_batch(plan, rows):
    return rescore(plan.model_copy(update={"profile": plan.profile.model_copy(update={"batch_size": rows})}))


def test_a_worker_that_keeps_dying_is_left_out():
    faults = [LostError("lost", device="w1")] * 3 + [LostError("lost", device="w0")]
    assert (hopeless(faults[1:]), hopeless(faults)) == (set(), {"w1"})


@pytest.mark.skipif(ON_A_CARD and not EMULATED, reason="a bad label is a device-side assert there")
def test_what_no_replay_would_do_is_kept_and_replan_returns_to_the_users_options(cluster, workers):
    model = Custom(
        lambda m, x, y: torch.nn.functional.cross_entropy(m.c(m.b(m.norm(m.a(x)))), y), norm=torch.nn.BatchNorm1d(4)
    )
    x, y = numbers(4, 4), torch.arange(4, device=DEVICE)
    machines = cluster(kind="test")
    machines["devices"].append({"name": "off", "address": "127.0.0.1:1"})
    options = {"stages": 3, "microbatch_size": 4, "exclude": "off", "timeout": 4}
    with planner.parallelize(model, sgd(model.parameters()), machines, **options) as pipe:
        model(x, y).backward()
        with pytest.raises(WorkerError, match=r"^The worker w\d raised IndexError: Target 9 .* stage 2"):
            model(x, y + 9)
        model(x, y).backward()
        workers[0].kill()
        with pytest.warns(PlannerWarning, match="No work was lost") as caught:
            grads(model)
        model(x, y)
        assert model.norm.num_batches_tracked == 4
        assert (len(pipe.plan.stages), caught[0].filename.endswith("parity.py")) == (2, True)
        cluster()
        assert len(pipe.replan().stages) == 3


def test_snapshots_are_paced_and_the_log_is_bounded(monkeypatch, tmp_path):
    clock = [0.0]
    monkeypatch.setattr(journal.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(journal, "Checkpoint", lambda folder: folder)
    log, taken, cost_s = journal.Journal("test", replays=True), [], 2
    monkeypatch.setattr(journal.wire, "dump", lambda *given, dump=journal.wire.dump: (dump(*given), tick(0.5)))

    def tick(seconds):
        clock[0] += seconds

    def write(folder):
        clock[0] += cost_s
        taken.append(clock[0])

    log.take_snapshot(write)
    for _ in range(1000):
        tick(0.5)
        log.write(CommitGradients(1.0, []))
        log.confirm()
        if log.due(0):
            log.take_snapshot(write)
            assert log.spent_s < 0.05 * clock[0]
    assert len(taken) > 10

    cost_s = 100
    log.take_snapshot(write)
    log.confirm()
    assert [(tick(seconds), log.due(0))[1] for seconds in (599, 1)] == [False, True]

    monkeypatch.setattr(journal, "_LOG_LIMIT_BYTES", 1000)
    log.take_snapshot(write)
    log.write(WriteWeights({"w": {"weight": torch.zeros(1000)}}, {}))
    log.confirm()
    log.write(StepOptimizer({}, []))
    assert log.due(1e9)
    assert [type(entry) for entry in log.entries()] == [WriteWeights]
    log.close()
