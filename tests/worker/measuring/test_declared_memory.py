"""A declared `memory` binds a CPU's worker that no cgroup holds. `tests/gpu` has the same for cards."""

import re
import threading
from pathlib import Path

import pytest
import torch

from planner.profiling import proof
from planner.worker.devices.limit import Ceiling, MemoryLimit
from tests.support import fat_head
from tests.support.parity import compare
from tests.support.tiny import Custom, numbers
from tests.support.workers import Worker, cluster_of

MIB = 2**20


def anonymous_bytes(pid):
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def test_a_worker_stays_within_it_in_profiling_proving_loading_and_training(key, monkeypatch):
    monkeypatch.setattr(proof, "is_foreign", lambda *_: True)
    monkeypatch.setattr("planner.frontend.guarded_graph.is_foreign", lambda *_: True)
    with Worker(key) as worker:  # What it imports for its first job is no part of any plan.
        small = Custom(lambda m, x: m.a(x))
        compare(small, lambda model, _: model(numbers(2, 4)).sum().backward(), cluster_of([worker], memory="90MiB"))
        samples, over = [anonymous_bytes(pid := worker.child.pid)], threading.Event()

        def watch():
            while not over.wait(0.002):
                samples.append(anonymous_bytes(pid))

        (watcher := threading.Thread(target=watch)).start()
        try:
            machines = cluster_of([worker], memory="90MiB")
            pipe, _ = compare(fat_head.FatHead(), fat_head.loop, machines, tolerance=1e-4)
        finally:
            over.set()
            watcher.join()
    assert pipe.plan.profile.form.chunk_loss
    # Messages on their way come on top, and weights travel 64 MiB at a time. With no `memory` it takes about 330.
    assert 50 * MIB < max(samples) - samples[0] < (90 + 64) * MIB


def test_an_operator_that_would_not_fit_is_not_run():
    x = torch.ones(2**8)
    with Ceiling(lambda: 0, 2**12):
        assert len(x.expand(2**20, -1)) == 2**20 and (x + x).sum() == 2**9
        for operator in (lambda: x[:, None] * x, lambda: torch.zeros(2**40), lambda: x.new_ones(2**40)):
            with pytest.raises(MemoryError):
                operator()


def test_the_largest_figure_of_a_workers_jobs_counts():
    limit = MemoryLimit()
    limit.declared |= {"student": 5, "teacher": 7}
    assert limit.nbytes == 7
