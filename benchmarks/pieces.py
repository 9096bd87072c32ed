"""What graph breaks cost: Wav2Vec2 with its stock settings, and a Llama with NEFTune and a feature hook.

python -m benchmarks.pieces [wav2vec2 | llama ...] [--rounds N]

The contestants of each take turns, one step at a time, and each time is the median of its steps after the first two.
The plain model and each of the two workers have one thread. A Llama's workers each hold under two thirds of it.
"""

import argparse
import contextlib
import copy
import statistics
import sys
import time
import warnings

import numpy as np
import torch
import transformers
from transformers.integrations.neftune import neftune_post_forward_hook

import planner

WARM_UP = 2
NEFTUNE_ALPHA = 5.0


def cluster(**fields):
    return {"devices": [{"name": f"cpu{index}", "threads": 1, **fields} for index in range(2)]}


def race(contestants, rounds):
    """Each contestant is a function that takes a step. All draw the same numbers, and so drop the same layers."""
    seconds = {name: [] for name in contestants}
    for turn in range(WARM_UP + rounds):
        for name, step in contestants.items():
            torch.manual_seed(turn)
            np.random.seed(turn)
            began_s, busy_s = time.perf_counter(), time.process_time()
            step()
            seconds[name].append((time.perf_counter() - began_s, time.process_time() - busy_s))
    first = statistics.median(wall_s for wall_s, _ in next(iter(seconds.values()))[WARM_UP:])
    print("| | Step, s | Ratio | The script's processor time, s | The first step, s |\n|---|---|---|---|---|")
    for name, times in seconds.items():
        wall_s, busy_s = map(statistics.median, zip(*times[WARM_UP:], strict=True))
        print(f"| {name} | {wall_s:.3f} | {wall_s / first:.2f}x | {busy_s:.3f} | {times[0][0]:.1f} |", flush=True)


def stepper(model, optimizer, loss_of):
    def step():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        next(model.parameters()).grad  # noqa: B018  It waits for the step.
        return loss.item()

    return step


def wav2vec2(rounds):
    """With the LayerDrop, SpecAugment and dropout of its config, on 2 rows of 2 seconds."""
    plain = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").train()
    plain.freeze_feature_encoder()
    torch.nn.init.uniform_(plain.wav2vec2.masked_spec_embed)  # The checkpoint has none.
    models = {"Wav2Vec2, plain": plain, "In pieces, on two stages": copy.deepcopy(plain)}
    optimizers = {name: torch.optim.AdamW(model.parameters(), lr=1e-5) for name, model in models.items()}
    sound, labels = torch.randn(2, 32_000), torch.randint(4, 32, (2, 12))
    steps = {name: stepper(models[name], optimizers[name], lambda m: m(sound, labels=labels).loss) for name in models}
    with planner.parallelize([*models.values()][1], [*optimizers.values()][1], cluster(), stages=2):
        race(steps, rounds)


def _with_hooks(model, *, breaks):
    """Add NEFTune's hook and one that keeps a feature, and give the loss. No capture follows one that `breaks`."""
    features = {}

    def keep(module, inputs, output):
        features["middle"] = output
        if breaks:
            np.random.rand()

    def add_noise(module, inputs, output):
        bound = NEFTUNE_ALPHA / torch.sqrt(torch.tensor(output.size(1) * output.size(2)))
        return output + torch.zeros_like(output).uniform_(-bound, bound)

    embedding = model.get_input_embeddings()
    embedding.neftune_noise_alpha = NEFTUNE_ALPHA
    embedding.register_forward_hook(add_noise if breaks else neftune_post_forward_hook)
    model.model.layers[len(model.model.layers) // 2].register_forward_hook(keep)
    return lambda: 1e-3 * features["middle"].square().mean()


def llama(rounds):
    """8 layers of width 384, on 8 rows of 64 tokens."""
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 6}
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, use_cache=False, **sizes))
    ids, steps, pipes = torch.randint(2048, (8, 64)), {}, {}
    with contextlib.ExitStack() as stack:
        for name, breaks in {"Llama": None, "With both hooks": False, "With both hooks, in pieces": True}.items():
            model = copy.deepcopy(original)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
            more = (lambda: 0) if breaks is None else _with_hooks(model, breaks=breaks)
            pipes[name] = stack.enter_context(
                planner.parallelize(model, optimizer, cluster(), stages=2, max_replicas=1)
            )
            steps[name] = stepper(model, optimizer, lambda m, more=more: m(ids, labels=ids).loss + more())
        race(steps, rounds)
        for name, pipe in pipes.items():
            layers = pipe.plan.profile.layers
            held = [sum(layer.parameter_bytes for layer in layers[slice(*stage.layers)]) for stage in pipe.plan.stages]
            print(f"\n{name}: the larger stage has {max(held) / sum(held):.0%} of the weights.", end="")
            if 3 * max(held) >= 2 * sum(held):
                sys.exit(" That is too much.")
    print()


def main():
    cases = {"wav2vec2": wav2vec2, "llama": llama}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=" or ".join(cases))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("always", planner.PlannerWarning)
    for name in options.cases or cases:
        torch.manual_seed(0)
        cases[name](options.rounds)


if __name__ == "__main__":
    main()
