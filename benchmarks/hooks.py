"""What NEFTune and a feature hook cost a Llama on two local CPU workers. Prints Markdown.

python -m benchmarks.hooks [--steps N]

Pipelines with and without them take steps in turn, on rows of changing lengths. The hook is on the middle layer, and
the loop adds a loss on its features.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from unittest import mock

import torch
from transformers.integrations.neftune import activate_neftune

import planner
from benchmarks.compiling import VOCAB, llama
from planner.frontend.graph_cache import GraphCache

ROWS, LENGTH, WARM_UP = 8, 128, 3


def stepper(stack, name, *, hooked):
    """A pipeline, and a function that takes a step on some tokens and gives its seconds."""
    torch.manual_seed(0)
    model, features = llama().train(), {}
    if hooked:
        activate_neftune(model, 5)
        model.model.layers[1].register_forward_hook(lambda module, inputs, output: features.update(hidden=output))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    cluster = {"devices": [{"name": f"{name}-{index}", "threads": 1} for index in range(2)]}
    pipe = stack.enter_context(planner.parallelize(model, optimizer, cluster, stages=2, progress=False))

    def step(tokens):
        began_s = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        (loss + features["hidden"].square().mean() if hooked else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.timeline()
        return time.perf_counter() - began_s

    return pipe, step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=21)
    steps = parser.parse_args().steps
    with ExitStack() as stack, mock.patch.object(GraphCache, "add", autospec=True, side_effect=GraphCache.add) as add:
        (_, bare), (pipe, hooked) = stepper(stack, "bare", hooked=False), stepper(stack, "hooked", hooked=True)
        batches = (torch.randint(VOCAB, (ROWS, LENGTH - step % 8)) for step in range(WARM_UP + steps))
        times_s = [(bare(tokens), hooked(tokens)) for tokens in batches][WARM_UP:]
        sizes = [layer.parameter_bytes for layer in pipe.plan.profile.layers]
        share = max(sum(sizes[slice(*stage.layers)]) for stage in pipe.plan.stages) / sum(sizes)
    step_s, ratio = statistics.median(one for one, _ in times_s), statistics.median(two / one for one, two in times_s)
    print(
        "| Step without them, s | With them, over that | The larger stage's share of the weights | Captures of both |"
    )
    print("|---|---|---|---|")
    print(f"| {step_s:.3f} | {ratio:.2f} | {share:.0%} | {add.call_count} |")


if __name__ == "__main__":
    main()
