"""How long a job takes to start, on local CPU workers. Prints Markdown.

python -m benchmarks.startup [--release CHECKOUT] [--rounds N] [--layers 32] [--only TABLE ...]

The tables are `deep`, for the first step, evaluation and `generate()` of the deep, narrow model of
`benchmarks.overhead`; `finetune`, for the first step of distilgpt2; and `blocks`, for profiling. CHECKOUT is another
release. The two take turns, each with its own cache. The exit status is 1 if `deep` takes over a quarter of its time.
"""

import argparse
import itertools
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parents[1]
CLUSTER = {"devices": [{"name": "cpu", "threads": 1, "count": 2}]}
TABLES, SHARE = ("deep", "finetune", "blocks"), 0.25
_CHILD = "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]](*map(int, sys.argv[3:]))))"


def cpu_s():
    """The processor time of this process and its workers."""
    import psutil

    return sum(sum(each.cpu_times()[:4]) for each in (psutil.Process(), *psutil.Process().children()))


def first_calls_s(layers):
    """The times of the first step, evaluation and `generate()`, and the processor time of all processes for them."""
    import torch

    import planner

    torch.set_num_threads(1)  # As in `benchmarks.overhead`.
    deep = runpy.run_path(str(HERE / "benchmarks" / "overhead.py"))  # The other release has no such file.
    model, batches = deep["deep_narrow_model"](layers), deep["rows"]()
    optimizer, began_cpu_s, marks_s = deep["optimizer_for"](model), cpu_s(), [time.perf_counter()]
    with planner.parallelize(model, optimizer, deep["CLUSTER"]) as pipe:
        deep["step"](model, optimizer, batches)
        pipe.timeline()
        marks_s.append(time.perf_counter())
        with torch.no_grad():
            model.eval()(input_ids=batches[0], labels=batches[0]).loss.item()
        marks_s.append(time.perf_counter())
        deep["generate"](model, 8)
        marks_s.append(time.perf_counter())
        return [*(b - a for a, b in itertools.pairwise(marks_s)), marks_s[-1] - marks_s[0], cpu_s() - began_cpu_s]


def first_step_s():
    """The time until the workers have taken the first step, and the processor time of all processes until then."""
    import planner
    from examples.finetune import model as finetune

    model, batch = finetune.build_model(), finetune.example_batch()
    optimizer, began_s, began_cpu_s = finetune.build_optimizer(model), time.perf_counter(), cpu_s()
    with planner.parallelize(model, optimizer, CLUSTER) as pipe:
        model(**batch).loss.backward()
        optimizer.step()
        pipe.timeline()
        return time.perf_counter() - began_s, cpu_s() - began_cpu_s


def profiling_s(blocks):
    """The time for which a device measures layers, and that of the whole call."""
    import planner
    from examples.gpt import model as gpt
    from planner.profiling import profiler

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


def in_a_new_process(tree, cache, function, *arguments):
    """Call a function of this file, with the planner of `tree`."""
    environment = os.environ | {"PLANNER_CACHE_DIR": cache}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", _CHILD, __file__, function.__name__, *map(str, arguments)]
    done = subprocess.run(command, cwd=tree, env=environment, stdout=subprocess.PIPE, timeout=900, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_deep(trees, rounds, layers):
    """Print the first calls from empty caches. Returns the share of the other release's time, or 0 without one."""
    runs = [[] for _ in trees]
    for _ in range(rounds):
        for own, tree in zip(runs, trees, strict=True):
            with tempfile.TemporaryDirectory() as folder:
                own.append(in_a_new_process(tree, folder, first_calls_s, layers))
    medians = [[statistics.median(column) for column in zip(*own, strict=True)] for own in runs]
    heads = [f"{layers} layers", "First step, s", "Evaluation, s", "`generate()`, s", "All, s", "Processor time, s"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, row in zip(("This tree", "The other release"), medians, strict=False):
        print(f"| {name} | {' | '.join(f'{seconds:.1f}' for seconds in row)} |")
    ratios = [own / other for own, other in zip(*medians, strict=True)] if len(trees) > 1 else []
    print(f"| Ratio | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |\n" if ratios else "", flush=True)
    return ratios[3] if ratios else 0


def print_finetune(trees, rounds):
    runs = {cache: [[] for _ in trees] for cache in ("Cold", "Warm")}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            for of_trees in runs.values():
                for number, tree in enumerate(trees):
                    of_trees[number].append(in_a_new_process(tree, f"{folder}/{number}", first_step_s))
    heads = ["distilgpt2", "To the end of the first step, s", "Processor time, s"]
    heads += ["The other tree's, s", "Its processor time, s", "Ratio"] * (len(trees) > 1)
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for cache, of_trees in runs.items():
        medians = [statistics.median(column) for own in of_trees for column in zip(*own, strict=True)]
        cells = [f"{seconds:.1f}" for seconds in medians] + [f"{medians[0] / other:.2f}" for other in medians[2:3]]
        print(f"| {cache} cache | {' | '.join(cells)} |", flush=True)


def print_blocks():
    print("\n| Identical blocks | Device time, s | All of `planner.profile`, s |\n|---|---|---|")
    for blocks in (12, 120):
        with tempfile.TemporaryDirectory() as folder:
            device_s, whole_s = in_a_new_process(HERE, folder, profiling_s, blocks)
        print(f"| {blocks} | {device_s:.1f} | {whole_s:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    flags = parser.parse_args()
    trees = [HERE, *([flags.release.resolve()] if flags.release else [])]
    share = print_deep(trees, flags.rounds, flags.layers) if "deep" in flags.only else 0
    if "finetune" in flags.only:
        print_finetune(trees, flags.rounds)
    if "blocks" in flags.only:
        print_blocks()
    sys.exit(share > SHARE)


if __name__ == "__main__":
    main()
