"""A stage's time over eager's where the host is the bottleneck, as it is on a GPU.

    python -m benchmarks.host_time [--device cuda:0] [--layers 32] [--rounds 150] [--processor-time]

The models are 200 layers with next to no work, and the deep, narrow Llama of `benchmarks.overhead`.
The stage runs as a worker runs it, from the call's beginning to its results, with no network in between.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn

from benchmarks import overhead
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
ROUNDS = 150
TARGET, LLAMA_TARGET = 1.15, 0.65


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))

    def forward(self, x):
        return self.layers(x).square().sum()


def stage_call(model, inputs, device, *, rows=1, microbatches=1):
    """A function that runs one call of `model` as a single stage, with its backward if the model is in training."""
    trains = model.training
    with torch.set_grad_enabled(trains):
        guarded, read = capture_example(model, (), inputs, trains=trains)
    program, symbols = guarded.whole, guarded.captured.symbols
    [stage], batch = program.stages, Batch(program, guarded.example, symbols, [rows] * microbatches)
    job = Job(JobContext("only", device, Peers("only", print), lambda: None))

    def run(*commands):
        return job.handle(messages.CommandList([(None, command) for command in commands]))

    weights = {key: {"weight": read(key).detach().clone()} for key in guarded.keys}
    run(messages.LoadStage(0, stage, guarded.constants, None), messages.WriteWeights(weights, {}))
    first = stage.results[0]  # The loss, or the logits.
    call = messages.CallSettings(0, [first], guarded.trainable * trains, 0, current_settings(), False, {})
    own = messages.StageProgram(0, microbatches, None, None, window=1, recompute=False, defer=None)
    commands = [messages.DeviceProgram(0, call, trains, [own], {})]
    for index in range(microbatches):
        commands += [messages.Act(0, Action(0, Kind.FORWARD, index), {n: batch.feed(n, index) for n in stage.feeds})]
        commands += [messages.Act(0, Action(0, Kind.BACKWARD, index), {first: torch.ones(())})] * trains
    return lambda: run(*commands, *[messages.FinishBackward(1, [])] * trains, messages.TakeResults(0))


def tiny_layers(device, microbatches):
    """A call of `Tiny` as a stage, and in eager PyTorch."""
    torch.manual_seed(0)
    model, x = Tiny(), torch.randn(ROWS * microbatches, WIDTH)
    plain = copy.deepcopy(model).to(device.torch)
    parameters = list(plain.parameters())

    def eager():
        for parameter in parameters:
            parameter.grad = None
        for part in x.split(ROWS):
            plain(part.to(device.torch)).backward()

    return stage_call(model, {"x": x}, device, rows=ROWS, microbatches=microbatches), eager


def llama_call(device, layers):
    """A training call of one row of the deep, narrow model."""
    model, row = overhead.deep_narrow_model(layers), overhead.rows()[0]
    plain, there = copy.deepcopy(model).to(device.torch), row.to(device.torch)
    stage = stage_call(model, {"input_ids": row, "labels": row}, device)
    return stage, lambda: plain(input_ids=there, labels=there).loss.backward()


def llama_token(device, layers):
    """The forward for one more token, after a prompt."""
    model, row = overhead.deep_narrow_model(layers).eval(), overhead.rows()[0]
    plain = copy.deepcopy(model).to(device.torch)

    @torch.no_grad()
    def inputs(model, row):
        return {"input_ids": row[:, :1], "past_key_values": model(input_ids=row).past_key_values}

    given = inputs(plain, row.to(device.torch))

    @torch.no_grad()
    def eager():
        plain(**given)
        given["past_key_values"].crop(-1)

    return stage_call(model, inputs(model, row), device), eager


def ratio(stage, eager, device, rounds=ROUNDS, clock=time.perf_counter):
    """The median of the stage's time over eager's, taken in turns, and eager's median in seconds."""

    def seconds(work):
        began_s = clock()
        work()
        device.wait()
        return clock() - began_s

    pairs = [(seconds(stage), seconds(eager)) for _ in range(rounds)][rounds // 10 :]
    return statistics.median(ours / theirs for ours, theirs in pairs), statistics.median(t for _, t in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=overhead.LAYERS, help="of the Llama")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--processor-time", action="store_true", help="for a CPU of a busy machine")
    flags = parser.parse_args()
    device, clock = open_device(flags.device), time.process_time if flags.processor_time else time.perf_counter
    device.activate()
    torch.set_num_threads(1)
    print("| Call | Eager, ms | The stage over eager | Target |\n|---|---|---|---|")
    missed = False
    for name, make, size, target in (
        (f"{LAYERS} tiny layers", tiny_layers, 1, TARGET),
        ("The same in 4 micro-batches", tiny_layers, 4, TARGET),
        (f"LoRA Llama, {flags.layers} layers", llama_call, flags.layers, LLAMA_TARGET),
        ("A token of it", llama_token, flags.layers, LLAMA_TARGET),
    ):
        over, eager_s = ratio(*make(device, size), device, flags.rounds, clock)
        print(f"| {name} | {eager_s * 1e3:.1f} | {over:.2f}x | {target:.2f}x |", flush=True)
        missed |= over > target
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
