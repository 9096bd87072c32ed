"""What chunking, splitting and the journal cost or gain. Each function prints a line.

python -m benchmarks.large.levers FUNCTION [CLUSTER]
"""

import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn

import planner
from benchmarks.speed import workloads
from examples.gpt.model import Block

LOCAL = {"devices": [{"name": "cpu", "threads": 1, "count": 2}]}


def gpt(blocks, width, words):
    torch.manual_seed(0)
    units = [nn.Embedding(words, width), *(Block(width) for _ in range(blocks)), nn.Linear(width, words, bias=False)]
    return workloads.WithLoss(units)


def _stepper(stack, model, calls, cluster, **options):
    """A pipeline, and a function that takes a step on it and gives its seconds."""
    optimizer = workloads.adamw(model.parameters())
    pipe = stack.enter_context(planner.parallelize(model, optimizer, cluster, **options))

    def step():
        began_s = time.perf_counter()
        for call in calls:
            model(*call).backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.timeline()  # It waits for the workers.
        return time.perf_counter() - began_s

    return pipe, step


def _peak_bytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def chunking():
    """2,048 tokens and 128,000 words. The last stage's peak is how far its process grows beyond its idle size."""
    call = torch.randint(128_000, (2, 1, 2048))
    for trained in ("frozen", "trained"):
        steps, peaks = {}, {}
        with contextlib.ExitStack() as stack:
            for chunks in (True, False):
                model = gpt(2, 256, 128_000)
                model.units[0].requires_grad_(False)
                model.units[-1].requires_grad_(trained == "trained")
                first, last = (f"{name}-{chunks}" for name in ("first", "last"))
                cluster = {"devices": [{"name": name, "threads": 1} for name in (first, last)]}
                known = set(psutil.Process().children())
                options = {
                    "stages": 2,
                    "pin": {"units.3": last},
                    "chunk_loss": chunks,
                    "split": False,
                    "recover": False,
                }
                _, steps[chunks] = _stepper(stack, model, [call], cluster, max_replicas=1, **options)
                steps[chunks]()
                workers = set(psutil.Process().children()) - known
                for worker in workers:
                    Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
                steps[chunks]()
                peaks[chunks] = max(map(_peak_bytes, workers))
            turns = [[step() for step in steps.values()] for _ in range(2)]
        chunked_s, whole_s = map(statistics.mean, zip(*turns, strict=True))
        memory = f"{peaks[True] >> 20} MiB against {peaks[False] >> 20}, {peaks[True] / peaks[False]:.2f}x"
        times = f"{chunked_s:.1f} s against {whole_s:.1f}, {chunked_s / whole_s:.2f}x"
        print(f"Chunking a {trained} head: a peak of {memory}; {times}.")


def splitting(cluster):
    """16 calls of one row. The two plans take steps in turn."""
    calls, pipes, steps = torch.randint(17_000, (16, 2, 1, 128)), {}, {}
    with contextlib.ExitStack() as stack:
        for split in (False, None):
            model = gpt(6, 256, 17_000)
            pipes[split], steps[split] = _stepper(
                stack, model, calls, cluster, split=split, calls_per_step=len(calls), recover=False
            )
            for _ in range(3):
                steps[split]()
            print(pipes[split], file=sys.stderr)
        turns = [[step() for step in steps.values()] for _ in range(5)]
        timing = pipes[False].plan.profile.timings[0]
        head = (timing.forward_s[-1] + timing.backward_s[-1]) / (sum(timing.forward_s) + sum(timing.backward_s))
        shards = json.dumps({key: len(bounds) - 1 for key, bounds in pipes[None].plan.profile.form.split.items()})
    whole_s, split_s = map(statistics.median, zip(*turns, strict=True))
    times = f"{whole_s:.2f} s whole, {split_s:.2f} s in shards {shards}, {whole_s / split_s:.2f}x"
    print(f"A head of {head:.0%} of the work: {times}.")


def journal():
    """The share of 20 s of training that goes to snapshots and the log. The outputs are 16 MB for each step."""
    tokens, labels = torch.randint(8192, (2, 8, 64))
    for place in ("inside", "outside"):
        model = gpt(2, 64, 8192)
        wrapped, optimizer = model if place == "inside" else model.units, workloads.adamw(model.parameters())
        with planner.parallelize(wrapped, optimizer, LOCAL) as pipe:
            log, began = pipe._job.driver.journal, None
            while began is None or time.monotonic() < began[0] + 20:
                model(tokens, labels).backward()
                optimizer.step()
                optimizer.zero_grad()
                began = began or (time.monotonic(), log.spent_s)
            share = (log.spent_s - began[1]) / (time.monotonic() - began[0])
            print(f"With the loss {place} the model, they take {share:.1%}.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    {each.__name__: each for each in (chunking, splitting, journal)}[sys.argv[1]](*sys.argv[2:])
