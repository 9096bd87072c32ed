"""Trains a saved model, prints a line of JSON for each step, and saves what was trained.

python -m benchmarks.large.train FOLDER lora|all LENGTH STEPS OUTPUT [CLUSTER]
"""

import contextlib
import json
import sys
from pathlib import Path

import planner
from benchmarks.large import models
from planner.program.files import save_tensors
from planner.report import wording


def main(folder, trained, length, steps, output, cluster=None):
    model, optimizer = models.load(folder, lora=trained == "lora")
    with planner.parallelize(model, optimizer, cluster) if cluster else contextlib.nullcontext() as pipe:
        for number in range(int(steps)):
            facts = {"loss": models.step(model, optimizer, number, int(length))}
            if pipe:
                facts |= {"devices": pipe.plan.devices, "plan": " ".join(wording.rewrites(pipe.plan))}
                print(pipe, file=sys.stderr)
            print(json.dumps(facts), flush=True)
        state = model.state_dict()
        save_tensors(Path(output), {name: state[name] for name, p in model.named_parameters() if p.requires_grad})


if __name__ == "__main__":
    main(*sys.argv[1:])
