"""The error of `planner solve --estimate` against measured profiles. Prints Markdown.

python benchmarks/estimate.py [DATA]

DATA is a folder with `profiles/opt-350m.json`, converted from eth-easl/sailor. Without it, only this CPU is compared.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import torch
import transformers

from planner import Cluster, Profile
from planner.frontend.api import profile, target_to_estimate
from planner.profiling.estimate import estimate
from planner.profiling.profiler import unmeasured
from planner.profiling.work import count_work

# The catalogue has no GH200, whose GPU is an H100 with other memory.
CATALOGUE_KINDS = {"GH-96": "H100"}


def gpt(layers, width, length, vocabulary, batch, attention="sdpa"):
    config = transformers.GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=width // 64,
        n_positions=length,
        vocab_size=vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        activation_function="gelu",
        use_cache=False,
        attn_implementation=attention,
    )
    tokens = torch.randint(vocabulary, (batch, length), device="cpu")
    return transformers.GPT2LMHeadModel(config), (), {"input_ids": tokens, "labels": tokens.clone()}


def cnn():
    blocks = [(torch.nn.Conv2d(64 if index else 3, 64, 3, padding=1), torch.nn.ReLU()) for index in range(5)]
    return torch.nn.Sequential(*(layer for block in blocks for layer in block)), (torch.randn(8, 3, 32, 32),), {}


def mlp():
    blocks = [torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()) for _ in range(6)]
    return torch.nn.Sequential(*blocks), (torch.randn(128, 1024),), {}


def describe(model, args, kwargs, optimizer):
    """A profile without timings, and a counter of each layer's work at a micro-batch size."""
    layers, described = unmeasured(target := target_to_estimate(model, args, kwargs, optimizer))
    return described, partial(count_work, target, layers)


def totals(result):
    """Forward plus backward of the whole model, for each kind and micro-batch size."""
    return {(t.kind, t.microbatch_size): sum(t.forward_s) + sum(t.backward_s) for t in result.timings}


def print_table(first_column, rows):
    print(f"| {first_column} | Micro-batch | Measured | Estimated | Error |\n|---|---:|---:|---:|---:|")
    for name, size, measured_s, estimated_s in rows:
        error = estimated_s / measured_s - 1
        print(f"| {name} | {size} | {measured_s * 1e3:.1f} ms | {estimated_s * 1e3:.1f} ms | {error:+.0%} |")
    errors = [abs(estimated_s / measured_s - 1) for *_, measured_s, estimated_s in rows]
    print(f"\nThe median error is {statistics.median(errors):.0%}, and the worst {max(errors):.0%}.\n")


def this_cpu():
    cluster = Cluster.load({"devices": [{"name": "cpu", "device": "cpu", "kind": "cpu", "threads": 1}]})
    models = {"GPT, 4 x 256, length 64": lambda: gpt(4, 256, 64, 2048, 8), "CNN, 5 x 64": cnn, "MLP, 6 x 1024": mlp}
    for name, build in models.items():
        model, args, kwargs = build()
        optimizer = torch.optim.AdamW(model.parameters())
        measured = totals(profile(model, args, kwargs, cluster, optimizer=optimizer, refresh=True))
        bare, work = describe(model, args, kwargs, optimizer)
        estimated = totals(estimate(bare, work, cluster)[0])
        for kind, size in sorted({min(measured), max(measured)}):
            yield name, size, measured[kind, size], estimated["cpu", size]


def published_gpus(data):
    measured = totals(Profile.load(data / "profiles" / "opt-350m.json"))
    # The published layers have the sizes of this model: no projection after the embedding, and stored attention scores.
    with torch.device("meta"):
        model, args, kwargs = gpt(24, 1024, 2048, 50272, 4, attention="eager")
    bare, work = describe(model, args, kwargs, torch.optim.AdamW(model.parameters()))
    kinds = {kind: CATALOGUE_KINDS.get(kind, kind) for kind, _ in measured}
    devices = [{"name": name, "kind": kind} for name, kind in kinds.items()]
    estimated = totals(estimate(bare, work, Cluster.load({"devices": devices, "default_link": {"kind": "1GbE"}}))[0])
    for (kind, size), measured_s in measured.items():
        if size == 2:
            yield (
                kind if kinds[kind] == kind else f"{kind}, as {kinds[kind]}",
                size,
                measured_s,
                estimated[kinds[kind], size],
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--no-cpu", action="store_true", help="skip the part that times this machine")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if not arguments.no_cpu:
        print_table("Model, on one thread", list(this_cpu()))
    if arguments.data:
        # The A100's published times are below what its fp32 peak allows, so they were taken with TF32.
        for precision, title in (("highest", "GPU, TF32 off"), ("high", "GPU, TF32 on")):
            torch.set_float32_matmul_precision(precision)
            print_table(title, list(published_gpus(arguments.data)))
