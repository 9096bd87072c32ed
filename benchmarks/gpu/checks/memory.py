"""A worker really runs out of memory: something else takes what its plan counted on."""

import contextlib
import re
import shutil
import time

import safetensors.torch
import torch

import planner
from benchmarks.gpu.bench import check
from benchmarks.gpu.workloads import simulated
from tests.support import tiny
from tests.support.parity import assert_same, hand_plan, sgd

ROWS, WIDTH, STRUCK = 8, 64, 3
ROOM = 0.3
"""The part of its predicted memory that the worker is left."""
SNAPSHOT_AFTER_S = 5.5
"""A pause after which a snapshot is due, so that the checkpoint holds more than the first weights."""


@contextlib.contextmanager
def ballast(bench, room_bytes):
    """Take all of the card's free memory but `room_bytes`."""
    bench.release_memory()
    held = torch.empty(max(bench.free_bytes() - room_bytes, 0), dtype=torch.uint8, device=bench.device)
    try:
        yield
    finally:
        del held
        bench.release_memory()


def build():
    model = tiny.language(width=WIDTH)
    return model, sgd(model.parameters())


def train(model, optimizer, lengths, seeds):
    for seed in seeds:
        tiny.train(model, optimizer, [seed], rows=ROWS, length=lengths[seed])


def run_out(bench, **options):
    """Train until a long batch finds no memory. Returns the error that ended the job, or None if it recovered."""
    bench.needs_memory_of_its_own()
    # The short batches leave next to nothing in the worker's allocator for the long one to reuse.
    lengths = [8] * STRUCK + [2**13 if bench.rehearsal else 2**15, 8]
    (model, optimizer), cluster, error = build(), bench.cluster(1), None
    plan = simulated(hand_plan(model, tiny.words(0, ROWS, lengths[STRUCK]), cluster, [["w0"]], microbatch_size=ROWS))
    squeeze = ballast(bench, int(ROOM * plan.predicted.memory_bytes["w0"]))
    with planner.parallelize(model, optimizer, cluster, plan=plan, **options) as pipe:
        train(model, optimizer, lengths, [0])
        time.sleep(SNAPSHOT_AFTER_S)
        train(model, optimizer, lengths, range(1, STRUCK))
        try:
            with squeeze:
                train(model, optimizer, lengths, range(STRUCK, len(lengths)))
            bench.report({"outcome": f"recovered, with micro-batches of {pipe.plan.microbatch_size} rows"})
        except planner.WorkerError as raised:
            error = raised

    told = [*bench.take_recoveries(), *([str(error)] if error else [])]
    assert told and all("out of memory" in text for text in told), f"the user was told {told}"
    steps = len(lengths)
    if error is not None:
        print(f"The job ended with: {error}")
        saved = re.search(r"Step (\d+) is saved", str(error))
        assert error.checkpoint and saved, f"the error names no checkpoint: {error}"
        steps = int(saved[1])
        bench.report({"outcome": f"WorkerError, with a checkpoint of step {steps}"})
    plain, plain_optimizer = build()
    train(plain, plain_optimizer, lengths, range(steps))
    assert_same(model.state_dict(), plain.state_dict())
    if error is not None:
        assert_same(safetensors.torch.load_file(error.checkpoint / "model.safetensors"), dict(plain.state_dict()))
        shutil.rmtree(error.checkpoint)
    return error


@check(deadline_s=60)
def out_of_memory(bench):
    run_out(bench)


@check(deadline_s=45)
def out_of_memory_without_recovery(bench):
    assert run_out(bench, recover=False) is not None, "the job went on"
