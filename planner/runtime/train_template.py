"""Trains the stages in this folder. It needs `planner` and torch, and none of the model's code."""

import argparse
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
    parser.add_argument("--checkpoint", help="resume from this folder; write it regularly, and however the job ends")
    parser.add_argument("--wait-for-devices", type=float, default=1800, help="seconds, for lost devices")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    keeping = {"checkpoint": options.checkpoint, "wait_for_devices": options.wait_for_devices}
    with EmittedJob(Path(__file__).parent, options.cluster, **keeping) as job:
        if not options.batches:
            sys.stderr.write("No --batches were given, so every step repeats the example batch.\n")
        for step in range(job.steps + 1, options.steps + 1):
            batch = read_batch(options.batches[(step - 1) % len(options.batches)]) if options.batches else job.example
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
