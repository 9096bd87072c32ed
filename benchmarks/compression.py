"""What compression saves on a slow link of the test bed, which needs root, and what it does to the loss.

python -m benchmarks.compression
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

import torch

import planner
from examples.gpt import model as example
from tests.support.testbed import Host, Testbed

WAYS = (None, "bf16", "int8")
BITS_PER_S, TIMED_STEPS = 10e6, 7
STEPS, WINDOW = 300, 100
LOCAL = {"devices": [{"name": name, "threads": 1} for name in "ab"]}


def train(cluster, steps, seed=0, **options):
    """The plan, and the loss and the seconds of each step."""
    torch.manual_seed(seed)
    model = example.build_model()
    optimizer, losses, steps_s = example.build_optimizer(model), [], []
    with planner.parallelize(model, optimizer, cluster, **options) as pipe:
        for batch in itertools.islice(itertools.cycle(example.batches()), steps):
            began_s = time.perf_counter()
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            steps_s.append(time.perf_counter() - began_s)
    return pipe.plan, losses, steps_s


def time_steps(cluster):
    """Runs on a host of the bed."""
    for how in WAYS:
        plan, _, steps_s = train(cluster, TIMED_STEPS, stages=2, compress=how)
        assert plan.stages[0].compress == how, "the solver saw no gain"
        print(statistics.median(steps_s[1:]))
    plan.save(Path(cluster).with_name("plan.json"))


def main():
    with Testbed([Host(name, BITS_PER_S, cpus=1) for name in "ab"]) as bed:
        command = [sys.executable, "-m", "benchmarks.compression", bed.start_workers()]
        steps_s = map(float, bed.run("a", command, timeout_s=600).split())
        plan = planner.Plan.load(bed.folder / "plan.json")
    windows = range(0, STEPS, WINDOW)
    columns = ["Sent as", "Step, s", *(f"Loss, steps {start + 1}-{start + WINDOW}" for start in windows)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    # The loss does not depend on the link's speed, so the long runs go over loopback, all under one plan.
    for how, seed in [*((how, 0) for how in WAYS), (None, 1)]:
        stages = (plan.stages[0].model_copy(update={"compress": how}), *plan.stages[1:])
        losses = train(LOCAL, STEPS, seed, plan=plan.model_copy(update={"stages": stages}))[1]
        cells = ["float32, other initial weights", ""] if seed else [how or "float32", f"{next(steps_s):.2f}"]
        cells += [f"{statistics.fmean(losses[start : start + WINDOW]):.4f}" for start in windows]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    time_steps(sys.argv[1]) if sys.argv[1:] else main()
