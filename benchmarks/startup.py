"""How long a job takes to start, on two local CPU workers. Prints Markdown.

python -m benchmarks.startup
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import planner
from examples.finetune import model as finetune
from examples.gpt import model as gpt
from planner.profiling import profiler

CLUSTER = {"devices": [{"name": "cpu", "threads": 1, "count": 2}]}


def first_step_s():
    model, batch = finetune.build_model(), finetune.example_batch()
    optimizer, began_s = finetune.build_optimizer(model), time.perf_counter()
    with planner.parallelize(model, optimizer, CLUSTER):
        model(**batch).loss.backward()
        optimizer.step()
        return time.perf_counter() - began_s


def profiling_s(blocks):
    """The time for which a device measures layers, and that of the whole call."""
    model, measure_items, device_s = gpt.GPT(blocks=blocks), profiler.measure_items, []

    def timed(*args, **kwargs):
        began_s = time.perf_counter()
        found = measure_items(*args, **kwargs)
        device_s.append(time.perf_counter() - began_s)
        return found

    began_s = time.perf_counter()
    with mock.patch.object(profiler, "measure_items", timed):
        planner.profile(model, gpt.example_batch(), None, CLUSTER, optimizer=gpt.build_optimizer(model), refresh=True)
    return sum(device_s), time.perf_counter() - began_s


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result(timeout=900)


def main():
    with tempfile.TemporaryDirectory() as os.environ["PLANNER_CACHE_DIR"]:
        print("| distilgpt2 | From `parallelize` to the end of the first step, s |\n|---|---|")
        for cache in ("Cold", "Warm"):
            print(f"| {cache} cache | {in_a_new_process(first_step_s):.1f} |", flush=True)
        print("\n| Identical blocks | Device time, s | All of `planner.profile`, s |\n|---|---|---|")
        for blocks in (12, 120):
            device_s, whole_s = in_a_new_process(profiling_s, blocks)
            print(f"| {blocks} | {device_s:.1f} | {whole_s:.1f} |", flush=True)


if __name__ == "__main__":
    main()
