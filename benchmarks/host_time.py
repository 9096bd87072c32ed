"""A stage's time over eager's where the host is the bottleneck, as it is on a GPU: 200 layers with next to no work.

    python -m benchmarks.host_time [--device cuda:0]

The stage runs as a worker runs it, from the call's beginning to its results, with no network in between.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn

from planner.frontend.api import capture_example
from planner.program.batch import Batch
from planner.program.settings import current_settings
from planner.protocol import job_messages as messages
from planner.schedule.actions import Action, Kind
from planner.worker.context import JobContext
from planner.worker.devices import open_device
from planner.worker.job import Job
from planner.worker.peers import Peers

LAYERS, WIDTH, ROWS = 200, 16, 4
TARGET = 1.15


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))

    def forward(self, x):
        return self.layers(x).square().sum()


def stage_call(model, x, microbatches, device):
    """A function that runs one training call of `model` as a single stage."""
    guarded, read = capture_example(model, x, None, trains=True)
    program, symbols = guarded.whole, guarded.captured.symbols
    [stage], batch = program.stages, Batch(program, guarded.example, symbols, [ROWS] * microbatches)
    job = Job(JobContext("only", device, Peers("only", print), lambda: None))

    def run(*commands):
        return job.handle(messages.CommandList([(None, command) for command in commands]))

    weights = {key: {"weight": read(key).detach().clone()} for key in guarded.keys}
    run(messages.LoadStage(0, stage, guarded.constants, None), messages.WriteWeights(weights, {}))
    call = messages.CallSettings(0, list(stage.results), guarded.trainable, 0, current_settings(), False, {})
    own = messages.StageProgram(0, microbatches, None, None, window=1, recompute=False, defer=None)
    commands = [messages.DeviceProgram(0, call, True, [own], {})]
    for index in range(microbatches):
        feeds, seeds = {n: batch.feed(n, index) for n in stage.feeds}, dict.fromkeys(stage.results, torch.ones(()))
        commands += [messages.Act(0, Action(0, Kind.FORWARD, index), feeds)]
        commands += [messages.Act(0, Action(0, Kind.BACKWARD, index), seeds)]
    return lambda: run(*commands, messages.FinishBackward(1, []), messages.TakeResults(0))


def ratio(microbatches, device, rounds=150):
    """The median of the stage's time over eager's, taken in turns, and eager's median in seconds."""
    torch.manual_seed(0)
    model, x = Tiny(), torch.randn(ROWS * microbatches, WIDTH)
    stage = stage_call(model, x, microbatches, device)
    plain = copy.deepcopy(model).to(device.torch)
    parameters = list(plain.parameters())

    def eager():
        for parameter in parameters:
            parameter.grad = None
        for part in x.split(ROWS):
            plain(part.to(device.torch)).backward()
        device.wait()

    def seconds(work):
        began_s = time.perf_counter()
        work()
        return time.perf_counter() - began_s

    pairs = [(seconds(stage), seconds(eager)) for _ in range(rounds)][rounds // 10 :]
    return statistics.median(ours / theirs for ours, theirs in pairs), statistics.median(t for _, t in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = open_device(parser.parse_args().device)
    device.activate()
    torch.set_num_threads(1)
    print("| Micro-batches in a call | Eager, ms | The stage over eager |\n|---|---|---|")
    found = {count: ratio(count, device) for count in (1, 4)}
    for count, (over, eager_s) in found.items():
        print(f"| {count} | {eager_s * 1e3:.1f} | {over:.2f}x |")
    raise SystemExit(any(over > TARGET for over, _ in found.values()))


if __name__ == "__main__":
    main()
