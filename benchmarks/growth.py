"""What ten times the tensors, layers or bytes cost in start, step, save and load. Prints Markdown.

python -m benchmarks.growth
"""

import time

import torch
from torch import nn

import planner
from tests.support.workers import cluster_of, own_workers


class Terms(nn.Module):
    """One layer of many tensors."""

    def __init__(self, count):
        super().__init__()
        self.terms = nn.ParameterList(torch.randn(8) for _ in range(count))

    def forward(self, x):
        return x + torch.stack(list(self.terms)).mean(0)


MODELS = {
    "Tensors: 200, 2,000": lambda scale: (nn.Sequential(*(Terms(50 * scale) for _ in range(4))), 8),
    "Layers: 40, 400": lambda scale: (nn.Sequential(*(nn.Linear(8, 8) for _ in range(40 * scale))), 8),
    "Bytes: 32 MB, 320 MB": lambda scale: (
        nn.Sequential(*(nn.Linear(*shape) for shape in [(1000, 1000 * scale), (1000 * scale, 1000)] * 4)),
        1000,
    ),
}


def seconds(work):
    began_s = time.perf_counter()
    work()
    return time.perf_counter() - began_s


def costs(model, width, cluster, folder):
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, width)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        pipe.timeline()  # It waits for the workers.

    with planner.parallelize(model, optimizer, cluster, stages=2, refresh=True) as pipe:
        start_s, step_s = seconds(step), min(seconds(step) for _ in range(4))
        save_s = min(seconds(lambda: pipe.save(folder)) for _ in range(2))
        return start_s, step_s, save_s, min(seconds(lambda: pipe.load(folder)) for _ in range(2))


def main():
    torch.set_num_threads(1)
    with own_workers(2) as (folder, workers):
        costs(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), 8, cluster_of(workers), folder / "saved")
        print("| Ten times the | Start | Step | Save | Load |\n|---|---|---|---|---|")
        for name, build in MODELS.items():
            small, large = (costs(*build(scale), cluster_of(workers), folder / "saved") for scale in (1, 10))
            cells = (f"{more / less:.1f}x ({more:.2g} s)" for less, more in zip(small, large, strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
