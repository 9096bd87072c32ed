"""Trains the stages in this folder. It needs `planner` and torch, and none of the model's code."""

import argparse
import itertools
import sys
from pathlib import Path

import torch

from planner import PlannerError
from planner.runtime.emitted import EmittedJob, read_batch


def main() -> None:
    """Train for as many steps as the command line says."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cluster", help="cluster.json; needed for workers on other machines, since it names the key")
    parser.add_argument("--batches", nargs="+", help="files like example.safetensors, one for each step, in a cycle")
    parser.add_argument("--save", help="write the trained state_dict to this safetensors file")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    with EmittedJob(Path(__file__).parent, options.cluster) as job:
        if not options.batches:
            sys.stderr.write("No --batches were given, so every step repeats the example batch.\n")
        batches = (
            map(read_batch, itertools.cycle(options.batches)) if options.batches else itertools.repeat(job.example)
        )
        for step, batch in zip(range(1, options.steps + 1), batches, strict=False):
            loss = job.loss(batch)
            loss.backward()
            job.step()
            sys.stdout.write(f"step {step:>5}  loss {loss.item():.6g}\n")
        if options.save:
            job.save(options.save)


if __name__ == "__main__":
    try:
        main()
    except PlannerError as error:
        sys.exit(str(error))
